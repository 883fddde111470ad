"""The account of `run`, for a terminal. The page uses its wording too."""

import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import PurePosixPath

from gpumem_exporter.analysis import fixes, retention
from gpumem_exporter.analysis.account.records import Account, DeviceAccount, ProcessAccount
from gpumem_exporter.analysis.oom import remedies
from gpumem_exporter.analysis.oom.causes import Explanation
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.text import printable
from gpumem_exporter.model.units import duration, size
from gpumem_exporter.render.terminal import fact_lines

SIMULATED_NOTICE = "SIMULATED: no command ran, and every figure here is made up."
_MAX_UNREMARKABLE = 8
_MAX_RETAINERS = _MAX_SITES = 3
_MAX_CALLERS = 2
_BINDING = re.compile(r"\.(cpython-[^/]*|abi3)\.so$|/lib(ffi|torch|c10)[^/]*$")
_LIBRARY_FILE = re.compile(r"^<|/(site|dist)-packages/|/lib/python3[^/]*/|/bin/[^/.]+$")


def render(account: Account, width: int | None = None) -> str:
    """Return the account. With a `width`, each process's facts are wrapped to it."""
    lines = ["", SIMULATED_NOTICE] if account.simulated else [""]
    lines += [f"gpumem-exporter: {outcome(account)}", *account.notes]
    remarkable = sum(bool(p.out_of_memory or p.verdict == "leak") for p in account.processes)
    shown = account.processes[: remarkable + _MAX_UNREMARKABLE]
    for process in shown:
        lines += ["", f"PID {process.pid}  {process.command}"]
        lines += fact_lines(_facts(process, account.folder), label_width=10, width=width)
    if left_out := len(account.processes) - len(shown):
        lines += ["", f"{left_out} more were not seen to leak or die; --json has them."]
    return "".join(f"{printable(line)}\n" for line in lines)


def outcome(account: Account) -> str:
    command = shlex.join(account.command)
    command = command if len(command) <= 100 else f"{command[:97]}..."
    return f"{command} {account.ending} after {duration(account.seconds)}."


def verdict_name(process: ProcessAccount) -> str:
    return process.verdict.replace("_", " ").capitalize()


def death_name(death: Explanation) -> str:
    memory = "host RAM" if death.memory == "host" else "memory"
    cause = death.cause.replace("_", " ")
    return f"{'Out' if death.certain else 'Probably out'} of {memory}: {cause}"


def kept_by(process: ProcessAccount) -> list[str]:
    """Return a phrase for each variable that grew. "Filled by" names those that are only large."""
    if process.verdict != "leak" and (process.out_of_memory or process.verdict != "growing"):
        return []
    return [fixes.describe(each) + _pace(each) for each in process.retainers[:_MAX_RETAINERS]]


def holds(process: ProcessAccount) -> list[str]:
    where = {"host": " in host RAM"}
    return [fixes.describe(each) + where.get(each.memory, "") for each in process.largest]


def largest_variables(process: ProcessAccount) -> list[str]:
    contents = process.failure.contents if process.failure else None
    return [fixes.describe(each) for each in remedies.large_variables(contents)] if contents else []


def _pace(retainer: Retainer) -> str:
    """Return how fast a container gains items, or "" if that is unknown or very slow."""
    seconds = retention.seconds_between_gains(retainer) * retainer.gains
    if not (seconds and retainer.container and retainer.growth_count):
        return ""
    rate = retainer.growth_count / seconds
    for unit, name in ((1, "a second"), (60, "a minute"), (3600, "an hour")):
        if rate * unit >= 1.5:
            return f", growing by {rate * unit:,.0f} {name}"
    return ""


def failures(process: ProcessAccount) -> str:
    """Say how many failed allocations the program survived, or return "" if there were none."""
    count = process.failed_allocations or 1
    if not process.caught:
        return (
            f"{count:,} allocations failed in all." if process.out_of_memory and count > 8 else ""
        )
    failed = "An allocation failed" if count == 1 else f"{count:,} allocations failed"
    if process.caught.cause == "leak":
        return f"{failed} because of the leak, and it carried on."
    return f"{failed}, and it carried on. {'' if count == 1 else 'The last: '}{process.caught.why}"


def place(site: Site, process: ProcessAccount, folder: str) -> str:
    """Return a site's file and line, or its notebook cell."""
    if cell := process.cell_of(site):
        return f"cell {cell}, line {site.line}"
    return f"{site.file.removeprefix(f'{folder}/') if folder else site.file}:{site.position}"


def call_path(site: Site, process: ProcessAccount, folder: str) -> str:
    """Return what follows a site's place: who called it, and which library it called."""
    return _callers(site, process, folder) + _through(site)


def _callers(site: Site, process: ProcessAccount, folder: str) -> str:
    """Return ", called from" and the user's lines that led to a site, or "" if there are none."""
    lines = [(frame.file or "", frame.line or 0) for frame in site.stack]
    own = (site.file, site.line)
    above = lines[lines.index(own) + 1 :] if own in lines else []
    places = [
        place(Site(file, line), process, folder)
        for file, line in dict.fromkeys(above)
        if line and (file, line) != own and not _LIBRARY_FILE.search(file)
        if not process.cell_of(site) or process.cell_of(Site(file, line))
    ]
    return f", called from {', '.join(places[:_MAX_CALLERS])}" if places else ""


def _through(site: Site) -> str:
    """Return ", through" and the library function that a site called, or "" if none is known."""
    inner = takewhile(lambda frame: frame[:2] != (site.file, site.line), site.stack)
    libraries = [frame for frame in inner if frame.file and not frame.line]
    if not (site.native and site.line and libraries):
        return ""
    # The outermost is the one that the user's code called. Bindings between them say little.
    frames = [f for f in libraries if not _BINDING.search(f.file or "")] or libraries
    named = [frame for frame in frames if frame.function]
    file, _, function = (named or frames)[-1]
    library = PurePosixPath(file or "").name
    return f", through {function} in {library}" if function else f", through {library}"


def peaks(device: DeviceAccount) -> str:
    figures = (
        (device.peak_driver_bytes, "in all"),
        (device.peak_reserved_bytes, "reserved"),
        (device.peak_live_bytes, "live"),
    )
    text = ", ".join(f"{size(count)} {name}" for count, name in figures if count is not None)
    where = "" if device.gpu is None else f"GPU {device.gpu}: "
    limit = f" (limit {size(device.limit_bytes)})" if device.limit_bytes else ""
    return f"{where}{text}{limit}"


def _facts(process: ProcessAccount, folder: str) -> Iterator[tuple[str, str]]:
    for device in process.devices:
        yield "Peak", peaks(device)
    yield from _labelled("Holds", holds(process))
    yield "Verdict", f"{verdict_name(process)}. {process.summary}"
    if death := process.out_of_memory:
        yield "Died", f"{death_name(death)}. {death.why}"
        if death.split and death.cause != "leak":
            yield "Filled by", death.split
    if process.failure and (site := process.failure.site) and site.native:
        yield "Asked at", place(site, process, folder) + call_path(site, process, folder)
    if failed := failures(process):
        yield "Failed", failed
    yield from _labelled("Kept by", kept_by(process))
    yield from _labelled("Allocated", _site_lines(process, folder))
    for note in process.notes:
        yield "Note", note
    for index, step in enumerate(process.steps):
        yield "or" if index else steps_name(process), step


def _labelled(label: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Give the label to the first line only."""
    for index, line in enumerate(lines):
        yield "" if index else label, line


def _site_lines(process: ProcessAccount, folder: str) -> Iterator[str]:
    for site in process.sites[:_MAX_SITES]:
        amount = f"{size(site.growth_bytes)} at " if len(process.sites) > 1 else ""
        yield amount + place(site, process, folder) + call_path(site, process, folder)
        if source := process.source_line(site):
            yield f"    {source}"


def steps_name(process: ProcessAccount) -> str:
    return "To settle" if process.verdict == "growing" and not process.out_of_memory else "Fix"
