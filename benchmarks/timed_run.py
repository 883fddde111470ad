"""`timed_run.py COMMAND...` is `gpumem-exporter run`, and prints when its threads were awake."""

import json
import sys
import threading
import time
from unittest.mock import patch

from gpumem_exporter import cli
from gpumem_exporter.node import command_watcher

WAKES: list[tuple[float, float]] = []


class TimedEvent(threading.Event):
    """The watcher's threads sleep on one event, so each is awake between two of its waits."""

    def __init__(self) -> None:
        super().__init__()
        self._woke_at: dict[int, float] = {}

    def wait(self, timeout: float | None = None) -> bool:
        thread = threading.get_ident()
        if thread in self._woke_at:
            WAKES.append((self._woke_at[thread], time.monotonic()))
        is_set = super().wait(timeout)
        self._woke_at[thread] = time.monotonic()
        return is_set


if __name__ == "__main__":
    with patch.object(command_watcher, "threading", wraps=threading, Event=TimedEvent):
        status = cli.main(["run", "--", *sys.argv[1:]])
    print(json.dumps({"watchers_wakes": WAKES}))
    sys.exit(status)
