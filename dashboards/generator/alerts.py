"""The two tables that a dashboard leads with: what is wrong, and what to do.

Their rows are the alerts themselves, so they follow the site's thresholds and exemptions.
"""

from collections.abc import Sequence

from grafana_foundation_sdk.builders.table import Panel

from . import columns, promql, style, wording
from .page import Annotation
from .promql import HOLDER, LEAK, OWNER, Scope, either, in_range
from .subject import Subject, status_notes
from .tables import Label, Number, order, table

UNWATCHED = 'alertname=~"GPUDriverUnreachable|GPUMemExporter.*|GPUMemRulesIncomplete"'
_OURS, _FIRING = 'origin="gpumem"', 'alertstate="firing"'
_KEY = f"{HOLDER}, kind, xid"
_PROCESS_FINDINGS = "gpumem_finding_memory_bytes"
_UNATTRIBUTED = "gpumem_finding_unattributed_bytes"
_GROWTH_FINDINGS = ("gpumem_leak_time_left_seconds", "gpumem_headroom_ratio", promql.OUT_OF_MEMORY)
_AFTER_OUT_OF_MEMORY = ("No alert now, but memory has lately run out", style.WARNING)
# An alert's urgency is a number in one of these bands, lowest first.
_STANDINGS = (
    style.band(-1, 1e9, ("Page", style.URGENT)),
    style.band(2e9, 5e9, ("Ticket", style.WARNING)),
    style.band(6e9, 6e9, ("Pending", style.UNKNOWN)),
    style.band(7e9, 7e9, style.ENDED),
)


def of_their_owners(nodes: Scope, processes: str) -> str:
    """Return the alerts about the jobs of these processes, which name no process."""
    alerts = nodes("ALERTS", _OURS, 'pid=""')
    return f"{alerts} and on ({OWNER}) {processes}"


def _urgency(around: Scope) -> str:
    """Rank pages by time left, after broken GPUs. Rank tickets by kind, and then by memory."""
    pages = 'ALERTS{severity="critical"}'
    leaks = f"on ({HOLDER}) group_left () min by ({HOLDER}) ({LEAK})"
    sizes = f"on (instance, pid) group_left () max by (instance, pid) ({_PROCESS_FINDINGS})"
    ranks = either(
        '-ALERTS{alertname=~"GPULost|GPUXidHardwareFault"}',
        f"{pages} * {leaks}",
        f"1e9 * {pages}",
        '2e9 * ALERTS{alertname=~"GPU(Driver|MemExporter|MemRules|Xid|OutOf|Job).*|.*Leak.*"}',
        f"4e9 - ALERTS * {sizes} / 1e4",
        "5e9 * ALERTS",
    )
    return f"{around('ALERTS', _OURS, _FIRING)} * (\n{ranks})"


def what_is_wrong(
    subject: Subject, place: Sequence[Label], height: int, with_ended: bool = True
) -> Panel:
    around = subject.around
    listed = [subject.chosen("ALERTS", _OURS), subject.other_alerts]
    known = around("ALERTS", _OURS)
    # A whole fleet has far fewer findings than processes, and both name the program.
    findings = either(*map(around, (*_GROWTH_FINDINGS, _PROCESS_FINDINGS)))
    named = f"{findings}\nor on ({_KEY}) {known}"
    urgency = [_urgency(around), f"6e9 * {known}"]
    if with_ended:
        ended = in_range(around("ALERTS", _OURS, _FIRING))
        listed.append(in_range(subject.chosen("ALERTS", _OURS, _FIRING)))
        urgency.append(f"7e9 * {ended}")
        known += f"\nor on (alertname, {_KEY}) {ended}"
        named = promql.with_program(
            in_range(around("ALERTS", _OURS)), in_range(around(promql.PROCESS_INFO))
        )
    paged = promql.ANYWHERE(LEAK, 'severity="critical"')
    superseded = f'ALERTS{{alertname=~".*Slow"}} and on ({HOLDER}) {paged}'
    idle = f"sum by ({OWNER}) ({around('owner:gpumem_idle_bytes:sum')})"
    sizes = either(around(_PROCESS_FINDINGS), around(_UNATTRIBUTED), around(promql.HELD), idle)
    return table(
        "What is wrong",
        "The alerts about what is chosen above, most urgent first. Pending: it has not lasted "
        "long enough to alert. Ended: it fired earlier in this time range.",
        _KEY,
        f"({either(*listed)})\nunless ({superseded})",
        (
            Number(
                "Alert", either(*urgency), "", 72, by="alertname", bands=_STANDINGS, is_order=True
            ),
            Label(
                "problem",
                "Problem",
                240,
                sources="alertname, reason, xid, certain, cause",
                patterns=wording.PROBLEMS,
            ),
            columns.time_left(around(LEAK)),
            Number("Memory", sizes),
            *place,
            columns.PROCESS._replace(expr=named),
            columns.OWNER,
        ),
        status_notes(("No alert where the exporter watches", style.FINE), _AFTER_OUT_OF_MEMORY),
        labels=known,
        by="alertname",
        height=height,
    )


def what_to_do(subject: Subject, place: Sequence[Label], height: int) -> Panel:
    around = subject.around
    # GPUIdleJob names no process, so each of the owner's idle processes gets a row.
    idle = subject.chosen(promql.PROCESS_STATE, 'state="idle"')
    idle += f' and on ({OWNER}) ALERTS{{alertname="GPUIdleJob", {_FIRING}}}'
    idle += "\nunless on (instance, pid) process:gpumem_idle_exempt_bytes:selected"
    listed = either(subject.chosen("ALERTS", _OURS), subject.other_alerts)
    texts = either(
        *map(around, _GROWTH_FINDINGS),
        around(_PROCESS_FINDINGS),
        around(_UNATTRIBUTED),
        f"on ({_KEY}) {around('ALERTS', _OURS, _FIRING)}",
        around("gpumem_finding_xid_timestamp_seconds"),
        around("gpumem_finding_lost_timestamp_seconds"),
    )
    return table(
        "What to do",
        "For each alert that is firing, most urgent first. The commands are the exporter's own "
        "advice, which it never runs.",
        _KEY,
        f"({listed}) and {promql.ANYWHERE('ALERTS', _FIRING)}\nor {idle}",
        (
            # Grafana sizes a row by one column that wraps, and here that has to be the step.
            *(column._replace(link=None, wraps=False) for column in place),
            Label(
                "about",
                "For",
                200,
                wraps=False,
                sources="pid, _program, command, job_id, workload, pod",
                patterns=wording.ABOUT,
            ),
            Label(
                "step",
                "Next step",
                sources="alertname, _detail, why, _action, advice",
                separator=" ",
                patterns=wording.STEPS,
            ),
            order(either(_urgency(around), f"5e9 + 0 * {around(promql.PROCESS_STATE)}")),
        ),
        status_notes(("Nothing", style.FINE), ("Nothing now", style.PLAIN)),
        labels=texts,
        distinct=True,
        height=height,
    )


def annotation(scope: Scope) -> Annotation:
    named = promql.joined(
        scope("ALERTS", _OURS, _FIRING), "name", "instance, pid, command, user", " "
    )
    return Annotation("Alerts", style.PLAIN, named, "{{alertname}}", "{{name}}")
