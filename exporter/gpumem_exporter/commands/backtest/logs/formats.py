"""The formats of particular tools. A log in none of these is read as a table: see table.py."""

import re
from collections.abc import Sequence

from gpumem_exporter.model.text import label_value

from ..records import AmbiguousInput, Labels
from ..sizes import MIB
from .columns import DELIMITERS, split
from .rows import LogFormat, LogRow, UnreadableLine
from .table import Dmon, read_size

_SMI_GPU = re.compile(r"\| (\d+) [^|]*\| \w+:\w\w:\w\w\.\w ")
_SMI_MEMORY = re.compile(r"\|[^|]*\| (\d{1,7})MiB / (\d{1,7})MiB \|")
_SMI_MIG = re.compile(r"\| +(\d+) +(\d+) +\d+ +\d+ +\| +(\d{1,7})MiB / +(\d{1,7})MiB")
_SMI_PROCESS = re.compile(
    r"\| (\d+) (?:(?:(\d+)|N/A) \S+ )?(\d{1,10}) [A-Z+]+ (.*) (\d{1,7})MiB \|"
)
_GPUSTAT_TITLE = re.compile(r"(\S+) (.*\d:\d\d.*?)(?: \d{3}\.[\d.]+| N/A)?")
_GPUSTAT_GPU = re.compile(r"\[(\d+)\] [^|]*\|[^|]*\| *(\d{1,7}) / +(\d{1,7}) MB")
_WANDB_MEMORY = re.compile(
    r"(?:(.*) - )?system[/.]gpu\.(process\.)?(\d+)\.memoryAllocated(Bytes)?", re.I
)
_WANDB_MARK = re.compile(r"system[/.]gpu\.", re.I)
_WANDB_TIME = re.compile(r"relative time.*|wall time|_timestamp|_runtime", re.I)


def _gpu_labels(index: str, mig_instance: str | None = None) -> Labels:
    return (("gpu", index), ("mig_instance", mig_instance)) if mig_instance else (("gpu", index),)


class SmiTable(LogFormat):
    """What plain `nvidia-smi` prints: a date, then boxes of GPUs, MIG instances and processes."""

    name = "nvidia-smi's table"

    def prepare(self, preview: list[str]) -> None:
        self.columns = {"time": "date lines", "used": "Memory-Usage", "process": "GPU Memory"}
        self._index: str | None = None  # of the GPU on the previous line
        # Under MIG a process fills its instance, so the whole card is not judged.
        self._mig_cards = {found[1] for found in map(_SMI_MIG.match, preview) if found}

    def read(self, line: str) -> Sequence[LogRow]:
        line, index, self._index = " ".join(line.split()), self._index, None
        owner: Labels = ()
        if not line.startswith(("|", "+")):
            return self._read_date_line(line)
        if found := _SMI_MIG.match(line):
            gpu, sizes = _gpu_labels(found[1], found[2]), [found[3], found[4]]
        elif index and index not in self._mig_cards and (found := _SMI_MEMORY.match(line)):
            gpu, sizes = _gpu_labels(index), [found[1], found[2]]
        elif found := _SMI_PROCESS.match(line):
            gpu, sizes = _gpu_labels(found[1], found[2]), [found[5]]
            owner = (("command", label_value(found[4])), ("pid", found[3]))
        else:
            self._index = found[1] if (found := _SMI_GPU.match(line)) else None
            return ()
        return [LogRow(self._time(self._poll_date), gpu, owner, *(int(n) * MIB for n in sizes))]


class Gpustat(LogFormat):
    """What `gpustat` prints: a line with the host and the date, then a line for each GPU."""

    name = "gpustat"

    def prepare(self, preview: list[str]) -> None:
        self.columns = {"time": "date lines", "used": "USED / TOTAL MB"}
        self._host = ""

    def read(self, line: str) -> Sequence[LogRow]:
        line = " ".join(line.split())
        if found := _GPUSTAT_GPU.match(line):
            gpu = (("gpu", found[1]), ("instance", self._host))
            used, total = int(found[2]) * MIB, int(found[3]) * MIB
            return [LogRow(self._time(self._poll_date), gpu, (), used, total)]
        if not (title := _GPUSTAT_TITLE.fullmatch(line[:200])):
            raise UnreadableLine("without the log's columns")
        self._host, self._poll_date = label_value(title[1]), title[2]
        return ()


class WandbExport(LogFormat):
    """The CSV of a Weights & Biases chart: a time, then a column for each run and GPU."""

    name = "Weights & Biases export"
    has_total = False

    def prepare(self, preview: list[str]) -> None:
        self._header = next(filter(_WANDB_MARK.search, preview))
        self._delimiter = max(DELIMITERS, key=self._header.count)
        self._names = names = [name.strip() for name in split(self._header, self._delimiter)]
        times = [place for place, name in enumerate(names) if _WANDB_TIME.fullmatch(name)]
        # A GPU can have several columns. Bytes go before percent, and `gpu` before `gpu.process`.
        matches = filter(None, map(_WANDB_MEMORY.fullmatch, names))
        self._gpus: dict[Labels, tuple[int, bool]] = {}  # each one's place, and if it is in bytes
        for found in sorted(matches, key=lambda found: (not found[4], bool(found[2]))):
            run = (("run", label_value(found[1])),) if found[1] else ()
            column = names.index(found[0]), bool(found[4])
            self._gpus.setdefault((("gpu", found[3]), *run), column)
        if not times or not self._gpus:
            raise AmbiguousInput(
                "this Weights & Biases export lacks the time or the allocated memory. Export the "
                "chart 'GPU Memory Allocated (Bytes)', with 'Relative Time' as its X axis"
            )
        if not self._options.total:
            raise AmbiguousInput("Weights & Biases omits the GPU's size. Give it: --total 80GiB")
        self._time_place = times[0]
        used = ", ".join(names[place] for place, _ in self._gpus.values())
        self.columns = {"time": names[times[0]], "used": used}

    def read(self, line: str) -> Sequence[LogRow]:
        if line == self._header:
            return ()
        cells = split(line, self._delimiter)
        if len(cells) != len(self._names):
            raise UnreadableLine("without the log's columns")
        time, rows = self._time(cells[self._time_place]), []
        mark = self._options.decimal_mark or ("point" if self._delimiter == "," else None)
        for gpu, (place, in_bytes) in self._gpus.items():
            unit = 1 if in_bytes else self._options.total // 100
            if (used := read_size(cells[place], unit, mark)) is not None:  # empty between runs
                rows.append(LogRow(time, gpu, (), used))
        return rows


# Each format, with a pattern that some early line has in that format and in no other.
FORMATS: dict[type[LogFormat], re.Pattern[str]] = {
    SmiTable: re.compile(r"^\s*\| NVIDIA-SMI "),
    Gpustat: _GPUSTAT_GPU,
    WandbExport: _WANDB_MARK,
    Dmon: re.compile(r"^# ?(?:Date +)?(?:Time +)?gpu +(?:pid|pwr|sm|fb|mclk)\b"),
}
