"""The API server's bad days, which a real one can't be made to have on cue. See also tests/e2e."""

import json
import ssl
import subprocess
import tracemalloc

import pytest

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.snapshot import Owner, Process
from gpumem_exporter.sources.kubernetes.pod_watch import PodWatcher
from gpumem_exporter.sources.kubernetes.pods import Container, cgroup_uid, parse_pod
from tests.support.pod_api import large_pod, pod, pod_api
from tests.support.tools import eventually, tool


@pytest.fixture
def api():
    with pod_api([pod("a"), pod("b")], page_size=1) as server:
        yield server


@pytest.fixture
def watcher(api, tmp_path):
    (tmp_path / "token").write_text("first\n")
    address = f"http://127.0.0.1:{api.server_port}"
    watcher = PodWatcher(KubernetesConfig(True, "node1", address, tmp_path / "token"))
    yield watcher
    watcher.stop()


def test_the_watcher_lists_and_follows_its_own_nodes_pods(api, watcher):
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


@pytest.mark.long
def test_a_rotated_token_is_read(api, watcher, tmp_path):
    watcher.start(30)
    api.token = "second"
    api.events.put(None)
    eventually(lambda: "token was refused" in watcher.status(True).problem)
    assert not watcher.is_current()
    assert watcher.get("uid-a")
    (tmp_path / "token").write_text("second")
    eventually(watcher.is_current)


@pytest.mark.long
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


def test_a_list_that_turns_empty_accuses_no_pod(api, watcher):
    watcher.start(30)
    api.pods = []
    api.events.put(None)
    eventually(lambda: "lists no pod" in watcher.status(True).problem)
    assert not watcher.is_current()


def test_the_last_pod_is_seen_to_be_deleted(api, watcher):
    watcher.start(30)
    for name in "ab":
        api.events.put({"type": "DELETED", "object": pod(name)})
    eventually(lambda: not watcher.get("uid-b"))
    assert watcher.is_current()


def lists(api):
    return [query for _, query in api.requests if not query.keys() & {"watch", "continue"}]


def test_a_watch_that_ends_at_once_with_no_news_is_not_trusted(api, watcher):
    watcher.start(30)
    api.pods.append(pod("untold"))
    api.events.put(None)
    eventually(lambda: len(lists(api)) == 2 and watcher.is_current())
    assert watcher.get("uid-untold")


@pytest.mark.long
def test_a_pod_that_the_watch_missed_is_looked_for_once(api, watcher):
    def end_a_sound_watch(version):
        asked = len(api.requests)
        api.events.put({"type": "BOOKMARK", "object": pod("", resourceVersion=version)})
        api.events.put(None)
        eventually(lambda: any("watch" in query for _, query in api.requests[asked:]))

    watcher.start(30)
    api.pods.append(pod("untold"))
    assert watcher.get("uid-untold") is watcher.get("uid-gone") is None
    end_a_sound_watch("3")
    assert watcher.get("uid-untold")
    assert watcher.get("uid-gone") is None
    end_a_sound_watch("4")
    assert len(lists(api)) == 2


def test_a_list_asks_for_the_api_servers_cache(api, watcher):
    watcher.start(30)
    first, next_page, _ = (query for _, query in api.requests)
    assert first["resourceVersion"] == ["0"]
    assert "resourceVersion" not in next_page  # the real one refuses it beside `continue`


@pytest.mark.long
def test_a_list_is_not_held_in_memory_whole(api, watcher):
    page = {"metadata": {"resourceVersion": "1"}, "items": [large_pod("a", 30_000)] * 200}
    api.raw_list = json.dumps(page).encode()
    tracemalloc.start()
    try:
        watcher.start(60)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert watcher.get("uid-a")
    assert peak < len(api.raw_list)


def test_a_list_that_is_cut_short_is_not_believed(api, watcher):
    page = {"metadata": {"resourceVersion": "1"}, "items": api.pods}
    api.raw_list = json.dumps(page).encode()[:-20]
    watcher.start(30)
    assert (watcher.is_current(), watcher.get("uid-a")) == (False, None)


def with_limit(memory):
    container = {"name": "main", "resources": {"limits": {"memory": memory}}}
    status = {"containerStatuses": [{"name": "main", "containerID": "containerd://1"}]}
    return pod("odd") | {"spec": {"containers": [container]}, "status": status}


@pytest.mark.parametrize(
    ("memory", "limit"),
    [("1.5Gi", 3 * 2**29), (4096, 4096), ("1e400", None), ("1.2.3", None), ("0", None)],
)
def test_an_odd_limit_is_unknown(memory, limit):
    containers = parse_pod(with_limit(memory), KubernetesConfig()).containers
    assert containers == {"1": Container("main", limit)}


def test_an_odd_pod_is_known_by_name_and_hides_no_other(api, watcher):
    odd = pod("odd", ("Job", "x-12345678")) | {"status": {"containerStatuses": [7]}}
    api.pods = [{"metadata": {}}, odd, pod("a")]
    watcher.start(30)
    assert (watcher.get("uid-odd").name, watcher.get("uid-a").name) == ("odd", "a")
    for manifest in ({"metadata": None}, with_limit("1e400"), pod("c")):
        api.events.put({"type": "ADDED", "object": manifest})
    eventually(lambda: watcher.get("uid-c"))
    assert (len(lists(api)), watcher.status(True).problem) == (1, "")


@pytest.mark.parametrize("trusted", [True, False])
def test_an_older_eks_certificate_passes_under_python_3_13(trusted, tmp_path, monkeypatch):
    """Such a CA has no key identifiers and no key usage. Another CA's must still be refused."""
    (tmp_path / "bare.cnf").write_text("[req]\ndistinguished_name=name\n[name]\n")
    new = [tool("openssl"), "req", "-x509", "-config", "bare.cnf", "-nodes", "-newkey", "ec"]
    new += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    of_ca = ["-addext", "basicConstraints=critical,CA:TRUE"]
    of_server = ["-addext", "subjectAltName=IP:127.0.0.1", "-CA", "ca.crt", "-CAkey", "ca.key"]
    for name, more in (("ca", of_ca), ("other", of_ca), ("server", of_server)):
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*new, *more, *files], cwd=tmp_path, check=True, capture_output=True)
    tls, create = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")

    def as_in_python_3_13(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    (token := tmp_path / "token").write_text("first")
    with pod_api([pod("a")], tls=tls) as api:
        address = f"https://127.0.0.1:{api.server_port}"
        ca_file = tmp_path / ("ca.crt" if trusted else "other.crt")
        watcher = PodWatcher(KubernetesConfig(True, "node1", address, token, ca_file))
        watcher.start(30)
        watcher.stop()
        assert watcher.is_current() == trusted, watcher.status(True)


@pytest.mark.long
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


@pytest.mark.parametrize(
    ("limits", "annotation", "mib"),
    [
        ({"nvidia.com/gpumem": "3k"}, "GPU-a,NVIDIA,500,0:;,,0,0:;GPU-a,NVIDIA,3000,0:;", 3000),
        ({"nvidia.com/gpumem": "4"}, "GPU-a,NVIDIA,8192,0:;;GPU-b,NVIDIA,4096,0:;", 4096),
        ({"nvidia.com/gpumem": "4"}, "GPU-a,NVIDIA,8192,0:;", 0),  # whose entry is it?
        ({"nvidia.com/gpumem": "4"}, "", 0),
        ({"nvidia.com/gpumem-percentage": "25"}, "", 2048),
        ({}, "GPU-a,NVIDIA,500,0:;", 0),
    ],
)
def test_a_gpu_quota_is_what_hami_gave_whatever_its_memory_factor(limits, annotation, mib):
    containers = [
        {"name": name, "resources": {"limits": its_limits}}
        for name, its_limits in (("other", {"nvidia.com/gpu": "1"}), ("cpu", {}), ("c", limits))
    ]
    manifest = pod("p", annotations={"hami.io/vgpu-devices-allocated": annotation}) | {
        "spec": {"containers": containers},
        "status": {"containerStatuses": [{"name": "c", "containerID": "containerd://a"}]},
    }
    quota = parse_pod(manifest, KubernetesConfig()).containers["a"].gpu_quota
    assert Process(Owner(1), gpu_quota=quota).gpu_quota_bytes(8 * 2**30) == (mib * 2**20 or None)
