"""What the probe needs from the adapter of a framework, and what it offers in return."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple, Protocol

from .cuda import CUDA
from .sites import Stack


class Counters(NamedTuple):
    live: int
    reserved: int | None = None
    peak: int = 0
    fragmented: int | None = None
    allocations: int | None = None  # a running count
    rejections: int = 0  # a running count of failed allocations that PyTorch's observer misses


class Listener(Protocol):
    """The probe, as an adapter sees it."""

    eager: bool

    @property
    def thread(self) -> int: ...
    def start_thread(self) -> None: ...
    def has_pools(self) -> bool: ...
    def has_long_grown(self) -> bool: ...
    def note(self, framework: str, problem: object) -> None: ...
    def error_raised(self) -> None: ...
    def allocation_failed(
        self, framework: Framework, device: int | None, size: int | None, free: int | None
    ) -> None: ...


class Framework:
    """One framework's adapter. `module` may be half imported until `prepare` returns True."""

    name = ""
    known_versions = ((0, 0), (0, 0))  # from, and up to but not including
    has_sites = True
    seconds_per_stack = 4.5e-6  # about what recording adds to each allocation
    retry_seconds = 0  # for which its allocator waits for memory before it fails

    def __init__(self, module: Any, probe: Listener) -> None:
        self.module, self.probe = module, probe
        self.loaded_at: dict[int, float] = {}  # by device

    def is_known(self) -> bool:
        first, too_new = self.known_versions
        version = tuple(map(int, re.findall(r"\d+", str(self.module.__version__))[:2]))
        return first <= version < too_new

    def prepare(self) -> bool:
        """Called on the importing thread at each of the framework's own imports, until True."""
        self.probe.start_thread()
        return True

    def devices(self) -> list[int]:
        """The devices whose counters can be read without starting a CUDA context."""
        return CUDA.devices_with_context()

    def counters(self, device: int) -> Counters | None:
        raise NotImplementedError

    def limit(self, device: int) -> int | None:
        return None

    def record_stacks(self, wanted: bool) -> None:
        """Turns the recording of stacks on or off. The probe's thread calls it at each sample."""

    def forked(self) -> None:
        """Called in the child, where only the forking thread is left."""

    def sites(self) -> dict[int, Counter[Stack]]:
        """Live bytes by device, and by the stack that allocated them."""
        raise NotImplementedError

    def segments(self) -> list[dict[str, Any]] | None:
        """PyTorch's snapshot of its allocator, if one can be taken quickly now."""
        return None

    def caches(self) -> dict[str, tuple[int, int]]:
        """The length and capacity of each native cache whose items hold memory outside the pool."""
        return {}

    def is_preallocated(self, counters: Counters, limit: int | None) -> bool:
        return False


def is_being_imported(module: Any) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False)
