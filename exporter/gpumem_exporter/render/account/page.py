"""The account of `run`, as one self-contained page."""

import textwrap

from gpumem_exporter.analysis.account.records import Account, DeviceAccount, ProcessAccount
from gpumem_exporter.analysis.oom.remedies import PART_NAMES
from gpumem_exporter.model.pools import Site
from gpumem_exporter.render import html
from gpumem_exporter.render.chart import ChartSeries

from . import text

_COLOURS = {"driver": "var(--faint)", "reserved": "var(--amber)", "live": "var(--blue)"}
_TONES = {
    "leak": "bad",
    "growing": "warn",
    "levelled_off": "good",
    "steady": "good",
    "too_short": "warn",
    "unknown": "warn",
}


def render(account: Account) -> str:
    return html.render(
        "run.html",
        account=account,
        wording=text,
        tones=_TONES,
        part_names=PART_NAMES,
        series=_series,
        host_series=_host_series,
        source_lines=_source_lines,
    )


def _series(device: DeviceAccount, process: ProcessAccount) -> list[ChartSeries]:
    """Return the lines of one device's graph."""
    failed_at, death = process.failed_at, process.out_of_memory
    series = [
        ChartSeries(name, _COLOURS[name.split()[0]], points, to_last_point=failed_at is not None)
        for name, points in device.curves
    ]
    end = max([failed_at or 0, *(points[-1][0] for _, points in device.curves)])
    highest = max((value for _, points in device.curves for _, value in points), default=0)

    def add_level(name: str, colour: str, level: int) -> None:
        series.append(ChartSeries(name, colour, [(0, level), (end, level)], dashed=True))

    # A limit far above the curves would flatten them, so it is drawn only if it mattered.
    limit = device.limit_bytes or 0
    shows_limit = 0 < limit <= 3 * highest
    if shows_limit:
        add_level("limit", "var(--warn)", limit)
    gpu_cause = death.cause if death and death.memory == "gpu" else None
    card_mattered = gpu_cause == "neighbour" or (gpu_cause and not shows_limit)
    if device.total_bytes and (card_mattered or device.total_bytes <= 3 * highest):
        add_level("size of the card", "var(--ink)", device.total_bytes)
        whole_card = [point for point in device.whole_card if point[0] <= end + 1]
        if max((used for _, used in whole_card), default=0) > highest + device.total_bytes / 20:
            series.append(ChartSeries("with other processes", "var(--good)", whole_card))
    if failed_at is not None:
        top = max((value for line in series for _, value in line.points), default=0)
        moment = [(failed_at, 0), (failed_at, top)]
        series.append(ChartSeries("out of memory", "var(--bad)", moment, dashed=True))
    return series


def _host_series(process: ProcessAccount) -> list[ChartSeries]:
    """Return the line of host RAM, if that is what grew or ran out."""
    death = process.out_of_memory
    if process.grew_in == "host" or (death and death.memory == "host"):
        return [ChartSeries("host RAM, with its workers'", "var(--blue)", process.host)]
    return []


def _source_lines(site: Site, process: ProcessAccount) -> list[tuple[int, str]]:
    """Return numbered lines without their common indent, which would fill a phone's screen."""
    lines = process.lines_around(site)
    return list(zip(lines, textwrap.dedent("\n".join(lines.values())).split("\n"), strict=False))
