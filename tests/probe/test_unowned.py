"""Workspaces and graph pools, from simulated snapshots in the form of PyTorch's."""

import pytest

from gpumem_exporter.probe.agent.objects import Kinds
from gpumem_exporter.probe.agent.paths import Scope
from gpumem_exporter.probe.agent.unowned import Segments
from gpumem_exporter.probe.agent.walk import Walk

MIB = 2**20
GPU = ("torch", 0)


def segment(stream=0, pool=(0, 0), size=32 * MIB, live=True):
    block = {"requested_size": size, "state": "active_allocated" if live else "inactive"}
    sizes = {"total_size": size, "allocated_size": size if live else 0}
    return {"device": 0, "stream": stream, "segment_pool_id": pool, "blocks": [block], **sizes}


def held(walk):
    return {
        (path.key()[0], total.mostly()[1]): total.bytes
        for (path, _), total in walk.tree.totals().items()
    }


@pytest.mark.parametrize(
    ("streams", "tensors", "workspaces"),
    [(range(10), 0, 10), (range(10), 4, 6), (range(10), 10, 0), ([0] * 30, 0, 0), ([0, 1], 0, 0)],
)
def test_workspaces_are_blocks_of_their_size_with_no_tensor(streams, tensors, workspaces):
    walk = Walk(Kinds(), 0)
    walk.sizes[GPU, 32 * MIB] = tensors
    Segments([segment(stream) for stream in streams]).add_workspaces(walk)
    assert held(walk).get(("<cuBLAS workspaces>", "workspace"), 0) == workspaces * 32 * MIB


def test_a_configured_workspace_size_replaces_the_default(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":1024:2:16:8")
    walk, size = Walk(Kinds(), 0), 2 * MIB + 128 * 1024
    snapshot = [segment(stream, size=each) for stream in range(4) for each in (size, 32 * MIB)]
    Segments(snapshot).add_workspaces(walk)
    assert sum(held(walk).values()) == 4 * size


def test_the_unused_bytes_of_private_pools_go_to_the_variables_that_hold_graphs():
    walk = Walk(Kinds(), 0)
    walk.root("graphs", Scope()).cuda_graphs, walk.root("one", Scope()).cuda_graphs = 3, 1
    private = [segment(pool=(number, 0), live=False) for number in range(1, 5)]
    Segments([*private, segment(live=False), segment(pool=(1, 0))]).add_graph_pools(walk)
    assert held(walk) == {("graphs", "cuda_graph"): 96 * MIB, ("one", "cuda_graph"): 32 * MIB}
