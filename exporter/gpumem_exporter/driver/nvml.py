"""The one gateway to NVML. It runs in the worker process only."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pynvml

from gpumem_exporter.driver.activity import Activity
from gpumem_exporter.driver.readings import (
    Card,
    Context,
    DeviceReading,
    Failure,
    Memory,
    Reading,
    Xid,
)
from gpumem_exporter.driver.records import Lists, UnknownLayoutError, Utilization

T = TypeVar("T")

_DRIVER_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: Failure(
        "no_library",
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver; in a container, use the "
        "NVIDIA runtime with NVIDIA_VISIBLE_DEVICES=all. To try the exporter without a GPU, "
        "run its `demo` command.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Failure(
        "not_loaded",
        "the NVIDIA kernel module is not loaded, or /dev/nvidiactl is missing. "
        "Check `nvidia-smi` and `dmesg` on the node.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Failure(
        "version_mismatch",
        "the NVIDIA library and kernel module differ in version, as after an upgrade. Drain the "
        "node, then reload the module or reboot; in a container, recreate the container.",
    ),
    pynvml.NVML_ERROR_UNINITIALIZED: Failure("error", "NVML lost its connection to the driver."),
}
_NO_PERMISSION = Failure(
    "no_permission", "this user may not open /dev/nvidia*. Check their mode and the device cgroup."
)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NOT_OFFERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)
_MAX_EVENTS_AT_ONCE = 1000


def explain(error: Exception) -> Failure:
    if not isinstance(error, pynvml.NVMLError):
        return Failure("error", f"the driver worker failed: {error!r}")
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return _NO_PERMISSION
    return _DRIVER_FAILURES.get(error.value) or Failure(
        "error",
        f"NVML failed with '{error}'. Check `nvidia-smi` and `dmesg` on the node; a container "
        "that lost its device access must be recreated.",
    )


def _if_offered(call: Callable[..., T], *arguments: object) -> T | None:
    """None if this board or driver lacks the figure. Faults are raised."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _if_possible(call: Callable[..., T], *arguments: object) -> T | None:
    """None on any error short of a lost GPU or driver: a bad sensor must not hide the memory."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _LOST or error.value in _DRIVER_FAILURES:
            raise
        return None


def _memory(handle: Any) -> Memory | None:
    if new := _if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        # The header leaves open whether `used` includes the reserve; the sum tells.
        includes_reserve = new.used + new.free >= new.total
        used = max(0, new.used - new.reserved) if includes_reserve else new.used
        return Memory(new.total, used, new.free, new.reserved)
    if old := _if_offered(pynvml.nvmlDeviceGetMemoryInfo, handle):
        return Memory(old.total, old.used, old.free)
    return None


def _watts(call: Callable[..., int], handle: Any) -> float | None:
    milliwatts = _if_possible(call, handle)
    return None if milliwatts is None else milliwatts / 1000


class Nvml:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._version = _if_possible(pynvml.nvmlSystemGetDriverVersion) or ""
        self._lists = Lists(pynvml.NVMLError)
        self._events = _if_possible(pynvml.nvmlEventSetCreate)
        self._cards: dict[int, Card] = {}
        self._gpu_of: dict[bytes, int] = {}  # by handle: a lost GPU can no longer be asked
        self._activity: dict[int, Activity] = {}
        self._instances: dict[tuple[int, int], str] = {}  # (index, GPU instance ID) to UUID

    def close(self) -> None:
        pynvml.nvmlShutdown()

    def read(self) -> Reading:
        devices: list[DeviceReading] = []
        count = pynvml.nvmlDeviceGetCount()
        for gpu in range(count):
            try:
                devices += self._read_gpu(gpu)
            except pynvml.NVMLError as error:
                if error.value in _DRIVER_FAILURES:
                    raise
                # The count includes GPUs that our cgroup may not open.
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION or gpu in self._cards:
                    card = self._cards.get(gpu, Card(gpu, ""))
                    devices.append(DeviceReading(card, lost=True, problem=str(error)))
        if count and not devices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return Reading(self._version, tuple(devices))

    def sample_activity(self) -> None:
        for gpu in self._activity:
            self._sample(gpu)

    def take_xids(self) -> list[Xid]:
        seen: Counter[tuple[int, str, int]] = Counter()
        for _ in range(_MAX_EVENTS_AT_ONCE if self._events else 0):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
            except pynvml.NVMLError:  # a time-out is the usual end; read() reports real faults
                break
            if card := self._cards.get(self._gpu_of.get(bytes(event.device), -1)):
                uuid = self._instances.get((card.gpu, event.gpuInstanceId), card.uuid)
                seen[card.gpu, uuid, event.eventData] += 1
        return [Xid(*key, times, time.time()) for key, times in seen.items()]

    def _read_gpu(self, gpu: int) -> list[DeviceReading]:
        handle = pynvml.nvmlDeviceGetHandleByIndex(gpu)
        card = self._cards.get(gpu) or self._adopt(gpu, handle)
        instances = self._read_instances(card, handle)
        activity = self._activity[gpu].take()
        if instances:
            device = DeviceReading(card, partitioned=True)
        else:
            device = self._read_device(card, [handle])._replace(activity=activity)
        rates = _if_possible(pynvml.nvmlDeviceGetUtilizationRates, handle)
        device = device._replace(
            utilization=rates.gpu / 100 if rates else None,
            power_watts=_watts(pynvml.nvmlDeviceGetPowerUsage, handle),
            power_limit_watts=_watts(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle),
        )
        return [device, *instances]

    def _adopt(self, gpu: int, handle: Any) -> Card:
        pci = _if_possible(pynvml.nvmlDeviceGetPciInfo, handle)
        card = self._cards[gpu] = Card(
            gpu,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            model=_if_possible(pynvml.nvmlDeviceGetName, handle) or "",
            pci_address=pci.busId if pci else "",
            minor=_if_possible(pynvml.nvmlDeviceGetMinorNumber, handle),
        )
        self._gpu_of[bytes(handle)] = gpu
        self._activity[gpu] = Activity(time.time(), time.monotonic())
        self._sample(gpu)
        if self._events:
            xid_event = pynvml.nvmlEventTypeXidCriticalError
            _if_possible(pynvml.nvmlDeviceRegisterEvents, handle, xid_event, self._events)
        return card

    def _sample(self, gpu: int) -> None:
        self._activity[gpu].sample(partial(self._utilization, gpu), time.time(), time.monotonic())

    def _utilization(self, gpu: int, since: float) -> list[Utilization] | None:
        try:
            return self._lists.utilization(pynvml.nvmlDeviceGetHandleByIndex(gpu), since)
        except pynvml.NVMLError:  # unknown activity; read() reports real faults
            return None

    def _read_instances(self, parent: Card, handle: Any) -> list[DeviceReading]:
        """Looked up afresh each time: handles are reused after a reconfiguration."""
        mode = _if_possible(pynvml.nvmlDeviceGetMigMode, handle)
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return []
        # Compute instances of one GPU instance share its memory, so they make one device.
        groups: dict[int, list[Any]] = {}
        for slot in range(_if_possible(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            mig = _if_possible(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
            instance = _if_possible(pynvml.nvmlDeviceGetGpuInstanceId, mig) if mig else None
            if instance is not None:
                groups.setdefault(instance, []).append(mig)
        found = [_if_possible(self._read_instance, parent, *group) for group in groups.items()]
        return [device for device in found if device]

    def _read_instance(self, parent: Card, instance: int, handles: list[Any]) -> DeviceReading:
        card = parent._replace(
            uuid=pynvml.nvmlDeviceGetUUID(handles[0]),
            model=_if_possible(pynvml.nvmlDeviceGetName, handles[0]) or parent.model,
            parent_uuid=parent.uuid,
        )
        self._instances[card.gpu, instance] = card.uuid
        return self._read_device(card, handles)

    def _read_device(self, card: Card, handles: list[Any]) -> DeviceReading:
        device = DeviceReading(card, memory=_memory(handles[0]))
        try:
            return device._replace(contexts=self._contexts(handles))
        except UnknownLayoutError:
            problem = "its process records have a layout that we do not know; update the driver"
        except pynvml.NVMLError as error:
            if error.value in _LOST or error.value in _DRIVER_FAILURES:
                raise
            problem = f"listing its processes failed with '{error}'"
        return device._replace(problem=problem)

    def _contexts(self, handles: list[Any]) -> tuple[Context, ...]:
        """A process can be in all three lists, each with its whole memory: merge, never add."""
        used: dict[int, int | None] = {}
        mps_clients: set[int] = set()
        for handle in handles:
            compute = self._lists.processes(handle, "Compute")
            graphics = _if_offered(self._lists.processes, handle, "Graphics") or []
            mps = _if_offered(self._lists.processes, handle, "MPSCompute") or []
            mps_clients.update(pid for pid, _ in mps)
            for pid, size in (*compute, *graphics, *mps):
                known = used.get(pid)
                used[pid] = size if known is None else max(known, size or 0)
        return tuple(Context(pid, size, pid in mps_clients) for pid, size in used.items())
