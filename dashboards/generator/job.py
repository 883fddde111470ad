"""Job: does it use its GPUs? A job is a batch job, a workload or a pod, on all of its nodes."""

from grafana_foundation_sdk.builders import stat, timeseries
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from . import alerts, columns, devices, promql, style
from .page import FILTERS, JOB, MOST_NODES, SHOWN_NODES, filters, page, shown_nodes
from .panels import Lines, by_state, graph, provenance
from .promql import ALLOCATION, MEMORY, STALLED, WASTED_GPUS, either, in_range
from .subject import Subject, status, status_figure

CHOSEN = promql.chosen(*FILTERS[JOB])
SHOWN = CHOSEN.narrowed(SHOWN_NODES.matchers)


def _figures() -> list[stat.Panel]:
    def count(series: str) -> str:
        return f"count(group by (cluster, instance, gpu_uuid) ({series}))"

    given = CHOSEN(ALLOCATION)
    return [
        status_figure(
            "GPUs given",
            "Cards or MIG instances that the scheduler gave it. Unknown while allocations are off.",
            count(given),
            known=given,
        ),
        status_figure("GPUs in use", "Where it has a process.", count(CHOSEN(MEMORY))),
        status_figure(
            "GPUs unused",
            "Given to it, with no process of its own there, or only an idle context.",
            count(CHOSEN(promql.UNUSED_SINCE, promql.IS_UNUSED)),
            known=given,
        ).color_scheme(style.fixed(style.UNUSED)),
        status_figure(
            "Look stalled",
            "GPUs where its ranks spin or wait, and seem to make no progress.",
            count(CHOSEN(STALLED)),
            none="None seen",
        ).color_scheme(style.fixed(style.STALLED)),
        status_figure(
            "GPU-hours wasted",
            "Unused, idle, stopped, orphaned or stalled, in this time range.",
            promql.hours(CHOSEN(WASTED_GPUS)),
            known=given,
        ).decimals(1),
    ]


def _by_gpu(title: str, description: str, metric: str, unit: str) -> timeseries.Panel:
    card = "instance, gpu"
    its_gpus = f"({SHOWN(ALLOCATION)} or {SHOWN(MEMORY)})"
    values = f"max by ({card}) (avg_over_time({SHOWN_NODES(metric)}[5m]))"
    return graph(
        title,
        f"Of its GPUs on up to {MOST_NODES} nodes. {description} Point at a line for its name.",
        [Lines(f"{values}\nand on ({card}) {its_gpus}", "{{instance}} GPU {{gpu}}")],
        unit,
        width=8,
        has_legend=False,
    )


def build() -> Dashboard:
    jobs = Subject(SHOWN, SHOWN_NODES, SHOWN_NODES("ALERTS", alerts.UNWATCHED))
    # In a stall, the rank that the others wait for is the one to look at.
    urgent = either(CHOSEN(promql.LEAK), CHOSEN(STALLED, '_alone="true"'))
    present = either(*map(CHOSEN, (ALLOCATION, MEMORY, promql.HOST_MEMORY)))
    wasted = by_state(CHOSEN, WASTED_GPUS, style.WASTED)
    given = Lines(
        f"sum({CHOSEN('gpumem_device_allocation_gpus')})", "Given", style.PLAIN, is_reference=True
    )
    place = (columns.NODE, columns.GPU)
    return page(
        JOB,
        "does it use its GPUs?",
        [
            *filters(JOB, promql.OWNER_INFO),
            shown_nodes(CHOSEN, urgent, promql.OWNER_INFO),
            status(present, in_range(SHOWN_NODES("gpumem_up")), CHOSEN(promql.OUT_OF_MEMORY)),
        ],
        [
            *_figures(),
            provenance(SHOWN_NODES),
            alerts.what_is_wrong(jobs, place, 5),
            alerts.what_to_do(jobs, [], 5),
            devices.gpu_table(
                f"Its GPUs, on up to {MOST_NODES} nodes",
                in_range(SHOWN(ALLOCATION)),
                in_range(SHOWN(MEMORY)),
                SHOWN_NODES,
                place,
            ),
            graph(
                "GPUs wasted",
                "Against those that it was given. A share of a card counts as a fraction.",
                [*wasted, given],
                units.NoUnit,
                stacked=True,
                width=8,
            ),
            _by_gpu(
                "Busy",
                "In a stall, all but the rank that is waited for stay at 100%.",
                "gpumem_device_utilization_ratio",
                units.PercentUnit,
            ).axis_soft_max(1),
            _by_gpu(
                "Power", "In a stall it falls, and stays.", "gpumem_device_power_watts", units.Watt
            ),
        ],
        [alerts.annotation(SHOWN)],
    )
