"""Makes one walk, in one pause of the program, and keeps what the walks have found.

It needs no probe: `Walker().walk()` works on any thread of any Python process.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Mapping
from time import monotonic
from types import TracebackType
from typing import Any, NamedTuple

from .arrays import HOST, Place, without_torch_function
from .contents import Shapes, contents_of
from .cuda import CUDA
from .heap import Heap
from .objects import Kinds, can_read_frames
from .paths import Scope
from .pause import Pause, can_pause
from .retainers import RetainerHistory
from .roots import Activity, Roots
from .unowned import Segments, add_caches, add_unread_graphs
from .walk import Walk

# The pause may last 100 ms. The rest is for dropping references, and for a busy machine.
_VARIABLES_SECONDS, _SEARCH_SECONDS = 0.05, 0.058
_UNEXPLAINED_BYTES = {False: 16 * 2**20, True: 128 * 2**20}  # by whether they are on the host

Snapshot = Callable[[], "list[dict[str, Any]] | None"]


class Failure(NamedTuple):
    """An allocation that has just failed."""

    place: Place
    live: int  # the pool's live bytes
    thread: int
    trace: TracebackType | None = None  # of an uncaught error, whose frames have ended


class Walker:
    def __init__(self, snapshot: Snapshot = lambda: None) -> None:
        """`snapshot` lists the segments of PyTorch's allocator, if that can be done now."""
        self._snapshot = snapshot
        self._kinds, self._roots, self._shapes = Kinds(), Roots(), Shapes()
        self._heap = Heap()
        self.history = RetainerHistory()
        self.count, self.last_at, self.longest_pause = 0, 0.0, 0.0
        self.stopped_short = False
        self.search_seconds = 0.0  # the part of the last walk that went into searching
        self.contents: dict[str, Any] | None = None  # at the last failure that was walked
        self._unexplained: dict[Place, int] = {}  # at the last walk
        self._unexplained_at_search: dict[Place, int] = {}
        # At the last walks that could have found everything, which one in a backward pass can't.
        self._unexplained_before: deque[tuple[float, dict[Place, int]]] = deque(maxlen=6)
        self._wants_segments, self._names_in_hooks = True, set[str]()
        self._owes_libraries = self.has_searched_libraries = False

    def walk(
        self,
        live: Mapping[Place, int] | None = None,
        may_search: bool = True,
        failure: Failure | None = None,
        caches: Mapping[str, tuple[int, int]] | None = None,
    ) -> None:
        """`live` is what each pool holds, and the host's resident memory. Where the variables do
        not explain it, or if it is None, the heap and libraries' globals are searched too.

        On any thread but the probe's own, call it inside `pause.collection_disabled()`.
        """
        if not (can_pause() and can_read_frames()):
            raise NotImplementedError("this build of Python can't be walked")
        self._kinds.forget_dead_types()
        self._roots.list_modules()
        snapshot = self._snapshot() if self._wants_segments or failure else None
        segments = None if snapshot is None else Segments(snapshot)
        del snapshot
        marker: list[Any] = []
        self.search_seconds = 0
        with Pause() as pause, without_torch_function():
            walk = Walk(self._kinds, pause.began + _VARIABLES_SECONDS)
            try:
                thread, trace = (failure.thread, failure.trace) if failure else (-1, None)
                activity = self._roots.follow(walk, thread, trace)
                self.stopped_short = walk.stopped_short
                complete = {"variables"} if walk.has_all_roots else set()
                if not walk.stopped_short:
                    if segments:
                        segments.add_workspaces(walk)
                        complete.add("allocator")
                    missing = self._missing(live or {}, walk, at_failure=bool(failure))
                    if not failure and activity.phase != "backward":
                        self._unexplained_before.append((pause.began, self._unexplained))
                    if may_search and (missing or live is None):
                        complete |= self._search(walk, pause, marker, missing, bool(failure))
                elif failure and may_search:
                    self._heap.add_young_garbage(walk, marker)
            finally:
                walk.close()
        self.longest_pause = max(self.longest_pause, pause.seconds)
        try:
            add_caches(walk, caches or {})
            self._record(walk, live or {}, segments, complete)
            if failure:
                self._record_failure(walk, failure.place, failure.live, activity)
        finally:
            walk.tree.discard()

    def _missing(self, live: Mapping[Place, int], walk: Walk, at_failure: bool) -> dict[Place, int]:
        """The bytes that no variable explains, where they have changed since the last search."""
        before = self._unexplained
        self._unexplained = {place: size - walk.found[place] for place, size in live.items()}
        self._wants_segments = bool(_changed(before, self._unexplained) - {HOST})
        if HOST in live:  # much resident memory is always unexplained, such as code
            self._unexplained_at_search.setdefault(HOST, self._unexplained[HOST])
        if at_failure:
            places = _changed({}, self._unexplained) - {HOST}
        else:
            places = _changed(self._unexplained_at_search, self._unexplained)
        return {place: self._unexplained[place] for place in places}

    def _search(
        self,
        walk: Walk,
        pause: Pause,
        marker: list[Any],
        missing: dict[Place, int],
        at_failure: bool,
    ) -> set[str]:
        """Searches the heap, then the libraries. If it left them no time, they are next."""
        began, known, complete = monotonic(), Counter(walk.found), set()
        walk.deadline = pause.began + _SEARCH_SECONDS
        if at_failure or not self._owes_libraries:
            complete = self._heap.search(walk, pause, marker)
        found = sum(walk.found[place] - known[place] for place in missing)
        self._owes_libraries = not (at_failure or found > sum(missing.values()) / 2)
        if self._owes_libraries and not walk.is_late():
            self._owes_libraries = False
            self.has_searched_libraries |= self._roots.search_libraries(walk)
        self._unexplained_at_search.update(self._unexplained)
        self.search_seconds = monotonic() - began
        walk.stopped_short = False  # the search is made in parts by design
        return complete

    def _record(
        self, walk: Walk, live: Mapping[Place, int], segments: Segments | None, complete: set[str]
    ) -> None:
        now, has_graphs = monotonic(), any(path.cuda_graphs for path in walk.tree.paths)
        if segments:
            segments.add_graph_pools(walk)
        sources = {path.scope.source for path in walk.tree.roots.values()}
        self._wants_segments |= has_graphs or "allocator" in sources
        for path in walk.tree.paths if not segments else ():
            if path.cuda_graphs:  # their bytes are unknown, not zero
                path.leave_unfinished()
        for place, size in live.items():
            if place[0] == "torch":
                add_unread_graphs(walk, place, size - walk.found[place])
        walk.graphs.mark_kept(walk.tree)

        def is_running(scope: Scope) -> bool:
            is_local = scope.function and scope.source == "variables"
            return not is_local or (scope.file, scope.function) in walk.functions

        self.history.add(now, walk.tree, complete, is_running)
        self._shapes.add(now, walk.tree.paths)
        self._names_in_hooks = walk.names_in_hooks
        self.count, self.last_at = self.count + 1, now

    def _record_failure(self, walk: Walk, place: Place, live: int, activity: Activity) -> None:
        contents = contents_of(walk, place, live, activity, self.history)
        contents["largest"] = [self._with_hook(each) for each in contents["largest"]]
        inputs = self._shapes.inputs(walk.tree.paths, place)
        contents["unexplained_before"] = [
            (at, max(0, sizes[place])) for at, sizes in self._unexplained_before if place in sizes
        ]
        self.contents = {**contents, "time": self.last_at, "inputs": inputs}

    def _with_hook(self, retainer: dict[str, Any]) -> dict[str, Any]:
        """A container that one of the user's hooks mentions is filled by that hook."""
        name = retainer["path"].replace("[*]", "").rpartition(".")[2]
        is_filled = retainer["container"] and name in self._names_in_hooks
        if is_filled and retainer["reason"] in ("reference", "autograd_graph", "view"):
            return {**retainer, "reason": "hook"}
        return retainer

    def describe(
        self, with_history: bool = True, uuids: Mapping[Place, str] | None = None
    ) -> dict[str, Any]:
        """The record's `retainers` and `walks`. `uuids` has the pools to report on, if not all."""
        retainers = []
        for series in self.history.top():
            retainer = self._with_hook(series.describe())
            if series.memory == "gpu":
                uuid = CUDA.uuid(series.place[1]) if uuids is None else uuids.get(series.place)
                if uuid is None:  # such as a parent's tensors, in a forked worker
                    continue
                retainer["gpu_uuid"] = uuid
            if with_history:
                retainer["history"] = list(series.points)
            if with_history or not series.ended_at:
                retainers.append(retainer)
        walks = {
            "count": self.count,
            "last_at": self.last_at or None,
            "stopped_short": self.stopped_short,
            "longest_pause_seconds": round(self.longest_pause, 4),
        }
        return {"retainers": retainers, "walks": walks}


def _changed(before: Mapping[Place, int], after: Mapping[Place, int]) -> set[Place]:
    return {
        place
        for place, size in after.items()
        if abs(size - before.get(place, 0)) >= _UNEXPLAINED_BYTES[place == HOST]
    }
