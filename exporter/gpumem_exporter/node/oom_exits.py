"""Notices processes that exit, and keeps a day's record of those that ran out of memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpumem_exporter.analysis.oom.causes import Explanation
from gpumem_exporter.analysis.oom.exits import (
    Departure,
    Sighting,
    explain_exit,
    likeliest_departure,
)
from gpumem_exporter.analysis.oom.ram_kills import FATAL_KILL_SECONDS, Kills, explain_host_exit
from gpumem_exporter.analysis.oom.stuck import explain_stop
from gpumem_exporter.model.endings import Ending
from gpumem_exporter.model.hardware import Card, MemorySample
from gpumem_exporter.model.snapshot import Cgroup, Death, Process, ProcessKey, Snapshot
from gpumem_exporter.sources.host.cgroup import Placement, whole_cgroup
from gpumem_exporter.sources.host.facts import Host
from gpumem_exporter.sources.kubernetes.pods import Pods

from .cgroups import CgroupWatch
from .leaks import LeakTracker
from .probes import Probes

_MAX_KEPT = 50
_KEPT_SECONDS = 86400
_EXIT_SECONDS = 120  # a process that leaves its GPU and lives on for longer did not run out
# How long to wait for the kubelet's word on a container. One whose first process has exited has
# certainly ended. Any other may live on.
_FIRST_PROCESS_WAIT_SECONDS, _OTHER_WAIT_SECONDS = 300, 60


@dataclass(slots=True)
class _Leaver:
    """A process that has left a device or the snapshot, as it was last seen."""

    process: Process
    placement: Placement
    cgroup: Cgroup | None
    left_at: float
    departures: list[Departure] = field(default_factory=list)
    kills: Kills | None = None  # read once it has exited


class OomExits:
    """Follows each process from its last sighting until it has exited, and the evidence is in."""

    def __init__(
        self, probes: Probes, host: Host, leaks: LeakTracker, cgroups: CgroupWatch, pods: Pods
    ) -> None:
        self._probes, self._host, self._leaks = probes, host, leaks
        self._cgroup_watch, self._pods = cgroups, pods
        self._sightings: dict[tuple[ProcessKey, str], Sighting] = {}  # by process and device UUID
        # These three are of the last snapshot.
        self._processes: dict[int, Process] = {}
        self._living: dict[ProcessKey, Placement] = {}
        self._cgroups: tuple[Cgroup, ...] = ()
        self._leavers: dict[ProcessKey, _Leaver] = {}
        self._killed_at: dict[str, float] = {}  # by the cgroup of a whole job or container
        self.latest: list[Death] = []
        self.counts: Counter[tuple[Card | None, str, bool]] = Counter()  # device, cause, certainty

    def unjudged(self) -> set[ProcessKey]:
        """Return the processes whose probe's record will be needed if they have exited."""
        return {key for key, _ in self._sightings}.union(self._leavers)

    def update(
        self,
        snapshot: Snapshot,
        keys: Mapping[int, ProcessKey],
        placements: Mapping[int, Placement],
        samples: Mapping[str, Sequence[MemorySample]],
        now: float,
    ) -> None:
        """Note who has left since the last snapshot, and judge those whose evidence is in.

        `placements` has the living processes, and `samples` each device's last two minutes.
        """
        living = {keys[pid]: placement for pid, placement in placements.items()}
        for key in self._living.keys() - living.keys():
            self._leave(key, self._processes[key[0]], now)
        processes = self._processes | snapshot.processes
        before, self._sightings = self._sightings, self._next_sightings(snapshot, keys)
        for key, uuid in sorted(before.keys() - self._sightings.keys()):
            recent, (pid, _) = list(samples[uuid]), key
            if present := [at for at, sample in enumerate(recent) if pid in sample.used_bytes]:
                end = present[-1] + 1
                left_at = recent[end].time if end < len(recent) else now
                departure = Departure(before[key, uuid], left_at, recent[:end], processes)
                self._leave(key, departure.last_seen.process, now).departures.append(departure)
        self._processes, self._living, self._cgroups = snapshot.processes, living, snapshot.cgroups
        self._judge_the_exited(now)
        self._note_stuck(snapshot, keys, now)
        oldest = self._host.wall_time(now - _KEPT_SECONDS)
        self.latest = [death for death in self.latest[-_MAX_KEPT:] if death.time > oldest]

    def _leave(self, key: ProcessKey, process: Process, now: float) -> _Leaver:
        """Note a process as the last snapshot had it, and keep the devices that it left before."""
        earlier = self._leavers.get(key)
        if earlier and key not in self._living:
            return earlier
        cgroup = next((each for each in self._cgroups if key[0] in each.pids), None)
        placement = self._living.get(key, Placement())
        departures = earlier.departures if earlier else []
        self._leavers[key] = _Leaver(process, placement, cgroup, now, departures)
        return self._leavers[key]

    def _judge_the_exited(self, now: float) -> None:
        unsure = {key: leaver for key, leaver in self._leavers.items() if not leaver.kills}
        stats = self._host.stats(pid for pid, _ in unsure)
        for (pid, started), leaver in unsure.items():
            stat = stats.get(pid)
            if pid in stats and (not stat or stat.started != started or stat.state == "Z"):
                leaver.kills = self._cgroup_watch.kills(leaver.placement, now)
        # Where a whole container is killed, its largest process stands for it.
        by_size = sorted(
            self._leavers.items(),
            key=lambda pair: (-(pair[1].process.host_memory_bytes or 0), pair[0]),
        )
        for key, leaver in by_size:
            if not leaver.kills:
                if now - leaver.left_at > _EXIT_SECONDS:
                    del self._leavers[key]
                continue
            place = leaver.placement
            ending = self._pods.ending(place.container_id) if place.pod_uid else None
            if ending or not self._awaits_its_container(key, leaver, now):
                del self._leavers[key]
                if not self._judge_ram(leaver, leaver.kills, ending) and leaver.departures:
                    self._judge_gpu(key, leaver.departures, ending)

    def _awaits_its_container(self, key: ProcessKey, leaver: _Leaver, now: float) -> bool:
        record, process = self._probes.record(key), leaver.process
        if not process.owner.pod or (record and record.ending == "out_of_memory"):
            return False
        wait = _FIRST_PROCESS_WAIT_SECONDS if process.container_pid == 1 else _OTHER_WAIT_SECONDS
        return now - leaver.left_at < wait

    def _next_sightings(
        self, snapshot: Snapshot, keys: Mapping[int, ProcessKey]
    ) -> dict[tuple[ProcessKey, str], Sighting]:
        """Return who is on each device. One that can't be listed keeps its earlier sightings.

        A MIG instance that is missing from a working GPU was destroyed, so its processes have left.
        """
        by_uuid = {device.card.uuid: device for device in snapshot.devices}

        def is_unknown(card: Card) -> bool:
            if device := by_uuid.get(card.uuid):
                return device.holdings is None
            gpu = by_uuid.get(card.parent_uuid)
            return not (gpu and gpu.up)

        sightings = {key: each for key, each in self._sightings.items() if is_unknown(each.card)}
        for device in snapshot.devices:
            for holding in device.holdings or ():
                # The driver goes on listing a dead process whose children keep its memory.
                if (process := snapshot.processes[holding.pid]).host_memory_bytes is not None:
                    key, uuid = keys[holding.pid], device.card.uuid
                    history = self._leaks.history_behind(holding, uuid, key)
                    sightings[key, uuid] = Sighting(device.card, process, holding, history)
        return sightings

    def _judge_ram(self, leaver: _Leaver, kills: Kills, ending: Ending | None) -> bool:
        """Return whether the kernel killed it. Ranks that die together are recorded once."""
        process, left_at = leaver.process, leaver.left_at
        if not (explanation := explain_host_exit(process, leaver.cgroup, kills, ending)):
            return False
        oldest = left_at - FATAL_KILL_SECONDS
        self._killed_at = {path: at for path, at in self._killed_at.items() if at >= oldest}
        if (whole := whole_cgroup(leaver.placement)) not in self._killed_at:
            self._record(left_at, None, process, process.host_memory_bytes, explanation)
            if whole:
                self._killed_at[whole] = left_at
        return True

    def _judge_gpu(
        self, key: ProcessKey, departures: list[Departure], ending: Ending | None
    ) -> None:
        """Record at most one exit for a process, however many devices it used."""
        record = self._probes.record(key)
        departure = likeliest_departure(departures, record)
        if explanation := explain_exit(departure, record, ending):
            card, process = departure.last_seen.card, departure.last_seen.process
            used = departure.fullest_sample.used_bytes.get(departure.pid)
            self._record(departure.left_at, card, process, used, explanation)

    def _note_stuck(self, snapshot: Snapshot, keys: Mapping[int, ProcessKey], now: float) -> None:
        """Record, once, each process that filled its GPU and lives on without working."""
        for device in snapshot.devices:
            for holding in device.holdings or ():
                process, card = snapshot.processes[holding.pid], device.card
                history = self._leaks.history_on(card.uuid, keys[holding.pid])
                if history and (explanation := explain_stop(process, holding, history)):
                    stopped_at = self._host.wall_time(now - (holding.quiet_seconds or 0))
                    known = (death.owner.pid for death in self.latest if death.time > stopped_at)
                    if holding.pid not in known:
                        self._record(now, card, process, holding.used_bytes, explanation)

    def _record(
        self,
        uptime: float,
        card: Card | None,
        process: Process,
        used: int | None,
        explanation: Explanation,
    ) -> None:
        death = Death(
            time=float(round(self._host.wall_time(uptime))),
            card=card,
            owner=process.owner,
            used_bytes=used,
            cause=explanation.cause,
            why=explanation.why,
            advice=explanation.advice,
            certain=explanation.certain,
            program=process.name,
            container_id=process.info.container_id,
            split=explanation.split,
            age_seconds=process.age_seconds or 0,
        )
        self.latest.append(death)
        self.latest.sort(key=lambda death: death.time)  # some have waited for their evidence
        self.counts[card, explanation.cause, explanation.certain] += 1
