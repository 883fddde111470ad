"""Compares walks, and picks the paths that explain what has grown and what is largest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .arrays import HOST, Place
from .paths import Key, Path, Scope, Total, Tree

_SMALLEST_BYTES = 64 * 1024
_MOST_SERIES, _MOST_POINTS, _MOST_STEPS = 600, 24, 64
_GROWING = ("accumulating", "enlarging")
_SHOWN = {"gpu": 8, "host": 4, "unknown": 3}
_RETURN_SECONDS = 3  # a program that runs on for this long after a function returns is not exiting

Totals = dict[tuple[Path, str], Total]


class Floor:
    """The rises of a figure that no later walk has undone."""

    def __init__(self, time: float, value: int) -> None:
        self._steps = [(value, time, 0)]  # ascending; each with its time and the gains up to it
        self.given_back = 0  # the deepest fall from a level that took several gains to reach
        self.swing = 0  # the deepest fall of any kind
        self._peak, self._peak_gains = value, 0

    def add(self, time: float, value: int) -> None:
        steps, undone = self._steps, None
        while steps and steps[-1][0] > value:
            undone = steps.pop()
        if not steps:
            steps.append((value, time, 0))
        elif value > steps[-1][0]:
            steps.append((value, *undone[1:]) if undone else (value, time, steps[-1][2] + 1))
        if len(steps) > _MOST_STEPS:
            del steps[2 : _MOST_STEPS // 2 : 2]
        if value >= self._peak:
            self._peak, self._peak_gains = value, self.gains
        self.swing = max(self.swing, self._peak - value)
        if self._peak_gains >= 3:
            self.given_back = max(self.given_back, self._peak - value)

    @property
    def value(self) -> int:
        return self._steps[-1][0]

    @property
    def gains(self) -> int:
        return self._steps[-1][2]

    @property
    def growth(self) -> int:
        """Zero for what appeared once, as weights do."""
        return self.value - self._steps[0][0] if self.gains >= 2 else 0

    @property
    def later_growth(self) -> int:
        """Without the first gain, which may be no more than the variable's creation."""
        return self.value - self._steps[1][0] if self.gains >= 2 else 0

    def gained_between(self) -> tuple[float | None, float | None]:
        return (self._steps[1][1], self._steps[-1][1]) if self.gains else (None, None)


class Series:
    """One path's memory of one kind, over the walks."""

    def __init__(self, path: Path, memory: str, absent_at: float | None, now: float) -> None:
        self.key, self.memory, self.scope = path.key(), memory, path.scope
        self.root = path.root().key()
        self.parent = path.parent.key() if path.parent else None
        self._absent_at, self.ended_at = absent_at, 0.0
        self.items = self.arrays = self.bytes = Floor(now, 0)
        self.points: list[tuple[float, int, int]] = []
        self.facts: dict[str, Any] = {}
        self.place, self.holds_most_itself, self.capacity = HOST, False, path.capacity
        self._identity, self._fingerprint = path.identity, path.fingerprint
        self._rebuilt = self._replaced = 0
        self.is_partly_seen = False  # by the last walk while it was there

    def add(self, now: float, path: Path, total: Total, at_least: bool) -> None:
        """`at_least`: the walk saw only part of it, so a fall in bytes proves nothing."""
        figures = [round(path.items), round(total.count), round(total.bytes)]
        if not self.points:
            start = [0, 0, 0] if self._absent_at else figures
            self.items, self.arrays, self.bytes = (Floor(self._absent_at or now, n) for n in start)
            self.points += [(round(self._absent_at, 3), 0, 0)] if self._absent_at else []
        elif self.ended_at:  # the function has been called again
            self.vanish(self.ended_at)
        if at_least and self.scope.source != "variables":  # nor were all of its kind counted
            figures[0] = max(figures[0], self.items.value)
        if at_least and figures[0] >= self.items.value:
            figures[1:] = max(figures[1], self.arrays.value), max(figures[2], self.bytes.value)
        self._compare_items(path, figures[0])
        self._add_figures(now, *figures)
        self.place, self.facts = describe(path, total, self.memory)
        self.holds_most_itself = total.own_bytes >= total.bytes / 2
        self.is_partly_seen = path.unfinished

    def _compare_items(self, path: Path, items: int) -> None:
        before, now = self._identity, path.identity
        if items > self.items.value:
            self._rebuilt += bool(before and now and before[0] != now[0] and before[1] != now[1])
            self._replaced = 0
        elif items == self.items.value:
            self._replaced += path.fingerprint != self._fingerprint
        self._identity, self._fingerprint, self.capacity = now, path.fingerprint, path.capacity

    def vanish(self, now: float) -> None:
        self.ended_at = 0
        self._add_figures(now, 0, 0, 0)

    def _add_figures(self, now: float, items: int, arrays: int, size: int) -> None:
        self.items.add(now, items)
        self.arrays.add(now, arrays)
        self.bytes.add(now, size)
        point = (round(now, 3), self.counted().value, size)
        if len(self.points) >= 2 and self.points[-2][1:] == self.points[-1][1:] == point[1:]:
            self.points.pop()
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:  # drop the point whose neighbours are closest in time
            gaps = [after[0] - before[0] for before, after in zip(self.points, self.points[2:])]
            del self.points[1 + gaps.index(min(gaps))]

    def counted(self) -> Floor:
        """A container's items, unless it is what lies inside them that multiplies."""
        inside = not self.items.value or self.items.gains < 2 <= self.arrays.gains
        return self.arrays if inside else self.items

    def measure(self) -> Floor:
        return self.items if self.memory == "unknown" else self.bytes

    def trend(self) -> str:
        measure, counted = self.measure(), self.counted()
        if self.facts["reason"] != "garbage" and measure.swing > measure.later_growth / 2:
            return "released" if measure.given_back > measure.growth / 2 else "steady"
        if measure.gains < 2:
            return "steady"
        if counted.gains < max(2, measure.gains / 2) or self._rebuilt > counted.gains / 2:
            return "enlarging"
        return "bounded" if self.capacity is not None or self._is_evicting() else "accumulating"

    def _is_evicting(self) -> bool:
        """Its items keep changing, and its length has stood still for longer than it ever did."""
        first, last = self.items.gained_between()
        if self._replaced < 3 or first is None or last is None or self.counted() is not self.items:
            return False
        return self.points[-1][0] - last > 4 * (last - first) / max(1, self.items.gains - 1)

    def describe(self) -> dict[str, Any]:
        trend, counted = self.trend(), self.counted()
        first, last = (self.measure() if trend == "enlarging" else counted).gained_between()
        growth = {"released": self.bytes.given_back, "steady": 0}.get(trend, self.bytes.growth)
        return {
            **self.facts,
            "bytes": self.bytes.value,
            "growth_bytes": growth,
            "count": counted.value,
            "growth_count": 0 if trend == "steady" else counted.growth,
            "trend": trend,
            "gains": (self.measure() if trend == "enlarging" else counted).gains,
            "first_gain_at": first,
            "last_gain_at": last,
            "ended": bool(self.ended_at),
            "partly_seen": self.is_partly_seen,
        }


def describe(path: Path, total: Total, memory: str) -> tuple[Place, dict[str, Any]]:
    """Where most of the memory is, and the fields of a retainer that one walk can give."""
    place, reason, part = total.mostly()
    if memory == "unknown" and path.reason != "reference":
        reason = path.reason
    elif (reason, part) == ("reference", "activations") and not path.scope.in_step:
        # Such a tensor has a graph, which can't be read during a backward pass.
        reason = "autograd_graph" if path.unfinished else reason
    return place, {
        "path": path.key()[0][-200:],
        "reason": reason,
        "memory": memory,
        "bytes": round(total.bytes),
        "count": round(path.items or total.count),
        "capacity": path.capacity,
        "container": path.container[:64],
        "item": (total.item or path.item)[:64],
        "viewed_bytes": round(total.viewed) if reason == "view" else None,
        "part": part,
        "file": path.scope.file[-512:],
        "function": path.scope.function[:128] if path.scope.source == "variables" else "",
        "in_library": path.scope.in_library and not path.is_users_attribute(),
        "estimated": total.estimated,
    }


class RetainerHistory:
    def __init__(self) -> None:
        self.series: dict[tuple[Key, str], Series] = {}
        self._complete_at: dict[str, float] = {}  # by source, the last walk that saw every root
        self._unfinished: set[Key] = set()  # the roots that the last walk did not finish
        self._began = self._now = 0.0

    def add(
        self,
        now: float,
        tree: Tree,
        complete: set[str],
        running: Callable[[Scope], bool],
    ) -> None:
        """`complete` has the sources of which this walk has seen every root."""
        self._began, self._now, present = self._began or now, now, set()
        unfinished = {root.key() for root in tree.roots.values() if root.unfinished}
        ranked = sorted(
            tree.totals().items(), key=lambda entry: -entry[1].bytes - entry[0][0].items
        )
        for (path, memory), total in ranked:
            scope = path.scope
            if scope.in_step or scope.source == "library":
                continue
            identity = (path.key(), memory)
            if identity not in self.series:
                matters = path.items >= 2 if memory == "unknown" else total.bytes >= _SMALLEST_BYTES
                if not matters or len(self.series) >= _MOST_SERIES:
                    continue
                # A library's variable may have been there all along, before the search found it.
                is_new = not scope.in_library or bool(scope.function)
                is_new = is_new and path.root().key() not in self._unfinished
                absent_at = self._complete_at.get(scope.source) if is_new else None
                self.series[identity] = Series(path, memory, absent_at, now)
            at_least = path.unfinished or scope.source not in {*complete, "variables"}
            self.series[identity].add(now, path, total, at_least)
            present.add(identity)
        for identity, series in self.series.items():
            is_known = series.scope.source in complete and series.root not in unfinished
            if is_known and identity not in present:
                if not running(series.scope) and series.measure().value:
                    series.ended_at = series.ended_at or now
                if running(series.scope) or now - series.ended_at > _RETURN_SECONDS:
                    series.vanish(now)
        self._unfinished = unfinished
        self._complete_at.update(dict.fromkeys(complete, now))
        self._make_room()

    def _make_room(self) -> None:
        if len(self.series) >= _MOST_SERIES:
            steady = [key for key, series in self.series.items() if series.measure().gains < 2]
            steady.sort(key=lambda key: self.series[key].bytes.value)
            for key in steady[: _MOST_SERIES // 4]:
                del self.series[key]

    def is_growing(self) -> bool:
        return any(series.measure().gains >= 2 for series in self.series.values())

    def top(self) -> list[Series]:
        """For each kind of memory: what grows, what has stopped or was released, what is large."""
        chosen = []
        for memory, shown in _SHOWN.items():
            series = {key: each for (key, kind), each in self.series.items() if kind == memory}
            children: dict[Key | None, list[Series]] = {}
            for each in series.values():
                children.setdefault(each.parent if each.parent in series else None, []).append(each)
            roots = children.get(None, [])
            changed = [found for root in roots for found in _changed(root, children)]
            changed.sort(key=self._rank, reverse=True)
            if memory == "unknown":
                chosen += [each for each in changed if not self._has_bytes(each)][:shown]
                continue
            named = [each.key for each in changed]
            steady = [root for root in roots if root.bytes.value and not _covers(root.key, named)]
            steady.sort(key=lambda root: -root.bytes.value)
            largest = [_main_part(root, children) for root in steady[:shown]]
            chosen += [*changed[: shown - shown // 4], *largest][:shown]
        return chosen

    def _has_bytes(self, series: Series) -> bool:
        on_gpu = self.series.get((series.key, "gpu"))
        return bool(on_gpu and on_gpu.bytes.gains >= 2)

    def _rank(self, series: Series) -> tuple[bool, float]:
        """Growth counts for more if it came in several gains, and if it went on until lately."""
        measure = series.measure()
        last = measure.gained_between()[1] or self._began
        recency = 0.1 + (last - self._began) / max(1e-3, self._now - self._began)
        if series.trend() == "released":
            return False, measure.given_back
        return series.trend() in _GROWING, measure.later_growth * min(measure.gains, 5) * recency


def _changed(series: Series, children: dict[Key | None, list[Series]]) -> list[Series]:
    """The paths at or below this one that are not steady, each at its outermost cause."""
    below = [each for child in children.get(series.key, ()) for each in _changed(child, children)]
    trend, measure = series.trend(), series.measure()
    if trend == "steady":
        return below
    if series.items.gains >= 2 or series.items.given_back:
        # A dict that gained a few keys is not the cause if the lists in it go on growing.
        inner = [
            each
            for each in below
            if each.items.gains > 2 * series.items.gains
            and each.measure().later_growth >= measure.later_growth / 2
        ]
        return below if inner else [series]
    if len(below) > 1 and all(each.trend() == trend == "enlarging" for each in below):
        return [series]  # such as a layer's keys and its values
    is_a_cause = series.holds_most_itself and series.memory != "unknown"
    return [series, *(each for each in below if each.trend() != trend)] if is_a_cause else below


def _covers(root: Key, keys: list[Key]) -> bool:
    starts = (f"{root[0]}.", f"{root[0]}[")
    return any(key[1:] == root[1:] and f"{key[0]}.".startswith(starts) for key in keys)


def _main_part(series: Series, children: dict[Key | None, list[Series]]) -> Series:
    """Goes down to the first container, as long as one attribute has nearly all the bytes."""
    for child in children.get(series.key, ()) if not series.items.value else ():
        if child.bytes.value >= 0.9 * series.bytes.value:
            return _main_part(child, children)
    return series
