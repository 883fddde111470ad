"""Waste: who holds GPUs and does not use them?"""

from grafana_foundation_sdk.builders import stat
from grafana_foundation_sdk.builders.table import Panel
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from . import columns, promql, style
from .page import FILTERS, JOB, WASTE, filters, hidden_list, page, row_link
from .panels import NO_PRICE, NONE, NONE_KNOWN, by_state, graph, provenance, tally
from .promql import NODE_STATE, WASTED_GPUS, constant, either, hours, in_range
from .tables import LIMIT, UNWATCHED, Label, Notes, Number, notes, table

NODES = promql.chosen("instance")
OWNERS = promql.chosen(*FILTERS[WASTE])
_WASTED_BYTES = "owner:gpumem_wasted_bytes:by_state"
_BARELY_USED = "owner:gpumem_barely_used_bytes:sum"
_PRICE = 'max(fleet:gpumem_setting:value{name="gpu_hour_price"} > 0)'
_UNKNOWN = NODES(NODE_STATE, 'state="unknown"')
_COUNTED = in_range(NODES("instance:gpumem_waste:counted"))
_WATCHED = in_range(NODES(promql.WATCHED))
_ALLOCATIONS = NODES("gpumem_source_success", 'source="allocations"')
_READS_ALLOCATIONS = f"max_over_time({_ALLOCATIONS}[$__range]) == 1"
_NOTES = notes(
    (in_range(_UNKNOWN), ("None known: some processes' activity is unknown", style.UNKNOWN)),
    (f"{_WATCHED} and on (instance) {_READS_ALLOCATIONS}", ("None", style.FINE)),
    (_WATCHED, ("None known: unused GPUs can't be seen without allocations", style.UNKNOWN)),
    (in_range(NODES("gpumem_up")), UNWATCHED),
)


def _gpu_hours(state: str = "", by: str = "") -> str:
    return hours(OWNERS(WASTED_GPUS, state and f'state="{state}"'), by)


def _gib_hours(metric: str, by: str = "") -> str:
    return f"{hours(OWNERS(metric), by)} / 2^30"


def _figures() -> list[stat.Panel]:
    unknown_activity = constant(NONE_KNOWN, in_range(_UNKNOWN))
    no_allocations = constant(NONE_KNOWN, f"{_COUNTED} unless on (instance) {_READS_ALLOCATIONS}")
    none = constant(NONE, _WATCHED)

    tiles = [
        tally(
            "GPU-hours wasted",
            "Unused, idle, stopped, orphaned or stalled, in this time range. A share of a card "
            "counts as a fraction, and no GPU counts twice. None known: allocations are off, or "
            "some activity is unknown.",
            style.WARNING,
            *(_gpu_hours(), unknown_activity, no_allocations, none),
        ),
        tally(
            "Of them unused",
            "GPU-hours that were given to a job or pod with no process there. None known: "
            "allocations are off, or can't be read.",
            style.UNUSED,
            *(_gpu_hours("unused"), no_allocations, none),
        ),
        tally(
            "Cost",
            "The GPU-hours times the setting gpu_hour_price, in its currency.",
            style.PLAIN,
            f"{_gpu_hours()} * {_PRICE}",
            constant(NO_PRICE, f"{_COUNTED} unless on () {_PRICE}"),
            *(unknown_activity, no_allocations, none),
        ),
        tally(
            "GiB-hours wasted",
            "Memory held by idle, stopped, orphaned or stalled processes: 10 GiB for 3 hours are "
            "30. The first hour without work is not counted. Those exempt from alerts count too.",
            style.WARNING,
            *(_gib_hours(_WASTED_BYTES), unknown_activity, none),
        ),
        tally(
            "GiB-hours unknown",
            "On the chosen nodes, whatever the namespace and user. The driver can't tell whether "
            "these processes worked, as under MPS or MIG, so they never count as idle.",
            style.UNKNOWN,
            *(f"{hours(_UNKNOWN)} / 2^30", none),
        ),
    ]
    return [tile.decimals(1) for tile in tiles]


def _ranking(what: str, key: str, name: Label, height: int = 6) -> Panel:
    def number(title: str, expr: str, width: int = 90) -> Number:
        return Number(title, expr, units.NoUnit, width)

    total, idle, barely = (
        _gpu_hours(by=key),
        *(_gib_hours(m, key) for m in (_WASTED_BYTES, _BARELY_USED)),
    )
    return table(
        f"By {what}",
        f"The {LIMIT} with most GPU-hours wasted in this time range, split by state. Barely used "
        "memory, with under three minutes of work in the hour, is in no other sum: it may serve "
        "light requests. A dash: nothing was counted.",
        key,
        either(f"-{total}", f"1 / ({idle})", f"1e9 + 1 / ({barely})"),
        (
            name,
            number("GPU-hours", total, 100),
            *(number(style.STATES[state][0], _gpu_hours(state, key)) for state in style.WASTED),
            number("Cost", f"{total} * on () group_left {_PRICE}")._replace(decimals=2),
            number("GiB-hours", idle, 95),
            number("Barely used GiB-h", barely, 145),
        ),
        Notes(promql.literal(note="$status"), _NOTES.words),
        height=height,
    )


def _by_label(label: str, height: int = 6) -> Panel:
    link = row_link("Its GPUs", JOB, label, keep=("namespace", "user"))
    name = columns.group(label, link if label in FILTERS[JOB] else None)
    return _ranking(label, label, name, height)


def build() -> Dashboard:
    return page(
        WASTE,
        "who holds GPUs and does not use them?",
        [
            *filters(WASTE, promql.OWNER_INFO, instance="gpumem_up"),
            hidden_list("status", "note", _NOTES.expr),
        ],
        [
            *_figures(),
            provenance(NODES),
            _by_label("user", 7),
            _ranking("workload", columns.WORKLOAD_LABELS, columns.WORKLOAD, 7),
            graph(
                "GPUs wasted",
                "How many at each moment. The area is the GPU-hours.",
                by_state(OWNERS, WASTED_GPUS, style.WASTED),
                units.NoUnit,
                stacked=True,
                width=24,
            ),
            _by_label("namespace"),
            _by_label("account"),
        ],
        since="now-24h",
        refresh="",
    )
