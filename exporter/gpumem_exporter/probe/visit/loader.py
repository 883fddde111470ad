"""Loads the probe's modules into a running program, and makes one visit.

Other threads may be importing meanwhile, so unlike startup/gpumem_probe.py it sets nothing aside
in sys.modules. The modules stay loaded for the next visit, under one name there.
"""

import builtins
import gc
import os
import sys
from _frozen_importlib_external import PathFinder
from _thread import allocate_lock
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_PACKAGE = "gpumem_probe_visit"
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_NEVER = 2**31 - 1
_WAIT_SECONDS = 2  # for the last visit to notice that its `inspect` has gone


class _Resident(ModuleType):
    """What stays between visits."""

    def __init__(self) -> None:
        super().__init__(_PACKAGE)
        self.lock = allocate_lock()
        self.visit: Any = None
        self._sources: Mapping[str, str] = {}
        self._modules: dict[str, ModuleType] = {}
        self._thresholds: tuple[int, ...] = ()  # the program's, while modules load
        # These can't be unregistered, so all visits share them.
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._after_fork_in_parent,
            after_in_child=self._after_fork_in_child,
        )

    def _before_fork(self) -> None:
        if visit := self.visit:
            visit.before_fork()

    def _after_fork_in_parent(self) -> None:
        if visit := self.visit:
            visit.after_fork_in_parent()

    def _after_fork_in_child(self) -> None:
        visit, self.visit, self.lock = self.visit, None, allocate_lock()
        self._resume_collection()
        if visit:
            visit.after_fork_in_child()

    def load(self, sources: Mapping[str, str]) -> Any:
        """Return visit.py. No garbage is collected meanwhile: finalizers would run here."""
        if sources != self._sources:
            self._sources, self._modules = sources, {}
        self._thresholds = gc.get_threshold()
        gc.set_threshold(_NEVER)
        try:
            return self._module("visit")
        finally:
            self._resume_collection()

    def _resume_collection(self) -> None:
        if self._thresholds and gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(*self._thresholds)
        self._thresholds = ()

    def _module(self, name: str) -> ModuleType:
        if name not in self._modules:
            module = ModuleType(f"{_PACKAGE}.{name}")
            own_builtins = {**vars(builtins), "__import__": self._import}
            vars(module).update(__package__=_PACKAGE, __builtins__=own_builtins)
            exec(compile(self._sources[name], f"<gpumem-probe {name}>", "exec"), vars(module))
            self._modules[name] = module
        return self._modules[name]

    def _import(
        self, name: str, _globals: Any = None, _locals: Any = None, names: Any = (), level: int = 0
    ) -> ModuleType:
        if level:
            return self._module(name.rpartition(".")[2])
        if _globals and _globals.get("__name__", "").rpartition(".")[2] not in self._modules:
            _refuse_shadowing(name.partition(".")[0])
        return __import__(name, {}, {}, names)


def _refuse_shadowing(name: str) -> None:
    """Importing a file of the program's, such as its own signal.py, would run it."""
    if name in sys.builtin_module_names:
        return
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        file = getattr(PathFinder.find_spec(name), "origin", None)
    homes = (_STANDARD_LIBRARY, os.path.join(sys.base_exec_prefix, "lib"))
    if file and not file.startswith(homes):
        raise ImportError(f"its {file} hides the standard module of that name")


def enter(mailbox: int, reply_at: int, sources: Mapping[str, str]) -> None:
    """Make a visit. If that fails, write why at `reply_at`."""
    try:
        resident: Any = sys.modules.get(_PACKAGE) or sys.modules.setdefault(_PACKAGE, _Resident())
        if not resident.lock.acquire(timeout=_WAIT_SECONDS):
            raise RuntimeError("another `inspect` is looking at it")
        try:
            resident.visit = resident.load(sources).Visit(mailbox)
            resident.visit.stay()
        finally:
            resident.visit = None
            resident.lock.release()
    except Exception as error:
        reason = str(error) if type(error) in (RuntimeError, ImportError) else repr(error)
        os.pwrite(mailbox, reason[:300].encode(errors="replace"), reply_at)
