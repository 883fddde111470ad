"""The API server's bad days, which a real one can't be made to have on cue. See also tests/e2e."""

import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.owners.kubernetes import PodWatcher
from gpumem_exporter.owners.pods import cgroup_uid, parse_pod
from tests.support.tools import eventually


def pod(name, owner=None, **metadata):
    owners = [{"kind": owner[0], "name": owner[1], "controller": True}] if owner else []
    identity = {"name": name, "namespace": "ml", "uid": f"uid-{name}", "resourceVersion": "2"}
    return {"metadata": identity | {"ownerReferences": owners} | metadata}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, query = self.server, parse_qs(urlsplit(self.path).query)
        api.requests.append((time.monotonic(), query))
        status = api.status if self.headers["Authorization"] == f"Bearer {api.token}" else 401
        self.send_response(status)
        self.send_header("Retry-After", "3" if status == 429 else "0")
        self.end_headers()
        if status == 200 and "watch" in query:
            for event in iter(api.events.get, None):
                self.wfile.write(json.dumps(event).encode() + b"\n")
        elif status == 200:  # one pod a page
            at = int(query.get("continue", [0])[0])
            more = str(at + 1) if api.pods[at + 1 :] else ""
            metadata = {"resourceVersion": "1", "continue": more}
            self.wfile.write(
                json.dumps({"items": api.pods[at : at + 1], "metadata": metadata}).encode()
            )

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pods, server.status, server.token = [pod("a"), pod("b")], 200, "first"
        server.events, server.requests = queue.Queue(), []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.events.put(None)
        server.shutdown()


@pytest.fixture
def watcher(api, tmp_path):
    (tmp_path / "token").write_text("first\n")
    address = f"http://127.0.0.1:{api.server_port}"
    watcher = PodWatcher(KubernetesConfig(True, "node1", address, tmp_path / "token"))
    yield watcher
    watcher.stop()


def test_it_lists_and_follows_its_own_node(api, watcher):
    watcher.start(30)
    assert watcher.is_current()
    assert (watcher.get("uid-a").name, watcher.get("uid-b").name) == ("a", "b")
    api.events.put({"type": "DELETED", "object": pod("a")})
    api.events.put({"type": "ADDED", "object": pod("c")})
    eventually(lambda: watcher.get("uid-c"))
    assert watcher.get("uid-a") is None
    assert {query["fieldSelector"][0] for _, query in api.requests} == {"spec.nodeName=node1"}


def test_an_expired_watch_lists_again_without_complaint(api, watcher):
    watcher.start(30)
    api.pods = [pod("c")]
    api.events.put({"type": "ERROR", "object": {"code": 410}})
    api.events.put(None)
    eventually(lambda: watcher.status(True).problem or watcher.get("uid-c"), interval=0.005)
    assert (watcher.status(True).problem, watcher.get("uid-a")) == ("", None)


def test_a_rotated_token_is_read(api, watcher, tmp_path):
    watcher.start(30)
    api.token = "second"
    api.events.put(None)
    eventually(lambda: "token was refused" in watcher.status(True).problem)
    assert not watcher.is_current()
    assert watcher.get("uid-a")
    (tmp_path / "token").write_text("second")
    eventually(watcher.is_current)


def test_throttling_is_obeyed(api, watcher):
    api.status = 429
    watcher.start(30)
    assert "throttling" in watcher.status(True).problem
    api.status = 200
    eventually(watcher.is_current)
    assert api.requests[1][0] - api.requests[0][0] >= 3


def test_an_empty_list_may_be_a_wrong_node_name(api, watcher):
    api.pods = []
    watcher.start(30)
    assert not watcher.is_current()
    assert "is that its name?" in watcher.status(True).problem


def test_a_scrape_does_not_wait_for_a_silent_api(api, serve, tmp_path):
    api.shutdown()  # it still accepts connections, and answers none
    (tmp_path / "token").write_text("first")
    keys = {"api_server": f"http://127.0.0.1:{api.server_port}", "token_file": "token"}
    exporter = serve(config=json.dumps({"kubernetes": keys}), env={"NODE_NAME": "node1"})
    assert exporter.scrape().value("source_success", source="kubernetes") == 0
    assert "the first list of pods has not arrived" in exporter.log()


@pytest.mark.parametrize(
    ("manifest", "workload"),
    [
        (pod("x", ("ReplicaSet", "web-5d4f"), labels={"pod-template-hash": "5d4f"}), "web"),
        (pod("x", ("ReplicaSet", "bare-set")), "bare-set"),
        (pod("x", ("StatefulSet", "db")), "db"),
        (pod("x", ("Job", "tune-29453760"), creationTimestamp="2026-01-01T00:00:01Z"), "tune"),
        (pod("x", ("Job", "t-20260101"), creationTimestamp="2026-01-01T00:00:01Z"), "t-20260101"),
        (pod("etcd-node1", ("Node", "node1")), "etcd"),
        (pod("x"), ""),
    ],
)
def test_workload(manifest, workload):
    assert parse_pod(manifest, KubernetesConfig()).workload == workload


def test_a_mirror_annotation_cannot_take_another_pods_place():
    mirror = "kubernetes.io/config.mirror"
    assert cgroup_uid(pod("x", annotations={mirror: "ab" * 16})) == "ab" * 16
    assert cgroup_uid(pod("x", annotations={mirror: "uid-victim"})) == "uid-x"
