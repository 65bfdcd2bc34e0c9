apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: trustlora
  labels: &labels {app.kubernetes.io/name: trustlora}
spec:
  # The alerts expect the job `trustlora`.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: *labels
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: trustlora, key: metrics-key}
