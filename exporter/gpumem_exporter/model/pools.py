"""Records that describe the memory pool of a framework such as PyTorch, as the probe reports it.

Live bytes are those in the program's tensors. Reserved bytes are those that the pool has taken from
the driver, whether they are live or cached for reuse.
"""

from typing import NamedTuple


class Frame(NamedTuple):
    """One call in a stack. None is unknown."""

    file: str | None
    line: int | None
    function: str | None


class Site(NamedTuple):
    """A line of the user's code that allocated GPU memory."""

    file: str
    line: int
    function: str = ""
    bytes: int = 0  # the live bytes that were allocated here
    growth_bytes: int = 0  # how much those have grown
    growing: bool = False  # the growth went on, unlike that of a line that filled a buffer once
    stack: tuple[Frame, ...] = ()  # innermost first, with library frames; the site is among them
    native: str = ""  # what a traced native call made here: a `Kind` of model/native.py

    @property
    def position(self) -> str:
        """Its line, or its function in a library that has no debug information."""
        return str(self.line or self.function)


class Pool(NamedTuple):
    """One framework's memory on one device."""

    framework: str
    device: int  # the index that the program uses, after CUDA_VISIBLE_DEVICES
    gpu_uuid: str  # without "GPU-" or "MIG-", and empty if unknown; compare it with `is_on`
    live_bytes: int
    lowest_bytes: int  # the minimum of live bytes since the previous record, for the leak detector
    peak_bytes: int = 0  # the highest live bytes
    reserved_bytes: int | None = None
    limit_bytes: int | None = None  # the framework's own cap; None if it has none
    fragmented_bytes: int | None = None  # reserved and unused, but in pieces between live blocks
    failures: int = 0  # failed allocations; one error can count several, and none need be fatal
    sites: tuple[Site, ...] = ()  # ordered: still growing, then most growth, then most bytes
    samples: tuple[tuple[float, int], ...] = ()  # (time, live bytes), recorded only under `run`
    loaded_at: float | None = None  # when it was last seen loading a model, which is not a leak
    allocations: int = 0  # a running count; some pools count only those that raised live bytes
    preallocated: bool = False  # it reserved its whole limit at the start, as JAX does by default

    def is_on(self, uuid: str) -> bool:
        """Return whether the pool says that it is on the device with this driver UUID."""
        return bool(self.gpu_uuid) and uuid.partition("-")[2] == self.gpu_uuid
