"""Which pod has which GPU, by the names that real device plugins and DRA drivers use."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.hardware import Card, Instance, Memory
from gpumem_exporter.model.snapshot import Device, Owner
from gpumem_exporter.sources.kubernetes.api_objects import AllocatedDevice
from gpumem_exporter.sources.kubernetes.pod_ledger import Listing, build_ledger
from gpumem_exporter.sources.kubernetes.pod_resources import (
    ClaimedDevice,
    ContainerDevices,
    ListedPod,
    PluginDevice,
)
from gpumem_exporter.sources.kubernetes.pods import parse_pod
from tests.support.pod_api import running_pod

GPU, DRA = "nvidia.com/gpu", "gpu.nvidia.com"
MEMORY = Memory(80_000 * 2**20, 0, 0)
# Minors need not follow the driver's order.
A = Device(Card(0, "GPU-a", minor=1), memory=MEMORY)
B = Device(Card(1, "GPU-b", minor=0), memory=MEMORY)
CONFIG = KubernetesConfig(pod_labels=(("team", "team"), ("who", "user")))


def mig(name, number, profile, placement=None):
    card = Card(2, f"MIG-{name}", f"NVIDIA A100 MIG {profile}", parent_uuid="GPU-c", minor=2)
    return Device(card, instance=Instance(number, 1 / 7, (card.uuid, f"MIG-{name}2"), placement))


SPLIT = Device(Card(2, "GPU-c", minor=2), partitioned=True)
INSTANCES = (mig("x", 7, "1g.5gb"), mig("y", 8, "1g.5gb"), mig("z", 9, "1g.5gb+me"))


def holds(*ids, name="main", resource=GPU):
    return ContainerDevices(name, [PluginDevice(resource, each) for each in ids], [])


def claims(*devices, claim="gpus", driver=DRA):
    return ContainerDevices("main", [], [ClaimedDevice(claim, driver, each) for each in devices])


class Node:
    def __init__(self, *offered, devices=(A, B), resource=GPU):
        self.offered = [PluginDevice(resource, each) for each in offered]
        self.devices, self.listed, self.pods, self.claims = devices, [], {}, {}

    def run(self, name, *containers, listed=True, known=True, **manifest):
        if listed:
            self.listed.append(ListedPod("ml", name, list(containers)))
        if known:
            self.pods[f"uid-{name}"] = parse_pod(running_pod(name, **manifest), CONFIG)
        return self

    def ledger(self):
        has_dra = any(
            d.driver == DRA for pod in self.listed for c in pod.containers for d in c.from_claims
        )
        live = frozenset(uid for uid, pod in self.pods.items() if pod.needs.is_active)
        listing = Listing(self.listed, self.offered, self.pods, self.claims, has_dra)
        return build_ledger(listing, self.devices, live)

    def parts(self):
        found = self.ledger().given.items()
        return {uuid: [(each.owner.pod, each.gpus) for each in given] for uuid, given in found}

    def may_be_accused(self):
        return {pod for _, pod, _ in self.ledger().fully_known}


@pytest.mark.parametrize(
    ("resource", "first", "second"),
    [
        (GPU, "GPU-a", "GPU-b"),
        (GPU, "0", "1"),
        ("nvidia.com/a100", "GPU-a", "GPU-b"),
        (GPU, "nvidia1", "nvidia0"),
    ],
)
def test_a_whole_card(resource, first, second):
    node = Node(first, second, resource=resource).run("train", holds(first, resource=resource))
    assert node.parts() == {"GPU-a": [("train", 1)], "GPU-b": []}
    assert (node.may_be_accused(), node.ledger().problem) == ({"train"}, "")


@pytest.mark.parametrize("form", ["GPU-a::{}", "nvidia1/vgpu{}"])
def test_a_replica_is_its_part_of_the_card(form):
    ids = [form.format(number) for number in range(4)]
    node = Node(*ids).run("one", holds(ids[0])).run("two", holds(*ids[1:3]))
    assert node.parts() == {"GPU-a": [("one", 0.25), ("two", 0.5)]}
    node.offered = None
    assert node.parts() == {"GPU-a": [("one", 1 / 3), ("two", 2 / 3)], "GPU-b": []}


@pytest.mark.parametrize(
    ("resource", "name", "part"),
    [
        (GPU, "MIG-y", 1),
        ("nvidia.com/mig-1g.5gb", "MIG-y", 1),
        ("nvidia.com/mig-1c.1g.5gb", "MIG-y2", 1),
        ("nvidia.com/mig-1g.5gb.shared", "MIG-y::0", 0.5),
        (GPU, "nvidia2/gi8", 1),
        (GPU, "nvidia2/gi8/vgpu0", 0.5),
    ],
)
def test_a_mig_instance(resource, name, part):
    offered = ["MIG-x", name] + ([name[:-1] + "1"] if part < 1 else [])
    node = Node(*offered, devices=(SPLIT, *INSTANCES), resource=resource)
    node.run("small", holds(name, resource=resource))
    assert node.parts() == {"MIG-x": [], "MIG-y": [("small", part)]}


def test_hamis_annotation_counts_and_not_the_slot_that_the_kubelet_picked():
    key = "hami.io/vgpu-devices-allocated"
    node = Node("GPU-a-0", "GPU-a-1", "GPU-b-0")
    node.run("by-memory", holds("GPU-a-0"), annotations={key: ",,0,0:;GPU-b,NVIDIA,20000,10:;"})
    node.run("by-cores", holds("GPU-a-1"), annotations={key: ";GPU-b,NVIDIA,800,50:;"})
    assert node.parts() == {"GPU-a": [], "GPU-b": [("by-memory", 0.25), ("by-cores", 0.5)]}


@pytest.mark.parametrize(
    ("offered_blocks", "given_blocks", "share"),
    [(8000, 4000, 0.5), (78, 39, 0.5), (0, 60_000, 0.75), (0, 4000, None), (32767, 4000, None)],
)
def test_volcanos_memory_is_in_the_blocks_that_it_offers(offered_blocks, given_blocks, share):
    node = Node("GPU-b-0", *(f"GPU-b-memory-{number}" for number in range(offered_blocks)))
    annotations = {"volcano.sh/vgpu-ids-new": f"GPU-b,NVIDIA,{given_blocks},10:;"}
    node.run("train", holds("GPU-b-0"), annotations=annotations)
    assert node.parts() == ({"GPU-b": [("train", share)]} if share else {})


def test_hamis_annotation_means_nothing_without_hami():
    copied = {"hami.io/vgpu-devices-allocated": "GPU-b,NVIDIA,20000,10:;"}
    node = Node("GPU-a", "GPU-b").run("train", holds("GPU-a"), annotations=copied)
    assert node.parts() == {"GPU-a": [("train", 1)], "GPU-b": []}


@pytest.mark.parametrize(
    ("container", "annotation"),
    [
        (holds("GPU-unseen"), ""),
        (holds("MIG-unseen::1"), ""),
        (holds("tegra\n"), ""),
        (holds("GPU-b-_-3", resource="aliyun.com/gpu-mem"), ""),
        (holds("GPU-b-3"), "GPU-b[1-0],NVIDIA,10240,45:;"),
        (claims("gpu-7"), ""),
        (claims("gpu-0-mig-1g5gb-19-0"), ""),
    ],
)
def test_a_name_that_fits_nothing_leaves_no_gpu_free(container, annotation):
    node = Node("GPU-a", "GPU-b").run("train", holds("GPU-a"))
    node.run("odd", container, annotations={"hami.io/vgpu-devices-allocated": annotation})
    assert node.parts() == {"GPU-a": [("train", 1)]}
    assert node.may_be_accused() == {"train"}
    assert "matches no device here" in node.ledger().problem
    assert node.ledger().problem.isprintable()


def test_other_drivers_play_no_part():
    node = Node("GPU-a", "GPU-b")
    node.run("fabric", claims("channel-0", driver="compute-domain.nvidia.com"))
    assert (node.parts(), node.ledger().problem) == ({"GPU-a": [], "GPU-b": []}, "")


def test_a_gpu_that_is_not_offered_is_not_known_to_be_free():
    assert Node("GPU-a").parts() == {"GPU-a": []}
    without_a_plugin = Node().run("helps-itself", holds())
    assert (without_a_plugin.parts(), without_a_plugin.may_be_accused()) == ({}, set())


def test_dra_names_a_card_by_its_minor_and_pods_may_share_a_claim():
    node = Node().run("one", claims("gpu-0")).run("two", claims("gpu-0"))
    assert node.parts() == {"GPU-a": [], "GPU-b": [("one", 1), ("two", 1)]}


def test_dra_names_an_instance_by_its_placement_or_else_by_a_profile_that_is_unique():
    def given_to(name, instances):
        parts = Node(devices=(SPLIT, *instances)).run("small", claims(name)).parts()
        return [uuid for uuid, pods in parts.items() if pods]

    placed = (mig("x", 7, "1g.5gb", 4), mig("y", 8, "1g.5gb", 0))
    assert given_to("gpu-2-mig-1g5gb-19-0", placed) == ["MIG-y"]
    assert given_to("gpu-2-mig-19-4-1", placed) == ["MIG-x"]
    assert given_to("gpu-2-mig-1g5gb-me-20-6", INSTANCES) == ["MIG-z"]
    assert given_to("gpu-2-mig-1g5gb-19-0", INSTANCES) == []


def test_a_claim_for_watching_takes_nothing():
    node = Node().run("train", claims("gpu-1"))
    node.run("monitor", claims("gpu-0", "gpu-1", claim="all"), owner=("DaemonSet", "monitor"))
    assert node.parts() == {"GPU-a": [("train", 1)]}  # the claim could not be read
    node.claims["ml", "all"] = [AllocatedDevice(DRA, f"gpu-{n}", admin_access=True) for n in (0, 1)]
    assert node.parts() == {"GPU-a": [("train", 1)], "GPU-b": []}
    node.run("debug", claims("gpu-0", "gpu-1", claim="all"))
    assert node.may_be_accused() == {"train"}


def test_dra_may_serve_the_gpu_resource():
    claim = {"resourceClaimName": "gpus", "requestMappings": [{"resourceName": GPU}]}
    node = Node().run(
        "train", claims("gpu-1"), gpus=1, status={"extendedResourceClaimStatus": claim}
    )
    assert (node.parts(), node.may_be_accused()) == (
        {"GPU-a": [("train", 1)], "GPU-b": []},
        {"train"},
    )


def test_a_claim_that_no_container_names_is_read_from_the_api_server():
    spec = {"resourceClaims": [{"name": "spare"}, {"name": "not-needed"}]}
    statuses = [{"name": "spare", "resourceClaimName": "spare-x7"}, {"name": "not-needed"}]
    node = Node("GPU-a", "GPU-b").run("other", claims("gpu-vfio-0"))
    node.run("train", holds(), spec=spec, status={"resourceClaimStatuses": statuses})
    assert node.parts() == {}
    node.claims["ml", "spare-x7"] = [AllocatedDevice(DRA, "gpu-1")]
    assert node.parts() == {"GPU-a": [("train", 1)], "GPU-b": []}
    node.claims["ml", "spare-x7"] = [AllocatedDevice("compute-domain.nvidia.com", "channel-0")]
    assert node.parts() == {"GPU-a": [], "GPU-b": []}


def test_a_kubelet_that_keeps_claims_to_itself_is_named():
    node = Node().run("train", holds(), spec={"resourceClaims": [{"name": "gpus"}]})
    assert (node.parts(), node.may_be_accused()) == ({}, set())
    assert "1.34" in node.ledger().problem
    node.offered = None
    assert node.parts() == {}


@pytest.mark.parametrize(("sidecar", "gpus", "all_known"), [(0, 1, 1), (0, 2, 0), (1, 1, 0)])
def test_what_only_an_init_container_has_is_unknown(sidecar, gpus, all_known):
    init = {"name": "prepare", "resources": {"limits": {GPU: str(gpus)}}}
    init["restartPolicy"] = "Always" if sidecar else None
    node = Node("GPU-a", "GPU-b")
    node.run("train", holds("GPU-a"), gpus=1, spec={"initContainers": [init]})
    assert node.parts() == {"GPU-a": [("train", 1)]} | ({"GPU-b": []} if all_known else {})
    assert (len(node.may_be_accused()), node.ledger().problem) == (all_known, "")


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_pod_that_has_ended_has_nothing(phase):
    node = Node("GPU-a", "GPU-b").run("old", holds("GPU-a", "GPU-b"), status={"phase": phase})
    assert node.run("new", holds("GPU-a")).parts() == {"GPU-a": [("new", 1)], "GPU-b": []}


@pytest.mark.parametrize(
    "node",
    [
        Node("GPU-a", "GPU-b").run("unheard-of", holds("GPU-a"), known=False),
        Node("GPU-a", "GPU-b").run("recreated", holds("GPU-a"), status={"startTime": None}),
        Node("GPU-a", "GPU-b").run("twice", holds("GPU-a")).run("twice", holds()),
        Node("GPU-a", "GPU-b").run("reserver", holds("GPU-a"), labels={"runai-gpu-group": "1"}),
    ],
)
def test_a_gpu_whose_pod_is_in_doubt_is_unknown(node):
    assert (node.parts(), node.may_be_accused()) == ({"GPU-b": []}, set())


def test_a_kubelet_that_has_not_caught_up_frees_nothing():
    node = Node("GPU-a", "GPU-b").run("train", gpus=1, listed=False)
    assert (node.parts(), node.may_be_accused()) == ({}, set())


def test_only_ordinary_pods_can_be_outside_their_allocation():
    node = Node("GPU-a").run("sees-all", holds())
    node.run("dcgm", holds(), owner=("DaemonSet", "dcgm"))
    node.run("nvidia-cuda-validator-x", holds())
    node.run("mps-control-daemon-1", holds(), owner=("ReplicaSet", "mps"))
    node.run("agent", holds(), spec={"priorityClassName": "system-node-critical"})
    node.run("fraction", holds(), labels={"runai-gpu-group/1": "1"})
    assert node.may_be_accused() == {"sees-all"}


@pytest.mark.parametrize(
    ("manifest", "user"),
    [
        ({}, ""),
        ({"spec": {"securityContext": {"runAsUser": 1000}}}, "1000"),
        ({"spec": {"securityContext": {"runAsUser": 0}}}, "root"),
        ({"status": {"containerStatuses": [{"name": "main", "user": {"linux": {"uid": 7}}}]}}, "7"),
        ({"labels": {"who": "ada\n"}, "spec": {"securityContext": {"runAsUser": 7}}}, "ada\ufffd"),
    ],
)
def test_an_allocation_has_the_labels_of_its_pods_processes(manifest, user):
    manifest = manifest | {"labels": {"team": "vision"} | manifest.get("labels", {})}
    node = Node("GPU-a").run("train-1", holds("GPU-a"), owner=("Job", "train"), **manifest)
    (found,) = node.ledger().given["GPU-a"]
    extra = (("team", "vision"),)
    assert found.owner == Owner(0, "", user, "ml", "train-1", "main", "train", extra=extra)
    assert (found.start_time, found.pod_uid) == (1735689600, "uid-train-1")


@given(st.lists(st.sampled_from([None, "a", "b", "stranger"]), min_size=12, max_size=12))
def test_replicas_never_add_up_to_more_than_their_card_and_a_held_card_is_never_free(holders):
    ids = [f"GPU-{card}::{number}" for card in "ab" for number in range(6)]
    node = Node(*ids)
    for pod in ("a", "b", "stranger"):
        its = [name for name, holder in zip(ids, holders, strict=True) if holder == pod]
        node.run(pod, holds(*its), known=pod != "stranger")
    for uuid, replicas in (("GPU-a", holders[:6]), ("GPU-b", holders[6:])):
        parts = node.parts().get(uuid)
        known = replicas.count("a") + replicas.count("b")
        assert sum(part for _, part in parts or ()) == pytest.approx(known / 6)
        assert (parts == []) == (not any(replicas))
