# promtool test rules rules.test.yml
rule_files: [rules.yml]
tests:
  - name: a healthy service, with a spare worker, a few rejects and a steady lag, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="fabricscope", instance="a"}', values: 1x90}
      - {series: 'fabricscope_status_age_seconds{instance="a"}', values: 1x90}
      - {series: 'fabricscope_data_age_seconds{instance="a"}', values: 60x90}
      - {series: 'fabricscope_data_age_seconds{instance="spare"}', values: 0+60x90}
      - {series: 'fabricscope_correlator{instance="a"}', values: 1x40 0x49}
      - {series: 'fabricscope_correlator{instance="spare"}', values: 0x41 1x48}
      - {series: 'fabricscope_lost_messages_total{instance="a"}', values: 0x90}
      - {series: 'fabricscope_catching_up{instance="a"}', values: 1x5 0x84}
      - {series: 'fabricscope_consumer_lag_messages{instance="a", topic="q"}', values: 2000x90}
      - {series: 'fabricscope_rows_total{instance="a", table="queues"}', values: 0+1000x90}
      - {series: 'fabricscope_rejects_total{instance="a"}', values: 0+5x90}
      - {series: 'fabricscope_detector_outcome{detector="pause", outcome="finding"}', values: 1x90}
      - {series: 'fabricscope_detector_outcome{detector="pause", outcome="error"}', values: 0x90}
      - {series: 'fabricscope_alert_receiver_up{receiver="oncall"}', values: 1x90}
      - {series: fabricscope_n1_utilization_ratio, values: 0.93x90}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: []}

  - name: each fault raises its own alert
    interval: 1m
    input_series:
      - {series: 'up{job="fabricscope", instance="a"}', values: 0x90}
      - {series: 'fabricscope_status_age_seconds{instance="a"}', values: 0+60x90}
      - {series: 'fabricscope_data_age_seconds{instance="a"}', values: 0+60x90}
      - {series: 'fabricscope_correlator{instance="a"}', values: 0x90}
      - {series: 'fabricscope_lost_messages_total{instance="a"}', values: 0x60 7x29}
      - {series: 'fabricscope_catching_up{instance="a"}', values: 1x90}
      - {series: 'fabricscope_consumer_lag_messages{instance="a", topic="q"}', values: 0+500x90}
      - {series: 'fabricscope_rows_total{instance="a", table="queues"}', values: 0+1000x90}
      - {series: 'fabricscope_rejects_total{instance="a"}', values: 0+20x90}
      - {series: 'fabricscope_detector_outcome{detector="pause", outcome="error"}', values: 1x90}
      - {series: 'fabricscope_alert_receiver_up{receiver="oncall"}', values: 0x90}
      - {series: 'fabricscope_clock_ahead_seconds{instance="a", device="leaf3"}', values: 300x90}
      - {series: 'fabricscope_clock_ahead_seconds{instance="a", device="leaf4"}', values: -120x90}
      - {series: fabricscope_n1_utilization_ratio, values: 1.4x90}
      - {series: 'fabricscope_advisory{name="ecn_drift"}', values: 1x90}
      - {series: 'fabricscope_advisory{name="n1_headroom"}', values: 1x90}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="FabricscopeDown", severity="page"}', value: 1}
          - {labels: '{alertname="FabricscopeStalled", severity="page"}', value: 1}
          - {labels: '{alertname="FabricscopeNoData", severity="page"}', value: 1}
          - {labels: '{alertname="FabricscopeNoCorrelator", severity="page"}', value: 1}
          - {labels: '{alertname="FabricscopeDataLost", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricscopeBehind", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricscopeLagGrowing", severity="page"}', value: 1}
          - {labels: '{alertname="FabricscopeRejects", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricscopeDetectorFailing", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricscopeAlertsUndelivered", severity="page"}', value: 1}
          - {labels: '{alertname="FabricClockAhead", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricClockBehind", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricNoHeadroom", severity="warn"}', value: 1}
          - {labels: '{alertname="FabricAdvisory", severity="info"}', value: 1}
    alert_rule_test:
      - alertname: FabricNoHeadroom
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warn}
            exp_annotations:
              summary: One more failure would load a link to 140%.
              action: Run fabricscope whatif on the store to see which, and put off any drain.

  - name: a target that has vanished is down, and rejects count when no row has ever been good
    interval: 1m
    input_series:
      - {series: 'fabricscope_rejects_total{instance="a"}', values: 0+20x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="FabricscopeDown"}', value: 1}
          - {labels: '{alertname="FabricscopeRejects"}', value: 1}
