# prometheus.yaml, with the API's address and key as compose.yaml's `monitoring` profile has them.
global:
  scrape_interval: 30s
  scrape_timeout: 25s
  evaluation_interval: 1m

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tierline
    authorization:
      credentials_file: /run/secrets/metrics-key
    static_configs:
      - targets: ["api:8420"]
