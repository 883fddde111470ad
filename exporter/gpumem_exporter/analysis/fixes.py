"""Names the variable, line or part of a cgroup behind a leak, and says what to change there."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import CgroupPart
from gpumem_exporter.model.units import size

_ITEMS = {"Tensor": "tensors", "ArrayImpl": "arrays", "ndarray": "arrays", "": "items"}
# What the memory is, and what to change, by a retainer's `reason`.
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
_TRAINERS_RESULTS = re.compile(r"\ball_(preds|labels|inputs)\b")  # of Transformers' evaluation
_PLAN_CACHE = "torch.backends.cuda.cufft_plan_cache"

# By the kind of thing that a native call made.
_FREE = "Free what is allocated at {place} when it is no longer needed"
_NATIVE_FIXES = {
    "device": f"{_FREE}: find the free, release or destroy call that is missing.",
    "managed": f"{_FREE}: find the cudaFree that is missing.",
    "pinned": f"{_FREE}: find the cudaFreeHost or cudaHostUnregister that is missing.",
    "stream": "Destroy each stream that is created at {place}, or make a few and reuse them.",
    "context": "Destroy each context that is created at {place}, or use the primary context.",
    "graph": "Destroy each graph that is instantiated at {place}, or update one and reuse it.",
    "module": "Unload each module that is loaded at {place}, or load it once and reuse it.",
}
# Libraries whose leaks have a usual cause, by a part of their file's name.
_NATIVE_LIBRARY_FIXES = {
    "/libcufft": "Each new shape at {place} makes a cuFFT plan. Pad inputs to a few lengths, or "
    "keep fewer plans (in PyTorch, torch.backends.cuda.cufft_plan_cache.max_size).",
    "/libcublas": "Create one cuBLAS handle and reuse it, or destroy each one made at {place}.",
    "/libcudnn": "Create one cuDNN handle and reuse it, or destroy each one made at {place}.",
    "/libnccl": "Create each NCCL communicator once, or destroy each one made at {place}.",
}

HOST_ADVICE = "Look for a list or cache that gains with every step or sample, in the dataset too."
# By the part of a job's or container's RAM that grows.
CGROUP_NAMES: dict[CgroupPart, str] = {
    "shared_memory": "shared memory, such as /dev/shm",
    "gpu_processes": "its GPU processes",
    "other_processes": "processes that use no GPU, such as loader workers",
}
CGROUP_ADVICE: dict[CgroupPart, str] = {
    "shared_memory": "Look for files in /dev/shm, or batches from loader workers, that are kept.",
    "gpu_processes": HOST_ADVICE,
    "other_processes": "Look for a dataset in Python lists, which forked workers copy bit by bit, "
    "or for a cache in each worker.",
}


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
        has_vowel_sound = retainer.container[0] in "AEIOaeio" or retainer.container in (
            "lru_cache",
            "ndarray",
        )
        article = "an" if has_vowel_sound else "a"
        inside = "" if retainer.path.endswith("[*]") or "[*]" not in retainer.path else "in "
        words.append(f"{inside}{article} {retainer.container} of {retainer.count:,} {items}")
    if kind := _KINDS.get(retainer.reason):
        words.append(kind)
    if not retainer.bytes:
        return ", ".join(words)
    doubt = "at least " if retainer.partly_seen else "about " if retainer.estimated else ""
    amount = doubt + size(retainer.bytes)
    if retainer.reason == "view" and retainer.viewed_bytes is not None:
        amount += f", of which the views cover {size(retainer.viewed_bytes)}"
    return f"{', '.join(words)} ({amount})"


def fix_for(retainer: Retainer) -> str:
    """Return what to change so that a retainer no longer grows."""
    if retainer.container and retainer.path.endswith("[*]"):
        name = re.sub(r"(\[\*\])+$", "", retainer.path)
    else:
        name = retainer.path.partition("[*]")[0]
    if retainer.in_library and _TRAINERS_RESULTS.search(retainer.path):
        return (
            "Set eval_accumulation_steps in TrainingArguments, or reduce the logits in "
            "preprocess_logits_for_metrics."
        )
    if name == _PLAN_CACHE:
        return f"Lower {name}.max_size, or pad inputs to a few lengths."
    if retainer.reason in _FIXES:
        return _FIXES[retainer.reason].format(name=name)
    if retainer.in_library:
        return f"A library keeps this, in {name}. Look for its setting or call that releases it."
    if retainer.memory == "host" and "dict" not in retainer.container.lower():
        return f"Write what {name} gathers to disk, keep only a summary, or limit its size."
    if retainer.trend == "accumulating" and not retainer.container:
        if retainer.part == "parameters":
            return f"Delete each layer or adapter that is added to {name} once it is not needed."
        if retainer.function and retainer.path.isidentifier():
            return (
                f"Calls of {retainer.function} pile up, and each keeps its {name}. Cancel or end "
                "the tasks or threads that never finish."
            )
    if retainer.trend == "enlarging" or not retainer.container:
        return f"Move each new part of {name} to the CPU, or keep only a summary."
    if "dict" in retainer.container.lower():
        return f"Remove each entry of {name} once it is no longer needed, or limit its size."
    if retainer.item not in _ITEMS:
        return f"Keep only the last items of {name}, move them to the CPU, or clear it."
    return f"Store .item() or a CPU copy in {name}, keep only its last items, or clear it."


def leak_advice(retainers: Sequence[Retainer], sites: Sequence[Site], outside_pools: bool) -> str:
    """Return what to change, from the best evidence: the first variable, or else the first line."""
    if retainers:
        return fix_for(retainers[0])
    if sites and sites[0].native:
        return _fix_for_native(sites[0])
    if sites:
        where = place(sites[0])
        return f"Find what keeps a reference to the memory allocated at {where}, and drop it."
    if outside_pools:
        return "Look for a native library, or its handles or plans, that is never told to free."
    return "Look for what is allocated in every step or request and never freed."


def place(site: Site) -> str:
    if "/ipykernel_" in site.file:  # a temporary file with a made-up name
        return f"line {site.line} of a notebook cell"
    return f"{PurePosixPath(site.file).name}:{site.position}"


def _fix_for_native(site: Site) -> str:
    files = [frame.file or "" for frame in site.stack if not frame.line]
    for library, fix in _NATIVE_LIBRARY_FIXES.items():
        if any(library in file for file in files):
            return fix.format(place=place(site))
    return _NATIVE_FIXES[site.native].format(place=place(site))
