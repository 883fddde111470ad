"""Works out what each column of a table means, from nvidia-smi's names or from people's own."""

import csv
import re
from functools import lru_cache
from typing import NamedTuple

from ..sizes import UNITS

DELIMITERS, SPACES = ",;\t|", " "
OWNER_LABELS = ("command", "pid", "user")
SIZES = ("used", "total", "free", "reserved")
_MEMORY = "(?:gpu|fb)?(?:memory|mem|vram|fb)"
# Patterns for names in lower case, without unit and punctuation. An earlier pattern is preferred.
_NAMES = {
    "time": (
        "timestamp",
        "(?:date|unix|epoch|iso|utc|local|wall)?(?:time|timestamp|ts|epoch|unix)(?:s|ms|utc|iso)?",
        "elapsed(?:time)?(?:s|ms|sec|seconds)?|date",
    ),
    "date": ("date|day",),
    "used": (
        "usedgpumemory|(?:process|proc)(?:gpu)?(?:memory|mem)(?:used)?",
        f"{_MEMORY}(?:used|usage)|(?:gpu)?used(?:{_MEMORY})?",
        _MEMORY,
    ),
    "total": (f"{_MEMORY}total|(?:gpu)?total(?:{_MEMORY})?",),
    "free": (f"{_MEMORY}free|(?:gpu)?free(?:{_MEMORY})?",),
    "reserved": ("memoryreserved",),
    "gpu": ("(?:gpu|device)(?:index|idx|id)", "index|idx", "gpu|device"),
    "gpu_uuid": ("(?:gpu)?uuid",),
    "instance": ("(?:host|node)(?:name)?|instance",),
    "pci_address": ("(?:pci|gpu)?busid",),
    "serial": ("(?:gpu)?serial",),
    "pid": ("pid|processid",),
    "command": ("process(?:name)?|command|cmd", "name"),
    "user": ("user(?:name)?",),
}
_UNIT = re.compile(rf"[\W_]({'|'.join(UNITS)})\W*$")
_OF_GPU = re.compile(r"gpu|vram|fb|^memory\.")  # the last is nvidia-smi's spelling
_OF_HOST = re.compile(r"cpu|swap|rss|(?<![a-z])ram|(?:host|sys|system)[\W_]?mem")
_SPACED_CELL = re.compile(r"\S+(?: (?:[KMG]i?B|%|W)(?!\S))?")


class Layout(NamedTuple):
    """A table's columns. `places` and `units` are by meaning, as in _NAMES."""

    delimiter: str
    names: tuple[str, ...]
    places: dict[str, int]
    units: dict[str, str]
    doubt: str | None  # why the names don't settle which column is the GPU's memory


def split(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line. Alone, a line's stray quote can't swallow later rows."""
    if delimiter == SPACES:
        return _SPACED_CELL.findall(line)
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:  # then the quote is just a part of a name
        return line.split(delimiter)


def filled_cells(line: str, delimiter: str) -> list[str]:
    """Return the cells without the empty ones at the end, which spreadsheets add."""
    return split(line.rstrip(f"{delimiter} \n"), delimiter)


def layout_of(names: list[str], delimiter: str) -> Layout | None:
    """Return None unless the names tell how much memory is in use."""
    names = [name.strip() for name in names]
    lower = [name.lower() for name in names]
    units = [unit[1] if (unit := _UNIT.search(name)) else "mib" for name in lower]
    bare = [re.sub(r"[^a-z0-9%]", "", _UNIT.sub("", name)) for name in lower]

    def candidates(meaning: str, among: list[int]) -> list[int]:
        ranks = ([n for n in among if re.fullmatch(each, bare[n])] for each in _NAMES[meaning])
        return next(filter(None, ranks), [])

    every = list(range(len(names)))
    of_gpu = [n for n in every if _OF_GPU.search(lower[n])]
    found = {meaning: candidates(meaning, every) for meaning in _NAMES}
    # In a log that also covers the host, a size counts only if its name says that it is the GPU's.
    plain_used = candidates("used", [n for n in every if n not in of_gpu])
    may_be_ram = None
    if any(map(_OF_HOST.search, lower)) or (plain_used and candidates("used", of_gpu)):
        found |= {meaning: candidates(meaning, of_gpu) for meaning in SIZES}
        if plain_used and not found["used"]:
            found["used"], may_be_ram = plain_used, f"{names[plain_used[0]]!r} may be host RAM"
    places = {meaning: found[meaning][0] for meaning in found if found[meaning]}
    if "used" not in places and not {"total", "free"} <= places.keys():
        return None
    if places.get("date") == places.get("time"):
        places.pop("date", None)
    if "pid" not in places:  # then `name` is the GPU's model
        places = {meaning: n for meaning, n in places.items() if meaning not in OWNER_LABELS}
    ties = (
        f"{' and '.join(repr(names[n]) for n in found[meaning])} could each be the {meaning} memory"
        for meaning in SIZES
        if len(found[meaning]) > 1
    )
    size_units = {meaning: units[n] for meaning, n in places.items() if meaning in SIZES}
    return Layout(delimiter, tuple(names), places, size_units, next(ties, may_be_ram))


@lru_cache(maxsize=64)
def header_layouts(line: str, delimiters: str) -> list[Layout]:
    """Return the ways to read a line as a header, those that explain the most columns first."""
    if not re.search("used|usage|free|mem|vram|(?<![\\da-f-])fb", line.lower()):
        return []
    readings = [(filled_cells(line, each), each) for each in delimiters if each != SPACES]
    if SPACES in delimiters:
        # Names can have single spaces in them. One name can stand over a date and a time of day.
        for text in (line, re.sub(r"(?i)\b(?=time)", "date  ", line, count=1)):
            readings += [(re.split(gap, text.strip()), SPACES) for gap in ("  +", r" +(?![\[( ])")]
    layouts = [
        layout_of(names, delimiter)
        for names, delimiter in readings
        if not any(name.strip().isdecimal() for name in names)
    ]
    return sorted(filter(None, layouts), key=lambda layout: -len(layout.places.keys() - {"date"}))
