"""Records that say what keeps a program's memory alive, as the probe's walks found it.

A walk follows references from the program's variables to its tensors. Times are seconds on the
program's monotonic clock. No path holds a value, or a key that came from data.
"""

from typing import NamedTuple

REASONS = (
    "reference",  # an ordinary variable, attribute or container
    "autograd_graph",  # tensors that were saved for a backward pass
    "view",  # a small view keeps its whole base
    "traceback",  # a stored exception keeps the variables of its frames
    "hook",  # hooks that were registered and never removed
    "cache",  # functools.cache, lru_cache, or cuFFT's plan cache
    "garbage",  # unreachable cycles that wait for the collector
    "cuda_graph",  # the private pools of CUDA graphs: reserved bytes, not live ones
    "workspace",  # cuBLAS keeps one for each stream and thread
    "notebook_output",  # IPython's Out and _
    "native",  # no variable leads to it: native code holds it, such as JAX's compilation cache
    "opaque",  # a container of a library's objects, whose size the probe can't see
)
TRENDS = (
    "accumulating",  # it gained items and never gave them back
    "enlarging",  # the same number of values, which got larger
    "bounded",  # it gained items, but has a `capacity`
    "released",  # it grew, and then the program itself let go of most of it
    "steady",  # anything else, such as weights and a step's temporaries
)
MEMORIES = ("gpu", "host", "unknown")
PARTS = ("parameters", "gradients", "optimizer", "activations", "other", "unknown")
PHASES = ("forward", "backward", "optimizer", "")


class Retainer(NamedTuple):
    """A path from a name in the program to memory, compared over all the walks so far."""

    path: str  # reads like Python, as in meter.history[*]; <Batch> is any instance of that class
    reason: str = "reference"
    memory: str = "gpu"  # "unknown" has no bytes: compare `history` with the memory that grew
    bytes: int = 0  # at the last walk that could see it
    growth_bytes: int = 0  # the rise that it never gave back; if released, the rise before that
    # A container's items, else the tensors behind the path.
    count: int = 0  # type: ignore[assignment]
    growth_count: int = 0
    trend: str = "steady"
    gains: int = 0  # walks that found lasting growth; several items can arrive in one
    first_gain_at: float | None = None
    last_gain_at: float | None = None
    capacity: int | None = None  # a deque's maxlen, or a cache's maxsize
    container: str = ""  # its type, such as "list"; empty if the path names no container
    item: str = ""  # the type of its items, such as "Tensor" or "Booster"
    viewed_bytes: int | None = None  # for a view: how much of `bytes` the views themselves cover
    part: str = "other"  # which of PARTS most of its bytes belong to
    file: str = ""  # where the path's first name lives
    function: str = ""  # empty for a global
    in_library: bool = False  # its first name is a library's, and its last is not the user's
    ended: bool = False  # its function has returned, so the figures are from before that
    estimated: bool = False  # the bytes are scaled up from a sample of the items
    partly_seen: bool = False  # it outgrew the walk's time, so it may have gained more
    gpu_uuid: str = ""  # of the device with most of its bytes, as in Pool
    history: tuple[tuple[float, int, int], ...] = ()  # (time, count, bytes), only under `run`


class Walks(NamedTuple):
    """How well the probe has seen the program's variables."""

    count: int = 0  # type: ignore[assignment]
    stopped_short: bool = False  # the last walk ran out of time, so it may have missed a retainer


class Input(NamedTuple):
    """A variable that held a batch or another plain tensor when an allocation failed."""

    path: str
    shape: tuple[int, ...]
    usual_shape: tuple[int, ...] | None = None  # the largest in earlier steps; None if never seen
    fed_to_model: bool = False  # it was seen as an argument of the outermost module


class Contents(NamedTuple):
    """What filled a pool at the moment when an allocation failed."""

    time: float  # a program that fails again and again is not walked each time
    breakdown: dict[str, int]  # bytes by each of PARTS; they add up to the live bytes
    largest: tuple[Retainer, ...] = ()  # variables, largest first; see each one's `part`
    inputs: tuple[Input, ...] = ()  # those that outgrew their usual shape first, then the model's
    phase: str = ""  # one of PHASES
    optimizer: str = ""  # its class, such as "AdamW"
    parameter_type: str = ""  # of most of the parameters' bytes, such as "float32"
    trainable_bytes: int = 0  # of the parameters that require gradients
    graph_bytes: int = 0  # the activations that were found saved for a backward pass
    model_training: bool | None = None  # False after model.eval(); None outside a forward pass
    stopped_short: bool = False
    # The time of each of the last full walks, and the live bytes that no variable led to then.
    unexplained_before: tuple[tuple[float, int], ...] = ()
