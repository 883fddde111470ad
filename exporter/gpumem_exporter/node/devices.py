"""Follows each device from reading to reading, and makes its `Device` record."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from gpumem_exporter.analysis.activity import ActivityHistory
from gpumem_exporter.model.hardware import Card, MemorySample
from gpumem_exporter.model.readings import MAX_SAMPLES, Context, DeviceReading, Reading
from gpumem_exporter.model.snapshot import Device, Holding, ProcessKey
from gpumem_exporter.sources.host.facts import Host

from .cpu_activity import ThreadWatches
from .probes import Probes
from .processes import ProcessTracker

# What the driver keeps for itself without charging anyone: 181 MiB was seen at 32 processes.
_USUAL_OVERHEAD = 512 * 2**20
_OVERHEAD_PER_PROCESS = 8 * 2**20
_USUAL_RESERVE = 2**30  # old drivers count their own reserve as used
# Twice the longest scrape interval, so that every scraper sees every peak.
_RECENT_SECONDS = 120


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

    def process_peaks(self) -> dict[int, int]:
        peaks: dict[int, int] = {}
        for sample in self.samples:
            for pid, used in sample.used_bytes.items():
                if used and used > peaks.get(pid, 0):
                    peaks[pid] = used
        return peaks

    def device_peak(self) -> int | None:
        return max((sample.memory.used for sample in self.samples if sample.memory), default=None)


class DeviceTracker:
    """Remembers each device's recent memory, and the activity of each process on it."""

    def __init__(self, host: Host, processes: ProcessTracker, probes: Probes) -> None:
        self._host, self._processes, self._probes = host, processes, probes
        self._threads = ThreadWatches(host)
        self._cards: dict[str, Card] = {}  # whole GPUs by UUID, to notice when one vanishes
        self._much_unattributed: set[Card] = set()
        # These two are by the device's UUID.
        self.recent = defaultdict[str, _RecentSamples](_RecentSamples)
        self.activity = defaultdict[tuple[str, ProcessKey], ActivityHistory](ActivityHistory)

    def with_lost_gpus(self, reading: Reading) -> list[DeviceReading]:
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

    def update(
        self, readings: Sequence[DeviceReading], keys: Mapping[int, ProcessKey], now: float
    ) -> tuple[Device, ...]:
        """`keys` has the processes that are in the snapshot, by PID."""
        self._threads.update(keys, readings, now)
        self._forget_activity(readings, keys, now)
        devices = tuple(self._device(reading, keys, now) for reading in readings)
        self._much_unattributed = {device.card for device in devices if device.much_unattributed}
        return devices

    def _forget_activity(
        self, readings: Sequence[DeviceReading], keys: Mapping[int, ProcessKey], now: float
    ) -> None:
        """Forget the processes that left a device. If its list can't be read, note a gap."""
        listed = {reading.card.uuid for reading in readings if reading.contexts is not None}
        present = {
            (reading.card.uuid, keys.get(context.pid))
            for reading in readings
            for context in reading.contexts or ()
        }
        for uuid, key in self.activity.keys() - present:
            if uuid not in listed and self._processes.is_alive(key):
                self.activity[uuid, key].record(key[0], None, None, now)
            else:
                del self.activity[uuid, key]

    def _device(self, reading: DeviceReading, keys: Mapping[int, ProcessKey], now: float) -> Device:
        recent = self.recent[reading.card.uuid]
        recent.add(reading, now)
        holdings = None if reading.contexts is None else self._holdings(reading, keys, now)
        tracked = (self._processes.tracked[holding.pid] for holding in holdings or ())
        device = Device(
            reading.card,
            up=not reading.lost,
            partitioned=reading.partitioned,
            blind=any(not (process.entry or process.dead) for process in tracked),
            memory=reading.memory,
            holdings=holdings,
            peak_bytes=recent.device_peak() if reading.memory else None,
            utilization=reading.utilization,
            memory_utilization=reading.memory_utilization,
            instance=reading.instance,
            power_watts=reading.power_watts,
            power_limit_watts=reading.power_limit_watts,
        )
        if reading.contexts is None:
            return device
        return self._with_unattributed(device, reading.contexts)

    def _holdings(
        self, reading: DeviceReading, keys: Mapping[int, ProcessKey], now: float
    ) -> tuple[Holding, ...]:
        uuid, holdings = reading.card.uuid, []
        peaks = self.recent[uuid].process_peaks()
        for pid, used, shares_activity in reading.contexts or ():
            if not (key := keys.get(pid)):
                continue
            process = self._processes.tracked[pid]
            pools, retainers, sites = self._probes.insight(key, uuid, len(process.cards) == 1, used)
            activity = None if shares_activity or process.dead else reading.activity
            history = self.activity[uuid, key]
            holding = history.record(pid, used, activity, now, pools, pid in self._threads.ran)
            holdings.append(
                holding._replace(
                    peak_bytes=peaks.get(pid), pools=pools, retainers=retainers, native_sites=sites
                )
            )
        return tuple(holdings)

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
