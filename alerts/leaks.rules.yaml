# Is memory leaking, and how long until it runs out? docs/alerts.md explains the idea.
#
# One detector watches three kinds of holder: a process on a GPU (kind="gpu"), a process's host RAM
# (kind="host"), and the workers of one job on a GPU, added up (kind="workers"). The rules read
# each other's results, so keep them in one group, in this order.
#
# Prometheus searches for all of a query's series as far back as any part of it looks, so rules
# that look far back read few series.
groups:
  - name: gpumem-leaks
    interval: 1m
    rules:
      # 1. The floor: what a holder kept throughout the last five minutes. Spikes don't move it.

      - record: workers:gpumem_processes:count
        expr: count without (pid, command) (gpumem_process_memory_used_bytes{user!=""}) > 1
      - record: workers:gpumem_memory_bytes:sum
        expr: |
          sum without (pid, command) (gpumem_process_memory_used_bytes{user!=""})
          and workers:gpumem_processes:count
      - record: holder:gpumem_floor_bytes:min5m
        labels: {kind: gpu}
        expr: min_over_time(gpumem_process_memory_used_bytes{pid!="other"}[5m])
      # Host RAM never stands quite still, so it is rounded to 64 MiB.
      - record: holder:gpumem_floor_bytes:min5m
        labels: {kind: host}
        expr: round(min_over_time(gpumem_process_host_memory_bytes{pid!="other"}[5m]), 64 * 1024^2)
      - record: holder:gpumem_floor_bytes:min5m
        labels: {kind: workers}
        expr: min_over_time(workers:gpumem_memory_bytes:sum[5m])

      # 2. Steps: by how much the floor has just passed its high-water mark of six hours. Noise and
      # cycles only return to their mark. From here on, a flat holder has no series.

      - record: holder:gpumem_floor_bytes:rising
        expr: holder:gpumem_floor_bytes:min5m and idelta(holder:gpumem_floor_bytes:min5m[15m]) > 0
      # Workers count only while their number rises. Otherwise each is judged on its own.
      - record: holder:gpumem_step_bytes:delta
        expr: |
          holder:gpumem_floor_bytes:rising
          - (
            max_over_time(holder:gpumem_floor_bytes:mark[6h])
            or max_over_time(holder:gpumem_floor_bytes:startup_mark[6h])
          ) > 0
          unless ignoring (kind)
          workers:gpumem_processes:count <= min_over_time(workers:gpumem_processes:count[15m])
      # The first 15 minutes are marked apart, so that a start-up peak hides no later leak.
      - record: holder:gpumem_floor_bytes:mark
        expr: |
          holder:gpumem_floor_bytes:rising
          and present_over_time(holder:gpumem_floor_bytes:min5m[15m] offset 15m)
      - record: holder:gpumem_floor_bytes:startup_mark
        expr: holder:gpumem_floor_bytes:rising unless holder:gpumem_floor_bytes:mark
      # Every process grows as it starts. Only the three shortest windows below need those steps.
      - record: holder:gpumem_step_bytes:after_startup
        expr: holder:gpumem_step_bytes:delta and holder:gpumem_floor_bytes:mark
      - record: holder:gpumem_floor_bytes:new_high
        expr: holder:gpumem_floor_bytes:mark and holder:gpumem_step_bytes:after_startup

      # 3. Gains: the steps added up, in windows of seven lengths, if they come to more than 64 MiB.
      # The ranges stop 30 s short so that Prometheus 2 and 3 count the same samples.

      - record: window:gpumem_length_seconds:value
        expr: |
          label_replace(vector(10 * 60), "window", "10m", "", "")
          or label_replace(vector(15 * 60), "window", "15m", "", "")
          or label_replace(vector(30 * 60), "window", "30m", "", "")
          or label_replace(vector(1 * 3600), "window", "1h", "", "")
          or label_replace(vector(2 * 3600), "window", "2h", "", "")
          or label_replace(vector(4 * 3600), "window", "4h", "", "")
          or label_replace(vector(12 * 3600), "window", "12h", "", "")
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 10m}
        expr: sum_over_time(holder:gpumem_step_bytes:delta[9m30s]) > 64 * 1024^2
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 15m}
        expr: sum_over_time(holder:gpumem_step_bytes:delta[14m30s]) > 64 * 1024^2
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 30m}
        expr: sum_over_time(holder:gpumem_step_bytes:delta[29m30s]) > 64 * 1024^2
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 1h}
        expr: sum_over_time(holder:gpumem_step_bytes:after_startup[59m30s]) > 64 * 1024^2
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 2h}
        expr: sum_over_time(holder:gpumem_step_bytes:after_startup[119m30s]) > 64 * 1024^2
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 4h}
        expr: sum_over_time(holder:gpumem_step_bytes:after_startup[239m30s]) > 64 * 1024^2
      - record: holder:gpumem_gain_bytes:sum
        labels: {window: 12h}
        expr: sum_over_time(holder:gpumem_step_bytes:after_startup[719m30s]) > 64 * 1024^2
      # Three windows in a row. A holder that stood still in any of them has no "first" or "last".
      - record: holder:gpumem_gain_bytes:thirds
        labels: {third: middle}
        expr: |
          (
            holder:gpumem_gain_bytes:sum{window="10m"} offset 10m
            or holder:gpumem_gain_bytes:sum{window="15m"} offset 15m
            or holder:gpumem_gain_bytes:sum{window="30m"} offset 30m
            or holder:gpumem_gain_bytes:sum{window="1h"} offset 1h
            or holder:gpumem_gain_bytes:sum{window="2h"} offset 2h
            or holder:gpumem_gain_bytes:sum{window="4h"} offset 4h
            or holder:gpumem_gain_bytes:sum{window="12h"} offset 12h
          )
          and holder:gpumem_gain_bytes:sum
      - record: holder:gpumem_gain_bytes:thirds
        labels: {third: first}
        expr: |
          (
            holder:gpumem_gain_bytes:sum{window="10m"} offset 20m
            or holder:gpumem_gain_bytes:sum{window="15m"} offset 30m
            or holder:gpumem_gain_bytes:sum{window="30m"} offset 1h
            or holder:gpumem_gain_bytes:sum{window="1h"} offset 2h
            or holder:gpumem_gain_bytes:sum{window="2h"} offset 4h
            or holder:gpumem_gain_bytes:sum{window="4h"} offset 8h
            or holder:gpumem_gain_bytes:sum{window="12h"} offset 24h
          )
          and ignoring (third) holder:gpumem_gain_bytes:thirds{third="middle"}
      - record: holder:gpumem_gain_bytes:thirds
        labels: {third: last}
        expr: holder:gpumem_gain_bytes:sum and ignoring (third) holder:gpumem_gain_bytes:thirds{third="first"}
      # The median of the three, so that one jump does not inflate it.
      - record: holder:gpumem_gain_bytes_per_second:median
        expr: |
          (
            quantile without (third) (0.5, holder:gpumem_gain_bytes:thirds)
            and ignoring (third) holder:gpumem_gain_bytes:thirds{third="first"}
          )
          / on (window) group_left max by (window) (window:gpumem_length_seconds:value)

      # 4. How much more growth is to be expected? No more than has been seen, by three doubts.
      # The first two also excuse 15 minutes' worth, which loading a model can explain.

      # A pool grows in a few steps: excuse three of the largest.
      - record: holder:gpumem_excused_bytes:few_steps
        labels: {window: 10m}
        expr: |
          holder:gpumem_gain_bytes_per_second:median{window="10m"} * (15 * 60)
          + ignoring (window) group_left 3 * max_over_time(holder:gpumem_step_bytes:delta[30m])
      - record: holder:gpumem_excused_bytes:few_steps
        labels: {window: 15m}
        expr: |
          holder:gpumem_gain_bytes_per_second:median{window="15m"} * (15 * 60)
          + ignoring (window) group_left 3 * max_over_time(holder:gpumem_step_bytes:delta[45m])
      - record: holder:gpumem_excused_bytes:few_steps
        labels: {window: 30m}
        expr: |
          holder:gpumem_gain_bytes_per_second:median{window="30m"} * (15 * 60)
          + ignoring (window) group_left 3 * max_over_time(holder:gpumem_step_bytes:delta[90m])
      - record: holder:gpumem_excused_bytes:few_steps
        labels: {window: 1h}
        expr: |
          holder:gpumem_gain_bytes_per_second:median{window="1h"} * (15 * 60)
          + ignoring (window) group_left 3 * max_over_time(holder:gpumem_step_bytes:after_startup[3h])
      - record: holder:gpumem_excused_bytes:few_steps
        labels: {window: 2h}
        expr: |
          holder:gpumem_gain_bytes_per_second:median{window="2h"} * (15 * 60)
          + ignoring (window) group_left 3 * max_over_time(holder:gpumem_step_bytes:after_startup[6h])
      - record: holder:gpumem_excused_bytes:few_steps
        expr: |
          holder:gpumem_gain_bytes_per_second:median{window=~"4h|12h"} * (15 * 60)
          + ignoring (window) group_left 3 * max_over_time(holder:gpumem_step_bytes:after_startup[12h])
      - record: holder:gpumem_expected_growth_bytes:bound
        labels: {doubt: few_steps}
        expr: sum without (third) (holder:gpumem_gain_bytes:thirds) - holder:gpumem_excused_bytes:few_steps
      # A burst is not a trend: take the slowest window's pace for all three.
      - record: holder:gpumem_expected_growth_bytes:bound
        labels: {doubt: burst}
        expr: |
          3 * min without (third) (holder:gpumem_gain_bytes:thirds)
          - holder:gpumem_gain_bytes_per_second:median * (15 * 60)
      # A warm-up slows down. If gains go on shrinking by last/best, what remains adds up to
      # last^2 / (best - last); trust a third of that. It is infinite if nothing has slowed.
      - record: holder:gpumem_expected_growth_bytes:bound
        labels: {doubt: slowing}
        expr: |
          holder:gpumem_gain_bytes:thirds{third="last"} ^ 2 / 3
          / ignoring (third) (
            max without (third) (holder:gpumem_gain_bytes:thirds)
            - ignoring (third) holder:gpumem_gain_bytes:thirds{third="last"}
          )
      # Growth is sustained if five more minutes of it survive all three.
      - record: holder:gpumem_expected_growth_bytes:min
        expr: |
          min without (doubt) (holder:gpumem_expected_growth_bytes:bound)
          > holder:gpumem_gain_bytes_per_second:median * (5 * 60)

      # 5. The rate, from the window that shows most growth soonest, and the time left.

      - record: holder:gpumem_growth_bytes_per_second:best_window
        expr: |
          holder:gpumem_gain_bytes_per_second:median
          and topk without (window) (
            1, holder:gpumem_expected_growth_bytes:min * holder:gpumem_gain_bytes_per_second:median
          )
      # What those with a gain hold now. Unlike the floor, it ends as soon as they do.
      - record: holder:gpumem_memory_bytes:gaining
        expr: |
          0 * group without (window) (holder:gpumem_gain_bytes:sum{window=~"10m|12h"})
          + ignoring (kind) group_left () (
            gpumem_process_memory_used_bytes
            or gpumem_process_host_memory_bytes
            or workers:gpumem_memory_bytes:sum
          )
      - record: holder:gpumem_growth_bytes_per_second:sustained
        expr: |
          max without (window) (holder:gpumem_growth_bytes_per_second:best_window)
          and holder:gpumem_memory_bytes:gaining
      # The free memory of the GPU, of the node, and under a memory limit. All who grow into it
      # use it up together.
      - record: holder:gpumem_time_left_seconds:by_limit
        labels: {limited_by: gpu}
        expr: |
          holder:gpumem_growth_bytes_per_second:sustained{kind!="host"} * 0
          + on (instance, gpu_uuid, kind) group_left () (
            sum by (instance, gpu_uuid, kind) (holder:gpumem_growth_bytes_per_second:sustained) ^ -1
            * on (instance, gpu_uuid) group_left
            min by (instance, gpu_uuid) (last_over_time(gpumem_device_memory_free_bytes[5m]))
          )
      # Reading a mapped file adds resident memory but uses none up, so host RAM counts only while
      # what is free really falls.
      - record: holder:gpumem_time_left_seconds:by_limit
        labels: {limited_by: node}
        expr: |
          holder:gpumem_growth_bytes_per_second:sustained{kind="host"} * 0
          + on (instance) group_left () (
            min by (instance) (last_over_time(gpumem_host_memory_available_bytes[5m]))
            / (
              sum by (instance) (holder:gpumem_growth_bytes_per_second:sustained{kind="host"})
              < -2 * min by (instance) (deriv(gpumem_host_memory_available_bytes[1h]))
            )
          )
      - record: holder:gpumem_time_left_seconds:by_limit
        labels: {limited_by: cgroup}
        expr: |
          (
            0 * (
              holder:gpumem_growth_bytes_per_second:sustained{kind="host"}
              < ignoring (kind) group_left -2 * deriv(gpumem_process_host_memory_headroom_bytes[1h])
            )
            + ignoring (kind) group_left last_over_time(gpumem_process_host_memory_headroom_bytes[5m])
          )
          / on (instance, user, namespace, pod, container, job_id) group_left
          sum by (instance, user, namespace, pod, container, job_id) (
            holder:gpumem_growth_bytes_per_second:sustained{kind="host"}
          )
      - record: holder:gpumem_time_left_seconds:min
        expr: min without (limited_by) (holder:gpumem_time_left_seconds:by_limit)

      # 6. Verdicts.

      # What a holder can still take before memory runs out. A bystander, under a quarter as fast
      # as the fastest beside it, is left out.
      - record: holder:gpumem_room_bytes:share
        expr: |
          holder:gpumem_time_left_seconds:min * holder:gpumem_growth_bytes_per_second:sustained
          unless (
            holder:gpumem_growth_bytes_per_second:sustained{kind!="host"}
            < on (instance, gpu_uuid, kind) group_left
            max by (instance, gpu_uuid, kind) (holder:gpumem_growth_bytes_per_second:sustained) / 4
          )
          unless (
            holder:gpumem_growth_bytes_per_second:sustained{kind="host"}
            < on (instance, user, namespace, pod, container, job_id) group_left
            max by (instance, user, namespace, pod, container, job_id) (
              holder:gpumem_growth_bytes_per_second:sustained{kind="host"}
            ) / 4
          )
          unless (
            holder:gpumem_growth_bytes_per_second:sustained{kind="host"}
            < on (instance) group_left
            max by (instance) (holder:gpumem_growth_bytes_per_second:sustained{kind="host"}) / 4
            and holder:gpumem_time_left_seconds:min{kind="host"}
            == ignoring (limited_by) holder:gpumem_time_left_seconds:by_limit{limited_by="node"}
          )
      # A page: the growth to be expected does not fit, and the end is near.
      - record: holder:gpumem_leak:seen
        labels: {severity: critical}
        expr: |
          holder:gpumem_time_left_seconds:min < scalar(max(fleet:gpumem_setting:value{name="leak_page_seconds"}))
          and ignoring (window) (
            (holder:gpumem_expected_growth_bytes:min and holder:gpumem_growth_bytes_per_second:best_window)
            > ignoring (window) group_left holder:gpumem_room_bytes:share
          )
      # A warning: six hours or more of growth that is not slowing, and at least a thirtieth of the
      # room. The value is what it holds, less three hours' worth.
      - record: holder:gpumem_memory_bytes:creeping
        expr: |
          holder:gpumem_memory_bytes:gaining - holder:gpumem_growth_bytes_per_second:sustained * (3 * 3600)
          and holder:gpumem_time_left_seconds:min < scalar(max(fleet:gpumem_setting:value{name="leak_warning_seconds"}))
          and ignoring (window) (
            30 * holder:gpumem_expected_growth_bytes:min{window=~"2h|4h|12h"}
            > ignoring (window) group_left holder:gpumem_room_bytes:share
            and ignoring (doubt)
            holder:gpumem_expected_growth_bytes:bound{doubt="slowing"}
            > ignoring (window, doubt) group_left holder:gpumem_room_bytes:share
          )
      # That must be beyond yesterday's mark, which a daily cycle is not.
      - record: holder:gpumem_leak:seen
        labels: {severity: warning}
        expr: |
          holder:gpumem_memory_bytes:creeping
          unless holder:gpumem_memory_bytes:creeping < max_over_time(holder:gpumem_floor_bytes:new_high[1d] offset 12h)
      # Both are held, so that they don't flap between steps or while the exporter is away, until
      # the holder is known to be gone. The value is the latest time left.
      - record: holder:gpumem_leak:held
        expr: |
          (
            0 * last_over_time(holder:gpumem_leak:seen{severity="critical"}[1h])
            or 0 * last_over_time(holder:gpumem_leak:seen{severity="warning"}[6h])
          )
          + ignoring (severity) group_left last_over_time(holder:gpumem_time_left_seconds:min[6h])
          and ignoring (severity) (
            last_over_time(holder:gpumem_memory_bytes:gaining[5m])
            or (holder:gpumem_leak:held unless on (instance) gpumem_up == 1)
          )
      # It has grown in the last 12 hours, by 3% besides its largest step.
      - record: holder:gpumem_gain_ratio:grown
        expr: |
          (
            holder:gpumem_gain_bytes:sum{window="12h"}
            - ignoring (window) max_over_time(holder:gpumem_step_bytes:after_startup[12h])
          )
          / last_over_time(holder:gpumem_memory_bytes:gaining[5m]) > 0.03
      # 3 leaking, 2 growing, 1 levelled off (under 1% in the last hour), 0 steady.
      - record: holder:gpumem_verdict:moving
        expr: |
          3 * group without (severity) (holder:gpumem_leak:held)
          or 2 * sgn(
            holder:gpumem_gain_ratio:grown and ignoring (window) (
              holder:gpumem_gain_bytes:sum{window="1h"}
              > ignoring (window) last_over_time(holder:gpumem_memory_bytes:gaining[5m]) / 100
              or holder:gpumem_growth_bytes_per_second:best_window
            )
          )
          or sgn(holder:gpumem_gain_ratio:grown)
      - record: holder:gpumem_verdict:code
        expr: holder:gpumem_verdict:moving or 0 * holder:gpumem_floor_bytes:min5m

      # 7. Alerts.

      - alert: GPUMemoryLeak
        expr: holder:gpumem_leak:held{kind="gpu", severity="critical"}
        labels: {severity: critical, origin: gpumem}
        annotations:
          summary: &gpu_summary >-
            PID {{ $labels.pid }}{{ with $labels.command }} ({{ . }}){{ end }} is leaking on
            {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}: out of memory in
            {{ $value | humanizeDuration | reReplaceAll "(d \\d+h|m) .*" "$1" }}
          description: &growth >-
            {{- $holder := printf "{instance=%q, gpu_uuid=%q, pid=%q, kind=%q, user=%q, pod=%q, job_id=%q}"
              $labels.instance $labels.gpu_uuid $labels.pid $labels.kind $labels.user $labels.pod $labels.job_id -}}
            {{ with printf "holder:gpumem_floor_bytes:min5m%s" $holder | query -}}
            It holds {{ . | first | value | humanize1024 }}B.{{ end }}
            {{ with printf "last_over_time(holder:gpumem_growth_bytes_per_second:sustained%s[6h]) * 3600" $holder | query -}}
            It grows by {{ . | first | value | humanize1024 }}B an hour.{{ end }}
          owner: &owner >-
            user {{ or $labels.user "unknown" }}
            {{- with $labels.pod }}, pod {{ $labels.namespace }}/{{ . }}{{ end }}
            {{- with $labels.job_id }}, job {{ . }}{{ with $labels.job_name }} ({{ . }}){{ end }}{{ end }}
          action: &restart >-
            Run `gpumem-exporter who` on {{ or $labels.node $labels.instance }}. Have the owner save
            their work, then end it{{ if not $labels.workload }} and start it again{{ end }}:
            `{{ if $labels.pod }}kubectl -n {{ $labels.namespace }} delete pod {{ $labels.pod }}
            {{- else }}kill {{ $labels.pid }}{{ end }}`
          dashboard: &process_dashboard >-
            d/gpumem-process?var-instance={{ $labels.instance | urlquery }}&var-pid={{ $labels.pid }}
          runbook: runbooks.md#gpumemoryleak

      - alert: GPUMemoryLeakSlow
        expr: holder:gpumem_leak:held{kind="gpu", severity="warning"}
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: *gpu_summary
          description: *growth
          owner: *owner
          action: *restart
          dashboard: *process_dashboard
          runbook: runbooks.md#gpumemoryleakslow

      - alert: GPUMemoryLeakWorkers
        expr: holder:gpumem_leak:held{kind="workers", severity="critical"}
        labels: {severity: critical, origin: gpumem}
        annotations:
          summary: &workers_summary >-
            Workers are piling up on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}:
            out of memory in {{ $value | humanizeDuration | reReplaceAll "(d \\d+h|m) .*" "$1" }}
          description: *growth
          owner: *owner
          action: &workers_action >-
            Run `gpumem-exporter who` on {{ or $labels.node $labels.instance }} to list them, and
            have the owner stop what starts them.
          dashboard: &gpu_dashboard >-
            d/gpumem-gpu?var-instance={{ $labels.instance | urlquery }}&var-gpu_uuid={{ $labels.gpu_uuid | urlquery }}
          runbook: runbooks.md#gpumemoryleakworkers

      - alert: GPUMemoryLeakWorkersSlow
        expr: holder:gpumem_leak:held{kind="workers", severity="warning"}
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: *workers_summary
          description: *growth
          owner: *owner
          action: *workers_action
          dashboard: *gpu_dashboard
          runbook: runbooks.md#gpumemoryleakworkersslow

      - alert: HostMemoryLeak
        expr: holder:gpumem_leak:held{kind="host", severity="critical"}
        labels: {severity: critical, origin: gpumem}
        annotations:
          summary: &host_summary >-
            PID {{ $labels.pid }}{{ with $labels.command }} ({{ . }}){{ end }} is leaking host RAM on
            {{ or $labels.node $labels.instance }}: out of memory in {{ $value | humanizeDuration | reReplaceAll "(d \\d+h|m) .*" "$1" }}
          description: *growth
          owner: *owner
          action: *restart
          dashboard: *process_dashboard
          runbook: runbooks.md#hostmemoryleak

      - alert: HostMemoryLeakSlow
        expr: holder:gpumem_leak:held{kind="host", severity="warning"}
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: *host_summary
          description: *growth
          owner: *owner
          action: *restart
          dashboard: *process_dashboard
          runbook: runbooks.md#hostmemoryleakslow

      - alert: GPUMemoryHeadroomLow
        expr: |
          min by (instance, gpu_uuid) (
            avg_over_time(gpumem_device_memory_free_bytes[10m])
            / last_over_time(gpumem_device_memory_total_bytes[10m])
          )
          * on (instance, gpu_uuid) group_right () (holder:gpumem_verdict:moving{kind="gpu"} == 1)
          < scalar(max(fleet:gpumem_setting:value{name="headroom_ratio"}))
        for: 15m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: >-
            PID {{ $labels.pid }}{{ with $labels.command }} ({{ . }}){{ end }} grew, then levelled
            off, on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}:
            {{ $value | humanizePercentage }} is free
          description: >-
            It is not leaking, but one larger input or one more process could fill the GPU.
          owner: *owner
          action: >-
            Run `gpumem-exporter who` on {{ or $labels.node $labels.instance }}. Have the owner cap
            the pool, or move to a larger GPU.
          dashboard: *process_dashboard
          runbook: runbooks.md#gpumemoryheadroomlow
