"""Whether a process is already exiting, or is only paused by a debugger."""

import os
import signal
from pathlib import Path

_PF_EXITING = 0x4


def is_exiting(pid: int) -> bool:
    """Return whether SIGKILL is pending or all threads are exiting, which can take minutes."""
    try:
        pending = _status(pid, "ShdPnd")
        if int(pending, 16) >> (signal.SIGKILL - 1) & 1:
            return True
        threads = os.listdir(f"/proc/{pid}/task")
        return all(_flags(pid, thread) & _PF_EXITING for thread in threads)
    except (FileNotFoundError, ProcessLookupError):
        return True


def is_traced(pid: int) -> bool:
    """Return whether a debugger is attached."""
    try:
        return _status(pid, "TracerPid") != "0"
    except (FileNotFoundError, ProcessLookupError):
        return False


# psutil reports neither pending signals, nor the tracer, nor a thread's flags.
def _status(pid: int, field: str) -> str:
    text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    return text.partition(f"\n{field}:")[2].partition("\n")[0].strip() or "0"


def _flags(pid: int, thread: str) -> int:
    stat = Path(f"/proc/{pid}/task/{thread}/stat").read_bytes()
    return int(stat.rpartition(b")")[2].split()[6])
