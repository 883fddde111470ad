"""Reads every GPU and MIG instance through NVML. It runs in the worker process only."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml

from gpumem_exporter.model.hardware import Card, Instance, Xid
from gpumem_exporter.model.readings import DeviceReading, Reading

from .activity import ActivityCounter
from .direct_calls import ListCalls, PollingCalls, Utilization
from .errors import DRIVER_FAILURES, if_possible
from .memory import MemoryPoller, uptime

_MAX_EVENTS_AT_ONCE = 1000
_COHERENT_MODELS = ("GH200", "GB200", "GB300")


def _watts(call: Callable[..., int], handle: Any) -> float | None:
    milliwatts = if_possible(call, handle)
    return None if milliwatts is None else milliwatts / 1000


def _is_coherent(handle: Any, model: str) -> bool:
    """Return whether the OS manages the GPU's memory, which makes the GPU a NUMA node.

    Older drivers can't say, so there the model's name decides.
    """
    try:
        return bool(pynvml.nvmlDeviceGetNumaNodeId(handle) >= 0)
    except pynvml.NVMLError as error:
        unknown = error.value != pynvml.NVML_ERROR_NOT_SUPPORTED
        return unknown and any(name in model for name in _COHERENT_MODELS)


def _placement(gpu: int, instance: int) -> int:
    """Return the first memory slice of a MIG instance."""
    handle = pynvml.nvmlDeviceGetGpuInstanceById(pynvml.nvmlDeviceGetHandleByIndex(gpu), instance)
    return int(pynvml.nvmlGpuInstanceGetInfo(handle).placement.start)


class Nvml:
    """An open NVML library, with what is remembered of each GPU between readings."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._version = if_possible(pynvml.nvmlSystemGetDriverVersion) or ""
        self._lists = ListCalls()
        self._polling = PollingCalls()
        self._events = if_possible(pynvml.nvmlEventSetCreate)
        self._cards: dict[int, Card] = {}
        self._gpu_of: dict[bytes, int] = {}  # GPU index by handle, since a lost GPU can't be asked
        self._activity: dict[int, ActivityCounter] = {}
        self._instances: dict[tuple[int, int], str] = {}  # (index, GPU instance ID) to UUID
        self._pollers: dict[Card, MemoryPoller] = {}
        self._read_at = uptime()

    def close(self) -> None:
        pynvml.nvmlShutdown()

    def read(self) -> Reading:
        for poller in self._pollers.values():
            poller.forget(until=self._read_at)
        devices = self._read_gpus()
        now = self._read_at = uptime()
        present = [device.card for device in devices if not (device.lost or device.partitioned)]
        pollers = self._pollers = {card: self._pollers[card] for card in present}
        devices = [
            device._replace(samples=pollers[device.card].samples(now))
            if device.card in pollers
            else device
            for device in devices
        ]
        return Reading(self._version, tuple(devices))

    def sample_memory(self, reading_is_wanted: Callable[[], bool]) -> None:
        """Poll the devices of the last reading. Stop early if the exporter is waiting for one."""
        listed = False
        for poller in self._pollers.values():
            if listed and reading_is_wanted():
                return
            listed = poller.poll()

    def has_new_process(self) -> bool:
        return any(poller.has_new_process for poller in self._pollers.values())

    def sample_activity(self) -> None:
        for gpu in self._activity:
            self._sample(gpu)

    def take_xids(self) -> list[Xid]:
        seen: list[tuple[int, str, int]] = []
        for _ in range(_MAX_EVENTS_AT_ONCE if self._events else 0):
            if (event := self._polling.next_event(self._events)) is None:  # read() reports faults
                break
            if card := self._cards.get(self._gpu_of.get(bytes(event.device), -1)):
                uuid = self._instances.get((card.gpu, event.gpuInstanceId), card.uuid)
                seen.append((card.gpu, uuid, event.eventData))
        if not seen:  # nearly always, and this runs every second
            return []
        return [Xid(*key, times, time.time()) for key, times in Counter(seen).items()]

    def _read_gpus(self) -> list[DeviceReading]:
        devices: list[DeviceReading] = []
        count = pynvml.nvmlDeviceGetCount()
        for gpu in range(count):
            try:
                devices += self._read_gpu(gpu)
            except pynvml.NVMLError as error:
                if error.value in DRIVER_FAILURES:
                    raise
                # The count includes GPUs that our cgroup may not open.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION or gpu in self._cards:
                    card = self._cards.get(gpu, Card(gpu, ""))
                    devices.append(DeviceReading(card, lost=True, problem=str(error)))
        if count and not devices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return devices

    def _read_gpu(self, gpu: int) -> list[DeviceReading]:
        handle = pynvml.nvmlDeviceGetHandleByIndex(gpu)
        card = self._cards.get(gpu) or self._register(gpu, handle)
        instances = self._read_instances(card, handle)
        activity = self._activity[gpu].take()
        if instances:
            device = DeviceReading(card, partitioned=True)
        else:
            device = self._read_device(card, [handle])._replace(activity=activity)
        rates = if_possible(pynvml.nvmlDeviceGetUtilizationRates, handle)
        device = device._replace(
            utilization=rates.gpu / 100 if rates else None,
            memory_utilization=rates.memory / 100 if rates and device.memory else None,
            power_watts=_watts(pynvml.nvmlDeviceGetPowerUsage, handle),
            power_limit_watts=_watts(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle),
        )
        return [device, *instances]

    def _register(self, gpu: int, handle: Any) -> Card:
        pci = if_possible(pynvml.nvmlDeviceGetPciInfo, handle)
        model = if_possible(pynvml.nvmlDeviceGetName, handle) or ""
        card = self._cards[gpu] = Card(
            gpu,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            model=model,
            pci_address=pci.busId if pci else "",
            minor=if_possible(pynvml.nvmlDeviceGetMinorNumber, handle),
            coherent=_is_coherent(handle, model),
        )
        self._gpu_of[bytes(handle)] = gpu
        self._activity[gpu] = ActivityCounter(time.time(), time.monotonic())
        self._sample(gpu)
        if self._events:
            xid_event = pynvml.nvmlEventTypeXidCriticalError
            if_possible(pynvml.nvmlDeviceRegisterEvents, handle, xid_event, self._events)
        return card

    def _sample(self, gpu: int) -> None:
        self._activity[gpu].sample(partial(self._utilization, gpu), time.time(), time.monotonic())

    def _utilization(self, gpu: int, since: float) -> list[Utilization] | None:
        try:
            return self._lists.utilization(pynvml.nvmlDeviceGetHandleByIndex(gpu), since)
        except pynvml.NVMLError:  # unknown activity; read() reports real faults
            return None

    def _read_instances(self, parent: Card, handle: Any) -> list[DeviceReading]:
        """Read a GPU's MIG instances. A reconfiguration reuses handles, so none is cached."""
        mode = if_possible(pynvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return []
        # Compute instances of one GPU instance share its memory, so they make one device.
        groups: dict[int, list[Any]] = {}
        slots = if_possible(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
        for slot in range(slots):
            mig = if_possible(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
            instance = if_possible(pynvml.nvmlDeviceGetGpuInstanceId, mig) if mig else None
            if instance is not None:
                groups.setdefault(instance, []).append(mig)
        found = [
            if_possible(self._read_instance, parent, *group, slots) for group in groups.items()
        ]
        return [device for device in found if device]

    def _read_instance(
        self, parent: Card, instance: int, handles: list[Any], slots: int
    ) -> DeviceReading:
        uuids = tuple(map(pynvml.nvmlDeviceGetUUID, handles))
        card = parent._replace(
            uuid=uuids[0],
            model=if_possible(pynvml.nvmlDeviceGetName, handles[0]) or parent.model,
            parent_uuid=parent.uuid,
        )
        self._instances[card.gpu, instance] = card.uuid
        # A card has one slot for each of its compute slices, and an instance has at least one.
        attributes = if_possible(pynvml.nvmlDeviceGetAttributes, handles[0])
        share = (attributes.gpuInstanceSliceCount if attributes else 1) / slots
        facts = Instance(instance, share, uuids, if_possible(_placement, card.gpu, instance))
        return self._read_device(card, handles)._replace(instance=facts)

    def _read_device(self, card: Card, handles: list[Any]) -> DeviceReading:
        if card not in self._pollers:
            self._pollers[card] = MemoryPoller(card, self._lists, self._polling)
        return self._pollers[card].read(handles)
