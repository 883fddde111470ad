"""Node and GPU: who holds this card?"""

from grafana_foundation_sdk.builders import dashboard as builder
from grafana_foundation_sdk.builders import stat, statetimeline, timeseries
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from . import alerts, columns, devices, events, holders, promql, style
from .page import GPU, hidden_list, label_filter, page, variable
from .panels import Lines, graph, provenance, timeline
from .promql import MEMORY, WATCHED, Scope, constant, either, in_range
from .subject import Subject, status, status_figure, status_notes
from .tables import Number

NODE = Scope('instance="$instance"')
# With "All" chosen, this also lets through what is about no one GPU, such as host RAM.
CHOSEN = NODE.narrowed('gpu_uuid=~"$gpu_uuid|$related_gpu"')
GPUS = CHOSEN.narrowed('kind!~"host|cgroup"')
_CARDS = CHOSEN("gpumem_device_up")
_MOST_LINES = 6


def _variables() -> list[builder.QueryVariable]:
    cards = f"group by (gpu, gpu_uuid) ({in_range(NODE('gpumem_device_up'))})"
    cards = promql.joined(cards, "name", "gpu, gpu_uuid", ": ")
    # A partitioned card brings its MIG instances, and an instance its card, which has the Xids.
    is_part, is_parent = (
        in_range(NODE("gpumem_device_info", f'{one}=~"$gpu_uuid", {other}!~"$gpu_uuid|"'))
        for one, other in (("parent_uuid", "gpu_uuid"), ("gpu_uuid", "parent_uuid"))
    )
    parents = promql.joined(f"group by (parent_uuid) ({is_parent})", "gpu_uuid", "parent_uuid")
    # An empty list would match every series without a GPU.
    related = either(is_part, parents, promql.literal(gpu_uuid="none"))
    growing = GPUS(promql.VERDICT, 'pid!=""')
    sizes = either(f"2^50 * {growing}", f"2^48 + {GPUS(MEMORY)}", in_range(GPUS(MEMORY)))
    return [
        variable("instance", "label_values(gpumem_up, instance)"),
        label_filter("gpu_uuid", f"query_result({cards})").regex(
            '/gpu_uuid="(?<value>[^"]+)",name="(?<text>[^"]+)"/'
        ),
        hidden_list("related_gpu", "gpu_uuid", related),
        hidden_list("drawn_pid", "pid", f"topk({_MOST_LINES}, max by (pid) ({sizes}))"),
        status(_CARDS, in_range(_CARDS), CHOSEN(promql.OUT_OF_MEMORY)),
    ]


def _figures() -> list[stat.Panel]:
    def tile(title: str, description: str, expr: str, unit: str, **more: str) -> stat.Panel:
        expr = either(expr, constant(-9, f"{_CARDS} == 0"))
        words: style.Words = {-9: ("GPU lost", style.URGENT)}
        return status_figure(title, description, expr, unit, words=words, **more)

    free, unattributed = (GPUS(f"gpumem_device_memory_{n}_bytes") for n in ("free", "unattributed"))
    return [
        tile(
            "Time left",
            "Until the first of the chosen GPUs runs out, if its holders go on growing.",
            f"min({holders.time_left(GPUS)})",
            units.Seconds,
            none="Not running out",
        ),
        tile(
            "Least free",
            "On the fullest of the chosen GPUs.",
            f"min({free})",
            units.BytesIEC,
            known=free,
        ),
        tile(
            "Unattributed",
            "The most that any chosen GPU has in use and charged to no process. A few hundred "
            "MiB are normal. More is often kept by the children of a dead process.",
            f"max({unattributed})",
            units.BytesIEC,
            known=unattributed,
        ),
        status_figure(
            "Unused GPUs",
            "Given to a job or pod that has no process there. Unknown while allocations are off.",
            f"count(group by (gpu_uuid) ({GPUS(promql.UNUSED_SINCE, promql.IS_UNUSED)}))",
            units.NoUnit,
            known=NODE("gpumem_source_success", 'source="allocations"') + " == 1",
        ),
    ]


def _memory() -> timeseries.Panel:
    def total(name: str) -> str:
        return GPUS(f"gpumem_device_memory_{name}_bytes")

    shown, others = (GPUS(MEMORY, f'pid{test}"$drawn_pid"') for test in ("=~", "!~"))
    named = promql.with_program(f"sum by (instance, pid) ({shown})", NODE(promql.PROCESS_INFO))
    return graph(
        "Memory by process",
        f"{_MOST_LINES} processes, stacked: those that grow, then the largest that still run. "
        "Capacity leaves out the driver's reserve, and adds up the chosen GPUs.",
        [
            Lines(named, "{{pid}} {{_program}}"),
            Lines(f"sum({others})", "Others", style.FREE),
            Lines(f"sum({total('unattributed')})", *style.STATES["unattributed"]),
            Lines(
                f"sum({total('used')} + {total('free')})",
                "Capacity",
                style.PLAIN,
                is_reference=True,
            ),
        ],
        stacked=True,
    )


def _activity() -> statetimeline.Panel:
    busy = f"avg_over_time({NODE('gpumem_device_utilization_ratio')}[5m])"
    codes, words = promql.coded(
        (("Lost", style.URGENT), f"{NODE('gpumem_device_up')} == 0"),
        *holders.stalls(NODE),
        (("Working", style.FINE), f"{NODE(MEMORY)} and on (gpu) {busy} > 0"),
        (style.STATES["unused"], NODE(promql.UNUSED_SINCE, promql.IS_UNUSED)),
        (("No work", style.BARELY_USED), f"{NODE(MEMORY)} and on (gpu) {busy}"),
        (style.STATES["unknown"], NODE(MEMORY)),
        (("No process", style.FREE), f"{NODE('gpumem_device_up')} and on (instance) {WATCHED}"),
        (style.NOT_KNOWN, NODE("gpumem_device_up")),
    )
    return timeline(
        "Activity",
        "A bar for each card. Working: a kernel was seen to run in the last five minutes. The "
        "driver can't tell that under MIG.",
        f"min by (gpu) (({codes})\nand on (gpu) {_CARDS})",
        "GPU {{gpu}}",
        words,
    )


def build() -> Dashboard:
    other_alerts = either(
        NODE("ALERTS", alerts.UNWATCHED),
        alerts.of_their_owners(
            NODE.narrowed('gpu=""'), f"({CHOSEN(MEMORY)} or {CHOSEN(promql.ALLOCATION)})"
        ),
    )
    cards = Subject(CHOSEN, NODE, other_alerts)
    pool = [
        Number(title, f"sum without (framework) ({GPUS(metric)})")
        for title, metric in (("Live", promql.LIVE), ("Reserved", promql.RESERVED))
    ]
    last_seen = f"(max_over_time(timestamp({GPUS(MEMORY)})[$__range:1m]) unless {GPUS(MEMORY)})"
    given = NODE(promql.ALLOCATION)
    free_cards = f"{NODE('gpumem_device_up')} unless on (gpu_uuid) ({given} or {NODE(MEMORY)})"
    return page(
        GPU,
        "who holds this card?",
        _variables(),
        [
            *(each.span(5) for each in _figures()),
            provenance(NODE),
            alerts.what_is_wrong(cards, [columns.GPU], 6),
            alerts.what_to_do(cards, [columns.GPU], 5),
            holders.holder_table(
                "Who holds it",
                GPUS,
                NODE,
                [*pool, columns.moment("Last seen", last_seen)],
                status_notes(("No process holds memory here", style.PLAIN)),
            ),
            _memory(),
            _activity(),
            devices.gpu_table(
                "GPUs of this node", either(given, free_cards), NODE(MEMORY), NODE, [columns.GPU]
            ),
            events.xid_table(GPUS, NODE, [columns.GPU]),
        ],
        [events.xid_annotation(GPUS), alerts.annotation(GPUS)],
    )
