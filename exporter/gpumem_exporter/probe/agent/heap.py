"""Finds memory that no variable leads to: garbage cycles, and objects that native code holds."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, compress, count, islice, repeat
from operator import is_
from time import monotonic, thread_time
from types import FunctionType
from typing import Any

from .objects import Kind
from .paths import Scope
from .pause import Pause, let_go
from .sites import USERS, origin
from .walk import Walk

_MOST_YOUNG, _MOST_SUSPECTS, _LONGEST_SUSPECT, _CHUNK = 200_000, 8000, 2000, 5000
_USUAL_SECONDS_PER_BLOCK = 25e-9  # to list the heap on a slow machine
_NEWEST_FUNCTIONS = 50_000
_GARBAGE_SECONDS = 0.015  # to examine the suspects, which can't be interrupted
_LEAST_SECONDS = 0.008  # to follow what was found, so that the listing was not for nothing


class Heap:
    """Listing the oldest generation can't be interrupted, so it is done only if it will fit."""

    def __init__(self) -> None:
        self._seconds_per_block = _USUAL_SECONDS_PER_BLOCK

    def add_young_garbage(self, walk: Walk, marker: list[Any]) -> None:
        """All that there is time for after a walk that stopped short."""
        if not _has_many_young():
            generations = [_older_than(marker, gc.get_objects(0)), gc.get_objects(1)]
            _add_garbage(walk, chain.from_iterable(map(reversed, generations)))

    def search(self, walk: Walk, pause: Pause, marker: list[Any]) -> set[str]:
        """Returns the sources that it saw in full. `marker` was made just before the walk."""
        spare = walk.deadline - monotonic() - _GARBAGE_SECONDS
        if spare < 0 or _has_many_young():
            return set()
        generations = [_older_than(marker, gc.get_objects(0)), gc.get_objects(1)]
        blocks, began = sys.getallocatedblocks(), thread_time()
        if has_oldest := 0 < blocks * self._seconds_per_block < spare:
            generations.append(gc.get_objects(2))
            self._seconds_per_block = max(5e-9, (thread_time() - began) / blocks)
        elif self._seconds_per_block > _USUAL_SECONDS_PER_BLOCK:  # the machine may have been busy
            self._seconds_per_block *= 0.8
        try:
            _add_garbage(walk, chain.from_iterable(map(reversed, generations)))
            if walk.is_late():
                return set()
            _add_users_objects(walk, chain.from_iterable(map(reversed, generations)))
            return {"garbage", "native"} if has_oldest and not walk.is_late() else {"garbage"}
        finally:
            for objects in generations if pause.is_overdue() else ():
                let_go(objects)
            generations.clear()


def _has_many_young() -> bool:
    """As in a program that has disabled the collector."""
    youngest, collections, _ = gc.get_count()
    return youngest + collections * gc.get_threshold()[0] > _MOST_YOUNG


def _older_than(marker: list[Any], objects: list[Any]) -> list[Any]:
    """The youngest generation is in order of age, and its newest objects are the walk's own."""
    positions = compress(count(1), map(is_, reversed(objects), repeat(marker)))
    del objects[len(objects) - next(positions, 0) :]
    return objects


def _add_garbage(walk: Walk, newest_first: Iterator[Any]) -> None:
    garbage = _unreachable(_suspects(walk, newest_first))
    walk.deadline = max(walk.deadline, monotonic() + _LEAST_SECONDS)
    kinds = [(walk.kinds.of_type(type(each)), each) for each in garbage]
    # Any member of a cycle could name it. The user's own class says the most.
    for kind, value in sorted(kinds, key=lambda pair: _preference(pair[0])):
        if walk.is_late():
            return
        if id(value) not in walk.seen:
            _add(walk, value, kind.name, "garbage")


def _preference(kind: Kind) -> int:
    if kind.is_users:
        return 0
    return 1 if kind.category in ("instance", "model") and kind.has_dict else 2


def _suspects(walk: Walk, newest_first: Iterator[Any]) -> list[Any]:
    """The newest objects that the walk has not reached. Garbage does not get old."""
    suspects = []
    for value in islice(newest_first, _MOST_SUSPECTS):
        if id(value) not in walk.seen:
            kind = walk.kinds.of_type(type(value))
            if kind.category == "container":
                is_suspect = 0 < kind.base.__len__(value) < _LONGEST_SUSPECT
            elif kind.category == "function":
                is_suspect = value.__closure__ is not None
            else:
                is_suspect = kind.category != "atom"
            if is_suspect:
                suspects.append(value)
    return suspects


def _unreachable(suspects: list[Any]) -> list[Any]:
    """Those that only other unreachable suspects refer to, found as the collector finds them."""
    suspects.append([])
    counts = list(map(sys.getrefcount, suspects))
    suspects.pop()
    ours = counts[-1] + 1  # each real suspect is also in the list of its generation
    inside = Counter(map(id, gc.get_referents(*suspects)))
    left = dict(zip(map(id, suspects), suspects))
    alive = [each for each, total in zip(suspects, counts) if total - ours > inside[id(each)]]
    for value in alive:
        del left[id(value)]
    while alive:
        reached = left.keys() & map(id, gc.get_referents(*alive))
        alive = [left.pop(address) for address in reached]
    return list(left.values())


def _add_users_objects(walk: Walk, newest_first: Iterator[Any]) -> None:
    """The user's instances and closures that are alive, though no variable leads to them."""
    wanted = {address for address, kind in walk.kinds.by_type.items() if kind.is_users}
    functions, examined = {id(FunctionType)}, 0
    while not walk.is_late() and (chunk := list(islice(newest_first, _CHUNK))):
        # Most old functions are those of imported modules, and too many to look at.
        types = wanted | functions if examined < _NEWEST_FUNCTIONS else wanted
        examined += len(chunk)
        for value in compress(chunk, map(types.__contains__, map(id, map(type, chunk)))):
            if id(value) in walk.seen:
                continue
            if type(value) is not FunctionType:
                _add(walk, value, walk.kinds.of_type(type(value)).name, "native")
            elif value.__closure__ and origin(value.__code__.co_filename) == USERS:
                _add(walk, value, f"function {value.__code__.co_name.strip('<>')}", "native")
            if walk.stopped_short:
                return


def _add(walk: Walk, value: Any, name: str, reason: str) -> None:
    path = walk.root(f"<{name}>", Scope(function=reason, source=reason)).because(reason)
    path.items += 1
    path.item = name
    walk.add(value, path)
    walk.finish()
