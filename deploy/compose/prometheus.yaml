global:
  scrape_interval: 15s
rule_files:
  - alerts/*.rules.yaml
alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]
scrape_configs:
  - job_name: gpumem-exporter
    static_configs:
      - targets: [exporter:19835]
        # This machine's name in alerts and dashboards.
        labels: {instance: localhost, node: localhost}
