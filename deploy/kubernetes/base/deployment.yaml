apiVersion: apps/v1
kind: Deployment
metadata:
  name: trustlora
  labels: &labels {app.kubernetes.io/name: trustlora}
spec:
  selector:
    matchLabels: *labels
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: *labels
    spec:
      # Kubernetes would set TRUSTLORA_PORT to the Service's URL, and that is one of our settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than the drain and the request timeout together.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: trustlora
          image: trustlora
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - configMapRef: {name: trustlora}
          env:
            - name: TRUSTLORA_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: trustlora, key: admin-key}}
            - name: TRUSTLORA_METRICS_KEY
              valueFrom: {secretKeyRef: {name: trustlora, key: metrics-key}}
            - name: TRUSTLORA_DATABASE_URL
              valueFrom: {secretKeyRef: {name: trustlora, key: database-url}}
          resources:
            requests: {cpu: "4", memory: 6Gi, nvidia.com/gpu: 1}
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
          # Ten minutes, for a backbone's download.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/trustlora}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
