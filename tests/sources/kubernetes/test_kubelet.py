"""The kubelet's bad days, which a real one can't be made to have on cue. See also tests/e2e."""

import json
import tempfile
from pathlib import Path

import psutil
import pytest

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import Device
from gpumem_exporter.sources.kubernetes import kubelet as source_module
from gpumem_exporter.sources.kubernetes import pod_resources
from gpumem_exporter.sources.kubernetes.pod_watch import PodWatcher
from tests.support.exporter import WITHOUT_CAPABILITIES
from tests.support.kubelet import Kubelet, container
from tests.support.pod_api import pod_api, running_pod
from tests.support.tools import eventually

UUIDS = ["GPU-standin-0", "GPU-standin-1"]
DEVICES = [Device(Card(number, uuid, minor=number)) for number, uuid in enumerate(UUIDS)]
AS_USUAL = {UUIDS[0]: ["train"], UUIDS[1]: []}


@pytest.fixture
def kubelet():
    """Not running yet. A socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        kubelet = Kubelet(Path(folder, "kubelet.sock"))
        kubelet.offer(*UUIDS)
        kubelet.add("train", container(UUIDS[0]))
        yield kubelet


@pytest.fixture
def api(tmp_path):
    (tmp_path / "token").write_text("first")
    with pod_api([running_pod("train")]) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def source(kubelet, api, tmp_path, monkeypatch):
    """Not started yet."""
    monkeypatch.setattr(source_module, "POLL_SECONDS", 0.05)
    pods = PodWatcher(KubernetesConfig(True, "node1", api.url, tmp_path / "token"))
    pods.start(30)
    source = source_module.KubeletAllocations(kubelet.socket, pods)
    yield source
    source.stop()
    pods.stop()


def pods_by_gpu(source):
    found = source.read(DEVICES).given.items()
    return {uuid: [each.owner.pod for each in given] for uuid, given in found}


def wait_for_calls(kubelet):
    before = kubelet.calls
    eventually(lambda: kubelet.calls > before + 2)


def test_a_short_refusal_changes_nothing_and_a_long_one_makes_all_unknown(
    kubelet, source, monkeypatch
):
    with kubelet.running():
        source.start(30)
        kubelet.refusal = "RESOURCE_EXHAUSTED"
        wait_for_calls(kubelet)
        assert (pods_by_gpu(source), source.read(DEVICES).problem) == (AS_USUAL, "")
        with monkeypatch.context() as patch:
            patch.setattr(source_module, "OLDEST_ANSWER_SECONDS", 0)
            ledger = source.read(DEVICES)
    assert (ledger.given, ledger.fully_known) == ({}, ())
    assert "throttling" in ledger.problem


def test_a_kubelet_that_comes_later_or_comes_back_is_found(kubelet, source):
    source.start(30)
    assert f"no kubelet listens at {kubelet.socket}" in source.read(DEVICES).problem
    with kubelet.running():
        eventually(lambda: pods_by_gpu(source) == AS_USUAL)
    kubelet.pods.clear()
    kubelet.add("train", container(UUIDS[1]))
    with kubelet.running():
        eventually(lambda: pods_by_gpu(source) == {UUIDS[0]: [], UUIDS[1]: ["train"]})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda kubelet: kubelet.answering.clear(), "did not answer in"),
        (lambda kubelet: setattr(kubelet, "raw_list", b"\xff" * 9), "makes no sense"),
        (lambda kubelet: setattr(kubelet, "raw_list", bytes(5 * 2**20)), "over 4 MiB"),
        (
            lambda kubelet: setattr(kubelet, "refusal", "UNIMPLEMENTED"),
            "not the kubelet's pod-resources",
        ),
    ],
)
def test_a_fault_is_named(kubelet, source, monkeypatch, fault, message):
    if "answer" in message:
        monkeypatch.setattr(pod_resources, "TIMEOUT_SECONDS", 0.2)
    fault(kubelet)
    with kubelet.running():
        source.start(30)
        assert message in source.read(DEVICES).problem
        assert pods_by_gpu(source) == {}


def test_a_renamed_resource_counts_and_other_devices_do_not(kubelet, source):
    kubelet.pods.clear()
    network = container("1", name="network", resource="nvidia.com/hostdev")
    kubelet.add("train", container(UUIDS[0], UUIDS[0], resource="example.org/fast"), network)
    with kubelet.running():
        source.start(30)
    assert (pods_by_gpu(source), source.read(DEVICES).problem) == (AS_USUAL, "")
    assert source.read(DEVICES).given[UUIDS[0]][0].gpus == 1


def test_allocations_are_known_without_the_list_of_all_devices(kubelet, source):
    kubelet.offered = None
    with kubelet.running():
        source.start(30)
        assert pods_by_gpu(source) == AS_USUAL


def test_a_pod_that_takes_a_name_does_not_inherit_its_gpus(kubelet, api, source):
    with kubelet.running():
        source.start(30)
        kubelet.refusal = "RESOURCE_EXHAUSTED"
        wait_for_calls(kubelet)
        api.events.put({"type": "DELETED", "object": running_pod("train")})
        api.events.put({"type": "ADDED", "object": running_pod("train", gpus=1, uid="uid-new")})
        eventually(lambda: not source.read(DEVICES).fully_known)
        assert not any(pods_by_gpu(source).values())
        kubelet.refusal = None
        (found,) = eventually(lambda: source.read(DEVICES).given.get(UUIDS[0]))
        assert found.pod_uid == "uid-new"


@pytest.mark.parametrize("readable", [True, False])
def test_a_claim_is_asked_for_once(kubelet, api, source, readable):
    if readable:
        api.claims["all"] = [{"driver": "gpu.nvidia.com", "device": "gpu-1", "adminAccess": True}]
    spec = {"resourceClaims": [{"name": "gpus", "resourceClaimName": "all"}]}
    api.events.put({"type": "MODIFIED", "object": running_pod("train", spec=spec)})
    kubelet.pods.clear()
    kubelet.add("train", container(UUIDS[0], claims=[("all", "gpu-1")]))
    with kubelet.running():
        source.start(30)
        eventually(lambda: any(not query for _, query in api.requests))
        wait_for_calls(kubelet)
    assert pods_by_gpu(source)[UUIDS[1]] == ([] if readable else ["train"])
    assert len([query for _, query in api.requests if not query]) == 1


def test_without_the_api_server_nothing_is_known(kubelet):
    source = source_module.KubeletAllocations(kubelet.socket, PodWatcher(KubernetesConfig(False)))
    with kubelet.running():
        source.start(30)
        source.stop()
    assert pods_by_gpu(source) == {}
    assert "API server" in source.read(DEVICES).problem


def config(socket, api=None):
    access = {"api_server": api.url, "token_file": "token", "node_name": "node1"} if api else {}
    allocations = {"enabled": True, "kubelet_socket": str(socket)}
    return json.dumps({"kubernetes": access, "allocations": allocations})


@pytest.mark.long
def test_a_node_without_a_kubelet_does_not_load_grpc(serve, tmp_path):
    exporter = serve(config=config(tmp_path / "none/kubelet.sock"))
    assert not exporter.scrape().find("device_allocated")
    assert "grpc" not in Path(f"/proc/{exporter.process.pid}/maps").read_text()


@pytest.mark.long
def test_a_forbidden_socket_is_named(kubelet, api, serve):
    with kubelet.running():
        kubelet.socket.chmod(0o500)
        exporter = serve(config=config(kubelet.socket, api), prefix=WITHOUT_CAPABILITIES)
        eventually(lambda: exporter.scrape() and "only root may open" in exporter.log())
        scrape = exporter.scrape()
    assert scrape.value("source_success", source="allocations") == 0
    assert not scrape.find("device_allocated")


@pytest.mark.long
def test_scrapes_and_new_driver_workers_do_not_wait_for_a_hung_kubelet(kubelet, api, serve):
    with kubelet.running():
        exporter = serve(config=config(kubelet.socket, api))
        exporter.until(lambda scrape: scrape.find("device_allocation_info", pod="train"))
        kubelet.answering.clear()
        calls = kubelet.calls
        eventually(lambda: kubelet.calls > calls)
        (old,) = psutil.Process(exporter.process.pid).children()
        old.kill()
        eventually(lambda: not exporter.scrape() or not old.is_running())
        scrape = exporter.until(lambda scrape: scrape.value("up"))
        assert scrape.value("device_allocated", gpu=0) == 1
        assert "fork" not in exporter.log()
        exporter.process.terminate()
        assert exporter.process.wait(9) == 0
