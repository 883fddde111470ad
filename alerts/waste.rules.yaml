# How many GPUs are wasted, by whom, and which jobs have left theirs unused for too long?
groups:
  # GPU-hours are sums over these samples, so the interval must stay one minute.
  - name: gpumem-waste
    interval: 1m
    rules:
      # The nodes that were counted in this minute, so that no waste can be told from no data.
      - record: instance:gpumem_waste:counted
        expr: gpumem_up == 1

      # The node says which GPUs are wasted, but not whether a job is stalled. A stall takes the
      # place of idleness. Its weakest sign is not charged.
      - record: owner:gpumem_gpus:by_state
        expr: |
          sum without (gpu, gpu_uuid, container, _job) (
            gpumem_waste_gpus{state!="suspect"}
            unless on (cluster, instance, gpu_uuid, _job) process:gpumem_stalled:seen > 1
          )
      - record: owner:gpumem_gpus:by_state
        labels: {state: stalled}
        expr: |
          sum without (gpu, gpu_uuid, container, _job, state) (
            gpumem_waste_gpus{state=~"suspect|idle"}
            and on (cluster, instance, gpu_uuid, _job) process:gpumem_stalled:seen > 1
          )
      - record: owner:gpumem_wasted_bytes:by_state
        expr: |
          sum without (gpu, gpu_uuid, pid, command, container, reason) (
            process:gpumem_memory_bytes:by_state{state=~"orphaned|stopped"}
            or process:gpumem_memory_bytes:by_state{state="idle"}
            unless on (cluster, instance, gpu_uuid, pid) process:gpumem_stalled:seen > 1
          )
      - record: owner:gpumem_wasted_bytes:by_state
        labels: {state: stalled}
        expr: |
          sum without (gpu, gpu_uuid, pid, command, container, _subject, _job, _role, _alone, _power_fell, _long) (
            rank:gpumem_memory_bytes:suspect
            and on (cluster, instance, gpu_uuid, pid) process:gpumem_stalled:seen > 1
            unless on (cluster, instance, gpu_uuid, pid) process:gpumem_memory_bytes:by_state{state=~"orphaned|stopped"}
          )

  # These read each other's results, so keep them in one group, in this order.
  - name: gpumem-unused
    interval: 1m
    rules:
      # For how long each GPU has been unused, unless its job or one of its processes is exempt. A
      # node's findings outlast ten minutes in which its allocations can't be read.
      - record: allocation:gpumem_unused_seconds:latest
        expr: |
          time() - (
            gpumem_allocation_unused_since_seconds{gpumem_idle!~"(?i)allowed"}
            or last_over_time(gpumem_allocation_unused_since_seconds{gpumem_idle!~"(?i)allowed"}[10m])
            unless on (cluster, instance) gpumem_source_success{source="allocations"} == 1
          )
          unless on (cluster, instance, gpu_uuid, namespace, pod, job_id) last_over_time(allocation:gpumem_idle_exempt:selected[10m])
          unless on (cluster, instance, namespace, pod) last_over_time(process:gpumem_idle_exempt_bytes:selected{pod!=""}[10m])
          unless on (cluster, instance, job_id) last_over_time(process:gpumem_idle_exempt_bytes:selected{job_id!=""}[10m])
      - record: allocation:gpumem_unused_seconds:overdue
        expr: |
          allocation:gpumem_unused_seconds:latest
          >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="unused_seconds"}
          or allocation:gpumem_unused_seconds:latest >= scalar(max(fleet:gpumem_setting:effective{name="unused_seconds"}))
          unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="unused_seconds"}

      # The figures in the ticket's summary, over all the job's nodes that this Prometheus scrapes.
      - record: instance:gpumem_allocated_devices:of_unused
        expr: last_over_time(gpumem_job_allocated_devices[15m]) and on (cluster, _job) allocation:gpumem_unused_seconds:latest
      - record: job:gpumem_unused:figures
        labels: {figure: given}
        expr: sum by (cluster, _job) (instance:gpumem_allocated_devices:of_unused)
      - record: job:gpumem_unused:figures
        labels: {figure: nodes}
        expr: count by (cluster, _job) (instance:gpumem_allocated_devices:of_unused)
      - record: job:gpumem_unused:figures
        labels: {figure: used}
        expr: |
          sum by (cluster, _job) (instance:gpumem_allocated_devices:of_unused)
          - count by (cluster, _job) (group by (cluster, _job, gpu_uuid, pod) (allocation:gpumem_unused_seconds:overdue))
      - record: job:gpumem_unused:figures
        labels: {figure: seconds}
        expr: min by (cluster, _job) (allocation:gpumem_unused_seconds:overdue)
