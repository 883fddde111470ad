"""The adapter for PyTorch's caching allocator."""

from __future__ import annotations

import re
import sys
from _thread import get_ident
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from operator import attrgetter, itemgetter
from time import monotonic, sleep
from typing import Any

from .errors import after_init
from .framework import Counters, Framework, Listener, is_being_imported
from .interpreter import harmless
from .sites import Stack, stack_of_backward

_PLACE_OF_FRAME = itemgetter("filename", "line", "name")


class Torch(Framework):
    name = "torch"
    known_versions = ((2, 1), (3, 0))
    _MOST_BLOCKS = 20_000  # a snapshot of 100,000 stops the program for 100 ms
    _SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")

    def __init__(self, module: Any, probe: Listener) -> None:
        super().__init__(module, probe)
        self._recording = self._program_records = self._watches_switches = False
        self._native_stacks = False
        self._own_switches: dict[str, Any] = {}
        self._backward_stack: Stack = ()
        self._without_stack: dict[int, int] = {}  # by device, at the last listing
        self._of_backward: Counter[int] = Counter()
        self._weights: Counter[int] = Counter()
        self._unmapped: dict[int, int] = {}  # by device, once vLLM has slept there

    def prepare(self) -> bool:
        cuda = vars(sys.modules.get("torch.cuda", sys))
        if "memory_stats_as_nested_dict" not in cuda:
            return False
        cuda["_lazy_call"](harmless(self._cuda_started))
        return True

    def _cuda_started(self) -> None:
        if self.is_known():
            with suppress(Exception):  # only the native allocator has observers
                observer = harmless(self._allocation_failed)
                self.module._C._cuda_attach_out_of_memory_observer(observer)
            with suppress(Exception):  # the observer also sees failures that cuDNN gets over
                raised = harmless(lambda *_: self.probe.error_raised())
                after_init(self.module.cuda.OutOfMemoryError, raised)
            self.watch_switches()
        self.probe.start_thread()

    def watch_switches(self) -> None:
        """Stacks are recorded only after this. CUDA must have started."""
        with suppress(Exception):
            for name in self._SWITCHES:
                self._own_switches[name] = getattr(self.module._C, name)
                setattr(self.module._C, name, self._yielding(self._own_switches[name]))
            self._program_records = self.module._C._cuda_isHistoryEnabled()
            self._watches_switches = True

    def stop_watching_switches(self) -> None:
        for name, switch in self._own_switches.items():
            setattr(self.module._C, name, switch)

    def _allocation_failed(self, device: int, size: int, _limit: int, free: int) -> None:
        self.probe.allocation_failed(self, device, size, free)

    def _yielding(self, switch: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a switch of memory history, so that the probe gives way to the program's use."""

        def switch_history(*arguments: Any, **options: Any) -> Any:
            if get_ident() != self.probe.thread:
                self._program_records = True
                self._native_stacks |= "python" not in arguments and bool(
                    arguments and arguments[0]
                )
                # PyTorch ties part of a recording to its thread, so ours has to end it.
                if self._recording and self.probe.thread:
                    self.probe.start_thread()  # wakes it
                deadline = monotonic() + 1
                while self._recording and self.probe.thread and monotonic() < deadline:
                    sleep(0.005)
            return switch(*arguments, **options)

        return switch_history

    def devices(self) -> list[int]:
        started = self.module.cuda.is_initialized()
        return list(range(self.module.cuda.device_count())) if started else []

    def counters(self, device: int) -> Counters | None:
        stats = self.module.cuda.memory_stats_as_nested_dict(device)
        live, unmapped = stats["allocated_bytes"]["all"], self._unmapped_by_vllm(device)
        if unmapped < self._unmapped.get(device, 0):
            self.loaded_at[device] = monotonic()  # waking up is no leak
        if unmapped or device in self._unmapped:
            self._unmapped[device] = unmapped
        return Counters(
            live=max(0, live["current"] - unmapped),
            reserved=max(0, stats["reserved_bytes"]["all"]["current"] - unmapped),
            peak=0 if device in self._unmapped else live["peak"],  # it counts unmapped bytes too
            fragmented=stats["inactive_split_bytes"]["all"]["current"],
            allocations=stats["allocation"]["all"]["allocated"] or None,  # 0 in cudaMallocAsync
            # Failures under throw_on_cudamalloc_oom go to an observer that only C++ can attach.
            rejections=stats.get("num_oom_rejections", 0),
        )

    def _unmapped_by_vllm(self, device: int) -> int:
        """Bytes that vLLM's sleep mode has returned to the driver, and PyTorch still counts."""
        module = vars(sys.modules.get("vllm.device_allocator.cumem", sys))
        allocator = getattr(module.get("CuMemAllocator"), "instance", None)
        if allocator is None:
            return 0
        try:
            blocks = list(
                map(attrgetter("handle", "is_asleep"), allocator.pointer_to_data.values())
            )
        except AttributeError:
            self.probe.note("vllm", "this version's sleeping memory is counted as held")
            return 0
        except RuntimeError:  # the program allocated meanwhile
            return self._unmapped.get(device, 0)
        return sum(size for (on, size, *_), asleep in blocks if asleep and on == device)

    def limit(self, device: int) -> int | None:
        fraction = self.module.cuda.get_per_process_memory_fraction(device)
        total = self.module.cuda.get_device_properties(device).total_memory if fraction < 1 else 0
        return int(fraction * total) or None

    def record_stacks(self, wanted: bool) -> None:
        switch = self.module.cuda.memory._record_memory_history
        if self._recording and (self._program_records or not wanted):
            try:
                switch(None)
            finally:
                self._recording = False
                self._without_stack.clear()
        elif wanted and self._watches_switches and not (self._recording or self._program_records):
            self._recording = True  # first, so that a call of the program's own waits for us
            switch("state", context="state", stacks="python", max_entries=1)
        if self._recording:
            self._backward_stack = stack_of_backward() or self._backward_stack

    def segments(self) -> list[dict[str, Any]] | None:
        if self._native_stacks or is_being_imported(sys.modules.get("torch._inductor")):
            return None
        stats = map(self.module.cuda.memory_stats_as_nested_dict, self.devices())
        blocks = sum(each["allocation"]["all"]["current"] for each in stats if each)
        return self.module.cuda.memory_snapshot() if 0 < blocks <= self._MOST_BLOCKS else None

    def caches(self) -> dict[str, tuple[int, int]]:
        with suppress(Exception):
            length = max(map(self.module._cufft_get_plan_cache_size, self.devices()))
            capacity = self.module._cufft_get_plan_cache_max_size(0)
            return {"torch.backends.cuda.cufft_plan_cache": (length, capacity)}
        return {}

    def sites(self) -> dict[int, Counter[Stack]]:
        held: dict[int, Counter[Stack]] = {}
        if is_being_imported(sys.modules.get("torch._inductor")):
            return held  # a snapshot would wait for that import
        if self._native_stacks and not (self.probe.eager and self.probe.has_long_grown()):
            return held  # naming the C++ frames that the program asked for takes seconds
        weights: Counter[int] = Counter()
        for segment in self.module.cuda.memory_snapshot():
            on_device = held.setdefault(segment["device"], Counter())
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    frames = block.get("frames", ())
                    on_device[tuple(map(_PLACE_OF_FRAME, frames))] += block["size"]
        for device, recorded in list(held.items()):
            on_device = held[device] = Counter()
            for stack, size in recorded.items():
                on_device[tuple(each for each in stack if each[1] and _is_python(each[0]))] += size
                if any(_loads_weights(file, function) for file, _, function in stack[:4]):
                    weights[device] += size
            self._note_weights(device, weights[device])
            # While stacks are recorded, new blocks without one come from the backward pass.
            without_stack = on_device.pop((), 0)
            gained = without_stack - self._without_stack.get(device, without_stack)
            self._of_backward[device] = max(0, self._of_backward[device] + gained)
            if self._recording:
                self._without_stack[device] = without_stack
            if self._backward_stack and self._of_backward[device]:
                on_device[self._backward_stack] += self._of_backward[device]
        return held

    def _note_weights(self, device: int, size: int) -> None:
        """Notes a model as loading if its weights grow while few blocks have been freed."""
        blocks = self.module.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]
        if size > self._weights[device] and blocks["freed"] <= 3 * blocks["current"]:
            self.loaded_at[device] = monotonic()
        self._weights[device] = size


@cache
def _loads_weights(file: str, function: str) -> bool:
    if "/torch/nn/modules/" in file:
        return function in ("_apply", "__init__")
    return bool(
        re.search(r"/torch/serialization|/safetensors/|_model_loading|modeling(_utils)?\.py", file)
    )


def _is_python(file: str) -> bool:
    """Whether a frame is Python's. A program's own recording may include C++ frames."""
    return not file.endswith((".cpp", ".cc", ".c", ".h", ".cu", ".S", "??")) and bool(file)
