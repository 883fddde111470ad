"""Runs a detector for each holder of memory, and works out the headroom of those that grow.

The exporter and `backtest` both use this. A *holder* is a process on a GPU (`gpu`), the live bytes
in its frameworks' pools (`pool`), a process's host RAM (`host`), the processes of one job on a GPU
added up (`workers`), what a GPU has in use beside its known processes (`device`), or the host RAM
of a whole job or container (`cgroup`).
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from gpumem_exporter.model.fullness import is_full
from gpumem_exporter.model.growth import STEADY, Finding, Outlook, Room

from .detector import Detector
from .history import History
from .shapes import Stairs, find_early_climb, find_ratchet

Kind = Literal["gpu", "pool", "host", "workers", "device", "cgroup"]
Holder = tuple[Kind, Hashable]

# Allocations fail before a GPU is full: an H200 has failed with 477 MiB free.
GPU_MARGIN_BYTES = 512 * 2**20
_REMEMBERED_STEPS = 360  # how long an absent holder keeps its history
_FEWEST_MORE_WORKERS = 3
_FREE_LEVELS = 8
# The latest share of a growth's duration that is compared with free RAM. At the very start, the
# memory may still be full of the process that this one replaced.
_COMPARED_SHARE = 0.8
# A leak that fills a GPU in minutes needs a second, fast detector with shorter steps. A warm-up
# looks the same at first, so that detector counts only when memory is nearly full: it extrapolates
# for _FAST_TRUST of the time that it has seen growth, and for at most _FAST_EXPECTED_STEPS.
_FAST_KINDS = ("gpu", "pool", "device")
_FAST_TRUST, _FAST_EXPECTED_STEPS = 0.4, 2.6
_FAST_STEPS_IN_A_STEP, _FAST_LEVELS = 12, 3
_LARGEST_STAIR_SHARE = 1 / 3  # of what a holder has after the fewest stairs that count
_STAIR_TOLERANCE = 1.1  # the next stair may be this much larger than the others
# An early climb repeats a life only if it would last this share of it. Loading is far quicker.
_LEAST_REPEATED_SHARE = 1 / 3
# Processes stand for their cgroup from the first share of its growth, until it falls to the second.
_MEMBERS_SHARES = (0.8, 0.6)


class Limit(msgspec.Struct, frozen=True):
    """Something that runs out: a GPU, a node's RAM, a cgroup's limit or a quota."""

    name: str  # unique in the fleet, and the same for all holders that share the limit
    free_bytes: float
    is_ram: bool = False
    is_full: bool = False

    @classmethod
    def of(cls, name: str, free: float, total: float, is_ram: bool = False) -> "Limit":
        return cls(name, free, is_ram, is_full(free, total))

    @classmethod
    def of_gpu(cls, name: str, free: float, total: float) -> "Limit":
        usable = free - GPU_MARGIN_BYTES
        return cls(name, usable, False, usable <= 0 or is_full(free, total))


class Observation:
    """The holders of some memory, at one time."""

    def __init__(self, time: float) -> None:
        self.time = time
        self.held: dict[Holder, int] = {}
        self.limits: dict[Holder, tuple[Limit, ...]] = {}  # the limits that each one counts against
        # Samples (time, bytes) taken since the previous observation.
        self.earlier: dict[Holder, Sequence[tuple[float, int]]] = {}
        self.workers: dict[Holder, int] = {}  # how many processes a job has
        self.members: dict[Holder, list[Holder]] = {}  # the `host` holders in a cgroup
        self.shared: dict[Holder, int] = {}  # a cgroup's shared memory
        self.needed: dict[Holder, int] = {}  # what a process holds besides its pools' cache
        self.loading: set[Holder] = set()  # seen to be loading a model
        # For a holder whose workload ran out of memory before, how long that life lasted.
        self.earlier_lives: dict[Holder, float] = {}

    def add(self, holder: Holder, size: int, limits: tuple[Limit, ...]) -> None:
        self.held[holder], self.limits[holder] = size, limits


class Holders:
    """The detectors of all holders on one node, or in one replayed memory."""

    def __init__(self, step_seconds: float = 60) -> None:
        self.step_seconds = step_seconds
        # By the holder's kind and key. Auxiliary detectors have the kinds "count" (of workers),
        # "needed" (memory outside caches), "shared" (a cgroup's shared memory) and "fast KIND".
        self.detectors: dict[tuple[str, Hashable], Detector] = {}
        self.free_ram: dict[str, History] = {}
        self._seen_at: dict[Hashable, float] = {}
        self._growing_fast: set[Hashable] = set()
        self._explained: set[Holder] = set()  # the cgroups whose growth is their members'
        self._stairs: dict[Hashable, Stairs] = {}  # a cache
        self._observed_at = self._pruned_at = float("-inf")

    def observe(self, seen: Observation) -> dict[Holder, Outlook]:
        now, outlooks, growers = seen.time, {}, {}
        is_sampled_often = now - self._observed_at <= self.step_seconds / 2
        self._observed_at = now
        for holder, size in seen.held.items():
            finding = self._finding(holder, size, seen, is_sampled_often)
            outlooks[holder] = outlook = self._outlook(holder, seen, finding, size)
            if outlook.is_growing:
                growers[holder] = outlook
        if growers and seen.members:
            for holder in self._counted_twice(seen, growers):
                outlooks[holder] = growers.pop(holder)._replace(finding=STEADY)
        for limit in {each for limits in seen.limits.values() for each in limits if each.is_ram}:
            self.history_of_free(limit.name).add(now, limit.free_bytes)
            self._seen_at[limit.name] = now
        if now - self._pruned_at > _REMEMBERED_STEPS * self.step_seconds / 6:
            self._forget_absent_holders(now)
        return outlooks | self._with_rooms(growers, seen.limits) if growers else outlooks

    def explains(self, holder: tuple[str, Hashable], growth: Finding) -> bool | None:
        """Return whether `holder` gained at least a third of `growth`, or None if it is too new."""
        rate = self.detectors[holder].history.change_over(growth.seconds)
        return None if rate is None else rate >= growth.bytes_per_second / 3

    def rate(self, holders: Iterable[tuple[str, Hashable]], seconds: float) -> float:
        """Return the bytes a second that these holders together gained lately."""
        histories = (self.detectors[each].history for each in holders if each in self.detectors)
        return sum(history.change_over(seconds) or 0 for history in histories)

    def detector(self, holder: tuple[str, Hashable]) -> Detector:
        if (detector := self.detectors.get(holder)) is None:
            if holder[0] == "count":
                detector = Detector(self.step_seconds, least_bytes=_FEWEST_MORE_WORKERS)
            elif holder[0].startswith("fast"):
                step = self.step_seconds / _FAST_STEPS_IN_A_STEP
                detector = Detector(step, levels=_FAST_LEVELS, warms_up=False)
            else:
                detector = Detector(self.step_seconds)
            self.detectors[holder] = detector
        return detector

    def history_of_free(self, name: str) -> History:
        if name not in self.free_ram:
            self.free_ram[name] = History(self.step_seconds, _FREE_LEVELS)
        return self.free_ram[name]

    def rename(self, old: Hashable, new: Hashable) -> None:
        """Move a holder's detectors of every kind to another key."""
        for kind, _ in [holder for holder in self.detectors if holder[1] == old]:
            self.detectors[kind, new] = self.detectors[kind, old]
            self.forget((kind, old))

    def forget(self, holder: tuple[str, Hashable]) -> None:
        del self.detectors[holder]
        self._seen_at.pop(holder, None)
        self._stairs.pop(holder, None)

    def _counted_twice(self, seen: Observation, growers: Mapping[Holder, Outlook]) -> list[Holder]:
        """Return the growers to ignore, so that one leak has one holder.

        If its processes explain a cgroup's growth, the cgroup is ignored. Otherwise they are.
        """
        explained, self._explained, twice = self._explained, set(), []
        for cgroup in seen.members.keys() & growers.keys():
            seconds, members = growers[cgroup].finding.seconds, seen.members[cgroup]
            share = _MEMBERS_SHARES[cgroup in explained]
            if self.rate(members, seconds) >= share * self.rate([cgroup], seconds):
                self._explained.add(cgroup)
                twice.append(cgroup)
            else:
                twice += [member for member in members if member in growers]
        return twice

    def _outlook(self, holder: Holder, seen: Observation, finding: Finding, size: int) -> Outlook:
        """Add what its limits and its workload's past say about a holder."""
        free, full = math.inf, False
        for limit in seen.limits[holder]:
            free = limit.free_bytes if limit.free_bytes < free else free
            full = full or limit.is_full
        life = seen.earlier_lives.get(holder, 0) if seen.earlier_lives else 0
        is_near = free < _LARGEST_STAIR_SHARE * size and holder[0] in _FAST_KINDS
        if (life or is_near) and holder not in seen.loading and holder not in seen.workers:
            shape = self._short_shape(holder, finding, free, full, life)
            # A cache over flat live bytes is no leak, whatever its shape.
            if shape and (holder not in seen.needed or self.explains(("needed", holder[1]), shape)):
                finding = shape
        return Outlook(finding, size, spare_bytes=free if full else None, earlier_life_seconds=life)

    def _short_shape(
        self, holder: Holder, finding: Finding, free: float, full: bool, life: float
    ) -> Finding | None:
        """Return growth that the detector can't see yet, or does not trust."""
        history = self.detectors[holder].history
        if life and not finding.is_growing and (climb := find_early_climb(history, life)):
            lasts = history.steps * history.step_seconds + free / climb.bytes_per_second
            if lasts >= _LEAST_REPEATED_SHARE * life:
                return climb
        if finding.is_growing and (not full or finding.expected_bytes > free):
            return None
        stairs = self._stairs.get(holder) or self._stairs.setdefault(holder, Stairs())
        ratchet = find_ratchet(history, stairs, full)
        if not ratchet or (finding.is_growing and not ratchet.expected_bytes):
            return None
        return ratchet if life or free < ratchet.stair_bytes * _STAIR_TOLERANCE else None

    def _finding(
        self, holder: Holder, size: int, seen: Observation, is_sampled_often: bool
    ) -> Finding:
        kind, key = holder
        detector, earlier = self.detector(holder), seen.earlier.get(holder)
        samples = (*earlier, (seen.time, size)) if earlier else ((seen.time, size),)
        changed = earlier or size != detector.history.latest
        for time, sample in samples:
            detector.add(time, sample)
        self._seen_at[holder], finding = seen.time, detector.finding()
        if is_sampled_often and kind in _FAST_KINDS and (changed or holder in self._growing_fast):
            self._growing_fast.discard(holder)
            finding = self._fast_finding(holder, seen, samples) or finding
        if kind == "cgroup" and holder in seen.shared:
            self._follow(("shared", key), [(seen.time, seen.shared[holder])])
        if kind == "workers" and holder in seen.workers:
            # Workers leak as a group only while their number grows. Otherwise each is judged alone.
            count = self._follow(("count", key), [(seen.time, seen.workers[holder])])
            return finding if count.finding().is_growing else STEADY
        if holder in seen.needed:
            self._follow(("needed", key), [(seen.time, seen.needed[holder])])
            if finding.is_growing and self.explains(("needed", key), finding) is False:
                return STEADY  # only a cache grows, and the pool frees it when memory is short
        return finding

    def _fast_finding(
        self, holder: Holder, seen: Observation, samples: Sequence[tuple[float, int]]
    ) -> Finding | None:
        """Return the fast detector's finding, if it foresees an OOM that the slow one misses."""
        detector, held = self._follow((f"fast {holder[0]}", holder[1]), samples), seen.held[holder]
        room = min((limit.free_bytes for limit in seen.limits[holder]), default=float("inf"))
        is_near = room < _FAST_TRUST * held and holder not in seen.loading
        if not (is_near and (fast := detector.finding()).is_growing):
            return None
        self._growing_fast.add(holder)
        slow = self.detectors[holder]
        seconds = min(_FAST_TRUST * fast.seconds, _FAST_EXPECTED_STEPS * self.step_seconds)
        expected = min(fast.expected_bytes, fast.bytes_per_second * seconds)
        # A garbage collector's cycle only returns to its old peak.
        is_new_high = held - slow.history.highest_before(fast.seconds) > fast.seen_bytes / 3
        is_foreseen = slow.finding().bytes_per_second > fast.bytes_per_second / 2 and (
            slow.finding().expected_bytes > room
        )
        if is_new_high and expected > room and not is_foreseen:
            return fast._replace(expected_bytes=expected)
        return None

    def _follow(self, name: tuple[str, Hashable], samples: Sequence[tuple[float, int]]) -> Detector:
        detector = self.detector(name)
        for time, size in samples:
            detector.add(time, size)
        self._seen_at[name] = samples[-1][0]
        return detector

    def _forget_absent_holders(self, now: float) -> None:
        self._pruned_at, oldest = now, now - _REMEMBERED_STEPS * self.step_seconds
        seen = {key: self._seen_at.get(key, now) for key in (*self.detectors, *self.free_ram)}
        self._seen_at = {key: at for key, at in seen.items() if at >= oldest}
        self._stairs.clear()
        self._growing_fast &= self._seen_at.keys()
        self.detectors = {
            key: self.detectors[key] for key in self.detectors if key in self._seen_at
        }
        self.free_ram = {key: self.free_ram[key] for key in self.free_ram if key in self._seen_at}

    def _with_rooms(
        self, growers: dict[Holder, Outlook], limits: Mapping[Holder, tuple[Limit, ...]]
    ) -> dict[Holder, Outlook]:
        sharing: dict[tuple[Kind, Limit], list[Holder]] = {}
        for holder in growers:
            for limit in limits.get(holder, ()):
                sharing.setdefault((holder[0], limit), []).append(holder)
        for (_, limit), holders in sharing.items():
            if room := self._room(limit, [growers[holder] for holder in holders]):
                for holder in holders:
                    growers[holder] = growers[holder]._replace(rooms=(*growers[holder].rooms, room))
        return growers

    def _room(self, limit: Limit, growers: list[Outlook]) -> Room | None:
        rate = sum(each.finding.bytes_per_second for each in growers)
        if limit.is_ram:
            # Free RAM must fall too: a mapped file adds resident memory, but stays reclaimable.
            seconds = _COMPARED_SHARE * min(each.finding.seconds for each in growers)
            if -(self.free_ram[limit.name].change_over(seconds) or 0) < rate / 2:
                return None
        spike = max(0, *(each.finding.peak_bytes - each.held_bytes for each in growers))
        room = max(0, limit.free_bytes - spike)
        fastest = max(each.finding.bytes_per_second for each in growers)
        return Room(limit.name, room, room / rate, fastest, spike)
