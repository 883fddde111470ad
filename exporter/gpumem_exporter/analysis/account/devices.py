"""A process's peaks and curves on each device, capped at what it can have held."""

import sys
from collections.abc import Iterator

from gpumem_exporter.model.probe_record import FailedAllocation

from .history import Curve, PoolHistory, ProcessHistory, RunHistory
from .records import DeviceAccount, Points


def device_accounts(
    history: RunHistory, process: ProcessHistory, fatal: FailedAllocation | None
) -> tuple[DeviceAccount, ...]:
    """Return an account for each device. A pool's curves end at its `fatal` allocation."""
    return tuple(_device(history, process, *place, fatal) for place in _places(history, process))


def is_capped(history: RunHistory, process: ProcessHistory) -> bool:
    """Return whether its framework counted memory that was not on the GPU."""
    return any(_most_held(history, process, *place) for place in _places(history, process))


def points_of(curve: Curve, history: RunHistory, most: int = sys.maxsize) -> Points:
    return [(max(0, at - history.started_at), min(most, used)) for at, used in curve.points]


def _places(
    history: RunHistory, process: ProcessHistory
) -> Iterator[tuple[str, list[PoolHistory]]]:
    """Yield the UUID of each device that a process used ("" if unknown), with its pools there."""
    unplaced = list(process.pools.values())
    for uuid in process.driver:
        pools = process.pools_on(uuid)
        unplaced = [pool for pool in unplaced if all(pool is not placed for placed in pools)]
        yield uuid, pools
    for pool in unplaced:
        yield next((uuid for uuid in history.cards if pool.last.is_on(uuid)), ""), [pool]


def _most_held(
    history: RunHistory, process: ProcessHistory, uuid: str, pools: list[PoolHistory]
) -> int | None:
    """Return the most that a process can have held on a device, if its pools counted more."""
    total = history.total_bytes.get(uuid)
    counted = max((max(pool.reserved.peak, pool.live.peak) for pool in pools), default=0)
    if process.counts_unmapped_memory(uuid) or (total and counted > total):
        return process.driver[uuid].peak if uuid in process.driver else total
    return None


def _ending_with(curve: Curve, seconds: float, value: int | None) -> Curve:
    if value is None:
        return curve
    ended = Curve()
    ended.points = [point for point in curve.points if point[0] < seconds - 0.001]
    ended.add(seconds, value)
    return ended


def _device(
    history: RunHistory,
    process: ProcessHistory,
    uuid: str,
    pools: list[PoolHistory],
    fatal: FailedAllocation | None,
) -> DeviceAccount:
    card, driver = history.cards.get(uuid), process.driver.get(uuid)
    cap = _most_held(history, process, uuid, pools) or sys.maxsize
    curves = [("driver", driver)] if driver else []
    for pool in pools:
        whose = f" ({pool.last.framework})" if len(pools) > 1 else ""
        reserved, live = pool.reserved, pool.live
        place = (pool.last.framework, pool.last.device)
        if fatal and place == (fatal.framework, fatal.device):
            reserved = _ending_with(reserved, fatal.time, fatal.reserved_bytes)
            live = _ending_with(live, fatal.time, fatal.live_bytes)
        curves += [(f"reserved{whose}", reserved), (f"live{whose}", live)]
    reserved_peaks = [pool.reserved.peak for pool in pools]
    live_peaks = [max(pool.last.peak_bytes, pool.live.peak) for pool in pools]
    return DeviceAccount(
        gpu=card.gpu if card else None,
        uuid=uuid,
        model=card.model if card else "",
        frameworks=tuple(pool.last.framework for pool in pools),
        # A pool can show a spike that fell between two readings of the driver.
        peak_driver_bytes=min(cap, max([driver.peak, *reserved_peaks])) if driver else None,
        peak_reserved_bytes=min(cap, sum(reserved_peaks)) or None,
        peak_live_bytes=min(cap, sum(live_peaks)) if pools else None,
        limit_bytes=pools[0].last.limit_bytes if len(pools) == 1 else None,
        total_bytes=history.total_bytes.get(uuid),
        curves=tuple(
            (name, points_of(curve, history, cap)) for name, curve in curves if curve.points
        ),
        whole_card=points_of(history.card_used.get(uuid, Curve()), history),
    )
