"""Writes Events on pods from a thread of its own, so that no scrape waits for the API server."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Any

from gpumem_exporter.model.pod_events import PodEvent
from gpumem_exporter.plumbing.threads import start_thread

from .pod_watch import ApiError, PodWatcher

log = logging.getLogger(__name__)

# Kubernetes drops an Event after an hour, so one that still holds is offered again this often.
# Its name is always the same, and so neither that nor a restart of the exporter makes a second.
_WINDOW_SECONDS = 900
_MAX_PER_POD, _MAX_PER_NODE = 5, 100  # in a window; for a pod, of each reason
_RETRY_SECONDS = 60
_POD_NAME_LENGTH = 200  # an Event's name may have 253 characters


class EventWriter:
    """Sends each event from `find` once. One that fails or is over the limits is tried later."""

    def __init__(self, api: PodWatcher, find: Callable[[], Iterable[PodEvent]]) -> None:
        self._api, self._find = api, find
        self._sent: dict[tuple[str, str, str, str], float] = {}  # the time, by all but the message
        self._retry_at, self._problem = 0.0, ""

    def start(self, period: float) -> None:
        def run() -> None:
            while True:
                time.sleep(period)
                self.send_due(time.monotonic())

        start_thread("events", run)

    def send_due(self, now: float) -> None:
        if now < self._retry_at:
            return
        try:
            self._send_due(now)
        except Exception as error:  # whatever it is, this thread must live and say so
            asked = error.retry_seconds if isinstance(error, ApiError) else 0
            self._retry_at = now + max(_RETRY_SECONDS, asked)
            self._log_once(str(error))

    def _send_due(self, now: float) -> None:
        self._sent = {key: at for key, at in self._sent.items() if now - at < _WINDOW_SECONDS}
        counts = Counter(key[:3] for key in self._sent)
        for event in self._find():
            key = event[:4]
            is_over_limit = counts[key[:3]] >= _MAX_PER_POD or len(self._sent) >= _MAX_PER_NODE
            if key not in self._sent and not is_over_limit:
                self._post(event)
                self._sent[key] = now
                counts[key[:3]] += 1

    def _post(self, event: PodEvent) -> None:
        """Create an Event. A refusal may be for one namespace, so it holds up no others."""
        try:
            self._api.create(f"/api/v1/namespaces/{event.namespace}/events", self._manifest(event))
            self._problem = ""
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:
                self._log_once("the service account needs `create` on events (HTTP 403)")
            elif error.code in (HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY):
                self._log_once(str(error))
            elif error.code != HTTPStatus.CONFLICT:
                raise

    def _log_once(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("can't write an Event: %s", problem)
        self._problem = problem

    def _manifest(self, event: PodEvent) -> dict[str, Any]:
        node, now = self._api.node_name, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        name = uuid.uuid5(uuid.NAMESPACE_OID, repr((node, *event[:4]))).hex[:16]
        # `kubectl describe` looks a pod's Events up by its UID.
        uids = {(pod.namespace, pod.name): uid for uid, pod in self._api.all().items()}
        pod = {"namespace": event.namespace, "name": event.pod, "uid": uids.get(event[:2], "")}
        return {
            "metadata": {"name": f"{event.pod[:_POD_NAME_LENGTH].rstrip('.-')}.{name}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **pod},
            "type": "Warning",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "gpumem-exporter", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
