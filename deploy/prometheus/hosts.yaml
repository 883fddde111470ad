# For Slurm and bare hosts. List each host by the name that you would give to ssh.
scrape_configs:
  - job_name: gpumem-exporter
    scrape_interval: 15s
    static_configs:
      - targets:
          - localhost:19835
    relabel_configs:
      # Alerts name the host without its port.
      - source_labels: [__address__]
        regex: (.+):\d+
        target_label: node
