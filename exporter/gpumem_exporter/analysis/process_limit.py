"""Bounds the number of series: the largest holders stay, and the rest is summed."""

from collections import Counter
from collections.abc import Iterable

from gpumem_exporter.model.snapshot import (
    OTHER_PID,
    Device,
    Holding,
    Leak,
    Owner,
    Process,
    Snapshot,
)


def limit_processes(snapshot: Snapshot, limit: int) -> Snapshot:
    processes = snapshot.processes
    if len(processes) <= limit:
        return snapshot
    on_gpus: Counter[int] = Counter()
    for device in snapshot.devices:
        for holding in device.holdings or ():
            on_gpus[holding.pid] += holding.used_bytes or 0

    def size(pid: int) -> tuple[int, int]:
        # Host RAM moves all the time, so it must not reorder GPU holders of equal size.
        return on_gpus[pid], 0 if on_gpus[pid] else processes[pid].host_memory_bytes or 0

    ranked = sorted(processes, key=size, reverse=True)
    omitted = set(ranked[limit:])
    host_memory = _sum(processes[pid].host_memory_bytes for pid in omitted)
    kept = {pid: processes[pid] for pid in ranked[:limit]}
    return snapshot._replace(
        devices=tuple(_summed(device, omitted) for device in snapshot.devices),
        processes=kept | {OTHER_PID: Process(Owner(OTHER_PID), host_memory_bytes=host_memory)},
        omitted=len(omitted),
        cgroups=tuple(each for each in snapshot.cgroups if each.owner.pid in kept),
        leaks=_largest_leaks(snapshot.leaks, limit),
    )


def _largest_leaks(leaks: tuple[Leak, ...], limit: int) -> tuple[Leak, ...]:
    """A small process's leak is kept too, unless there are more leaks than the limit."""
    if len(leaks) <= limit:
        return leaks
    return tuple(sorted(leaks, key=lambda leak: -(leak.tenant.used_bytes or 0))[:limit])


def _summed(device: Device, omitted: set[int]) -> Device:
    rest = [holding for holding in device.holdings or () if holding.pid in omitted]
    if not rest:
        return device
    kept = [holding for holding in device.holdings or () if holding.pid not in omitted]
    other = Holding(OTHER_PID, _sum(holding.used_bytes for holding in rest))
    return device._replace(holdings=(*kept, other))


def _sum(sizes: Iterable[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None
