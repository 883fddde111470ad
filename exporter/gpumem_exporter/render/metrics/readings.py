"""The metrics of what the node reads and measures."""

from functools import lru_cache
from typing import NamedTuple

from gpumem_exporter import __version__
from gpumem_exporter.analysis.fixes import name_of
from gpumem_exporter.analysis.verdicts.advice import Advice, who_command
from gpumem_exporter.analysis.verdicts.wording import OUTSIDE_POOLS
from gpumem_exporter.model.growth import Finding, Outlook, Room
from gpumem_exporter.model.hardware import Card, Memory, Xid
from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    Allocation,
    Cgroup,
    Device,
    Holding,
    Owner,
    Process,
    ProcessInfo,
    Snapshot,
    SourceStatus,
)
from gpumem_exporter.model.text import label_value

from .definition import (
    CACHED_LABELS,
    Labelled,
    Labels,
    Scrape,
    Subjects,
    allocation_labels,
    job_labels,
    labels_of,
    owner_labels,
)

_SITE_FILE_LENGTH = 200
_TREND_CODES = {"levelled_off": 1, "growing": 2}
_TOO_LONG = Advice(hint="The command is too long for a label. `who` gives it.")


def _fits_a_label(command: str) -> bool:
    """A command must never be cut: `kill 1234` would become `kill 12`."""
    return label_value(command) == command


@Subjects
def _node(scrape: Scrape) -> Labelled[Snapshot]:
    return [({}, scrape.snapshot)]


_node.metric("up", "1 if the driver answered.", lambda node: node.failure is None)
_node.metric(
    "driver_failure_info",
    "Why the driver did not answer.",
    lambda node: 1 if node.failure else None,
    lambda node: labels_of(reason=node.failure and node.failure.reason),
)
_node.metric(
    "reading_age_seconds",
    "How long ago the driver gave these figures.",
    lambda node: node.reading_age_seconds,
)
_node.metric("build_info", "The exporter's version.", labels=lambda _: {"version": __version__})
_node.metric("simulated", "1 if this node is the demo's simulation.", lambda node: node.simulated)
_node.metric(
    "processes_omitted",
    'Processes past the limit, summed as pid="other".',
    lambda node: node.omitted,
)
_node.metric(
    "host_memory_total_bytes",
    "The node's RAM.",
    lambda node: node.host_memory.total if node.host_memory else None,
)
_node.metric(
    "host_memory_available_bytes",
    "RAM that the kernel could still hand out.",
    lambda node: node.host_memory.available if node.host_memory else None,
)
_node.metric(
    "growth_followed_holders",
    "How many holders the leak detector follows.",
    lambda node: node.followed_holders,
)
_node.metric(
    "probes_denied",
    "GPU processes whose probe, if they have one, may not be read.",
    lambda node: node.probes_denied,
)
_node.metric(
    "state_dropped_processes",
    "Processes in the state file that had ended by the start.",
    lambda node: node.dropped_histories if node.state else None,
)
_node.metric(
    "state_loaded_info",
    "What became of the state file at the start.",
    lambda node: 1 if node.state else None,
    lambda node: labels_of(result=node.state and node.state.loaded),
)
_node.metric(
    "who_info",
    "The command that runs `who` for this node, where the exporter runs in a pod.",
    lambda node: 1 if node.location.pod and _fits_a_label(who_command(node.location)) else None,
    lambda node: {"who_command": who_command(node.location)},
)


@Subjects
def _sources(scrape: Scrape) -> Labelled[SourceStatus]:
    return [(labels_of(source=source.name), source) for source in scrape.snapshot.sources]


_sources.metric("source_success", "1 if the source works.", lambda source: not source.problem)
_sources.metric(
    "source_duration_seconds",
    "How long the source's last read took.",
    lambda source: round(source.seconds, 6),
)


@Subjects
def _cards(scrape: Scrape) -> Labelled[Card]:
    driver = labels_of(driver_version=scrape.snapshot.driver_version)
    return [(labels | driver, device.card) for labels, device in scrape.devices]


_cards.metric(
    "device_info",
    "The GPU's model, driver and address.",
    labels=lambda card: labels_of(
        model=card.model, pci_address=card.pci_address, parent_uuid=card.parent_uuid
    ),
)


@Subjects
def _devices(scrape: Scrape) -> Labelled[Device]:
    return scrape.devices


_devices.metric("device_up", "1 if the GPU answers, 0 if it is lost.", lambda gpu: gpu.up)
_devices.metric(
    "device_blind",
    "1 if memory is in use and the exporter can't see whose it is.",
    lambda gpu: None if gpu.holdings is None else gpu.blind,
)
_devices.metric(
    "device_memory_unattributed_bytes",
    "Memory in use and charged to no process.",
    lambda gpu: gpu.unattributed_bytes,
)
_devices.metric(
    "device_memory_peak_bytes",
    "The most that was in use in the last two minutes.",
    lambda gpu: gpu.peak_bytes,
)
_devices.metric(
    "device_utilization_ratio",
    "Share of the last second or less in which a kernel ran.",
    lambda gpu: gpu.utilization,
)
_devices.metric(
    "device_memory_utilization_ratio",
    "Share of that time in which memory was read or written.",
    lambda gpu: gpu.memory_utilization,
)
_devices.metric("device_power_watts", "Power draw.", lambda gpu: gpu.power_watts)
_devices.metric(
    "device_power_limit_watts", "Enforced power limit.", lambda gpu: gpu.power_limit_watts
)
_devices.metric(
    "device_allocated",
    "1 if a scheduler gave the GPU out, 0 if it is known to be free.",
    lambda gpu: None if gpu.allocations is None else bool(gpu.allocations),
)


@Subjects
def _memories(scrape: Scrape) -> Labelled[Memory]:
    return [(labels, device.memory) for labels, device in scrape.devices if device.memory]


_memories.metric(
    "device_memory_total_bytes",
    "Used, free and reserved memory together.",
    lambda memory: memory.total,
)
_memories.metric(
    "device_memory_used_bytes",
    "Memory in use, without the driver's reserve.",
    lambda memory: memory.used,
)
_memories.metric("device_memory_free_bytes", "Free memory.", lambda memory: memory.free)
_memories.metric(
    "device_memory_reserved_bytes", "The driver's reserve.", lambda memory: memory.reserved
)


@Subjects
def _xids(scrape: Scrape) -> Labelled[Xid]:
    xids = scrape.snapshot.xids
    return [(labels_of(gpu=xid.gpu, gpu_uuid=xid.uuid, xid=xid.xid), xid) for xid in xids]


_xids.metric(
    "device_xid_errors_total", "Xid errors since the exporter started.", lambda xid: xid.times
)
_xids.metric(
    "device_xid_last_timestamp_seconds",
    "When the last Xid error of this number came.",
    lambda xid: xid.last_timestamp,
)


@Subjects
def _allocations(scrape: Scrape) -> Labelled[Allocation]:
    for labels, device in scrape.devices:
        for given in device.allocations or ():
            yield labels | allocation_labels(given), given


_allocations.metric("device_allocation_info", "A job or pod that was given the GPU, used or not.")
_allocations.metric(
    "device_allocation_gpus",
    "How much of a whole card that allocation counts for.",
    lambda given: given.gpus,
)


@Subjects
def _jobs(scrape: Scrape) -> Labelled[Allocation]:
    first: dict[Job, Allocation] = {}
    for device in scrape.snapshot.devices:
        for given in device.allocations or ():
            first.setdefault(given.owner.job, given)
    return [(allocation_labels(given), given) for given in first.values()]


_jobs.metric(
    "allocation_start_time_seconds",
    "When this run of the job or pod began on this node.",
    lambda given: given.start_time,
    lambda given: labels_of(
        array_job_id=given.array_job_id, array_task_id=given.array_task_id, pod_uid=given.pod_uid
    ),
)


@Subjects
def _processes(scrape: Scrape) -> Labelled[Process]:
    return [(scrape.owners[pid], process) for pid, process in scrape.snapshot.processes.items()]


_processes.metric(
    "process_host_memory_bytes",
    "Resident host RAM of a process.",
    lambda process: process.host_memory_bytes,
)
_processes.metric(
    "process_host_memory_limit_bytes",
    "The memory limit that binds the process.",
    lambda process: process.host_limit_bytes,
)
_processes.metric(
    "process_host_memory_headroom_bytes",
    "What is left under that limit, for all who share it.",
    lambda process: process.host_headroom_bytes,
)


@Subjects
def _cgroups(scrape: Scrape) -> Labelled[tuple[Cgroup, Process]]:
    for cgroup in scrape.snapshot.cgroups:
        yield job_labels(cgroup.owner), (cgroup, scrape.snapshot.processes[cgroup.owner.pid])


_cgroups.metric(
    "cgroup_memory_bytes",
    "Host RAM of a whole job or container, without reclaimable cache.",
    lambda pair: pair[0].held_bytes,
)
_cgroups.metric(
    "cgroup_memory_shared_bytes",
    "The part of that in shared memory and tmpfs.",
    lambda pair: pair[0].shared_bytes,
)
_cgroups.metric(
    "cgroup_memory_headroom_bytes",
    "What is left under its memory limit.",
    lambda pair: pair[1].host_headroom_bytes,
)


@Subjects
def _pids(scrape: Scrape) -> Labelled[Process]:
    processes = scrape.snapshot.processes.items()
    return [({"pid": str(pid)}, process) for pid, process in processes if pid != OTHER_PID]


@lru_cache(CACHED_LABELS)
def _identifiers(program: str, info: ProcessInfo) -> Labels:
    return labels_of(
        _program=program,
        uid=info.uid,
        pod_uid=info.pod_uid,
        container_id=info.container_id,
        systemd_unit=info.systemd_unit,
        scheduler=info.scheduler,
        array_job_id=info.array_job_id,
        array_task_id=info.array_task_id,
    )


_pids.metric(
    "process_info",
    "The identifiers of a process's user, pod, container, unit and job.",
    labels=lambda process: _identifiers(process.name, process.info),
)


@Subjects
def _keepers(scrape: Scrape) -> Labelled[None]:
    for pid, process in scrape.snapshot.processes.items():
        for keeper in process.keeper_pids:
            yield labels_of(pid=pid, holder_pid=keeper), None


_keepers.metric("process_holder_info", "A live process that keeps a dead owner's memory.")


@lru_cache(CACHED_LABELS)
def _advice_labels(advice: Advice, owner: Owner, container_pid: int | None) -> Labels:
    shown, own = advice if _fits_a_label(advice.command) else _TOO_LONG, owner_labels(owner)
    # With these labels, an alert tells its own process from a later one with the same PID.
    labels = {name: own.get(name, "") for name in ("pid", "command", "user", "pod", "job_id")}
    labels |= {
        "container_pid": str(container_pid or ""),
        "free_command": shown.command,
        "free_on_node": "true" if shown.on_node else "",
        "free_hint": shown.hint,
    }
    return {name: text for name, text in labels.items() if text}


@Subjects
def _advice(scrape: Scrape) -> Labelled[None]:
    for pid, advice in scrape.advice.items():
        process = scrape.snapshot.processes[pid]
        yield _advice_labels(advice, process.owner, process.container_pid), None


_advice.metric(
    "process_advice_info", "The command that would free a process's memory, or what to look at."
)


class _Held(NamedTuple):
    """A process on one GPU."""

    process: Process
    holding: Holding
    total_bytes: int | None
    speed: float  # the demo's clock can run fast, and Prometheus needs real seconds


@Subjects
def _holdings(scrape: Scrape) -> Labelled[_Held]:
    processes, speed = scrape.snapshot.processes, scrape.snapshot.speed
    for labels, device, holding in scrape.holdings:
        total = device.memory.total if device.memory else None
        yield labels, _Held(processes[holding.pid], holding, total, speed)


_holdings.metric(
    "process_memory_used_bytes", "GPU memory of a process.", lambda held: held.holding.used_bytes
)
_holdings.metric(
    "process_memory_peak_bytes",
    "The most GPU memory that it held in the last two minutes.",
    lambda held: held.holding.peak_bytes,
)
_holdings.metric(
    "process_memory_quota_bytes",
    "What the process's container may take of this GPU.",
    lambda held: held.process.gpu_quota_bytes(held.total_bytes),
)
_holdings.metric(
    "process_active_seconds_total",
    "Time in which the process used this GPU.",
    lambda held: held.holding.active_seconds and held.holding.active_seconds / held.speed,
)
_holdings.metric(
    "process_start_time_seconds", "When the process started.", lambda held: held.process.start_time
)
_holdings.metric(
    "process_stopped", "1 while the process is suspended.", lambda held: held.process.stopped
)
_holdings.metric(
    "process_orphaned",
    "1 if the process has outlived what it belonged to.",
    lambda held: 1 if held.process.orphan_reason else None,
    lambda held: labels_of(reason=held.process.orphan_reason),
)
_holdings.metric(
    "process_abandoned",
    "1 if a program that the process belonged to was seen to die.",
    lambda held: 1 if held.process.orphan_reason and held.process.abandoned else None,
)
_holdings.metric(
    "process_outside_allocation",
    "1 if the process's job or pod was not given this GPU.",
    lambda held: held.holding.outside_allocation or None,
)


@Subjects
def _pools(scrape: Scrape) -> Labelled[Pool]:
    for labels, _, holding in scrape.holdings:
        for pool in holding.pools:
            yield labels | {"framework": pool.framework}, pool


_pools.metric(
    "process_pool_live_bytes",
    "What a framework has in tensors, as the process's probe says.",
    lambda pool: pool.live_bytes,
)
_pools.metric(
    "process_pool_reserved_bytes",
    "What its pool has taken from the driver, live or cached.",
    lambda pool: pool.reserved_bytes,
)
_pools.metric("process_pool_limit_bytes", "What its pool may take.", lambda pool: pool.limit_bytes)
_pools.metric(
    "process_pool_fragmented_bytes",
    "Reserved and unused, but in pieces between live blocks.",
    lambda pool: pool.fragmented_bytes,
)
_pools.metric(
    "process_pool_failed_allocations_total",
    "Allocations that failed, fatal or not.",
    lambda pool: pool.failures,
)


@Subjects
def _leaking_sites(scrape: Scrape) -> Labelled[float]:
    for labels, _, holding in scrape.holdings:
        # Where two sites get the same label, the one that grew more comes last and stays.
        sites: dict[str, float] = {
            label_value(f"{site.file[-_SITE_FILE_LENGTH:]}:{site.position}"): site.growth_bytes
            for site in reversed(holding.leaking_sites)
        }
        if holding.grows_outside_pools and holding.outlook and not sites:
            sites[OUTSIDE_POOLS] = holding.outlook.finding.seen_bytes
        for site, growth in sites.items():
            yield labels | {"site": site}, growth


_leaking_sites.metric(
    "process_site_growth_bytes",
    "By how much the memory of a line of a growing process grew.",
    lambda growth: growth,
)


@Subjects
def _leaking_retainers(scrape: Scrape) -> Labelled[float]:
    for labels, _, holding in scrape.holdings:
        # An opaque container has no size of its own, so it is given the process's growth.
        grown = holding.outlook.finding.seen_bytes if holding.outlook else 0
        retainers = {
            (label_value(name_of(each)), each.reason): each.growth_bytes or grown
            for each in reversed(holding.leaking_retainers)
        }
        for (name, reason), growth in retainers.items():
            yield labels | {"retainer": name, "reason": reason}, growth


_leaking_retainers.metric(
    "process_retainer_growth_bytes",
    "By how much the memory that a variable of a growing process keeps grew.",
    lambda growth: growth,
)


def find_outlooks(scrape: Scrape) -> Labelled[Outlook]:
    """List the holders of every kind that grow, or that grew and levelled off."""
    for pid, process in scrape.snapshot.processes.items():
        if process.host_outlook:
            yield scrape.owners[pid] | {"kind": "host"}, process.host_outlook
    for cgroup in scrape.snapshot.cgroups:
        if cgroup.outlook:
            yield job_labels(cgroup.owner) | {"kind": "cgroup"}, cgroup.outlook
    for labels, device in scrape.devices:
        if device.uncharged:
            whose = job_labels(device.unattributed_owner)
            yield labels | whose | {"kind": "device"}, device.uncharged
        for workers in device.workers:
            yield labels | job_labels(workers.owner) | {"kind": "workers"}, workers.outlook
        for holding in device.holdings or ():
            if holding.outlook:
                yield labels | scrape.owners[holding.pid] | {"kind": "gpu"}, holding.outlook


_outlooks = Subjects(find_outlooks)
_outlooks.metric(
    "growth_trend",
    "1 if a holder grew and levelled off, 2 while it grows. Absent while steady.",
    lambda outlook: _TREND_CODES.get(outlook.finding.trend),
)
_outlooks.metric(
    "growth_held_bytes", "What a holder holds now.", lambda outlook: outlook.held_bytes
)
_outlooks.metric(
    "growth_peak_bytes",
    "What a growing holder would hold if its highest recent spike came now.",
    lambda outlook: (
        max(outlook.finding.peak_bytes, outlook.held_bytes)
        if outlook.finding.trend == "growing"
        else None
    ),
)


class _Growth(NamedTuple):
    """A growing holder, and one of the limits that it grows towards."""

    finding: Finding
    room: Room | None
    speed: float


@Subjects
def _growths(scrape: Scrape) -> Labelled[_Growth]:
    for labels, outlook in find_outlooks(scrape):
        if outlook.finding.trend == "growing":
            for room in outlook.rooms or (None,):
                # A pod's label can't be given a name that starts with "_", so this never clashes.
                limit = labels_of(_limit=room and room.limit)
                yield labels | limit, _Growth(outlook.finding, room, scrape.snapshot.speed)


_growths.metric(
    "growth_seen_bytes",
    "The sustained growth that has been seen.",
    lambda growth: growth.finding.seen_bytes,
)
_growths.metric(
    "growth_seen_seconds",
    "The time that this growth took.",
    lambda growth: growth.finding.seconds / growth.speed,
)
_growths.metric(
    "growth_expected_bytes",
    "How much more growth the past gives reason to expect.",
    lambda growth: growth.finding.expected_bytes,
)
_growths.metric(
    "growth_room_bytes",
    "What is left above the peaks, for all who grow into one limit.",
    lambda growth: growth.room.bytes if growth.room else None,
)
