"""Finds and reads this node's slurm.conf and gres.conf."""

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from glob import glob
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from gpumem_exporter.config import AllocationsConfig
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import Device
from gpumem_exporter.sources.host.blocking import TimeLimitedReader

from .numbering import NVIDIA_FILE, GpuConfig, GresEntry, device_file, gpu_order
from .steps import SlurmSteps

_CONFIGLESS_FOLDER = "/run/slurm/conf"
_USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", _CONFIGLESS_FOLDER)
_CONF_FLAG = re.compile(r"slurmd\b.* -f ?(/\S+)")
_REREAD_SECONDS = 30

_SETTING = re.compile(r'(\w+)\s*=\s*("[^"]*"|\S*)')
_INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
_GRES = re.compile(r"(\w+)(?::(?!no_consume)([^:]+?))??(?::no_consume)?(?::([0-9]{1,5}))?")
_MAX_NAMES = 100_000
_MAX_INCLUDE_DEPTH = 8

_IMPLY_CONTAIN = {"contain", "x11", "runinjob"}
# DeferBatch is left out: under Slurm 22.05 it does not imply Alloc, and a GPU that salloc took
# would be reported as free.
_IMPLY_ALLOC = {"alloc", "nohold", "forcerequeueonfail", *_IMPLY_CONTAIN}

_Line = dict[str, str]  # one line's settings, by lower-case key


class SlurmSetup(NamedTuple):
    """What Slurm's configuration says about this node."""

    gpus: GpuConfig = GpuConfig()
    shards: tuple[tuple[str, int], ...] = ()  # by file; those under "" are spread over all GPUs
    gres_types: frozenset[str] = frozenset()
    # PrologFlags=Alloc: the Prolog runs when a job is given the node, not at its first step there.
    prolog_at_allocation: bool = False
    # PrologFlags=Contain: a step daemon stays on the node for as long as the job has it.
    contains_jobs: bool = False
    has_epilog: bool = False

    def shards_of(self, card: Card, gpus: int) -> float:
        """Return the card's number of shards: 0 if it has none, or if that is unknown."""
        by_file = dict(self.shards)
        return by_file.get(device_file(card)) or by_file.get("", 0) / gpus


class SlurmConf:
    """Follows slurmd's configuration.

    Slurm's files are often on NFS, so the last setup stays in use while a read blocks or fails.
    """

    def __init__(self, config: AllocationsConfig, steps: SlurmSteps, timeout: float) -> None:
        self._config, self._steps = config, steps
        self._reader = TimeLimitedReader(lambda _: self._read(), timeout, max_stuck=1)
        self._due = 0.0
        self.setup, self.problem = SlurmSetup(), "reading slurm.conf blocks"

    def refresh(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _REREAD_SECONDS
            self._reader([0])

    def gpu_order(self, devices: Sequence[Device]) -> Sequence[str]:
        """Return a name for each of Slurm's GPU numbers, or nothing if the order is unknown."""
        cards = [device.card for device in devices if not device.partitioned]
        return self._config.slurm_gpus or gpu_order(self.setup.gpus, cards)

    def _read(self) -> None:
        command_line, environment = self._steps.daemon_invocation()
        try:
            file = self._find(command_line, environment)
            self.setup = read_setup(file, set(self._steps.node_names), command_line)
            self.problem = ""
        except FileNotFoundError as error:
            self.problem = f"there is no {error.filename}; see allocations.slurm_conf"
        except (OSError, ValueError) as error:
            self.problem = str(error)

    def _find(self, command_line: str, environment: dict[str, str]) -> Path:
        flag = _CONF_FLAG.search(command_line)
        named = (
            self._config.slurm_conf
            or (flag and flag[1])
            or environment.get("SLURM_CONF")
            or os.environ.get("SLURM_CONF")
        )
        folders = [_CONFIGLESS_FOLDER] if "--conf-server" in command_line else _USUAL_FOLDERS
        usual = [Path(folder, "slurm.conf") for folder in folders]
        return Path(named) if named else next(filter(Path.exists, usual), usual[0])


def read_setup(slurm_conf: Path, host_names: Collection[str], command_line: str = "") -> SlurmSetup:
    """Read slurm.conf and the gres.conf beside it.

    `command_line` is slurmd's, where a dynamic node has its Gres=. Raises OSError, or ValueError
    for a file that Slurm would refuse too.
    """
    lines = list(_lines(slurm_conf))
    settings = {key: value.lower() for line in lines for key, value in line.items()}
    names, node_gres = set(host_names), _settings(command_line).get("gres", "")
    default_gres = ""
    for line in lines:
        if line.get("nodename", "").lower() == "default":
            default_gres = line.get("gres", default_gres)
        elif our_names := _our_names(line, host_names):
            names.update(our_names)
            node_gres = line.get("gres", default_gres)
    gres = [
        line
        for line in _lines(slurm_conf.with_name("gres.conf"))
        if "nodename" not in line or names.intersection(expand(line["nodename"]))
    ]
    flags = set(settings.get("prologflags", "").split(","))
    return SlurmSetup(
        _gpu_config(gres, node_gres),
        _shards(_named(gres, "shard"), node_gres),
        frozenset(settings.get("grestypes", "").split(",")),
        prolog_at_allocation=bool(flags & _IMPLY_ALLOC),
        contains_jobs=bool(flags & _IMPLY_CONTAIN),
        has_epilog=bool(settings.get("epilog")),
    )


def _gpu_config(gres: list[_Line], node_gres: str) -> GpuConfig:
    entries = tuple(
        GresEntry(line.get("type", "").lower(), file, "links" in line)
        for line in _named(gres, "gpu")
        for file in _files(line)
    )
    counts = _counts(node_gres, "gpu")
    typed = {gpu_type: count for gpu_type, count in counts.items() if gpu_type}
    # A line for this node outranks the one for all nodes.
    detects = sorted((line for line in gres if "autodetect" in line), key=len)
    autodetect = detects[-1]["autodetect"].lower().partition(",")[0] if detects else ""
    return GpuConfig(entries, typed or counts, autodetect)


def _counts(node_gres: str, name: str) -> Counter[str]:
    """Count one resource by type, in a Gres= such as "gpu:a100:2,gpu:v100:2,shard:8"."""
    counts: Counter[str] = Counter()
    for item in re.sub(r"\(.*?\)", "", node_gres.lower()).split(","):
        if (match := _GRES.fullmatch(item)) and match[1] == name:
            counts[match[2] or ""] += int(match[3] or 1)
    return counts


def expand(hostlist: str) -> list[str]:
    """Expand a Slurm hostlist: "a[08-10],b" is a08, a09, a10 and b."""
    entries = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist)
    names = (name for entry in entries for name in _expand_entry(entry))
    return _at_most(names, hostlist)


def _expand_entry(entry: str) -> Iterator[str]:
    parts = re.split(r"\[([^\]]*)\]", entry)  # every other one was in brackets
    choices = [
        _at_most(_numbers(part), entry) if place % 2 else [part] for place, part in enumerate(parts)
    ]
    return map("".join, product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        if not (first + last).isdecimal():
            raise ValueError(f"[{ranges}] is not a list of numbers")
        yield from (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))


def _at_most(names: Iterator[str], source: str) -> list[str]:
    if len(found := list(islice(names, _MAX_NAMES + 1))) > _MAX_NAMES:
        raise ValueError(f"{source} has more than {_MAX_NAMES:,} names")
    return found


def _lines(file: Path, depth: int = 0, cluster: str = "") -> Iterator[_Line]:
    if depth > _MAX_INCLUDE_DEPTH:
        raise ValueError(f"{file} includes itself")
    text = re.sub(r"(?<!\\)#.*", "", file.read_text(errors="replace"))
    for line in re.sub(r"\\[ \t]*\n", "", text).splitlines():
        if include := _INCLUDE.match(line):
            pattern = str(file.parent / include[1].replace("%c", cluster))
            for included in sorted(glob(pattern)) if "*" in pattern else [pattern]:
                yield from _lines(Path(included), depth + 1, cluster)
        elif found := _settings(line):
            cluster = found.get("clustername", cluster).lower()
            yield found


def _settings(text: str) -> _Line:
    return {key.lower(): value.strip('"') for key, value in _SETTING.findall(text)}


def _our_names(line: _Line, host_names: Collection[str]) -> list[str]:
    """Return this node's names in a NodeName line. They need not be the host's name."""
    names = expand(line.get("nodename", ""))
    hosts = expand(line.get("nodehostname", "")) or names
    pairs = zip(names, hosts, strict=False)
    return [name for name, host in pairs if name in host_names or host in host_names]


def _named(gres: list[_Line], name: str) -> list[_Line]:
    return [line for line in gres if line.get("name", "").lower() == name]


def _files(line: _Line) -> list[str]:
    if "multiplefiles" in line:  # of one GPU
        files = expand(line["multiplefiles"])
        return [*filter(NVIDIA_FILE.fullmatch, files), *files][:1]
    return expand(line.get("file", ""))


def _shards(lines: list[_Line], node_gres: str) -> tuple[tuple[str, int], ...]:
    counts: dict[str, int] = {}
    for line in lines:
        files = [file for file in _files(line) if NVIDIA_FILE.fullmatch(file)] or [""]
        if (count := line.get("count", "")).isdecimal():
            counts |= {file: counts.get(file, 0) + int(count) // len(files) for file in files}
    in_slurm_conf = _counts(node_gres, "shard").total()
    return tuple((counts or {"": in_slurm_conf}).items())
