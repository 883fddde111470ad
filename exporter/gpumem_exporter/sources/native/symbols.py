"""Names native addresses in the background, through a short-lived process that runs binutils."""

import json
import queue
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import ValidationError, convert

from gpumem_exporter.model.native import Address
from gpumem_exporter.model.pools import Frame
from gpumem_exporter.plumbing.threads import try_start_thread

# Each address has one frame, or several where calls were inlined, innermost first.
Names = dict[Address, tuple[Frame, ...]]

_WORKER = Path(__file__).with_name("symbols_worker.py")
_SECONDS = 60
_MAX_INLINED = 16
_TEMPLATE_ARGUMENTS = re.compile(r"(?<!operator)<[^<>]*>")


class Trust(NamedTuple):
    """How far the files that a trace names are trusted."""

    memory_bytes: int  # that each tool may use
    is_foreign: bool  # then only files that the process has mapped are read, with no privileges


OWN_PROGRAM = Trust(4 * 2**30, is_foreign=False)
OTHERS_PROGRAM = Trust(128 * 2**20, is_foreign=True)  # within the chart's and the unit's limit


class NameRequest:
    """Addresses of one process. `names` is filled by the time that `done` is set."""

    def __init__(self, pid: int, addresses: Collection[Address]) -> None:
        self.pid, self.addresses = pid, list(addresses)
        self.names: Names = dict.fromkeys(addresses, ())
        self.done = threading.Event()


class Symbolizer:
    """Answers requests one at a time, on a thread that starts with the first."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._requests: queue.SimpleQueue[NameRequest] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.has_tools = bool(shutil.which("addr2line") and shutil.which("nm"))

    def ask(self, pid: int, addresses: Collection[Address]) -> NameRequest:
        request = NameRequest(pid, addresses)
        if self.has_tools:
            self._thread = self._thread or try_start_thread("symbols", self._answer_all)
        if self._thread:
            self._requests.put(request)
        else:
            request.done.set()
        return request

    def _answer_all(self) -> None:
        while True:
            request = self._requests.get()
            with suppress(OSError, ValueError, ValidationError, subprocess.SubprocessError):
                request.names |= self._answer(request)
            request.done.set()

    def _answer(self, request: NameRequest) -> Names:
        task = {"process": f"/proc/{request.pid}", "addresses": request.addresses}
        # Not `subprocess.run`, whose wait has no limit if the worker is stuck on a file system.
        worker = subprocess.Popen(
            [sys.executable, "-I", "-S", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            output, _ = worker.communicate(
                json.dumps(task | self._trust._asdict()).encode(), _SECONDS
            )
        finally:
            worker.kill()
        answers = convert(json.loads(output), list[list[tuple[str, int, str]]])
        return {
            address: tuple(_frame(*frame) for frame in frames[-_MAX_INLINED:])
            for address, frames in zip(request.addresses, answers, strict=True)
        }


def _frame(file: str, line: int, function: str) -> Frame:
    is_known = bool(file) and 0 < line < 2**31
    return Frame(
        file[-512:] if is_known else None, line if is_known else None, _short_name(function) or None
    )


def _short_name(function: str) -> str:
    """Return a C++ function's name without its return type, template arguments or parameters."""
    name, removed = function.replace("(anonymous namespace)::", ""), 1
    while removed:
        name, removed = _TEMPLATE_ARGUMENTS.subn("", name)
    name = re.split(r"(?<!operator)\(", name)[0]
    return re.sub(r"\A.*(?<!operator) ", "", name)[-128:]
