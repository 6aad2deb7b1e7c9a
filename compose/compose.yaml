# Tierline on one Docker host. docs/operators/deployment.md says what to set.
name: tierline

x-urls:
  - &database-url postgresql://tierline:${POSTGRES_PASSWORD:?set it to random hex}@postgres:5432/tierline
  - &broker-url redis://:${REDIS_PASSWORD:?set it to random hex}@redis:6379/0

x-project: &project
  type: bind
  source: ${TIERLINE_PROJECT:?set it to the absolute path of the folder with tierline.yaml}
  target: /project
  read_only: true
  bind: {create_host_path: false}

x-tierline: &tierline
  build:
    context: ..
    dockerfile: compose/Dockerfile
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: [*project]
  restart: unless-stopped

services:
  postgres:
    image: postgres:17
    # Each runner and each API has a pool of connections.
    # A terse log quotes no row.
    command: [postgres, -c, max_connections=200, -c, log_error_verbosity=terse]
    # Docker's 64 MB is too little for a report's parallel queries.
    shm_size: 256mb
    environment:
      POSTGRES_USER: tierline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to random hex}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, which the image's set-up server does not listen on.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tierline]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  redis:
    image: redis:7
    # No snapshots, which would hold the prompts and drafts of their moment.
    command: [redis-server, --appendonly, "yes", --save, "", --requirepass, "${REDIS_PASSWORD:?set it to random hex}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it to random hex}
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

  # It runs once, so its exit status is its health.
  migrate:
    <<: *tierline
    command: [tierline, migrate]
    environment:
      TIERLINE_DATABASE_URL: *database-url
    depends_on:
      postgres: {condition: service_healthy}
    restart: "no"

  # The CPU pool.
  local:
    <<: *tierline
    command: [tierline, worker, --tier, local]
    environment:
      TIERLINE_BROKER_URL: *broker-url
      HF_TOKEN:
    volumes: [*project, "models:/cache"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, /opt/healthcheck.py, tier, local]
      interval: 15s
      # The first start downloads the model.
      start_period: 30m
    stop_grace_period: 330s

  runner:
    <<: *tierline
    command: [tierline, worker]
    deploy: {replicas: 2}
    environment:
      TIERLINE_DATABASE_URL: *database-url
      TIERLINE_BROKER_URL: *broker-url
      # Name here each variable that a tier's `api_key_env`, or your own code, reads.
      OPENAI_API_KEY:
    depends_on:
      migrate: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
      # Else queued tasks would overflow to a paid tier while a model loads.
      local: {condition: service_healthy}
      vllm: {condition: service_healthy, required: false}
    healthcheck:
      test: [CMD, python, /opt/healthcheck.py, runner]
      interval: 15s
      start_period: 1m
    # A runner exits on purpose when a step hangs, and counts on being started again.
    restart: unless-stopped
    # Longer than a step may take by default, so that a call in flight is not paid for twice.
    stop_grace_period: 330s

  api:
    <<: *tierline
    command: [tierline, serve, --host, 0.0.0.0, --port, "8420"]
    environment:
      TIERLINE_DATABASE_URL: *database-url
      TIERLINE_BROKER_URL: *broker-url
      TIERLINE_ADMIN_KEY: ${TIERLINE_ADMIN_KEY:?set it to random hex}
      TIERLINE_URL: http://127.0.0.1:8420
    ports: ["127.0.0.1:8420:8420"]
    depends_on:
      migrate: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, /opt/healthcheck.py, api]
      interval: 15s
      start_period: 1m

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:v0.35.0
    # The image runs `vllm serve`. The parser of tool calls must suit the model.
    command:
      - Qwen/Qwen2.5-7B-Instruct
      - --max-model-len=16384
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
      # So that cached tokens, and queue and inference time, are reported and not estimated.
      - --enable-prompt-tokens-details
      - --enable-per-request-metrics
    # The image's own non-root user, whose home holds the weights and the compiled kernels.
    user: "2000:0"
    environment:
      HOME: /home/vllm
      HF_TOKEN:
    volumes: ["vllm:/home/vllm"]
    shm_size: 8gb
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - |
          import http.client, sys
          server = http.client.HTTPConnection("127.0.0.1:8000")
          server.request("GET", "/health")
          sys.exit(server.getresponse().status != 200)
      interval: 15s
      start_period: 30m
    restart: unless-stopped

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/tierline/in-compose.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./prometheus/in-compose.yaml:/etc/tierline/in-compose.yaml:ro
      - ./prometheus/alerts.yaml:/etc/tierline/alerts.yaml:ro
      - prometheus:/prometheus
    secrets: [metrics-key]
    ports: ["127.0.0.1:9090:9090"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 15s
      start_period: 2m
    restart: unless-stopped

secrets:
  metrics-key: {environment: TIERLINE_METRICS_KEY}

volumes:
  postgres:
  redis:
  models:
  vllm:
  prometheus:
