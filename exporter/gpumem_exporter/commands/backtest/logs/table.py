"""Logs with a row on each line: CSV, columns between spaces, and `nvidia-smi dmon`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter

from gpumem_exporter.model.text import label_value

from ..records import AmbiguousInput, Labels
from ..sizes import MAX_BYTES, MIB, UNITS, parse_size
from . import columns
from .columns import DELIMITERS, OWNER_LABELS, SIZES, SPACES, Layout, header_layouts, split
from .rows import GPU_ID_LABELS, LogFormat, LogRow, UnreadableLine, date_in

_GPU_LABELS = tuple(sorted({*GPU_ID_LABELS, "instance"}))
_UNKNOWN = ("", "n/a", "na", "nan", "null", "none", "-")
_DATE = re.compile(r"\d\d[-/.]?\d\d +\d+:\d")  # and a time of day, in two cells between spaces
_OTHER_FORMATS = (
    "For a format other than CSV, nvidia-smi's table, dmon, gpustat or W&B, log this instead: "
    "nvidia-smi --query-gpu=timestamp,index,uuid,memory.used,memory.total --format=csv -l 60"
)


class NoHeader(AmbiguousInput):
    """A table has no header. Another file's may fit: only the first of rotated files has one."""


def _is_unknown(cell: str) -> bool:
    """nvidia-smi prints a missing value in brackets: [N/A], [Not Supported], [GPU is lost]."""
    return cell.strip().lower() in _UNKNOWN or cell.lstrip().startswith("[")


@lru_cache(maxsize=2**14)
def read_size(cell: str, unit: int, decimal_mark: str | None) -> int | None:
    """Return a cell's size in bytes, or None if the cell says that it is unknown."""
    digits = cell.strip().removesuffix(" MiB") if unit == MIB else cell.strip()
    try:
        if digits.isdecimal() and (size := int(digits) * unit) <= MAX_BYTES:
            return size  # the usual case, made quick
        return None if _is_unknown(cell) else parse_size(cell, unit, decimal_mark)
    except ValueError:
        raise UnreadableLine("with no possible size as memory") from None


def _label_reader(names: tuple[str, ...], layout: Layout) -> Callable[[list[str]], Labels]:
    present = [name for name in names if name in layout.places]
    if not present:
        return lambda cells: ()

    @lru_cache(maxsize=2**16)
    def labels(texts: tuple[str, ...]) -> Labels:
        pairs = zip(present, texts, strict=False)
        found = {name: label_value(text.strip()) for name, text in pairs if not _is_unknown(text)}
        if "pid" in present:
            # Spreadsheets and pandas format a PID as they do any number.
            found["pid"] = re.sub(r"[.,]0$|[.,\s](?=\d{3})", "", found.get("pid", ""))
            if not re.fullmatch(r"[0-9]{1,10}", found["pid"]):
                raise UnreadableLine("with no PID")
        elif not found:
            raise UnreadableLine("with no GPU named")
        return tuple(found.items())

    # The extra place makes itemgetter return a tuple even for one name.
    pick = itemgetter(*(layout.places[name] for name in present), layout.places[present[0]])
    return lambda cells: labels(pick(cells))


class TableFormat(LogFormat):
    """Rows under a header. The time is a column, or a date line before each poll, as from cron."""

    name = "table"

    def prepare(self, preview: list[str]) -> None:
        self._previous_line, self._obeys_headers = "", True
        is_csv = any(
            each.names[1:] for line in preview for each in header_layouts(line, DELIMITERS)
        )
        data = [line for line in preview if re.search(r"\d", line)]
        data = [line for line in data if not header_layouts(line, DELIMITERS)]
        undated = [line for line in data if not date_in(line)]
        dates = len(data) - len(undated)
        # A few dates among many rows mark restarts of the logger. If nearly every line looks like
        # a date, the lines are rows with spaces between a time and numbers.
        self._has_date_lines = dates >= max(2, len(data) / 100) and (
            is_csv or len(undated) > dates / 10
        )
        layout = self._find_layout(preview, undated if self._has_date_lines else data)
        self._has_date_lines &= "time" not in layout.places
        self._use(layout)
        self._layouts.append(layout)
        self.has_time = "time" in self.columns
        self.names_gpu = not layout.places.keys().isdisjoint({*GPU_ID_LABELS, "pid"})
        self.has_total = not layout.places.keys().isdisjoint({"total", "free"})

    def _find_layout(self, preview: list[str], data: list[str]) -> Layout:
        # Commas come last, because beside another delimiter they are decimal marks.
        common = (each for each in ";\t|," if sum(each in line for line in data) > len(data) / 2)
        delimiter = next(common, SPACES)

        @lru_cache
        def usual_row(delimiter: str) -> tuple[int, str]:
            widths = [len(columns.filled_cells(line, delimiter)) for line in data]
            [(usual, _)] = Counter(widths).most_common(1)
            return usual, data[widths.index(usual)].strip("\n")

        def fits(layout: Layout) -> bool:
            width, example = usual_row(layout.delimiter)
            if "command" in layout.places and width > len(layout.names):
                return True  # the process's name may contain the delimiter
            return width <= len(layout.names) <= len(split(example, layout.delimiter))

        def is_plausible(header: Layout) -> bool:
            """One name, or names between spaces, may be mere words. The rows must bear them out."""
            if header.names[1:] and header.delimiter != SPACES:
                return True
            example = usual_row(header.delimiter)[1]
            if header.delimiter != delimiter or not fits(header):
                return False
            size = split(example, delimiter)[header.places[next(iter(header.units))]]
            has_date = "date" in header.places
            return has_date == bool(_DATE.search(example)) and bool(re.match(r"\s*[-\d[]", size))

        headers = [
            each for line in preview for each in header_layouts(line, DELIMITERS + delimiter)
        ]
        if not data:
            if not headers:
                raise AmbiguousInput(f"it has no rows of numbers. {_OTHER_FORMATS}")
            return headers[0]
        # A title such as "GPU memory" reads as a header of one column, so a fuller one wins.
        headers = [each for each in headers if is_plausible(each)]
        headers = [each for each in headers if len(each.places) > 1] or headers
        own = next(filter(fits, headers), None)
        delimiter = (own or headers[0]).delimiter if headers else delimiter
        width, example = usual_row(delimiter)
        shape = f"its rows have {width}, as in: {example:.200}"
        advice = "Name every column with --columns, using _ for those that don't matter, as in "
        if self._has_date_lines:
            advice += "--columns memory.used,_,memory.total,_ (the date lines give the time)"
        else:
            advice += "--columns timestamp,_,memory.used,memory.total"
        if self._options.columns and (not own or own.doubt or len(self._options.files) == 1):
            given = columns.layout_of(self._options.columns.split(","), delimiter)
            if not given:
                raise AmbiguousInput(f"--columns names no memory.used. {advice}")
            if not fits(given):
                raise AmbiguousInput(f"--columns names {len(given.names)}, but {shape}")
            self._obeys_headers = False
            return given
        if own:
            return own
        if headers:
            cause = f"its header has {len(headers[0].names)} columns, but {shape}"
            raise AmbiguousInput(f"{cause}. {advice}")
        alike = [each for each in self._layouts if each.delimiter == delimiter and fits(each)]
        if alike and all(each == alike[0] for each in alike):
            self.name = "table, with the header of the logs beside it"
            return alike[0]
        cause = f"no header names its columns, memory.used among them; {shape}"
        raise NoHeader(f"{cause}. {advice}. {_OTHER_FORMATS}")

    def _use(self, layout: Layout) -> None:
        places, names = layout.places, layout.names
        if layout.doubt:
            plain = {place: meaning for meaning, place in places.items()}
            plain |= {places[size]: f"memory.{size}_{unit}" for size, unit in layout.units.items()}
            flag = ",".join(plain.get(place, "_") for place in range(len(names)))
            raise AmbiguousInput(
                f"{layout.doubt}. Name the GPU's columns with --columns. To take "
                f"{', '.join(names[places[size]] for size in layout.units)}: --columns {flag}"
            )
        self._layout, self._width = layout, len(names)
        dated = {"time": "date lines"} if self._has_date_lines else {}
        self.columns = dated | {meaning: names[place] for meaning, place in places.items()}
        self._gpu = _label_reader(_GPU_LABELS, layout)
        self._owner = _label_reader(OWNER_LABELS, layout)
        self._sizes = [
            (SIZES.index(size), places[size], UNITS[unit]) for size, unit in layout.units.items()
        ]
        self._mark = self._options.decimal_mark or ("point" if layout.delimiter == "," else None)
        self._time_place, self._date_place = places.get("time"), places.get("date")
        if re.search(r"ms\W*$", self.columns.get("time", ""), re.I):
            self._clock.elapsed_unit = 0.001

    def read(self, line: str) -> Sequence[LogRow]:
        if self._has_date_lines and date_in(line):
            return self._read_date_line(line)
        try:
            return (self._row(line),)
        except UnreadableLine:
            if not self._read_header(line):
                raise
            return ()

    def _read_header(self, line: str) -> bool:
        """Return whether the line is a header. A later header may change the columns."""
        current = self._layout
        found = header_layouts(line, DELIMITERS + current.delimiter)
        if any(each.names == current.names for each in found):
            return True
        found = [each for each in found if len(each.places) > 1 and each.delimiter != SPACES]
        if found and self._obeys_headers:
            if ("time" in found[0].places) != ("time" in current.places):
                raise AmbiguousInput("only some of its headers have a time. Split it in two files")
            self._use(found[0])
        return bool(found)

    def _row(self, line: str) -> LogRow:
        cells = split(line, self._layout.delimiter)
        if len(cells) != self._width:
            self._fit(cells)
        if line[-1] != "\n" and self._is_cut(cells[-1]):
            raise UnreadableLine("cut short")
        if self._time_place is None:
            time = self._time(self._poll_date) if self._poll_date else 0.0
        else:
            text = cells[self._time_place]
            if self._date_place is not None and text.lstrip().find(":") in (1, 2):
                text = f"{cells[self._date_place]} {text}"
            time = self._time(text)
        sizes: list[int | None] = [None] * len(SIZES)
        for which, place, unit in self._sizes:
            sizes[which] = read_size(cells[place], unit, self._mark)
        used, total, free, reserved = sizes
        if not (owner := self._owner(cells)):
            if used is None and total and free is not None and "used" not in self._layout.places:
                used = max(0, total - free - (reserved or 0))
            elif used is not None and free is not None and not total:
                total = used + free + (reserved or 0)
            elif used is not None and free is None and total and reserved:
                free = max(0, total - used - reserved)
        if self._has_date_lines and not self._poll_date:
            raise UnreadableLine("before the first date line")
        self._previous_line = line
        return LogRow(time, self._gpu(cells), owner, used, total or None, free)

    def _fit(self, cells: list[str]) -> None:
        while len(cells) > self._width and not cells[-1].strip():
            cells.pop()
        extra, name = len(cells) - self._width, self._layout.places.get("command")
        if extra > 0 and name is not None:  # nvidia-smi does not quote a name that has commas
            parts = slice(name, name + extra + 1)
            cells[parts] = [self._layout.delimiter.join(cells[parts])]
        elif extra:
            raise UnreadableLine("without the log's columns")

    def _is_cut(self, last_cell: str) -> bool:
        """Check a last line that has no newline: 24564 cut to 245 would still read as a number."""
        before = "".join(split(self._previous_line, self._layout.delimiter)[-1:]).strip()
        is_used = self._width - 1 in self._layout.places.values()
        return is_used and len(last_cell.strip()) < len(before)


class Dmon(TableFormat):
    """`nvidia-smi dmon` or `pmon`. Memory in use is `fb`; `mem` is the load on the memory bus."""

    name = "nvidia-smi dmon"

    def _find_layout(self, preview: list[str], data: list[str]) -> Layout:
        names = next(line for line in preview if re.match("#.*gpu ", line)).lstrip("#").split()
        if "fb" not in names or not (layout := columns.layout_of(names, SPACES)):
            advice = "Log it with: nvidia-smi dmon -s m -o DT"
            raise AmbiguousInput(f"this dmon log has no fb column, the memory in use. {advice}")
        return layout

    def _read_header(self, line: str) -> bool:
        if re.match("#.*gpu ", line):
            self._use(self._find_layout([line], []))
        return line.startswith("#")
