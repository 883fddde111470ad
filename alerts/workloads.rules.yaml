# The alerts about workloads. Their series carry the owner's labels, for your routes.
#
# Labels that begin with an underscore bring the exporter's sentences. An alert sets them to "", which
# drops them: a new sentence is then not a new alert. `topk` keeps one where two overlap.
# Prometheus parses each label and annotation again for each alert, which is most of these rules' cost.
# In vmalert a missing label is nil, which breaks a template. Hence `or ""`.
groups:
  # A page must not wait for another group, so its steps are here. Keep them in this order.
  - name: gpumem-leaks
    interval: 1m
    rules:
      # When each node last gave a full reading, and when each leak was last in one.
      - record: instance:gpumem_reading:time
        expr: max by (cluster, instance) (0 * (gpumem_up == max_over_time(gpumem_up[1h])) + time())
      - record: holder:gpumem_leak:time
        expr: 0 * gpumem_leak_least_time_left_seconds + time()
      # The leaks in a node's last reading, so that a page outlasts an hour in which its exporter or
      # driver is away. A new node's leaks wait two minutes, until its owners' overrides are in place.
      - record: holder:gpumem_leak:latest
        expr: |
          (
            gpumem_leak_least_time_left_seconds
            or last_over_time(gpumem_leak_least_time_left_seconds[1h])
            and last_over_time(holder:gpumem_leak:time[1h])
            >= on (cluster, instance) group_left () last_over_time(instance:gpumem_reading:time[1h])
          )
          and on (instance) present_over_time(instance:gpumem_reading:time[1h] offset 2m)

      # The last lines are for a pod that grows again, after its workload ran out on another node.
      - record: holder:gpumem_leak:due
        labels: {severity: critical}
        expr: |
          min without (_pace) (
            holder:gpumem_leak:latest{_pace="fast"}
            < on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="leak_page_seconds"}
            or holder:gpumem_leak:latest{_pace="fast"} < scalar(max(fleet:gpumem_setting:effective{name="leak_page_seconds"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="leak_page_seconds"}
            or holder:gpumem_leak:latest{_pace="suspect"} < on (cluster, namespace, workload, kind) group_left ()
            3 * max by (cluster, namespace, workload, kind) (last_over_time(gpumem_workload_life_seconds[6h]))
            unless on (cluster, instance, namespace, workload, kind) gpumem_workload_life_seconds
          )
      - record: holder:gpumem_leak:due
        labels: {severity: warning}
        expr: |
          min without (_pace) (
            holder:gpumem_leak:latest{_pace="slow"}
            < on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="leak_warning_seconds"}
            or holder:gpumem_leak:latest{_pace="slow"} < scalar(max(fleet:gpumem_setting:effective{name="leak_warning_seconds"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="leak_warning_seconds"}
          )
      # The leaks of owners who get a ticket in place of a page.
      - record: holder:gpumem_leak:no_page
        expr: |
          holder:gpumem_leak:due{severity="critical"}
          and on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="leak_pages"} == 0
          or holder:gpumem_leak:due{severity="critical"} and on () fleet:gpumem_setting:effective{name="leak_pages"} == 0
          unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="leak_pages"}
      # Each leak that is due, with its latest time left and its text.
      # Negated for topk, because bottomk in VictoriaMetrics 1.79 loses a leak whose text has changed.
      - record: holder:gpumem_leak:described
        expr: |
          0 * holder:gpumem_leak:due
          - ignoring (severity, _subject, _program, _action, _detail) group_left (_subject, _action, _detail)
          topk without (_subject, _program, _action, _detail) (
            1,
            -gpumem_leak_time_left_seconds
            or -last_over_time(gpumem_leak_time_left_seconds[1h]) unless on (cluster, instance) gpumem_leak_time_left_seconds
          )

      - alert: GPUMemoryLeak
        expr: |
          topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="critical", kind=~"gpu|device"})
          unless on (cluster, instance, user, namespace, pod, job_id) holder:gpumem_leak:no_page
        labels: &page {severity: critical, origin: gpumem, _subject: "", _action: "", _detail: ""}
        annotations: &gpu_leak
          summary: &leak_summary >-
            {{ $labels._subject }} on {{ or $labels.node $labels.instance }}{{ with $labels.gpu }} GPU {{ . }}{{ end }}:
            out of memory {{ if gt $value 0.0 }}in {{ $value | humanizeDuration | reReplaceAll "(d \\d+h|m) .*" "$1" }}{{ else }}now{{ end }}
          # The query names only labels that are set: a matcher for an empty one searches the whole fleet.
          description: &leak_figures >-
            {{ $holder := "" }}{{ $at := 0.0 }}{{ $held := 0.0 }}{{ $hourly := 0.0 }}{{ $elsewhere := 0.0 -}}
            {{ range $name, $text := $labels }}{{ if eq $name "cluster" "instance" "gpu_uuid" "pid" "kind" "user" "pod" "job_id" -}}
            {{ $holder = printf "%s%s=%q," $holder $name $text }}{{ end }}{{ end -}}
            {{ $figures := printf "gpumem_leak_figure_bytes{%s} or vector(time())" $holder -}}
            {{ with $labels.workload }}{{ $figures = printf
              "%s or sum by (kind) (last_over_time(gpumem_workload_out_of_memory_times{cluster=%q, instance!=%q, kind=%q, namespace=%q, workload=%q}[6h]))"
              $figures (or $labels.cluster "") $labels.instance $labels.kind (or $labels.namespace "") . }}{{ end -}}
            {{ range query $figures }}{{ if eq (label "figure" .) "held" }}{{ $held = .Value }}{{ else if .Labels.figure }}{{ $hourly = .Value -}}
            {{ else if .Labels.kind }}{{ $elsewhere = .Value }}{{ else }}{{ $at = .Value }}{{ end }}{{ end -}}
            {{ if $held }}As of {{ $at | humanizeTimestamp | reReplaceAll ".* (\\d+:\\d+):.*" "$1" }} UTC, it holds {{ humanize1024 $held }}B
            and {{ if gt $value 0.0 }}grows{{ else }}grew{{ end }} by {{ humanize1024 $hourly }}B an hour.{{ else }}Its node does not answer, so the time left is the last that was seen.{{ end }}
            {{- with $elsewhere }} On other nodes, its workload has lately run out of memory {{ if eq . 1.0 }}once{{ else }}{{ . }} times{{ end }}.{{ end }}
            {{- with $labels._detail }} {{ . }}{{ end }}
          owner: &owner >-
            user {{ or $labels.user "unknown" }}
            {{- with $labels.pod }}, pod {{ $labels.namespace }}/{{ . }}{{ end }}
            {{- with $labels.job_id }}, job {{ . }}{{ with $labels.job_name }} ({{ . }}){{ end }}{{ end }}
            {{- with $labels.account }}, account {{ . }}{{ end }}
          action: &action '{{ or $labels._action "" | reReplaceAll "{node}" (or $labels.node $labels.instance) }}'
          dashboard: &process_dashboard >-
            d/gpumem-process?var-instance={{ $labels.instance | urlquery }}&var-pid={{ or $labels.pid "All" }}
          runbook: runbooks.md#gpumemoryleak

      - alert: GPUMemoryLeakWorkers
        expr: |
          topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="critical", kind="workers"})
          unless on (cluster, instance, user, namespace, pod, job_id) holder:gpumem_leak:no_page
        labels: *page
        annotations: &workers_leak
          summary: *leak_summary
          description: *leak_figures
          owner: *owner
          action: *action
          dashboard: &gpu_dashboard >-
            d/gpumem-gpu?var-instance={{ $labels.instance | urlquery }}{{ with $labels.gpu_uuid }}&var-gpu_uuid={{ . | urlquery }}{{ end }}
          runbook: runbooks.md#gpumemoryleakworkers

      - alert: HostMemoryLeak
        expr: |
          topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="critical", kind=~"host|cgroup"})
          unless on (cluster, instance, user, namespace, pod, job_id) holder:gpumem_leak:no_page
        labels: *page
        annotations: &host_leak
          summary: *leak_summary
          description: *leak_figures
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: runbooks.md#hostmemoryleak

  - name: gpumem-leak-tickets
    interval: 1m
    rules:
      # The three pages as tickets, where leak_pages is 0.
      - alert: GPUMemoryLeak
        expr: |
          topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="critical", kind=~"gpu|device"})
          and on (cluster, instance, user, namespace, pod, job_id) holder:gpumem_leak:no_page
        labels: &ticket {severity: warning, origin: gpumem, _subject: "", _action: "", _detail: ""}
        annotations: *gpu_leak

      - alert: GPUMemoryLeakWorkers
        expr: |
          topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="critical", kind="workers"})
          and on (cluster, instance, user, namespace, pod, job_id) holder:gpumem_leak:no_page
        labels: *ticket
        annotations: *workers_leak

      - alert: HostMemoryLeak
        expr: |
          topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="critical", kind=~"host|cgroup"})
          and on (cluster, instance, user, namespace, pod, job_id) holder:gpumem_leak:no_page
        labels: *ticket
        annotations: *host_leak

      - alert: GPUMemoryLeakSlow
        expr: topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="warning", kind=~"gpu|device"})
        labels: *ticket
        annotations:
          summary: *leak_summary
          description: *leak_figures
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: runbooks.md#gpumemoryleakslow

      - alert: GPUMemoryLeakWorkersSlow
        expr: topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="warning", kind="workers"})
        labels: *ticket
        annotations:
          summary: *leak_summary
          description: *leak_figures
          owner: *owner
          action: *action
          dashboard: *gpu_dashboard
          runbook: runbooks.md#gpumemoryleakworkersslow

      - alert: HostMemoryLeakSlow
        expr: topk without (_subject, _action, _detail) (1, holder:gpumem_leak:described{severity="warning", kind=~"host|cgroup"})
        labels: *ticket
        annotations:
          summary: *leak_summary
          description: *leak_figures
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: runbooks.md#hostmemoryleakslow

      - alert: GPUMemoryHeadroomLow
        expr: |
          topk by (cluster, instance, gpu_uuid, pid) (
            1,
            last_over_time(gpumem_headroom_ratio{_steps=""}[5m])
            < on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="headroom_ratio"}
            or last_over_time(gpumem_headroom_ratio{_steps=""}[5m]) < scalar(max(fleet:gpumem_setting:effective{name="headroom_ratio"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="headroom_ratio"}
          )
        for: 15m
        labels: {severity: warning, origin: gpumem, _subject: "", _program: "", _action: ""}
        annotations:
          summary: >-
            {{ $labels._subject }} grew, then levelled off, on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}:
            {{ $value | humanizePercentage }} is free
          description: It is not leaking, but one larger input or one more process could fill the GPU.
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: &headroom_runbook runbooks.md#gpumemoryheadroomlow

      # The same ticket for a process that grows in equal steps. The next may come soon, so it does not wait.
      - alert: GPUMemoryHeadroomLow
        expr: |
          topk by (cluster, instance, gpu_uuid, pid) (
            1,
            last_over_time(gpumem_headroom_ratio{_steps="true"}[5m])
            < on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="headroom_ratio"}
            or last_over_time(gpumem_headroom_ratio{_steps="true"}[5m]) < scalar(max(fleet:gpumem_setting:effective{name="headroom_ratio"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="headroom_ratio"}
          )
        labels: {severity: warning, origin: gpumem, _subject: "", _program: "", _action: "", _steps: ""}
        annotations:
          summary: >-
            {{ $labels._subject }} grows in equal steps on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}: one more would fill it
          description: It has kept the memory of each step. That is a leak, unless a pool is still filling.
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: *headroom_runbook

  - name: gpumem-tickets
    interval: 1m
    rules:
      - alert: GPUOutOfMemory
        expr: topk without (_subject, _program, _detail) (1, max_over_time(gpumem_out_of_memory_timestamp_seconds[5m])) > time() - 30 * 60
        labels: {severity: warning, origin: gpumem, _subject: "", _program: "", _detail: ""}
        annotations:
          summary: >-
            {{ $labels._subject }} {{ if ne $labels.certain "true" }}probably {{ end }}ran out of
            {{ if $labels.gpu }}memory{{ else }}host RAM{{ end }} on {{ or $labels.node $labels.instance }}{{ with $labels.gpu }} GPU {{ . }}{{ end }}
          description: "{{ $labels.why }}{{ with $labels._detail }} {{ . }}{{ end }}"
          owner: *owner
          action: "{{ $labels.advice }}"
          dashboard: >-
            d/gpumem-{{ if $labels.gpu }}gpu{{ else }}process{{ end }}?var-instance={{ $labels.instance | urlquery }}
            {{- with $labels.gpu_uuid }}&var-gpu_uuid={{ . | urlquery }}{{ else }}&var-pid={{ $labels.pid }}{{ end }}
          runbook: runbooks.md#gpuoutofmemory

      - alert: GPUXidApplicationFault
        expr: |
          topk without (_detail) (1, max_over_time(gpumem_finding_xid_timestamp_seconds{_class="application"}[30m]))
          > time() - 30 * 60
        labels: {severity: warning, origin: gpumem, _subject: "", _class: "", _detail: ""}
        annotations:
          summary: >-
            {{ with $labels._subject }}{{ . }}: {{ end }}Xid {{ $labels.xid }} on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}:
            an application fault{{ if eq $labels.xid "31" }} (illegal memory access){{ end }}
          description: "{{ $labels._detail }}"
          owner: *owner
          action: >-
            Tell the owner; the GPU needs no reset. For the exact PID, run
            `sudo dmesg -T | grep Xid` on {{ or $labels.node $labels.instance }}
          dashboard: *gpu_dashboard
          runbook: runbooks.md#gpuxidapplicationfault

      # An exempt process may wait without its shell. It is an orphan only if a program left it behind.
      - alert: GPUOrphanedProcess
        expr: |
          topk by (cluster, instance, gpu_uuid, pid) (1, process:gpumem_finding_bytes:latest{state="orphaned"})
          unless on (cluster, instance, pid) (
            process:gpumem_finding_bytes:latest{reason="parent_died"}
            and on (cluster, instance, pid) last_over_time(process:gpumem_idle_exempt_bytes:selected[10m])
            unless on (cluster, instance, pid) last_over_time(gpumem_process_abandoned[10m])
          )
        for: 10m
        labels: *ticket
        annotations:
          summary: &holder_summary >-
            {{ $labels._subject }} is {{ $labels.state }} and holds {{ humanize1024 $value }}B
            on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}
          description: "{{ $labels._detail }}"
          owner: *owner
          action: *action
          dashboard: *gpu_dashboard
          runbook: runbooks.md#gpuorphanedprocess

      - alert: GPUStoppedHolder
        expr: topk by (cluster, instance, gpu_uuid, pid) (1, process:gpumem_finding_bytes:over_threshold{state="stopped"})
        for: 15m
        labels: &holder_ticket {severity: warning, origin: gpumem, _subject: "", _action: ""}
        annotations:
          summary: *holder_summary
          description: >-
            It is suspended, by Ctrl-Z, a debugger or a scheduler, and keeps its memory.
            {{- with printf "time() - gpumem_process_start_time_seconds{instance=%q, gpu_uuid=%q, pid=%q}" $labels.instance $labels.gpu_uuid $labels.pid | query }}
            It started {{ . | first | value | humanizeDuration | reReplaceAll "(d \\d+h|m) .*" "$1" }} ago.{{ end }}
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: runbooks.md#gpustoppedholder

      # A rank that waits in a stalled job is no idle holder: that job has a ticket of its own.
      - alert: GPUIdleHolder
        expr: |
          topk by (cluster, instance, gpu_uuid, pid) (1, process:gpumem_finding_bytes:over_threshold{state="idle"})
          unless on (cluster, instance, gpu_uuid, pid) last_over_time(process:gpumem_stalled:seen[10m])
        for: 10m
        labels: *holder_ticket
        annotations:
          summary: *holder_summary
          description: It has shown no sign of work for more than an hour.
          owner: *owner
          action: *action
          dashboard: *process_dashboard
          runbook: runbooks.md#gpuidleholder

      - alert: GPUIdleJob
        expr: |
          owner:gpumem_idle_bytes:over_threshold{user!=""}
          unless on (cluster, instance, user, namespace, pod, job_id) (
            process:gpumem_finding_bytes:over_threshold{state="idle"} or last_over_time(process:gpumem_stalled:seen[10m])
          )
        for: 10m
        labels: {severity: warning, origin: gpumem, _subject: ""}
        annotations:
          summary: >-
            {{ $labels._subject }}: small idle processes hold {{ $value | humanize1024 }}B together on {{ or $labels.node $labels.instance }}
          description: >-
            None has used a GPU for more than an hour. Often each data loader worker has opened a
            CUDA context of its own.
          owner: *owner
          action: >-
            To list them, run {{ with printf "gpumem_who_info{cluster=%q, instance=%q}" (or $labels.cluster "") $labels.instance | query -}}
            `{{ . | first | label "who_command" }}`{{ else }}`gpumem-exporter who` on {{ or $labels.node $labels.instance }}{{ end }}.
          dashboard: >-
            d/gpumem-process?var-instance={{ $labels.instance | urlquery }}&var-user={{ $labels.user | urlquery }}
          runbook: runbooks.md#gpuidlejob

      - alert: GPUOutsideAllocation
        expr: |
          topk by (cluster, instance, gpu_uuid, pid) (1, process:gpumem_finding_bytes:over_threshold{state="outside"})
          unless on (cluster, instance, pid) last_over_time(process:gpumem_idle_exempt_bytes:selected[10m])
        for: 10m
        labels: {severity: warning, origin: gpumem, state: "", _subject: "", _action: ""}
        annotations:
          summary: >-
            {{ $labels._subject }} holds {{ humanize1024 $value }}B on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }},
            which it was not given
          description: >-
            {{ with printf "gpumem_device_allocation_info{cluster=%q, instance=%q, gpu_uuid=%q}"
              (or $labels.cluster "") $labels.instance $labels.gpu_uuid | query -}}
            That GPU belongs to {{ range $index, $given := . }}{{ if $index }}; {{ end -}}
            {{ if .Labels.job_id }}job {{ .Labels.job_id }}{{ with .Labels.user }} of {{ . }}{{ end }}
            {{- else }}pod {{ .Labels.namespace }}/{{ .Labels.pod }}{{ end }}{{ end }}, which may run out of memory or slow down.
            {{- else }}The scheduler may give that GPU to another job, which would find it in use.{{ end }}
          owner: *owner
          action: *action
          dashboard: *gpu_dashboard
          runbook: runbooks.md#gpuoutsideallocation

      - alert: GPUMemoryUnattributed
        expr: |
          topk by (cluster, instance, gpu_uuid) (
            1,
            min_over_time(gpumem_finding_unattributed_bytes[3m])
            >= on (cluster, instance, user, namespace, pod, job_id) group_left () owner:gpumem_setting:value{name="unattributed_bytes"}
            or min_over_time(gpumem_finding_unattributed_bytes[3m]) >= scalar(max(fleet:gpumem_setting:effective{name="unattributed_bytes"}))
            unless on (cluster, instance, user, namespace, pod, job_id) owner:gpumem_setting:value{name="unattributed_bytes"}
          )
        for: 30m
        labels: *holder_ticket
        annotations:
          summary: >-
            {{ with $labels._subject }}{{ . }}: {{ end }}{{ $value | humanize1024 }}B on {{ or $labels.node $labels.instance }}
            GPU {{ $labels.gpu }} is charged to no process
          description: The children of a dead process may keep it, or it is CUDA managed memory.
          owner: *owner
          action: *action
          dashboard: *gpu_dashboard
          runbook: runbooks.md#gpumemoryunattributed

      # One alert for each node or pod of a job, with its GPUs there. Alertmanager adds them up.
      # It outlasts five minutes of missed scrapes, but ends as soon as the job is seen to go on.
      - alert: GPUJobStalled
        expr: |
          topk without (_sign) (1, count_values without (gpu, gpu_uuid) ("_sign", max without (pid, command, container, _role, _alone, _partly) (
            process:gpumem_stalled:seen
            or last_over_time(process:gpumem_stalled:seen[5m]) unless on (cluster, instance) min_over_time(up[2m]) * min_over_time(gpumem_up[2m]) == 1
          )))
          and on (cluster, _job) (
            last_over_time(process:gpumem_stalled:seen{_role="spinning"}[5m])
            unless on (cluster, instance, pid) last_over_time(process:gpumem_idle_exempt_bytes:selected[10m])
          )
        for: 10m
        labels: {severity: warning, origin: gpumem, _subject: "", _job: "", _sign: ""}
        annotations:
          gpus: &gpus '{{ printf "%.0f" $value }}'
          summary: >-
            {{ if or $labels.pod $labels.job_id }}{{ $labels._subject }}
            {{- else }}A job of {{ or $labels.user "an unknown user" }} on {{ or $labels.node $labels.instance }}{{ end }}
            {{ if eq $labels._sign "3" }}has{{ else }}may have{{ end }} stalled
          description: >-
            {{ if eq $labels._sign "3" }}Its ranks spin at 100% utilisation on under half the power that they drew before, and none works.
            {{- else if eq $labels._sign "2" }}Some ranks keep their GPUs busy on little power, while another does nothing.
            Small programs beside an idle one can look the same.
            {{- else }}For an hour or more its ranks have read 100% utilisation on little power.
            A healthy program of long, small kernels can look the same.{{ end }}
            It has {{ printf "%.0f" $value }} GPU{{ if gt $value 1.0 }}s{{ end }} on {{ or $labels.node $labels.instance }}.
            {{- with printf "topk(3, process:gpumem_stalled:seen{cluster=%q, _job=%q, _alone='true'})" (or $labels.cluster "") $labels._job | query }}
            Look first at what does not spin:
            {{ range $index, $rank := sortByLabel "pid" . }}{{ if $index }}; {{ end -}}
            PID {{ .Labels.pid }} on {{ or .Labels.node .Labels.instance }} GPU {{ .Labels.gpu }}{{ end }}.{{ end }}
          owner: *owner
          action: >-
            Ask the owner whether its log still moves. If not, take each rank's stack with `py-spy dump --pid PID`,
            then restart the whole job from its checkpoint. Ending one rank does not help.
          dashboard: &job_dashboard >-
            d/gpumem-job?var-cluster={{ or $labels.cluster "All" | urlquery }}
            {{- with $labels.job_id }}&var-job_id={{ . | urlquery }}{{ end }}
            {{- with $labels.namespace }}&var-namespace={{ . | urlquery }}{{ end }}
            {{- if $labels.workload }}&var-workload={{ $labels.workload | urlquery }}
            {{- else if $labels.pod }}&var-pod={{ $labels.pod | urlquery }}
            {{- else if not $labels.job_id }}&var-user={{ or $labels.user "All" | urlquery }}{{ end }}
          runbook: runbooks.md#gpujobstalled

      # One for each node or pod too. An idle GPU counts only if its job gets no idle ticket there.
      - alert: GPUAllocatedUnused
        expr: |
          topk without (_detail) (1, count without (gpu, gpu_uuid) (group without (container, state) (
            allocation:gpumem_unused_seconds:overdue{state="unused"}
            or allocation:gpumem_unused_seconds:overdue{state="idle"}
            unless on (cluster, instance, namespace, pod, job_id) owner:gpumem_idle_bytes:over_threshold
          )))
        for: 5m
        labels: {severity: warning, origin: gpumem, _subject: "", _job: "", _detail: ""}
        annotations:
          gpus: *gpus
          summary: >-
            {{ $given := 0.0 }}{{ $nodes := 0.0 }}{{ $used := 0.0 }}{{ $seconds := 0.0 -}}
            {{ range printf "job:gpumem_unused:figures{cluster=%q, _job=%q}" (or $labels.cluster "") $labels._job | query -}}
            {{ if eq .Labels.figure "given" }}{{ $given = .Value }}{{ else if eq .Labels.figure "nodes" }}{{ $nodes = .Value -}}
            {{ else if eq .Labels.figure "used" }}{{ $used = .Value }}{{ else }}{{ $seconds = .Value }}{{ end }}{{ end -}}
            {{ $labels._subject }} {{ if gt $given 1.0 }}has used {{ printf "%.0f of its %.0f" $used $given }} GPUs
            {{- else }}has not used its GPU{{ end }}
            on {{ if gt $nodes 1.0 }}{{ printf "%.0f" $nodes }} nodes{{ else }}{{ or $labels.node $labels.instance }}{{ end }}
            for {{ $seconds | humanizeDuration | reReplaceAll "(d \\d+h|m) .*" "$1" }}
          description: >-
            Unused on {{ or $labels.node $labels.instance }}: {{ $labels._detail }}. It has no process there, or only an idle context.
          owner: *owner
          action: >-
            Ask the owner to request fewer GPUs, or to start a rank on each. If nothing is running, they can give them back.
          dashboard: *job_dashboard
          runbook: runbooks.md#gpuallocatedunused
