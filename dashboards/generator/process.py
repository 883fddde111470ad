"""Process: is it a leak?"""

from grafana_foundation_sdk.builders import dashboard as builder
from grafana_foundation_sdk.builders import stat, timeseries
from grafana_foundation_sdk.builders.table import Panel
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from . import alerts, columns, events, holders, promql, style
from .page import FILTERS, MOST_NODES, PROCESS, SHOWN_NODES, filters, hidden_list, page, shown_nodes
from .panels import Lines, graph, provenance
from .promql import HELD, HOLDER, HOST_MEMORY, LEAK, MEMORY, VERDICT, Scope, coded, either, in_range
from .subject import RAN_OUT, Subject, status, status_figure, status_notes
from .tables import Label, Number, notes, table

CHOSEN = promql.chosen(*FILTERS[PROCESS])
_OWNERS = promql.chosen("namespace", "user", "workload", "job_id", "pid")
SHOWN = _OWNERS.narrowed(SHOWN_NODES.matchers)
# The one holder that is graphed. A job's workers together have no pid, and host RAM has no GPU.
_DRAWN = Scope('instance=~"$drawn_instance", pid=~"$drawn_pid"')
_DRAWN_GPU = _DRAWN.narrowed('gpu_uuid=~"$drawn_gpu", gpu_uuid!=""')
_SAME_JOB = Scope('job_id=~"$peer_job_id", job_id!=""')
_SAME_WORKLOAD = Scope('namespace=~"$peer_namespace", workload=~"$peer_workload", workload!=""')
_MOST_RANKS = 64


def _most_urgent(scope: Scope, *metrics: str) -> str:
    """Return one holder: a leak, else one that grows, else the largest that runs, or that ran."""
    return "topk(1, {})".format(
        either(
            f"2^52 - {scope(LEAK)}",
            f"2^48 * {scope(VERDICT)}",
            f"2^47 + {scope(MEMORY)}",
            *(in_range(scope(metric)) for metric in metrics),
        )
    )


def _variables() -> list[builder.QueryVariable]:
    on_drawn_node = _OWNERS.narrowed('instance=~"$drawn_instance"')
    seen = in_range(SHOWN_NODES("gpumem_up"))
    return [
        *filters(PROCESS, HOST_MEMORY),
        shown_nodes(CHOSEN, CHOSEN(LEAK), MEMORY, HOST_MEMORY),
        *(
            hidden_list(f"peer_{label}", label, in_range(SHOWN(MEMORY)))
            for label in ("job_id", "namespace", "workload")
        ),
        hidden_list("drawn_instance", "instance", _most_urgent(SHOWN, MEMORY, HOST_MEMORY)),
        hidden_list("drawn_pid", "pid", _most_urgent(on_drawn_node, MEMORY, HOST_MEMORY)),
        hidden_list("drawn_gpu", "gpu_uuid", _most_urgent(_DRAWN.narrowed('gpu!=""'), MEMORY)),
        status(
            either(CHOSEN(MEMORY), CHOSEN(HOST_MEMORY)),
            seen,
            either(
                _SAME_WORKLOAD("gpumem_workload_out_of_memory_times"), SHOWN(promql.RAN_OUT_BEFORE)
            ),
            unwatched=f" or {SHOWN_NODES('gpumem_device_up')} == 0",
        ),
    ]


def _figures() -> list[stat.Panel]:
    verdicts, verdict_words = coded(*holders.verdicts(SHOWN_NODES))
    judged = either(CHOSEN(VERDICT), CHOSEN(MEMORY))
    activities, activity_words = coded(*holders.activities())
    rate = CHOSEN("holder:gpumem_growth_bytes_per_second:sustained")
    growth = either(
        f"3600 * {rate} and on ({HOLDER}) {VERDICT} >= 2",
        # A leak keeps its last rate between two of its steps, as its alert does.
        f'gpumem_leak_figure_bytes{{figure="hourly"}} and on ({HOLDER}) {CHOSEN(LEAK)}',
    )
    return [
        status_figure(
            "Verdict",
            f"Of the most urgent of the chosen processes. {holders.VERDICTS}",
            f"min(({verdicts})\nand on (pid, {promql.OWNER}) ({judged}))",
            none="Steady",
            words={**verdict_words, -RAN_OUT: holders.RAN_OUT},
        ),
        status_figure(
            "Time left",
            "Until memory runs out, for the most urgent.",
            f"min({holders.time_left(CHOSEN)})",
            units.Seconds,
            "Not running out",
        ),
        status_figure(
            "Growth per hour",
            "The sustained growth of the fastest.",
            f"max({growth})",
            units.BytesIEC,
            "Not growing",
        ),
        status_figure(
            "GPU memory held",
            "By the chosen processes together.",
            f"sum({CHOSEN(MEMORY)})",
            units.BytesIEC,
        ),
        status_figure(
            "Activity",
            f"Of the least active of the chosen processes. {holders.ACTIVITIES}",
            f"min(({activities})\nand on (instance, pid) {CHOSEN(MEMORY)})",
            none="In use",
            known=SHOWN(MEMORY),
            words=activity_words,
        ),
    ]


def _limit(holder: Scope, held: str, free: str) -> Lines:
    room = f"min({holder('gpumem_growth_room_bytes')})"
    return Lines(
        f"max({held}) + ({room}\nor min({free}))", "Limit", style.URGENT, is_reference=True
    )


def _gpu_memory() -> timeseries.Panel:
    held = _DRAWN_GPU(MEMORY)
    together = _DRAWN_GPU(HELD, 'pid=""') + f" and on ({HOLDER}) {VERDICT}"
    live, reserved = (
        f"sum without (framework) ({_DRAWN_GPU(metric)})"
        for metric in (promql.LIVE, promql.RESERVED)
    )
    free = 'gpumem_device_memory_free_bytes{instance=~"$drawn_instance", gpu_uuid=~"$drawn_gpu"}'
    return graph(
        "GPU memory",
        "Of the most urgent process. With a probe it is split: live bytes are in its tensors, and "
        "climb in a leak; cached bytes are the rest of its pool. The limit is what it holds plus "
        "what is left for it, so a neighbour that grows lowers it.",
        [
            Lines(
                f"{held}\nunless {reserved}", "Held by {{pid}} on GPU {{gpu}}", style.LEVELLED_OFF
            ),
            Lines(f"max({together})", "Held together", style.LEVELLED_OFF),
            Lines(live, "Live in {{pid}} on GPU {{gpu}}", style.LEVELLED_OFF),
            Lines(f"{reserved}\n- {live}", "Cached", style.GROWING),
            Lines(f"{held}\n- {reserved}", "Outside the pool", style.FREE),
            _limit(_DRAWN_GPU, either(held, together), free),
        ],
        stacked=True,
    )


def _host_memory() -> timeseries.Panel:
    held, free = _DRAWN(HOST_MEMORY), _DRAWN("gpumem_process_host_memory_headroom_bytes")
    together = _DRAWN(HELD, 'kind="cgroup"') + f" and on ({HOLDER}) {VERDICT}"
    return graph(
        "Host RAM",
        "The same process's resident RAM. The limit is what it holds plus what its memory limit "
        "leaves or, while it grows, the node's free RAM.",
        [
            Lines(held, "Held by {{pid}}", style.LEVELLED_OFF),
            Lines(f"max({together})", "Held together", style.LEVELLED_OFF),
            _limit(_DRAWN.narrowed('gpu=""'), either(held, together), free),
        ],
        stacked=True,
    )


def _grown(title: str, description: str, metric: str, *names: Label) -> Panel:
    """Return a table of what the probes of growing processes blame."""
    growth = f"max_over_time({SHOWN(metric)}[$__range])"
    no_probe = ("Unknown: no probe is on, or the exporter may not read it", style.UNKNOWN)
    return table(
        title,
        f"For a process that grew in this time range, as its probe says: {description}",
        f"{HOLDER}, {names[0].name}",
        f"-{growth}",
        (*names, Number("Grew by", growth), Label("gpu", "GPU", 52), Label("pid", "PID", 80)),
        notes(
            (in_range(SHOWN(promql.LIVE)), ("The probe names none", style.PLAIN)),
            (in_range(SHOWN_NODES("gpumem_up")), no_probe),
        ),
        height=5,
        width=12,
    )


def _ranks() -> timeseries.Panel:
    peers = (_SAME_JOB(MEMORY), _SAME_WORKLOAD(MEMORY))
    latest = " or ".join(f"last_over_time({peer}[$__range] @ end())" for peer in peers)
    others = f"({either(*peers)})\nunless {_DRAWN_GPU(MEMORY)}\nand topk({_MOST_RANKS}, {latest})"
    return graph(
        "Other ranks or replicas",
        f"GPU memory of the rest of its job or workload, on any node; the largest {_MOST_RANKS}. "
        "If they stay flat while it climbs, the leak is in that rank alone. Point at a line for "
        "its name.",
        [Lines(others, "{{instance}} GPU {{gpu}} PID {{pid}}")],
        width=24,
        has_legend=False,
    ).no_value("None")


def build() -> Dashboard:
    other_alerts = alerts.of_their_owners(SHOWN_NODES, SHOWN(MEMORY))
    processes = Subject(SHOWN, SHOWN_NODES, other_alerts)
    its_cards = f"\nand on (instance, gpu) last_over_time({SHOWN(MEMORY)}[$__range] @ end())"
    return page(
        PROCESS,
        "is it a leak?",
        _variables(),
        [
            *_figures(),
            provenance(SHOWN_NODES),
            alerts.what_is_wrong(processes, [columns.GPU], 5),
            alerts.what_to_do(processes, [], 5),
            _gpu_memory(),
            _host_memory(),
            _grown(
                "Kept by",
                "the variable that keeps the memory. This is usually where to fix it.",
                "gpumem_process_retainer_growth_bytes",
                Label("retainer", "Variable"),
                Label("reason", "As", 130, patterns={"/_/g": " "}),
            ),
            _grown(
                "Leaking lines",
                "where the memory was allocated.",
                "gpumem_process_site_growth_bytes",
                Label("site", "Line"),
            ),
            _ranks(),
            holders.holder_table(
                f"Processes, on up to {MOST_NODES} nodes",
                SHOWN,
                SHOWN_NODES,
                [columns.NODE],
                status_notes(("No process", style.FREE)),
                ram=HOST_MEMORY,
            ),
        ],
        [alerts.annotation(SHOWN), events.xid_annotation(SHOWN_NODES, its_cards)],
    )
