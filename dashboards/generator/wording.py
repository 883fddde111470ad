"""What each alert says on a dashboard. The first pattern that matches the whole text wins."""

_CAUSES = {
    "leak": ": a leak",
    "fragmentation": ": fragmented",
    "large_request": ": large request",
    "neighbour": ": a neighbour",
    "does_not_fit": ": does not fit",
    "stuck": ": still up",
    ".*": "",
}
_ORPHANS = {
    "owner_dead": "dead, memory still held",
    "zombie": "a zombie",
    "pod_deleted": "its pod was deleted",
    "job_ended": "its job has ended",
    "container_gone": "its container is gone",
    "parent_died": "its parent died",
}
_XID = r"\|\|(\d+)"
_PROBLEMS = {
    "GPULost": "The GPU is lost",
    f"GPUXidHardwareFault{_XID}": "Xid $1: a hardware fault",
    f"GPUXidApplicationFault{_XID}": "Xid $1: an application fault",
    f"GPUXidOther{_XID}": "Xid $1: program, driver or hardware",
    "GPUMemExporterDown": "The exporter is down",
    "GPUDriverUnreachable": "Can't reach the driver",
    "GPUMemExporterBlind": "Blind: can't see who holds memory",
    "GPUMemExporterOutdated": "The exporter is too old",
    "GPUMemRulesIncomplete": "The rules have no thresholds",
    "GPUMemThresholdUnknown": "A threshold's name is misspelt",
    "GPUAllocationsUnreadable": "Can't read who was given the GPUs",
    "GPUMemoryLeak(?:Slow)?": "Leaking GPU memory",
    "GPUMemoryLeakWorkers(?:Slow)?": "Workers are piling up",
    "HostMemoryLeak(?:Slow)?": "Leaking host RAM",
    "GPUMemoryHeadroomLow": "Grew, and little memory is free",
    **{rf"GPUOrphanedProcess\|{reason}": f"Orphaned: {why}" for reason, why in _ORPHANS.items()},
    "GPUStoppedHolder": "Stopped, and keeps its memory",
    "GPUIdleHolder": "Idle for over an hour",
    "GPUIdleJob": "Small idle processes add up",
    "GPUMemoryUnattributed": "Memory is charged to no process",
    "GPUAllocatedUnused": "Given GPUs that it does not use",
    "GPUJobStalled": "Looks stalled: ranks spin or wait",
    "GPUOutsideAllocation": "On a GPU that it was not given",
    "([^|]+)": "$1",  # an alert that a site has added
}
# For "certain|cause".
OUT_OF_MEMORY = {
    rf"{certain}\|{cause}": f"{verb} of memory{text}"
    for cause, text in _CAUSES.items()
    for certain, verb in (("true", "Ran out"), ("false", "Probably out"))
}
# For "alertname|reason|xid|certain|cause".
PROBLEMS = {
    **{rf"GPUOutOfMemory\|.*\|{case}": text for case, text in OUT_OF_MEMORY.items()},
    **{rf"{alert}\|.*": text for alert, text in _PROBLEMS.items()},
}

# For "pid|_program|command|job_id|workload|pod".
ABOUT = {
    r"([^|]+)\|\|?([^|]*).*": "$1 $2",
    r"\|\|\|([^|]+).*": "job $1",
    r"\|+([^|]+).*": "$1",
    r"\|+": "-",
}

_XID_LOG = "`sudo dmesg -T | grep Xid`"
_WHO = "run `gpumem-exporter who` on the node."
# The steps for alerts whose finding has no advice of the exporter's own.
_STEPS = {
    "GPULost|GPUXidHardwareFault": f"Keep new work off the node, and run there: {_XID_LOG}",
    "GPUXidApplicationFault": (
        f"Tell the owner; the GPU needs no reset. For the exact PID, run on the node: {_XID_LOG}"
    ),
    "GPUXidOther": f"Run on the node: {_XID_LOG}",
    "GPUMemExporterDown": (
        "Read the error on Prometheus's Targets page, then the exporter's log: "
        "`journalctl -u gpumem-exporter`, or `kubectl logs` for its pod."
    ),
    "GPUDriverUnreachable": f"Try `nvidia-smi`. For the cause, {_WHO}",
    "GPUMemExporterBlind": (
        "Run the exporter in the host's PID namespace (hostPID: true, or --pid=host), with a "
        f"/proc that hides no user. If it already is, {_WHO}"
    ),
    "GPUMemExporterOutdated": (
        "Upgrade the exporter. If it is new, see that metric_relabel_configs keep its metrics."
    ),
    "GPUMemRulesIncomplete": "Load policy.rules.yaml beside the other rule files.",
    "GPUMemThresholdUnknown": "Correct its name in settings.rules.yaml. The alert gives it.",
    "GPUAllocationsUnreadable": f"Unused GPUs may go unnoticed. For the cause, {_WHO}",
    "GPUIdleJob": "Ask the owner whether these idle processes are still needed.",
    "GPUAllocatedUnused": "Ask the owner to request fewer GPUs, or to start a rank on each.",
    "GPUJobStalled": (
        "Ask whether its log still moves. If not, take each rank's stack with `py-spy dump`, then "
        "restart the whole job, not one rank."
    ),
    "[^ ]+": "Read this alert's notification.",
}
# For "alertname _detail why _action advice". A finding's own text has no alertname.
STEPS = {
    **{f"(?:{alerts}) .*": step for alerts, step in _STEPS.items()},
    r"/\{node\}/g": "the node",
}
