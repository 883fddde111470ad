"""`gpumem-exporter inspect`: give `run`'s account of a process that is already running."""

import os
import sys
import time
from argparse import Namespace
from contextlib import ExitStack, closing, suppress

from gpumem_exporter.analysis.account.history import RunHistory
from gpumem_exporter.analysis.account.inspection import ReadBy, judge_inspection
from gpumem_exporter.analysis.account.records import Account
from gpumem_exporter.config import DriverConfig
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.hardware import Failure
from gpumem_exporter.render.account import output
from gpumem_exporter.sources.nvml.client import WorkerDriver
from gpumem_exporter.sources.probe.reader import RecordReader, open_record

from .entry import visiting
from .interpreter import NotPythonError, find_interpreter
from .target import InspectedProcess
from .watcher import ProcessWatcher

_FIRST_READING_SECONDS = 5  # how long even --seconds 0 waits for the driver


def run(options: Namespace) -> int:
    output.check_files(options.json, options.html)
    with closing(InspectedProcess(options.pid)) as target:
        try:
            account = _inspect(target, options)
        except OSError as error:
            if not target.is_alive():
                raise UsageError(f"PID {target.pid} ended before it could be inspected.") from error
            if isinstance(error, PermissionError):
                raise target.denied() from error
            raise UsageError(f"PID {target.pid} can't be inspected: {error}.") from error
    return 0 if output.write(account, options.json, options.html, stream=1) else 2


def _inspect(target: InspectedProcess, options: Namespace) -> Account:
    target.check_identity(options.started)
    _check_use_of_gpu(target)
    command = target.read("cmdline").rstrip("\0").split("\0")
    folder = os.readlink(f"{target.folder}/cwd")
    with ExitStack() as visit:
        reader, read_by = _record_of(target, options.timeout, visit)
        if sys.stderr and sys.stderr.isatty() and options.seconds:
            print(f"Watching for {options.seconds:g} s. Ctrl-C ends that early.", file=sys.stderr)
        history = RunHistory(time.monotonic())
        watcher = ProcessWatcher(target, reader, history)
        with suppress(KeyboardInterrupt):
            _wait(target, history, options.seconds)
        now = time.monotonic()
        watcher.stop()
    return judge_inspection(history, target.pid, command, read_by, now)._replace(folder=folder)


def _check_use_of_gpu(target: InspectedProcess) -> None:
    """Refuse a process that surely uses no GPU: it is not the one that was meant."""
    with closing(WorkerDriver(DriverConfig())) as driver:
        reading = driver.read()
    if isinstance(reading, Failure) or any(each.contexts is None for each in reading.devices):
        return
    listed = {context.pid for device in reading.devices for context in device.contexts or ()}
    # In a container, the driver may list it under another PID.
    if target.pid not in listed and "/libcuda.so" not in target.read("maps"):
        raise UsageError(
            f"PID {target.pid} ({target.describe()}) holds no GPU memory. If an alert named it, "
            "that process has ended and its PID has been reused. `gpumem-exporter who` lists the "
            "holders."
        )


def _record_of(
    target: InspectedProcess, timeout: float, visit: ExitStack
) -> tuple[RecordReader | None, ReadBy]:
    """Return the process's record. It is entered only if it is Python and has no probe."""
    if reader := open_record(target.pid):
        target.check_running()
        return visit.enter_context(closing(reader)), ReadBy.OWN_PROBE
    try:
        interpreter = find_interpreter(target)
    except NotPythonError:
        return None, ReadBy.DRIVER_ALONE
    target.check_running()
    return visit.enter_context(visiting(target, interpreter, timeout)), ReadBy.VISIT


def _wait(target: InspectedProcess, history: RunHistory, seconds: float) -> None:
    while target.is_alive():
        time.sleep(0.1)
        has_reading = history.cards or history.driver_problem
        least = 0.3 if has_reading else _FIRST_READING_SECONDS
        if time.monotonic() - history.started_at >= max(seconds, least):
            return
