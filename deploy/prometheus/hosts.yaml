# Prometheus's configuration for Slurm and bare hosts. Use it whole, or copy from it.
rule_files:
  - /etc/gpumem/alerts/*.rules.yaml  # from: gpumem-exporter assets /etc/gpumem

alerting:
  alertmanagers:
    - static_configs:
        - targets: [localhost:9093]

scrape_configs:
  - job_name: gpumem-exporter
    scrape_interval: 15s
    static_configs:
      # Each host, by the name that you would give to ssh.
      - targets:
          - localhost:19835
    relabel_configs:
      # Alerts name the host without its port.
      - source_labels: [__address__]
        regex: (.+):\d+
        target_label: node
