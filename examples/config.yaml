pipeline:
  retention: 14d

diagnosis:
  detectors:
    straggler: {slower_by: 1.25}
  rules:
    - name: deep queue
      sql: SELECT device, port, max(peak_bytes) AS peak_bytes FROM queues GROUP BY ALL HAVING max(peak_bytes) > 5e6
      window: 10s
      severity: info
      summary: A queue passed 5 MB
      action: Compare its ECN thresholds with those of its peers.
