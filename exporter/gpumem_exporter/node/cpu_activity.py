"""Watches the CPU threads of GPU processes for signs of work.

The driver misses light GPU work, but some thread must launch it.

Even an idle program wakes for timers, and CUDA's own threads cost more CPU than a light server's
requests do. So each thread is judged by itself. docs/how-it-works.md has the measurements.
"""

import re
from collections.abc import Mapping, Sequence

from gpumem_exporter.model.readings import DeviceReading
from gpumem_exporter.model.snapshot import ProcessKey
from gpumem_exporter.sources.host.facts import CpuUse, Host, Thread

SAMPLE_SECONDS = 60
# A process can have hundreds of threads, and most never wake. All are read only this often.
_SURVEY_SECONDS = 1800
_MAX_FOLLOWED = 32
_MIN_WORK_SECONDS = 0.0005
_TIMER_RUN_SECONDS = 0.00012  # the CPU time of one wake-up that does nothing
_RARE_TIMER_RUN_SECONDS, _RARE_RUNS = 0.0006, 10  # rare wake-ups find the CPU's caches cold
_MAX_TIMER_RUNS_PER_SECOND = 1.8  # a faster timer costs enough to hide a request
# These poll for as long as their program lives, and launch none of its kernels.
_HOUSEKEEPERS = re.compile(
    r"cuda-EvtHandlr|cuda[0-9a-f]{8,}|gpumem-probe|jemalloc_bg_thd|ZMQbg/.*"
    r"|pt_nccl_(watchdg|heartbt)|pt_tcpstore.*|gloo_tcp_loop"
)


class ThreadWatches:
    """A ThreadWatch for each process whose GPU activity the driver reports."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._watches: dict[ProcessKey, ThreadWatch] = {}
        self.ran: set[int] = set()  # the PIDs whose threads the last update found to have run

    def update(
        self, keys: Mapping[int, ProcessKey], gpus: Sequence[DeviceReading], now: float
    ) -> None:
        """Read the threads of the processes for which the driver reports no work."""
        working = {pid for gpu in gpus for pid in gpu.activity or ()}
        watched = {
            keys[context.pid]
            for gpu in gpus
            for context in gpu.contexts or ()
            if gpu.activity is not None and not context.shares_activity and context.pid in keys
        }
        self._watches = {
            (pid, started): self._watches.get((pid, started)) or ThreadWatch(self._host, pid, now)
            for pid, started in watched
        }
        self.ran = set()
        for (pid, _), watch in self._watches.items():
            if pid in working:
                watch.skip(now)
            elif watch.ran(now):
                self.ran.add(pid)


class ThreadWatch:
    """Compares the CPU time of one process's threads from minute to minute."""

    def __init__(self, host: Host, pid: int, now: float) -> None:
        self._host, self._pid = host, pid
        self._last: CpuUse | None = None
        self._sampled_at = now
        self._surveyed_at = now
        self._followed: list[int] | None = None  # those that wake; None while all are read

    def skip(self, now: float) -> None:
        """Skip a sample, because the driver shows the process at work."""
        self._last, self._sampled_at = None, now

    def ran(self, now: float) -> bool:
        """Return whether the threads ran or are unreadable. False until a reading is due."""
        elapsed = now - self._sampled_at
        if elapsed < SAMPLE_SECONDS * 0.95:  # a scrape each minute may come a little early
            return False
        before, after = self._last, self._host.cpu_use(self._pid, self._followed)
        self._last, self._sampled_at = after, now
        if not (before and after):
            return not after
        spent = {
            tid: Thread(thread.name, thread.seconds - old.seconds, thread.runs - old.runs)
            for tid, thread in after.threads.items()
            if (old := before.threads.get(tid)) and thread.runs >= old.runs
        }
        # Threads that slept until now, and those that live for one request.
        others = after.seconds - before.seconds - sum(thread.seconds for thread in spent.values())
        if self._followed is None:
            awake = [tid for tid in spent if spent[tid].seconds]
            awake.sort(key=lambda tid: -spent[tid].seconds)
            self._followed, self._surveyed_at = awake[:_MAX_FOLLOWED], now
        elif others >= _MIN_WORK_SECONDS and now - self._surveyed_at >= _SURVEY_SECONDS:
            self._followed = None
            self._last = self._host.cpu_use(self._pid, None)
        return (
            others + sum(_work(thread, elapsed) for thread in spent.values()) >= _MIN_WORK_SECONDS
        )


def _work(spent: Thread, elapsed: float) -> float:
    """Return the CPU time that neither a library's polling nor a slow timer explains."""
    if _HOUSEKEEPERS.fullmatch(spent.name):
        return 0
    rare = min(spent.runs, _RARE_RUNS)
    timers = rare * _RARE_TIMER_RUN_SECONDS
    if spent.runs <= _MAX_TIMER_RUNS_PER_SECOND * elapsed:
        timers += (spent.runs - rare) * _TIMER_RUN_SECONDS
    return max(0, spent.seconds - timers)
