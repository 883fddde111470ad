"""Describes a retainer, says how to fix each kind, and blames some for an out-of-memory.

A retainer is a path from a name in the program to memory: see model/retainers.py.
"""

import re

from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.units import size

# A container that has only gained items this many times is a leak, as after so many epochs.
LEAST_GAINS = 4

# No later step needs the memory that is kept for these reasons.
_WASTE = ("garbage", "traceback", "hook", "workspace", "cuda_graph", "notebook_output")
_WASTE_SHARE = 0.25  # of the pool; less than this is incidental to an out-of-memory
_ACCUMULATED_SHARE = 0.5  # of live bytes; a step's own values also get larger with its input
_KEY_VALUE_CACHE = re.compile(
    r"past_key_value|kv_?cache|key_cache|value_cache|\.layers\[\*\](\.keys|\.values)?$"
)

_ITEMS = {"Tensor": "tensors", "ArrayImpl": "arrays", "ndarray": "arrays", "": "items"}
_KINDS = {
    "autograd_graph": "the autograd graphs behind it",
    "traceback": "the frames of stored exceptions",
    "hook": "hooks that were never removed",
    "garbage": "unreachable cycles that wait for the collector",
    "cuda_graph": "the private pools of CUDA graphs",
    "workspace": "one for each stream and thread",
    "notebook_output": "the results of the notebook's cells",
    "native": "held by native code",
}
_FIXES = {
    "autograd_graph": "Add or store .item() or .detach() in {name}, and evaluate under "
    "torch.no_grad().",
    "view": "Store a .clone() or .copy() of the slice: a view keeps the whole of its base.",
    "traceback": "Store the error's text in {name}, not the exception, whose traceback keeps the "
    "variables of every frame.",
    "hook": "Register the hook once, or call .remove() on its handle after each use.",
    "cache": "Give the cache a small maximum size, or clear it. A cache on a method also keeps "
    "every self: cache on the instance instead.",
    "garbage": "Break the cycle, such as a bound method or closure that is stored on its own "
    "object, or call gc.collect() after each step.",
    "cuda_graph": "Capture all graphs with one pool= (torch.cuda.graph_pool_handle()), and pad "
    "inputs to a few shapes, or delete old graphs.",
    "workspace": "Create one CUDA stream for each thread and reuse it, and reuse the threads.",
    "notebook_output": "End such cells with a semicolon or an assignment. %reset -f out frees what "
    "is kept already.",
    "native": "Native code keeps these. With jax.jit, a static argument or a new function stays in "
    "the compilation cache: pass arrays as ordinary arguments, and jit once.",
    "opaque": "Remove each item from {name} once it is used, or keep only the results you need.",
}
# Retainers inside a library, which its user fixes with a setting.
_LIBRARY_FIXES = {
    r"\ball_(preds|labels|inputs)\b": "Set eval_accumulation_steps in TrainingArguments, or reduce "
    "the logits in preprocess_logits_for_metrics.",
    r"cufft": "Lower torch.backends.cuda.cufft_plan_cache.max_size, or pad inputs to few lengths.",
}


def keeps_gaining(retainer: Retainer) -> bool:
    """Return whether a container has only gained items, often enough to be a leak."""
    gains = retainer.trend == "accumulating" and not is_optimizer_state(retainer)
    return gains and retainer.gains >= LEAST_GAINS


def is_optimizer_state(retainer: Retainer) -> bool:
    """Return whether it is one optimizer's state, which its first step fills item by item."""
    return retainer.part == "optimizer" and retainer.path.partition("[*]")[0].endswith(".state")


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
    listed = {key[:2] for key in found}
    others = [each for each in record.retainers if (each.path, each.reason) not in listed]
    return [retainer for retainer in (*found.values(), *others) if retainer.memory == "gpu"]


def blamed_for_failure(record: Record) -> list[Retainer]:
    """Return the retainers that leaked up to the last failed allocation, most growth first.

    Each one's `growth_bytes` is what it leaked. A leak can fill a GPU between two walks, so the
    kind of a retainer counts here as well as its trend.
    """
    if not (failure := record.failure):
        return []
    live, reserved = failure.live_bytes or 0, failure.reserved_bytes or 0
    blamed = []
    for retainer in at_failure(record):
        is_old_graph = retainer.reason == "autograd_graph" and retainer.part != "activations"
        is_recent = _grew_until(failure, retainer)
        if retainer.reason in _WASTE or is_old_graph:
            pool = reserved if retainer.reason == "cuda_graph" else live
            if retainer.bytes >= _WASTE_SHARE * pool:
                blamed.append(retainer._replace(growth_bytes=retainer.bytes))
        elif is_recent and (keeps_gaining(retainer) or _is_concatenated(retainer, live)):
            blamed.append(retainer._replace(growth_bytes=gained_bytes(retainer)))
    return sorted(blamed, key=lambda retainer: -retainer.growth_bytes)


def needed_growth_bytes(record: Record) -> int:
    """Return the growth, up to the last failed allocation, of what the program is meant to hold."""
    if not (failure := record.failure):
        return 0
    live = failure.live_bytes or 0
    return sum(
        retainer.growth_bytes
        for retainer in at_failure(record)
        if (retainer.trend == "enlarging" and not _is_concatenated(retainer, live))
        or (retainer.trend == "bounded" and retainer.reason != "cache")
        or (is_optimizer_state(retainer) and _grew_until(failure, retainer))
    )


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


def name_of(retainer: Retainer) -> str:
    """Return the path as its author would write it: a container, rather than its items."""
    return retainer.path.removesuffix("[*]")


def describe(retainer: Retainer) -> str:
    """Return a phrase such as "meter.history, a list of 237 tensors (1.9 GiB)"."""
    words = [name_of(retainer)]
    if retainer.container and retainer.reason not in ("garbage", "workspace", "notebook_output"):
        items = _ITEMS.get(retainer.item, f"{retainer.item} objects")
        if retainer.reason == "view":
            items = "views"
        article = (
            "an"
            if retainer.container[0] in "AEIOaeio" or retainer.container == "lru_cache"
            else "a"
        )
        inside = "" if retainer.path.endswith("[*]") or "[*]" not in retainer.path else "in "
        words.append(f"{inside}{article} {retainer.container} of {retainer.count:,} {items}")
    if kind := _KINDS.get(retainer.reason):
        words.append(kind)
    if not retainer.bytes:
        return ", ".join(words)
    amount = f"about {size(retainer.bytes)}" if retainer.estimated else size(retainer.bytes)
    if retainer.reason == "view" and retainer.viewed_bytes is not None:
        amount += f", of which the views cover {size(retainer.viewed_bytes)}"
    return f"{', '.join(words)} ({amount})"


def fix_for(retainer: Retainer) -> str:
    """Return what to change so that a retainer no longer grows."""
    name = name_of(retainer).partition("[*]")[0]
    for pattern, fix in _LIBRARY_FIXES.items():
        if retainer.in_library and re.search(pattern, retainer.path, re.IGNORECASE):
            return fix
    if retainer.reason in _FIXES:
        return _FIXES[retainer.reason].format(name=name)
    if retainer.in_library:
        return f"A library keeps this, in {name}. Look for its setting or call that releases it."
    if retainer.memory == "host" and "dict" not in retainer.container.lower():
        return f"Write what {name} gathers to disk, keep only a summary, or limit its size."
    if retainer.trend == "enlarging" or not retainer.container:
        return f"Move each new part of {name} to the CPU, or keep only a summary."
    if "dict" in retainer.container.lower():
        return f"Remove each entry of {name} once it is no longer needed, or limit its size."
    if retainer.item not in _ITEMS:
        return f"Keep only the last items of {name}, move them to the CPU, or clear it."
    return f"Store .item() or a CPU copy in {name}, keep only its last items, or clear it."
