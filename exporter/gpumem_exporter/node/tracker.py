"""Joins the driver's reading with what is known of the processes, into one snapshot."""

import logging
import time
from collections import deque

from gpumem_exporter.analysis.activity import ActivityHistory
from gpumem_exporter.analysis.findings.follow import Findings
from gpumem_exporter.config import Config
from gpumem_exporter.model.hardware import Card, Failure, MemorySample, Xid
from gpumem_exporter.model.readings import (
    MAX_SAMPLES,
    Context,
    DeviceReading,
    Driver,
    Reading,
    TimedDriver,
)
from gpumem_exporter.model.snapshot import (
    Device,
    Location,
    Process,
    ProcessKey,
    Snapshot,
    SourceStatus,
    StateStatus,
)
from gpumem_exporter.sources.host.accounts import Accounts
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.kubernetes.pods import Pods

from . import state
from .allocations import AllocationTracker
from .cgroups import CgroupWatch
from .cpu_activity import ThreadWatches
from .leaks import LeakTracker
from .oom_exits import OomExits
from .probes import Probes
from .processes import ProcessTracker, TrackedProcess

log = logging.getLogger(__name__)

# What the driver keeps for itself without charging anyone: 181 MiB was seen at 32 processes.
_USUAL_OVERHEAD = 512 * 2**20
_OVERHEAD_PER_PROCESS = 8 * 2**20
_USUAL_RESERVE = 2**30  # old drivers count their own reserve as used
# Twice the longest scrape interval, so that every scraper sees every peak.
_RECENT_SECONDS = 120

_Histories = dict[tuple[Card, TrackedProcess], ActivityHistory]


class _RecentSamples:
    """The last two minutes of one device's memory, which the driver's worker reads every second."""

    def __init__(self) -> None:
        self.samples: deque[MemorySample] = deque(maxlen=2 * MAX_SAMPLES)
        self.new: list[MemorySample] = []  # those since the previous reading

    def add(self, reading: DeviceReading, now: float) -> None:
        self.new = [MemorySample(now - ago, memory, used) for ago, memory, used in reading.samples]
        self.samples.extend(self.new)
        if reading.contexts is not None:
            used = {context.pid: context.used_bytes for context in reading.contexts}
            last = self.samples[-1] if self.samples else None
            if not last or (last.memory, last.used_bytes) != (reading.memory, used):
                self.samples.append(MemorySample(now, reading.memory, used))
        while len(self.samples) > 1 and self.samples[1].time < now - _RECENT_SECONDS:
            self.samples.popleft()

    def peak_of(self, pid: int) -> int | None:
        return max(filter(None, (each.used_bytes.get(pid) for each in self.samples)), default=None)

    def device_peak(self) -> int | None:
        return max((sample.memory.used for sample in self.samples if sample.memory), default=None)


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
        self._processes = ProcessTracker(host, accounts, pods, config)
        self.slurm_steps = self._processes.slurm_steps
        self.leaks = LeakTracker(config.growth.step_seconds, host.boot_id)
        self._probes = Probes(host)
        self._threads = ThreadWatches(host)
        self._cgroups = CgroupWatch(host, config.growth.step_seconds)
        self._oom_exits = OomExits(self._probes, host, self.leaks, self._cgroups, pods)
        self._recent: dict[str, _RecentSamples] = {}  # by UUID
        self._dropped: int | None = 0  # None from a restore until the next snapshot
        self.state: StateStatus | None = None  # set by StateFile
        self.location = Location()  # set by Node
        self.allocations = AllocationTracker()  # Node sets its sources
        self._histories: _Histories = {}
        self._saved_histories: dict[tuple[str, ProcessKey], ActivityHistory] = {}  # by UUID
        self._findings = Findings()
        self._xids: dict[tuple[str, int], Xid] = {}
        self._cards: dict[str, Card] = {}  # whole GPUs by UUID, to notice when one vanishes
        self._much_unattributed: set[Card] = set()

    def snapshot(self, wait_seconds: float | None = None) -> Snapshot:
        """Take a snapshot. Raises StillReadingError if the driver takes over `wait_seconds`."""
        began = time.monotonic()
        if wait_seconds is not None and isinstance(self._driver, TimedDriver):
            answer = self._driver.read_within(wait_seconds)
        else:
            answer = self._driver.read()
        seconds = time.monotonic() - began
        self._count_xids()
        failure = answer if isinstance(answer, Failure) else None
        readings = self._with_lost_gpus(answer) if isinstance(answer, Reading) else []

        charged: dict[int, list[Card]] = {}
        for reading in readings:
            for context in reading.contexts or ():
                charged.setdefault(context.pid, []).append(reading.card)
        readable = {reading.card.gpu for reading in readings if reading.contexts is not None}
        contexts = (context for reading in readings for context in reading.contexts or ())
        mps_clients = {context.pid for context in contexts if context.shares_activity}
        processes = self._processes.update(charged, readable, mps_clients)

        now, tracked = self._host.uptime(), self._processes.tracked
        keys = {pid: tracked[pid].key for pid in processes}
        alive = [keys[pid] for pid in charged if pid in keys and tracked[pid].stat]
        self._probes.refresh(alive, self._oom_exits.unjudged(), now)
        self._threads.update(keys, readings, now)
        for reading in readings:
            self._recent.setdefault(reading.card.uuid, _RecentSamples()).add(reading, now)

        earlier = self._histories
        self._histories = {
            (card, process): history
            for (card, process), history in earlier.items()
            if card.gpu not in readable and process.pid in self._processes.tracked
        }
        for (_, process), history in self._histories.items():
            history.record(process.pid, None, None, self._host.uptime())
        devices = tuple(self._device(reading, processes, earlier) for reading in readings)
        self._saved_histories = {
            (uuid, key): history
            for (uuid, key), history in self._saved_histories.items()
            if self._processes.is_alive(key)
        }
        self._much_unattributed = {device.card for device in devices if device.much_unattributed}
        sources = (*_driver_statuses(failure, readings, seconds), *self._processes.statuses)
        placements = {
            pid: identity.placement
            for pid, process in processes.items()
            if (identity := tracked[pid].identity) and process.host_memory_bytes is not None
        }
        snapshot = Snapshot(
            simulated=self._simulated,
            failure=failure,
            driver_version=answer.driver_version if isinstance(answer, Reading) else "",
            devices=devices,
            processes=processes,
            xids=tuple(self._xids.values()),
            host_memory=self._host.memory(),
            sources=(*sources, self.state.saving) if self.state else sources,
            probes_denied=self._probes.denied,
            state=self.state,
            location=self.location,
            cgroups=self._cgroups.update(processes, placements, now),
            time=self._host.wall_time(now),
            reading_age_seconds=answer.age_seconds if isinstance(answer, Reading) else None,
        )
        ended = self.leaks.forget_the_ended(self._processes.is_alive)
        if self._dropped is None:
            self._dropped = ended
            if ended:
                log.info("dropped the saved history of %d processes that have ended since", ended)
        new_samples = {
            reading.card.uuid: self._recent[reading.card.uuid].new for reading in readings
        }
        workloads = self._findings.history.workloads
        snapshot = self.leaks.update(snapshot, keys, now, new_samples, workloads)
        samples = {uuid: recent.samples for uuid, recent in self._recent.items()}
        self._oom_exits.update(snapshot, keys, placements, samples, now)
        snapshot = self.allocations.update(snapshot)._replace(
            deaths=tuple(self._oom_exits.latest),
            death_counts=tuple(self._oom_exits.counts.items()),
            dropped_histories=self._dropped,
        )
        return self._findings.update(snapshot, keys, now)

    def save(self) -> bytes:
        """Return the content of the state file."""
        activity = self._saved_histories | {
            (card.uuid, process.key): history
            for (card, process), history in self._histories.items()
        }
        saved = state.State(
            holders=self.leaks.holders,
            names=self._processes.first_labels(),
            deaths=tuple(self._oom_exits.latest),
            findings=self._findings.history,
            orphans=self._processes.known_orphans(),
            activity=tuple((*key, history) for key, history in activity.items()),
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
        self._saved_histories = {(uuid, key): history for uuid, key, history in saved.activity}
        self._dropped = None
        return len(saved.holders.detectors)

    def _count_xids(self) -> None:
        for xid in self._driver.take_xids():
            before = self._xids.get((xid.uuid, xid.xid))
            times = xid.times + (before.times if before else 0)
            self._xids[xid.uuid, xid.xid] = xid._replace(times=times)

    def _with_lost_gpus(self, reading: Reading) -> list[DeviceReading]:
        """Add the GPUs that were seen before. A restarted worker can't name or count a lost one."""
        named = [device for device in reading.devices if device.card.uuid]
        self._cards |= {each.card.uuid: each.card for each in named if not each.card.parent_uuid}
        missing = self._cards.keys() - {device.card.uuid for device in named}
        lost = [
            DeviceReading(self._cards[uuid], lost=True, problem="the driver no longer has it")
            for uuid in sorted(missing)
        ]
        known = {device.card.gpu for device in lost}
        nameless = [
            device
            for device in reading.devices
            if not device.card.uuid and device.card.gpu not in known
        ]
        return sorted([*named, *lost, *nameless], key=lambda device: device.card.gpu)

    def _device(
        self, reading: DeviceReading, processes: dict[int, Process], earlier: _Histories
    ) -> Device:
        card, memory, contexts = reading.card, reading.memory, reading.contexts
        device = Device(
            card,
            up=not reading.lost,
            partitioned=reading.partitioned,
            memory=memory,
            peak_bytes=self._recent[card.uuid].device_peak() if memory else None,
            utilization=reading.utilization,
            memory_utilization=reading.memory_utilization,
            instance=reading.instance,
            power_watts=reading.power_watts,
            power_limit_watts=reading.power_limit_watts,
        )
        if contexts is None:
            return device
        now = self._host.uptime()
        holdings, blind = [], False
        for pid, used, shares_activity in contexts:
            if pid in processes:
                process = self._processes.tracked[pid]
                key = process.key
                saved = self._saved_histories.pop((card.uuid, key), None)
                history = saved or earlier.get((card, process)) or ActivityHistory()
                self._histories[card, process] = history
                activity = None if shares_activity or process.dead else reading.activity
                peak = self._recent[card.uuid].peak_of(pid)
                pools = self._probes.pools(key, card.uuid, len(process.cards) == 1, used)
                holding = history.record(pid, used, activity, now, pools, pid in self._threads.ran)
                retainers = self._probes.retainers(key, card.uuid, used)
                sites = self._probes.native.sites(key, card.uuid, used)
                holdings.append(
                    holding._replace(
                        peak_bytes=peak, pools=pools, retainers=retainers, native_sites=sites
                    )
                )
                blind |= not (process.entry or process.dead)
        return self._with_unattributed(
            device._replace(holdings=tuple(holdings), blind=blind), contexts
        )

    def _with_unattributed(self, device: Device, contexts: tuple[Context, ...]) -> Device:
        """Add the memory that the driver charges to no process, and who may be keeping it."""
        card, memory, blind = device.card, device.memory, device.blind
        sizes = [context.used_bytes for context in contexts if context.used_bytes is not None]
        if not memory or len(sizes) < len(contexts):
            return device
        unattributed = max(0, memory.used - sum(sizes))
        usual = _USUAL_OVERHEAD + _OVERHEAD_PER_PROCESS * len(sizes)
        if memory.reserved is None:
            usual += _USUAL_RESERVE
        much_unattributed = unattributed > usual
        # The two figures are not read at one instant, so the excess must show twice in a row.
        persists = much_unattributed and card in self._much_unattributed
        # The driver silently leaves out whatever lives outside our PID namespace.
        blind |= (
            much_unattributed and (persists or not sizes) and not self._host.in_host_pid_namespace
        )
        if card.coherent:  # the remainder is the OS's, which gives it back on demand
            return device._replace(blind=blind)
        suspects = self._processes.search.suspects(card.minor) if persists else []
        return device._replace(
            blind=blind,
            unattributed_bytes=unattributed,
            much_unattributed=much_unattributed,
            suspect_pids=tuple(sorted(entry.pid for entry in suspects)),
        )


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
