global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  # The alerts expect this job name.
  - job_name: trustlora
    # With TRUSTLORA_ADMIN_KEY set, /metrics needs a key. Use TRUSTLORA_METRICS_KEY:
    # authorization:
    #   credentials_file: /etc/prometheus/trustlora-key
    static_configs:
      - targets: ["127.0.0.1:8000"]
