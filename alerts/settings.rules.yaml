# Your thresholds, in seconds and bytes. Edit them and reload Prometheus: a change takes effect
# within three minutes. How long a condition must hold is each alert's `for`.
groups:
  - name: gpumem-settings
    interval: 1m
    rules:
      # A leak pages when memory will run out sooner than this.
      - record: fleet:gpumem_setting:value
        labels: {name: leak_page_seconds}
        expr: vector(4 * 3600)
      # With 0, every leak page is a ticket instead: for a team's first weeks.
      - record: fleet:gpumem_setting:value
        labels: {name: leak_pages}
        expr: vector(1)
      # A slow leak raises a warning when memory will run out sooner than this.
      - record: fleet:gpumem_setting:value
        labels: {name: leak_warning_seconds}
        expr: vector(7 * 24 * 3600)
      # A pool that has levelled off raises a warning when less than this share of the GPU is free.
      - record: fleet:gpumem_setting:value
        labels: {name: headroom_ratio}
        expr: vector(0.05)
      # An idle process, or a job's small idle processes together, must hold this much.
      - record: fleet:gpumem_setting:value
        labels: {name: idle_bytes}
        expr: vector(2 * 1024^3)
      # A stopped process must hold this much.
      - record: fleet:gpumem_setting:value
        labels: {name: stopped_bytes}
        expr: vector(256 * 1024^2)
      # A GPU must have this much in use that is charged to no process.
      - record: fleet:gpumem_setting:value
        labels: {name: unattributed_bytes}
        expr: vector(1024^3)
      # A job must leave a GPU that it was given unused for this long. Allow for start-up and data staging.
      - record: fleet:gpumem_setting:value
        labels: {name: unused_seconds}
        expr: vector(2 * 3600)
      # A busy GPU can be stalled only while it draws less than this share of its power limit.
      - record: fleet:gpumem_setting:value
        labels: {name: stall_power_ratio}
        expr: vector(0.3)
      # A process must hold this much of a GPU that its job or pod was not given.
      - record: fleet:gpumem_setting:value
        labels: {name: outside_bytes}
        expr: vector(64 * 1024^2)
      # What a GPU costs for an hour, in your currency, for the dashboards and `report`. 0 shows no price.
      - record: fleet:gpumem_setting:value
        labels: {name: gpu_hour_price}
        expr: vector(0)

      # A threshold for one team: add a rule like this. `match` lists the labels of its selector, which
      # may be namespace, account, partition, user, workload and allowed pod labels. The most specific rule wins.
      # Its value is a plain number, without vector().
      # - record: owner:gpumem_setting:override
      #   labels: {name: idle_bytes, match: namespace}
      #   expr: 8 * 1024^3 * present_over_time(gpumem_owner_info{namespace="notebooks"}[1h])

      # Jobs and pods that may leave their GPUs unused. One that has an exempt process needs no line here.
      #   or gpumem_device_allocation_info{partition="interactive"}
      - record: allocation:gpumem_idle_exempt:selected
        expr: |
          gpumem_device_allocation_info{gpumem_idle=~"(?i)allowed"}

      # Processes that are meant to wait, and raise no idle or job alert.
      # Add one `or` line for each kind:
      #   or gpumem_process_memory_used_bytes{command="tritonserver"}
      #   or gpumem_process_memory_used_bytes{namespace="serving"}
      # `gpumem_idle` is a pod label, once the exporter's kubernetes.pod_labels lets it through.
      - record: process:gpumem_idle_exempt_bytes:selected
        expr: |
          gpumem_process_memory_used_bytes{gpumem_idle=~"(?i)allowed"}
          or gpumem_process_memory_used_bytes{command=~"Xorg|Xwayland|gnome-shell|nvidia-cuda-mps"}
