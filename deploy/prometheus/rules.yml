# Alerts about fabricscope itself, and about planning. Incidents need no rule: the service sends them to Alertmanager.
groups:
  - name: fabricscope
    rules:
      - alert: FabricscopeDown
        expr: up{job="fabricscope"} == 0 or absent(up{job="fabricscope"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: fabricscope cannot be scraped, so the fabric may be unwatched.
          action: Read the service's log, and start it again. It resumes from its store.

      - alert: FabricscopeStalled
        expr: fabricscope_status_age_seconds > 120
        labels: {severity: page}
        annotations:
          summary: The service's loop has not turned for {{ $value | humanizeDuration }}.
          action: Check the store's disk, then restart the service.

      - alert: FabricscopeNoCorrelator
        expr: max without (instance, pod) (fabricscope_correlator) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Workers are running, but none diagnoses or alerts.
          action: Start a process without --role worker, and check that Kafka answers.

      - alert: FabricscopeDataLost
        expr: >-
          increase(fabricscope_lost_messages_total[1h]) > 0
          or (fabricscope_lost_messages_total > 0 unless fabricscope_lost_messages_total offset 1h)
        labels: {severity: warn}
        annotations:
          summary: Kafka dropped telemetry before it was read.
          action: A telemetry_gap incident gives the time. Raise the topics' retention, or add workers.

      # A worker without partitions is a spare, and hears nothing by design. Only the freshest one counts.
      - alert: FabricscopeNoData
        expr: min without (instance, pod) (fabricscope_data_age_seconds) > 180
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No telemetry has arrived for {{ $value | humanizeDuration }}.
          action: Check the collectors and Kafka. No incident can be found meanwhile.

      - alert: FabricscopeBehind
        expr: fabricscope_catching_up == 1
        for: 10m
        labels: {severity: warn}
        annotations:
          summary: The service has been reading a backlog for 10 minutes, so alerts are late.
          action: Watch fabricscope_consumer_lag_messages. If it does not fall, add workers.

      - alert: FabricscopeLagGrowing
        expr: >-
          sum without (topic) (fabricscope_consumer_lag_messages) > 1000
          and sum without (topic) (deriv(fabricscope_consumer_lag_messages[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Telemetry arrives faster than it is read; {{ $value | humanize }} messages are waiting.
          action: Add workers, or poll the switches less often.

      - alert: FabricscopeRejects
        expr: >-
          rate(fabricscope_rejects_total[5m]) > 0.01 * sum without (table) (rate(fabricscope_rows_total[5m]))
          or (rate(fabricscope_rejects_total[5m]) > 0 unless sum without (table) (fabricscope_rows_total))
        for: 10m
        labels: {severity: warn}
        annotations:
          summary: More than 1% of the telemetry is being rejected.
          action: Run SELECT source, reason, count(*) FROM rejects GROUP BY ALL in fabricscope sql.

      - alert: FabricscopeDetectorFailing
        expr: fabricscope_detector_outcome{outcome="error"} == 1
        for: 5m
        labels: {severity: warn}
        annotations:
          summary: The {{ $labels.detector }} detector keeps failing, so its faults go unseen.
          action: The service's log has the error.

      - alert: FabricscopeAlertsUndelivered
        expr: fabricscope_alert_receiver_up == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Alerts are not reaching {{ $labels.receiver }}. They are kept and retried.
          action: The service's log has the cause. Look at the dashboard for open incidents meanwhile.

      - alert: FabricClockAhead
        expr: max by (device) (fabricscope_clock_ahead_seconds) > 0
        for: 10m
        labels: {severity: warn}
        annotations:
          summary: The clock of {{ $labels.device }} is {{ $value | humanizeDuration }} ahead.
          action: Check its NTP or PTP. Diagnosis allows for it, but SQL and the dashboard show its rows late.

      - alert: FabricClockBehind
        expr: max by (device) (-fabricscope_clock_ahead_seconds) > 0
        for: 10m
        labels: {severity: warn}
        annotations:
          summary: The clock of {{ $labels.device }} is {{ $value | humanizeDuration }} behind.
          action: Check its NTP or PTP, and its collector's delay. Diagnosis allows for it, but SQL and the dashboard do not.

      - alert: FabricNoHeadroom
        expr: fabricscope_n1_utilization_ratio > 1
        for: 30m
        labels: {severity: warn}
        annotations:
          summary: One more failure would load a link to {{ $value | humanizePercentage }}.
          action: Run fabricscope whatif on the store to see which, and put off any drain.

      - alert: FabricAdvisory
        expr: fabricscope_advisory{name!="n1_headroom"} == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The advisory {{ $labels.name }} has stood for an hour.
          action: The dashboard gives its details.
