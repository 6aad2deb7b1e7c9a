# Prometheus for Tierline. docs/operators/monitoring.md says how to run it.
global:
  scrape_interval: 30s
  # Long enough for the API to find that both Postgres and Redis are away.
  scrape_timeout: 25s
  evaluation_interval: 1m

rule_files: [alerts.yaml]

scrape_configs:
  # The alerts take each job for one deployment. Begin every such job's name with `tierline`.
  - job_name: tierline
    authorization:
      # Holds a key from `tierline key create prometheus --role finance`.
      credentials_file: metrics-key
    static_configs:
      - targets: ["127.0.0.1:8420"]
