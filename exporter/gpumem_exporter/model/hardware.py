"""Records that describe GPUs. The driver's worker process imports these and no other records."""

from typing import NamedTuple


class Card(NamedTuple):
    """The fixed facts of a device: a whole GPU, or a MIG instance of one."""

    gpu: int  # the GPU's index, as nvidia-smi shows it
    uuid: str  # empty if the GPU was lost before it could be read
    model: str = ""
    pci_address: str = ""
    parent_uuid: str = ""  # for a MIG instance, the UUID of its GPU
    minor: int | None = None  # N in /dev/nvidiaN
    # The OS manages the memory, as on a GH200. It caches files there and keeps freed pages, so
    # memory can be in use without belonging to a process.
    coherent: bool = False

    @property
    def is_instance(self) -> bool:
        return self.uuid.startswith("MIG-") or bool(self.parent_uuid)

    def is_called(self, name: str) -> bool:
        """Match an index, UUID or device file. A MIG instance also matches its GPU's names."""
        names = (str(self.gpu), self.uuid, self.parent_uuid, f"/dev/nvidia{self.minor}")
        return name.lower() in map(str.lower, names)


class Instance(NamedTuple):
    """The extra facts of a device that is a MIG instance."""

    id: int  # the GPU instance ID
    share: float  # its fraction of the GPU's compute slices
    uuids: tuple[str, ...] = ()  # one for each compute instance; the first is the device's UUID
    placement: int | None = None  # its first memory slice, which some drivers tell only to root


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    total: int
    used: int
    free: int
    reserved: int | None = None  # set aside by the driver; old drivers count this as used


class MemorySample(NamedTuple):
    """One reading of a device's memory, valid until the next."""

    time: float  # seconds since boot
    memory: Memory | None
    used_bytes: dict[int, int | None]  # by PID, for every process on the device


class Failure(NamedTuple):
    """Why the driver could not be read."""

    reason: str  # a fixed word, for a metric's label
    message: str  # a sentence for people


class Xid(NamedTuple):
    """The occurrences of one Xid, the driver's code for an error, on one GPU."""

    gpu: int
    uuid: str
    xid: int
    times: int  # how often it has occurred
    last_timestamp: float  # Unix time
