"""Tells an autograd graph that was kept from earlier steps from that of the running step."""

from __future__ import annotations

from collections import Counter

from .paths import Path, Tree

_KEPT_PASSES = 4


class Graphs:
    """The nodes that one walk has met, by their addresses."""

    def __init__(self) -> None:
        self.ends: set[int] = set()  # nodes that accumulate a parameter's gradient
        self.in_flight: set[Path] = set()  # their graphs are part of the running step
        self._owners: dict[int, Path] = {}
        self._uses: dict[Path, Counter[int]] = {}  # how often a path's graphs reach each node

    def claim(self, node: int, path: Path) -> bool:
        """Returns whether the path is the first to reach the node."""
        if path not in self._uses:
            self._uses[path] = Counter()
        self._uses[path][node] += 1
        if node not in self._owners:
            self._owners[node] = path
            return True
        if path.scope.in_step and node not in self.ends:
            self.in_flight.add(self._owners[node])
        return False

    def mark_kept(self, tree: Tree) -> None:
        """A graph in which most parameters are used several times spans several forward passes.

        Unless the running step builds on it, its bytes are not that step's activations.
        """
        for path, uses in self._uses.items():
            passes = sorted(uses[end] for end in uses.keys() & self.ends) or [0]
            is_used = path in self.in_flight or path.scope.in_step
            if passes[len(passes) // 2] >= _KEPT_PASSES and not is_used:
                for place, reason, part in [sort for sort in path.held if sort[2] == "activations"]:
                    held = path.held.pop((place, reason, part))
                    tree.hold(path, place, reason, "other").add(held.count, held.bytes, held.viewed)
