"""Where a walk starts, in the order that gives memory to its outermost owner.

The user's globals come first, then libraries' globals that are known to hold memory, and then the
variables of each running function, from the outside in.
"""

from __future__ import annotations

import re
import sys
from _thread import get_ident
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from .arrays import HOST
from .interpreter import namespace_of
from .objects import file_of_module, instance_dict, is_users_module, variables_of
from .paths import Scope
from .sites import BACKWARD_FUNCTIONS, FRAMEWORKS, USERS, is_standard, origin
from .walk import Walk

_MOST_GLOBALS, _MOST_FRAMES = 5000, 300
_IPYTHON_NAME = re.compile(r"_+|_\d+|_i+\d*|_[iod]h|In|Out|exit|quit|get_ipython")
_MODULES, _BUILDING = "/torch/nn/modules/", ("__init__", "_apply")
_FORWARD = ("_wrapped_call_impl", "_call_impl")
_WORTH_FOLLOWING = {True: 16 * 2**20, False: 2**20}  # bytes, by whether they are on the host


class Activity(NamedTuple):
    """What PyTorch was doing on one thread."""

    phase: str = ""
    model_training: bool | None = None
    builds_model: bool = False


class Roots:
    def __init__(self) -> None:
        self._module_count = self._cells_learned = 0
        self._users: dict[str, str] = {}  # the file of each of the user's modules
        self._known: set[str] = set()
        self._frameworks: list[str] = []  # and the standard library
        self._applications: list[str] = []  # all else that is installed
        self._unsearched: list[str] = []
        self._holders: dict[tuple[str, str], None] = {}  # a library's module, and a name in it

    def list_modules(self) -> None:
        """Sorts new modules into the user's and the libraries'. Call it before the pause."""
        if "__main__" not in self._users and is_users_module("__main__"):
            # IPython and pdb replace their launcher's module with the user's.
            self._users = {"__main__": file_of_module("__main__"), **self._users}
        if len(sys.modules) == self._module_count:
            return
        self._module_count, ours = len(sys.modules), __name__.partition(".")[0]
        new = [name for name in list(sys.modules) if type(name) is str and name not in self._known]
        self._known.update(new)
        for name in new:
            if name.startswith(ours):
                continue
            if is_users_module(name):
                self._users[name] = file_of_module(name)
            else:
                is_framework = origin(file_of_module(name) or "<native>") == FRAMEWORKS
                (self._frameworks if is_framework else self._applications).append(name)

    def follow(self, walk: Walk, thread: int, trace: TracebackType | None) -> Activity:
        """Returns the activity of that thread, or of the uncaught error's `trace`."""
        walk.turn.begin()
        stacks = _stacks()
        walk.threads = len(stacks)
        while trace:
            stacks.setdefault(0, []).append(trace.tb_frame)
            thread, trace = 0, trace.tb_next
        frames = [frame for stack in stacks.values() for frame in stack]
        walk.seen.update(zip(map(id, frames), frames))
        in_backward = any(_is_in(frame, "/torch/autograd/", BACKWARD_FUNCTIONS) for frame in frames)
        _limit_autograd(walk, stacks, in_backward, failing_thread=thread)
        walk.limit_autograd = partial(_limit_again, in_backward and thread >= 0, thread)
        self._follow_globals(walk, frames)
        steps = {each: _steps(stack) for each, stack in stacks.items()}
        ranked = [
            (bool(part), is_standard(frame.f_code.co_filename), part, frame)
            for each, stack in stacks.items()
            for frame, part in zip(stack, steps[each])
        ]
        for in_step, _, part, frame in sorted(ranked, key=lambda entry: entry[:2]):
            if not (walk.is_late() or frame.f_code.co_filename.startswith("<frozen importlib")):
                walk.add_variables(frame, in_step, part or "other")
                walk.follow(share_of_time=0.4)
        for name in ("last_value", "last_traceback"):
            walk.add(vars(sys).get(name), walk.root(f"sys.{name}", Scope(in_library=True)))
        walk.has_all_roots = not walk.stopped_short
        walk.finish()
        training = {each: _note_model_call(walk, stack) for each, stack in stacks.items()}
        innermost = (steps.get(thread) or [""])[-1]
        phase = "backward" if in_backward else innermost.replace("activations", "forward")
        builds = any(_is_in(each, _MODULES, _BUILDING) for each in stacks.get(thread, ()))
        return Activity(phase, training.get(thread), builds)

    def _follow_globals(self, walk: Walk, frames: list[FrameType]) -> None:
        modules = {name: namespace_of(sys.modules.get(name)) for name in self._users}
        spaces: dict[int, tuple[str, str, dict[str, Any]]] = {}
        for name, space in modules.items():  # multiprocessing gives __main__ a second name
            spaces.setdefault(id(space), (name, self._users[name], space))
        for frame in frames:  # runpy, debuggers and profilers run a script outside sys.modules
            if origin(frame.f_code.co_filename) == USERS:
                walk.kinds.learn_code(frame.f_code)
                script = ("__main__", frame.f_code.co_filename, frame.f_globals)
                spaces.setdefault(id(frame.f_globals), script)
        walk.seen.update({address: space for address, (_, _, space) in spaces.items()})
        variables = []
        for module, file, space in spaces.values():
            if walk.is_late():
                break
            prefix = "" if module == "__main__" else f"{module.rpartition('.')[2]}."
            is_notebook = self._learn_cells(walk, space)
            for name, value in _globals(walk, space):
                if not (is_notebook and _IPYTHON_NAME.fullmatch(name)):
                    variables.append((prefix, name, Scope(file), value))
        for prefix, name, scope, value in variables:
            if name in walk.kinds.names:
                walk.add(value, walk.root(prefix + name, scope))
        walk.follow(share_of_time=0.5)
        for prefix, name, scope, value in variables:
            if name not in walk.kinds.names and id(value) not in walk.seen:
                unnamed = walk.root(f"{prefix}globals()[*]", scope)
                unnamed.items += 1
                walk.add(value, unnamed)
        main = modules.get("__main__", {})
        if type(main.get("_oh")) is dict:
            walk.add(main["_oh"], walk.root("Out", Scope()).because("notebook_output"))
        for module, name in self._holders:
            scope = Scope(file_of_module(module), in_library=True)
            value = namespace_of(sys.modules.get(module)).get(name)
            walk.add(value, walk.root(f"{module}.{name}", scope))
        walk.follow(share_of_time=0.5)

    def _learn_cells(self, walk: Walk, space: dict[str, Any]) -> bool:
        """Returns whether this is IPython's namespace, where only earlier cells' text is left."""
        cells = dict.get(space, "_ih")
        if type(cells) is not list:
            return False
        for cell in cells[self._cells_learned :][:200]:
            self._cells_learned += 1
            if type(cell) is str:
                walk.kinds.names.update(re.findall(r"(?<![\w'\"])[^\W\d]\w*", cell[:20_000]))
        return True

    def search_libraries(self, walk: Walk) -> bool:
        """Looks through more libraries' globals, for later walks. Returns whether all are done."""
        # It takes them from the end: applications before frameworks, and the newest first.
        self._unsearched = self._unsearched or self._frameworks + self._applications
        while self._unsearched and not walk.is_late():
            module = self._unsearched.pop()
            space = namespace_of(sys.modules.get(module))
            scope = Scope(source="library", in_library=True)
            for name, value in _globals(walk, space):
                before = dict(walk.found)
                walk.add(value, walk.root(f"{module}.{name}", scope))
                walk.finish()
                if len(self._holders) < 64 and any(
                    size - before.get(place, 0) >= _WORTH_FOLLOWING[place == HOST]
                    for place, size in walk.found.items()
                ):
                    self._holders[module, name] = None
                if walk.is_late():
                    break
        return not self._unsearched


def _limit_autograd(
    walk: Walk, stacks: dict[int, list[FrameType]], in_backward: bool, failing_thread: int
) -> None:
    """Keeps the walk from fields that another thread may be freeing, which would be a crash.

    PyTorch drops the GIL in the middle of `p.grad = None` and `h.detach_()`, while the field still
    points to the dying object. A backward pass frees saved tensors with no GIL at all.
    """
    names: set[str] = set()
    for thread, stack in stacks.items():
        for code in (frame.f_code for frame in stack if thread not in (0, get_ident())):
            names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
    in_backward = in_backward or "run_backward" in names
    walk.reads_graphs = not in_backward and "detach_" not in names
    if in_backward and failing_thread >= 0:  # the pass has stopped, and waits for this walk
        walk.reads_gradients = True
    else:
        walk.reads_gradients = walk.reads_graphs and names.isdisjoint(("grad", "_grad"))


def _limit_again(backward_failed: bool, failing_thread: int, walk: Walk) -> None:
    """For when other threads have run during a walk."""
    stacks = _stacks()
    frames = [frame for stack in stacks.values() for frame in stack]
    walk.seen.update(zip(map(id, frames), frames))
    in_backward = any(_is_in(frame, "/torch/autograd/", BACKWARD_FUNCTIONS) for frame in frames)
    # A pass that has begun since the failure is another thread's, and has not stopped.
    stopped_by = failing_thread if backward_failed else -1
    _limit_autograd(walk, stacks, in_backward or backward_failed, stopped_by)


def _globals(walk: Walk, space: dict[str, Any]) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in islice(dict.items(space), _MOST_GLOBALS)
        if type(name) is str and name[:2] != "__" and walk.leads_anywhere(value)
    ]


def _stacks() -> dict[int, list[FrameType]]:
    """Each thread's frames but the probe's own, outermost first. The main thread is first."""
    stacks: dict[int, list[FrameType]] = {}
    tops = sys._current_frames()
    frame: FrameType | None
    while tops:  # which also drops this function's own frame
        thread, frame = tops.popitem()
        stack = stacks[thread] = []
        while frame:
            if not _is_ours(frame):
                stack.append(frame)
            frame = frame.f_back
        stack.reverse()
        del stack[_MOST_FRAMES:]
    return stacks


def _is_ours(frame: FrameType) -> bool:
    package = dict.get(frame.f_globals, "__package__")
    return type(package) is str and package == __package__


def _is_in(frame: FrameType, folder: str, functions: tuple[str, ...]) -> bool:
    return frame.f_code.co_name in functions and folder in frame.f_code.co_filename


def _steps(stack: list[FrameType]) -> list[str]:
    """For each frame, the part that its temporaries belong to. Empty outside a training step."""
    parts, part = [], ""
    for frame in stack:
        if _is_in(frame, _MODULES, _FORWARD):
            part = "activations"
        elif "/torch/optim/" in frame.f_code.co_filename:
            part = "optimizer"
        parts.append(part)
    return parts


def _note_model_call(walk: Walk, stack: list[FrameType]) -> bool | None:
    """Marks the outermost module's arguments. Returns whether that module is in training mode."""
    for frame in stack:
        if _is_in(frame, _MODULES, _FORWARD):
            with suppress(Exception):
                variables = dict(variables_of(frame))
                if type(variables["args"]) is tuple and type(variables["kwargs"]) is dict:
                    walk.mark_fed_to_model([*variables["args"], *variables["kwargs"].values()])
                return dict.get(instance_dict(variables["self"]), "training") is True
    return None
