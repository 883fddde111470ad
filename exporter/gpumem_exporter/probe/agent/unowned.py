"""PyTorch's memory that no Python object owns: workspaces, CUDA graphs' pools and cuFFT plans."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .arrays import Place
from .paths import Scope
from .walk import Walk

_SCOPE = Scope(source="allocator")
_DEFAULT_WORKSPACES = (32 * 2**20, 2 * 4096 * 1024 + 8 * 16 * 1024)  # from Hopper on, and before


def _workspace_sizes() -> tuple[int, ...]:
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    size = sum(int(kib) * 1024 * int(count) for kib, count in pairs)
    return (size,) if size else _DEFAULT_WORKSPACES


class Segments:
    """What matters here of one snapshot of the allocator."""

    def __init__(self, snapshot: list[dict[str, Any]]) -> None:
        self._in_graph_pools: Counter[Place] = Counter()  # reserved, and not live
        self._streams: dict[tuple[Place, int], Counter[int]] = {}  # of blocks, by their size
        sizes = _workspace_sizes()
        for segment in snapshot:
            place = ("torch", segment["device"])
            if any(segment.get("segment_pool_id", ())):
                self._in_graph_pools[place] += segment["total_size"] - segment["allocated_size"]
            for block in segment["blocks"]:
                size = block.get("requested_size")
                if size in sizes and block["state"] == "active_allocated":
                    self._streams.setdefault((place, size), Counter())[segment["stream"]] += 1

    def add_workspaces(self, walk: Walk) -> None:
        """A workspace has a known size and no tensor. There is one for each stream and thread."""
        for (place, size), streams in self._streams.items():
            possible = sum(min(blocks, walk.threads + 1) for blocks in streams.values())
            count = min(possible, sum(streams.values()) - walk.sizes[place, size])
            # A few on one stream are normal, and a step's temporaries can have their size.
            if count >= (3 if len(streams) >= 3 else 8):
                path = walk.root("<cuBLAS workspaces>", _SCOPE)
                path.items += count
                held = walk.tree.hold(path, place, "workspace", "other")
                held.add(count, count * size, count * size)
                walk.found[place] += count * size

    def add_graph_pools(self, walk: Walk) -> None:
        """Shares the pools evenly among the graphs, since asking one for its pool drops the GIL."""
        owners = [path for path in walk.tree.paths if path.cuda_graphs]
        graphs = sum(path.cuda_graphs for path in owners)
        for place, size in self._in_graph_pools.items():
            for path in owners:
                share = size * path.cuda_graphs / graphs
                walk.tree.hold(path, place, "cuda_graph", "other").add(path.cuda_graphs, share, 0)
            if not owners:
                path = walk.root("<CUDA graphs' pools>", _SCOPE)
                walk.tree.hold(path, place, "cuda_graph", "other").add(1, size, 0)


def add_caches(walk: Walk, caches: Mapping[str, tuple[int, int]]) -> None:
    for name, (length, capacity) in caches.items():
        path = walk.root(name, Scope()).because("cache")
        path.items, path.capacity, path.container, path.opaque_item = (
            length,
            capacity,
            "cache",
            "plan",
        )


def add_unread_graphs(walk: Walk, place: Place, unexplained: int) -> None:
    """An older PyTorch can't give saved tensors safely. Its graphs share what is unexplained."""
    owners = [path for path in walk.tree.paths if path.graph_nodes]
    nodes = sum(path.graph_nodes for path in owners)
    for path in owners if unexplained > 0 else ():
        size = unexplained * path.graph_nodes / nodes
        walk.tree.hold(path, place, "autograd_graph", "activations").add(path.graph_nodes, size, 0)
        path.estimated = True
