# Names that users have written against. An alert has its severity, then its annotations.
alerts:
  GPUMemoryLeak: [critical, summary, description, owner, action, dashboard, runbook]
  GPUMemoryLeakSlow: [warning, summary, description, owner, action, dashboard, runbook]
  GPUMemoryLeakWorkers: [critical, summary, description, owner, action, dashboard, runbook]
  GPUMemoryLeakWorkersSlow: [warning, summary, description, owner, action, dashboard, runbook]
  HostMemoryLeak: [critical, summary, description, owner, action, dashboard, runbook]
  HostMemoryLeakSlow: [warning, summary, description, owner, action, dashboard, runbook]
  GPUMemoryHeadroomLow: [warning, summary, description, owner, action, dashboard, runbook]
  GPUOrphanedProcess: [warning, summary, description, owner, action, dashboard, runbook]
  GPUStoppedHolder: [warning, summary, description, owner, action, dashboard, runbook]
  GPUIdleHolder: [warning, summary, description, owner, action, dashboard, runbook]
  GPUIdleJob: [warning, summary, description, owner, action, dashboard, runbook]
  GPUMemoryUnattributed: [warning, summary, description, action, dashboard, runbook]
  GPUXidApplicationFault: [warning, summary, description, action, dashboard, runbook]
  GPUXidHardwareFault: [critical, summary, description, action, dashboard, runbook]
  GPUXidOther: [warning, summary, description, action, dashboard, runbook]
  GPULost: [critical, summary, description, action, dashboard, runbook]
  GPUDriverUnreachable: [warning, summary, description, action, dashboard, runbook]
  GPUMemExporterDown: [warning, summary, description, action, dashboard, runbook]
  GPUMemExporterBlind: [warning, summary, description, action, dashboard, runbook]
  GPUMemExporterOutdated: [warning, summary, description, action, dashboard, runbook]
  GPUAllocationsUnreadable: [warning, summary, description, action, dashboard, runbook]
  GPUOutOfMemory: [warning, summary, description, owner, action, dashboard, runbook]
  GPUOutsideAllocation: [warning, summary, description, owner, action, dashboard, runbook]
  GPUAllocatedUnused: [warning, summary, description, owner, action, dashboard, runbook, gpus]
  GPUJobStalled: [warning, summary, description, owner, action, dashboard, runbook, gpus]
series: ['holder:gpumem_growth_bytes_per_second:sustained', 'holder:gpumem_time_left_seconds:min',
  'holder:gpumem_verdict:code', 'holder:gpumem_leak:held', 'process:gpumem_memory_bytes:by_state', 'owner:gpumem_idle_bytes:sum',
  'instance:gpumem_memory_bytes:by_state', 'fleet:gpumem_setting:value', 'owner:gpumem_barely_used_bytes:sum',
  'process:gpumem_stalled:seen', 'owner:gpumem_gpus:by_state', 'owner:gpumem_wasted_bytes:by_state', 'instance:gpumem_waste:counted']
settings: [leak_page_seconds, leak_warning_seconds, headroom_ratio, idle_bytes, stopped_bytes, unattributed_bytes]
metrics: [device_up, device_info, device_memory_total_bytes, device_memory_used_bytes, device_memory_free_bytes,
  device_memory_reserved_bytes, device_memory_unattributed_bytes, device_blind, device_utilization_ratio, device_power_watts,
  device_power_limit_watts, device_xid_errors_total, device_xid_last_timestamp_seconds, process_memory_used_bytes,
  process_active_seconds_total, process_start_time_seconds, process_stopped, process_orphaned, process_holder_info,
  process_info, process_host_memory_bytes, process_host_memory_limit_bytes, process_host_memory_headroom_bytes,
  host_memory_total_bytes, host_memory_available_bytes, up, driver_failure_info, source_success, source_duration_seconds,
  processes_omitted, simulated, build_info]
