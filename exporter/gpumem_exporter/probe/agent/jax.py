"""The adapter for JAX and XLA's allocator."""

from __future__ import annotations

import os
import sys
from collections import Counter
from itertools import chain
from operator import attrgetter
from time import monotonic
from typing import Any

from .errors import after_init, requested_bytes
from .framework import Counters, Framework, Listener
from .interpreter import harmless, results_of
from .sites import Stack

_PLACE_OF_FRAME = attrgetter("file_name", "line_num", "function_name")


class Jax(Framework):
    name = "jax"
    known_versions = ((0, 4), (1, 0))
    retry_seconds = 10

    def __init__(self, module: Any, probe: Listener) -> None:
        super().__init__(module, probe)
        self._last_error = ("", 0.0)

    def prepare(self) -> bool:
        client = vars(sys.modules.get("jaxlib.xla_client", sys))
        extension = client.get("_xla")
        kind = getattr(extension, "JaxRuntimeError", None) or client.get("XlaRuntimeError")
        if kind is None or "__version__" not in vars(self.module):
            return False
        if self.is_known():
            self._watch_errors(kind)
        return super().prepare()

    def _watch_errors(self, kind: Any) -> None:
        """Watches errors being raised: JAX has no observer, and some failures are ValueErrors."""
        noticed = harmless(self._error_raised)
        monitoring = getattr(sys, "monitoring", None)  # Python 3.12
        if monitoring is None or monitoring.get_tool(4):
            after_init(kind, lambda error, *_: noticed(error))
            return
        kinds = (kind, ValueError)

        def raised(_code: object, _offset: int, error: BaseException) -> None:
            if type(error) in kinds:
                noticed(error)

        monitoring.use_tool_id(4, "gpumem-probe")
        monitoring.register_callback(4, monitoring.events.RAISE, raised)
        monitoring.set_events(4, monitoring.events.RAISE)

    def _error_raised(self, error: BaseException) -> None:
        text = error.args[0] if error.args else ""
        if isinstance(text, str) and "RESOURCE_EXHAUSTED" in text and self.devices():
            # One error is raised anew in each frame that it passes.
            if text != self._last_error[0] or monotonic() - self._last_error[1] > 0.1:
                self.probe.error_raised()
                self.probe.allocation_failed(self, None, requested_bytes(text), None)
            self._last_error = (text, monotonic())

    def _clients(self) -> list[Any]:
        """The GPU backends that have started. Every public way to list them would start them."""
        backends = vars(sys.modules.get("jax._src.xla_bridge", sys)).get("_backends", {})
        return [client for client in list(backends.values()) if client.platform == "gpu"]

    def _devices(self) -> dict[int, Any]:
        """Devices by CUDA's number. jaxlib 0.4.13 lacks it, but lists devices in that order."""
        return {
            getattr(device, "local_hardware_id", position) or 0: device
            for client in self._clients()
            for position, device in enumerate(client.local_devices())
        }

    def _stats(self, device: int) -> dict[str, int]:
        found = self._devices().get(device)
        return (found.memory_stats() if found else None) or {}

    def devices(self) -> list[int]:
        return list(self._devices())

    def counters(self, device: int) -> Counters | None:
        stats = self._stats(device)
        if not stats:  # an allocator with no pool, such as XLA_PYTHON_CLIENT_ALLOCATOR=platform
            return Counters(sum(self.sites().get(device, Counter()).values()))
        live, reserved = stats["bytes_in_use"], stats.get("pool_bytes")
        largest = stats.get("largest_free_block_bytes")
        fragmented = max(0, reserved - live - largest) if reserved and largest else None
        return Counters(live, reserved, stats["peak_bytes_in_use"], fragmented, stats["num_allocs"])

    def limit(self, device: int) -> int | None:
        return self._stats(device).get("bytes_limit") or None

    def is_preallocated(self, counters: Counters, limit: int | None) -> bool:
        setting = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower()
        has_all = bool(limit and counters.reserved and counters.reserved >= 0.9 * limit)
        return has_all and setting not in ("false", "0")

    def sites(self) -> dict[int, Counter[Stack]]:
        held: dict[int, Counter[Stack]] = {}
        numbers = {device: number for number, device in self._devices().items()}
        stacks: dict[Any, Stack] = {}
        for client in self._clients():
            # In one step, so that the probe never holds the last reference to an array.
            arrays = chain.from_iterable(results_of(client.live_arrays))
            facts = list(map(attrgetter("traceback", "_sharding", "aval"), arrays))
            for trace, sharding, array_type in facts:
                if trace is None:
                    continue
                if trace not in stacks:
                    stacks[trace] = tuple(map(_PLACE_OF_FRAME, trace.frames))
                size = array_type.dtype.itemsize
                for length in sharding.shard_shape(array_type.shape):
                    size *= length
                for device in numbers.keys() & sharding.addressable_devices:
                    held.setdefault(numbers[device], Counter())[stacks[trace]] += size
        return held
