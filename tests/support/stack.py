"""Real Prometheus and Alertmanager on the shipped rules and routes, with time running faster.

    with stack("127.0.0.1:19835", tmp_path, speed=60) as running_stack:
        alert = running_stack.wait_for("GPUMemoryLeak", minutes=60)
        alert["labels"]["pid"], alert["annotations"]["summary"], alert["receiver"]

At speed 60 a minute of the rules takes a second. A leak pages after about 40 such minutes at the
earliest, and only once it has grown by more than is still free. Rates and times left in
notifications are in wall-clock time.
"""

import json
import re
import subprocess
import time
import urllib.parse
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from gpumem_exporter.commands.stack.programs import runnable_alertmanager
from tests.support.tools import HTTP, ROOT, eventually, free_port, running, seconds_in, tool
from tests.support.webhook import webhook

ALERTS = ROOT / "alerts"
_DURATION = r"(?:\d+[dhms])+"


def _faster(duration, speed):
    return f"{round(1000 * seconds_in(duration) / speed)}ms"


def scaled(value, speed, key=""):
    """Divide every duration in rules or a route. The rules write seconds as N * 60 or N * 3600."""
    if isinstance(value, dict):
        return {name: scaled(each, speed, name) for name, each in value.items()}
    if isinstance(value, list):
        return [scaled(each, speed) for each in value]
    if key in ("interval", "for", "group_wait", "group_interval", "repeat_interval"):
        return _faster(value, speed)
    if isinstance(value, str):
        ranges_and_offsets = rf"(?<=\[){_DURATION}(?=\])|(?<=offset ){_DURATION}"
        value = re.sub(ranges_and_offsets, lambda found: _faster(found[0], speed), value)
        return re.sub(r"\* (60|3600)\b", rf"* (\1 / {speed})", value)
    return value


class Stack:
    def __init__(self, speed):
        self.speed = speed
        self.notifications = []  # Alertmanager's webhook bodies, in order
        self.messages = []  # what the example receivers send to Slack: title and text
        self.prometheus = self.alertmanager = ""  # host:port

    def notified(self):
        """Every firing alert of every notification so far, each with its `receiver`."""
        return [
            {**alert, "receiver": notification["receiver"]}
            for notification in list(self.notifications)
            for alert in notification["alerts"]
            if alert["status"] == "firing"
        ]

    def wait_for(self, alertname, minutes):
        """The first notified alert of this name, within so many minutes of the rules' time."""
        return eventually(
            lambda: next((a for a in self.notified() if a["labels"]["alertname"] == alertname), 0),
            timeout=minutes * 60 / self.speed + 10,
        )

    def api(self, path, **parameters):
        url = f"http://{self.prometheus}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with HTTP.open(url, timeout=30) as response:
            return json.load(response)["data"]

    def query(self, expression):
        """(labels, value) pairs. Durations in the expression are scaled like the rules'."""
        result = self.api("query", query=scaled(expression, self.speed))["result"]
        return [(row["metric"], float(row["value"][1])) for row in result]


@contextmanager
def _webhook(collected):
    def receive(body):
        if "attachments" in body:  # it was meant for Slack
            collected.messages += body["attachments"]
        else:
            collected.notifications.append(body)

    with webhook(receive) as url:
        yield url


@contextmanager
def _server(command, folder, name, listen_flag="--web.listen-address", ready_path="-/ready"):
    """Run it on a free port, with its log in `folder`. Gives its host:port once it is ready."""
    address = f"127.0.0.1:{free_port()}"
    log = folder / f"{name}.log"
    with (
        log.open("w") as output,
        running(
            [*command, f"{listen_flag}={address}"],
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
        ) as process,
    ):

        def ready():
            assert process.poll() is None, log.read_text()
            with HTTP.open(f"http://{address}/{ready_path}", timeout=5):
                return True

        eventually(ready, timeout=60)
        yield address


def _alertmanager_program(folder):
    return runnable_alertmanager(Path(tool("prometheus-alertmanager")), folder, folder)


@contextmanager
def alertmanager(folder, speed, config=None):
    """Alertmanager alone, for tests that post alerts to it themselves."""
    collected = Stack(speed)
    with _webhook(collected) as url:
        config = config or yaml.safe_load((ALERTS / "alertmanager/alertmanager.yaml").read_text())
        examples = yaml.safe_load((ALERTS / "alertmanager/receivers.example.yaml").read_text())
        slack = {**examples["receivers"][0]["slack_configs"][0], "api_url": f"{url}/slack"}
        del slack["api_url_file"]
        config["route"] = scaled(config["route"], speed)
        config["templates"] = [str(ALERTS / "alertmanager" / name) for name in config["templates"]]
        for receiver in config["receivers"]:
            receiver.update(webhook_configs=[{"url": url}], slack_configs=[slack])
        (folder / "alertmanager.yaml").write_text(yaml.safe_dump(config))
        command = [
            _alertmanager_program(folder),
            "--config.file=alertmanager.yaml",
            "--storage.path=alertmanager-data",
            "--cluster.listen-address=",
        ]
        with _server(command, folder, "alertmanager") as collected.alertmanager:
            yield collected


@contextmanager
def prometheus(nodes, folder, speed, alerts_to, shard=0, shards=1):
    """One of so many shards, which split the {node: host:port} as docs/performance.md says."""
    for source in ALERTS.glob("*.rules.yaml"):
        rules = scaled(yaml.safe_load(source.read_text()), speed)
        (folder / source.name).write_text(yaml.safe_dump(rules))
    job = {
        "job_name": "gpu-nodes",
        "static_configs": [
            {"targets": [target], "labels": {"instance": node, "node": node}}
            for node, target in nodes.items()
        ],
    }
    config = {
        "global": {"scrape_interval": _faster("1m", speed)},
        "rule_files": ["*.rules.yaml"],
        "scrape_configs": [job],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alerts_to]}]}]},
    }
    if shards > 1:
        config["global"]["external_labels"] = {"shard": str(shard)}
        hashed = {"source_labels": ["instance"], "modulus": shards, "target_label": "__tmp_shard"}
        job["relabel_configs"] = [
            {"action": "hashmod", **hashed},
            {"action": "keep", "source_labels": ["__tmp_shard"], "regex": str(shard)},
        ]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = [
        tool("prometheus"),
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=prometheus-data",
        f"--query.lookback-delta={_faster('5m', speed)}",
        # Not scaled in full: alerts expire after four of these, and a loaded machine stalls.
        "--rules.alert.resend-delay=2s",
    ]
    with _server(command, folder, "prometheus") as address:
        yield address


@contextmanager
def stack(targets, folder, speed=60):
    """Scrape `targets`, one host:port or a {node: host:port} dict. Logs and data go in `folder`.

    Choose a `speed` that divides 30,000, so that every duration is whole milliseconds.
    """
    folder = Path(folder)
    nodes = targets if isinstance(targets, dict) else {"test-node": targets}
    with alertmanager(folder, speed) as collected, ExitStack() as current:

        def restart():
            current.close()
            started = prometheus(nodes, folder, speed, collected.alertmanager)
            collected.prometheus = current.enter_context(started)
            # Prometheus takes five seconds to find its targets, which is hours at a high speed.
            scraped = f"timestamp(up) > {time.time()}"
            eventually(lambda: len(collected.query(scraped)) == len(nodes))

        collected.restart_prometheus = restart
        restart()
        yield collected
