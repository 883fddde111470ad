"""Slurm's files as sites write them. tests/e2e/test_slurm_allocations.py has real Slurm."""

import pytest

from gpumem_exporter.model.hardware import Card
from gpumem_exporter.sources.slurm.conf import expand, read_setup
from gpumem_exporter.sources.slurm.numbering import GpuConfig, gpu_order

# The PCI order, which is the driver's, is not that of the files.
CARDS = [Card(gpu, f"GPU-{gpu}", minor=minor) for gpu, minor in enumerate((2, 0, 1))]


@pytest.fixture
def setup(tmp_path):
    def write_and_read(gres, slurm="", command_line=""):
        (tmp_path / "slurm.conf").write_text(slurm)
        (tmp_path / "gres.conf").write_text(gres)
        return read_setup(tmp_path / "slurm.conf", {"gpu09"}, command_line)

    return write_and_read


@pytest.mark.parametrize(
    ("gres", "minors"),
    [
        ("Name=gpu Type=a100 File=/dev/nvidia[0-2] Cores=0-7", [0, 1, 2]),
        ("name=GPU file=/dev/nvidia2\r\nNAME = gpu \\\n FILE = /dev/nvidia1 # and not 0", [2, 1]),
        ("NodeName=a,gpu[08-10] Name=gpu File=/dev/nvidia1\nNodeName=gpu9 Name=gpu File=/x", [1]),
        ("Name=gpu MultipleFiles=/dev/dri/card1,/dev/nvidia1\nName=nic File=/dev/ib0", [1]),
        ("AutoDetect=nvml", [2, 0, 1]),
        ("AutoDetect=NVML\nName=gpu File=/dev/nvidia[1-2]", [2, 1]),
        ("AutoDetect=nvidia", [0, 1, 2]),
        ("NodeName=gpu09 AutoDetect=off Name=gpu File=/dev/nvidia[1-2]\nAutoDetect=nvml", [1, 2]),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]", []),  # one has fallen off the bus
        ("NodeName=other Name=gpu File=/dev/nvidia0", []),
        ("Name=gpu File=/dev/gpu[0-2]", []),
    ],
)
def test_slurms_order_of_the_gpus(gres, minors, setup):
    assert gpu_order(setup(gres).gpus, CARDS) == [f"/dev/nvidia{minor}" for minor in minors]


MIXED = [
    Card(gpu, f"GPU-{gpu}", model, minor=minor)
    for gpu, (model, minor) in enumerate(
        [("NVIDIA T400", 0), ("Tesla V100", 1), ("NVIDIA A100 80GB", 3), ("NVIDIA A100 80GB", 2)]
    )
]
BY_TYPE = "Name=gpu Type=v100 File=/dev/nvidia1\nName=gpu Type=A100 File=/dev/nvidia[2-3]"


@pytest.mark.parametrize(
    ("node_gres", "gres", "minors"),
    [
        ("gpu:a100:2,gpu:v100:1", BY_TYPE, [2, 3, 1]),
        ("gpu:V100,shard:8,gpu:a100:no_consume:2(S:0,1)", BY_TYPE, [1, 2, 3]),
        ("gpu:a100:1,gpu:v100:1,gpu:a100:1", BY_TYPE, [2, 3, 1]),
        ("gpu:a100:1,gpu:v100:1", BY_TYPE, [2, 1]),
        ("gpu:2", BY_TYPE, [1, 2]),
        ("", BY_TYPE, []),
        ("gpu:a100:2,gpu:v100:1", "AutoDetect=nvml", [1, 3, 2]),
        ("gpu:a100_80gb:1", "AutoDetect=nvml", [2]),
        ("gpu:3", "AutoDetect=nvml", [0, 1, 2]),
        ("gpu:a100:2", "AutoDetect=nvidia", [2, 3]),
        ("gpu:a100:1,gpu:v100:1", "AutoDetect=full", [1, 2]),
        ("gpu:a100:2", "AutoDetect=full", []),  # the order depends on how slurmd was built
        ("gpu:old:1,gpu:a100:2", "AutoDetect=nvml\nName=gpu Type=old File=/dev/nvidia1", [3, 2, 1]),
        ("", "AutoDetect=nvml", []),
    ],
)
def test_the_nodes_gres_selects_and_orders_gpus_of_mixed_types(node_gres, gres, minors, setup):
    found = setup(gres, f"NodeName=gpu09 Gres={node_gres}")
    assert gpu_order(found.gpus, MIXED) == [f"/dev/nvidia{minor}" for minor in minors]


def test_a_nodes_gres_may_come_from_the_default_node_or_from_slurmds_flags(setup):
    defaults = "NodeName=DEFAULT Gres=gpu:a100:1\nNodeName=gpu09\nNodeName=DEFAULT Gres=gpu:8"
    assert gpu_order(setup(BY_TYPE, defaults).gpus, MIXED) == ["/dev/nvidia2"]
    dynamic = setup(BY_TYPE, command_line="slurmd -Z --conf Feature=a Gres=gpu:v100:1")
    assert gpu_order(dynamic.gpus, MIXED) == ["/dev/nvidia1"]


@pytest.mark.parametrize(
    ("flags", "implied"),
    [("NoHold", True), ("ForceRequeueOnFail", True), ("X11", True), ("Serial,DeferBatch", False)],
)
def test_prolog_flags_that_imply_alloc(flags, implied, setup):
    assert setup("", f"PrologFlags={flags}").prolog_at_allocation == implied


def test_the_order_is_unknown_beside_mig_or_a_hidden_gpu():
    detects = GpuConfig(autodetect="nvml")
    assert not gpu_order(detects, [*CARDS, Card(3, "MIG-a", parent_uuid="GPU-3", minor=3)])
    assert not gpu_order(detects, CARDS[1:])


def test_includes_and_a_node_name_that_is_not_the_hosts(setup, tmp_path):
    nodes = "NodeName=n[1-2] NodeHostname=gpu[08-09] Gres=gpu:3,shard:a100:12\n"
    (tmp_path / "lab.nodes").write_text(nodes)
    found = setup(
        "NodeName=n2 Name=gpu File=/dev/nvidia1",
        "ClusterName=Lab\nInclude %c.nodes\nPrologFlags=X11,NoHold\n#Epilog=/x",
    )
    assert gpu_order(found.gpus, CARDS) == ["/dev/nvidia1"]
    assert (found.contains_jobs, found.has_epilog) == (True, False)
    assert found.shards_of(CARDS[0], gpus=3) == 4


def test_shards_by_file(setup):
    found = setup("Name=shard Count=8 File=/dev/nvidia[0-1]\nName=shard Count=2 File=/dev/nvidia2")
    assert [found.shards_of(card, gpus=3) for card in CARDS] == [2, 4, 4]


def test_hostlists():
    assert expand("r[1-2]n[09-10,3],x") == ["r1n09", "r1n10", "r1n3", "r2n09", "r2n10", "r2n3", "x"]


@pytest.mark.parametrize(
    ("gres", "cause"),
    [
        ("Include gres.conf", "includes itself"),
        ("NodeName=n[a-b] Name=gpu", "not a list of numbers"),
        ("NodeName=n[1-99999999999] Name=gpu", "more than 100,000 names"),
        ("NodeName=n[1-999][1-999][1-999] Name=gpu", "more than 100,000 names"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(gres, cause, setup):
    with pytest.raises(ValueError, match=cause):
        setup(gres)
