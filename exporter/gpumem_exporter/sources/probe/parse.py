"""Turns a record's bytes into a Record. Any process can have written them, so all is checked."""

import json
from typing import Annotated

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import asdict

from gpumem_exporter.model.pools import Frame, Pool, Site
from gpumem_exporter.model.probe_record import (
    ENDINGS,
    FRAMEWORKS,
    CellLine,
    FailedAllocation,
    Record,
)
from gpumem_exporter.model.retainers import (
    MEMORIES,
    PARTS,
    PHASES,
    REASONS,
    TRENDS,
    Contents,
    Input,
    Retainer,
    Walks,
)

MAX_POOLS, MAX_SITES, MAX_SAMPLES, MAX_NOTES = 32, 5, 64, 4
MAX_FRAMES, MAX_RETAINERS, MAX_INPUTS, MAX_DIMENSIONS = 24, 16, 8, 8

_Count = Annotated[int, Meta(ge=0, le=2**56)]
_Seconds = Annotated[float, Meta(ge=0, le=2**52)]
_Shape = Annotated[tuple[_Count, ...], Meta(max_length=MAX_DIMENSIONS)]
_Uuid = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{0,64}\Z")]
_Framework = Annotated[str, Meta(pattern=rf"\A({'|'.join(FRAMEWORKS)})\Z")]
_Ending = Annotated[str, Meta(pattern=rf"\A({'|'.join(ENDINGS)})\Z")]


def parse_record(body: bytes) -> Record | None:
    """None unless it is well formed. Unknown keys are ignored, and long lists are cut short."""
    try:
        # msgspec's own decoder refuses the lone surrogates of a file name that is not UTF-8.
        record = convert(json.loads(body), _Record).to_model()
    except (ValueError, ValidationError, RecursionError):
        return None
    places = {(pool.framework, pool.device) for pool in record.pools}
    return record if len(places) == len(record.pools) else None


def _shorten(text: str, length: int) -> str:
    return text[-length:].encode(errors="replace").decode()


def _one_of(word: str, known: tuple[str, ...], otherwise: str) -> str:
    """A newer probe may know more words than this reader does."""
    return word if word in known else otherwise


class _Site(Struct):
    file: str
    line: _Count
    function: str = ""
    bytes: _Count = 0
    growth_bytes: _Count = 0
    growing: bool = False
    stack: tuple[tuple[str, _Count, str], ...] = ()

    def to_model(self) -> Site:
        file, function = _shorten(self.file, 512), _shorten(self.function, 128)
        stack = tuple(
            Frame(_shorten(path, 512) or None, line or None, _shorten(name, 128) or None)
            for path, line, name in self.stack[:MAX_FRAMES]
        )
        return Site(**asdict(self))._replace(file=file, function=function, stack=stack)


class _Retainer(Struct):
    path: str
    reason: str = "reference"
    memory: str = "gpu"
    bytes: _Count = 0
    growth_bytes: _Count = 0
    count: _Count = 0
    growth_count: _Count = 0
    trend: str = "steady"
    gains: _Count = 0
    first_gain_at: _Seconds | None = None
    last_gain_at: _Seconds | None = None
    capacity: _Count | None = None
    container: str = ""
    item: str = ""
    viewed_bytes: _Count | None = None
    part: str = "other"
    file: str = ""
    function: str = ""
    in_library: bool = False
    ended: bool = False
    estimated: bool = False
    gpu_uuid: _Uuid = ""
    history: tuple[tuple[_Seconds, _Count, _Count], ...] = ()

    def to_model(self) -> Retainer:
        return Retainer(**asdict(self))._replace(
            path=_shorten(self.path, 200),
            reason=_one_of(self.reason, REASONS, "reference"),
            memory=_one_of(self.memory, MEMORIES, "unknown"),
            trend=_one_of(self.trend, TRENDS, "steady"),
            part=_one_of(self.part, PARTS, "other"),
            container=_shorten(self.container, 64),
            item=_shorten(self.item, 64),
            file=_shorten(self.file, 512),
            function=_shorten(self.function, 128),
            history=self.history[-MAX_SAMPLES:],
        )


class _Walks(Struct, frozen=True):
    count: _Count = 0
    last_at: _Seconds | None = None
    stopped_short: bool = False
    longest_pause_seconds: _Seconds = 0


class _Input(Struct):
    path: str
    shape: _Shape
    usual_shape: _Shape | None = None
    fed_to_model: bool = False

    def to_model(self) -> Input:
        return Input(**asdict(self))._replace(path=_shorten(self.path, 200))


class _Contents(Struct):
    time: _Seconds
    breakdown: dict[str, _Count]
    largest: tuple[_Retainer, ...] = ()
    inputs: tuple[_Input, ...] = ()
    phase: str = ""
    optimizer: str = ""
    parameter_type: str = ""
    trainable_bytes: _Count = 0
    graph_bytes: _Count = 0
    model_training: bool | None = None
    usual_peak_bytes: _Count | None = None
    stopped_short: bool = False

    def to_model(self) -> Contents:
        return Contents(**asdict(self))._replace(
            breakdown={part: self.breakdown.get(part, 0) for part in PARTS},
            largest=tuple(each.to_model() for each in self.largest[:MAX_RETAINERS]),
            inputs=tuple(each.to_model() for each in self.inputs[:MAX_INPUTS]),
            phase=_one_of(self.phase, PHASES, ""),
            optimizer=_shorten(self.optimizer, 64),
            parameter_type=_shorten(self.parameter_type, 64),
        )


class _CellLine(Struct):
    file: str
    line: _Count
    source: str
    cell: _Count | None = None

    def to_model(self) -> CellLine:
        return CellLine(_shorten(self.file, 512), self.line, _shorten(self.source, 200), self.cell)


class _Pool(Struct):
    framework: _Framework
    device: _Count
    live_bytes: _Count
    gpu_uuid: _Uuid = ""
    lowest_bytes: _Count | None = None
    peak_bytes: _Count = 0
    reserved_bytes: _Count | None = None
    limit_bytes: _Count | None = None
    fragmented_bytes: _Count | None = None
    allocations: _Count = 0
    failures: _Count = 0
    sites: tuple[_Site, ...] = ()
    samples: tuple[tuple[_Seconds, _Count], ...] = ()
    loaded_at: _Seconds | None = None
    preallocated: bool = False

    def to_model(self) -> Pool:
        return Pool(**asdict(self))._replace(
            lowest_bytes=self.live_bytes if self.lowest_bytes is None else self.lowest_bytes,
            limit_bytes=self.limit_bytes or None,
            sites=tuple(site.to_model() for site in self.sites[:MAX_SITES]),
            samples=self.samples[:MAX_SAMPLES],
        )


class _Failure(Struct):
    time: _Seconds
    framework: Annotated[str, Meta(pattern=rf"\A({'|'.join(FRAMEWORKS)}|)\Z")] = ""
    device: _Count | None = None
    gpu_uuid: _Uuid = ""
    requested_bytes: _Count | None = None
    live_bytes: _Count | None = None
    reserved_bytes: _Count | None = None
    limit_bytes: _Count | None = None
    free_bytes: _Count | None = None
    site: _Site | None = None
    waited_seconds: _Seconds = 0
    worked_seconds: _Seconds | None = None
    recoveries: _Count = 0
    errors: _Count | None = None
    contents: _Contents | None = None

    def to_model(self) -> FailedAllocation:
        return FailedAllocation(**asdict(self))._replace(
            limit_bytes=self.limit_bytes or None,
            site=self.site.to_model() if self.site else None,
            contents=self.contents.to_model() if self.contents else None,
        )


class _Record(Struct):
    time: _Seconds
    ending: _Ending
    pools: tuple[_Pool, ...]
    failure: _Failure | None = None
    recording: bool = False
    notes: tuple[str, ...] = ()
    retainers: tuple[_Retainer, ...] = ()
    walks: _Walks = _Walks()
    cell_lines: tuple[_CellLine, ...] = ()

    def to_model(self) -> Record:
        return Record(**asdict(self))._replace(
            pools=tuple(pool.to_model() for pool in self.pools[:MAX_POOLS]),
            failure=self.failure.to_model() if self.failure else None,
            notes=tuple(_shorten(note, 200) for note in self.notes[:MAX_NOTES]),
            retainers=tuple(each.to_model() for each in self.retainers[:MAX_RETAINERS]),
            walks=Walks(**asdict(self.walks)),
            cell_lines=tuple(each.to_model() for each in self.cell_lines[: 2 * MAX_SITES]),
        )
