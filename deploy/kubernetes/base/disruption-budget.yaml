apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trustlora
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: trustlora}
