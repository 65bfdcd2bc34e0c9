# The metric comes through a custom metrics adapter, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: trustlora
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: trustlora}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: trustlora_queue_images}
        target: {type: AverageValue, averageValue: "64"} # Two full batches.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
    # Slowly, since a replica takes its drift windows with it.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
