"""The sentences that every view shares: on faults, OOM exits, their recurrence, and notices."""

from collections.abc import Sequence

from gpumem_exporter.model.growth import Recurrence
from gpumem_exporter.model.snapshot import Death, Fault, FaultKind, Owner, Snapshot, Tenant
from gpumem_exporter.model.units import duration, size

_ORDINALS = ("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))

SIMULATED_NOTICE = "SIMULATED: this is the demo's node. No GPU, process or user here is real."
OUTSIDE_POOLS = "outside every pool: a native library's"
_SHOWN_DEATHS = 5
_STALE_SECONDS = 3
_FAULTS: dict[FaultKind, str] = {
    "application": "an application fault",
    "hardware": "a hardware fault",
    "other": "the application, the driver or the hardware may be at fault",
}


def describe_again(recurrence: Recurrence | None) -> str:
    """Return "the third time in 18 hours, about every 6", or "" for a first time."""
    if not recurrence or recurrence.times < 2:
        return ""
    return f"the {ordinal(recurrence.times)} time {_pace(recurrence)}"


def describe_earlier(recurrence: Recurrence) -> str:
    """Return "twice in 12 hours, about every 6", to follow "ran out of memory"."""
    if recurrence.times == 1:
        return "before, after {} {}".format(*_rounded(recurrence.life_seconds))
    times = "twice" if recurrence.times == 2 else f"{recurrence.times} times"
    return f"{times} {_pace(recurrence)}"


def ordinal(number: int) -> str:
    """Spell an ordinal from the second on."""
    if number - 2 < len(_ORDINALS):
        return _ORDINALS[number - 2]
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return str(number) + {1: "st", 2: "nd", 3: "rd"}.get(last, "th")


def _pace(recurrence: Recurrence) -> str:
    whole, unit = _rounded(recurrence.seconds)
    each, own_unit = _rounded(recurrence.seconds / recurrence.times)
    return f"in {whole} {unit}, about every {each}" + ("" if own_unit == unit else f" {own_unit}")


def _rounded(seconds: float) -> tuple[int, str]:
    """Return a duration in the largest unit of which it has at least two."""
    name, length = next((unit for unit in _UNITS if seconds >= 2 * unit[1]), _UNITS[-1])
    return max(2, round(seconds / length)), f"{name}s"


def describe_fault(fault: Fault) -> str:
    times = f" ({fault.xid.times} times)" if fault.xid.times > 1 else ""
    return f"Xid {fault.xid.xid}{times}: {_FAULTS[fault.kind]}"


def recent_deaths(snapshot: Snapshot) -> list[Death]:
    """Return the latest processes that ran out of memory, newest first."""
    return list(reversed(snapshot.deaths[-_SHOWN_DEATHS:]))


def describe_death(death: Death) -> str:
    owner = death.owner
    job = owner.job_id and f"job {owner.job_id}"
    who = ", ".join(filter(None, (death.name, owner.user, job or owner.pod)))
    ran_out = "ran out" if death.certain else "probably ran out"
    where = f" on GPU {death.card.gpu}" if death.card else ""
    what = f"PID {owner.pid} ({who}) {ran_out} of {death.memory}{where}"
    if again := describe_again(death.recurrence):
        what += f", {again}"
    split = f" Filled by: {death.split}." if death.split else ""
    return f"{what}. {death.why}{split} {death.advice}"


def stale_notice(snapshot: Snapshot) -> str:
    if (age := snapshot.reading_age_seconds or 0) < _STALE_SECONDS:
        return ""
    return f"Stale: the driver is slow, and these figures are {duration(age)} old."


def notices(snapshot: Snapshot) -> list[str]:
    """Return what a reader must know before trusting the snapshot."""
    found = [SIMULATED_NOTICE if snapshot.simulated else "", stale_notice(snapshot)]
    found += [f"Warning: {source.problem}" for source in snapshot.sources if source.problem]
    if not snapshot.devices and not snapshot.failure:
        found.append("The driver lists no GPU.")
    return list(filter(None, found))


def name_process(owner: Owner, program: str) -> str:
    """Return "PID 7 (train.py), user ann"."""
    name = f"PID {owner.pid} ({program})" if program else f"PID {owner.pid}"
    return f"{name}, user {owner.user}" if owner.user else name


def describe_tenants(tenants: Sequence[Tenant]) -> str:
    """Return a sentence on who was on a GPU when it failed."""
    if not tenants:
        return "No process was seen on the GPU just before."
    described = []
    for owner, program, _, used_bytes in tenants:
        pod = owner.pod and f"pod {owner.namespace}/{owner.pod}"
        job = owner.job_id and f"job {owner.job_id}"
        facts = (name_process(owner, program), pod, job, size(used_bytes) if used_bytes else "")
        described.append(", ".join(filter(None, facts)))
    return f"On the GPU just before: {'; '.join(described)}."
