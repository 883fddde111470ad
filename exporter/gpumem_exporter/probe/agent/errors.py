"""Recognises out-of-memory errors by their text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

_OUT_OF_MEMORY = re.compile(
    r"CUDA.{0,20}out.of.memory|cudaErrorMemoryAllocation|CU[A-Z]+_(STATUS_)?ALLOC_FAILED"
    r"|RESOURCE_EXHAUSTED.{0,80}(memory|allocate)|Out of memory (allocating|error on GPU)"
    r"|OOM when allocating.*GPU|^OutOfMemoryError",
    re.IGNORECASE,
)
_REQUEST = r"(?:allocat\w+ (?:request for )?|Requested size: )"
_UNITS = {"B": 1, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def requested_bytes(text: str) -> int | None:
    match = re.search(_REQUEST + r"(\d[\d,]*\.?\d*) ?(bytes|[KMGT]iB|B)", text)
    return int(float(match[1].replace(",", "")) * _UNITS[match[2]]) if match else None


def out_of_memory_text(error: BaseException | None) -> str:
    """The out-of-memory message of this error or of its causes. Empty if there is none."""
    texts: list[str] = []
    while error is not None and len(texts) < 10:
        texts.append(f"{type(error).__name__}: {error}"[:10000])
        error = error.__cause__ or error.__context__
    if any("Traceback (most recent call last)" in text for text in texts):
        return ""  # a worker's error, which its parent raises again
    return next(filter(_OUT_OF_MEMORY.search, texts), "")


def after_init(kind: Any, then: Callable[..., None]) -> None:
    """Calls `then` with every new error of this kind, and the arguments that made it."""
    original = kind.__init__

    def init(error: BaseException, *arguments: Any, **options: Any) -> None:
        original(error, *arguments, **options)
        then(error, *arguments)

    kind.__init__ = init
