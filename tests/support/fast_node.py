"""The real tracker on real processes, with a clock that a test moves a minute at a time."""

import psutil

from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.config import Config
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.readings import Context, DeviceReading, Reading
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.blocking import TimeLimitedReader
from gpumem_exporter.sources.host.cgroup import parse_cgroup
from gpumem_exporter.sources.host.procfs import Procfs, _credentials

GIB = 2**30


class _Host(Procfs):
    def __init__(self):
        super().__init__()
        self.skipped, self.cgroups, self.looks = 0, {}, []
        self.credentials = TimeLimitedReader(self.credentials_of, timeout=0.4)
        self._own_pids = {it.pid for it in (psutil.Process(), *psutil.Process().parents())}

    def pids(self):
        """This test's processes. The orphans and containers of other suites would sway verdicts."""
        self._own_pids |= {child.pid for child in psutil.Process().children(recursive=True)}
        return {pid: inode for pid, inode in super().pids().items() if pid in self._own_pids}

    def uptime(self):
        return super().uptime() + self.skipped

    def credentials_of(self, pid):
        return _credentials(pid)._replace(placement=parse_cgroup(self.cgroups.get(pid, "0::/")))

    def cpu_use(self, pid, thread_ids):
        self.looks.append((pid, thread_ids))
        return super().cpu_use(pid, thread_ids)


class _NoNames:
    """Neither accounts nor pods."""

    seconds = 0

    def names(self, uids):
        return {}

    def problem(self):
        return ""

    def status(self, needed):
        return None


class FastNode:
    """It is its own driver: `held` has bytes by PID, and `busy` the PIDs that it sees at work."""

    def __init__(self):
        self.host, self.held, self.busy = _Host(), {}, set()
        self._tracker = Tracker(self, self.host, _NoNames(), _NoNames(), Config())
        self.snapshot = None

    def read(self):
        used = sum(self.held.values())
        device = DeviceReading(
            Card(0, "GPU-fast"),
            memory=Memory(80 * GIB, used, 80 * GIB - used, 0),
            contexts=tuple(Context(*pair) for pair in self.held.items()),
            activity=dict.fromkeys(self.busy, 60),
        )
        return Reading("fast", (device,))

    def take_xids(self):
        return []

    def wait(self, minutes):
        """Takes a snapshot each minute. Returns the last one's rows by PID."""
        for _ in range(minutes):
            self.snapshot = self._tracker.snapshot()
            if self.held.keys() - self.snapshot.processes.keys():  # a read timed out, under load
                self.snapshot = self._tracker.snapshot()
            self.host.skipped += 60
        return {row.holding.pid: row for row in judge(self.snapshot)[0].rows}
