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
