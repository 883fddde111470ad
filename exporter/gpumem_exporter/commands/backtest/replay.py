"""Feeds a history to the node's own analysis, and applies the thresholds as the alert rules do."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, cast

import msgspec

from gpumem_exporter.analysis.findings.leaks import (
    HOLD_SECONDS,
    PAGE_NAMES,
    Course,
    Pace,
    confirm,
    free_after_a_stair,
)
from gpumem_exporter.analysis.findings.workloads import Workloads, workload_key
from gpumem_exporter.analysis.growth.outlook import (
    GPU_MARGIN_BYTES,
    Holder,
    Holders,
    Limit,
    Observation,
)
from gpumem_exporter.analysis.growth.pools import add_pools, process_outlook
from gpumem_exporter.analysis.growth.shapes import find_early_climb
from gpumem_exporter.model.fullness import is_full
from gpumem_exporter.model.growth import Outlook

from .details import Details
from .records import Fill, Labels, Moment, ReplayedAlert
from .thresholds import Thresholds

_HEADROOM = "GPUMemoryHeadroomLow"
_GONE_SECONDS = 5 * 60
_HEADROOM_FOR_SECONDS = 15 * 60
# A history has no exit status. A holder ran out if it rose on a full memory, and then ended.
_RISING_SHARE = 0.01  # of what it held, from one sample to the next
_ENDING_SECONDS = 180  # from then until its last sample
_EMPTIED_SHARE = 0.5  # where a history names no process, a fall below this share is an exit


class _Life(NamedTuple):
    """One run of a workload, from when its holder was first seen until it runs out of memory."""

    began_at: float
    workload: str


class _Filling(NamedTuple):
    """A holder that has just risen on a full memory."""

    at: float
    held_bytes: int
    leaks: bool


@dataclass
class _Firing:
    alert: ReplayedAlert
    until: float = 0  # it lasts so long through a gap in the history
    present_at: float = 0  # when its holder was last seen


def replay(
    moments: Iterable[Moment],
    thresholds: Thresholds,
    on_fill: Callable[[Fill], None] = lambda fill: None,
    details: Details | None = None,
) -> list[ReplayedAlert]:
    """Return the alerts. The moments of any one memory must come in order of time."""
    workloads = Workloads()
    memories: dict[tuple[str, Labels], _Memory] = {}
    for moment in moments:
        key = (moment.kind, moment.memory)
        if key not in memories:
            memories[key] = _Memory(thresholds, workloads, on_fill, details or Details())
        memories[key].add(moment)
    alerts = [alert for memory in memories.values() for alert in memory.alerts]
    return sorted(alerts, key=lambda alert: (alert.starts_at, alert.labels, alert.alertname))


@lru_cache(maxsize=2**16)
def _identify(kind: str, owner: Labels) -> tuple[Holder, Holder | None]:
    """Return the holder that has these owner labels, and its job's holder."""
    labels = dict(owner)
    if "pid" not in labels:
        return ("cgroup" if kind == "host" else "device", owner), None
    job = tuple(pair for pair in owner if pair[0] not in ("pid", "command"))
    return ("host" if kind == "host" else "gpu", owner), ("workers", job) if job else None


@lru_cache(maxsize=2**16)
def _process(owner: Labels) -> Labels:
    """Return the labels that tell a process from others in its memory, or none if it is none."""
    own = tuple(pair for pair in owner if pair[0] in ("pid", "command"))
    return own if "pid" in dict(own) else ()


def _owner(holder: Holder) -> Labels:
    return cast(Labels, holder[1])


def _labels(holder: Holder, moment: Moment) -> Labels:
    return tuple(sorted((*moment.memory, *_owner(holder))))


def _members(owners: Iterable[Labels]) -> dict[Holder, list[Holder]]:
    """Return each cgroup's processes. Outside a pod, only the cgroup's series name a container."""

    def job(owner: Labels) -> Labels:
        apart = ("pid", "command") if "pod" in dict(owner) else ("pid", "command", "container")
        return tuple(pair for pair in owner if pair[0] not in apart)

    holders = {owner: _identify("host", owner)[0] for owner in owners}
    cgroups = {holder: job(owner) for owner, holder in holders.items() if holder[0] == "cgroup"}
    processes: dict[Labels, list[Holder]] = {}
    for owner, holder in holders.items() if cgroups else ():
        if holder[0] == "host":
            processes.setdefault(job(owner), []).append(holder)
    return {cgroup: processes.get(labels, []) for cgroup, labels in cgroups.items()}


class _Memory:
    """Follows the holders of one GPU, or of one node's RAM."""

    def __init__(
        self,
        thresholds: Thresholds,
        workloads: Workloads,
        on_fill: Callable[[Fill], None],
        details: Details,
    ) -> None:
        self._thresholds, self._workloads, self._on_fill = thresholds, workloads, on_fill
        self._details = details
        self._alert_labels: dict[Holder, dict[str, str]] = {}
        self._lives: dict[Holder, _Life] = {}
        self._outlooks: dict[Holder, Outlook] = {}  # of the previous moment
        self._filling: dict[Holder, _Filling] = {}
        self._holders = Holders()
        self._time = 0.0
        self._owners: set[Labels] = set()  # of the previous moment
        self.alerts: list[ReplayedAlert] = []
        self._courses: dict[Holder, Course] = {}
        self._firing: dict[tuple[str, Holder], _Firing] = {}  # by the alert's name and holder
        self._short_since: dict[Holder, float] = {}

    def add(self, moment: Moment) -> None:
        free = moment.free_bytes
        if free is None and moment.total_bytes is not None:
            free = max(0, moment.total_bytes - sum(moment.held_bytes.values()))
        if self._filling:
            self._note_exits(moment)
        if self._owners != moment.held_bytes.keys():
            self._follow_renamed(moment)
        outlooks = self._observe(moment, free)
        if not (unbroken := moment.time - self._time <= _GONE_SECONDS):
            self._fire_in_gap(moment)
        if self._firing:
            self._end_alerts(moment.time, outlooks)
        short_since, self._short_since = self._short_since if unbroken else {}, {}
        self._time, filling, self._filling = moment.time, self._filling, {}
        for holder, outlook in outlooks.items():
            is_calm = outlook.finding.trend == "steady" and outlook.spare_bytes is None
            if is_calm and not (self._courses or filling):
                continue
            if outlook.rooms or holder in self._courses:
                self._follow_leak(holder, outlook, moment)
            if outlook.spare_bytes is not None and self._is_filling(holder, outlook):
                leaked_before = holder in filling and filling[holder].leaks
                leaks = leaked_before or self._leaks(holder, outlook, moment)
                self._filling[holder] = _Filling(moment.time, outlook.held_bytes, leaks)
            elif holder in filling and moment.time - filling[holder].at <= _ENDING_SECONDS:
                self._filling[holder] = filling[holder]
            if outlook.finding.trend != "steady" and self._is_short(holder, outlook, moment, free):
                since = self._short_since[holder] = short_since.get(holder, moment.time)
                if outlook.finding.stairs or moment.time - since >= _HEADROOM_FOR_SECONDS:
                    self._fire(_HEADROOM, "warning", holder, outlook, moment, _GONE_SECONDS)
        self._outlooks = outlooks
        if self._firing:
            self._note_running_out(moment, free)

    def _follow_renamed(self, moment: Moment) -> None:
        """Keep the history of a process whose labels changed, as when its pod's name came late."""
        before, self._owners = self._owners, set(moment.held_bytes)
        present = {_process(owner): owner for owner in self._owners}
        for old in before - self._owners:
            if (process := _process(old)) and process in present:
                self._holders.rename(old, present[process])

    def _fire_in_gap(self, moment: Moment) -> None:
        """The rules keep a finding for five minutes of a gap, which may complete its wait."""
        for holder, since in self._short_since.items():
            due = since + _HEADROOM_FOR_SECONDS
            if (hold := self._time + _GONE_SECONDS - due) > 0 and due > self._time:
                then = msgspec.structs.replace(moment, time=due)
                self._fire(_HEADROOM, "warning", holder, self._outlooks[holder], then, hold)

    def _is_filling(self, holder: Holder, outlook: Outlook) -> bool:
        before, held = self._outlooks.get(holder), outlook.held_bytes
        rose = before is not None and held - before.held_bytes >= _RISING_SHARE * held
        rose &= holder[0] != "cgroup"  # it fills with its processes, and that is one time
        return holder in self._lives and (rose or holder in self._courses)

    def _leaks(self, holder: Holder, outlook: Outlook, moment: Moment) -> bool:
        """Return whether it grew into the full memory, and did not just jump."""
        history = self._holders.detectors[holder].history
        climb = find_early_climb(history, moment.time - self._lives[holder].began_at)
        return holder in self._courses or outlook.finding.trend == "growing" or climb is not None

    def _note_exits(self, moment: Moment) -> None:
        """Count the holders that were filling the memory and are now gone, and begin new lives."""
        for holder, (_, held, leaks) in list(self._filling.items()):
            now_held = moment.held_bytes.get(_owner(holder))
            has_no_pid = holder[0] in ("device", "cgroup")
            if now_held is None or (has_no_pid and now_held < _EMPTIED_SHARE * held):
                self._count_fill(holder, moment, leaks)
                self._holders.forget(holder)
                self._courses.pop(holder, None)
                self._alert_labels.pop(holder, None)
                del self._lives[holder], self._filling[holder]
                for name, _ in [each for each in self._firing if each[1] == holder]:
                    self._end(name, holder, min(moment.time, self._time + _GONE_SECONDS))

    def _count_fill(self, holder: Holder, moment: Moment, leaked: bool) -> None:
        (began_at, workload), labels = self._lives[holder], _labels(holder, moment)
        before = self._workloads.recurrence(workload, self._time)
        age = self._time - began_at + 1
        after = self._workloads.add(workload, str(labels), self._time, age, leaked)
        if after is not before:
            program = self._details.program(dict(labels), self._time)
            self._on_fill(Fill(self._time, holder[0], labels, workload, after, program))

    def _begin_life(self, holder: Holder, moment: Moment) -> _Life:
        """Without a pod's or a job's name, a workload is whatever runs in this memory."""
        labels = dict(_owner(holder))
        workload = workload_key(moment.kind, labels, labels.get("command", ""))
        if not labels.keys() & {"workload", "pod", "job_name"}:
            workload += str(moment.memory)
        return self._lives.setdefault(holder, _Life(moment.time, workload))

    def _observe(self, moment: Moment, free: int | None) -> dict[Holder, Outlook]:
        is_ram = moment.kind == "host"
        shared: tuple[Limit, ...] = ()
        if free is not None:
            total = moment.total_bytes or 0
            in_ram = is_ram or moment.shares_ram
            shared = (Limit.of("", free, total, True) if in_ram else Limit.of_gpu("", free, total),)
        seen = Observation(moment.time)
        jobs: dict[Holder, list[Labels]] = {}
        for owner, size in moment.held_bytes.items():
            (holder, job), limits = _identify(moment.kind, owner), shared
            if moment.headroom_bytes and (own := moment.headroom_bytes.get(owner)) is not None:
                limits += (Limit.of(str(job or holder), own, size + own, is_ram),)
            seen.add(holder, size, limits)
            began_at, workload = self._lives.get(holder) or self._begin_life(holder, moment)
            if workload in self._workloads.by_key:
                threat = self._workloads.threat(workload, moment.time, moment.time - began_at)
                if threat and threat.leaked:
                    seen.earlier_lives[holder] = threat.life_seconds
            if holder[0] == "gpu" and (job or moment.quota_bytes):
                jobs.setdefault(job or holder, []).append(owner)
        if is_ram:
            seen.members = _members(moment.held_bytes)
        for job, owners in jobs.items():
            together, limits = sum(map(moment.held_bytes.__getitem__, owners)), shared
            quota = moment.quota_bytes.get(owners[0])
            # HAMi's quota is for a pod's container. Any other, or one that is overdrawn, is MPS's.
            if quota and len(owners) > 1 and (together > quota or "pod" not in dict(owners[0])):
                for owner in moment.quota_bytes.keys() & owners:
                    cap, held = moment.quota_bytes[owner], moment.held_bytes[owner]
                    seen.limits["gpu", owner] += (Limit.of(str(owner), cap - held, cap),)
            elif quota:
                limits += (Limit.of(str(job), quota - together, quota),)
                seen.limits |= {("gpu", owner): limits for owner in owners}
            if len(owners) > 1:
                seen.add(job, together, limits)
                seen.workers[job] = len(owners)
        probed = moment.pools.keys() & moment.held_bytes.keys() if moment.pools else ()
        for owner in probed:
            add_pools(seen, owner, moment.pools[owner], f"pool {owner}")
        outlooks = self._holders.observe(seen)
        for owner in probed:
            outlooks["gpu", owner] = process_outlook(owner, outlooks) or outlooks["gpu", owner]
            del outlooks["pool", owner]
        return outlooks

    def _follow_leak(self, holder: Holder, outlook: Outlook, moment: Moment) -> None:
        course = self._courses.setdefault(holder, Course())
        was_at_limit = course.is_at_limit
        course.add(outlook, confirm(outlook), moment.time)
        if not (least := course.least_time_left(moment.time)):
            del self._courses[holder]
            self._alert_labels.pop(holder, None)  # a whole GPU's next leak may be another job's
        thresholds = self._thresholds_of(holder, moment) if least else self._thresholds
        page = PAGE_NAMES[holder[0]]
        severity = "critical" if thresholds.leak_pages else "warning"
        alerts: tuple[tuple[Pace, float, str, str], ...] = (
            ("fast", thresholds.leak_page_seconds, page, severity),
            ("slow", thresholds.leak_warning_seconds, f"{page}Slow", "warning"),
        )
        for pace, threshold, name, severity in alerts:
            if least.get(pace, math.inf) < threshold:
                self._fire(name, severity, holder, outlook, moment, HOLD_SECONDS[pace])
            elif (name, holder) in self._firing:
                self._end(name, holder, moment.time)
        if course.is_at_limit and not was_at_limit and holder in self._lives:
            self._count_fill(holder, moment, leaked=True)

    def _is_short(self, holder: Holder, outlook: Outlook, moment: Moment, free: int | None) -> bool:
        total = moment.total_bytes
        if free is None or not total or holder in self._courses:
            return False
        share = free_after_a_stair(outlook, free, total) if moment.kind == "gpu" else None
        if holder[0] == "gpu" and outlook.finding.trend == "levelled_off":
            share = free / total
        return share is not None and share < self._thresholds_of(holder, moment).headroom_ratio

    def _thresholds_of(self, holder: Holder, moment: Moment) -> Thresholds:
        if not self._thresholds.overrides:
            return self._thresholds
        return self._thresholds.for_owner(self._labels_of_alerts(holder, moment))

    def _labels_of_alerts(self, holder: Holder, moment: Moment) -> dict[str, str]:
        if holder not in self._alert_labels:
            labels = dict(_labels(holder, moment))
            self._alert_labels[holder] = self._details.team(labels, moment.time) | labels
        return self._alert_labels[holder]

    def _fire(
        self, name: str, severity: str, holder: Holder, seen: Outlook, moment: Moment, hold: float
    ) -> None:
        """Begin an alert unless it is firing, and keep it for `hold` seconds from now."""
        if not (firing := self._firing.get((name, holder))):
            life, labels = self._lives.get(holder), self._labels_of_alerts(holder, moment)
            alert = ReplayedAlert(
                alertname=name,
                severity=severity,
                kind=holder[0],
                labels=tuple(sorted(labels.items())),
                program=self._details.program(labels, moment.time),
                starts_at=moment.time,
                held_bytes=seen.held_bytes,
                growth_bytes_per_second=seen.finding.bytes_per_second or None,
                seconds_left=seen.seconds_left,
                spike_bytes=seen.spike_bytes,
                stairs=seen.finding.stairs,
                earlier=life and self._workloads.recurrence(life.workload, moment.time),
            )
            self.alerts.append(alert)
            firing = self._firing[name, holder] = _Firing(alert)
        firing.until, firing.present_at = moment.time + hold, moment.time

    def _end_alerts(self, now: float, outlooks: dict[Holder, Outlook]) -> None:
        for (name, holder), firing in list(self._firing.items()):
            if holder in outlooks:
                firing.present_at = now
            if now >= (until := min(firing.until, firing.present_at + _GONE_SECONDS)):
                self._end(name, holder, until)

    def _end(self, name: str, holder: Holder, time: float) -> None:
        self._firing.pop((name, holder)).alert.ends_at = time

    def _note_running_out(self, moment: Moment, free: int | None) -> None:
        """Record when the memory of each firing alert was first seen full."""
        margin = GPU_MARGIN_BYTES if moment.kind == "gpu" else 0
        full = free is not None and (free <= margin or is_full(free, moment.total_bytes or 0))
        for (_, holder), firing in self._firing.items():
            alert, headroom = firing.alert, moment.headroom_bytes.get(_owner(holder))
            at_its_limit = headroom is not None and is_full(headroom, alert.held_bytes + headroom)
            if (full or at_its_limit) and alert.ran_out_at is None:
                alert.ran_out_at = moment.time
