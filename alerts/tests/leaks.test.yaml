# promtool test rules alerts/tests/*.test.yaml. Gigabytes here are 1e9 bytes.
rule_files: [../settings.rules.yaml, ../leaks.rules.yaml]
group_eval_order: [gpumem-settings, gpumem-leaks]
tests:
  - name: a steady leak pages once it has grown by more than is left, and ends with the process
    interval: 1m
    input_series:
      - series: gpumem_process_memory_used_bytes{instance="a", gpu="0", gpu_uuid="A", pid="1", user="ann", team="x"}
        values: 10e9+600e6x70 stale
      - series: gpumem_device_memory_free_bytes{instance="a", gpu="0", gpu_uuid="A"}
        values: 48e9-600e6x70 58e9x10
      - series: gpumem_up{instance="a"}
        values: 1x80
    promql_expr_test:
      - &silent {expr: 'ALERTS{alertstate="firing"}', eval_time: 52m}
      - expr: count by (alertname, severity, gpu, pid, user, team) (ALERTS{alertstate="firing"})
        eval_time: 54m
        exp_samples:
          - {labels: '{alertname="GPUMemoryLeak", severity="critical", gpu="0", pid="1", user="ann", team="x"}', value: 1}
      - expr: sum(holder:gpumem_growth_bytes_per_second:sustained)
        eval_time: 60m
        exp_samples: [{labels: "{}", value: 1e7}]
      - expr: round(sum(holder:gpumem_time_left_seconds:min))
        eval_time: 60m
        exp_samples: [{labels: "{}", value: 1200}]
      - expr: sum(holder:gpumem_verdict:code)
        eval_time: 60m
        exp_samples: [{labels: "{}", value: 3}]
      - {<<: *silent, eval_time: 77m}

  - name: workers that leak on one GPU share what is free, and a slow neighbour is not paged
    interval: 1m
    input_series:
      - series: gpumem_process_memory_used_bytes{instance="a", gpu_uuid="A", pid="1", user="ann"}
        values: 5e9+294e6x60
      - series: gpumem_process_memory_used_bytes{instance="a", gpu_uuid="A", pid="2", user="ann"}
        values: 5e9+294e6x60
      - series: gpumem_process_memory_used_bytes{instance="a", gpu_uuid="A", pid="3", user="bob"}
        values: 5e9+12e6x60
      - series: gpumem_device_memory_free_bytes{instance="a", gpu_uuid="A"}
        values: 48e9-600e6x60
    promql_expr_test:
      - expr: round(sum by (pid) (holder:gpumem_leak:held))
        eval_time: 60m
        exp_samples: [{labels: '{pid="1"}', value: 1200}, {labels: '{pid="2"}', value: 1200}]
      - expr: count by (alertname) (ALERTS)
        eval_time: 60m
        exp_samples: [{labels: '{alertname="GPUMemoryLeak"}', value: 2}]

  - name: host RAM leaks page against the limit or the node, and a mapped file does not
    interval: 1m
    input_series:
      - series: gpumem_process_host_memory_bytes{instance="limited", pid="1"}
        values: 1e9+60e6x60
      - series: gpumem_process_host_memory_headroom_bytes{instance="limited", pid="1"}
        values: 4.2e9-60e6x60
      - series: gpumem_host_memory_available_bytes{instance="limited"}
        values: 500e9-60e6x60
      - series: gpumem_process_host_memory_bytes{instance="unlimited", pid="1"}
        values: 1e9+60e6x60
      - series: gpumem_host_memory_available_bytes{instance="unlimited"}
        values: 4.8e9-60e6x60
      - series: gpumem_process_host_memory_bytes{instance="roomy", pid="1"}
        values: 1e9+60e6x60
      - series: gpumem_host_memory_available_bytes{instance="roomy"}
        values: 500e9-60e6x60
      - series: gpumem_process_host_memory_bytes{instance="mapped", pid="1"}
        values: 1e9+60e6x60
      - series: gpumem_process_host_memory_headroom_bytes{instance="mapped", pid="1"}
        values: 0.6e9x60
      - series: gpumem_host_memory_available_bytes{instance="mapped"}
        values: 1.2e9x60
    promql_expr_test:
      - expr: |
          round(sum by (instance) (holder:gpumem_leak:held), 300)
          * on (instance) group_left (alertname) ALERTS{severity="critical"}
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="HostMemoryLeak", instance="limited"}', value: 600}
          - {labels: '{alertname="HostMemoryLeak", instance="unlimited"}', value: 1200}

  - name: a slow neighbour is not paged for the node's RAM, but is for a limit of its own
    interval: 1m
    input_series:
      - series: gpumem_process_host_memory_bytes{instance="a", pid="1", pod="fast"}
        values: 1e9+600e6x90
      - series: gpumem_process_host_memory_bytes{instance="a", pid="2", pod="slow"}
        values: 1e9+60e6x90
      - series: gpumem_process_host_memory_bytes{instance="a", pid="3", pod="limited"}
        values: 1e9+60e6x90
      - series: gpumem_process_host_memory_headroom_bytes{instance="a", pid="3", pod="limited"}
        values: 5.7e9-60e6x90
      - series: gpumem_host_memory_available_bytes{instance="a"}
        values: 75e9-720e6x90
    promql_expr_test:
      - expr: count by (alertname, pod) (ALERTS)
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="HostMemoryLeak", pod="fast"}', value: 1}
          - {labels: '{alertname="HostMemoryLeak", pod="limited"}', value: 1}

  - name: a pool that levels off near the top gets a headroom warning, a preallocation nothing
    interval: 1m
    input_series:
      - series: gpumem_process_memory_used_bytes{instance="a", gpu_uuid="full", pid="1"}
        values: &pool 1e9 30e9x18 55e9x19 68e9x19 74e9x19 77e9x120
      - series: gpumem_device_memory_free_bytes{instance="a", gpu_uuid="full"}
        values: 50e9x19 25e9x19 12e9x19 6e9x19 3.9e9x120
      - series: gpumem_device_memory_total_bytes{instance="a", gpu_uuid="full"}
        values: 80e9x200
      - series: gpumem_process_memory_used_bytes{instance="a", gpu_uuid="roomy", pid="2"}
        values: *pool
      - series: gpumem_device_memory_free_bytes{instance="a", gpu_uuid="roomy"}
        values: 50e9x19 25e9x19 12e9x19 6e9x19 4.1e9x120
      - series: gpumem_device_memory_total_bytes{instance="a", gpu_uuid="roomy"}
        values: 80e9x200
      - series: gpumem_process_memory_used_bytes{instance="a", gpu_uuid="server", pid="3"}
        values: 1e9+13e9x6 79e9x193
      - series: gpumem_device_memory_free_bytes{instance="a", gpu_uuid="server"}
        values: 79e9-13e9x6 1e9x193
      - series: gpumem_device_memory_total_bytes{instance="a", gpu_uuid="server"}
        values: 80e9x200
    promql_expr_test:
      - expr: sum by (pid) (holder:gpumem_verdict:code)
        eval_time: 90m
        exp_samples:
          - {labels: '{pid="1"}', value: 2}
          - {labels: '{pid="2"}', value: 2}
          - {labels: '{pid="3"}', value: 0}
      - expr: sum by (pid) (holder:gpumem_verdict:code)
        eval_time: 160m
        exp_samples:
          - {labels: '{pid="1"}', value: 1}
          - {labels: '{pid="2"}', value: 1}
          - {labels: '{pid="3"}', value: 0}
      - expr: count by (alertname, pid) (count_over_time(ALERTS{alertstate="firing"}[4h]))
        eval_time: 200m
        exp_samples: [{labels: '{alertname="GPUMemoryHeadroomLow", pid="1"}', value: 1}]
