"""Turns a record's bytes into a Record. Any process can have written them, so all is checked.

A record is JSON with the model's own field names. msgspec checks it against a schema that is made
from the model's types, with a limit on every number. Then `_CLEANERS` cuts its lists and texts
short, so a list or text that is added to the model needs an entry there.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from msgspec import NODEFAULT, Meta, Struct, ValidationError, convert, defstruct
from msgspec.structs import asdict

from gpumem_exporter.model.pools import Frame, Pool
from gpumem_exporter.model.probe_record import ENDINGS, FRAMEWORKS, Record
from gpumem_exporter.model.retainers import MEMORIES, PARTS, PHASES, REASONS, TRENDS

MAX_POOLS, MAX_SITES, MAX_SAMPLES, MAX_NOTES = 32, 5, 64, 4
MAX_FRAMES, MAX_RETAINERS, MAX_INPUTS, MAX_DIMENSIONS = 24, 16, 8, 8

_Count = Annotated[int, Meta(ge=0, le=2**56)]
_Seconds = Annotated[float, Meta(ge=0, le=2**52)]
_Shape = Annotated[tuple[_Count, ...], Meta(max_length=MAX_DIMENSIONS)]

# Where the schema differs from the model. These fields are named alike in every kind of record.
_TYPES: dict[object, object] = {int: _Count, float: _Seconds, Frame: tuple[str, _Count, str]}
_FIELD_TYPES: dict[str, object] = {
    "ending": Annotated[str, Meta(pattern=rf"\A({'|'.join(ENDINGS)})\Z")],
    "framework": Annotated[str, Meta(pattern=rf"\A({'|'.join(FRAMEWORKS)}|)\Z")],
    "gpu_uuid": Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{0,64}\Z")],
    "lowest_bytes": _Count | None,
    "shape": _Shape,
    "usual_shape": _Shape | None,
}
_FIELD_DEFAULTS = {"ending": NODEFAULT, "pools": NODEFAULT, "gpu_uuid": "", "lowest_bytes": None}
_NATIVE_TRACERS_FIELDS = ("native", "total_bytes")  # no probe may set these


def parse_record(body: bytes) -> Record | None:
    """Return None unless the record is well formed. Unknown keys are ignored."""
    try:
        # msgspec's own decoder refuses the lone surrogates of a file name that is not UTF-8.
        record: Record = _to_model(convert(json.loads(body), _schema(Record)))
    except (ValueError, ValidationError, RecursionError):
        return None
    places = {(pool.framework, pool.device) for pool in record.pools if pool.framework}
    return record if len(places) == len(record.pools) else None


@cache
def _schema(kind: Any) -> Any:
    """Return the type that msgspec checks in place of one of the model's."""
    if kind in _TYPES:
        return _TYPES[kind]
    if isinstance(kind, UnionType):
        return _schema(get_args(kind)[0]) | None
    if container := get_origin(kind):
        return container[tuple(map(_schema, get_args(kind)))]
    if not hasattr(kind, "_fields"):
        return kind
    # msgspec would read a NamedTuple from an array, and a record has objects.
    defaults = kind._field_defaults | _FIELD_DEFAULTS
    fields: list[Any] = [
        (name, _FIELD_TYPES.get(name) or _schema(field_type), defaults.get(name, NODEFAULT))
        for name, field_type in kind.__annotations__.items()
        if name not in _NATIVE_TRACERS_FIELDS
    ]
    return defstruct(kind.__name__, fields, kw_only=True, namespace={"model": kind})


def _to_model(checked: Any) -> Any:
    if not isinstance(checked, Struct):  # a field's default
        return checked
    fields = asdict(checked)
    for name in fields.keys() & _CLEANERS.keys():
        fields[name] = _CLEANERS[name](fields[name])
    return checked.model(**fields)  # type: ignore[attr-defined]


def _shorten(length: int, text: str) -> str:
    return text[-length:].encode(errors="replace").decode()


def _one_of(known: tuple[str, ...], otherwise: str) -> Callable[[str], str]:
    """A newer probe may know more words than this reader does."""
    return lambda word: word if word in known else otherwise


def _first(count: int, clean: Callable[[Any], object] = _to_model) -> Callable[[Any], object]:
    return lambda items: tuple(map(clean, items[:count]))


def _frame(frame: tuple[str, int, str]) -> Frame:
    file, line, function = frame
    return Frame(_shorten(512, file) or None, line or None, _shorten(128, function) or None)


def _pool(checked: Struct) -> Pool:
    pool: Pool = _to_model(checked)
    return pool._replace(lowest_bytes=pool.live_bytes) if pool.lowest_bytes is None else pool


_CLEANERS: dict[str, Callable[[Any], object]] = {
    "file": partial(_shorten, 512),
    "path": partial(_shorten, 200),
    "source": partial(_shorten, 200),
    "function": partial(_shorten, 128),
    **dict.fromkeys(("container", "item", "optimizer", "parameter_type"), partial(_shorten, 64)),
    "reason": _one_of(REASONS, "reference"),
    "memory": _one_of(MEMORIES, "unknown"),
    "trend": _one_of(TRENDS, "steady"),
    "part": _one_of(PARTS, "other"),
    "phase": _one_of(PHASES, ""),
    **dict.fromkeys(("failure", "site", "contents", "walks"), _to_model),
    "pools": _first(MAX_POOLS, _pool),
    "sites": _first(MAX_SITES),
    "stack": _first(MAX_FRAMES, _frame),
    "retainers": _first(MAX_RETAINERS),
    "largest": _first(MAX_RETAINERS),
    "inputs": _first(MAX_INPUTS),
    "cell_lines": _first(2 * MAX_SITES),
    "notes": _first(MAX_NOTES, partial(_shorten, 200)),
    "samples": lambda samples: samples[:MAX_SAMPLES],
    **dict.fromkeys(("history", "unexplained_before"), lambda samples: samples[-MAX_SAMPLES:]),
    "breakdown": lambda sizes: {part: sizes.get(part, 0) for part in PARTS},
    "limit_bytes": lambda limit: limit or None,
}
