"""The probe as a visitor: it starts late, walks at an even beat, and undoes what it changed."""

from __future__ import annotations

import atexit
import fcntl
import gc
import os
import sys
from _thread import get_ident
from collections.abc import Mapping
from contextlib import ExitStack
from time import monotonic
from typing import Any

from ..agent.arrays import Place
from ..agent.framework import Framework, is_being_imported
from ..agent.interpreter import COLLECTOR, harmless, unobserved
from ..agent.pace import MIB, Allowance, Pace
from ..agent.record_file import RecordFile
from ..agent.retainers import RetainerHistory, Series
from ..agent.sampler import FRAMEWORK_OF, Probe
from ..agent.schedule import Schedule
from ..agent.thread import ProbeThread
from ..agent.torch import Torch

_PACE = Pace(0.05, 0.085, 0.25, 0.5, MIB, eager=True, sampling_share=0.03)
_SHARE_FOR_WALKS = 0.05  # of the program's time


class _Mailbox(RecordFile):
    """The record is at the start of the mailbox, where only `inspect` looks for it."""

    def __init__(self, file: int) -> None:
        self._sequence, self._file, self._identity = 0, file, os.fstat(file)

    def _open(self) -> None:
        raise OSError("the program closed the record")

    def is_read(self) -> bool:
        """`inspect` holds a lock on it, which the kernel drops however `inspect` ends."""
        try:
            if self._is_ours():
                fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


class _EvenSchedule(Schedule):
    """A visit is short, so it does not wait for memory to rise, and may take more of the time."""

    def __init__(self) -> None:
        super().__init__(_PACE)
        self.searching = Allowance(1, 0.01)
        self._due_at = 0.0

    def is_due(self, levels: Mapping[tuple[Place, str], int]) -> bool:
        return monotonic() >= self._due_at

    def walked(
        self, levels: Mapping[tuple[Place, str], int], seconds: float, search_seconds: float
    ) -> None:
        self.searching.spend(search_seconds)
        self._due_at = monotonic() + max(_PACE.walk_seconds, seconds / _SHARE_FOR_WALKS)


class _WholeHistory(RetainerHistory):
    def top(self) -> list[Series]:
        """Adds the largest neighbours of what is named, such as the model beside a leaking list."""
        chosen = super().top()
        on_gpu = {key: each for (key, memory), each in self.series.items() if memory == "gpu"}
        named = {each.key for each in chosen if each.memory == "gpu"}
        above = set()
        for key in named:
            while (parent := on_gpu[key].parent) and parent in on_gpu:
                above.add(key := parent)
        beside = [
            each
            for key, each in on_gpu.items()
            if each.parent in above - named and key not in above | named and each.bytes.value
        ]
        beside.sort(key=lambda each: -each.bytes.value)
        return [*chosen[: len(named)], *beside[:4], *chosen[len(named) :]]


def _has_started(name: str, module: Any) -> bool:
    """Whether a framework can be read. Turning on PyTorch's history would start CUDA."""
    try:
        return not is_being_imported(module) and (name != "torch" or module.cuda.is_initialized())
    except AttributeError:  # the program's own module of that name
        return False


class Visit(Probe):
    """It watches for no failed allocation, since PyTorch's observers can't be removed again."""

    def __init__(self, mailbox: int) -> None:
        self._mailbox, self._undo = _Mailbox(mailbox), ExitStack()
        self._adopted: set[str] = set()
        super().__init__(_PACE)
        self._walking._schedule = _EvenSchedule()
        self._walking._walker.history = _WholeHistory()
        self._expects_pools = True
        self._at_exit = unobserved(harmless(self._finish))

    def _open_record(self) -> RecordFile:
        return self._mailbox

    def stay(self) -> None:
        """Sample on the calling thread, until `inspect` or the program ends."""
        if any(type(hook).__module__.endswith("gpumem_probe") for hook in sys.meta_path):
            raise RuntimeError("it has a probe, whose record can't be found")
        with self._undo as undo:
            undo.callback(self._give_back_collector, gc.get_threshold, gc.set_threshold)
            COLLECTOR.__init__()  # type: ignore[misc]  # reads the thresholds as they are now
            COLLECTOR.install()
            next(COLLECTOR.postponing())
            undo.callback(self._stop_watching_imports)
            sys.meta_path.insert(0, self)
            undo.callback(atexit.unregister, self._at_exit)
            self._finish_at_exit()
            self._thread = ProbeThread(self._step, self._stop_recording)
            unobserved(self._thread.run)()

    def _finish_at_exit(self) -> None:
        atexit.register(self._at_exit)

    @staticmethod
    def _give_back_collector(get_threshold: Any, set_threshold: Any) -> None:
        thresholds = gc.get_threshold()
        gc.get_threshold, gc.set_threshold = get_threshold, set_threshold
        gc.set_threshold(*thresholds)

    def _stop_watching_imports(self) -> None:
        # A new list, since a removal would make an import on another thread skip a finder.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        """Only keeps the visit's own thread from importing a part of a framework."""
        if get_ident() == self.thread and name.partition(".")[0] in FRAMEWORK_OF:
            super().find_spec(name)

    def _step(self) -> float | None:
        if not self._mailbox.is_read():
            return None
        for name in FRAMEWORK_OF.keys() - self._adopted:
            if (module := sys.modules.get(name)) and _has_started(name, module):
                self._adopted.add(name)
                self._frameworks = [*self._frameworks, self._adopt(name, module)]
        pause = super()._step()
        return pause and min(pause, 1)

    def _adopt(self, name: str, module: Any) -> Framework:
        framework = FRAMEWORK_OF[name](module, self)
        if isinstance(framework, Torch):
            self._undo.callback(framework.stop_watching_switches)
            framework.watch_switches()
        elif name == "cupy":
            framework.has_sites = False  # each thread would have to add the hook for itself
        return framework

    def before_fork(self) -> None:
        """Waits until the visit is outside any framework, whose locks the child would inherit."""
        if self._lock.acquire(timeout=self._FORK_WAIT_SECONDS):
            self._forking[get_ident()] = False

    def after_fork_in_parent(self) -> None:
        self._after_fork_in_parent()

    def after_fork_in_child(self) -> None:
        self._thread, self._ending = None, "exited"
        self._mailbox.close()
        self._undo.close()
