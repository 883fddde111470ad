"""The adapter for CuPy's memory pool."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections import Counter, OrderedDict
from typing import Any

from .cuda import CUDA
from .errors import after_init
from .framework import Counters, Framework, Listener
from .interpreter import harmless, running_functions
from .sites import USERS, Stack, origin, stack_of


class Cupy(Framework):
    name = "cupy"
    known_versions = ((10, 0), (16, 0))
    seconds_per_stack = 7e-6

    def __init__(self, module: Any, probe: Listener) -> None:
        super().__init__(module, probe)
        self._hook = _CupyHook()
        self._hooks_by_thread: dict[int, Any] = {}
        self._recording = False

    def prepare(self) -> bool:
        if "get_default_memory_pool" not in vars(self.module) and "cupy.fft" not in sys.modules:
            return False
        if self.is_known():
            failed = harmless(self._allocation_failed)
            after_init(sys.modules["cupy.cuda.memory"].OutOfMemoryError, failed)
            self._adopt_thread()
            # CuPy keeps its hooks by thread, and this is the one way to run code in each new one.
            threading: Any = sys.modules["threading"]
            if threading._profile_hook is None:
                threading.setprofile(harmless(self._thread_started))
        return super().prepare()

    def _allocation_failed(self, _error: object, size: int, *_: object) -> None:
        if CUDA.started():  # else it is a worker's error, being unpickled
            device = self.module.cuda.runtime.getDevice()
            self.probe.error_raised()
            self.probe.allocation_failed(self, device, size, CUDA.free_bytes())

    def _thread_started(self, *_: object) -> None:
        sys.setprofile(None)
        self._adopt_thread()

    def _adopt_thread(self) -> None:
        hooks = sys.modules["cupy.cuda.memory_hook"].get_memory_hooks()
        alive = dict(running_functions())
        others = {key: value for key, value in self._hooks_by_thread.items() if key in alive}
        self._hooks_by_thread = {**others, get_ident(): hooks}
        if self._recording or (self.probe.eager and not self.probe.has_pools()):
            hooks[self._hook.name] = self._hook

    def forked(self) -> None:
        self.record_stacks(False)

    def _pool(self, device: int) -> Any:
        pool = getattr(self.module.cuda.get_allocator(), "__self__", None)
        if not hasattr(pool, "used_bytes"):
            return None
        if self.module.cuda.runtime.getDevice() != device:
            if get_ident() != self.probe.thread:
                return None  # the program's thread keeps its device
            self.module.cuda.runtime.setDevice(device)
        return pool

    def counters(self, device: int) -> Counters | None:
        pool = self._pool(device)
        if pool is None:
            return None
        allocations = self._hook.allocations if self._recording else None
        return Counters(pool.used_bytes(), pool.total_bytes(), allocations=allocations)

    def limit(self, device: int) -> int | None:
        return self._pool(device).get_limit() or None

    def record_stacks(self, wanted: bool) -> None:
        if self._recording and not wanted:
            self._hook.blocks = {}  # with the hook off, their release would go unseen
        self._recording = wanted
        for hooks in self._hooks_by_thread.values():
            # Another thread may be looping over these. An OrderedDict allows a change after its
            # last item, so ours comes and goes only while the program has no hook of its own.
            if isinstance(hooks, OrderedDict) and hooks.keys() <= {self._hook.name}:
                if wanted:
                    hooks[self._hook.name] = self._hook
                else:
                    hooks.pop(self._hook.name, None)

    def sites(self) -> dict[int, Counter[Stack]]:
        held: dict[int, Counter[Stack]] = {}
        for device, stack, size in list(self._hook.blocks.values()):
            held.setdefault(device, Counter())[stack] += size
        return held


class _CupyHook:
    """A CuPy memory hook that notes each block's stack. `dict` serves as the quickest no-op."""

    name = "gpumem-probe"
    alloc_preprocess = alloc_postprocess = malloc_preprocess = free_postprocess = dict

    def __init__(self) -> None:
        self.blocks: dict[int, tuple[int, Stack, int]] = {}
        self._stacks: dict[
            tuple[str, int], Stack
        ] = {}  # the first seen at each of the user's lines
        self.allocations = 0

    def malloc_postprocess(
        self, device_id: int = 0, mem_size: int = 0, mem_ptr: int = 0, **_: int
    ) -> None:
        try:  # `suppress` would double the cost of this
            frame = sys._getframe(1)
            line = (frame.f_code.co_filename, frame.f_lineno)
            stack = self._stacks.get(line)
            if stack is None:
                stack = tuple(stack_of(frame))
                if origin(line[0]) == USERS:
                    self._stacks[line] = stack
            if mem_ptr:
                self.allocations += 1
                self.blocks[mem_ptr] = (device_id, stack, mem_size)
        except Exception:
            pass

    def free_preprocess(self, mem_ptr: int = 0, **_: int) -> None:
        self.blocks.pop(mem_ptr, None)
