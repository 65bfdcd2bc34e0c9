# prometheus.yml, for the containers of docker-compose.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: trustlora
    authorization:
      credentials_file: /etc/prometheus/trustlora-key
    dns_sd_configs:
      - {names: [replicas], type: A, port: 8000}
