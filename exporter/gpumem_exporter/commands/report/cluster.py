"""`report --at` without a node: who held GPU memory in the whole cluster.

The server adds up and ranks, so the number of queries and the size of their answers do not grow
with the fleet.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from gpumem_exporter.model.units import size
from gpumem_exporter.prometheus.promql import one_of

from .archive import Archive, Labels, Span, in_groups, in_parallel, node_of
from .document import Clock, Document, Record, Section, Table, count, name_in_ranking
from .moment import HOLDER_HEADER, OWNER, RULES_SECONDS, PastHolder, read_holders

MAX_ROWS = 1000  # of each ranking
_PROCESSES_A_QUERY = 100
_USED = "gpumem_process_memory_used_bytes"
_NODE = "cluster, instance"
_OWNER = f"{_NODE}, {', '.join(OWNER)}, account"
_WORKLOAD = "namespace, user, workload, job_name"


class Share(NamedTuple):
    """One row of a ranking."""

    name: str | None
    used_bytes: float
    idle_bytes: float | None  # idle, stopped or orphaned


class Cluster(NamedTuple):
    at: float
    totals: dict[str, int | None]
    rankings: dict[str, list[Share]]
    holders: list[PastHolder]
    oldest: float | None


def read_cluster(archive: Archive, at: float, rankings: Sequence[str]) -> Cluster:
    up = archive.select("gpumem_up")

    def current(metric: str) -> str:
        """Return PromQL for the series in each node's last scrape, or the rules' last result."""
        selector = archive.select(metric)
        if ":" in metric:
            return f"last_over_time({selector}[{RULES_SECONDS}s])"
        last_scrape = f"on ({_NODE}) group_left () max by ({_NODE}) (timestamp({up}))"
        return f"({selector} and timestamp({selector}) >= {last_scrape})"

    def once(query: str) -> str:
        """Keep one of the copies that replicas have of a series."""
        return f"max by ({_OWNER}, node, gpu, gpu_uuid, pid, command) ({query})"

    def nodes(query: str) -> str:
        return f"count(group by ({_NODE}) ({query}))"

    held, sizes = once(current(_USED)), once(current("gpumem_device_memory_total_bytes"))
    counts = {
        "nodes": nodes(up),
        "nodes_without_driver": nodes(f"{current('gpumem_up')} == 0"),
        "nodes_gone_silent": nodes(f"last_over_time({up}[1h]) unless on ({_NODE}) {up}"),
        "nodes_with_rules": nodes(current("instance:gpumem_memory_bytes:by_state")),
        "simulated_nodes": nodes(f"{archive.select('gpumem_simulated')} == 1"),
        "gpus": f"count({sizes})",
        "blind_gpus": f"count({once(current('gpumem_device_blind'))} == 1)",
    }
    sums = {
        "total_bytes": f"sum({sizes})",
        "used_bytes": f"sum({once(current('gpumem_device_memory_used_bytes'))})",
        "held_bytes": f"sum({held})",
    }
    answers = in_parallel(lambda query: archive.instant(query, at), (counts | sums).values())
    totals = {
        name: round(answer[0][1]) if answer else None if name in sums else 0
        for name, answer in zip(counts | sums, answers, strict=True)
    }
    if not totals["nodes"]:
        return Cluster(at, totals, {}, [], archive.oldest())

    def ranking(by: str) -> list[Share]:
        def largest(query: str) -> list[tuple[Labels, float]]:
            labels = _WORKLOAD if by == "workload" else by
            return archive.instant(f"topk({MAX_ROWS}, sum by ({labels}) ({query}))", at)

        owned = held
        if by == "account":  # only an allocation has that label
            given = current("gpumem_device_allocation_info")
            job = f"{_NODE}, job_id"
            accounts = f"topk by ({job}) (1, group by ({job}, account) ({given}))"
            owned = (
                f"{held} * on ({job}) group_left (account) {accounts} or ignoring (account) {held}"
            )
        idle = largest(once(current("owner:gpumem_idle_bytes:sum")))
        is_complete = totals["nodes_with_rules"] and len(idle) < MAX_ROWS
        idle_by_name = _by_name(idle, by)
        shares = [
            Share(name, used, idle_by_name.get(name, 0 if is_complete else None))
            for name, used in _by_name(largest(owned), by).items()
        ]
        return sorted(shares, key=lambda share: (-share.used_bytes, share.name or ""))

    largest = archive.instant(f"topk({MAX_ROWS}, {held})", at)

    def of_largest(metric: str) -> list[tuple[Labels, float]]:
        if metric == _USED:
            return largest
        groups = in_groups(
            sorted((labels for labels, _ in largest), key=node_of), _PROCESSES_A_QUERY
        )

        def read(group: list[Labels]) -> list[tuple[Labels, float]]:
            matchers = (
                one_of(name, (labels.get(name, "") for labels in group))
                for name in ("instance", "pid")
            )
            return archive.latest(archive.select(metric, *matchers), Span(at - RULES_SECONDS, at))

        return list(chain.from_iterable(in_parallel(read, groups)))

    ranked = dict(zip(rankings, in_parallel(ranking, rankings), strict=True))
    return Cluster(at, totals, ranked, read_holders(of_largest), None)


def _by_name(sums: list[tuple[Labels, float]], by: str) -> dict[str | None, float]:
    found: dict[str | None, float] = defaultdict(float)
    for labels, value in sums:
        found[name_in_ranking(labels, by)] += value
    return found


def cluster_document(cluster: Cluster, top: int, clock: Clock) -> Document:
    totals, title = dict(cluster.totals), f"GPU memory of the cluster at {clock.at(cluster.at)}"
    simulated = totals.pop("simulated_nodes")
    nodes, gpus = count(totals["nodes"] or 0, "node"), count(totals["gpus"] or 0, "GPU")
    in_use = f"{size(totals['used_bytes'])} of {size(totals['total_bytes'])} in use"
    facts = [
        ("GPUs", f"{gpus} on {nodes}."),
        ("Memory", f"{in_use}; processes hold {size(totals['held_bytes'])}."),
    ]
    sections = [Section(title, facts)] if totals["nodes"] else []
    for by, shares in cluster.rankings.items():
        if any(share.name for share in shares) or (shares and len(cluster.rankings) == 1):
            rows = [(name or f"(no {by})", size(used), size(idle)) for name, used, idle in shares]
            sections.append(
                Section(f"By {by}", table=Table((by, "held", "of that, wasted"), rows, 1, top))
            )
    holders, cells = [], []
    for holder in cluster.holders:
        node, gpu = node_of(holder.labels), holder.labels.get("gpu", "")
        place: Record = {"cluster": holder.labels.get("cluster"), "node": node, "gpu": gpu}
        holders.append(place | holder.record)
        cells.append((node, gpu, *holder.cells))
    if cells:
        table = Table(("node", "GPU", *HOLDER_HEADER), cells, 7, top)
        sections.append(Section("The largest processes", table=table))
    ranked = {by: [share._asdict() for share in shares] for by, shares in cluster.rankings.items()}
    return Document(
        title="Who held GPU memory",
        notes=_notes(cluster, clock),
        sections=sections,
        data={
            "report": "cluster",
            "at": cluster.at,
            "total": totals,
            "by": ranked,
            "holders": holders,
        },
        columns=("by", *Share._fields),
        records=[{"by": by} | share for by, shares in ranked.items() for share in shares],
        simulated=bool(simulated),
        found=totals["nodes"] != totals["nodes_without_driver"],
    )


def _notes(cluster: Cluster, clock: Clock) -> list[str]:
    if not cluster.totals["nodes"]:
        is_gap = cluster.oldest is not None and cluster.oldest <= cluster.at
        cause = "That is a gap in the data." if is_gap else clock.retention(cluster.oldest)
        return [f"Prometheus has nothing on any node at {clock.at(cluster.at)}.", cause]
    unknowns = (
        ("nodes_without_driver", "node", "whose driver did not answer"),
        ("nodes_gone_silent", "node", "whose data stopped in the hour before"),
        ("blind_gpus", "GPU", "whose processes the exporter could not see"),
    )
    notes = [
        f"Who held what is unknown for {count(number, noun)} {cause}."
        for key, noun, cause in unknowns
        if (number := cluster.totals[key])
    ]
    totals = cluster.totals
    answered = (totals["nodes"] or 0) - (totals["nodes_without_driver"] or 0)
    if (lacking := answered - (totals["nodes_with_rules"] or 0)) > 0:
        notes.append(
            f"The rules recorded nothing of {count(lacking, 'node')}: waste there is unknown."
        )
    if len(cluster.holders) >= MAX_ROWS:
        notes.append(
            f"Each list stops at its largest {MAX_ROWS:,}: narrow it with --selector or --node."
        )
    return notes
