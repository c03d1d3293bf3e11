global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: fabricscope  # FabricscopeDown looks for this name
    static_configs:
      - targets: ["fabricscope:9464"]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
