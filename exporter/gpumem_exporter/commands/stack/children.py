"""The stack's servers as child processes: started, restarted if they die, and stopped."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing.threads import start_thread

from .endpoints import Endpoint
from .lifetime import ending_with_us

_MAX_DEATHS, _WITHIN_MINUTES = 3, 10
_STOP_SECONDS = 20
# Alertmanager logs a failing webhook's whole URL, and other users may be able to read the log.
_URL = re.compile(r"""(https?://)(?:[^\s/]*@)?([^\s/?"\\]+)[^\s"\\]*""")


class KeepsDyingError(Exception):
    pass


class ServerProcess:
    """One server. Start and restart it from the main thread only: see `ending_with_us`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        endpoint: Endpoint,
        folder: Path,
        tell: Callable[[str], None],
    ) -> None:
        """`tell` is called from another thread, with each line that the server prints."""
        self.name, self._command, self._endpoint = name, command, endpoint
        self._folder, self._tell = folder, tell
        self._deaths: list[float] = []
        self.start()

    def start(self) -> None:
        try:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,  # Ctrl-C reaches only us, and we stop the servers in order
                preexec_fn=ending_with_us(),
            )
        except OSError as error:
            raise UsageError(f"can't start {self.name}: {error}") from error
        self._reader = start_thread(self.name, partial(self._relay_output, self._process))

    def _relay_output(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                without_secrets = _URL.sub(r"\1\2/...", line.rstrip())
                self._tell(f"{self.name}: {without_secrets}")

    def is_ready(self) -> bool:
        return self._endpoint.request("-/ready", timeout=2) is not None

    def how_it_ended(self) -> str | None:
        """Return None while the server runs. Otherwise wait for the last of its output."""
        status = self._process.poll()
        if status is None:
            return None
        self._reader.join(2)
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended with status {status}"

    def restart_if_dead(self) -> None:
        if not (ending := self.how_it_ended()):
            return
        now = time.monotonic()
        self._deaths = [at for at in self._deaths if now - at < 60 * _WITHIN_MINUTES] + [now]
        if len(self._deaths) >= _MAX_DEATHS:
            raise KeepsDyingError(
                f"{self.name} {ending}, and has died {_MAX_DEATHS} times in {_WITHIN_MINUTES} "
                "minutes"
            )
        self._tell(f"{self.name} {ending}. Starting it again.")
        self.start()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._process.kill()

    def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process.poll() is None:
                os.killpg(self._process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_SECONDS)
