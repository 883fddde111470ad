"""Adds what a running exporter remembers to a snapshot that was taken just now."""

from gpumem_exporter.model.snapshot import Device, Holding, Process, Snapshot, SourceStatus

_START_TOLERANCE_SECONDS = 2
_SNAPSHOTS_APART_SECONDS = 90  # at most, between the exporter's snapshot and ours
_UNVERIFIED = "unverified_exporter"


def unverified(served: Snapshot, why: str) -> Snapshot:
    """Strip the answer of an unverified exporter of all that could lead to a kill command."""
    processes = {
        pid: process._replace(
            info=process.info._replace(uid=None, job_verified=False),
            orphan_reason=None,
            abandoned=False,
            keeper_pids=(),
            job_running=None,
        )
        for pid, process in served.processes.items()
    }
    notice = f"this exporter can't be verified ({why}), so it may name no orphan and nothing to "
    notice += "kill. Run `gpumem-exporter who` on its node."
    return served._replace(
        devices=tuple(device._replace(suspect_pids=()) for device in served.devices),
        processes=processes,
        deaths=(),  # their advice is free text
        sources=(SourceStatus(_UNVERIFIED, 0, notice), *served.sources),
    )


def same_node(fresh: Snapshot, served: Snapshot) -> bool:
    """Return whether a verified exporter describes the GPUs that we have just read."""
    if any(source.name == _UNVERIFIED for source in served.sources):
        return False  # any user can read the GPUs' UUIDs
    uuids = {device.card.uuid for device in fresh.devices} - {""}
    return any(device.card.uuid in uuids for device in served.devices)


def with_history(fresh: Snapshot, served: Snapshot) -> Snapshot:
    """Combine the figures of `fresh` with the growth, activity and findings of `served`."""
    known = {
        pid: old
        for pid, old in served.processes.items()
        if pid in fresh.processes and _same_process(fresh.processes[pid], old)
    }
    histories = {
        (device.card.uuid, holding.pid): holding
        for device in served.devices
        for holding in device.holdings or ()
        if holding.pid in known
    }
    # Only the running exporter asks the Kubernetes API, so its status for that source is kept.
    sources = [source for source in fresh.sources if source.name != "kubernetes"]
    sources += [source for source in served.sources if source.name == "kubernetes"]
    if not any(source.name == "allocations" for source in sources):
        sources += [source for source in served.sources if source.name == "allocations"]
    earlier = {device.card.uuid: device for device in served.devices}
    # Only the exporter's config says whose host RAM is followed without a GPU.
    on_gpus = {holding.pid for device in served.devices for holding in device.holdings or ()}
    watched = {pid: old for pid, old in served.processes.items() if pid not in on_gpus}
    return fresh._replace(
        devices=tuple(
            _device(device, earlier.get(device.card.uuid, device), histories)
            for device in fresh.devices
        ),
        processes=watched
        | {
            pid: _process(new, known[pid]) if pid in known else new
            for pid, new in fresh.processes.items()
        },
        sources=tuple(sources),
        deaths=served.deaths,
        cgroups=tuple(each for each in served.cgroups if each.owner.pid in known | watched),
        leaks=tuple(
            leak
            for leak in served.leaks
            if leak.kind in ("workers", "device") or leak.tenant.owner.pid in known | watched
        ),
        faults=served.faults,
    )


def _is_gone(process: Process) -> bool:
    """Return whether the process has exited, even if it is too early to call it an orphan."""
    was_seen = process.start_time is not None and process.parent_pid is None
    return process.orphan_reason == "owner_dead" or was_seen


def _same_process(new: Process, old: Process) -> bool:
    # A dead owner's PID may be someone else's by now; only the exporter knows that.
    if new.start_time is None or _is_gone(old):
        return True
    if abs(new.start_time - (old.start_time or 0)) < _START_TOLERANCE_SECONDS:
        return True
    # A step of the wall clock moves start times, but not ages. A process that took the PID over
    # between the two snapshots is younger than they are apart.
    younger, older = sorted((new.age_seconds or 0, old.age_seconds or 0))
    return older - younger < min(younger, _SNAPSHOTS_APART_SECONDS)


def _device(device: Device, old: Device, histories: dict[tuple[str, int], Holding]) -> Device:
    device = device._replace(workers=old.workers, uncharged=old.uncharged, loss=old.loss)
    if old.allocations is not None:
        device = device._replace(allocations=old.allocations)
    if device.holdings is None:
        return device
    holdings = []
    for new in device.holdings:
        known = histories.get((device.card.uuid, new.pid), new)
        outside = known.outside_allocation or new.outside_allocation
        holdings.append(known._replace(used_bytes=new.used_bytes, outside_allocation=outside))
    return device._replace(holdings=tuple(holdings))


def _process(new: Process, old: Process) -> Process:
    """Merge our reading, which may have more privileges, with the exporter's older knowledge."""
    if old.orphan_reason == "owner_dead":
        seen = new if new.keeper_pids else old
        return old._replace(keeper_pids=seen.keeper_pids, ties=seen.ties)
    if _is_gone(old) and new.orphan_reason != "owner_dead":
        return old
    is_unmasked = new.orphan_reason == "owner_dead" and new.keeper_pids and not _is_gone(old)
    if old.info.uid is None or is_unmasked:  # the exporter may see only who has the PID now
        return new
    # Take the job from our own reading only if the exporter could not verify its own.
    job = new if new.info.scheduler and not old.info.job_verified else old
    same_job = new.owner.job_id == job.owner.job_id
    both_name_it = bool(old.owner.job_id) and old.owner.job_id == job.owner.job_id
    running = old.job_running if both_name_it and job.job_running is None else job.job_running
    keeps_old_reason = not new.is_certain_orphan
    return new._replace(
        owner=old.owner._replace(
            job_id=job.owner.job_id,
            job_name=job.owner.job_name or (new.owner.job_name if same_job else ""),
        ),
        info=job.info,
        job_running=running,
        start_time=old.start_time,
        age_seconds=old.age_seconds,
        orphan_reason=old.orphan_reason if keeps_old_reason else new.orphan_reason,
        abandoned=old.abandoned and keeps_old_reason,
        keeper_pids=new.keeper_pids or old.keeper_pids,
        host_outlook=old.host_outlook,
        ran_out_of_gpu=old.ran_out_of_gpu,
        ran_out_of_ram=old.ran_out_of_ram,
        gpu_quota=old.gpu_quota,
        ties=new.ties._replace(pod_name_is_unsafe=old.ties.pod_name_is_unsafe),
    )
