# kube-prometheus-stack takes only the monitors and rules whose `release` is the name of its own
# Helm release. `helm list --all-namespaces` shows that name.
- {op: add, path: /metadata/labels/release, value: kube-prometheus-stack}
