"""Follows one process's trace over time: what is outstanding, and which stacks grow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import nlargest

from gpumem_exporter.model.native import (
    MEMORY_KINDS,
    Address,
    Kind,
    NativeSite,
    Outstanding,
    RawStack,
    Usage,
)
from gpumem_exporter.model.pools import Frame, Site

from .growth import StackGrowth, Staircase
from .stacks import calls_of, pool_of, site_of

Names = Mapping[Address, Sequence[Frame]]

# These bound the time and memory that one trace can take, whatever it claims.
_MAX_NEW_STACKS, _MAX_FOLLOWED, _MAX_GROWN, _MAX_SITES, _MAX_FREEING = 256, 128, 24, 5, 32
# Less growth than this is not worth the reading of a library's symbols.
_LEAST_BYTES, _LEAST_HANDLES = 8 * 2**20, 4


class StackFollower:
    """`read_stack` is called once for each new stack, and again for one that grows."""

    def __init__(self, read_stack: Callable[[Usage], RawStack]) -> None:
        self._read_stack = read_stack
        self._pools: dict[int, str] = {}  # by stack ID
        self._staircases: dict[int, Staircase] = {}
        self._stacks: dict[int, RawStack] = {}
        self._sites: dict[tuple[int, int], Site] = {}  # by stack ID and its number of named calls
        self._usages: list[Usage] = []
        self._grown: list[tuple[Usage, StackGrowth]] = []

    def add(self, now: float, usages: Sequence[Usage], skip_pools: bool) -> None:
        """Add a reading. `skip_pools` is for a process whose probe follows its pools."""
        known = self._pools
        new = (usage for usage in usages if usage.stack_id not in known)
        for usage in nlargest(_MAX_NEW_STACKS, new, key=_size):
            is_device = usage.kind in ("device", "managed")
            known[usage.stack_id] = pool_of(self._read_stack(usage)) if is_device else ""
        self._usages = [usage for usage in usages if usage.stack_id in known]
        self._pools = {usage.stack_id: known[usage.stack_id] for usage in self._usages}
        wanted = [u for u in self._usages if u.has_stack and not (skip_pools and self._pool(u))]
        followed = [
            usage
            for is_memory in (True, False)
            for usage in nlargest(
                _MAX_FOLLOWED, (u for u in wanted if (u.kind in MEMORY_KINDS) == is_memory), _size
            )
        ]
        earlier = self._staircases
        self._staircases = {u.stack_id: earlier.get(u.stack_id) or Staircase(now) for u in followed}
        grown = defaultdict(list)
        for usage in followed:
            staircase = self._staircases[usage.stack_id]
            staircase.add(now, usage.calls, usage.bytes)
            growth = staircase.growth(now)
            if growth.bytes or (growth.growing and growth.calls >= _LEAST_HANDLES):
                grown[usage.kind].append((usage, growth))
        self._grown = [
            pair
            for kind, pairs in grown.items()
            if kind not in MEMORY_KINDS or sum(growth.bytes for _, growth in pairs) >= _LEAST_BYTES
            for pair in nlargest(_MAX_GROWN if kind == "device" else _MAX_SITES, pairs, _rank)
        ]
        self._stacks = {usage.stack_id: self._stack(usage) for usage, _ in self._grown}

    def outstanding(self) -> tuple[Outstanding, ...]:
        groups: dict[tuple[Kind, str], list[Usage]] = defaultdict(list)
        for usage in self._usages:
            groups[usage.kind, "" if usage.kind == "pinned" else usage.gpu_uuid].append(usage)
        return tuple(self._total(*place, usages) for place, usages in groups.items())

    def _total(self, kind: Kind, gpu_uuid: str, usages: list[Usage]) -> Outstanding:
        in_pools = [usage.bytes for usage in usages if self._pool(usage)]
        stackless = sum(usage.bytes for usage in usages if not usage.has_stack)
        if in_pools:  # then calls with no stack are most likely the pool's too
            in_pools, stackless = [*in_pools, stackless], 0
        outside = sum(usage.bytes for usage in usages) - sum(in_pools)
        calls = sum(usage.calls for usage in usages)
        return Outstanding(kind, gpu_uuid, outside, sum(in_pools), stackless, calls)

    def addresses(self) -> set[Address]:
        """Return the addresses that `sites` needs names for."""
        return {address for stack in self._stacks.values() for address in calls_of(stack)}

    def sites(self, names: Names) -> tuple[NativeSite, ...]:
        """Return the sites that grew. The stacks of one site are added up."""
        earlier, self._sites = self._sites, {}
        merged: dict[tuple[object, ...], NativeSite] = {}
        freeing: list[tuple[Address, ...]] | None = None
        for usage, growth in self._grown:
            stack = self._stacks[usage.stack_id]
            is_named = [address in names for address in calls_of(stack)]
            key = usage.stack_id, sum(is_named)
            if key not in earlier:
                freeing = self.freeing_calls() if freeing is None else freeing
                earlier[key] = site_of(stack, names, freeing)
            site = self._sites[key] = earlier[key]
            site = site._replace(
                bytes=usage.bytes,
                growth_bytes=growth.bytes,
                growing=growth.growing,
                native=usage.kind,
            )
            found = NativeSite(
                site,
                usage.gpu_uuid,
                growth.calls,
                growth.even_seconds,
                self._pool(usage),
                all(is_named),
                growth.even_rises,
            )
            place = (usage.kind, usage.gpu_uuid, found.pool, site.file, site.position)
            merged[place] = _added(merged[place], found) if place in merged else found
        return tuple(sorted(_top_of_each_kind(merged.values()), key=_site_rank, reverse=True))

    def _pool(self, usage: Usage) -> str:
        return self._pools[usage.stack_id]

    def _stack(self, usage: Usage) -> RawStack:
        return self._stacks.get(usage.stack_id) or self._read_stack(usage)

    def freeing_calls(self) -> list[tuple[Address, ...]]:
        """Return the calls of stacks that free their memory and do not grow."""
        grown = self._stacks.keys()
        freeing = [u for u in self._usages if u.has_freed and u.stack_id not in grown]
        return [calls_of(self._read_stack(usage)) for usage in freeing[:_MAX_FREEING]]


def _size(usage: Usage) -> tuple[int, int]:
    return usage.bytes, usage.calls


def _rank(pair: tuple[Usage, StackGrowth]) -> tuple[bool, int, int]:
    return pair[1].growing, pair[1].bytes, pair[1].calls


def _site_rank(found: NativeSite) -> tuple[bool, int, int]:
    return found.site.growing, found.site.growth_bytes, found.growth_calls


def _added(first: NativeSite, other: NativeSite) -> NativeSite:
    site = first.site._replace(
        bytes=first.site.bytes + other.site.bytes,
        growth_bytes=first.site.growth_bytes + other.site.growth_bytes,
    )
    return first._replace(site=site, growth_calls=first.growth_calls + other.growth_calls)


def _top_of_each_kind(sites: Iterable[NativeSite]) -> list[NativeSite]:
    by_kind = defaultdict(list)
    for found in sites:
        by_kind[found.site.native].append(found)
    return [found for same in by_kind.values() for found in nlargest(_MAX_SITES, same, _site_rank)]
