"""Follows the leak of each holder through a node's snapshots, by the rules of leaks.py."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from gpumem_exporter.analysis.fixes import fix_for, name_of, place
from gpumem_exporter.model.growth import STEADY, Outlook
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    CgroupPart,
    Device,
    HolderKind,
    Holding,
    Leak,
    Process,
    ProcessKey,
    Snapshot,
    Tenant,
)

from .leaks import Course, confirm, would_page
from .workloads import Workloads, memory_of, owners_workload

_Keys = Mapping[int, ProcessKey]
_ABSENT_SECONDS = 600
_SAME_SPIKE = 0.25  # a spike's size is in an alert's text, which changes only for a larger share


class HeldLeak(msgspec.Struct):
    """What is remembered of one leak from one snapshot to the next."""

    leak: Leak
    course: Course
    age_seconds: float = 0  # of its process


class _Holder(NamedTuple):
    """Anything that can leak, in one snapshot."""

    key: str
    kind: HolderKind
    card: Card | None
    process: Process  # for workers, any one of them; for a device, a placeholder
    holding: Holding
    free_bytes: int | None
    grows_in: CgroupPart | None = None


def follow_leaks(
    snapshot: Snapshot, held: dict[str, HeldLeak], workloads: Workloads, keys: _Keys, now: float
) -> Snapshot:
    """Add the leaks. A leak ends with its holder, but not because the driver is away."""
    present = set()
    for holder in _holders(snapshot, keys, has_leaks=bool(held)):
        if followed := _follow(holder, held.get(holder.key), workloads, now):
            held[holder.key] = followed
            present.add(holder.key)
    leaks = []
    for key, each in list(held.items()):
        least = each.course.least_time_left(now)
        if not least or (key not in present and _has_ended(each, snapshot, now)):
            del held[key]
            # The kernel kills a process at its limit of RAM, so such a leak never stays there.
            if each.leak.kind == "host" and each.course.is_full and "fast" in least:
                owner, program, _, _ = each.leak.tenant
                workload = owners_workload("host", owner, program)
                workloads.add(workload, str(owner.pid), now, each.age_seconds)
        elif key in present or snapshot.failure:
            leaks.append(
                each.leak._replace(
                    fast_seconds_left=least.get("fast"),
                    slow_seconds_left=least.get("slow"),
                    suspect_seconds_left=least.get("suspect"),
                )
            )
    return _without_spent_outlooks(snapshot._replace(leaks=_without_members(leaks, snapshot)))


def _follow(
    holder: _Holder, earlier: HeldLeak | None, workloads: Workloads, now: float
) -> HeldLeak | None:
    """Return a holder's leak, brought up to date, or None if it has none."""
    process, age = holder.process, holder.process.age_seconds or 0
    outlook = holder.holding.outlook or Outlook(STEADY, holder.holding.used_bytes or 0)
    confirmed = confirm(outlook, may_move=holder.kind != "device" and bool(process.owner.workload))
    if not (confirmed or earlier):
        return None
    course = earlier.course if earlier else Course()
    if holder.holding.used_bytes is not None:
        course.add(outlook, confirmed, now)
    leak = _leak(holder, outlook, earlier.leak if earlier else None)
    was_at_limit = leak.is_at_limit
    if holder.kind != "device":
        workload = owners_workload(memory_of(holder.card), process.owner, process.name)
        if not course.is_at_limit:
            leak = leak._replace(recurrence=workloads.recurrence(workload, now))
        elif not was_at_limit:
            recurrence = workloads.add(workload, str(process.owner.pid), now, age)
            leak = leak._replace(recurrence=recurrence)
    left = 0 if course.is_at_limit else leak.seconds_left
    if was_at_limit and not course.is_at_limit:  # there is room again
        left = max(1, (holder.free_bytes or 0) / leak.bytes_per_second)
    return HeldLeak(leak._replace(is_at_limit=course.is_at_limit, seconds_left=left), course, age)


def _without_members(leaks: list[Leak], snapshot: Snapshot) -> tuple[Leak, ...]:
    """Drop the RAM leaks of processes whose whole cgroup leaks, unless only theirs would page."""
    wholes = {leak.tenant.owner: leak for leak in leaks if leak.kind == "cgroup"}
    covering = {
        pid: whole
        for cgroup in snapshot.cgroups
        if (whole := wholes.get(cgroup.owner)) and whole.is_confirmed
        for pid in cgroup.pids
    }

    def is_covered(leak: Leak) -> bool:
        whole = covering.get(leak.tenant.owner.pid) if leak.kind == "host" else None
        return whole is not None and (would_page(whole) or not would_page(leak))

    return tuple(leak for leak in leaks if not is_covered(leak))


def _has_ended(held: HeldLeak, snapshot: Snapshot, now: float) -> bool:
    """Return whether an absent holder is known to be gone, and not just out of sight."""
    leak = held.leak
    unlisted = [gpu.card for gpu in snapshot.devices if gpu.holdings is None]
    if snapshot.failure or leak.card in unlisted:
        return False
    has_exited = (
        leak.kind in ("gpu", "host", "cgroup") and leak.tenant.owner.pid not in snapshot.processes
    )
    return has_exited or now - held.course.kept_at > _ABSENT_SECONDS


def _holders(snapshot: Snapshot, keys: _Keys, has_leaks: bool) -> Iterator[_Holder]:
    """List the holders. Steady ones matter only while some leak is held."""
    ram = snapshot.host_memory
    for pid, process in snapshot.processes.items():
        if process.host_outlook or (has_leaks and process.host_memory_bytes is not None):
            holding = Holding(pid, process.host_memory_bytes, outlook=process.host_outlook)
            free = process.host_headroom_bytes or (ram.available if ram else None)
            yield _Holder(state_key("host", *keys[pid]), "host", None, process, holding, free)
    for cgroup in snapshot.cgroups:
        if cgroup.outlook or has_leaks:
            process = snapshot.processes[cgroup.owner.pid]._replace(owner=cgroup.owner)
            holding = Holding(cgroup.owner.pid, cgroup.held_bytes, outlook=cgroup.outlook)
            free = process.host_headroom_bytes or (ram.available if ram else None)
            key = state_key("cgroup", cgroup.id)
            yield _Holder(key, "cgroup", None, process, holding, free, cgroup.grows_in)
    for device in snapshot.devices:
        card, free = device.card, device.memory.free if device.memory else None
        for holding in device.holdings or ():
            if holding.outlook or has_leaks:
                key = state_key("gpu", card.uuid, *keys[holding.pid])
                yield _Holder(key, "gpu", card, snapshot.processes[holding.pid], holding, free)
        for owner, _, outlook in device.workers:
            key = state_key("workers", card.uuid, *owner.worker_group)
            holding = Holding(owner.pid, outlook.held_bytes, outlook=outlook)
            yield _Holder(key, "workers", card, snapshot.processes[owner.pid], holding, free)
        if device.uncharged or device.much_unattributed:
            holding = Holding(OTHER_PID, device.unattributed_bytes or 0, outlook=device.uncharged)
            unknown = Process(device.unattributed_owner)
            yield _Holder(state_key("device", card.uuid), "device", card, unknown, holding, free)


def state_key(*parts: object) -> str:
    """Join a subject's identifiers into its key in `FindingsState`."""
    return "/".join(map(str, parts))


def _leak(holder: _Holder, outlook: Outlook, earlier: Leak | None) -> Leak:
    """Describe a leak. While its growth pauses, the last known figures stand."""
    tenant = Tenant.of(holder.process, outlook.held_bytes)
    if earlier and holder.kind == "device" and not tenant.owner.job.exists:
        # A failed reading of the allocations must not make it a new alert, with no owner.
        tenant = tenant._replace(owner=earlier.tenant.owner)
    if earlier and (outlook.seconds_left is None or earlier.is_at_limit):
        return earlier._replace(tenant=tenant)
    sites, retainers = holder.holding.leaking_sites, holder.holding.leaking_retainers
    spike = outlook.spike_bytes
    if earlier and abs(spike - earlier.spike_bytes) <= _SAME_SPIKE * earlier.spike_bytes:
        spike = earlier.spike_bytes
    return Leak(
        holder.kind,
        holder.card,
        tenant,
        outlook.finding.bytes_per_second,
        max(1, outlook.seconds_left or 0),  # 0 is for a leak at its limit
        site=place(sites[0]) if sites else "",
        is_outside_pools=holder.holding.grows_outside_pools,
        retainer=name_of(retainers[0]) if retainers else "",
        fix=fix_for(retainers[0]) if retainers else "",
        spike_bytes=spike,
        grows_in=holder.grows_in,
    )


def _without_spent_outlooks(snapshot: Snapshot) -> Snapshot:
    """Drop the outlooks that are steady, or that would call a leak at its limit levelled off."""
    at_limit = {
        (leak.kind, leak.card, leak.tenant.owner.pid) for leak in snapshot.leaks if leak.is_at_limit
    }

    def is_spent(outlook: Outlook | None, *holder: object) -> bool:
        trend = outlook.finding.trend if outlook else None
        return trend == "steady" or (trend == "levelled_off" and holder in at_limit)

    def on_device(device: Device) -> Device:
        holdings = device.holdings and tuple(
            each._replace(outlook=None)
            if each.outlook and is_spent(each.outlook, "gpu", device.card, each.pid)
            else each
            for each in device.holdings
        )
        spent = is_spent(device.uncharged, "device", device.card, OTHER_PID)
        return device._replace(holdings=holdings, uncharged=None if spent else device.uncharged)

    processes = snapshot.processes | {
        pid: process._replace(host_outlook=None)
        for pid, process in snapshot.processes.items()
        if process.host_outlook and is_spent(process.host_outlook, "host", None, pid)
    }
    cgroups = tuple(
        each._replace(outlook=None)
        if is_spent(each.outlook, "cgroup", None, each.owner.pid)
        else each
        for each in snapshot.cgroups
    )
    devices = tuple(map(on_device, snapshot.devices))
    return snapshot._replace(devices=devices, processes=processes, cgroups=cgroups)
