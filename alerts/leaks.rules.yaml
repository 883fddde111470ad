# Growth rates and verdicts, for the dashboards. The leak alerts are in workloads.rules.yaml.
#
# A holder's `kind` is gpu (a process on a GPU), host (a process's RAM), workers (the processes of
# one job on a GPU, added up) or device (what a GPU has in use beside its known processes).
groups:
  - name: gpumem-growth
    interval: 1m
    rules:
      - record: holder:gpumem_growth_bytes_per_second:sustained
        expr: max without (_limit) (gpumem_growth_seen_bytes / gpumem_growth_seen_seconds)

      - record: holder:gpumem_time_left_seconds:min
        expr: gpumem_growth_time_left_seconds

      # The time left of each leak that alerts.
      - record: holder:gpumem_leak:held
        expr: min without (_subject, _action, _detail) (holder:gpumem_leak:described)

      # 3 leaking, 2 growing, 1 levelled off. A steady holder has none.
      - record: holder:gpumem_verdict:code
        expr: 3 * group without (severity, account, partition) (holder:gpumem_leak:due) or gpumem_growth_trend
