"""Runs the shipped rules minute by minute in promtool's engine, and gives what they made."""

import json
import re
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import yaml

from gpumem_exporter.render import metrics
from tests.support.tools import ROOT, seconds_in, tool

RULE_FILES = sorted((ROOT / "alerts").glob("*.rules.yaml"))
# In the order in which each file reads the ones before it.
FILES = ("settings", "policy", "holders", "stalls", "waste", "workloads", "leaks", "health")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_SAMPLE = re.compile(rf'\{{((?:[^"}}]|{_QUOTED})*)\}} ([^,\s]+)')


def groups(*files):
    paths = (ROOT / f"alerts/{name}.rules.yaml" for name in files or FILES)
    return [group for path in paths for group in yaml.safe_load(path.read_text())["groups"]]


RULES = [rule for group in groups() for rule in group["rules"]]


def reads(rule):
    """The recorded series that a rule's expression or text reads."""
    return set(re.findall(r"\w+:gpumem\w+:\w+", f"{rule['expr']} {rule.get('annotations')}"))


@cache
def depth(name):
    """How many rules the longest chain that ends in this recorded series has."""
    below = {each for rule in RULES if rule.get("record") == name for each in reads(rule)}
    return 1 + max(map(depth, below), default=0)


def metrics_read_by(rule_groups):
    return set(re.findall(r"\bgpumem_\w+", json.dumps(rule_groups).replace("\\n", " ")))


def selector(name, labels):
    pairs = (f"{label}={json.dumps(text, ensure_ascii=False)}" for label, text in labels.items())
    return f"{name}{{{','.join(pairs)}}}"


def row(name, labels, samples, times):
    """Return an input series from {time: value}. It ends at the first scrape that lacks it."""
    values = (
        repr(float(samples[at])) if at in samples else "stale" if at - 1 in samples else "_"
        for at in times
    )
    return {"series": selector(name, labels), "values": " ".join(values)}


def scraped_rows(snapshots, target, wanted, times):
    """Return the input series of the `wanted` metrics, from {time: snapshot}."""
    found = defaultdict(dict)
    for at, snapshot in snapshots.items():
        for family in metrics.families(snapshot):
            for sample in (each for each in family.samples if each.name in wanted):
                found[sample.name, tuple(sample.labels.items())][at] = sample.value
    return [
        row(name, dict(labels) | target, samples, times)
        for (name, labels), samples in found.items()
    ]


def _labels(text):
    return {name: json.loads(value) for name, value in re.findall(rf"(\w+)=({_QUOTED})", text)}


class Evaluated:
    """`kept` is a pattern for the recorded series to keep, and `texts` lists the (alert, minute)
    whose annotations are wanted. Groups are evaluated in the order given."""

    def __init__(self, rows, minutes, rule_groups=None, kept="ALERTS", texts=()):
        query = f'{{__name__=~"ALERTS|{kept}", alertstate!="pending"}}'
        test = {
            "interval": "1m",
            "input_series": list(rows),
            "promql_expr_test": [{"expr": query, "eval_time": f"{m}m"} for m in range(minutes + 1)],
            "alert_rule_test": [{"alertname": name, "eval_time": f"{m}m"} for name, m in texts],
        }
        output = _run(rule_groups or groups(), test)
        self._samples = defaultdict(list)
        for moment, samples in re.findall(r"time: (\w+),\s+exp: nil\s+got: (.*)", output):
            for text, value in _SAMPLE.findall(samples):
                labels = _labels(text)
                sample = seconds_in(moment) // 60, labels, float(value)
                self._samples[labels.pop("__name__")].append(sample)
        assert self._samples, output[-2000:]
        self._texts = defaultdict(list)
        reports = re.findall(r"alertname: (\w+), time: (\w+),(.*?)\n\s+\]", output, re.DOTALL)
        for name, moment, alerts in reports:
            for labels, said in re.findall(r"Labels:(.*)\s+Annotations:(.*)", alerts):
                assert not re.search("<error|<no value>|%!", said), said
                self._texts[name, seconds_in(moment) // 60].append((_labels(labels), _labels(said)))

    def samples(self, name, **wanted):
        """Return (minute, labels, value) for each sample that has these labels."""
        return [each for each in self._samples[name] if wanted.items() <= each[1].items()]

    def fired(self, by="alertname", **wanted):
        """Return the minutes in which alerts with these labels fired, by one label or several."""
        found = defaultdict(set)
        for minute, labels, _ in self.samples("ALERTS", **wanted):
            found[labels.get(by) if isinstance(by, str) else tuple(map(labels.get, by))].add(minute)
        return {key: sorted(minutes) for key, minutes in found.items()}

    def annotations(self, alertname, minute, **wanted):
        alerts = self._texts[alertname, minute]
        found = [said for labels, said in alerts if wanted.items() <= labels.items()]
        assert found, "it does not fire then, or is not in `texts`"
        return found


def _run(rule_groups, test):
    """promtool prints what it found as a failed expectation."""
    order = [group["name"] for group in rule_groups]
    suite = {"rule_files": ["rules.json"], "group_eval_order": order, "tests": [test]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rules.json").write_text(json.dumps({"groups": rule_groups}))
        Path(folder, "suite.json").write_text(json.dumps(suite))
        command = [tool("promtool"), "test", "rules", "suite.json"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    output = run.stdout + run.stderr
    assert "err:" not in output, output[-2000:]
    return output


def spell(minutes):
    """Return the first and last minute of an alert that did not flap."""
    assert minutes == list(range(minutes[0], minutes[-1] + 1)), "it flapped"
    return minutes[0], minutes[-1]
