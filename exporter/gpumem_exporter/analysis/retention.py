"""Decides which retainers are growing, and which are to blame for a failed allocation.

A retainer is a path from a name in the program to memory: see model/retainers.py.
"""

import re
from collections.abc import Iterable
from operator import attrgetter

from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Contents, Retainer

# A container that has only gained items this many times is a leak, as after so many epochs.
LEAST_GAINS = 4

# No later step needs the memory that is kept for these reasons.
_WASTE = ("garbage", "traceback", "hook", "workspace", "cuda_graph", "notebook_output")
_WASTE_SHARE = 0.25  # of the pool; less than this is incidental to an out-of-memory
_ACCUMULATED_SHARE = 0.5  # of live bytes; a step's own values also get larger with its input
_LOADING_SECONDS = 2  # by which the probe can be late to notice a model's last weights
_KEY_VALUE_CACHE = re.compile(
    r"past_key_value|kv_?cache|key_cache|value_cache|\.layers\[\*\](\.keys|\.values)?$"
)


def keeps_gaining(retainer: Retainer) -> bool:
    """Return whether a container has only gained items, often enough to be a leak."""
    gains = retainer.trend == "accumulating" and not is_optimizer_state(retainer)
    return gains and retainer.gains >= LEAST_GAINS


def is_optimizer_state(retainer: Retainer) -> bool:
    """Return whether it is one optimizer's state, which its first step fills item by item."""
    return retainer.part == "optimizer" and retainer.path.partition("[*]")[0].endswith(".state")


def is_kept_graph(retainer: Retainer) -> bool:
    """Return whether it is an autograd graph of earlier steps, not of the running one."""
    return retainer.reason == "autograd_graph" and retainer.part != "activations"


def is_librarys_local(retainer: Retainer) -> bool:
    """Return whether it is a plain variable of a library's function, which no user can delete."""
    return retainer.in_library and "." not in retainer.path.partition("[")[0]


def growing_retainers(record: Record) -> list[Retainer]:
    """Return the variables that may be behind a GPU's growth, most growth first."""
    growing = [
        retainer
        for retainer in record.retainers
        if retainer.trend not in ("steady", "released") and not retainer.ended
        if retainer.memory == "gpu" or (retainer.memory == "unknown" and keeps_gaining(retainer))
    ]
    return sorted(growing, key=lambda each: (-each.growth_bytes, each.in_library, -each.gains))


def gained_bytes(retainer: Retainer) -> int:
    """Return a retainer's growth. If that is most of it, the first walk only came late."""
    is_all_growth = retainer.bytes / 2 <= retainer.growth_bytes <= retainer.bytes
    return retainer.bytes if is_all_growth else retainer.growth_bytes


def seconds_between_gains(retainer: Retainer) -> float:
    span = (retainer.last_gain_at or 0) - (retainer.first_gain_at or 0)
    return span / (retainer.gains - 1) if retainer.gains > 1 else 0


def gaining_seconds(retainer: Retainer) -> float:
    """Return how long its gains took, counting the wait for the first one too."""
    return seconds_between_gains(retainer) * retainer.gains


def is_key_value_cache(retainer: Retainer) -> bool:
    """Return whether it is the attention cache of one generation, which grows with each token."""
    is_cache = retainer.trend != "accumulating" and retainer.part != "parameters"
    return is_cache and bool(_KEY_VALUE_CACHE.search(retainer.path))


def at_failure(record: Record) -> list[Retainer]:
    """Return the GPU's retainers as they were when the last allocation failed."""
    contents = record.failure.contents if record.failure else None
    found: dict[tuple[str, str, bool], Retainer] = {}
    for each in contents.largest if contents else ():  # it lists a path once for each part
        key = (each.path, each.reason, each.part == "activations")
        first = found.get(key)
        found[key] = first._replace(bytes=first.bytes + each.bytes) if first else each
    entries = [_with_own_growth(each, found.values()) for each in found.values()]
    listed = {key[:2] for key in found}
    others = [
        each
        for each in record.retainers
        if (each.path, each.reason) not in listed and not _is_left_by(record.failure, each)
    ]
    return [retainer for retainer in (*entries, *others) if retainer.memory == "gpu"]


def _with_own_growth(entry: Retainer, entries: Iterable[Retainer]) -> Retainer:
    """Return an entry with only its share of the growth, which is that of its whole variable."""
    variable = attrgetter("path", "file", "function")
    whole = sum(each.bytes for each in entries if variable(each) == variable(entry))
    growth = entry.growth_bytes * entry.bytes // whole if whole else entry.growth_bytes
    size = max(entry.bytes, growth) if entry.partly_seen else entry.bytes  # earlier walks saw more
    return entry._replace(bytes=size, growth_bytes=growth)


def _is_left_by(failure: FailedAllocation | None, retainer: Retainer) -> bool:
    """Return whether it may be the failure's own exception, which keeps the failed step's data."""
    if not failure or retainer.reason not in ("traceback", "garbage"):
        return False
    return retainer.first_gain_at is None or retainer.first_gain_at > failure.time


def is_set_up(grew_until: float, loaded_at: float) -> bool:
    """Return whether growth was over once a model had been loaded."""
    return grew_until <= loaded_at + _LOADING_SECONDS


def blamed_for_failure(record: Record) -> list[Retainer]:
    """Return the retainers that leaked up to the last failed allocation, most growth first.

    Each one's `growth_bytes` is what it leaked. A leak can fill a GPU between two walks, so the
    kind of a retainer counts here as well as its trend.
    """
    if not (failure := record.failure):
        return []
    live, reserved = failure.live_bytes or 0, failure.reserved_bytes or 0
    blamed, loaded_at = [], max((pool.loaded_at or 0 for pool in record.pools), default=0)
    for retainer in at_failure(record):
        is_loaded = retainer.part == "parameters" and is_set_up(
            retainer.last_gain_at or 0, loaded_at
        )
        is_recent = _grew_until(failure, retainer) and not is_loaded
        if retainer.reason in _WASTE or is_kept_graph(retainer):
            pool = reserved if retainer.reason == "cuda_graph" else live
            if retainer.bytes >= _WASTE_SHARE * pool:
                blamed.append(retainer._replace(growth_bytes=retainer.bytes))
        elif is_recent and (keeps_gaining(retainer) or _is_concatenated(retainer, live)):
            blamed.append(retainer._replace(growth_bytes=gained_bytes(retainer)))
    return sorted(blamed, key=lambda retainer: -retainer.growth_bytes)


def was_needed(record: Record, grown_bytes: float, bytes_per_second: float) -> bool:
    """Return whether most growth before the last failure was in what it is meant to hold."""
    if not (failure := record.failure):
        return False
    live, retainers = failure.live_bytes or 0, at_failure(record)
    new_state = [it for it in retainers if is_optimizer_state(it) and _grew_until(failure, it)]
    needed: float = sum(
        retainer.growth_bytes
        for retainer in retainers
        if (retainer.trend == "enlarging" and not _is_concatenated(retainer, live))
        or (retainer.trend == "bounded" and retainer.reason != "cache")
        or retainer in new_state
    )
    if contents := failure.contents:
        needed += _activations_of_the_step(contents, bytes_per_second)
        if new_state:  # so this is the first step, whose gradients are new too
            needed += contents.breakdown.get("gradients", 0)
    return needed >= grown_bytes / 2


def _activations_of_the_step(contents: Contents, leak_rate: float) -> float:
    """Return the least that the failing step itself held, if a leak had this many bytes a second.

    The activations include all that no variable led to, and so any leak that a walk can't see.
    That is at most what an earlier walk left unexplained, and what has leaked since.
    """
    activations = contents.breakdown.get("activations", 0)
    bounds = (size + leak_rate * (contents.time - at) for at, size in contents.unexplained_before)
    found = (each for each in contents.largest if each.part == "activations" and not each.estimated)
    return max(sum(each.bytes for each in found), activations - min(bounds, default=activations))


def _grew_until(failure: FailedAllocation, retainer: Retainer) -> bool:
    quiet_seconds = failure.time - failure.waited_seconds - (retainer.last_gain_at or 0)
    return quiet_seconds <= max(5, 3 * seconds_between_gains(retainer))


def _is_concatenated(retainer: Retainer, live_bytes: int) -> bool:
    """Return whether one value grew to most of the pool, as results that are joined up do."""
    return (
        retainer.trend == "enlarging"
        and retainer.part == "other"
        and retainer.bytes >= _ACCUMULATED_SHARE * live_bytes
        and not is_key_value_cache(retainer)
    )
