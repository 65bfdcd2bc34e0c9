apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
images:
  - name: trustlora # Add newName, with the registry that you pushed it to.
    newTag: gpu
