"""How much a process's threads have run. Any user may read this, and no read of it blocks.

psutil gives CPU time in ticks of 10 ms, which is longer than a small model takes for a request.
"""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress

from .facts import CpuUse, Thread

_MAX_THREADS = 1024
_SCHEDULER_CLOCK = 2  # the kernel's CPUCLOCK_SCHED
# Wake-ups are read from `status`. The count in `schedstat` includes pre-emptions, which on a busy
# node would make one long piece of work look like many short timer wake-ups.
_STATUS = re.compile(rb"Name:\t([^\n]*)\n.*\nvoluntary_ctxt_switches:\t(\d+)", re.DOTALL)


def cpu_use(pid: int, thread_ids: Collection[int] | None) -> CpuUse | None:
    """Return a process's CPU time, with that of these threads, or of all if none is named."""
    threads = {}
    try:
        if thread_ids is None:
            thread_ids = list(map(int, os.listdir(f"/proc/{pid}/task")))[:_MAX_THREADS]
        for tid in thread_ids:
            with suppress(OSError):  # it has ended, or the kernel keeps no such figures
                nanoseconds = int(_read(pid, tid, "schedstat").split()[0])
                if status := _STATUS.match(_read(pid, tid, "status")):
                    name = status[1].decode(errors="replace")
                    threads[tid] = Thread(name, nanoseconds / 1e9, int(status[2]))
        # The clock that clock_getcpuclockid(3) gives, which Python lacks.
        return CpuUse(time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK), threads)
    except OSError:
        return None


def _read(pid: int, tid: int, name: str) -> bytes:
    file = os.open(f"/proc/{pid}/task/{tid}/{name}", os.O_RDONLY)
    try:
        return os.read(file, 65536)
    finally:
        os.close(file)
