apiVersion: v1
kind: Service
metadata:
  name: trustlora
  labels: &labels {app.kubernetes.io/name: trustlora}
spec:
  selector: *labels
  ports:
    - {name: http, port: 80, targetPort: http}
