# Fill in a copy outside version control, and apply it first. Pods do not start with a blank admin key.
# With a blank metrics key, Prometheus cannot scrape them, and nothing scales.
apiVersion: v1
kind: Secret
metadata:
  name: trustlora
stringData:
  admin-key: ""
  metrics-key: ""
  database-url: postgresql://trustlora:PASSWORD@postgres/trustlora
