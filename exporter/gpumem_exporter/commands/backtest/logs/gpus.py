"""Decides which rows of all the logs are about the same GPU, and joins them into its Moments."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import msgspec

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.model.units import size

from ..records import Labels, Moment
from ..summary import Summary
from .polls import MAX_POLL_GAP_SECONDS
from .rows import GPU_ID_LABELS

_UNIQUE_LABELS = ("gpu_uuid", "serial")  # the other labels tell GPUs apart only on one machine
_ROTATION_MARK = re.compile(r"\.gz$|\.\d+(?=(\.gz)?$)|[._-]?20\d\d-?\d\d-?\d\d(?:[T_-]?\d+)?")
_SEVERAL_GPUS = (
    "no column names the GPU, and its processes are on several. Log gpu_uuid too, or give "
    "--gpu-per-process to judge each process as alone on its GPU"
)
# GPU number, time, PID (None for a whole GPU), owner number, and bytes used, total and free.
StoredRow = tuple[int, float, int | None, int, int, int | None, int | None]
_STALE_SECONDS = 300  # or three polls, if that is longer
_SAME_POLL_SECONDS = 0.05
_OVERFULL = 1.1  # processes are read one after another, so their sum can pass the total a little


class FileSpan(NamedTuple):
    """The time that a file covers."""

    first: float
    last: float
    file: str


@dataclass
class LoggedGpu:
    """A GPU as one file lists it, whole or by process. `identify` merges those that are one."""

    file: str  # the first that lists it
    labels: dict[str, str]
    by_process: bool
    listings: list[int]  # the numbers under which its rows are stored
    total: int | None = None
    ends_at: float = 0  # when its logs do, which can be later than its last process

    def may_be_several(self) -> bool:
        return self.labels.keys() <= {"instance", "log"}

    def absorb(self, other: "LoggedGpu") -> None:
        self.listings += other.listings
        self.total = self.total or other.total

    def refuse(self, cause: str) -> NoReturn:
        raise UsageError(printable(f"{self.file}: {cause}"))


def identify(
    listed: list[LoggedGpu], spans: dict[str, FileSpan], summary: Summary
) -> list[LoggedGpu]:
    """Merge the listings of each GPU, in all the files and of both kinds."""
    whole = _group([gpu for gpu in listed if not gpu.by_process], spans)
    by_process = _group([gpu for gpu in listed if gpu.by_process], spans)
    gpus = list(whole.values())
    for key, gpu in by_process.items():
        known = whole.get(key) if key and key[0][0] in _UNIQUE_LABELS else None
        possible = [known] if known else [each for each in whole.values() if _agree(each, gpu)]
        if len(possible) == 1 and (
            len(by_process) == 1
            or gpu.may_be_several()
            or GPU_ID_LABELS & possible[0].labels.keys() & gpu.labels.keys()
        ):
            possible[0].absorb(gpu)
            possible[0].labels = gpu.labels | possible[0].labels
            continue
        if len(possible) > 1 and gpu.may_be_several():
            gpu.refuse(_SEVERAL_GPUS)
        if len(totals := {each.total for each in possible}) == 1:
            gpu.total = gpu.total or totals.pop()
        if possible:
            summary.note(
                f"{gpu.file}: no column ties its processes to one GPU of the other logs, so a "
                "leak may be listed twice: for the process and for its GPU."
            )
        gpus.append(gpu)
    return gpus


def _agree(one: LoggedGpu, other: LoggedGpu) -> bool:
    shared = (one.labels.keys() & other.labels.keys()) - {"log"}
    return all(one.labels[name].lower() == other.labels[name].lower() for name in shared)


def _group(listed: list[LoggedGpu], spans: dict[str, FileSpan]) -> dict[Labels, LoggedGpu]:
    """Merge the listings of one kind that have the same identity."""
    nameless = [gpu for gpu in listed if not gpu.labels.keys() & {*_UNIQUE_LABELS, "instance"}]
    machines = _machines(sorted({spans[gpu.file] for gpu in nameless}))
    found: dict[Labels, LoggedGpu] = {}
    for listing in listed:
        labels = listing.labels = listing.labels | machines.get(listing.file, {})
        # A GPU's index can change at a reboot.
        unique = [(name, labels[name]) for name in _UNIQUE_LABELS if name in labels][:1]
        node = [("instance", labels["instance"])] if "instance" in labels else []
        key = tuple(unique + node if unique else sorted(labels.items()))
        if (gpu := found.setdefault(key, listing)) is not listing:
            gpu.absorb(listing)
        gpu.ends_at = max(gpu.ends_at, spans[listing.file].last)
    return found


def _machines(spans: list[FileSpan]) -> dict[str, dict[str, str]]:
    """Return a `log` label for each file, if files overlap in time and so are of several machines.

    Files are one machine's if their names differ only as rotation makes them, and don't overlap.
    """
    if all(map(_follows, spans[1:], spans)):
        return {}
    labels: dict[str, dict[str, str]] = {}
    latest: dict[str, FileSpan] = {}
    for span in spans:
        name = _ROTATION_MARK.sub("", span.file)
        labels[span.file] = {"log": printable(span.file)}
        if name in latest and _follows(span, latest[name]):
            labels[span.file] = labels[latest[name].file]
        latest[name] = span
    return labels


def _follows(later: FileSpan, earlier: FileSpan) -> bool:
    """Allow a little overlap: rotation by copying can leave a few rows in both files."""
    shorter = min(later.last - later.first, earlier.last - earlier.first)
    return earlier.last - later.first <= shorter / 10


class _Poll(msgspec.Struct):
    time: float
    whole: bool  # a row about the GPU itself, which `held` has without labels
    held: dict[Labels, int]
    total: int | None
    free: int | None


class _Latest:
    """The last poll of one kind, and whether it is recent enough to use at a later time."""

    def __init__(self) -> None:
        self.poll: _Poll | None = None
        self.interval = 0.0

    def update(self, poll: _Poll) -> None:
        if self.poll:
            self.interval = poll.time - self.poll.time
        self.poll = poll

    def at(self, time: float) -> _Poll | None:
        lasts = max(_STALE_SECONDS, 3 * self.interval)
        return self.poll if self.poll and time - self.poll.time <= lasts else None


def moments_of(
    gpu: LoggedGpu, rows: Iterable[StoredRow], owners: Sequence[Labels], summary: Summary
) -> Iterator[Moment]:
    """Yield one GPU's moments. `rows` come in order of time."""
    memory = tuple(sorted(gpu.labels.items()))
    device, processes = _Latest(), _Latest()
    held_when_read: int | None = None  # by processes, when the whole GPU was last read
    time = -1.0

    def emptied(next_time: float, next_held: Iterable[Labels]) -> Iterator[Moment]:
        """Yield an empty moment after a silence: a GPU with no process has no rows."""
        last = processes.poll
        if last and not device.poll and not processes.at(next_time):
            ended_at = last.time + (processes.interval or 1)
            if last.held.keys().isdisjoint(next_held):
                yield Moment(ended_at, "gpu", memory, last.total or gpu.total, None, {})

    for poll in _polls(rows, owners, gpu, summary):
        total, free, held = poll.total or gpu.total, poll.free, poll.held
        in_use = sum(held.values())
        if total and in_use > _OVERFULL * total:
            _overfull(gpu, poll, in_use, total, summary)
        if poll.whole:
            device.update(poll)
            held_when_read = None
            if processes.at(poll.time):
                continue
        else:
            if poll.time - time > _STALE_SECONDS:
                yield from emptied(poll.time, held)
            processes.update(poll)
            if whole := device.at(poll.time):
                # The two logs are polled at different times. What no process is charged for
                # is worked out once for each reading of the GPU, and kept until the next.
                held_when_read = in_use if held_when_read is None else held_when_read
                held = {**held, (): max(0, whole.held[()] - held_when_read)}
                if whole.free is not None:
                    free = max(0, whole.free + held_when_read - in_use)
        if poll.time > time:
            time = poll.time
            yield Moment(time, "gpu", memory, total, free, held)
    yield from emptied(gpu.ends_at, ())


def _polls(
    rows: Iterable[StoredRow], owners: Sequence[Labels], gpu: LoggedGpu, summary: Summary
) -> Iterator[_Poll]:
    poll: _Poll | None = None
    names: dict[int | None, Labels] = {}  # as first seen: a process may rename itself
    earlier_names: dict[int | None, Labels] = {}
    listed_at: dict[int | None, float] = {}
    last_time, whole_time = 0.0, -1.0
    for _, time, pid, owner, used, total, free in rows:
        before = listed_at.get(pid)
        listed_twice = before is not None and time - before < _SAME_POLL_SECONDS
        if listed_twice and poll and poll.held[names[pid]] != used and gpu.may_be_several():
            gpu.refuse(_SEVERAL_GPUS)
        if time == (whole_time if pid is None else before):
            summary.skip_repeated_row()
            continue
        if poll and (before is not None or time - last_time > MAX_POLL_GAP_SECONDS):
            yield poll
            poll, earlier_names, names, listed_at = None, names, {}, {}
        if pid is None:
            whole_time = time
            yield _Poll(time, True, {(): used}, total, free)
            continue
        poll = poll or _Poll(time, False, {}, total, free)
        name = names[pid] = earlier_names.get(pid) or owners[owner]
        poll.held[name] = used
        last_time = listed_at[pid] = time
    if poll:
        yield poll


def _overfull(gpu: LoggedGpu, poll: _Poll, in_use: int, total: int, summary: Summary) -> None:
    if len(poll.held) > 1 and gpu.may_be_several() and max(poll.held.values()) <= total:
        gpu.refuse(_SEVERAL_GPUS)
    if not poll.total and max(poll.held.values()) > _OVERFULL * total:
        gpu.refuse(f"it shows {size(in_use)} in use on a GPU of {size(total)}. Check --total")
    summary.note(f"{gpu.file}: at times it shows more memory in use than the GPU has.")
