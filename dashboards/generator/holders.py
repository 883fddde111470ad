"""Holders of memory: the recorded verdict on each, its activity, and the table of them."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.table import Panel

from . import columns, promql, style
from .promql import ANYWHERE, HOLDER, LEAK, MEMORY, VERDICT, Scope, either, in_range
from .tables import LIMIT, Label, Notes, Number, order, table

VERDICTS = (
    "Out of memory: its leak has reached the limit. Leaking: expected to use up the free memory. "
    "Piling up: one of a job's workers that leak together. Growing: not yet known to be a leak. "
    "Ran out before: an earlier life of its workload did. Levelled off: grew, then stopped."
)
ACTIVITIES = (
    "Idle: no GPU work for an hour. Barely used: under three minutes of work in the hour. "
    "Stalled: it spins on little power, or waits while the other ranks of its job spin."
)
_POWER_FELL = 3
RAN_OUT = ("Ran out before", style.WARNING)
State = tuple[style.Word, str]
_STEADY, _ACTIVE = ("Steady", style.PLAIN), ("In use", style.PLAIN)


def verdicts(nodes: Scope) -> list[State]:
    workers = ANYWHERE(LEAK, 'kind="workers"')
    return [
        (style.OUT_OF_MEMORY, f"{LEAK} == 0"),
        (("Leaking", style.URGENT), LEAK),
        (
            ("Piling up", style.URGENT),
            f"{nodes(MEMORY)} and on (gpu_uuid, user, pod, job_id) {workers}",
        ),
        (("Growing", style.GROWING), f"{VERDICT} >= 2"),
        (RAN_OUT, promql.RAN_OUT_BEFORE),
        (("Levelled off", style.LEVELLED_OFF), VERDICT),
    ]


def stalls(scope: Scope) -> list[State]:
    """Return the node page's two words for a stall. Only a fall in power makes one certain."""
    return [
        (style.STATES["stalled"], f"{scope(promql.STALLED)} == {_POWER_FELL}"),
        (("May have stalled", style.STALLED), scope(promql.STALLED)),
    ]


def activities() -> list[State]:
    def recorded(state: str) -> State:
        return style.STATES[state], ANYWHERE(promql.PROCESS_STATE, f'state="{state}"')

    return [
        recorded("orphaned"),
        recorded("stopped"),
        *stalls(ANYWHERE),
        recorded("idle"),
        (style.NOT_GIVEN, promql.OUTSIDE),
        recorded("barely_used"),
        recorded("unknown"),
    ]


def time_left(holders: Scope) -> str:
    return f"{holders(LEAK)}\nor on ({HOLDER}) {holders(promql.TIME_LEFT)}"


def holder_table(
    title: str,
    holders: Scope,
    nodes: Scope,
    more: Sequence[Label | Number],
    if_empty: Notes,
    ram: str = "",
) -> Panel:
    """Return the urgent holders, then the large, then those that have ended.

    `ram` is the metric of processes that use no GPU, if they are to have rows.
    """
    metrics = list(filter(None, (MEMORY, ram)))
    running = f"({' or '.join(map(nodes, metrics))})"
    seen = f"({' or '.join(in_range(nodes(metric)) for metric in metrics)})"
    # A job's workers together, a device and a GPU process's RAM have a row only while they grow.
    rows = [in_range(holders(MEMORY)), f"{holders(promql.HELD)} and on ({HOLDER}) {VERDICT}"]
    if ram:
        rows.append(f"{in_range(holders(ram))} unless on (instance, pid) {in_range(nodes(MEMORY))}")

    lost = f"{nodes('gpumem_device_up')} == 0"
    verdict, verdict_words = promql.coded(
        *verdicts(nodes),
        (_STEADY, running),
        (style.ENDED, f"{seen} unless on (instance, gpu) {lost}"),
    )
    unused = ANYWHERE(promql.UNUSED_SINCE, promql.IS_UNUSED)
    spare = f"{nodes(MEMORY)} and on (instance, gpu_uuid, pod, job_id) {unused}"
    activity, activity_words = promql.coded(
        *activities(), (style.STATES["unused"], spare), (_ACTIVE, nodes(MEMORY))
    )
    watched = f"\nand on (instance) {nodes(promql.WATCHED)}"
    wasted = nodes(promql.PROCESS_STATE, 'state=~"orphaned|stopped|idle"')
    urgency = either(
        nodes(LEAK),
        f"1e9 - {wasted} / 1e4",
        f"1e9 + 0 * ({nodes(VERDICT)} or {nodes(promql.STALLED)})",
        f"2e9 - {running} / 1e4",
        f"3e9 - {seen} / 1e4",
    )
    return table(
        title,
        f"The {LIMIT} most urgent, then those that ended, with what they last held. A row "
        f"without a GPU is host RAM. {VERDICTS} {ACTIVITIES} Unused: it works on another GPU.",
        HOLDER,
        either(*rows),
        (
            columns.state("Verdict", f"({verdict}){watched}", verdict_words, "Unknown"),
            columns.state("Activity", f"({activity}){watched}", activity_words),
            columns.time_left(time_left(nodes)),
            Number("Memory", f"{seen}\nor on ({HOLDER}) {nodes(promql.HELD)}"),
            *more,
            columns.GPU,
            columns.PROCESS._replace(
                expr=promql.with_program(seen, in_range(nodes(promql.PROCESS_INFO)))
            ),
            columns.OWNER,
            order(urgency),
        ),
        if_empty,
        labels=f"{seen}\nor on ({HOLDER}) {nodes(promql.HELD)}",
        height=8,
    )
