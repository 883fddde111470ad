"""Lists and watches this node's pods in the background, so that no scrape waits on the API."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from io import BufferedIOBase
from typing import Any
from urllib.parse import urlencode, urlsplit

from msgspec import ValidationError

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.endings import Ending
from gpumem_exporter.model.snapshot import SourceStatus
from gpumem_exporter.plumbing.threads import start_thread

from .pods import Pod, cgroup_uid, parse_pod

# A silent watch is noticed within the sum of these two, well inside the orphans' default grace.
_WATCH_SECONDS = 45
_TIMEOUT_SECONDS = 15
_MAX_RETRY_SECONDS = 30
_PAGE_SIZE = 100
_MAX_ENDINGS = 1024
_CHUNK_BYTES = 64 * 1024
_ADVICE = {
    401: "the token was refused (HTTP 401)",
    403: "the service account needs `list` and `watch` on pods in all namespaces (HTTP 403)",
    429: "the API server is throttling us (HTTP 429)",
}


class ApiError(Exception):
    def __init__(self, code: int, retry_after: str = "") -> None:
        super().__init__(_ADVICE.get(code, f"the API server answered HTTP {code}"))
        self.code = code
        self.retry_seconds = min(int(retry_after), 300) if retry_after.isdecimal() else 0


def _in_cluster_server() -> str:
    host = os.environ.get("KUBERNETES_SERVICE_HOST", "")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return host and (f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")


def _read_list(response: BufferedIOBase, take: Callable[[Any], None]) -> dict[str, Any]:
    """Pass one pod at a time to `take`, and return the list's metadata.

    The API server's cache ignores `limit`, and a node's pods at once can outgrow our memory.
    """
    import ijson

    pods, metadata = ijson.sendable_list(), ijson.sendable_list()
    parsers = (ijson.items_coro(pods, "items.item"), ijson.items_coro(metadata, "metadata"))
    while chunk := response.read(_CHUNK_BYTES):
        for parser in parsers:
            parser.send(chunk)
        for manifest in pods:
            take(manifest)
        pods.clear()
    for parser in parsers:
        parser.close()  # raises if the list was cut short
    return dict(metadata[0])


class PodWatcher:
    """Keeps this node's pods current on a thread of its own."""

    def __init__(self, config: KubernetesConfig) -> None:
        self._config = config
        self._server = config.api_server or _in_cluster_server()
        self.node_name = config.node_name or os.environ.get("NODE_NAME", "")
        self._pods: dict[str, Pod] = {}
        self._endings: dict[str, Ending] = {}  # by container, oldest first
        # Pods that were asked for and not found: since the last list, and before it.
        self._missed: set[str] = set()
        self._missed_before_list: set[str] = set()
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
        """Wait a little for the first list, so that a restart serves no nameless series."""
        if self._config.enabled and self._server and self.node_name:
            start_thread("pods", self._run)
            self._tried.wait(patience)

    def stop(self) -> None:
        self._stopped.set()

    def get(self, uid: str) -> Pod | None:
        if not (pod := self._pods.get(uid)) and self._current:
            self._missed.add(uid)
        return pod

    def ending(self, container_id: str) -> Ending | None:
        return self._endings.get(container_id)

    def all(self) -> dict[str, Pod]:
        return self._pods.copy()

    def fetch(self, path: str) -> Any:
        """Get any other object from the API server. This blocks, so no scrape may call it."""
        with self._ask(path, _TIMEOUT_SECONDS) as response:
            return json.load(response)

    def create(self, path: str, manifest: dict[str, Any]) -> None:
        """Create an object. This blocks too."""
        with self._ask(path, _TIMEOUT_SECONDS, json.dumps(manifest)) as response:
            response.read()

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
                while self._follow(self._list()):
                    pass
            except ApiError as error:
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
        self._missed_before_list, self._missed = self._missed, set()
        # Version 0 is answered from the API server's cache. Without one, a server before 1.31
        # reads the whole cluster's pods from etcd for each node that asks.
        query: dict[str, object] = {"limit": _PAGE_SIZE, "resourceVersion": 0}
        while True:
            with self._ask(self._path(query), _TIMEOUT_SECONDS) as response:
                page = _read_list(response, partial(self._add, pods))
            if not page.get("continue"):
                break
            query = {"limit": _PAGE_SIZE, "continue": page["continue"]}
        self._saw_a_pod &= bool(pods)  # an empty list is no proof that every pod was deleted
        self._pods = pods
        self._saw_a_pod = bool(pods)
        self._list_seconds = time.monotonic() - began
        return str(page["resourceVersion"])

    def _add(self, pods: dict[str, Pod], manifest: dict[str, Any]) -> None:
        with suppress(ValidationError):  # without metadata, no process can be traced to it
            if uid := cgroup_uid(manifest):
                pods[uid] = parse_pod(manifest, self._config)
                self._note_endings(pods[uid])

    def _note_endings(self, pod: Pod) -> None:
        for container_id, ending in pod.endings.items():
            # A container that had failed before its pod was deleted was not told to stop.
            if (known := self._endings.get(container_id)) and not known.was_told_to_stop:
                continue
            self._endings[container_id] = ending
            if len(self._endings) > _MAX_ENDINGS:
                del self._endings[next(iter(self._endings))]

    def _follow(self, version: str) -> bool:
        """Watch until a new list is needed. Return whether the watch itself was sound."""
        query: dict[str, object] = {
            "watch": 1,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
        }
        while not self._stopped.is_set():
            began, version_before = time.monotonic(), version
            timeout = _WATCH_SECONDS + _TIMEOUT_SECONDS
            with self._ask(self._path(query | {"resourceVersion": version}), timeout) as response:
                self._current, self._problem = True, ""
                self._tried.set()
                for line in response:
                    version = self._apply(json.loads(line)) or version
            if version == version_before and time.monotonic() - began < _WATCH_SECONDS / 2:
                return False  # cut short with no news, as by a proxy: events may be lost
            self._retry_seconds = 1.0
            self._stopped.wait(began + 1 - time.monotonic())
            # A pod that the watch never told of is looked for once, before it counts as deleted.
            if self._missed.copy() - self._missed_before_list - self._pods.keys():
                return True
        return False

    def _apply(self, event: dict[str, Any]) -> str:
        """Apply a watch event. Return the version to watch from, if the event has one."""
        manifest = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(manifest.get("code", 0))
        with suppress(ValidationError, KeyError, TypeError):
            if event["type"] == "DELETED":
                self._pods.pop(cgroup_uid(manifest), None)
                self._note_endings(parse_pod(manifest, self._config))
            elif event["type"] != "BOOKMARK":
                self._add(self._pods, manifest)
                self._saw_a_pod = True
            return str(manifest["metadata"]["resourceVersion"])
        return ""

    def _path(self, query: dict[str, object]) -> str:
        here = {"fieldSelector": f"spec.nodeName={self.node_name}"}
        return f"/api/v1/pods?{urlencode(query | here)}"

    @contextmanager
    def _ask(self, path: str, timeout: float, body: str | None = None) -> Iterator[BufferedIOBase]:
        import http.client  # with OpenSSL, 3 MiB that only a cluster's nodes should pay
        import ssl

        server = urlsplit(self._server)
        connection: http.client.HTTPConnection
        if server.scheme == "https":
            trust = ssl.create_default_context(cadata=self._config.ca_file.read_text())
            # Python 3.13 sets this, and then refuses the certificates of older EKS clusters.
            trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
            connection = http.client.HTTPSConnection(server.netloc, timeout=timeout, context=trust)
        else:
            connection = http.client.HTTPConnection(server.netloc, timeout=timeout)
        token = self._config.token_file.read_text().strip()  # each time: the kubelet rotates it
        with closing(connection):
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, body, headers)
            with connection.getresponse() as response:
                if response.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
                    raise ApiError(response.status, response.getheader("Retry-After", ""))
                yield response
