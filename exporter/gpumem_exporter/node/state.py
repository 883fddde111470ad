"""The state file's content: what a restart must not lose. docs/configuration.md has the format.

To save something more, add a field with a default to `State`, then fill it in `Tracker.save` and
use it in `Tracker.restore`. Older files lack the key and get the default, so the version stays.
A NamedTuple is saved as an array, so add fields to one only at its end, and with a default.
"""

import math
import re
import zlib
from array import array
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec

from gpumem_exporter.analysis.activity import ActivityHistory
from gpumem_exporter.analysis.findings.follow import FindingsState
from gpumem_exporter.analysis.growth.outlook import Holders
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.programs import command_name
from gpumem_exporter.model.snapshot import (
    Death,
    OrphanReason,
    Owner,
    ProcessInfo,
    ProcessKey,
    record_from,
)

_FORMAT, _VERSION = "gpumem-exporter state", 1
_SIGNATURE = f'{{"format": "{_FORMAT}"'.encode()
_MAX_HISTORY_BYTES = 16 * 1024
_NEIGHBOURS_COMMAND = re.compile(r"(?<=, but ).{1,15}(?= of .* \(PID \d+\) held )")


class FirstLabels(NamedTuple):
    """The labels that a process was first seen with. Its series keep them if it renames itself."""

    pid: int
    started: float
    command: str
    job_id: str
    job_name: str

    @property
    def key(self) -> ProcessKey:
        return self.pid, self.started


class KnownOrphan(NamedTuple):
    """A process with a reason to be called an orphan. Much of the evidence is gone by a restart."""

    key: ProcessKey
    since: dict[OrphanReason, float]  # seconds since boot
    abandoned: bool
    owner: Owner
    info: ProcessInfo
    program: str
    keepers: tuple[ProcessKey, ...]


class State(msgspec.Struct, frozen=True):
    """Everything that is saved. The field names are keys of the file."""

    holders: Holders  # the leak detector's histories
    names: tuple[FirstLabels, ...] = ()
    deaths: tuple[Death, ...] = ()
    findings: FindingsState = msgspec.field(default_factory=FindingsState)
    orphans: tuple[KnownOrphan, ...] = ()
    activity: tuple[tuple[str, ProcessKey, ActivityHistory], ...] = ()  # with the device's UUID


class _Header(msgspec.Struct):
    """The keys that decide whether a file applies to this exporter."""

    format: str
    version: int
    boot_id: str
    step_seconds: float


_HolderKey = Annotated[tuple[str | int | float, ...], msgspec.Meta(min_length=1)]


class _Histories(msgspec.Struct):
    """`State.holders` as it is saved. Each history is packed into bytes."""

    holders: list[tuple[str, _HolderKey, bytes]]  # kind, key, history
    free_ram: dict[str, bytes]
    gaps: list[tuple[tuple[int, int], ...]] = []  # for each holder, the steps that it was not seen


class UnusableStateError(Exception):
    """The file can't be restored. `reason` is the `result` label of gpumem_state_loaded_info."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def encode(state: State, boot_id: str) -> bytes:
    detectors = state.holders.detectors
    content = {
        **msgspec.structs.asdict(_Header(_FORMAT, _VERSION, boot_id, state.holders.step_seconds)),
        **msgspec.structs.asdict(state),
        "holders": [(*holder, _pack(detector.dump())) for holder, detector in detectors.items()],
        "gaps": [detector.history.gaps for detector in detectors.values()],
        "free_ram": {name: _pack(free.dump()) for name, free in state.holders.free_ram.items()},
        "activity": [
            (uuid, key, _pack(numbers))
            for uuid, key, history in state.activity
            if (numbers := history.dump())
        ],
        "deaths": [
            death._asdict()
            | {"card": death.card and death.card._asdict(), "owner": death.owner._asdict()}
            for death in state.deaths
        ],
    }
    # Formatting adds the space that _SIGNATURE has.
    return msgspec.json.format(msgspec.json.encode(content), indent=0)


def decode(text: bytes, boot_id: str, step_seconds: float) -> State:
    """Return the state that was saved in this boot. Raises UnusableStateError."""
    # A crash of the machine can leave our file empty, or full of zeros.
    if not (text.startswith(_SIGNATURE) or _SIGNATURE.startswith(text.strip(b"\0"))):
        raise UnusableStateError("foreign", "it is not a state file of gpumem-exporter")
    try:
        content = msgspec.json.decode(text, type=dict[str, Any])
        if content["version"] != _VERSION:
            raise UnusableStateError("foreign", "another version of the exporter wrote it")
        header = msgspec.convert(content, _Header)
        if header.boot_id != boot_id:
            raise UnusableStateError("rebooted", "it is from before a reboot, or another node's")
        if header.step_seconds != step_seconds:
            raise UnusableStateError("reconfigured", "growth.step_seconds has changed")
        content["holders"] = _holders(msgspec.convert(content, _Histories), step_seconds)
        content["deaths"] = list(map(_death, content["deaths"]))
        return msgspec.convert(content, State, dec_hook=_activity, str_keys=True)
    except (
        ArithmeticError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        msgspec.DecodeError,
        zlib.error,
    ) as error:
        raise UnusableStateError("corrupt", "it is cut short or corrupt") from error


def _holders(saved: _Histories, step_seconds: float) -> Holders:
    holders = Holders(step_seconds)
    for kind, key, packed in saved.holders:
        holders.detector((kind, key)).load(_unpack(packed))
    for detector, gaps in zip(holders.detectors.values(), saved.gaps, strict=False):
        detector.history.gaps = gaps
    for name, packed in saved.free_ram.items():
        holders.history_of_free(name).load(iter(_unpack(packed)))
    return holders


def _activity(_: type, saved: Any) -> object:
    """msgspec calls this for each type that it does not know. `Holders` is already decoded."""
    if isinstance(saved, Holders):
        return saved
    return ActivityHistory.load(_unpack(msgspec.convert(saved, bytes)))


def _death(saved: dict[str, Any]) -> Death:
    """Read an out-of-memory exit. Version 0.2.0 saved raw titles, which can hold secrets."""
    owner = record_from(Owner, saved["owner"])
    return record_from(
        Death,
        saved,
        card=saved["card"] and record_from(Card, saved["card"]),
        owner=owner._replace(command=command_name(owner.command)),
        why=_NEIGHBOURS_COMMAND.sub(lambda title: command_name(title[0]), saved["why"]),
    )


def _pack(numbers: Iterable[float]) -> bytes:
    """Compress an array of doubles. zlib's checksum also reveals a damaged history."""
    return zlib.compress(array("d", numbers), level=1)


def _unpack(packed: bytes) -> Iterable[float]:
    inflater = zlib.decompressobj()
    numbers = array("d", inflater.decompress(packed, _MAX_HISTORY_BYTES))
    if not (inflater.eof and math.isfinite(sum(numbers))):
        raise ValueError("the history is too long, or has a number that is not finite")
    return numbers
