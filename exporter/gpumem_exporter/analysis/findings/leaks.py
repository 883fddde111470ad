"""When growth counts as a leak, and for how long it goes on counting. `backtest` uses this too."""

from typing import Literal

import msgspec

from gpumem_exporter.model.growth import Outlook
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import HolderKind, Leak, Owner, Snapshot

# "fast": the growth is expected to last until memory runs out. "slow": it has lasted for hours
# without slowing down, and is expected to go at least a small part of the way. "suspect": it would
# be a leak if its workload had run out of memory before, which it may have done on another node.
Pace = Literal["fast", "slow", "suspect"]

# A leak is held for this long after it was last confirmed, so that its alert does not flap. A slow
# one that follows traffic rests at night, and over a long weekend.
HOLD_SECONDS: dict[Pace, float] = {"fast": 3600, "slow": 4 * 86400, "suspect": 3600}
# The defaults of the rules' leak_page_seconds and leak_warning_seconds, which the views go by.
PAGE_SECONDS, WARNING_SECONDS = 4 * 3600, 7 * 86400
# The alert for each kind of holder. Its ticket has the same name, with "Slow" at the end.
PAGE_NAMES = {
    "gpu": "GPUMemoryLeak",
    "device": "GPUMemoryLeak",
    "workers": "GPUMemoryLeakWorkers",
    "host": "HostMemoryLeak",
    "cgroup": "HostMemoryLeak",
}

_SLOW_SECONDS = 6 * 3600
_SLOW_REACH = 30  # a slow leak counts if the time left is at most this many times its expected life
_BYSTANDER_SHARE = 1 / 4  # of the fastest rate under the same limit
_KEPT_IN_A_HOLD = 60  # confirmations that are closer together than this are merged
# Growth repeats an earlier life if it is not fading, and its time left is at most this many of
# those lives. The rule for a pod that has moved to another node has the same factor.
_REPEAT_LIVES, _LEAST_EXPECTED_SHARE = 3, 0.1
_REPEAT_PAGE_SECONDS = 86400  # with more time left, a repeat is a ticket
# A leak that stops on a full memory has reached its limit if it needs what is left in this time.
_LAST_SECONDS, _STOPPED_SECONDS = 3600, 600
_RELEASED_SECONDS = 600  # a shorter dip may be a model that is being swapped


def confirm(outlook: Outlook, may_move: bool = False) -> dict[Pace, float]:
    """Return the time left, for each pace at which this growth is a leak right now.

    `may_move` says that its workload may have run on another node before.
    """
    finding, confirmed = outlook.finding, dict[Pace, float]()
    for room in sorted(outlook.rooms, key=lambda room: room.seconds_left):
        if finding.bytes_per_second < _BYSTANDER_SHARE * room.fastest_bytes_per_second:
            continue
        left = room.seconds_left
        expected_seconds = finding.expected_bytes / finding.bytes_per_second
        if finding.stairs or expected_seconds >= _LEAST_EXPECTED_SHARE * finding.seconds:
            if left < _REPEAT_LIVES * outlook.earlier_life_seconds:
                # The earlier life confirmed this leak with no time left, so any threshold holds.
                confirmed["fast" if left < _REPEAT_PAGE_SECONDS else "slow"] = 0
            if may_move and left < _REPEAT_PAGE_SECONDS:
                confirmed.setdefault("suspect", left)
        if left < expected_seconds:
            confirmed.setdefault("fast", left)
        is_lasting = finding.seconds >= _SLOW_SECONDS and expected_seconds > finding.seconds / 2
        if is_lasting and left < _SLOW_REACH * expected_seconds:
            confirmed.setdefault("slow", left)
    return confirmed


class Course(msgspec.Struct):
    """One holder's leak, from its first confirmation until it lapses or its memory is released."""

    # For each pace, (time, seconds left). Both rise, since a later and shorter time left makes an
    # earlier one irrelevant.
    by_pace: dict[Pace, list[tuple[float, float]]] = {}
    is_at_limit: bool = False  # it can't grow, because it is out of memory
    is_full: bool = False  # its memory was full at the last sample
    # These three are as of the last confirmation.
    bytes_per_second: float = 0
    is_in_pools: bool = False
    released_below: float = 0  # holding less than this, it has given back half of what leaked
    kept_at: float = 0  # when it last held more
    top_bytes: float = 0  # on a full memory, the level that it last rose to, and when
    rose_at: float = 0

    def add(self, outlook: Outlook, confirmed: dict[Pace, float], now: float) -> None:
        """Follow the holder. `confirmed` is what `confirm` says of its outlook."""
        finding = outlook.finding
        if confirmed:
            self.bytes_per_second, self.is_in_pools = finding.bytes_per_second, outlook.is_in_pools
            self.released_below = finding.peak_bytes - finding.spike_bytes - finding.seen_bytes / 2
        if confirmed or outlook.held_bytes >= self.released_below:
            self.kept_at = now
        elif now - self.kept_at >= _RELEASED_SECONDS:
            self.by_pace.clear()
        for pace, left in confirmed.items():
            self._keep(pace, left, now)
        spare = outlook.pool_spare_bytes if self.is_in_pools else outlook.spare_bytes
        if spare is None or outlook.held_bytes > self.top_bytes + self.bytes_per_second * 60:
            self.top_bytes, self.rose_at = outlook.held_bytes, now
        has_stopped = now - self.rose_at >= _STOPPED_SECONDS
        last_bytes = self.bytes_per_second * _LAST_SECONDS if has_stopped else 0
        is_out = spare is not None and spare <= last_bytes and self.kept_at == now
        self.is_full = spare is not None
        self.is_at_limit = is_out and "fast" in self.by_pace
        if self.is_at_limit:
            self._keep("fast", 0, now)

    def _keep(self, pace: Pace, left: float, now: float) -> None:
        kept = self.by_pace.setdefault(pace, [])
        while kept and kept[-1][1] >= left:
            kept.pop()
        if len(kept) > 1 and now - kept[-2][0] < HOLD_SECONDS[pace] / _KEPT_IN_A_HOLD:
            left = kept.pop()[1]
        kept.append((now, left))

    def least_time_left(self, now: float) -> dict[Pace, float]:
        """Drop what has lapsed, and return the least time left for each pace that still holds."""
        for pace, kept in list(self.by_pace.items()):
            while kept and now - kept[0][0] > HOLD_SECONDS[pace]:
                del kept[0]
            if not kept:
                del self.by_pace[pace]
        return {pace: kept[0][1] for pace, kept in self.by_pace.items()}


def free_after_a_stair(outlook: Outlook, free_bytes: int, total_bytes: int) -> float | None:
    """Return a GPU's free share after a holder's next stair, or None if it climbs no stairs."""
    stair = outlook.finding.stair_bytes
    return max(0, free_bytes - stair) / total_bytes if stair and total_bytes else None


def would_page(leak: Leak) -> bool:
    """Return whether the leak pages under the default thresholds."""
    return leak.fast_seconds_left is not None and leak.fast_seconds_left < PAGE_SECONDS


def is_pressing(leak: Leak) -> bool:
    """Return whether the leak raises any alert under the default thresholds."""
    slow = leak.slow_seconds_left
    return would_page(leak) or (slow is not None and slow < WARNING_SECONDS)


class PressingLeaks:
    """A snapshot's leaks that raise an alert under the default thresholds, by their holder."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._leaks = {
            self._key(leak.kind, leak.card, leak.tenant.owner): leak
            for leak in snapshot.leaks
            if is_pressing(leak)
        }

    def of(self, kind: HolderKind, card: Card | None, owner: Owner) -> Leak | None:
        return self._leaks.get(self._key(kind, card, owner))

    @staticmethod
    def _key(kind: HolderKind, card: Card | None, owner: Owner) -> object:
        return kind, card and card.uuid, owner.worker_group if kind == "workers" else owner.pid
