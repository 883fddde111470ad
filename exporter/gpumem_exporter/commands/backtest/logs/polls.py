"""Infers missing times and GPU numbers from the order of a log's rows.

A poll is one run of nvidia-smi, which prints a row for each GPU or process.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise

from msgspec.structs import replace

from ..records import AmbiguousInput, Labels
from .rows import GPU_ID_LABELS, LogRow

MAX_POLL_GAP_SECONDS = 1.5  # between two rows of one poll
_MAX_POLL_SECONDS = 10
_PREVIEW_ROWS = 2000
_MAX_GPUS = 64


def add_times(rows: Iterable[LogRow], start: float, interval: float) -> Iterator[LogRow]:
    """Time rows by counting polls. A new poll begins when a GPU or a process is listed again."""
    polls = 0
    listed: set[tuple[Labels, Labels]] = set()
    for row in rows:
        if (row.gpu, row.owner) in listed:
            polls += 1
            listed.clear()
        listed.add((row.gpu, row.owner))
        yield replace(row, time=start + polls * interval)


def number_gpus(
    rows: Iterator[LogRow],
    gpus: int | None,
    timed: bool,
    skip: Callable[[str], None],
    note: Callable[[str], None],
) -> Iterator[LogRow]:
    """Number the GPUs by their place in each poll: nvidia-smi lists them by index."""
    if gpus:
        return _in_turn(rows, gpus) if gpus > 1 else rows
    if not timed:
        note("no column names the GPU, so it was read as one GPU's. If not, give --gpus.")
        return rows
    preview = list(islice(rows, _PREVIEW_ROWS))
    gaps = sorted(abs(later.time - row.time) for row, later in pairwise(preview))
    rows = chain(preview, rows)
    if not gaps:
        return rows
    # Even with many GPUs, the longest few gaps lie between polls.
    gap = min(gaps[-1 - len(gaps) // _MAX_GPUS] / 3, MAX_POLL_GAP_SECONDS)
    found = list(_polls(preview, gap))
    lengths = [len(poll) for poll in found]
    whole = lengths[1:-1] or lengths[:1]  # the first and the last may be cut
    gpus, times = Counter(whole).most_common(1)[0]
    slowest = max(abs(poll[-1].time - poll[0].time) for poll in found)
    if times < 0.8 * len(whole) or gpus > _MAX_GPUS or slowest > _MAX_POLL_SECONDS:
        cause = "no column names the GPU, and its polls differ in length"
        raise AmbiguousInput(f"{cause}. Say how many GPUs each lists, as in --gpus 1")
    if gpus == 1:
        return rows
    note(f"no column names the GPU; its polls were read as GPUs 0 to {gpus - 1} (see --gpus).")
    return _by_place(_polls(rows, gap), gpus, skip)


def _polls(rows: Iterable[LogRow], gap: float) -> Iterator[list[LogRow]]:
    poll: list[LogRow] = []
    for row in rows:
        last = poll[-1] if poll else row
        if abs(row.time - last.time) > gap or row.gpu != last.gpu or len(poll) > _PREVIEW_ROWS:
            yield poll
            poll = []
        poll.append(row)
    if poll:
        yield poll


def _by_place(
    polls: Iterable[list[LogRow]], gpus: int, skip: Callable[[str], None]
) -> Iterator[LogRow]:
    for poll in polls:
        if len(poll) % gpus:  # which GPU is missing can't be known
            for _ in poll:
                skip(f"of polls that do not list all {gpus} GPUs")
        else:
            yield from _in_turn(poll, gpus)


def _in_turn(rows: Iterable[LogRow], gpus: int) -> Iterator[LogRow]:
    listed: Counter[Labels] = Counter()  # by node, if the log names that
    for row in rows:
        yield replace(row, gpu=(("gpu", str(listed[row.gpu] % gpus)), *row.gpu))
        listed[row.gpu] += 1


def each_on_its_own_gpu(rows: Iterable[LogRow]) -> Iterator[LogRow]:
    """Give each process a GPU of its own. A process that one poll lists twice is on two."""
    listed: Counter[Labels] = Counter()
    last_time = 0.0
    for row in rows:
        if abs(row.time - last_time) > 0.5:
            listed.clear()
        last_time = row.time
        if row.owner and GPU_ID_LABELS.isdisjoint(dict(row.gpu)):
            listed[row.owner] += 1
            name = f"{dict(row.owner)['pid']}/{listed[row.owner]}"
            row.gpu = (("gpu_of_process", name), *row.gpu)
        yield row
