# `make rules` writes this from deploy/prometheus.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: trustlora
  labels: {app.kubernetes.io/name: trustlora}
spec:
  groups:
    - name: trustlora-recording
      rules:
        - record: tenant:trustlora_predictions:rate5m
          expr: sum by (tenant) (rate(trustlora_predictions_total[5m]))

        # Absent, instead of NaN, for a tenant with no traffic.
        - record: tenant:trustlora_rejection:ratio_rate5m
          expr: |
            sum by (tenant) (rate(trustlora_predictions_total{decision="reject"}[5m]))
              / (tenant:trustlora_predictions:rate5m > 0)

        - record: tenant:trustlora_expected_rejection:ratio
          expr: avg by (tenant) (trustlora_expected_rejection_ratio)

        # 1 only while the replies of every replica say `certified`.
        - record: tenant:trustlora_certified:min
          expr: min by (tenant) (trustlora_certified)

        # Absent for a tenant whose replies give no warning.
        - record: tenant_warning:trustlora_warning:max
          expr: max by (tenant, warning) (trustlora_warning)

        # 0.2 without drift, at any α.
        - record: tenant:trustlora_low_scores:ratio_rate5m
          expr: |
            sum by (tenant) (rate(trustlora_score_percentile_bucket{le="0.2"}[5m]))
              / (sum by (tenant) (rate(trustlora_score_percentile_count[5m])) > 0)

        - record: job:trustlora_predict_seconds:p95_rate5m
          expr: |
            histogram_quantile(0.95, sum by (job, le) (
              rate(trustlora_request_duration_seconds_bucket{route="/v1/predict", status="2xx"}[5m])
            )) >= 0
    - name: trustlora-promises
      rules:
        - alert: TrustloraPromiseBroken
          expr: max by (tenant) (trustlora_risk_alarm) == 1
          labels: {severity: critical}
          annotations:
            summary: "Audited labels show that {{ $labels.tenant }} accepts more errors than its max_risk. Its replies warn `broken`, and are not certified."
            action: "POST /v1/tenants/{{ $labels.tenant }}/recalibrate, and recheck what it accepted lately."

        - alert: TrustloraUncalibrated
          expr: max by (tenant) (trustlora_uncalibrated) == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.tenant }} rejects everything, since its policy cannot be kept."
            action: "Read the cause on its dashboard page. Roll the adapter back, or relax the policy."

        - alert: TrustloraDrift
          expr: max by (tenant) (trustlora_drift_alarm) == 1
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.tenant }}'s images score lower than those that set its threshold. Its replies are not certified."
            action: "Look at what it rejects, and fix the source. If the change is lasting, raise audit_rate, send labels and recalibrate. If the cause is gone, DELETE /v1/tenants/{{ $labels.tenant }}/alarm."

        # The other two warnings have the alerts above.
        - alert: TrustloraRepeats
          expr: max by (tenant) (trustlora_warning{warning="repeats"}) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.tenant }} gets the same picture over and over, so drift and errors could go unseen."
            action: "Check for a stuck camera, or a caller that retries in a loop."

        # It resolves after an hour, since a tenant may do without a certificate on purpose.
        - alert: TrustloraCertificateLost
          expr: |
            tenant:trustlora_certified:min == 0
              and max_over_time(tenant:trustlora_certified:min[1h]) == 1
              unless on (tenant) trustlora_warning{warning=~"broken|drift"}
              unless on (tenant) trustlora_uncalibrated == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.tenant }}'s replies are no longer certified, though no alarm is up."
            action: "Find the change in its history, and undo it if it was not meant. Send changes with ?wait=certified."

        # Covers what the drift alarm cannot see: a shift in labels, and shifts while it has no window.
        # Rejections under an alarm, as with on_drift or on_broken, are left to that alarm's alert.
        - alert: TrustloraRejectionsHigh
          expr: |
            tenant:trustlora_rejection:ratio_rate5m > tenant:trustlora_expected_rejection:ratio + 0.15
              and tenant:trustlora_predictions:rate5m * 300 >= 100
              unless on (tenant) trustlora_warning{warning=~"broken|drift"}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.tenant }} sends {{ $value | humanizePercentage }} of its images to people, far more than expected."
            action: "Read the reasons on its dashboard page, and warn whoever handles the rejected images."

    - name: trustlora-service
      rules:
        - alert: TrustloraDown
          expr: up{job="trustlora"} == 0 or absent(up{job="trustlora"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ or $labels.instance $labels.job }} cannot be scraped."
            action: "Check /healthz and the log. If the service is up, check the key in prometheus.yml."

        - alert: TrustloraWorkerDown
          expr: trustlora_worker_up == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }}'s worker is dead or stuck, so it answers no predictions."
            action: "Restart it. Its log has the cause. If it comes back, check the GPU and its driver."

        - alert: TrustloraDatabaseDown
          expr: trustlora_database_up == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} cannot read its database. It predicts, but refuses writes."
            action: "Bring the database back, and restart no replica until then: none can start without it."

        - alert: TrustloraRefusing
          expr: |
            sum by (instance) (rate(trustlora_refusals_total{status=~"429|504"}[5m]))
              / sum by (instance) (rate(trustlora_request_duration_seconds_count[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} turns {{ $value | humanizePercentage }} of its requests away."
            action: "Read a refusal, which names the limit. Add replicas, or give the busiest tenant a rate limit."

        - alert: TrustloraFailing
          expr: |
            sum by (instance) (rate(trustlora_request_duration_seconds_count{status="5xx"}[5m]))
              / sum by (instance) (rate(trustlora_request_duration_seconds_count[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."
            action: "Read its log. A 503 is usually a full disk or a database that cannot be written."

        - alert: TrustloraBacklog
          expr: min_over_time(trustlora_queue_images[5m]) > 128
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} has had a long queue for minutes."
            action: "Send less, or use a faster device. If cache misses are frequent, raise --cache-bytes."
