"""The demo's incidents in real VictoriaMetrics, where vmalert must alert as Prometheus does."""

import json
import re
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import pytest
import yaml

from gpumem_exporter.cli import INCIDENTS
from tests.alerts.promtool import RULES, depth, groups
from tests.dashboards import fleets, history
from tests.support.stack import _server, alertmanager
from tests.support.tools import HTTP, eventually, tool

pytestmark = pytest.mark.long

LAST_MINUTE = 170
GROUPS = groups()
# What the annotations must say: from the series' text labels, and from queries of their own.
FACTS = {
    "GPUMemoryLeak": [
        r"\(PID 11001\) is leaking on early GPU 0: out of memory in \d+",
        r"As of \d\d:\d\d UTC, it holds [\d.]+GiB and grows by [\d.]+GiB an hour",
        "-n serving delete pod",
    ],
    "HostMemoryLeak": [r"holds [\d.]+GiB"],
    "GPUXidApplicationFault": ["Xid 31", "PID 22002"],
    "GPUStoppedHolder": ["24.49GiB", r"started 5d \dh ago"],
    "GPUIdleHolder": ["notebooks/boosted-trees"],
    "GPUOrphanedProcess": ["`kill 66002 66003` on "],
    "GPUAllocatedUnused": [r"Job 4411 of demo-research has used 1 of its 4 GPUs on late for \dh"],
    "GPUJobStalled": [r"Job 52\d\d of \S+ has stalled", "It has 2 GPUs on stalled"],
}


def fetch(url, body=None):
    with HTTP.open(url, body, timeout=60) as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def in_prometheus(tmp_path_factory):
    """{series: {seconds: value}} of what was scraped, and of what Prometheus's rules made of it."""
    nodes = [fleets.node(fleets.SICK, tuple(INCIDENTS), "mixed")]
    return history.replay(tmp_path_factory.mktemp("promtool"), nodes, LAST_MINUTE)


@contextmanager
def victoria_metrics(folder):
    # Without its cache and its 30 s of delay, a sample can be read as soon as it is flushed.
    command = [tool("victoria-metrics"), "-storageDataPath=data", "-search.disableCache"]
    command.append("-search.latencyOffset=1ms")
    with _server(command, folder, "victoria-metrics", "-httpListenAddr", "health") as address:
        yield f"http://{address}"


def store(url, series, start, last_minute=LAST_MINUTE):
    """What was scraped, on a clock that begins at `start`."""
    lines = [
        f"{name} {value + start * is_time} {1000 * (start + at)}\n"
        for name, samples in series.items()
        if re.match(r"(up|gpumem_\w+)\{", name)
        for is_time in [bool(re.match(r"\w+_(timestamp|time|since)_seconds\{", name))]
        for at, value in samples.items()
        if at <= history.epoch(last_minute)
    ]
    fetch(f"{url}/api/v1/import/prometheus", "".join(lines).encode())
    fetch(f"{url}/internal/force_flush")


def replay(url, folder, rules, start):
    group = {"name": "replayed", "interval": "1m", "rules": rules}
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": [group]}))
    first, last = (
        datetime.fromtimestamp(at, UTC).isoformat()
        for at in (start, start + history.epoch(LAST_MINUTE))
    )
    command = [
        tool("vmalert"),
        "-rule=rules.yaml",
        f"-datasource.url={url}",
        "-datasource.queryStep=0",  # each group's interval
        f"-remoteWrite.url={url}",
        f"-replay.timeFrom={first}",
        f"-replay.timeTo={last}",
        "-replay.rulesDelay=0",
        "-replay.ruleRetryAttempts=1",
        "-replay.disableProgressBar",
    ]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    fetch(f"{url}/internal/force_flush")


@pytest.fixture(scope="module")
def in_vmalert(in_prometheus, tmp_path_factory):
    """Its ALERTS, in the form of `in_prometheus`."""
    folder = tmp_path_factory.mktemp("replay")
    start = int(time.time()) // 3600 * 3600 - 24 * 3600
    with victoria_metrics(folder) as url:
        store(url, in_prometheus, start)
        # A level at a time, because vmalert would only sleep in the hope that a result is stored.
        for level in range(1, 6):
            recording = [rule for rule in RULES if "record" in rule]
            replay(
                url, folder, [rule for rule in recording if depth(rule["record"]) == level], start
            )
        # A replay refuses annotations that run a query.
        replay(
            url, folder, [rule | {"annotations": {}} for rule in RULES if "alert" in rule], start
        )
        rows = fetch(f"{url}/api/v1/export?match[]=ALERTS").splitlines()
    found = defaultdict(dict)
    for row in map(json.loads, rows):
        del row["metric"]["__name__"], row["metric"]["alertgroup"]
        pairs = ",".join(f'{name}="{value}"' for name, value in sorted(row["metric"].items()))
        found[f"ALERTS{{{pairs}}}"] |= {at // 1000 - start: 1 for at in row["timestamps"]}
    return found


def firing(series):
    """For each alert, the minutes at which it begins to fire and ends, in turn."""
    return {
        name: sorted(at // 60 for at in samples.keys() ^ {at + 60 for at in samples})
        for name, samples in series.items()
        if name.startswith("ALERTS{") and 'alertstate="firing"' in name
    }


def test_it_raises_the_alerts_that_prometheus_does_at_the_same_times(in_prometheus, in_vmalert):
    expected, found = firing(in_prometheus), firing(in_vmalert)
    names = {re.search(r'alertname="(\w+)"', name)[1] for name in expected}
    assert names >= FACTS.keys()
    assert sorted(found) == sorted(expected)
    for name, minutes in expected.items():
        # In Prometheus, a group may read another's results a minute late. In vmalert nothing marks
        # a series' end, so each rule may see it for a minute more. Two alerts begin as a series
        # ends: a stall when work does, and a dead owner's when its earlier advice does.
        late = 4 if "GPUJobStalled" in name or "owner_dead" in name else 1
        assert found[name][::2] == pytest.approx(minutes[::2], abs=late), name
        assert found[name][1::2] == pytest.approx(minutes[1::2], abs=4), name


@contextmanager
def live_vmalert(url, folder):
    """The rules as shipped, but evaluated every second."""
    hurried = [group | {"interval": "1s"} for group in GROUPS]
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": hurried}))
    with alertmanager(folder, speed=1) as received:
        command = [
            tool("vmalert"),
            "-rule=rules.yaml",
            f"-datasource.url={url}",
            f"-remoteWrite.url={url}",
            "-remoteWrite.flushInterval=100ms",
            f"-notifier.url=http://{received.alertmanager}",
        ]
        with _server(command, folder, "vmalert", "-httpListenAddr", "health") as address:
            yield f"http://{address}"


def test_its_annotations_name_the_facts(in_prometheus, tmp_path):
    with victoria_metrics(tmp_path) as url:
        # No one minute has all the alerts. Each node's history goes on while the test runs.
        for instance, minute in {"early": 35, "stalled": 73, "late": 148}.items():
            start = int(time.time()) - history.epoch(minute)
            own = f'{{cluster="{instance}",'  # or the copies of a job would be one job
            series = {
                name.replace(fleets.SICK, instance).replace("{", own, 1): samples
                for name, samples in in_prometheus.items()
            }
            store(url, series, start, minute + 10)
            # In place of the two minutes that a new node's leaks wait.
            seen = f'instance:gpumem_reading:time{own}instance="{instance}"}} 0'
            fetch(
                f"{url}/api/v1/import/prometheus",
                f"{seen} {1000 * int(time.time() - 300)}".encode(),
            )
        with live_vmalert(url, tmp_path) as vmalert:
            told = defaultdict(str)

            def untold():
                fetch(f"{url}/internal/force_flush")
                for alert in json.loads(fetch(f"{vmalert}/api/v1/alerts"))["data"]["alerts"] or ():
                    told[alert["name"]] += " ".join(alert["annotations"].values())
                return [
                    (name, fact)
                    for name, facts in FACTS.items()
                    for fact in facts
                    if not re.search(fact, told[name])
                ]

            with suppress(AssertionError):  # the assertions below say more
                eventually(lambda: not untold(), timeout=90, interval=0.5)
            loaded = json.loads(fetch(f"{vmalert}/api/v1/rules"))["data"]["groups"]
            errors = {rule["name"]: rule["lastError"] for g in loaded for rule in g["rules"]}
            assert {name: error for name, error in errors.items() if error} == {}
            assert untold() == []
    assert re.findall(r".{0,40}(?:<no value>|<nil>|%!).{0,40}", " ".join(told.values())) == []
