"""Simulated sources: a driver, a host, pods, allocations and probes, all of one simulated node."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from gpumem_exporter.model.endings import KILLED, Ending
from gpumem_exporter.model.hardware import Card, Memory, Xid
from gpumem_exporter.model.ledger import Ledger
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.readings import Context, DeviceReading, Reading
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import Allocation, Device, HostMemory, Owner, SourceStatus
from gpumem_exporter.sources.host.cgroup import Placement, parse_cgroup
from gpumem_exporter.sources.host.facts import CpuUse, Credentials, GpuFiles, MemoryLimit, Stat
from gpumem_exporter.sources.kubernetes.pods import Pod, pod_owner

from . import scenario
from .processes import PERIOD, SimulatedProcess

MIB = 2**20
_BOOTED_MINUTES_AGO = 30 * 1440
_OVERHEAD_MIB = 9


class _Load(NamedTuple):
    utilization: float
    memory_utilization: float
    power_watts: float


_AT_REST, _AT_WORK, _SPINNING = _Load(0, 0, 70), _Load(0.93, 0.45, 410), _Load(1, 0, 125)


class SimulatedNode:
    """The simulated node's cards, processes and time, at one moment."""

    def __init__(self, incidents: Collection[str], began: float, speed: float) -> None:
        self._incidents = [scenario.healthy, *(scenario.INCIDENTS[name] for name in incidents)]
        needs_extra_cards = any(name in scenario.ON_EXTRA_CARDS for name in incidents)
        self.cards = (*scenario.CARDS, *(scenario.EXTRA_CARDS if needs_extra_cards else ()))
        self._began, self.speed = began, speed
        self.minute = 0.0
        self.processes: dict[int, SimulatedProcess] = {}  # ended and future ones too
        self.alive: dict[int, SimulatedProcess] = {}

    def move_to(self, minute: float) -> None:
        run = int(minute // PERIOD)
        runs = range(run - 1, run + 3)
        self.minute = minute
        self.processes = {
            process.pid: process
            for incident in self._incidents
            for n in runs
            for process in incident(n)
        }
        self.alive = {
            pid: each for pid, each in self.processes.items() if each.start <= minute < each.end
        }

    def age(self, process: SimulatedProcess) -> float:
        return self.minute - process.start

    def wall_time(self, minute: float) -> float:
        """Timestamps follow the real clock, so that rules scaled by `speed` fit them."""
        return self._began + minute * 60 / self.speed


class SimulatedDriver:
    def __init__(self, node: SimulatedNode, clock: Callable[[], float]) -> None:
        self._node, self._clock = node, clock
        self._read_at: float | None = None
        self._xids: list[Xid] = []

    def read(self) -> Reading:
        node = self._node
        node.move_to(self._clock())  # The driver is read first, so all sources agree.
        since = node.minute if self._read_at is None else self._read_at
        self._read_at = node.minute
        self._xids += [
            Xid(gpu, self._card(gpu).uuid, process.xid, 1, node.wall_time(process.end))
            for process in node.processes.values()
            for gpu in process.gpus
            if process.xid and since < process.end <= node.minute
        ]
        elapsed = 60 * (node.minute - since)
        gpus = range(len(node.cards))
        return Reading("simulated", tuple(self._device(gpu, elapsed) for gpu in gpus))

    def take_xids(self) -> list[Xid]:
        xids, self._xids = self._xids, []
        return xids

    def _card(self, gpu: int) -> Card:
        model, uuid = self._node.cards[gpu][0], f"GPU-simulated-{gpu}"
        return Card(gpu, uuid, model, f"00000000:{gpu + 1:02X}:00.0", minor=gpu)

    def _device(self, gpu: int, elapsed: float) -> DeviceReading:
        node = self._node
        charged = [
            process
            for process in node.processes.values()
            if gpu in process.gpus
            and process.start <= node.minute < (process.charged_until or process.end)
        ]
        sizes = {
            process.pid: round(process.gpu_mib(node.age(process))) * MIB for process in charged
        }
        busy = [
            each.pid for each in charged if each.pid in node.alive and each.busy(node.age(each))
        ]
        total, reserved = node.cards[gpu][1] * MIB, scenario.RESERVED_MIB * MIB
        used = sum(sizes.values()) + _OVERHEAD_MIB * MIB if sizes else 0
        spins = any(process.spins(node.age(process)) for process in charged)
        load = _SPINNING if spins else _AT_WORK if busy else _AT_REST
        return DeviceReading(
            self._card(gpu),
            memory=Memory(total, used, total - used - reserved, reserved),
            contexts=tuple(Context(pid, size) for pid, size in sizes.items()),
            activity=dict.fromkeys(busy, elapsed),
            utilization=load.utilization,
            memory_utilization=load.memory_utilization,
            power_watts=load.power_watts,
            power_limit_watts=700,
        )


_CONTEXT_BYTES, _CACHE_BYTES, _LAST_REQUEST_BYTES = 600 * MIB, 300 * MIB, 1024 * MIB


class SimulatedProbe:
    """The probe of a process whose tensors leak at one line until it runs out of memory."""

    def __init__(self, node: SimulatedNode, process: SimulatedProcess) -> None:
        self._node, self._process = node, process

    def read(self) -> Record:
        process, minute = self._process, min(self._node.minute, self._process.end)
        assert process.leaking_site
        first, now = (round(process.gpu_mib(age)) * MIB for age in (0, minute - process.start))
        reserved, grown = now - _CONTEXT_BYTES, max(0, now - first)
        live = reserved - _CACHE_BYTES
        site = process.leaking_site._replace(bytes=grown, growth_bytes=grown, growing=True)
        pool = Pool("torch", 0, "", live, live, live, reserved, sites=(site,))
        count = grown // _LAST_REQUEST_BYTES
        kept = Retainer("recent_results[*]", bytes=grown, growth_bytes=grown, count=count)._replace(
            trend="accumulating",
            gains=count,
            last_gain_at=60 * minute,
            container="dict",
            item="Tensor",
        )
        if minute < process.end:
            return Record(60 * minute, pools=(pool,), retainers=(kept,))
        sizes = (_LAST_REQUEST_BYTES, live, reserved)
        failure = FailedAllocation(60 * minute, "torch", 0, "", *sizes, free_bytes=0)
        return Record(60 * minute, "out_of_memory", (pool,), failure, retainers=(kept,))

    def close(self) -> None:
        pass


class SimulatedHost:
    in_host_pid_namespace = True
    boot_id = "simulated"

    def __init__(self, node: SimulatedNode) -> None:
        self._node = node

    def uptime(self) -> float:
        return (self._node.minute + _BOOTED_MINUTES_AGO) * 60

    def wall_time(self, uptime: float) -> float:
        return self._node.wall_time(uptime / 60 - _BOOTED_MINUTES_AGO)

    def pids(self) -> dict[int, int]:
        return {pid: int(process.start) for pid, process in self._node.alive.items()}

    def stats(self, pids: Iterable[int]) -> dict[int, Stat | None]:
        alive = self._node.alive
        return {pid: self._stat(alive[pid]) if pid in alive else None for pid in pids}

    def credentials(self, pids: Iterable[int]) -> dict[int, Credentials]:
        return {
            process.pid: Credentials(
                process.identity.uid, parse_cgroup(process.identity.cgroup), process.container_pid
            )
            for process in self._alive(pids)
        }

    def environments(self, pids: Iterable[int]) -> dict[int, dict[str, str]]:
        return {process.pid: dict(process.identity.environment) for process in self._alive(pids)}

    def command_lines(self, pids: Iterable[int]) -> dict[int, str]:
        return {process.pid: process.title or process.command for process in self._alive(pids)}

    def cpu_use(self, pid: int, thread_ids: object) -> CpuUse:
        return CpuUse(0, {})  # the simulated driver misses no work

    def programs(self, pids: Iterable[int]) -> dict[int, str]:
        return {process.pid: process.program or process.command for process in self._alive(pids)}

    def gpu_files(self, pids: Iterable[int]) -> dict[int, GpuFiles]:
        return {}  # like an unprivileged exporter's

    def probes(self, pids: Iterable[int]) -> dict[int, SimulatedProbe | None]:
        return {
            process.pid: SimulatedProbe(self._node, process) if process.leaking_site else None
            for process in self._alive(pids)
        }

    def traces(self, pids: Iterable[int]) -> dict[int, None]:
        return {}

    def memory(self) -> HostMemory:
        used = sum(map(self._resident, self._node.alive.values()))
        return HostMemory(scenario.HOST_MIB * MIB, scenario.HOST_MIB * MIB - used)

    def memory_limits(self, placements: Iterable[Placement]) -> dict[Placement, MemoryLimit]:
        return {
            parse_cgroup(process.identity.cgroup): MemoryLimit(
                limit * MIB, limit * MIB - self._resident(process)
            )
            for process in self._node.alive.values()
            if (limit := process.identity.limit_mib)
        }

    def cgroup_use(self, cgroup: str) -> None:
        return None  # all its RAM is in the processes that are followed

    def oom_kills(self, cgroup: str | None) -> None:
        return None

    def problem(self) -> str:
        return ""

    def _alive(self, pids: Iterable[int]) -> list[SimulatedProcess]:
        return [self._node.alive[pid] for pid in pids if pid in self._node.alive]

    def _resident(self, process: SimulatedProcess) -> int:
        return round(process.host_mib(self._node.age(process))) * MIB

    def _stat(self, process: SimulatedProcess) -> Stat:
        adopted = process.parent and process.parent not in self._node.alive
        return Stat(
            process.command,
            process.state,
            parent=1 if adopted else process.parent,
            group=process.pid,
            session=process.session or process.pid,
            started=(process.start + _BOOTED_MINUTES_AGO) * 60.0,
            resident_bytes=self._resident(process),
            forked_only=process.forked_only,
        )


class SimulatedPods:
    def __init__(self, node: SimulatedNode) -> None:
        self._node = node

    def get(self, uid: str) -> Pod | None:
        identities = (process.identity for process in self._node.processes.values())
        identity = next((identity for identity in identities if uid in identity.cgroup), None)
        if not (identity and identity.pod):
            return None
        return identity.pod._replace(labels={"user": scenario.ACCOUNTS[identity.uid]})

    def ending(self, container_id: str) -> Ending:
        """Every process fails, and the kernel kills those that have a limit on their RAM."""
        identities = (process.identity for process in self._node.processes.values())
        is_killed = any(each.limit_mib for each in identities if container_id in each.cgroup)
        return Ending(KILLED[-1], is_oom_killed=True) if is_killed else Ending(1)

    def is_current(self) -> bool:
        return True

    def status(self, needed: bool) -> SourceStatus:
        return SourceStatus("kubernetes", 0)


class SimulatedAllocations:
    def __init__(self, node: SimulatedNode) -> None:
        self._node = node

    def read(self, devices: Sequence[Device]) -> Ledger:
        uuids = {device.card.gpu: device.card.uuid for device in devices}
        given: dict[str, list[Allocation]] = {uuid: [] for uuid in uuids.values()}
        for process in self._node.alive.values():
            if allocation := self._allocation(process):
                for gpu in process.given or process.gpus:
                    given[uuids[gpu]].append(allocation)
        return Ledger(given, {each.owner.job for on_gpu in given.values() for each in on_gpu})

    def _allocation(self, process: SimulatedProcess) -> Allocation | None:
        placement = parse_cgroup(process.identity.cgroup)
        began = self._node.wall_time(process.start)
        user = scenario.ACCOUNTS[process.identity.uid]
        if pod := process.identity.pod:
            owner = pod_owner(pod)._replace(user=user, container="main")
            return Allocation(owner, start_time=began, pod_uid=placement.pod_uid)
        if placement.job_id and process.parent in self._node.alive:  # its step daemon
            name = dict(process.identity.environment).get("SLURM_JOB_NAME", "")
            owner = Owner(0, user=user, job_id=placement.job_id, job_name=name)
            return Allocation(owner, 1, began, account=f"{user}-lab", partition="gpu")
        return None
