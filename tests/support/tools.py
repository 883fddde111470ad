"""Where the repository and its fetched tools are, and small helpers for real servers."""

import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # loopback needs no proxy
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def tool(name):
    """A missing tool is a failure, never a skip. $GPUMEM_TOOLS can hold other versions."""
    folders = (os.environ.get("GPUMEM_TOOLS"), str(ROOT / ".tools/bin"), os.environ["PATH"])
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    assert found, f"{name} is not in .tools/bin or on PATH: see docs/development.md"
    return found


def seconds_in(duration):
    """Of a Prometheus duration, such as 1h30m."""
    return sum(int(n) * _SECONDS[unit] for n, unit in re.findall(r"(\d+)([dhms])", duration))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, timeout=30, interval=0.05):
    """Return condition()'s first true result. A server that is not listening yet is a "no"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except OSError as error:
            result = error
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(interval)


@contextmanager
def running(command, **popen_options):
    process = subprocess.Popen([str(word) for word in command], **popen_options)
    with process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
