"""What to change at a native site."""

from gpumem_exporter.model.pools import Site

_FREE = "Free what is allocated at {place} when it is no longer needed"
_FIXES = {
    "device": f"{_FREE}: find the free, release or destroy call that is missing.",
    "managed": f"{_FREE}: find the cudaFree that is missing.",
    "pinned": f"{_FREE}: find the cudaFreeHost or cudaHostUnregister that is missing.",
    "stream": "Destroy each stream that is created at {place}, or make a few and reuse them.",
    "context": "Destroy each context that is created at {place}, or use the primary context.",
    "graph": "Destroy each graph that is instantiated at {place}, or update one and reuse it.",
    "module": "Unload each module that is loaded at {place}, or load it once and reuse it.",
}
# Libraries whose leaks have a usual cause, by a part of their file's name.
_LIBRARY_FIXES = {
    "/libcufft": "Each new shape at {place} makes a cuFFT plan. Pad inputs to a few lengths, or "
    "keep fewer plans (in PyTorch, torch.backends.cuda.cufft_plan_cache.max_size).",
    "/libcublas": "Create one cuBLAS handle and reuse it, or destroy each one made at {place}.",
    "/libcudnn": "Create one cuDNN handle and reuse it, or destroy each one made at {place}.",
    "/libnccl": "Create each NCCL communicator once, or destroy each one made at {place}.",
}


def fix_for_site(site: Site, place: str) -> str:
    files = [frame.file or "" for frame in site.stack if not frame.line]
    known = (fix for name, fix in _LIBRARY_FIXES.items() if any(name in file for file in files))
    return next(known, _FIXES[site.native]).format(place=place)
