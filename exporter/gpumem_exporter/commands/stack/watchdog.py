"""Notices when the stack is blind, and says so through Alertmanager.

No rule could do that: a Prometheus that can't store samples raises no alert. Alertmanager keeps its
alerts in memory, so it still sends them when the disk is full.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from .children import ServerProcess
from .configs import Plan
from .console import SIMULATED_PREFIX, Alert, Notification
from .endpoints import Endpoint
from .folder import GENERATED
from .refusals import why_untrusted

BLIND, STOPPED = "GPUMemStackBlind", "GPUMemStackStopped"
RUNBOOK = "runbooks.md#the-stack-is-blind-or-has-stopped"
CHECK_SECONDS = 10
# Longer than the rules' interval, so one failed evaluation is not reported. Also longer than a
# page's group_wait, which Alertmanager skips for an alert that began before that.
GRACE = timedelta(seconds=75)
_MAX_SAMPLE_AGE_SECONDS = 60  # four scrapes
_LAST_ALERT_SECONDS = 15
_OTHER_RECEIVERS_SECONDS = 3


class Problem(NamedTuple):
    cause: str
    action: str
    effect: str = "Until this is fixed, a leak or a fault may raise no alert."


class _Rule(msgspec.Struct, rename="camel"):
    name: str
    last_error: str = ""


class _Group(msgspec.Struct):
    file: str
    rules: list[_Rule]


class _Data(msgspec.Struct):
    groups: list[_Group] = []
    result: list[object] | None = None


class _Answer(msgspec.Struct):
    """The parts that we read of Prometheus's answers about rules and to queries."""

    data: _Data


def find_problem(plan: Plan) -> Problem | None:
    """Return the first reason why alerts may be missed. Causes are checked before their effects."""
    if not plan.starts_exporter and (why := why_untrusted(plan.endpoints.exporter.port)):
        return Problem(why, "Stop that program, and start the exporter.")
    return _storage_problem(plan.folder) or _prometheus_problem(plan.endpoints.prometheus)


def _storage_problem(folder: Path) -> Problem | None:
    """Try a write, since a count of free bytes misses quotas, inodes and read-only mounts."""
    try:
        with tempfile.TemporaryFile(dir=folder / GENERATED) as file:
            file.write(os.urandom(32 * 1024))  # a page of Prometheus's log
    except FileNotFoundError:
        return Problem(f"{folder} has been deleted or moved", "Restart the stack.")
    except OSError as error:
        return Problem(
            f"it can't write to {folder}: {error.strerror}",
            "Free some space there, or restart the stack with another --folder.",
        )
    return None


def _prometheus_problem(prometheus: Endpoint) -> Problem | None:
    action = "Read the stack's standard error, and then restart the stack."
    # Every scrape stores `up`, even one that fails.
    query = urlencode({"query": f"count_over_time(up[{_MAX_SAMPLE_AGE_SECONDS}s])"})
    if not (samples := _ask(prometheus, f"query?{query}")):
        return Problem("Prometheus answers no query", action)
    if not samples.result:
        action = "If the clock was set back, wait until it has caught up. Otherwise: " + action
        return Problem("Prometheus stores no new samples", action)
    for group in (_ask(prometheus, "rules") or _Data()).groups:
        for rule in group.rules:
            is_ours = Path(group.file).parent.name == GENERATED or "gpumem_" in rule.name
            if rule.last_error and is_ours:
                return Problem(
                    f"the rule {rule.name} fails: {rule.last_error[:300]}",
                    "Check your settings.rules.yaml, and restart the stack.",
                )
    return None


def _ask(prometheus: Endpoint, path: str) -> _Data | None:
    body = prometheus.request(f"api/v1/{path}")
    return msgspec.json.decode(body, type=_Answer).data if body else None


class Watchdog:
    """Raises the stack's own two alerts."""

    def __init__(self, plan: Plan, tell: Callable[[str], None]) -> None:
        self._plan, self._tell = plan, tell
        self._problem_since: datetime | None = None
        self._firing: Alert | None = None
        self._stop_was_notified = threading.Event()

    def run(self, alertmanager: ServerProcess, stopping: threading.Event) -> None:
        """Check until the stack stops. A check can block on the disk, so give this a thread."""
        answered_at = time.monotonic()
        while not stopping.wait(CHECK_SECONDS):
            if alertmanager.is_ready():
                answered_at = time.monotonic()
            elif time.monotonic() - answered_at > GRACE.total_seconds():
                # Nothing can be sent without it. The main thread starts it again.
                self._tell("Alertmanager does not answer, so no notification is sent. Ending it.")
                alertmanager.kill()
                answered_at = time.monotonic()
            self.update(find_problem(self._plan), datetime.now(UTC))

    def update(self, problem: Problem | None, now: datetime) -> None:
        """Fire once a problem has lasted, and resolve when it is gone."""
        if problem:
            self._problem_since = min(self._problem_since or now, now)  # the clock may go back
            if now - self._problem_since >= GRACE:
                if not self._firing:
                    self._tell(f"The stack is blind: {problem.cause}.")
                self._firing = self._alert(BLIND, "is blind", problem, self._problem_since)
                self._send(self._firing)  # each time, or Alertmanager would let it expire
            return
        if self._firing:
            self._tell("The stack is no longer blind.")
            self._send(msgspec.structs.replace(self._firing, ends_at=now))
        self._problem_since = self._firing = None

    def announce_stop(self, cause: str) -> None:
        """Notify that the stack is about to stop by itself, and give that time to go out."""
        problem = Problem(
            cause,
            "Read the stack's standard error, fix the cause, and start the stack again.",
            "No GPU of this node is watched now.",
        )
        alert = self._alert(STOPPED, "has stopped", problem, datetime.now(UTC) - GRACE)
        deadline = time.monotonic() + _LAST_ALERT_SECONDS
        while time.monotonic() < deadline:
            self._send(alert)
            if self._stop_was_notified.wait(1):
                time.sleep(_OTHER_RECEIVERS_SECONDS)
                return

    def observe(self, notification: Notification) -> None:
        """Call with each notification that Alertmanager sends."""
        if any(alert.name == STOPPED for alert in notification.alerts):
            self._stop_was_notified.set()

    def _alert(self, name: str, state: str, problem: Problem, since: datetime) -> Alert:
        node, endpoints = self._plan.node, self._plan.endpoints
        labels = {"alertname": name, "severity": "critical", "origin": "gpumem"}
        labels |= {"instance": node, "node": node}
        summary = f"The stack on {node} {state}: {problem.cause}"
        if self._plan.simulated:
            labels["simulated"], summary = "true", SIMULATED_PREFIX + summary
        annotations = {
            "summary": summary,
            "description": problem.effect,
            "action": problem.action,
            "dashboard": endpoints.exporter.url(),
            "runbook": endpoints.site.url(RUNBOOK),
        }
        return Alert(labels, annotations, since)

    def _send(self, alert: Alert) -> None:
        self._plan.endpoints.alertmanager.request("api/v2/alerts", msgspec.json.encode([alert]))
