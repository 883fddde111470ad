"""Lists and watches this node's pods in the background, so that no scrape waits on the API."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from io import BufferedIOBase
from typing import Any
from urllib.parse import urlencode, urlsplit

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model import SourceStatus
from gpumem_exporter.owners.pods import Pod, cgroup_uid, parse_pod

# A watch that goes silent is noticed within their sum, well inside the orphans' default grace.
_WATCH_SECONDS = 45
_TIMEOUT_SECONDS = 15
_MAX_RETRY_SECONDS = 30
_PAGE_SIZE = 100
_ADVICE = {
    401: "the token was refused (HTTP 401)",
    403: "the service account needs `list` and `watch` on pods in all namespaces (HTTP 403)",
    429: "the API server is throttling us (HTTP 429)",
}


class _ApiError(Exception):
    def __init__(self, code: int, retry_after: str = "") -> None:
        super().__init__(_ADVICE.get(code, f"the API server answered HTTP {code}"))
        self.code = code
        self.retry_seconds = min(int(retry_after), 300) if retry_after.isdecimal() else 0


def _in_cluster_server() -> str:
    host = os.environ.get("KUBERNETES_SERVICE_HOST", "")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return host and (f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")


class PodWatcher:
    def __init__(self, config: KubernetesConfig) -> None:
        self._config = config
        self._server = config.api_server or _in_cluster_server()
        self.node_name = config.node_name or os.environ.get("NODE_NAME", "")
        self._pods: dict[str, Pod] = {}
        self._current = self._saw_a_pod = False
        self._list_seconds = 0.0
        self._retry_seconds = 1.0
        self._tried, self._stopped = threading.Event(), threading.Event()
        self._problem = "the first list of pods has not arrived yet"
        if not self._server:
            self._problem = "no API server is known: run in a pod, or set kubernetes.api_server"
        elif not self.node_name:
            self._problem = "this node's name is not known: set NODE_NAME or kubernetes.node_name"

    def start(self, patience: float) -> None:
        """Waits a little for the first list, so that a restart serves no nameless series."""
        if self._config.enabled and self._server and self.node_name:
            threading.Thread(target=self._run, name="pods", daemon=True).start()
            self._tried.wait(patience)

    def stop(self) -> None:
        self._stopped.set()

    def get(self, uid: str) -> Pod | None:
        return self._pods.get(uid)

    def is_current(self) -> bool:
        # A wrong node name gives an empty list too.
        return self._current and self._saw_a_pod

    def status(self, needed: bool) -> SourceStatus | None:
        if not self._config.enabled or not (self._server or needed):
            return None
        problem = self._problem
        if needed and not problem and not self._saw_a_pod:
            problem = f"the API server lists no pod on node {self.node_name!r}; is that its name?"
        return SourceStatus(
            "kubernetes", self._list_seconds, problem and f"pods can't be named: {problem}"
        )

    def _run(self) -> None:
        import random

        while not self._stopped.is_set():
            asked_to_wait = 0
            try:
                self._follow(self._list())
            except _ApiError as error:
                if error.code != HTTPStatus.GONE:  # an expired watch just needs a new list
                    self._problem = str(error)
                asked_to_wait = error.retry_seconds
            except Exception as error:  # whatever it is, this thread must live and say so
                self._problem = f"{self._server}: {error!s} ({type(error).__name__})"
            self._current = False
            self._tried.set()
            pause = self._retry_seconds * random.uniform(0.7, 1)  # a fleet must not retry in step
            self._stopped.wait(max(pause, asked_to_wait))
            self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _list(self) -> str:
        began = time.monotonic()
        pods: dict[str, Pod] = {}
        query: dict[str, object] = {"limit": _PAGE_SIZE}
        while True:
            with self._get(query, _TIMEOUT_SECONDS) as response:
                page = json.load(response)
            for manifest in page["items"] or []:
                pods[cgroup_uid(manifest)] = parse_pod(manifest, self._config)
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        self._pods = pods
        self._saw_a_pod |= bool(pods)
        self._list_seconds = time.monotonic() - began
        return str(page["metadata"]["resourceVersion"])

    def _follow(self, version: str) -> None:
        query: dict[str, object] = {
            "watch": 1,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
        }
        while not self._stopped.is_set():
            began = time.monotonic()
            timeout = _WATCH_SECONDS + _TIMEOUT_SECONDS
            with self._get(query | {"resourceVersion": version}, timeout) as response:
                self._current, self._problem = True, ""
                self._tried.set()
                for line in response:
                    version = self._apply(json.loads(line))
            self._retry_seconds = 1.0
            self._stopped.wait(began + 1 - time.monotonic())

    def _apply(self, event: dict[str, Any]) -> str:
        manifest = event["object"]
        if event["type"] == "ERROR":
            raise _ApiError(manifest.get("code", 0))
        if event["type"] == "DELETED":
            self._pods.pop(cgroup_uid(manifest), None)
        elif event["type"] != "BOOKMARK":
            self._pods[cgroup_uid(manifest)] = parse_pod(manifest, self._config)
            self._saw_a_pod = True
        return str(manifest["metadata"]["resourceVersion"])

    @contextmanager
    def _get(self, query: dict[str, object], timeout: float) -> Iterator[BufferedIOBase]:
        import http.client  # with OpenSSL, 3 MiB that only a cluster's nodes should pay
        import ssl

        server = urlsplit(self._server)
        connection: http.client.HTTPConnection
        if server.scheme == "https":
            trust = ssl.create_default_context(cadata=self._config.ca_file.read_text())
            connection = http.client.HTTPSConnection(server.netloc, timeout=timeout, context=trust)
        else:
            connection = http.client.HTTPConnection(server.netloc, timeout=timeout)
        token = self._config.token_file.read_text().strip()  # each time: the kubelet rotates it
        target = "/api/v1/pods?" + urlencode(
            query | {"fieldSelector": f"spec.nodeName={self.node_name}"}
        )
        with closing(connection):
            connection.request("GET", target, headers={"Authorization": f"Bearer {token}"})
            with connection.getresponse() as response:
                if response.status != HTTPStatus.OK:
                    raise _ApiError(response.status, response.getheader("Retry-After", ""))
                yield response
