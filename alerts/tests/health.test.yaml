rule_files: [../health.rules.yaml]
tests:
  - name: a first Xid alerts by its class, and then ends
    interval: 1m
    input_series:
      - {series: 'gpumem_device_xid_last_timestamp_seconds{instance="a", gpu="0", xid="31"}', values: _x5 290x70}
      - {series: 'gpumem_device_xid_last_timestamp_seconds{instance="a", gpu="1", xid="79"}', values: _x5 290x3 stale}
      - {series: 'gpumem_device_xid_last_timestamp_seconds{instance="a", gpu="2", xid="109"}', values: _x5 290x70}
      - {series: 'gpumem_device_xid_last_timestamp_seconds{instance="a", gpu="3", xid="45"}', values: _x5 290x70}
    promql_expr_test:
      - &silent {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m}
      - expr: count by (alertname, severity, xid) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="GPUXidApplicationFault", severity="warning", xid="31"}', value: 1}
          - &hardware {labels: '{alertname="GPUXidHardwareFault", severity="critical", xid="79"}', value: 1}
          - {labels: '{alertname="GPUXidOther", severity="warning", xid="109"}', value: 1}
      - expr: count by (alertname, severity, xid) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [*hardware]
      - {<<: *silent, eval_time: 65m}

  - name: a lost GPU pages, and one failed reading does not
    interval: 1m
    input_series:
      - {series: 'gpumem_device_up{instance="a", gpu="0"}', values: 1x4 0x10}
      - {series: 'gpumem_device_up{instance="a", gpu="1"}', values: 1x4 0 1x9}
      - {series: 'gpumem_device_up{instance="a", gpu="2"}', values: _x5 0 stale}
    promql_expr_test:
      - {<<: *silent, eval_time: 6m}
      - expr: count by (alertname, severity, gpu) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 8m
        exp_samples: [{labels: '{alertname="GPULost", severity="critical", gpu="0"}', value: 1}]

  - name: an unreachable driver alerts whatever its reason turns into, unless it was released
    interval: 1m
    input_series:
      - {series: 'gpumem_up{instance="a"}', values: 0x14}
      - {series: 'gpumem_driver_failure_info{instance="a", reason="timeout"}', values: 1x4 stale}
      - {series: 'gpumem_driver_failure_info{instance="a", reason="crashed"}', values: _x5 1x9}
      - {series: 'gpumem_up{instance="b"}', values: 0x14}
      - {series: 'gpumem_driver_failure_info{instance="b", reason="released"}', values: 1x14}
    promql_expr_test:
      - {<<: *silent, eval_time: 9m}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="GPUDriverUnreachable", instance="a"}', value: 1}]

  - name: an exporter that is down alerts for as long as it is, and other targets never do
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1 0x200}
      - {series: 'gpumem_up{job="pods", instance="a"}', values: 1 stale}
      - {series: 'up{job="pods", instance="not-ours"}', values: 1 0x200}
      - {series: 'up{job="node", instance="a"}', values: 1 0x200}
      - {series: 'up{job="monitoring/gpumem-exporter", instance="never-up"}', values: _ 0x200}
    promql_expr_test:
      - {<<: *silent, eval_time: 10m}
      - &down
        expr: count by (alertname, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="GPUMemExporterDown", job="pods", instance="a"}', value: 1}
          - {labels: '{alertname="GPUMemExporterDown", job="monitoring/gpumem-exporter", instance="never-up"}', value: 1}
      - {<<: *down, eval_time: 200m}

  - name: a blind exporter raises one alert a node
    interval: 1m
    input_series:
      - {series: 'gpumem_device_blind{instance="a", gpu="0"}', values: 1x15}
      - {series: 'gpumem_device_blind{instance="a", gpu="1"}', values: 1x15}
      - {series: 'gpumem_device_blind{instance="b", gpu="0"}', values: 0x15}
      - {series: 'gpumem_source_success{instance="a", source="driver_processes"}', values: 0x15}
      - {series: 'gpumem_source_success{instance="b", source="driver_processes"}', values: 1x15}
      - {series: 'gpumem_source_success{instance="unlisted", source="driver_processes"}', values: 0x15}
    promql_expr_test:
      - {<<: *silent, eval_time: 14m}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GPUMemExporterBlind", instance="a"}', value: 1}
          - {labels: '{alertname="GPUMemExporterBlind", instance="unlisted"}', value: 1}
