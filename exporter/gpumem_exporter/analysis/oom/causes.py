"""Decides whether a process ran out of GPU memory, why, and what to do.

The reasons quote users' commands and file names unescaped, so whatever shows them must escape them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpumem_exporter.analysis import retention
from gpumem_exporter.analysis.fixes import leak_advice, name_of, place
from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.model.fullness import FULL_FREE_SHARE, is_full
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.units import size

from . import remedies

CAUSES = ("leak", "fragmentation", "large_request", "neighbour", "does_not_fit", "unknown")

_SHUTDOWN_SECONDS = 15  # a program may save its state between the error and its exit
_CONTEXT_BYTES = 768 * 2**20  # about what a process holds beside its pools
# The least share of a card that one neighbour, or all together, must hold to be the cause.
_NEIGHBOUR_SHARE, _CROWD_SHARE = 0.1, 0.33
_UNUSED_SHARE = 0.15  # a pool that leaves this share of its room unused is fragmented
_LARGE_SHARE = 0.5  # a request is large from this share of the card or limit
_LEAKED_SHARE = 0.15  # on a crowded card, a leak must be this share of what the process held
_COUNTED_SHARE = 0.85  # with this share of the growth, what the probe counted is all of it
_STALE_SHARE = 0.1  # a reading is out of date once this share of the card has filled since
_NAMED_SHARE = 0.2  # of a leak, for its lines to be named
_IDLE_POOL_SHARE = 0.1  # of the card, for another framework's unused pool to be the cause

_FRAMEWORK_NAMES = {
    "torch": "PyTorch",
    "jax": "JAX",
    "cupy": "CuPy",
    "tensorflow": "TensorFlow",
    "paddle": "Paddle",
}
_RELEASE_POOL = {
    "torch": "Call torch.cuda.empty_cache() before the other framework runs",
    "jax": "Set XLA_PYTHON_CLIENT_PREALLOCATE=false",
    "cupy": "Call free_all_blocks() on CuPy's pool before the other framework runs",
    "tensorflow": "Set TF_FORCE_GPU_ALLOW_GROWTH=true",
    "paddle": "Call paddle.device.cuda.empty_cache() before the other framework runs",
}
_DEFRAGMENT = {
    "torch": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or allocate fewer sizes.",
    "jax": "Allocate long-lived arrays first, or set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async.",
    "cupy": "Allocate long-lived arrays first, or use cupy.cuda.MemoryAsyncPool.",
}
_LIMIT_SETTING = {
    "torch": "set_per_process_memory_fraction",
    "jax": "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "cupy": "the pool's set_limit or CUPY_GPU_MEMORY_LIMIT",
}


class Neighbour(NamedTuple):
    """Another process on the same device."""

    pid: int
    name: str  # as it should be shown: the command, perhaps with its user, pod or job
    used_bytes: int


class Circumstances(NamedTuple):
    """One process and one device, at the failure or just before the process ended."""

    record: Record | None = None  # the probe's last
    growth: Finding | None = None
    grew_outside_pools: bool = False  # `growth` is of the driver's figure less the reserved bytes
    used_bytes: int | None = None  # the process's, as the driver has it
    total_bytes: int | None = None
    free_bytes: int | None = None
    neighbours: Sequence[Neighbour] = ()
    retainers: Sequence[Retainer] = ()  # those that were found to keep `growth`
    native_sites: Sequence[Site] = ()  # those that were found to allocate it


class Explanation(NamedTuple):
    """Why a process ran out of memory."""

    cause: str  # one of CAUSES, or "stuck" for a process that lives on
    why: str
    steps: tuple[str, ...]  # what to change, best first
    certain: bool  # a probe saw the allocation fail; otherwise it *probably* ran out of memory
    split: str = ""  # what filled the pool, as a list of parts
    retainers: tuple[Retainer, ...] = ()  # those that leaked, or else the largest
    leaked_bytes: int = 0
    memory: str = "gpu"  # or "host"
    by_kernel: bool = False  # the kernel killed it, and no allocation failed

    @property
    def advice(self) -> str:
        return " Or: ".join(self.steps)


def died_of_memory(record: Record, status: int | None = None) -> bool:
    """Return whether a failed allocation ended a process. `status` is its exit status, if known."""
    failure = record.failure
    if failure is None:
        return False
    if record.ending == "out_of_memory":
        return True
    if record.time - failure.time > _SHUTDOWN_SECONDS:
        return False
    gave_up = failure.worked_seconds is None
    if record.ending == "error":  # cuDNN, for one, turns its failures into another error
        return gave_up
    if status == 0:  # it caught the error and succeeded, as a test of that very error does
        return False
    if status is None and record.ending == "exited":
        # It caught the error. A program that skips failed batches may simply have finished.
        return gave_up and not failure.recoveries and record.time - failure.time < 5
    return (failure.worked_seconds or 0) < 2


def card_was_full(total_bytes: int, free_bytes: int, growth: Finding | None = None) -> bool:
    """Return whether the card was full, or would be within a second of this reading."""
    rate = growth.bytes_per_second if growth and growth.is_growing else 0
    return is_full(free_bytes - rate, total_bytes)


def explain(facts: Circumstances) -> Explanation:
    """Return the cause of a death that `died_of_memory` or `card_was_full` has established."""
    failure = facts.record.failure if facts.record else None
    if failure and failure.site and failure.site.native == "pinned":
        return _explain_pinned(failure, failure.site)
    if failure and failure.total_bytes:
        facts = facts._replace(total_bytes=facts.total_bytes or failure.total_bytes)
    diagnosis = _Diagnosis(facts, failure or FailedAllocation(time=0))
    cause = diagnosis.cause()
    why, *steps = diagnosis.describe(cause)
    contents = failure.contents if failure else None
    split = remedies.split(contents) if contents else ""
    explanation = Explanation(cause, why, tuple(steps), failure is not None, split)
    if cause == "leak":
        keepers = tuple(diagnosis.keepers)
        return explanation._replace(retainers=keepers, leaked_bytes=diagnosis.leaked)
    return explanation._replace(retainers=contents.largest if contents else ())


def _explain_pinned(failure: FailedAllocation, site: Site) -> Explanation:
    request, held = failure.requested_bytes or 0, failure.live_bytes or 0
    why = (
        f"It asked for {size(request)} of pinned host RAM at {place(site)}, while it held "
        f"{size(held)} of that."
    )
    steps = ("Pin less at once: copy through one buffer that is reused.", "Give the job more RAM.")
    cause = "large_request" if request > held else "does_not_fit"
    return Explanation(cause, why, steps, certain=True, memory="host")


def leaked_bytes(
    fitted: float, retainers: Sequence[Retainer], sites: Sequence[Site], most: int | None
) -> int:
    """Return the one amount that is reported for a leak. It can't exceed `most`.

    The probe's count is preferred to `fitted`, the growth of a curve, if it is about as large.
    """
    kept = sum(retainer.growth_bytes for retainer in retainers)
    at_sites = sum(site.growth_bytes for site in [s for s in sites if s.growing] or sites)
    leaked = next((count for count in (kept, at_sites) if count >= _COUNTED_SHARE * fitted), fitted)
    return int(min(leaked, most or leaked))


def hold_enough_of(sites: Sequence[Site], grown_bytes: float) -> bool:
    """Return whether these lines hold enough to be named. Stacks are not always recorded."""
    return sum(site.bytes for site in sites) >= _NAMED_SHARE * grown_bytes


def _unused_bytes(pool: Pool) -> int:
    return max(0, (pool.reserved_bytes or 0) - pool.live_bytes)


class _Diagnosis:
    """The figures of one failure, the cause that they point to, and the words for each cause."""

    def __init__(self, facts: Circumstances, failure: FailedAllocation) -> None:
        self.facts, self.failure = facts, failure
        self.request = failure.requested_bytes or 0
        self.live = failure.live_bytes or 0
        self.reserved = max(self.live, failure.reserved_bytes or 0)
        self.free = facts.free_bytes if failure.free_bytes is None else failure.free_bytes
        self.limit = failure.limit_bytes if self._hit_its_limit() else None
        self.ceiling = self.limit or facts.total_bytes  # what it ran into
        if not self.limit:  # a pool's limit applies to its counters, mapped or not
            unmapped = self._unmapped_bytes()
            self.live, self.reserved = max(0, self.live - unmapped), self.reserved - unmapped
        self.held = self.live if self.limit else max(self.reserved, facts.used_bytes or 0)
        self.room = self.limit or self.reserved + (self.free or 0)  # the most its pool could hold
        self.others = self._held_by_others()
        self.keepers, self.leaked = self._find_leak()

    def _other_pools(self) -> list[Pool]:
        """Return the pools of the process's other frameworks on the device that failed."""
        record, failure = self.facts.record, self.failure
        return [
            pool
            for pool in (record.pools if record and failure.framework else ())
            if pool.framework != failure.framework
            and (pool.gpu_uuid == failure.gpu_uuid or not (pool.gpu_uuid and failure.gpu_uuid))
        ]

    def _idle_pool(self) -> Pool | None:
        """Return another framework's pool, if its unused part would have met the request."""
        pool = max(self._other_pools(), key=_unused_bytes, default=None)
        if not pool or self.limit:
            return None
        card = self.facts.total_bytes or self.room + (pool.reserved_bytes or 0)
        enough = max(_IDLE_POOL_SHARE * card, self.request - (self.free or 0))
        return pool if _unused_bytes(pool) >= enough else None

    def _find_leak(self) -> tuple[list[Retainer], int]:
        """Return what kept the memory that leaked, as far as that is known, and how much leaked."""
        facts, record, growth = self.facts, self.facts.record, self.facts.growth
        grown = growth.seen_bytes if growth and growth.is_growing else 0
        if self._was_loading():
            return [], 0
        if facts.grew_outside_pools and not self.limit:
            return list(facts.retainers), int(min(grown, self.ceiling or grown))
        if facts.grew_outside_pools:  # what is outside a pool does not count against its limit
            facts, grown = facts._replace(retainers=()), 0
        keepers = (retention.blamed_for_failure(record) if record else []) or list(facts.retainers)
        if record and not keepers:
            if retention.was_needed(record, grown, growth.bytes_per_second if growth else 0):
                grown = 0
            elif contents := self.failure.contents:  # it grew between two walks
                large = remedies.large_variables(contents)[:1]
                keepers = [
                    each._replace(growth_bytes=each.bytes)
                    for each in large
                    if grown / 2 <= each.bytes <= 2 * grown
                ]
        is_reserved = any(each.reason == "cuda_graph" for each in keepers)
        most = (self.reserved if is_reserved else self.live) or self.held or self.ceiling
        return keepers, leaked_bytes(grown, keepers, self._grown_sites(), most)

    def _grown_sites(self) -> list[Site]:
        """Return the lines that grew, with those that were still growing first."""
        record = self.facts.record
        pools = record.pools if record and not self.facts.grew_outside_pools else ()
        sites = [site for pool in pools for site in pool.sites if site.growth_bytes]
        if not (self.limit or sites):
            sites = list(self.facts.native_sites)
        return sorted(sites, key=lambda site: (not site.growing, -site.growth_bytes))

    def _unmapped_bytes(self) -> int:
        """Return how much of the pool can't have been on the card.

        vLLM's sleep mode unmaps memory, and PyTorch goes on counting it.
        """
        facts = self.facts
        if facts.total_bytes is None:
            return 0
        # Only the probe's figure of free memory is from the very moment of the failure.
        most = facts.total_bytes - (self.failure.free_bytes or 0)
        filled_since = (facts.free_bytes or 0) - (self.failure.free_bytes or 0)
        if facts.used_bytes and filled_since <= _STALE_SHARE * facts.total_bytes:
            neighbours = sum(neighbour.used_bytes for neighbour in facts.neighbours)
            most = max(facts.used_bytes, most - neighbours)
        return max(0, self.reserved - most)

    def _hit_its_limit(self) -> bool:
        """Return whether the pool's own limit refused the request, however full the card was."""
        limit = self.failure.limit_bytes
        if limit is None:
            return False
        if not self.request:
            return self.live >= 0.9 * limit
        if self.live + self.request > limit:
            return True
        card_had_room = self.free is None or self.free >= self.request
        return self.reserved + self.request > limit and (
            card_had_room or self.reserved >= 0.95 * limit
        )

    def _held_by_others(self) -> int:
        """Return what other processes held, including those that a container can't see.

        The driver was not read at the moment of the failure. What filled the card since then may
        be the process's own, and a neighbour that was listed then may have left.
        """
        facts = self.facts
        listed = sum(neighbour.used_bytes for neighbour in facts.neighbours)
        if facts.total_bytes is None or self.free is None:
            return listed
        pools = self.reserved + sum(pool.reserved_bytes or 0 for pool in self._other_pools())
        at_failure = facts.total_bytes - self.free - pools
        if facts.used_bytes and facts.free_bytes is not None:
            unlisted = facts.total_bytes - facts.free_bytes - facts.used_bytes - _CONTEXT_BYTES
            return max(0, min(at_failure, max(listed, unlisted)))
        own = max(facts.used_bytes or 0, pools + _CONTEXT_BYTES)
        return max(0, min(at_failure, max(listed, facts.total_bytes - self.free - own)))

    def _crowded(self) -> bool:
        """Return whether others held much of a full card, and kept the request from fitting."""
        total, free = self.facts.total_bytes, self.free
        if self.limit or total is None or self.request > (free or 0) + self.others:
            return False
        largest = max((other.used_bytes for other in self.facts.neighbours), default=self.others)
        largest = min(largest, self.others)
        to_blame = largest >= _NEIGHBOUR_SHARE * total or self.others >= _CROWD_SHARE * total
        return to_blame and card_was_full(total, (free or 0) - self.request, self.facts.growth)

    def _was_loading(self) -> bool:
        """Return whether it was loading a model, which grows just as a leak does."""
        pools = self.facts.record.pools if self.facts.record else ()
        return any(p.loaded_at and abs(self.failure.time - p.loaded_at) < 2 for p in pools)

    def cause(self) -> str:
        # The pools of CUDA graphs count as unused, but nothing else may use them.
        graphs = sum(each.bytes for each in self.keepers if each.reason == "cuda_graph")
        unused, room, leaked = max(0, self.reserved - self.live - graphs), self.room, self.leaked
        # What would be left after the request, if the pool's unused memory were in one piece.
        spare = room - self.reserved + unused - self.request
        fragmented = (
            self.request > 0
            and spare >= 0
            and max(min(spare, unused), unused / 2) >= _UNUSED_SHARE * room
        )
        crowded = self._crowded()
        if self.ceiling and self.request > self.ceiling:
            return "large_request"
        # Without the leak the request would have fitted, and no other cause outweighs it.
        rivals = (unused if fragmented else 0, _LEAKED_SHARE * self.held if crowded else 0)
        if leaked and leaked >= max(-spare, *rivals):
            return "leak"
        if self._idle_pool() and not (crowded and self.others > self.held):
            return "does_not_fit"
        if fragmented and not (crowded and self.others > unused):
            return "fragmentation"
        if crowded and (self.request or self.others >= self.held):
            return "neighbour"
        if self.ceiling and self.request >= _LARGE_SHARE * self.ceiling:
            return "large_request"
        if self.ceiling and self.held + self.request >= 0.7 * self.ceiling:
            return "does_not_fit"
        return "unknown"

    def describe(self, cause: str) -> tuple[str, ...]:
        """Return a sentence with the evidence for a cause, followed by what to change."""
        describers = {
            "leak": self._leak,
            "fragmentation": self._fragmentation,
            "large_request": self._large_request,
            "neighbour": self._neighbour,
            "does_not_fit": self._does_not_fit,
        }
        return describers.get(cause, self._unknown)()

    def _is_native(self) -> bool:
        return bool(self.failure.site and self.failure.site.native)

    def _bound(self) -> str:
        whose = "its limit of" if self.limit else "the card's"
        return f"{whose} {size(self.ceiling)}"

    def _asked(self) -> str:
        where = f" at {place(self.failure.site)}" if self.failure.site else ""
        return f"{size(self.request)}{where}" if self.request else f"memory{where}"

    def _raise_limit(self) -> list[str]:
        setting = _LIMIT_SETTING.get(self.failure.framework)
        could_fit = self.live + self.request < (self.facts.total_bytes or float("inf"))
        return [f"Raise its limit ({setting})."] if self.limit and setting and could_fit else []

    def _differed(self) -> str:
        contents = self.failure.contents
        sentence = remedies.what_differed(contents) if contents else ""
        return f" {sentence}" if sentence else ""

    def _remedies(self) -> list[str]:
        if not (contents := self.failure.contents):
            return []
        first = remedies.donation(contents, self.request) if self.failure.framework == "jax" else []
        return first + remedies.remedies(contents, self.request, self.room)

    def _leak(self) -> tuple[str, ...]:
        outside = self.facts.grew_outside_pools and not self.limit
        sites, keeper = self._grown_sites(), next(iter(self.keepers), None)
        site = sites[0] if sites and (not keeper or hold_enough_of(sites, self.leaked)) else None
        where = f" at {place(site)}" if site else " outside every pool" if outside else ""
        if keeper:
            where += f", kept by {name_of(keeper)}"
        elif site and site.growth_bytes < _COUNTED_SHARE * self.leaked:
            where = f", {size(site.growth_bytes)} of it{where}"
        end = f"it reached {self._bound()}" if self.limit else "the card was full"
        why = f"It leaked {size(self.leaked)}{where}, until {end}."
        return why, leak_advice(self.keepers, sites, outside)

    def _fragmentation(self) -> tuple[str, str]:
        return (
            f"It asked for {self._asked()}, and the {size(self.reserved - self.live)} unused in "
            "its pool was in pieces too small for that.",
            _DEFRAGMENT.get(self.failure.framework, "Allocate long-lived memory first."),
        )

    def _large_request(self) -> tuple[str, ...]:
        why = (
            f"It asked for {self._asked()} in one piece, against {self._bound()}, while it held "
            f"{size(self.held)}.{self._differed()}"
        )
        chunks = "Check that tensor's shape, and compute it in chunks."
        if self._is_native():
            wrapped = " It is a negative number, taken as unsigned." if self.request >> 63 else ""
            chunks = f"Check how that size is computed, or work in smaller pieces.{wrapped}"
        could_fit = self.request < self.room
        return why, chunks, *(self._remedies() if could_fit else ()), *self._raise_limit()

    def _neighbour(self) -> tuple[str, str]:
        neighbours = self.facts.neighbours
        largest = max(neighbours, key=lambda other: other.used_bytes, default=None)
        if largest and sum(other.used_bytes for other in neighbours) >= self.others / 2:
            who = f"{largest.name} (PID {largest.pid}) held {size(largest.used_bytes)}"
            if (rest := self.others - largest.used_bytes) >= self.others / 10:
                who += f", and other processes {size(rest)},"
        else:
            who = f"processes that can't be seen from here held {size(self.others)}"
        held = f"held {size(self.held)} and " if self.held else ""
        return (
            f"It {held}asked for {self._asked()}, but {who} of {self._bound()}.",
            "Run it on a GPU with more free memory, or have the neighbour moved or capped.",
        )

    def _does_not_fit(self) -> tuple[str, ...]:
        if pool := self._idle_pool():
            return self._squeezed_by(pool)
        pools = self.facts.record.pools if self.facts.record and not self.failure.contents else ()
        large = [site for pool in pools for site in pool.sites if site.bytes > self.held / 2]
        origin = f", most of it from {place(large[0])}," if large else ""
        crowd = self.ceiling and not self.limit and self.others >= FULL_FREE_SHARE * self.ceiling
        beside = f" beside the {size(self.others)} of other processes" if crowd else ""
        why = (
            f"It held {size(self.held)}{origin} and asked for {self._asked()}, which does not fit "
            f"in {self._bound()}{beside}.{self._differed()}"
        )
        general = "Use a smaller batch, lower precision or activation checkpointing."
        if self._is_native():
            general = "Work on a smaller problem, or free what the current phase does not need."
        more_room = self._raise_limit() or ["Use a larger GPU."]
        return why, *(self._remedies() or [general]), *more_room

    def _squeezed_by(self, pool: Pool) -> tuple[str, ...]:
        took = "preallocated" if pool.preallocated else "kept a pool of"
        why = (
            f"{_FRAMEWORK_NAMES[self.failure.framework]} held {size(self.reserved)} and asked for "
            f"{self._asked()}, but {_FRAMEWORK_NAMES[pool.framework]} in the same process had "
            f"{took} {size(pool.reserved_bytes)} of {self._bound()}, and used "
            f"{size(pool.live_bytes)} of that."
        )
        release = f"{_RELEASE_POOL[pool.framework]}: frees {size(_unused_bytes(pool))}."
        return why, release, *self._remedies()[:1]

    def _unknown(self) -> tuple[str, str]:
        if self._is_native() and self.request and self.free and self.request < self.free / 2:
            why = f"It asked for {self._asked()} and failed, although {size(self.free)} was free."
            limits = "a memory pool's maxSize, an MPS or vGPU limit, or `ulimit -v`"
            return why, f"Look for a limit other than the card's: {limits}."
        if self.facts.record and self.facts.record.failure:
            why = f"It asked for {self._asked()} and failed, but what was seen does not say why."
            return why, "Read its error message, and look at who else used the GPU then."
        why = "It ended while the card was full, and no probe saw an allocation fail."
        return why, "Read its error message, or run it again under `gpumem-exporter run`."
