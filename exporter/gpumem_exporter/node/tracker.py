"""Joins the driver's reading with what is known of the processes, into one snapshot."""

import logging
import time

from gpumem_exporter.analysis.findings.follow import Findings
from gpumem_exporter.config import Config
from gpumem_exporter.model.hardware import Failure, Xid
from gpumem_exporter.model.readings import DeviceReading, Driver, TimedDriver
from gpumem_exporter.model.snapshot import Location, Snapshot, SourceStatus, StateStatus
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.kubernetes.pods import Pods

from . import state
from .allocations import AllocationTracker
from .cgroups import CgroupWatch
from .devices import DeviceTracker
from .leaks import LeakTracker
from .oom_exits import OomExits
from .probes import Probes
from .processes import ProcessTracker

log = logging.getLogger(__name__)


class Tracker:
    """Takes snapshots of the node, and owns all that is remembered from one to the next."""

    def __init__(
        self,
        driver: Driver,
        host: Host,
        accounts: Accounts,
        pods: Pods,
        config: Config,
        simulated: bool = False,
    ) -> None:
        self._driver, self._host, self._simulated = driver, host, simulated
        self._timed_driver = driver if isinstance(driver, TimedDriver) else None
        self._processes = ProcessTracker(host, accounts, pods, config)
        self.slurm_steps = self._processes.slurm_steps
        self.leaks = LeakTracker(config.growth.step_seconds, host.boot_id)
        self._probes = Probes(host)
        self._devices = DeviceTracker(host, self._processes, self._probes)
        self._cgroups = CgroupWatch(host, config.growth.step_seconds)
        self._oom_exits = OomExits(self._probes, host, self.leaks, self._cgroups, pods)
        self._dropped: int | None = 0  # None from a restore until the next snapshot
        self.state: StateStatus | None = None  # set by StateFile
        self.location = Location()  # set by Node
        self.allocations = AllocationTracker()  # Node sets its sources
        self._findings = Findings()
        self._xids: dict[tuple[str, int], Xid] = {}

    def snapshot(self, wait_seconds: float | None = None) -> Snapshot:
        """Take a snapshot. Raises StillReadingError if the driver takes over `wait_seconds`."""
        began = time.monotonic()
        if wait_seconds is not None and self._timed_driver:
            answer = self._timed_driver.read_within(wait_seconds)
        else:
            answer = self._driver.read()
        seconds = time.monotonic() - began
        self._count_xids()
        failure, reading = (answer, None) if isinstance(answer, Failure) else (None, answer)
        readings = self._devices.with_lost_gpus(reading) if reading else []

        processes = self._processes.update(readings)
        now = self._host.uptime()
        tracked = [self._processes.tracked[pid] for pid in processes]
        keys = {process.pid: process.key for process in tracked}
        on_gpus = [keys[process.pid] for process in tracked if process.cards and process.stat]
        self._probes.refresh(on_gpus, self._oom_exits.unjudged(), now)
        placements = {
            process.pid: process.identity.placement
            for process in tracked
            if process.identity and process.resident_bytes is not None
        }
        sources = (*_driver_statuses(failure, readings, seconds), *self._processes.statuses)
        snapshot = Snapshot(
            simulated=self._simulated,
            failure=failure,
            driver_version=reading.driver_version if reading else "",
            devices=self._devices.update(readings, keys, now),
            processes=processes,
            xids=tuple(self._xids.values()),
            host_memory=self._host.memory(),
            sources=(*sources, self.state.saving) if self.state else sources,
            probes_denied=self._probes.denied,
            state=self.state,
            location=self.location,
            cgroups=self._cgroups.update(processes, placements, now),
            time=self._host.wall_time(now),
            reading_age_seconds=reading.age_seconds if reading else None,
            dropped_histories=self._forget_the_ended(),
        )

        recent = self._devices.recent
        new_samples = {uuid: each.new for uuid, each in recent.items()}
        workloads = self._findings.history.workloads
        snapshot = self.leaks.update(snapshot, keys, now, new_samples, workloads)
        samples = {uuid: each.samples for uuid, each in recent.items()}
        self._oom_exits.update(snapshot, keys, placements, samples, now)
        snapshot = self.allocations.update(snapshot)._replace(
            deaths=tuple(self._oom_exits.latest), death_counts=tuple(self._oom_exits.counts.items())
        )
        return self._findings.update(snapshot, keys, now)

    def save(self) -> bytes:
        """Return the content of the state file."""
        saved = state.State(
            holders=self.leaks.holders,
            names=self._processes.first_labels(),
            deaths=tuple(self._oom_exits.latest),
            findings=self._findings.history,
            orphans=self._processes.known_orphans(),
            activity=tuple((*key, history) for key, history in self._devices.activity.items()),
        )
        return state.encode(saved, self._host.boot_id)

    def restore(self, text: bytes) -> int:
        """Load what `save` returned. Return the number of holders. Raises UnusableStateError."""
        saved = state.decode(text, self._host.boot_id, self.leaks.holders.step_seconds)
        self.leaks.holders = saved.holders
        self._processes.saved_labels = {labels.key: labels for labels in saved.names}
        self._oom_exits.latest = list(saved.deaths)
        self._findings = Findings(saved.findings)
        self._processes.saved_orphans = {orphan.key[0]: orphan for orphan in saved.orphans}
        self._devices.activity |= {(uuid, key): history for uuid, key, history in saved.activity}
        self._dropped = None
        return len(saved.holders.detectors)

    def _count_xids(self) -> None:
        for xid in self._driver.take_xids():
            before = self._xids.get((xid.uuid, xid.xid))
            times = xid.times + (before.times if before else 0)
            self._xids[xid.uuid, xid.xid] = xid._replace(times=times)

    def _forget_the_ended(self) -> int:
        """Drop ended processes' histories. Return how many of the restored ones had ended."""
        ended = self.leaks.forget_the_ended(self._processes.is_alive)
        if self._dropped is None:
            self._dropped = ended
            if ended:
                log.info("dropped the saved history of %d processes that have ended since", ended)
        return self._dropped


def _driver_statuses(
    failure: Failure | None, readings: list[DeviceReading], seconds: float
) -> list[SourceStatus]:
    if failure:
        return [SourceStatus("driver", seconds, f"can't read the driver: {failure.message}")]
    lost = [f"GPU {gpu.card.gpu} is lost ({gpu.problem})" for gpu in readings if gpu.lost]
    unlisted = [
        f"GPU {gpu.card.gpu}: {gpu.problem}" for gpu in readings if gpu.problem and not gpu.lost
    ]
    statuses = [
        SourceStatus("driver", seconds, "; ".join(lost)),
        SourceStatus("driver_processes", seconds, "; ".join(unlisted)),
    ]
    if any(
        gpu.contexts and all(context.used_bytes is None for context in gpu.contexts)
        for gpu in readings
    ):
        problem = "the driver does not say how much each process holds, as under WSL"
        statuses.append(SourceStatus("process_memory", seconds, problem))
    return statuses
