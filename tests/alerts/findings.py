"""Findings written by hand, to try the rules' policy without the hours that lead up to a finding.

A value is a number, or a function from the minute to a number or None.
"""

from tests.alerts.promtool import Evaluated, row

GIB, HOUR = 2**30, 3600
GPU = {"gpu": "0", "gpu_uuid": "GPU-0"}
PROCESS = GPU | {"pid": "7", "command": "python"}
TEXT = {
    "_subject": "User ann: train.py (PID 7)",
    "_program": "train.py",
    "_action": "Run `kill 7` on {node}.",
}


def between(start, end, value=1):
    """A value from minute `start` until just before `end`."""
    return lambda minute: value if start <= minute < end else None


class Node:
    """One node with one owner. No scrape succeeds in the minutes `away`."""

    def __init__(self, name, away=(), **team):
        self.name, self.team, self._away, self._series = name, {"user": "ann"} | team, away, []
        self.add("up").add("findings_version").add("owner_info", **self.team)
        self.add("source_success", source="allocations")

    def add(self, metric, value=1, /, **labels):
        """Add a series, in place of any with the same name and labels."""
        others = [each for each in self._series if each[:2] != (metric, labels)]
        self._series = [*others, (metric, labels, value)]
        return self

    def leak(self, seconds_left, pace="fast", kind="gpu", **text):
        of_kind = {"gpu": PROCESS, "host": {"pid": "7"}, "workers": GPU, "cgroup": {}}[kind]
        holder = of_kind | self.team | {"kind": kind}
        self.add("leak_least_time_left_seconds", seconds_left, **holder, _pace=pace)
        return self.add("leak_time_left_seconds", seconds_left, **holder | TEXT | text)

    def holder(self, state, size, pid="7", reason="", **labels):
        process = PROCESS | self.team | {"pid": pid} | labels
        self.add("process_memory_used_bytes", size, **process)
        subject = {"_subject": f"User ann: train.py (PID {pid})"}
        self.add("finding_memory_bytes", size, **process | TEXT | subject)
        if state == "outside":
            return self.add("process_outside_allocation", **process)
        since = (lambda minute: size(minute) and 0) if callable(size) else 0
        return self.add("process_state_since_seconds", since, **process, state=state, reason=reason)

    def headroom(self, ratio):
        return self.add("headroom_ratio", ratio, **PROCESS | self.team | TEXT, kind="gpu")

    def unattributed(self, size):
        return self.add("finding_unattributed_bytes", size, **GPU | self.team)

    def unused(self, seconds):
        given = GPU | self.team
        self.add("device_allocation_info", **given).add("job_allocated_devices", _job=self.name)
        labels = given | {"_job": self.name, "state": "unused"}
        return self.add("allocation_unused_since_seconds", lambda m: 60 * m - seconds, **labels)

    def spinning(self, power_ratio):
        rank = PROCESS | self.team | {"_job": self.name}
        self.add("rank_spinning_bytes", GIB, **rank)
        return self.add("rank_spinning_power_ratio", power_ratio, **rank, _power_fell="true")

    def rows(self, minutes):
        times, target = range(minutes + 1), {"job": "any", "instance": self.name}
        yield row("up", target, {minute: minute not in self._away for minute in times}, times)
        for metric, labels, value in self._series:
            values = {m: value(m) if callable(value) else value for m in times}
            seen = {
                m: each for m, each in values.items() if each is not None and m not in self._away
            }
            present = {name: text for name, text in labels.items() if text}
            yield row(f"gpumem_{metric}", present | target, seen, times)


def evaluate(nodes, minutes, rule_groups=None, **options):
    rows = [each for node in nodes for each in node.rows(minutes)]
    return Evaluated(rows, minutes, rule_groups, **options)
