apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - name: trustlora # Add newName, with the registry that you pushed it to.
    newTag: cpu
configMapGenerator:
  - name: trustlora
    behavior: merge
    literals:
      - TRUSTLORA_DEVICE=cpu
      - TRUSTLORA_FRONT_ENDS=0
      # As the pod's request. With no CPU limit, it has no quota for the thread counts to follow.
      - OMP_NUM_THREADS=4
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
      - {op: remove, path: /spec/template/spec/containers/0/resources/requests/nvidia.com~1gpu}
      - {op: remove, path: /spec/template/spec/tolerations}
