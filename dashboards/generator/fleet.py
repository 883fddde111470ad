"""Fleet: what needs me now, and who holds most? It draws the history of no single process."""

from grafana_foundation_sdk.builders import stat
from grafana_foundation_sdk.builders.table import Panel
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from . import alerts, columns, events, promql, style
from .page import FLEET, PROCESS, filters, page, row_link
from .panels import NONE, NONE_KNOWN, NONE_NOW, by_state, graph, provenance, tally
from .promql import MEMORY, NODE_STATE, OUT_OF_MEMORY, WATCHED, chosen, constant, either, happened
from .subject import Subject, status, status_notes
from .tables import LIMIT, UNWATCHED, Label, Number, notes, table

NODES = chosen("instance")
OWNERS = chosen("instance", "namespace", "user")
_SPLIT = ("active", "unknown", "barely_used", "idle", "stopped", "orphaned", "unattributed", "free")
_FAILING = either(
    NODES("gpumem_driver_failure_info"), f"on (instance) {NODES('gpumem_source_success')} == 0"
)


def _counts() -> list[stat.Panel]:
    def count(series: str, by: str = "instance, pid, user, pod, job_id") -> str:
        return f"count(group by ({by}) ({series}))"

    none = constant(NONE, NODES(WATCHED))
    # A workload that keeps filling its card is not well between two of its lives.
    ran_out = constant(NONE_NOW, OWNERS(OUT_OF_MEMORY))
    activity_unknown = constant(NONE_KNOWN, OWNERS(promql.PROCESS_STATE, 'state="unknown"'))
    tickets = 'alertname=~"GPU(OrphanedProcess|StoppedHolder|IdleHolder|IdleJob)"'
    allocations = NODES("gpumem_source_success", 'source="allocations"')
    unwatched = either(
        NODES("ALERTS", alerts.UNWATCHED),
        f"{NODES('gpumem_up')} unless on (instance) {WATCHED}",
        f"{NODES('gpumem_device_up')} == 0",
        f"{NODES('gpumem_source_success')} == 0",
    )
    tiles = [
        tally(
            "Leaking",
            "Processes that leak GPU memory or host RAM, and jobs whose workers pile up. None "
            "now: something ran out of memory within the last day.",
            style.URGENT,
            *(count(OWNERS(promql.LEAK)), ran_out, none),
        ),
        tally(
            "OOM exits",
            "Processes that ran out of memory in this time range, or probably did.",
            style.WARNING,
            *(count(happened(OWNERS(OUT_OF_MEMORY))), ran_out, none),
        ),
        tally(
            "Stalled",
            "Jobs whose ranks spin or wait, and seem to make no progress.",
            style.STALLED,
            *(count(OWNERS(promql.STALLED), "_job"), activity_unknown, none),
        ),
        tally(
            "To reclaim",
            "Orphaned, stopped and idle holders that have a ticket. None known: the driver can't "
            "tell some processes' activity, as under MPS or MIG.",
            style.WARNING,
            *(count(OWNERS("ALERTS", tickets, 'alertstate="firing"')), activity_unknown, none),
        ),
        tally(
            "Unused GPUs",
            "Given to a job or pod that has no process there. None known: allocations are off, "
            "or can't be read.",
            style.UNUSED,
            "sum(" + OWNERS(promql.WASTED_GPUS, 'state="unused"') + ") > 0",
            constant(NONE, f"{allocations} == 1 and on (instance) {WATCHED}"),
            constant(NONE_KNOWN, NODES("gpumem_up")),
        ),
        tally(
            "Xids",
            "GPUs with an Xid error in this time range, whatever the namespace and user.",
            style.WARNING,
            count(happened(NODES(events.XID_TIME)), "instance, gpu"),
            constant(NONE, f"{NODES('gpumem_up')} == 1"),
        ),
        tally(
            "Not watched",
            "Nodes whose exporter is down, blind, too old, or missing a GPU or a source. The other "
            "counts may miss what happens there.",
            style.URGENT,
            *(count(unwatched, "instance"), none),
        ),
        provenance(NODES),
    ]
    return [tile.span(width) for tile, width in zip(tiles, (3, 3, 3, 3, 4, 2, 3, 3), strict=True)]


def _holds_most(what: str, key: str, name: Label, width: int) -> Panel:
    held = f"sum by ({key}) ({OWNERS(MEMORY)})"
    gpus = f"count by ({key}) (group by (instance, gpu_uuid, {key}) ({OWNERS(MEMORY)}))"
    return table(
        f"Who holds most, by {what}",
        f"The {LIMIT} that hold most GPU memory now, and on how many GPUs.",
        key,
        f"-topk({LIMIT}, {held})",
        (
            name,
            Number("Memory", f"topk({LIMIT}, {held})"),
            Number("GPUs", gpus, units.NoUnit, 60, decimals=0),
        ),
        status_notes(("No process holds GPU memory", style.PLAIN)),
        height=7,
        width=width,
    )


def _by_label(label: str) -> Panel:
    link = row_link("Its processes", PROCESS, label, keep=("instance", "namespace", "user"))
    return _holds_most(label, label, columns.group(label, link), 7)


def _failing_sources() -> Panel:
    return table(
        "Failing sources",
        "What the exporters can't read. Owners or allocations may be missing there.",
        "instance",
        _FAILING,
        (
            columns.NODE,
            Label(
                "failure",
                "What fails",
                sources="source, reason",
                patterns={r"\|(.*)": "driver: $1", r"(.*)\|": "$1"},
            ),
        ),
        notes(
            (NODES("gpumem_up"), ("None, on the nodes whose exporter answers", style.PLAIN)),
            (promql.in_range(NODES("gpumem_up")), UNWATCHED),
        ),
        height=4,
    )


def build() -> Dashboard:
    fleet = Subject(OWNERS, NODES, NODES("ALERTS", alerts.UNWATCHED))
    exporters = NODES("gpumem_up")
    return page(
        FLEET,
        "what needs me now?",
        [
            *filters(FLEET, promql.OWNER_INFO, instance="gpumem_up"),
            status(exporters, promql.in_range(exporters), OWNERS(OUT_OF_MEMORY)),
        ],
        [
            *_counts(),
            alerts.what_is_wrong(fleet, (columns.NODE, columns.GPU), 10, with_ended=False),
            alerts.what_to_do(fleet, (columns.NODE,), 8),
            _by_label("namespace"),
            _by_label("user"),
            _holds_most("workload", columns.WORKLOAD_LABELS, columns.WORKLOAD, 10),
            graph(
                "Where the GPU memory is",
                "All memory of the chosen nodes but the driver's reserve, whatever the namespace "
                "and user. Unattributed: charged to no process.",
                by_state(NODES, NODE_STATE, _SPLIT),
                stacked=True,
                width=24,
            ),
            events.out_of_memory_table(OWNERS, NODES),
            events.xid_table(NODES, NODES, (columns.NODE, columns.GPU)),
            _failing_sources(),
        ],
    )
