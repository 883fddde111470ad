"""What a probe's pools add to the judgement of a process on a GPU. The node and `backtest` use it.

The driver sees only a framework's pool. The live bytes in it are a holder of their own (`pool`),
with the same key as the process (`gpu`).
"""

import math
from collections.abc import Hashable, Mapping, Sequence

from gpumem_exporter.model.growth import Outlook
from gpumem_exporter.model.pools import Pool

from .outlook import Holder, Holders, Limit, Observation

_POOL_MARGIN = 0.03  # of its limit: a pool fails before it is quite full


def add_pools(seen: Observation, key: Hashable, pools: Sequence[Pool], limit_name: str) -> None:
    """Add the pools of a process that is already in `seen`."""
    whole: Holder = ("gpu", key)
    inside: Holder = ("pool", key)
    live = sum(pool.live_bytes for pool in pools)
    lowest = sum(pool.lowest_bytes for pool in pools)
    reserved = sum(max(pool.live_bytes, pool.reserved_bytes or 0) for pool in pools)
    seen.needed[whole] = seen.held[whole] - reserved + lowest
    room = reserved - live + min((each.free_bytes for each in seen.limits[whole]), default=math.inf)
    for pool in pools:
        if pool.limit_bytes and pool.live_bytes >= live / 2:
            room = min(room, (1 - _POOL_MARGIN) * pool.limit_bytes - pool.live_bytes)
    # A limit of its own, so that what a record claims changes no other process's time left.
    seen.add(
        inside, live, (Limit.of(limit_name, room, live + room),) if math.isfinite(room) else ()
    )
    seen.earlier[inside] = [(seen.time, lowest)]
    if whole in seen.loading:
        seen.loading.add(inside)
    if whole in seen.earlier_lives:
        seen.earlier_lives[inside] = seen.earlier_lives[whole]


def process_outlook(key: Hashable, outlooks: Mapping[Holder, Outlook]) -> Outlook | None:
    """Return the outlook of the driver's figure or of the live bytes, whichever runs out first."""
    whole, inside = outlooks.get(("gpu", key)), outlooks.get(("pool", key))
    if not (whole and inside):
        return whole
    soonest = min(
        (each for each in (whole, inside) if each.is_growing),
        key=lambda each: math.inf if each.seconds_left is None else each.seconds_left,
        default=whole,
    )
    return soonest._replace(
        spare_bytes=whole.spare_bytes,
        pool_spare_bytes=inside.spare_bytes,
        is_in_pools=inside.is_growing,
    )


def grows_outside_pools(
    key: Hashable, outlooks: Mapping[Holder, Outlook], holders: Holders
) -> bool:
    whole, inside = outlooks.get(("gpu", key)), outlooks.get(("pool", key))
    if not (whole and inside and whole.is_growing) or inside.is_growing:
        return False
    return holders.explains(("pool", key), whole.finding) is False
