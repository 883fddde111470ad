"""The real tracker on the demo's simulated node, with processes and faults that a test writes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from gpumem_exporter.commands.demo import scenario, sources
from gpumem_exporter.commands.demo.processes import DAY, TRAINING, SimulatedProcess, in_job
from gpumem_exporter.commands.demo.processes import step_daemon as daemon
from gpumem_exporter.config import Config
from gpumem_exporter.model.hardware import Failure, Xid
from gpumem_exporter.model.probe_record import Record
from gpumem_exporter.model.readings import DeviceReading
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.accounts import Accounts


class Script(NamedTuple):
    """Times are in minutes. The demo's healthy jobs run on GPUs 6 and 7 of the 16."""

    processes: Sequence[SimulatedProcess] = ()
    spare: Collection[tuple[int, int]] = ()  # (GPU, PID) of contexts on which nothing runs
    pools: Mapping[int, Callable] = {}  # by PID: its probe's pool, at its age
    xids: Collection[tuple[float, int, int]] = ()  # (minute, GPU, number)
    lost: Mapping[int, float] = {}  # by GPU: from when
    driver_is_down: Callable = lambda minute: False
    edit: Callable = lambda minute, reading: reading  # changes what the driver says of a GPU


def job(job_id, *ranks, start=-DAY, uid=TRAINING):
    """Return a Slurm job's processes. Each rank is a dict of fields; its PID is 10 * ID + N."""
    step = daemon(10 * job_id, job_id, start)
    first = SimulatedProcess(0, "python", in_job(uid, job_id, "train"), start, program="train.py")
    first = first._replace(parent=step.pid, session=step.pid, gpu_mib=lambda age: 30000)
    return [step, *(first._replace(pid=step.pid + n, **rank) for n, rank in enumerate(ranks, 1))]


class _Driver(sources.SimulatedDriver):
    def __init__(self, node, clock, script):
        super().__init__(node, clock)
        self._script = script

    def read(self):
        since, reading = self._read_at, super().read()
        now, script = self._node.minute, self._script
        self._xids += [
            Xid(gpu, self._card(gpu).uuid, number, 1, self._node.wall_time(minute))
            for minute, gpu, number in script.xids
            if since is not None and since < minute <= now
        ]
        if script.driver_is_down(now):
            return Failure("timeout", "it hangs")
        devices = (script.edit(now, self._as_scripted(each, now)) for each in reading.devices)
        return reading._replace(devices=tuple(devices))

    def _card(self, gpu):
        return super()._card(gpu)._replace(uuid=f"GPU-scripted-{gpu}")

    def _as_scripted(self, reading, now):
        gpu, script = reading.card.gpu, self._script
        if now >= script.lost.get(gpu, float("inf")):
            return DeviceReading(reading.card, lost=True, problem="it has fallen off the bus")
        working = {pid: s for pid, s in reading.activity.items() if (gpu, pid) not in script.spare}
        if reading.activity and not working:
            reading = reading._replace(utilization=0, memory_utilization=0, power_watts=70)
        return reading._replace(activity=working)


class _Probe(NamedTuple):
    read: Callable
    close: Callable = lambda: None


class _Host(sources.SimulatedHost):
    def __init__(self, node, script):
        super().__init__(node)
        self._script = script

    def probes(self, pids):
        def probe(process, pool):
            node = self._node
            return _Probe(lambda: Record(60 * node.minute, pools=(pool(node.age(process)),)))

        pools = self._script.pools
        scripted = (each for each in self._alive(pids) if each.pid in pools)
        return super().probes(pids) | {each.pid: probe(each, pools[each.pid]) for each in scripted}


class ScriptedNode:
    """`began` is the Unix time of minute 0."""

    def __init__(self, script, began=1e9):
        self._script, self._began, self._minute = script, began, None
        self.tracker = self._start()

    def _start(self):
        node = sources.SimulatedNode(scenario.ON_EXTRA_CARDS, self._began, speed=1)
        node._incidents = [scenario.healthy, lambda run: self._script.processes]
        driver = _Driver(node, lambda: self._minute, self._script)
        host, accounts = _Host(node, self._script), Accounts(scenario.ACCOUNTS.__getitem__)
        tracker = Tracker(driver, host, accounts, sources.SimulatedPods(node), Config(), True)
        tracker.allocations.sources = [sources.SimulatedAllocations(node)]
        return tracker

    def snapshot_at(self, minute):
        self._minute = minute
        return self.tracker.snapshot()

    def play_until(self, minute):
        """Take a snapshot each minute, from minute 0 or the last one, and return the latest."""
        first = 0 if self._minute is None else int(self._minute) + 1
        return [self.snapshot_at(each) for each in range(first, minute + 1)][-1]

    def restart(self):
        saved, self.tracker = self.tracker.save(), self._start()
        self.tracker.restore(saved)
