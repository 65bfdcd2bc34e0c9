apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - service-monitor.yaml
  - prometheus-rule.yaml
patches:
  - {path: release-label.yaml, target: {group: monitoring.coreos.com}}
configMapGenerator:
  - name: trustlora
    literals:
      # Not `auto`, so that a pod that cannot see its GPU says so.
      - TRUSTLORA_DEVICE=cuda
      - TRUSTLORA_FRONT_ENDS=2
      - TRUSTLORA_DRAIN_SECONDS=10
      - TRUSTLORA_REQUEST_TIMEOUT=60
