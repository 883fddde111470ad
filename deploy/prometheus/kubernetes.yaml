# For a Prometheus without the operator: it finds the chart's pods through the API, and needs `list`
# and `watch` on pods. Leave `namespace`, `pod` and `container` unset here: they name the workload.
# The chart's NetworkPolicy must admit this Prometheus: see networkPolicy.from in docs/kubernetes.md.
scrape_configs:
  - job_name: gpumem-exporter
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=gpumem-exporter,app.kubernetes.io/component=exporter
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Failed|Succeeded
        action: drop
      # The pod's address changes at a rollout. The node's name keeps each series' history.
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
