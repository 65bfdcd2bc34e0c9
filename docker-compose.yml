# cp .env.example .env, set the admin key in it, and: docker compose up
name: trustlora

x-service: &service
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  tmpfs: [/tmp]
  # More than the drain and the request timeout together.
  stop_grace_period: 90s
  depends_on:
    postgres: {condition: service_healthy}
  environment: &environment
    TRUSTLORA_ADMIN_KEY: ${TRUSTLORA_ADMIN_KEY:?Set it in .env. See .env.example.}
    TRUSTLORA_METRICS_KEY: ${TRUSTLORA_METRICS_KEY:-}
    TRUSTLORA_MODEL: ${TRUSTLORA_MODEL:-}
    TRUSTLORA_RATE_LIMIT: ${TRUSTLORA_RATE_LIMIT:-}
    TRUSTLORA_REQUEST_TIMEOUT: 60
    TRUSTLORA_DATABASE_URL: postgresql://trustlora@postgres/trustlora
    # Outside the URL, so that it needs no escaping.
    PGPASSWORD: ${POSTGRES_PASSWORD:-trustlora}
  volumes:
    - home:/var/lib/trustlora
    - ${MODELS_DIR:-./models}:/models:ro
  networks:
    default:
      aliases: [replicas] # Prometheus scrapes every container under this name.

services:
  trustlora:
    <<: *service
    image: trustlora:cpu
    build: {context: ., target: cpu}
    ports: ["${PUBLISH_ON:-127.0.0.1}:8000:8000"]

  # In place of the one above: docker compose --profile gpu up --scale trustlora=0
  trustlora-gpu:
    <<: *service
    profiles: [gpu]
    image: trustlora:gpu
    build: {context: ., target: gpu}
    ports: ["${PUBLISH_ON:-127.0.0.1}:8001:8000"]
    environment:
      <<: *environment
      TRUSTLORA_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: trustlora
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-trustlora}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, trustlora]
      interval: 5s
      retries: 12

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command: [--config.file=/etc/prometheus/trustlora/compose.yml, --storage.tsdb.path=/prometheus]
    configs:
      - {source: metrics-key, target: /etc/prometheus/trustlora-key}
    volumes:
      - ./deploy/prometheus:/etc/prometheus/trustlora:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-${TRUSTLORA_ADMIN_KEY}}
      PROMETHEUS_URL: http://prometheus:9090
      TRUSTLORA_DASHBOARDS: /etc/grafana/dashboards
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

configs:
  metrics-key:
    content: ${TRUSTLORA_METRICS_KEY:-${TRUSTLORA_ADMIN_KEY}}

volumes:
  home:
  postgres:
  prometheus:
  grafana:
