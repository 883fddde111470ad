"""The metrics of the findings, which the alert rules read. Each exists only while it holds.

A label whose name starts with "_" is for the rules, and is no part of an alert's identity. A pod's
label can't be given such a name, so they never clash.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gpumem_exporter.analysis.findings.leaks import free_after_a_stair
from gpumem_exporter.analysis.findings.stalls import by_job, find_lifeless, job_across_nodes, waits
from gpumem_exporter.analysis.findings.states import ProcessStanding
from gpumem_exporter.analysis.verdicts.wording import describe_tenants
from gpumem_exporter.model.growth import Recurrence
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import OTHER_PID, Leak, Owner, Snapshot
from gpumem_exporter.model.text import printable
from gpumem_exporter.render import alert_text

from .definition import (
    CACHED_LABELS,
    Labelled,
    Labels,
    Scrape,
    Subjects,
    allocation_labels,
    card_labels,
    job_labels,
    labels_of,
    owner_labels,
)
from .readings import find_outlooks

_VERSION = 1
_LEAST_UNATTRIBUTED_BYTES = 64 * 2**20


@lru_cache(CACHED_LABELS)
def _text(**sentences: str) -> Labels:
    return {
        name: printable(text[: alert_text.MAX_LENGTH]) for name, text in sentences.items() if text
    }


def _account(owner: Owner, snapshot: Snapshot) -> Labels:
    account, partition = snapshot.accounts.get(owner.job_id, ("", ""))
    return labels_of(account=account, partition=partition) if account or partition else {}


def _team(owner: Owner, snapshot: Snapshot) -> Labels:
    return job_labels(owner) | _account(owner, snapshot)


@lru_cache(CACHED_LABELS)
def _subject(owner: Owner) -> Labels:
    return _text(_subject=alert_text.subject(owner))


@lru_cache(CACHED_LABELS)
def _names(owner: Owner, program: str, container_id: str) -> Labels:
    subject = alert_text.process_subject(owner, program, container_id)
    return _text(_subject=subject) | labels_of(_program=program)


def _seat(standing: ProcessStanding, scrape: Scrape) -> Labels:
    """Return the labels of a process on a device."""
    account = _account(standing.process.owner, scrape.snapshot)
    return card_labels(standing.device.card) | scrape.owners[standing.holding.pid] | account


def _since(seconds_ago: float, snapshot: Snapshot) -> float:
    return round(snapshot.time - seconds_ago / snapshot.speed, 1)


def _latest(series: Iterable[tuple[Labels, float]]) -> Labelled[float]:
    """Of series with the same labels, keep the last."""
    return {frozenset(labels.items()): (labels, value) for labels, value in series}.values()


@Subjects
def _node(scrape: Scrape) -> Labelled[Snapshot]:
    return [({}, scrape.snapshot)]


def _sum(sizes: Iterable[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


_node.metric("findings_version", "The version of the findings' series.", lambda _: _VERSION)
_node.metric(
    "node_memory_held_bytes",
    "GPU memory of all the node's processes.",
    lambda node: _sum(
        sum(holding.used_bytes or 0 for holding in gpu.holdings)
        for gpu in node.devices
        if gpu.holdings is not None and all(each.used_bytes is not None for each in gpu.holdings)
    ),
)
_node.metric(
    "node_memory_free_bytes",
    "Free memory of all the node's GPUs.",
    lambda node: _sum(gpu.memory.free for gpu in node.devices if gpu.memory),
)
_node.metric(
    "node_memory_unattributed_bytes",
    "Memory of all the node's GPUs that is charged to no process.",
    lambda node: _sum(gpu.unattributed_bytes for gpu in node.devices),
)
_node.metric(
    "finding_blind_devices",
    "On how many of the node's devices the exporter can't see who uses the memory.",
    lambda node: sum(bool(gpu.blind) for gpu in node.devices) or None,
)


@Subjects
def _owners(scrape: Scrape) -> Labelled[float]:
    owners = {owner.worker_group: owner for owner in scrape.snapshot.owners()}.values()
    teams = (_team(owner._replace(container=""), scrape.snapshot) for owner in owners)
    return _latest((team, 1) for team in teams)


_owners.metric("owner_info", "An owner of a process, allocation or finding.")


@Subjects
def _times_left(scrape: Scrape) -> Labelled[float]:
    for labels, outlook in find_outlooks(scrape):
        if outlook.seconds_left is not None:
            yield labels, outlook.seconds_left / scrape.snapshot.speed


_times_left.metric(
    "growth_time_left_seconds",
    "Until a growing holder's memory runs out, counting all who grow into it.",
    lambda seconds: seconds,
)


def _leak_labels(leak: Leak, snapshot: Snapshot) -> Labels:
    owner = leak.tenant.owner
    labels = card_labels(leak.card) if leak.card else {}
    whose = owner_labels(owner) if leak.kind in ("gpu", "host") else job_labels(owner)
    return labels | whose | _account(owner, snapshot) | {"kind": leak.kind}


@Subjects
def _leak_paces(scrape: Scrape) -> Labelled[float]:
    for leak in scrape.snapshot.leaks:
        times_left = (leak.fast_seconds_left, leak.slow_seconds_left, leak.suspect_seconds_left)
        for pace, left in zip(("fast", "slow", "suspect"), times_left, strict=True):
            if left is not None:
                labels = _leak_labels(leak, scrape.snapshot) | {"_pace": pace}
                yield labels, left / scrape.snapshot.speed


_leak_paces.metric(
    "leak_least_time_left_seconds",
    "The least time left at which a leak was lately confirmed.",
    lambda seconds: seconds,
)


@Subjects
def _leaks(scrape: Scrape) -> Labelled[float]:
    snapshot = scrape.snapshot
    largest = alert_text.largest_pids(snapshot) if snapshot.leaks else {}
    for leak in snapshot.leaks:
        advice = scrape.advice.get(leak.tenant.owner.pid)
        text = labels_of(_program=leak.tenant.program) | _text(
            _subject=alert_text.leak_subject(leak),
            _action=alert_text.leak_action(leak, advice, snapshot),
            _detail=alert_text.leak_detail(leak, largest, snapshot),
        )
        yield _leak_labels(leak, snapshot) | text, leak.seconds_left / snapshot.speed


_leaks.metric("leak_time_left_seconds", "A leak's latest time left.", lambda seconds: seconds)


@Subjects
def _leak_figures(scrape: Scrape) -> Labelled[float]:
    series = []
    for leak in scrape.snapshot.leaks:
        labels = _leak_labels(leak, scrape.snapshot)
        names = labels.keys() & {"gpu_uuid", "pid", "kind", "user", "pod", "job_id"}
        labels = {name: labels[name] for name in names}
        hourly = leak.bytes_per_second * 3600 * scrape.snapshot.speed
        series.append((labels | {"figure": "held"}, float(leak.tenant.used_bytes or 0)))
        series.append((labels | {"figure": "hourly"}, hourly))
    return _latest(series)


_leak_figures.metric(
    "leak_figure_bytes", "What a leak holds, and its growth in an hour.", lambda size: size
)


@Subjects
def _plateaus(scrape: Scrape) -> Labelled[float]:
    snapshot = scrape.snapshot
    leaking = {
        (leak.card, leak.tenant.owner.pid)
        for leak in snapshot.leaks
        if leak.kind == "gpu" and leak.is_confirmed
    }
    for each in _standings(scrape):
        outlook, memory = each.holding.outlook, each.device.memory
        if not outlook or (each.device.card, each.holding.pid) in leaking:
            continue
        labels = _seat(each, scrape) | {"kind": "gpu"} | _process_names(each)
        if outlook.finding.trend == "levelled_off" and each.device.mean_free_share is not None:
            action = alert_text.headroom_action(snapshot)
            yield labels | _text(_action=action), each.device.mean_free_share
        elif (
            memory and (share := free_after_a_stair(outlook, memory.free, memory.total)) is not None
        ):
            action = alert_text.ratchet_action(snapshot)
            yield labels | _text(_steps="true", _action=action), share


_plateaus.metric(
    "headroom_ratio",
    "The free share of a GPU on which a process levelled off, or after its next equal step.",
    lambda share: share,
)


@Subjects
def _relapses(scrape: Scrape) -> Labelled[Recurrence]:
    """Of a workload's several programs, the one that ran out most often stands for it."""
    relapses = sorted(scrape.snapshot.relapses, key=lambda relapse: relapse.recurrence)
    speed = scrape.snapshot.speed
    return {
        (memory, namespace, workload): (
            labels_of(kind=memory, namespace=namespace, workload=workload),
            recurrence._replace(life_seconds=recurrence.life_seconds / speed),
        )
        for memory, namespace, workload, recurrence in relapses
    }.values()


_relapses.metric(
    "workload_out_of_memory_times",
    "How often a Kubernetes workload has lately run out of memory on this node.",
    lambda recurrence: recurrence.times,
)
_relapses.metric(
    "workload_life_seconds",
    "How long that workload lasted, if it last ran out of memory by leaking.",
    lambda recurrence: recurrence.life_seconds if recurrence.leaked else None,
)


@Subjects
def _threatened(scrape: Scrape) -> Labelled[int]:
    for each in _standings(scrape):
        if (recurrence := each.process.ran_out_of_gpu) and not each.is_spare:
            labels = card_labels(each.device.card) | scrape.owners[each.holding.pid]
            yield labels | {"kind": "gpu"}, recurrence.times
    for pid, process in scrape.snapshot.processes.items():
        if process.ran_out_of_ram:
            yield scrape.owners[pid] | {"kind": "host"}, process.ran_out_of_ram.times


_threatened.metric(
    "process_earlier_out_of_memory_times",
    "How often a process's workload has lately run out of memory, until it outlives that pattern.",
    lambda times: times,
)


def _standings(scrape: Scrape) -> list[ProcessStanding]:
    return [each for on_gpu in scrape.standings for each in on_gpu if each.holding.pid != OTHER_PID]


def _process_names(standing: ProcessStanding) -> Labels:
    process = standing.process
    return _names(process.owner, process.name, process.info.container_id)


class _Noted(NamedTuple):
    """A process on a device where it is not plainly at work, or should not be."""

    standing: ProcessStanding
    scrape: Scrape

    def text(self) -> Labels:
        standing, advice = self.standing, self.scrape.advice.get(self.standing.holding.pid)
        return _process_names(standing) | _text(
            _action=alert_text.holder_action(standing, advice, self.scrape.snapshot),
            _detail=alert_text.holder_detail(standing),
        )

    def since(self) -> float | None:
        if not self.standing.state:
            return None
        return _since(self.standing.holding.state_seconds or 0, self.scrape.snapshot)

    def state(self) -> Labels:
        state, reason = self.standing.state, self.standing.process.orphan_reason
        return labels_of(state=state, reason=reason if state == "orphaned" else None)


@Subjects
def _noted(scrape: Scrape) -> Labelled[_Noted]:
    for each in (each for on_device in scrape.standings for each in on_device):
        if each.state or each.holding.outside_allocation:
            yield _seat(each, scrape), _Noted(each, scrape)


_noted.metric(
    "finding_memory_bytes",
    "GPU memory of a process that has a state, or is outside its allocation.",
    lambda noted: noted.standing.holding.used_bytes,
    _Noted.text,
)
_noted.metric(
    "process_state_since_seconds",
    "Since when a process has been orphaned, stopped, idle, barely used or of unknown activity.",
    _Noted.since,
    _Noted.state,
)


@Subjects
def _unattributed(scrape: Scrape) -> Labelled[int]:
    for labels, device in scrape.devices:
        size, owner = device.least_unattributed_bytes or 0, device.unattributed_owner
        if size >= _LEAST_UNATTRIBUTED_BYTES and not device.blind:
            team = _team(owner, scrape.snapshot) | _subject(owner)
            action = _text(_action=alert_text.unattributed_action(scrape.snapshot))
            yield labels | team | action, size


_unattributed.metric(
    "finding_unattributed_bytes",
    "Memory that has been charged to no process for five minutes.",
    lambda size: size,
)


class _Rank(NamedTuple):
    standing: ProcessStanding
    is_lifeless: bool

    def signs(self) -> Labels:
        spin = self.standing.holding.spin
        signs = {"_power_fell": spin.power_fell, "_long": spin.is_long} if spin else {}
        return {name: "true" for name, holds in signs.items() if holds}


@Subjects
def _ranks(scrape: Scrape) -> Labelled[_Rank]:
    suspects = [each for each in _standings(scrape) if each.holding.spin or waits(each.holding)]
    for job, ranks in by_job(suspects, scrape.snapshot).items():
        lifeless = {rank.seat for rank in find_lifeless(ranks)}
        for rank in ranks:
            labels = _seat(rank, scrape) | _subject(rank.process.owner) | _text(_job=job)
            yield labels, _Rank(rank, rank.seat in lifeless)


_ranks.metric(
    "rank_spinning_power_ratio",
    "The share of its power limit that a GPU draws while a process spins on it.",
    lambda rank: rank.standing.holding.spin.power_ratio if rank.standing.holding.spin else None,
    _Rank.signs,
)
_ranks.metric(
    "rank_spinning_bytes",
    "GPU memory of a process that spins.",
    lambda rank: rank.standing.holding.used_bytes if rank.standing.holding.spin else None,
)
_ranks.metric(
    "rank_waiting_bytes",
    "GPU memory of a process that has done no work there for ten minutes.",
    lambda rank: None if rank.standing.holding.spin else rank.standing.holding.used_bytes,
    lambda rank: {"_alone": "true"} if rank.is_lifeless else {},
)


def _job_on_node(job: str, owner: Owner) -> frozenset[tuple[str, str]]:
    """The rules match jobs within a `cluster`, which may be one of a pod's allowed labels."""
    return frozenset((labels_of(**dict(owner.extra)) | _text(_job=job)).items())


@Subjects
def _working_jobs(scrape: Scrape) -> Labelled[int]:
    groups: dict[tuple[str, ...], set[Owner]] = defaultdict(set)
    for each in _standings(scrape):
        if not (each.holding.spin or waits(each.holding)):
            groups[each.process.owner.worker_group].add(each.process.owner)
    counts: Counter[frozenset[tuple[str, str]]] = Counter()
    for working in groups.values():
        owner = next(iter(working))
        labels = _job_on_node(job_across_nodes(owner, scrape.snapshot), owner)
        counts[labels.union(labels_of(pod=owner.pod, job_id=owner.job_id).items())] += len(working)
    return [(dict(labels), count) for labels, count in counts.items()]


_working_jobs.metric(
    "job_working_processes",
    "How many of a job's processes on the node may be at work.",
    lambda count: count,
)


def _allocated_job(owner: Owner, snapshot: Snapshot) -> str:
    """A pod's user is known only once it has a process, so it is left out."""
    return job_across_nodes(owner._replace(user=""), snapshot)


@Subjects
def _unused(scrape: Scrape) -> Labelled[float]:
    snapshot = scrape.snapshot
    unused = [
        (device.card, given)
        for device in snapshot.devices
        for given in device.allocations or ()
        if given.unused
    ]
    for card, given in unused:
        cards = [each for each, other in unused if other.owner.job == given.owner.job]
        labels = card_labels(card) | allocation_labels(given) | labels_of(state=given.unused)
        job, detail = _allocated_job(given.owner, snapshot), alert_text.unused_detail(cards)
        labels |= _subject(given.owner) | _text(_job=job, _detail=detail)
        yield labels, _since(given.unused_seconds or 0, snapshot)


_unused.metric(
    "allocation_unused_since_seconds",
    "Since when a job has not used a GPU that it was given.",
    lambda time: time,
)


@Subjects
def _allocated_jobs(scrape: Scrape) -> Labelled[int]:
    snapshot = scrape.snapshot
    owners = (given.owner for device in snapshot.devices for given in device.allocations or ())
    counts = Counter(_job_on_node(_allocated_job(owner, snapshot), owner) for owner in owners)
    return [(dict(labels), count) for labels, count in counts.items()]


_allocated_jobs.metric(
    "job_allocated_devices", "How many of the node's devices a job was given.", lambda count: count
)


@Subjects
def _waste(scrape: Scrape) -> Labelled[float]:
    for labels, device in scrape.devices:
        for owner, state, gpus, largest in device.waste:
            may_be_stalled = state in ("idle", "suspect")
            job = job_across_nodes(largest, scrape.snapshot) if largest and may_be_stalled else ""
            yield labels | _team(owner, scrape.snapshot) | _text(state=state, _job=job), gpus


_waste.metric("waste_gpus", "The share of a card that an owner wastes.", lambda gpus: gpus)


def _cause_labels(card: Card | None, cause: str, certain: bool) -> Labels:
    return (card_labels(card) if card else {}) | labels_of(
        cause=cause, certain=str(certain).lower()
    )


@Subjects
def _death_counts(scrape: Scrape) -> Labelled[int]:
    return [(_cause_labels(*kind), count) for kind, count in scrape.snapshot.death_counts]


_death_counts.metric(
    "out_of_memory_total",
    "Processes that ran out of GPU memory or host RAM since the exporter started.",
    lambda count: count,
)


@Subjects
def _deaths(scrape: Scrape) -> Labelled[float]:
    series, snapshot = [], scrape.snapshot
    for death in snapshot.deaths:
        labels = owner_labels(death.owner) | _cause_labels(death.card, death.cause, death.certain)
        labels |= _account(death.owner, snapshot) | _text(why=death.why, advice=death.advice)
        labels |= _names(death.owner, death.name, death.container_id)
        labels |= _text(_detail=alert_text.death_detail(death, snapshot))
        series.append((labels, death.time))
    return _latest(series)  # a PID can be reused, and die in the same way


_deaths.metric(
    "out_of_memory_timestamp_seconds",
    "When a process ran out of GPU memory or host RAM, and why.",
    lambda time: time,
)


@Subjects
def _faults(scrape: Scrape) -> Labelled[float]:
    series = []
    for xid, kind, tenants, owner in scrape.snapshot.faults:
        labels = labels_of(gpu=xid.gpu, gpu_uuid=xid.uuid, xid=xid.xid, _class=kind)
        labels |= _team(owner, scrape.snapshot) | _subject(owner) if owner else {}
        labels |= _text(_detail=describe_tenants(tenants))
        series.append((labels, xid.last_timestamp))
    return _latest(series)


_faults.metric(
    "finding_xid_timestamp_seconds",
    "When an Xid error of the last hour came, with who was on the GPU.",
    lambda time: time,
)


@Subjects
def _losses(scrape: Scrape) -> Labelled[float]:
    for labels, device in scrape.devices:
        if loss := device.loss:
            xids, tenants = ", ".join(map(str, loss.xids)), describe_tenants(loss.tenants)
            yield labels | _text(_xids=xids, _detail=tenants), loss.time


_losses.metric(
    "finding_lost_timestamp_seconds",
    "When a GPU was lost, with who was on it.",
    lambda time: time,
)
