"""Adapters for the frameworks that give counters but no sites."""

from __future__ import annotations

import sys

from .framework import Counters, Framework


class TensorFlow(Framework):
    name = "tensorflow"
    known_versions = ((2, 5), (3, 0))
    has_sites = False

    def devices(self) -> list[int]:
        context = vars(sys.modules.get("tensorflow.python.eager.context", sys)).get("_context")
        if not getattr(context, "_initialized", False):
            return []
        # TensorFlow numbers the devices that it was left with; the record has CUDA's numbers.
        visible = self.module.config.get_visible_devices("GPU")
        self._numbers = [int(device.name.rpartition(":")[2]) for device in visible]
        return self._numbers

    def counters(self, device: int) -> Counters | None:
        info = self.module.config.experimental.get_memory_info(f"GPU:{self._numbers.index(device)}")
        return Counters(info["current"], peak=info["peak"])


class Paddle(Framework):
    name = "paddle"
    known_versions = ((2, 3), (4, 0))
    has_sites = False

    def counters(self, device: int) -> Counters | None:
        cuda = self.module.device.cuda
        live, peak = cuda.memory_allocated(device), cuda.max_memory_allocated(device)
        return Counters(live, cuda.memory_reserved(device), peak)
