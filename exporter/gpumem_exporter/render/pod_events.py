"""Leaks and out-of-memory exits as Events on their pods, in the words of their alerts.

Whoever can read the namespace can read these, so they name no other tenant of the node.
"""

from collections.abc import Iterator

from gpumem_exporter.analysis.findings.leaks import PAGE_NAMES, is_pressing, would_page
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.pod_events import PodEvent
from gpumem_exporter.model.snapshot import Death, Leak, Owner, Snapshot
from gpumem_exporter.model.text import printable

from . import alert_text

_DEATH_SECONDS = 1800  # as long as its alert lasts


def find_events(snapshot: Snapshot) -> Iterator[PodEvent]:
    """Yield what holds now, by the default thresholds."""
    for death in snapshot.deaths:
        if death.owner.pod and snapshot.time - death.time < _DEATH_SECONDS:
            yield _event(death.owner, "GPUOutOfMemory", str(death.time), _death(death, snapshot))
    for leak in snapshot.leaks:
        if leak.tenant.owner.pod and is_pressing(leak):
            reason = PAGE_NAMES[leak.kind] + ("" if would_page(leak) else "Slow")
            identity = f"{leak.kind}/{leak.tenant.container_id}/{leak.is_at_limit}"
            yield _event(leak.tenant.owner, reason, identity, _leak(leak, snapshot))


def _event(owner: Owner, reason: str, identity: str, text: str) -> PodEvent:
    message = printable(text.strip())[: alert_text.MAX_LENGTH]
    return PodEvent(owner.namespace, owner.pod, reason, f"{owner.pid}/{identity}", message)


def _place(card: Card | None, snapshot: Snapshot) -> str:
    return f"on {snapshot.location.node}" + (f" GPU {card.gpu}" if card else "")


def _death(death: Death, snapshot: Snapshot) -> str:
    who = alert_text.process_subject(death.owner, death.name, death.container_id)
    probably = "" if death.certain else "probably "
    summary = f"{who} {probably}ran out of {death.memory} {_place(death.card, snapshot)}."
    why = "Other processes held what it needed." if death.cause == "neighbour" else death.why
    sentences = (summary, why, alert_text.death_detail(death, snapshot), death.advice)
    return " ".join(filter(None, sentences))


def _leak(leak: Leak, snapshot: Snapshot) -> str:
    what, where = alert_text.leak_subject(leak), _place(leak.card, snapshot)
    when = f"in {_time_left(leak.seconds_left)}" if leak.seconds_left else "now"
    return f"{what} {where}: out of memory {when}. {alert_text.leak_detail(leak, {}, snapshot)}"


def _time_left(seconds: float) -> str:
    """Spell a duration as the alerts do."""
    days, hours, minutes = int(seconds // 86400), int(seconds // 3600 % 24), int(seconds // 60 % 60)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m" if minutes else f"{seconds:.0f}s"
