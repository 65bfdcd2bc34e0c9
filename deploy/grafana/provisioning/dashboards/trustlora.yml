apiVersion: 1

providers:
  - name: trustlora
    type: file
    options:
      path: $TRUSTLORA_DASHBOARDS
