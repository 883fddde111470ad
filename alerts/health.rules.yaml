# Faults of the GPU, the driver and the exporter itself. workloads.rules.yaml explains the labels
# that begin with an underscore.
groups:
  - name: gpumem-health
    interval: 1m
    rules:
      - alert: GPUXidHardwareFault
        expr: |
          topk without (_detail) (1, max_over_time(gpumem_finding_xid_timestamp_seconds{_class="hardware"}[1h]))
          > time() - 1 * 3600
        labels: {severity: critical, origin: gpumem, _class: "", _detail: ""}
        annotations:
          summary: &xid_summary >-
            Xid {{ $labels.xid }} on {{ or $labels.node $labels.instance }} GPU {{ $labels.gpu }}:
            {{ if eq $labels._class "hardware" }}a hardware fault{{ else }}the application, the driver or the hardware may be at fault{{ end }}
          description: "{{ $labels._detail }}"
          action: &drain Keep new work off {{ or $labels.node $labels.instance }}, then run `sudo dmesg -T | grep Xid` there.
          dashboard: &dashboard >-
            d/gpumem-gpu?var-instance={{ $labels.instance | urlquery }}{{ if $labels.xid }}&var-gpu_uuid={{ $labels.gpu_uuid | urlquery }}{{ end }}
          runbook: runbooks.md#gpuxidhardwarefault

      - alert: GPUXidOther
        expr: |
          topk without (_detail) (1, max_over_time(gpumem_finding_xid_timestamp_seconds{_class="other"}[30m]))
          > time() - 30 * 60
        labels: {severity: warning, origin: gpumem, _class: "", _detail: ""}
        annotations:
          summary: *xid_summary
          description: "{{ $labels._detail }}"
          action: Run `sudo dmesg -T | grep Xid` on {{ or $labels.node $labels.instance }}
          dashboard: *dashboard
          runbook: runbooks.md#gpuxidother

      # Two failed readings at least, so that one odd answer wakes nobody. This reads the plain gauge,
      # so that an exporter of any version can page.
      - record: device:gpumem_up:lost
        expr: max_over_time(gpumem_device_up[3m]) == 0 and count_over_time(gpumem_device_up[3m]) > 1
      # Alertmanager holds back the Xid alerts of a lost GPU, so this one tells what they would have.
      - alert: GPULost
        expr: |
          topk without (_xids, _detail) (1, last_over_time(gpumem_finding_lost_timestamp_seconds[3m]))
          and ignoring (_xids, _detail) device:gpumem_up:lost
          or ignoring (_xids, _detail) device:gpumem_up:lost
        labels: {severity: critical, origin: gpumem, _xids: "", _detail: ""}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} of {{ or $labels.node $labels.instance }} is lost{{ with $labels._xids }} after Xid {{ . }}{{ end }}
          description: The driver can't reach it. Work on it has failed or hangs.{{ with $labels._detail }} {{ . }}{{ end }}
          action: *drain
          dashboard: *dashboard
          runbook: runbooks.md#gpulost

      # Quiet while an operator has made the exporter let go of the driver. The range outlasts the
      # five minutes that a kubelet can wait before it restarts a container.
      - alert: GPUDriverUnreachable
        expr: |
          topk without (reason) (1, count_over_time(gpumem_driver_failure_info[7m]))
          and ignoring (reason) last_over_time(gpumem_up[7m]) == 0
          unless ignoring (reason) last_over_time(gpumem_driver_failure_info{reason="released"}[7m])
        for: 10m
        labels: {severity: warning, origin: gpumem, reason: ""}
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} can't reach the NVIDIA driver
          description: "Reason: {{ $labels.reason }}. No GPU of this node is watched. If `nvidia-smi` fails there too, so will new jobs."
          action: &run_who >-
            Run {{ with printf "last_over_time(gpumem_who_info{cluster=%q, instance=%q}[5m])" (or $labels.cluster "") $labels.instance | query -}}
            `{{ . | first | label "who_command" }}`{{ else }}`gpumem-exporter who` on {{ or $labels.node $labels.instance }}{{ end }} for the cause.
          dashboard: *dashboard
          runbook: runbooks.md#gpudriverunreachable

      # A target is ours if it served our metrics before it failed, whatever its job is called. One
      # that never has can be known only by that name.
      - record: instance:gpumem_exporter:just_down
        expr: up == 0 and on (cluster, job, instance) present_over_time(gpumem_up[1h])
      - alert: GPUMemExporterDown
        expr: up == 0 and (present_over_time(instance:gpumem_exporter:just_down[7d]) or up{job=~".*gpumem.*"})
        for: 10m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} is down
          description: Prometheus can't scrape it. No GPU of this node is watched.
          action: >-
            Read the error on Prometheus's Targets page, then the exporter's log:
            `journalctl -u gpumem-exporter`, or `kubectl logs` for its pod.
          dashboard: *dashboard
          runbook: runbooks.md#gpumemexporterdown

      - alert: GPUMemExporterOutdated
        expr: last_over_time(gpumem_up[5m]) unless last_over_time(gpumem_findings_version[5m])
        for: 5m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} is too old for these rules
          description: It reports no findings, so no leak, idle holder, stall or Xid on this node raises an alert.
          action: Upgrade it. If it is new, see that metric_relabel_configs keep all its metrics.
          dashboard: *dashboard
          runbook: runbooks.md#gpumemexporteroutdated

      - alert: GPUMemRulesIncomplete
        expr: absent(fleet:gpumem_setting:effective)
        for: 15m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: The GPU memory rules have no thresholds
          description: No alert that needs a threshold can fire, and that includes the leak pages.
          action: Load policy.rules.yaml beside the other rule files.
          dashboard: d/gpumem-fleet
          runbook: runbooks.md#gpumemrulesincomplete

      - alert: GPUMemThresholdUnknown
        expr: fleet:gpumem_setting:unknown
        for: 5m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: The GPU memory rules have no threshold named {{ $labels.name }}
          description: What is set under that name has no effect.
          action: Correct the name in settings.rules.yaml. policy.rules.yaml lists the names.
          dashboard: d/gpumem-fleet
          runbook: runbooks.md#gpumemthresholdunknown

      - record: instance:gpumem_blind:recent
        expr: |
          present_over_time(gpumem_finding_blind_devices[5m])
          or ignoring (source) last_over_time(gpumem_source_success{source=~"driver_processes|process_memory"}[5m]) == 0
      # The nodes on which a finding would be seen, so that dashboards can tell "none" from "unknown".
      - record: instance:gpumem_watched:info
        expr: |
          gpumem_up == 1 and gpumem_findings_version and on () fleet:gpumem_setting:effective
          unless ignoring (source) instance:gpumem_blind:recent
      - alert: GPUMemExporterBlind
        expr: instance:gpumem_blind:recent
        for: 15m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} can't see who holds GPU memory
          description: >-
            {{ if not $labels.source }}Memory is in use, but the host's processes are hidden from it. It needs the host's PID
            namespace (`hostPID: true` or `docker run --pid=host`), and a /proc that does not hide other users.
            {{- else if eq $labels.source "process_memory" }}The driver lists processes, but not how much each holds, as under WSL.
            {{- else }}The driver does not list a GPU's processes to it.{{ end }}
            A leak there names no process, and idle holders and orphans go unnoticed.
          action: *run_who
          dashboard: *dashboard
          runbook: runbooks.md#gpumemexporterblind

      # One good reading starts the wait again, so a kubelet that restarts raises nothing.
      - alert: GPUAllocationsUnreadable
        expr: max without (source) (max_over_time(gpumem_source_success{source="allocations"}[5m])) == 0
        for: 25m
        labels: {severity: warning, origin: gpumem}
        annotations:
          summary: The exporter on {{ or $labels.node $labels.instance }} can't read who was given its GPUs
          description: GPUs that a job or pod leaves unused there may raise no ticket, and count as no waste.
          action: *run_who
          dashboard: *dashboard
          runbook: runbooks.md#gpuallocationsunreadable
