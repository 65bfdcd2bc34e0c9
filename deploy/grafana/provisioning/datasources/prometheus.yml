apiVersion: 1

datasources:
  - name: Prometheus
    uid: trustlora-prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
