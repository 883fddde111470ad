"""Starts background threads. The kernel refuses one when the process is at its limit on tasks."""

import threading
from collections.abc import Callable

from gpumem_exporter.model.errors import UsageError


def try_start_thread(name: str, target: Callable[[], object]) -> threading.Thread | None:
    """Run `target` on a daemon thread. Return None if no thread can be started."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Run `target` on a daemon thread that the command can't do without. Call it at start-up."""
    if thread := try_start_thread(name, target):
        return thread
    raise UsageError(
        f"can't start the thread {name!r}: raise the limit on tasks (TasksMax, `ulimit -u`)"
    )
