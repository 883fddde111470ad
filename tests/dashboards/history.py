"""Hours of metrics in a real Prometheus, with the shipped rules applied to them.

Backfilling rules can't do it: they read each other's results, and it makes no ALERTS. So
`promtool test rules`, which is Prometheus's own rule manager on a simulated clock, evaluates
them minute by minute, and is asked for everything that they recorded.
"""

import json
import re
import subprocess
import urllib.error
import urllib.parse
from collections import defaultdict
from contextlib import contextmanager
from functools import cache

import yaml

from tests.support.tools import HTTP, ROOT, eventually, free_port, running, seconds_in, tool

FIRST_MINUTE = -235
RULE_FILES = sorted((ROOT / "alerts").glob("*.rules.yaml"))
_groups_of = cache(lambda file: yaml.safe_load(file.read_text())["groups"])
RULE_GROUPS = [group for file in RULE_FILES for group in _groups_of(file)]
ALERT_NAMES = sorted({rule["alert"] for g in RULE_GROUPS for rule in g["rules"] if "alert" in rule})
_RECORDED = '{__name__=~".+:.+|ALERTS|ALERTS_FOR_STATE"}'
_SAMPLE = re.compile(r'\{__name__="([^"]+)"(?:, )?((?:[^"}]|"(?:[^"\\]|\\.)*")*)\} ([^,\s]+)')
_PAIR = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')


def epoch(minute):
    """promtool's clock starts at 0."""
    return 60 * (minute - FIRST_MINUTE)


def _scraped(nodes, last_minute):
    """{series: {seconds: value}}. A node yields (name, labels, value) for each minute."""
    history = defaultdict(dict)
    for node in nodes:
        for minute in range(FIRST_MINUTE, last_minute + 1):
            for name, labels, value in node(minute):
                pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in labels.items())
                history[f"{name}{{{pairs}}}"][epoch(minute)] = value
    return history


def _recorded(history, times, folder, alerts_at, files):
    def values(samples):
        return " ".join(
            repr(samples[at]) if at in samples else "stale" if at - 60 in samples else "_"
            for at in times
        )

    groups = [group["name"] for file in files for group in _groups_of(file)]
    case = {
        "interval": "1m",
        "input_series": [{"series": s, "values": values(each)} for s, each in history.items()],
        # Nothing is expected, so promtool prints what it got.
        "promql_expr_test": [{"expr": _RECORDED, "eval_time": f"{at}s"} for at in times],
        "alert_rule_test": [
            {"alertname": name, "eval_time": f"{epoch(minute)}s"}
            for minute in alerts_at
            for name in ALERT_NAMES
        ],
    }
    suite = {
        "rule_files": list(map(str, files)),
        "group_eval_order": sorted(groups, key=lambda name: "settings" not in name),
        "tests": [case],
    }
    (folder / "replay.json").write_text(json.dumps(suite))
    output = subprocess.run(
        [tool("promtool"), "test", "rules", folder / "replay.json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    (folder / "replay.log").write_text(output)
    minutes = re.findall(r"^ *got: (.*)", output, re.MULTILINE)
    assert len(minutes) == len(times), output[:2000]
    recorded = defaultdict(dict)
    for at, printed in zip(times, minutes, strict=True):
        for name, labels, value in _SAMPLE.findall(printed):
            pairs = labels.replace('", ', '",')
            recorded[f"{name}{{{pairs}}}"][at] = float(value)
    return recorded


def replay(folder, nodes, last_minute, rules=RULE_FILES, alerts_at=()):
    """Afterwards, `fired` knows the alerts of the minutes in `alerts_at`."""
    history = _scraped(nodes, last_minute)
    if rules:
        history |= _recorded(
            history, range(0, epoch(last_minute) + 1, 60), folder, alerts_at, rules
        )
    return history


def fired(folder, minute):
    """The labels and annotations of each alert, as Prometheus would have sent them."""

    def pairs(text):
        return {name: json.loads(value) for name, value in _PAIR.findall(text)}

    reports = re.split(r"alertname: \w+, time: (\w+),", (folder / "replay.log").read_text())[1:]
    return [
        (pairs(labels), pairs(annotations))
        for time, report in zip(reports[::2], reports[1::2], strict=True)
        if seconds_in(time) == epoch(minute)
        for labels, annotations in re.findall(r"Labels:(.*)\s+Annotations:(.*)", report)
    ]


def store(folder, history):
    with (folder / "history.txt").open("w") as text:
        for series, samples in history.items():
            text.writelines(f"{series} {value} {at}\n" for at, value in samples.items())
        text.write("# EOF\n")
    load = ["tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=24h"]
    subprocess.run(
        [tool("promtool"), *load, "history.txt", "data"],
        cwd=folder,
        check=True,
        capture_output=True,
    )


class Prometheus:
    def __init__(self, address):
        self.address = address
        self._url = f"http://{address}"

    def ready(self):
        with HTTP.open(f"{self._url}/-/ready", timeout=30):
            return True

    def get(self, path, **parameters):
        url = f"{self._url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with HTTP.open(url, timeout=120) as response:
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{error.read().decode()}\n{parameters}") from None
        assert not answer.get("warnings"), answer["warnings"]
        return answer["data"]


@contextmanager
def prometheus(folder):
    (folder / "prometheus.yaml").write_text("{}")
    address = f"127.0.0.1:{free_port()}"
    command = [
        tool("prometheus"),
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
        # OpenMetrics has no stale markers. This ends a series when they would have.
        "--query.lookback-delta=59s",
    ]
    with (folder / "log").open("w") as log, running(command, cwd=folder, stderr=log):
        server = Prometheus(address)
        eventually(server.ready, timeout=120)
        yield server
