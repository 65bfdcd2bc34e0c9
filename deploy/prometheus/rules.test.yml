# promtool test rules rules.test.yml
rule_files: [recording.yml, alerts.yml]
evaluation_interval: 1m

tests:
  - name: Ratios add up over replicas, and an idle tenant has none
    interval: 1m
    input_series:
      - {series: 'trustlora_predictions_total{tenant="a", decision="accept", instance="1"}', values: 0+180x10}
      - {series: 'trustlora_predictions_total{tenant="a", decision="reject", instance="2"}', values: 0+60x10}
      - {series: 'trustlora_predictions_total{tenant="idle", decision="reject", instance="1"}', values: 7x10}
      - {series: 'trustlora_score_percentile_bucket{tenant="a", le="0.2"}', values: 0+60x10}
      - {series: 'trustlora_score_percentile_count{tenant="a"}', values: 0+120x10}
      - {series: 'trustlora_request_duration_seconds_bucket{job="j", route="/v1/predict", status="2xx", le="1.0"}', values: 0+60x10}
      - {series: 'trustlora_request_duration_seconds_bucket{job="j", route="/v1/predict", status="2xx", le="+Inf"}', values: 0+60x10}
    promql_expr_test:
      - expr: tenant:trustlora_rejection:ratio_rate5m
        eval_time: 10m
        exp_samples: [{labels: 'tenant:trustlora_rejection:ratio_rate5m{tenant="a"}', value: 0.25}]
      - expr: tenant:trustlora_low_scores:ratio_rate5m
        eval_time: 10m
        exp_samples: [{labels: 'tenant:trustlora_low_scores:ratio_rate5m{tenant="a"}', value: 0.5}]
      - expr: job:trustlora_predict_seconds:p95_rate5m
        eval_time: 10m
        exp_samples: [{labels: 'job:trustlora_predict_seconds:p95_rate5m{job="j"}', value: 0.95}]

  - name: One replica's alarm fires, and then resolves
    interval: 1m
    input_series:
      - {series: 'trustlora_drift_alarm{tenant="a", instance="1"}', values: 0 1 1 1 1 0}
      - {series: 'trustlora_drift_alarm{tenant="a", instance="2"}', values: 0x5}
      - {series: 'up{job="trustlora"}', values: 1x6}
      - {series: 'trustlora_risk_alarm{tenant="a"}', values: 0 1 1 1 1 0}
      - {series: 'trustlora_uncalibrated{tenant="a"}', values: 0 1 1 1 1 0}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 0m, exp_samples: []}
      - expr: count by (alertname, tenant, severity) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="TrustloraDrift", tenant="a", severity="warning"}', value: 1}
          - {labels: '{alertname="TrustloraPromiseBroken", tenant="a", severity="critical"}', value: 1}
          - {labels: '{alertname="TrustloraUncalibrated", tenant="a", severity="critical"}', value: 1}
      - {expr: ALERTS, eval_time: 6m, exp_samples: []}

  - name: Rejections alert only far above the expected share, and with enough traffic
    interval: 1m
    input_series:
      - {series: 'trustlora_predictions_total{tenant="high", decision="accept"}', values: 0+60x30}
      - {series: 'trustlora_predictions_total{tenant="high", decision="reject"}', values: 0+60x30}
      - {series: 'trustlora_expected_rejection_ratio{tenant="high"}', values: 0.1x30}
      - {series: 'trustlora_predictions_total{tenant="strict", decision="accept"}', values: 0+60x30}
      - {series: 'trustlora_predictions_total{tenant="strict", decision="reject"}', values: 0+60x30}
      - {series: 'trustlora_expected_rejection_ratio{tenant="strict"}', values: 0.45x30}
      - {series: 'trustlora_predictions_total{tenant="quiet", decision="reject"}', values: 0+1x30}
      - {series: 'trustlora_expected_rejection_ratio{tenant="quiet"}', values: 0.1x30}
    alert_rule_test:
      - {alertname: TrustloraRejectionsHigh, eval_time: 10m, exp_alerts: []}
      - alertname: TrustloraRejectionsHigh
        eval_time: 25m
        exp_alerts:
          - exp_labels: {tenant: high, severity: warning}
            exp_annotations:
              summary: high sends 50% of its images to people, far more than expected.
              action: Read the reasons on its dashboard page, and warn whoever handles the rejected images.

  - name: Each cause of a lost certificate or a warning has one alert
    interval: 1m
    input_series:
      - {series: 'up{job="trustlora"}', values: 1x70}
      - {series: 'trustlora_certified{tenant="broken"}', values: 1 0x69}
      - {series: 'trustlora_warning{tenant="broken", warning="broken"}', values: _ 1x69}
      - {series: 'trustlora_risk_alarm{tenant="broken"}', values: 0 1x69}
      - {series: 'trustlora_predictions_total{tenant="broken", decision="reject"}', values: 0+60x70}
      - {series: 'trustlora_expected_rejection_ratio{tenant="broken"}', values: 0.1x70}
      - {series: 'trustlora_certified{tenant="drift"}', values: 1 0x69}
      - {series: 'trustlora_warning{tenant="drift", warning="drift"}', values: _ 1x69}
      - {series: 'trustlora_drift_alarm{tenant="drift"}', values: 0 1x69}
      - {series: 'trustlora_predictions_total{tenant="drift", decision="reject"}', values: 0+60x70}
      - {series: 'trustlora_expected_rejection_ratio{tenant="drift"}', values: 0.1x70}
      - {series: 'trustlora_certified{tenant="stuck"}', values: 1x70}
      - {series: 'trustlora_warning{tenant="stuck", warning="repeats", instance="1"}', values: 1x30 stale}
      - {series: 'trustlora_warning{tenant="stuck", warning="repeats", instance="2"}', values: 1x30 stale}
      - {series: 'trustlora_certified{tenant="ruined"}', values: 1 0x69}
      - {series: 'trustlora_uncalibrated{tenant="ruined"}', values: 0 1x69}
      - {series: 'trustlora_certified{tenant="swapped", instance="1"}', values: 1 0x69}
      - {series: 'trustlora_certified{tenant="swapped", instance="2"}', values: 1x70}
      - {series: 'trustlora_uncalibrated{tenant="swapped"}', values: 0x70}
      - {series: 'trustlora_certified{tenant="calibrating"}', values: 1 0x9 1x59}
      - {series: 'trustlora_certified{tenant="never"}', values: 0x70}
    promql_expr_test:
      - expr: count by (alertname, tenant) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="TrustloraPromiseBroken", tenant="broken"}', value: 1}
          - {labels: '{alertname="TrustloraDrift", tenant="drift"}', value: 1}
          - {labels: '{alertname="TrustloraRepeats", tenant="stuck"}', value: 1}
          - {labels: '{alertname="TrustloraUncalibrated", tenant="ruined"}', value: 1}
          - {labels: '{alertname="TrustloraCertificateLost", tenant="swapped"}', value: 1}
      - expr: tenant_warning:trustlora_warning:max{tenant="stuck"}
        eval_time: 25m
        exp_samples: [{labels: 'tenant_warning:trustlora_warning:max{tenant="stuck", warning="repeats"}', value: 1}]
      - {expr: 'ALERTS{tenant="calibrating", alertstate="firing"}', eval_time: 10m, exp_samples: []}
      - {expr: 'ALERTS{tenant=~"stuck|swapped"}', eval_time: 65m, exp_samples: []}

  - name: It is down too when no replica is left to discover
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="TrustloraDown"}', value: 1}]

  - name: Only the sick instance alerts
    interval: 1m
    input_series:
      - {series: 'up{job="trustlora", instance="sick"}', values: 0x15}
      - {series: 'up{job="trustlora", instance="well"}', values: 1x15}
      - {series: 'trustlora_request_duration_seconds_count{instance="sick", status="5xx"}', values: 0+10x15}
      - {series: 'trustlora_request_duration_seconds_count{instance="well", status="5xx"}', values: 0+1x15}
      - {series: 'trustlora_request_duration_seconds_count{instance="well", status="2xx"}', values: 0+900x15}
      - {series: 'trustlora_refusals_total{instance="sick", status="429"}', values: 0+5x15}
      - {series: 'trustlora_refusals_total{instance="well", status="429"}', values: 0+5x15}
      - {series: 'trustlora_worker_up{instance="sick"}', values: 0x15}
      - {series: 'trustlora_worker_up{instance="well"}', values: 1x15}
      - {series: 'trustlora_database_up{instance="sick"}', values: 0x15}
      - {series: 'trustlora_database_up{instance="well"}', values: 1x14 0}
      - {series: 'trustlora_queue_images{instance="sick"}', values: 300x15}
      - {series: 'trustlora_queue_images{instance="well"}', values: 300 0 300 300 0 300 300 0 300 300 0 300 300 0 300 300}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TrustloraDown", instance="sick"}', value: 1}
          - {labels: '{alertname="TrustloraWorkerDown", instance="sick"}', value: 1}
          - {labels: '{alertname="TrustloraDatabaseDown", instance="sick"}', value: 1}
          - {labels: '{alertname="TrustloraRefusing", instance="sick"}', value: 1}
          - {labels: '{alertname="TrustloraFailing", instance="sick"}', value: 1}
          - {labels: '{alertname="TrustloraBacklog", instance="sick"}', value: 1}
