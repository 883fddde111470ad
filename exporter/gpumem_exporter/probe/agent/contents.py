"""Splits a pool's memory at a failed allocation, and says how the failing step's inputs differ."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

from .arrays import Place
from .paths import Key, Path
from .retainers import RetainerHistory, Totals, describe
from .roots import Activity
from .walk import Walk

Shape = tuple[int, ...]
_MOST_SHAPES, _MOST_DIMENSIONS, _INPUTS_SHOWN, _LARGEST_SHOWN = 300, 8, 6, 10
_STEP_SECONDS = 3  # a shape that was first seen longer ago than this is of an earlier step
# What no variable leads to is held by the operation that is running.
_REMAINDER = {"forward": "activations", "backward": "activations", "optimizer": "optimizer"}


class Shapes:
    """The shapes that plain tensors have had, by path."""

    def __init__(self) -> None:
        self._latest: dict[Key, tuple[Shape, float]] = {}  # and since when
        self._largest_before: dict[Key, Shape] = {}
        self._fed: set[Key] = set()

    def add(self, now: float, paths: list[Path]) -> None:
        for path in filter(_may_be_input, paths):
            key, shape = path.key(), path.shape or ()
            if key in self._latest or len(self._latest) < _MOST_SHAPES:
                before, since = self._latest.setdefault(key, (shape, now))
                if before != shape or now - since > _STEP_SECONDS:
                    self._largest_before[key] = max(
                        before, self._largest_before.get(key, before), key=prod
                    )
                if before != shape:
                    self._latest[key] = (shape, now)
                if path.fed_to_model:
                    self._fed.add(key)

    def inputs(self, paths: list[Path], place: Place) -> list[dict[str, Any]]:
        ranked = []
        for path in filter(_may_be_input, paths):
            key, shape = path.key(), path.shape or ()
            usual, fed = self._largest_before.get(key), path.fed_to_model or key in self._fed
            if fed or any(where == place for where, _, _ in path.held):
                outgrew = usual is not None and prod(shape) > prod(usual)
                facts = {"shape": shape, "usual_shape": usual, "fed_to_model": fed}
                rank = (outgrew, fed, not path.scope.in_library, -path.depth)
                ranked.append((rank, {"path": key[0][-200:], **facts}))
        ranked.sort(key=lambda entry: entry[0], reverse=True)
        return [facts for _, facts in ranked[:_INPUTS_SHOWN]]


def _may_be_input(path: Path) -> bool:
    is_near = path.depth <= 2 and not path.scope.in_step and path.scope.source == "variables"
    is_batch = path.visits <= 16 and (path.container not in ("list", "deque") or path.items <= 3)
    is_plain = path.reason == "reference" and path.part == "other" and is_batch
    has_shape = 0 < len(path.shape or ()) <= _MOST_DIMENSIONS
    return has_shape and (path.fed_to_model or (is_near and is_plain))


def contents_of(
    walk: Walk, place: Place, live: int, activity: Activity, history: RetainerHistory
) -> dict[str, Any]:
    """The fields of the record's `contents` that come from the walk alone."""
    breakdown: Counter[str] = Counter()
    graph_bytes = 0
    for path in walk.tree.paths:
        for (where, reason, part), held in path.held.items():
            if where == place and reason != "cuda_graph":  # those bytes are not live
                breakdown[part] += int(held.bytes)
                graph_bytes += int(held.bytes) if reason == "autograd_graph" else 0
    found = sum(breakdown.values())
    if found > live:  # an estimate from a sample, or arrays that share a buffer
        breakdown = Counter({part: size * live // found for part, size in breakdown.items()})
    rest = _REMAINDER.get(activity.phase, "parameters" if activity.builds_model else "unknown")
    breakdown[rest] += live - sum(breakdown.values())
    types = walk.parameter_types.most_common()
    return {
        "breakdown": breakdown,
        "largest": _largest(walk.tree.totals(only=place), history),
        "phase": activity.phase,
        "optimizer": walk.optimizer[:64],
        "parameter_type": types[0][0].removeprefix("torch.") if types else "",
        "trainable_bytes": min(walk.trainable[place], breakdown["parameters"]),
        "graph_bytes": graph_bytes,
        "model_training": activity.model_training,
        "stopped_short": walk.stopped_short,
    }


def _largest(totals: Totals, history: RetainerHistory) -> list[dict[str, Any]]:
    """One entry for each variable and part, so a trainer's model and its cache come apart."""
    by_path = {path: (total, memory) for (path, memory), total in totals.items()}
    sizes: Counter[tuple[Path, str]] = Counter()
    for path, (total, _) in by_path.items():
        if not path.parent:
            for (_, _, part), size in total.shares.items():
                sizes[path, part] += int(size)
    entries = []
    for (path, part), size in sizes.most_common()[:_LARGEST_SHOWN]:
        while not path.items and (
            main := [
                child
                for child in path.children.values()
                if child in by_path and by_path[child][0].of_part(part).bytes >= 0.9 * size
            ]
        ):
            path = main[0]
        total, memory = by_path[path]
        series = history.series.get((path.key(), memory))
        facts = describe(path, total.of_part(part), memory)[1]
        entries.append({**(series.describe() if series else {}), **facts})
    return entries
