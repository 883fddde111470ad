# Who holds GPU memory without using it, and which of them hold enough for a ticket?
groups:
  # These read each other's results, so keep them in one group, in this order.
  - name: gpumem-holders
    interval: 1m
    rules:
      # Each process that is not plainly at work: its memory, its state and its alert's text.
      - record: process:gpumem_finding_bytes:by_state
        expr: |
          max without (_program) (gpumem_finding_memory_bytes)
          + on (cluster, instance, gpu_uuid, pid) group_left (state, reason)
          0 * topk by (cluster, instance, gpu_uuid, pid) (1, gpumem_process_state_since_seconds)
      - record: process:gpumem_finding_bytes:by_state
        labels: {state: outside}
        expr: |
          max without (_program, _detail) (
            gpumem_finding_memory_bytes and on (cluster, instance, gpu_uuid, pid) gpumem_process_outside_allocation
          )

      # For accounting. Exempt processes count too.
      - record: process:gpumem_memory_bytes:by_state
        expr: max without (_subject, _action, _detail) (process:gpumem_finding_bytes:by_state{state!="outside"})
      - record: owner:gpumem_idle_bytes:sum
        expr: |
          sum without (gpu, gpu_uuid, pid, command, container, state, reason) (
            process:gpumem_memory_bytes:by_state{state=~"idle|stopped|orphaned"}
          )
      - record: owner:gpumem_barely_used_bytes:sum
        expr: |
          sum without (gpu, gpu_uuid, pid, command, container, state) (
            process:gpumem_memory_bytes:by_state{state="barely_used"}
          )

      # A node's GPU memory, split so that the states add up to all but the driver's reserve.
      - record: instance:gpumem_memory_bytes:by_state
        expr: sum by (cluster, job, instance, node, state) (process:gpumem_memory_bytes:by_state)
      - record: instance:gpumem_memory_bytes:by_state
        labels: {state: active}
        expr: sum by (cluster, job, instance, node) (gpumem_node_memory_held_bytes or -process:gpumem_memory_bytes:by_state)
      - record: instance:gpumem_memory_bytes:by_state
        labels: {state: unattributed}
        expr: sum by (cluster, job, instance, node) (gpumem_node_memory_unattributed_bytes)
      - record: instance:gpumem_memory_bytes:by_state
        labels: {state: free}
        expr: sum by (cluster, job, instance, node) (gpumem_node_memory_free_bytes)

      # For the alerts. A node's findings outlast five minutes in which it does not answer, so that a
      # missed scrape does not start an alert's wait again.
      - record: process:gpumem_finding_bytes:latest
        expr: |
          process:gpumem_finding_bytes:by_state{state=~"idle|stopped|orphaned|outside"}
          or last_over_time(process:gpumem_finding_bytes:by_state{state=~"idle|stopped|orphaned|outside"}[5m])
          unless on (cluster, instance) gpumem_up == 1

      - record: process:gpumem_finding_bytes:over_threshold
        labels: {state: stopped}
        expr: |
          process:gpumem_finding_bytes:latest{state="stopped"}
          >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="stopped_bytes"}
          or process:gpumem_finding_bytes:latest{state="stopped"} >= scalar(max(fleet:gpumem_setting:effective{name="stopped_bytes"}))
          unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="stopped_bytes"}
      - record: process:gpumem_finding_bytes:over_threshold
        labels: {state: outside}
        expr: |
          process:gpumem_finding_bytes:latest{state="outside"}
          >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="outside_bytes"}
          or process:gpumem_finding_bytes:latest{state="outside"} >= scalar(max(fleet:gpumem_setting:effective{name="outside_bytes"}))
          unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="outside_bytes"}
      - record: process:gpumem_finding_bytes:over_threshold
        labels: {state: idle}
        expr: |
          (
            process:gpumem_finding_bytes:latest{state="idle"}
            >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="idle_bytes"}
            or process:gpumem_finding_bytes:latest{state="idle"} >= scalar(max(fleet:gpumem_setting:effective{name="idle_bytes"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="idle_bytes"}
          )
          unless on (cluster, instance, pid) last_over_time(process:gpumem_idle_exempt_bytes:selected[10m])

      # An owner's idle processes on a node, added up. Without a pod or a batch job, that is a user's.
      # Their subjects are cut before the process's name.
      - record: owner:gpumem_idle_bytes:latest
        expr: |
          sum without (gpu, gpu_uuid, pid, command, container, _action) (label_replace(
            topk by (cluster, instance, gpu_uuid, pid) (1, process:gpumem_finding_bytes:latest{state="idle"})
            unless on (cluster, instance, pid) last_over_time(process:gpumem_idle_exempt_bytes:selected[10m]),
            "_subject", "$1", "_subject", "(.*?): .*"
          ))
      - record: owner:gpumem_idle_bytes:over_threshold
        expr: |
          owner:gpumem_idle_bytes:latest
          >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="idle_bytes"}
          or owner:gpumem_idle_bytes:latest >= scalar(max(fleet:gpumem_setting:effective{name="idle_bytes"}))
          unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="idle_bytes"}
