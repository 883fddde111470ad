"""Records of native allocations: those made through the CUDA driver, as the tracer saw them.

A `TraceReading` is what the tracer wrote, and a `Trace` is what it means once the stacks have been
followed over time and named. Texts are bounded, but are the user's own.
"""

from typing import Literal, NamedTuple

from .pools import Frame, Site
from .probe_record import FailedAllocation

Kind = Literal["device", "managed", "pinned", "stream", "context", "graph", "module"]
MEMORY_KINDS: tuple[Kind, ...] = ("device", "managed", "pinned")
# The driver keeps memory for each of these, and does not say how much.
HANDLE_KINDS: tuple[Kind, ...] = ("stream", "context", "graph", "module")


class Address(NamedTuple):
    """A place in a program or library."""

    file: str  # empty if unknown, as for generated code
    offset: int  # as in the file's own symbol table
    seen_at: float = 0  # the Unix time at which the file was found loaded


class RawStack(NamedTuple):
    """One thread's calls, innermost first."""

    native: tuple[Address, ...] = ()
    python: tuple[Frame, ...] = ()


class Usage(NamedTuple):
    """What is outstanding from one stack, of one kind and on one device."""

    stack_id: int
    slot: int  # where the trace keeps the stack
    kind: Kind
    gpu_uuid: str  # as in a `Pool`
    bytes: int
    calls: int
    has_stack: bool  # False for the sum of calls that came too fast to get a stack each
    has_freed: bool


class RawFailure(NamedTuple):
    """The latest allocation that the driver refused."""

    time: float
    usage: Usage  # `bytes` is the size asked for, and `calls` counts all failures
    held_bytes: int
    free_bytes: int | None
    total_bytes: int | None
    recovered: bool  # a later allocation succeeded
    recoveries: int


class TraceReading(NamedTuple):
    """A trace's figures at one time. Its stacks are read only when they are needed."""

    usages: tuple[Usage, ...]
    failure: RawFailure | None
    dropped: int  # calls that were not recorded, because too many were outstanding
    exited_at: float | None


class Outstanding(NamedTuple):
    """All of one kind on one device that has not been freed."""

    kind: Kind
    gpu_uuid: str
    bytes: int  # outside the frameworks' pools
    pool_bytes: int  # what the frameworks' pools have taken
    stackless_bytes: int  # the part of `bytes` whose calls got no stack
    calls: int


class NativeSite(NamedTuple):
    """A site whose outstanding allocations have grown."""

    site: Site
    gpu_uuid: str
    growth_calls: int  # how many more are outstanding
    even_seconds: float  # how long it has grown at an even pace; 0 if it slowed or stopped
    pool: str  # the framework whose pool grew here, or ""
    is_named: bool  # False while its symbols are being read
    even_rises: int = 0  # in `even_seconds`

    def is_on(self, uuid: str) -> bool:
        """Return whether it is on the device with this driver UUID, or on an unknown one."""
        return uuid.endswith(self.gpu_uuid)


class Trace(NamedTuple):
    """A process's native allocations at one time."""

    time: float  # the last at which the process was alive
    outstanding: tuple[Outstanding, ...] = ()
    sites: tuple[NativeSite, ...] = ()  # still growing first, then by growth
    failure: FailedAllocation | None = None  # the latest
    failed_in_pool: bool = False  # a framework's pool made that call
    exited: bool = False  # it exited by itself, and was not killed
    dropped: int = 0
    has_symbols: bool = True  # the tools that name native frames are installed
