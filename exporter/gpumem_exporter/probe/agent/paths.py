"""The tree of paths that one walk builds, and its totals. Nothing here refers to the program."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .arrays import HOST, Place

ITEMS = "[*]"  # any item of a container
ANY_NAME = ".*"  # an attribute whose name may have come from data
_DEEPEST = 12
_OPAQUE_DEPTH = 3  # how far inside a container's item a library's object still describes that item


class Scope(NamedTuple):
    """Where a path's first name lives."""

    file: str = ""
    function: str = ""
    in_library: bool = False
    source: str = "variables"  # not every walk sees "garbage", "native", "allocator" or "library"
    in_step: bool = False  # a call inside a forward pass or an optimizer's step


Key = tuple[str, str, str]  # a path's text, and the file and function of a local variable


class Held:
    """Allocations of one sort. The figures are floats, since a sampled item stands for several."""

    __slots__ = ("bytes", "count", "viewed")

    def __init__(self) -> None:
        self.count = self.bytes = self.viewed = 0.0

    def add(self, count: float, size: float, viewed: float) -> None:
        self.count += count
        self.bytes += size
        self.viewed += viewed


class Path:
    """One step from a variable towards memory. All the items of a container share a step."""

    # Defaults, since most paths lead to nothing and set none of these.
    items = 0.0
    container = item = opaque_item = ""
    capacity: int | None = None
    identity: tuple[int, int] | None = None  # the addresses of the container and its first item
    fingerprint = 0  # changes when an item is replaced
    visits = 0
    in_bulk = estimated = fed_to_model = False
    through_library = False  # it passes a private attribute of a library's object
    is_users_object = False  # an instance of one of the user's classes is here
    unfinished = False  # the walk did not see all that lies behind it
    shape: tuple[int, ...] | None = None  # of the largest array here that needs no gradient
    shape_bytes = -1
    cuda_graphs = graph_nodes = 0.0

    def __init__(self, label: str, parent: Path | None, scope: Scope) -> None:
        self.label, self.parent, self.scope = label, parent, scope
        self.children: dict[str, Path] = {}
        self.held: dict[tuple[Place, str, str], Held] = {}  # by place, reason and part
        self.depth: int = parent.depth + 1 if parent else 0
        self.reason: str = parent.reason if parent else "reference"
        self.part: str = parent.part if parent else "other"
        if parent and parent.in_bulk:
            self.in_bulk = True
        if parent and parent.through_library:
            self.through_library = True

    def key(self) -> Key:
        if self.parent:
            text, file, function = self.parent.key()
            return text + self.label, file, function
        return self.label, self.scope.file if self.scope.function else "", self.scope.function

    def root(self) -> Path:
        return self.parent.root() if self.parent else self

    def is_users_attribute(self) -> bool:
        """Whether its last name is an attribute of the user's object, whoever holds that."""
        if not self.parent:
            return False
        return (
            self.parent.is_users_attribute() if self.label == ITEMS else self.parent.is_users_object
        )

    def leave_unfinished(self) -> None:
        if not self.unfinished:
            self.unfinished = True
            if self.parent:
                self.parent.leave_unfinished()

    def because(self, reason: str) -> Path:
        """The outermost reason stands: a traceback inside a cache is the cache's."""
        if self.reason == "reference":
            self.reason = reason
        return self


class Tree:
    def __init__(self) -> None:
        self.roots: dict[tuple[str, Scope], Path] = {}
        self.paths: list[Path] = []  # parents before their children

    def root(self, name: str, scope: Scope) -> Path:
        if (name, scope) not in self.roots:
            self.roots[name, scope] = Path(name, None, scope)
            self.paths.append(self.roots[name, scope])
        return self.roots[name, scope]

    def step(self, path: Path, label: str) -> Path:
        """A linked list's `.next.next` is one step, and so is all that lies too deep."""
        child = path.children.get(label)
        if child is None:
            if not label or path.depth >= _DEEPEST or label == path.label != ITEMS:
                return path
            child = path.children[label] = Path(label, path, path.scope)
            self.paths.append(child)
        return child

    def hold(self, path: Path, place: Place, reason: str, part: str) -> Held:
        held = path.held.get((place, reason, part))
        if held is None:
            held = path.held[place, reason, part] = Held()
        return held

    def totals(self, only: Place | None = None) -> dict[tuple[Path, str], Total]:
        """What lies behind each path, by kind of memory: "gpu", "host" or "unknown"."""
        totals: dict[tuple[Path, str], Total] = {}
        for path in self.paths:
            for (place, reason, part), held in path.held.items():
                if only and place != only:
                    continue
                memory = "host" if place == HOST else "gpu"
                if reason == "reference" and held.viewed <= held.bytes / 2:
                    reason = "view"
                owner: Path | None = path
                while owner:
                    if (owner, memory) not in totals:
                        totals[owner, memory] = Total()
                    totals[owner, memory].add(held, place, reason, part, path, owner is path)
                    owner = owner.parent
            owner = path if path.opaque_item and not (only or path.scope.in_library) else None
            while owner and path.depth - owner.depth <= _OPAQUE_DEPTH:
                totals.setdefault((owner, "unknown"), Total()).item = path.opaque_item
                owner = owner.parent
        return totals

    def discard(self) -> None:
        """Breaks the tree's cycles, so that it never becomes the collector's work."""
        for path in self.paths:
            path.children.clear()


class Total:
    """The memory behind a path, its children's included."""

    def __init__(self) -> None:
        self.count = self.bytes = self.own_bytes = self.viewed = 0.0
        self.estimated, self.item = False, ""
        self.shares: dict[tuple[Place, str, str], float] = {}  # bytes by place, reason and part

    def add(self, held: Held, place: Place, reason: str, part: str, at: Path, own: bool) -> None:
        self.count += held.count
        self.bytes += held.bytes
        self.own_bytes += held.bytes if own else 0
        self.viewed += held.viewed if reason == "view" else 0
        self.estimated |= at.estimated
        self.shares[place, reason, part] = self.shares.get((place, reason, part), 0) + held.bytes

    def of_part(self, part: str) -> Total:
        total = Total()
        total.shares = {sort: size for sort, size in self.shares.items() if sort[2] == part}
        total.bytes, total.estimated = sum(total.shares.values()), self.estimated
        total.count, total.viewed = self.count, self.viewed
        return total

    def mostly(self) -> tuple[Place, str, str]:
        """The place, the reason and the part that each have the most bytes."""
        if len(self.shares) <= 1:
            return next(iter(self.shares), (HOST, "opaque", "other"))
        places: Counter[Place] = Counter()
        reasons: Counter[str] = Counter()
        parts: Counter[str] = Counter()
        for (place, reason, part), size in self.shares.items():
            places[place] += int(size)
            reasons[reason] += int(size)
            parts[part] += int(size)
        return places.most_common()[0][0], reasons.most_common()[0][0], parts.most_common()[0][0]
