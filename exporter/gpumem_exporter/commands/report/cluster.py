"""`report --at` without a node: who held GPU memory in the whole cluster.

The server adds up and ranks, so the number of queries and the size of their answers do not grow
with the fleet.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from gpumem_exporter.model.units import count, size

from .archive import Archive, Values, in_parallel, node_of, process_matchers
from .document import Clock, Document, Section, Table, name_in_ranking, ranking_sections
from .moment import HOLDER_HEADER, OWNER, RULES_SECONDS, PastHolder, read_holders
from .spans import Span

MAX_ROWS = 1000  # of each ranking
_USED = "gpumem_process_memory_used_bytes"
_NODE = "cluster, instance"
_OWNER = f"{_NODE}, {', '.join(OWNER)}, account"
_SERIES = "node, gpu, gpu_uuid, pid, command, state"
_WORKLOAD = "namespace, user, workload, job_name"


class Share(NamedTuple):
    """One row of a ranking."""

    name: str | None
    used_bytes: float
    wasted_bytes: float | None  # idle, stopped, orphaned or stalled


def cluster_report(
    archive: Archive, at: float, rankings: Sequence[str], top: int, clock: Clock
) -> Document:
    counts, sizes = _totals(archive, at)
    simulated = bool(counts.pop("simulated_nodes"))
    ranked: dict[str, list[Share]] = {}
    holders, sections = [], []
    if counts["nodes"]:
        has_rules = bool(counts["nodes_with_rules"])
        shares = in_parallel(lambda by: _ranking(archive, at, by, has_rules), rankings)
        ranked, holders = dict(zip(rankings, shares, strict=True)), _largest_holders(archive, at)
        in_use = f"{size(sizes['used_bytes'])} of {size(sizes['total_bytes'])} in use"
        facts = [
            ("GPUs", f"{count(counts['gpus'], 'GPU')} on {count(counts['nodes'], 'node')}."),
            ("Memory", f"{in_use}; processes hold {size(sizes['held_bytes'])}."),
        ]
        sections.append(Section(f"GPU memory of the cluster at {clock.at(at)}", facts))
        sections += ranking_sections({by: _table(by, ranked[by], top) for by in ranked})
        notes = _notes(counts, holders)
    else:
        is_gap = archive.oldest is not None and archive.oldest <= at
        cause = "That is a gap in the data." if is_gap else clock.retention(archive.oldest)
        notes = [f"Prometheus has nothing on any node at {clock.at(at)}.", cause]
    records, cells = [], []
    for holder in holders:
        node, gpu = node_of(holder.labels), holder.labels.get("gpu", "")
        cluster = holder.labels.get("cluster")
        records.append({"cluster": cluster, "node": node, "gpu": gpu, **holder.record})
        cells.append((node, gpu, *holder.cells))
    if cells:
        table = Table(("node", "GPU", *HOLDER_HEADER), cells, 7, top)
        sections.append(Section("The largest processes", table=table))
    entries = {by: [share._asdict() for share in ranked[by]] for by in ranked}
    total = {**counts, **sizes}
    return Document(
        title="Who held GPU memory",
        notes=notes,
        sections=sections,
        data={"report": "cluster", "at": at, "total": total, "by": entries, "holders": records},
        columns=("by", *Share._fields),
        rows=[{"by": by} | entry for by in entries for entry in entries[by]],
        simulated=simulated,
        found=counts["nodes"] != counts["nodes_without_driver"],
    )


def _current(archive: Archive, metric: str) -> str:
    """Return PromQL for the series in each node's last scrape, or in the rules' last result."""
    selector, up = archive.select(metric), archive.select("gpumem_up")
    if ":" in metric:
        return f"last_over_time({selector}[{RULES_SECONDS}s])"
    last_scrape = f"on ({_NODE}) group_left () max by ({_NODE}) (timestamp({up}))"
    return f"({selector} and timestamp({selector}) >= {last_scrape})"


def _once(archive: Archive, metric: str) -> str:
    """Return PromQL for the current series, with only one of the copies that replicas have."""
    return f"max by ({_OWNER}, {_SERIES}) ({_current(archive, metric)})"


def _totals(archive: Archive, at: float) -> tuple[dict[str, int], dict[str, int | None]]:
    """Return the fleet's counts of nodes and GPUs, and its sums of bytes."""

    def nodes(query: str) -> str:
        return f"count(group by ({_NODE}) ({query}))"

    def total(query: str) -> int | None:
        return next((round(value) for _, value in archive.instant(query, at)), None)

    up, cards = archive.select("gpumem_up"), _once(archive, "gpumem_device_memory_total_bytes")
    counts = {
        "nodes": nodes(up),
        "nodes_without_driver": nodes(f"{_current(archive, 'gpumem_up')} == 0"),
        "nodes_gone_silent": nodes(f"last_over_time({up}[1h]) unless on ({_NODE}) {up}"),
        "nodes_with_rules": nodes(_current(archive, "instance:gpumem_memory_bytes:by_state")),
        "simulated_nodes": nodes(f"{archive.select('gpumem_simulated')} == 1"),
        "gpus": f"count({cards})",
        "blind_gpus": f"count({_once(archive, 'gpumem_device_blind')} == 1)",
    }
    sums = {
        "total_bytes": f"sum({cards})",
        "used_bytes": f"sum({_once(archive, 'gpumem_device_memory_used_bytes')})",
        "held_bytes": f"sum({_once(archive, _USED)})",
    }
    found = dict(zip(counts | sums, in_parallel(total, (counts | sums).values()), strict=True))
    return {name: found[name] or 0 for name in counts}, {name: found[name] for name in sums}


def _ranking(archive: Archive, at: float, by: str, has_rules: bool) -> list[Share]:
    def largest(query: str) -> Values:
        labels = _WORKLOAD if by == "workload" else by
        return archive.instant(f"topk({MAX_ROWS}, sum by ({labels}) ({query}))", at)

    held = _once(archive, _USED)
    if by == "account":  # only an allocation has that label
        given, job = _current(archive, "gpumem_device_allocation_info"), f"{_NODE}, job_id"
        accounts = f"topk by ({job}) (1, group by ({job}, account) ({given}))"
        held = f"{held} * on ({job}) group_left (account) {accounts} or ignoring (account) {held}"
    wasted = largest(_once(archive, "owner:gpumem_wasted_bytes:by_state"))
    wasted_by_name, is_complete = _by_name(wasted, by), has_rules and len(wasted) < MAX_ROWS
    shares = [
        Share(name, used, wasted_by_name.get(name, 0 if is_complete else None))
        for name, used in _by_name(largest(held), by).items()
    ]
    return sorted(shares, key=lambda share: (-share.used_bytes, share.name or ""))


def _by_name(sums: Values, by: str) -> dict[str | None, float]:
    found: dict[str | None, float] = defaultdict(float)
    for labels, value in sums:
        found[name_in_ranking(labels, by)] += value
    return found


def _largest_holders(archive: Archive, at: float) -> list[PastHolder]:
    largest = archive.instant(f"topk({MAX_ROWS}, {_once(archive, _USED)})", at)
    groups = list(process_matchers(labels for labels, _ in largest))

    def read(metric: str) -> Values:
        selectors = [archive.select(metric, group) for group in groups]
        found = in_parallel(
            lambda each: archive.latest(each, Span(at - RULES_SECONDS, at)), selectors
        )
        return list(chain.from_iterable(found))

    return read_holders(largest, read)


def _table(by: str, shares: list[Share], top: int) -> Table:
    rows = [(name or f"(no {by})", size(used), size(wasted)) for name, used, wasted in shares]
    return Table((by, "held", "of that, wasted"), rows, 1, top)


def _notes(counts: dict[str, int], holders: list[PastHolder]) -> list[str]:
    unknowns = (
        (counts["nodes_without_driver"], "node", "whose driver did not answer"),
        (counts["nodes_gone_silent"], "node", "whose data stopped in the hour before"),
        (counts["blind_gpus"], "GPU", "whose processes the exporter could not see"),
    )
    notes = [
        f"Who held what is unknown for {count(number, noun)} {cause}."
        for number, noun, cause in unknowns
        if number
    ]
    lacking = counts["nodes"] - counts["nodes_without_driver"] - counts["nodes_with_rules"]
    if lacking > 0:
        notes.append(
            f"The rules recorded nothing of {count(lacking, 'node')}: waste there is unknown."
        )
    if len(holders) >= MAX_ROWS:
        notes.append(
            f"Each list stops at its largest {MAX_ROWS:,}: narrow it with --selector or --node."
        )
    return notes
