"""The frameworks' adapters, on stand-ins that have the shape of the real objects."""

import sys
from types import SimpleNamespace

import pytest

from gpumem_exporter.probe.agent import sites
from gpumem_exporter.probe.agent.errors import requested_bytes
from gpumem_exporter.probe.agent.framework import Counters
from gpumem_exporter.probe.agent.jax import Jax
from gpumem_exporter.probe.agent.pace import RUN_PACE
from gpumem_exporter.probe.agent.sampler import Probe
from gpumem_exporter.probe.agent.sites import describe_site
from gpumem_exporter.probe.agent.torch import Torch
from gpumem_exporter.sources.probe.reader import RecordReader

GIB = 2**30


@pytest.fixture
def probe():
    made = Probe(RUN_PACE)  # not installed, so it has no thread and no hooks
    yield made
    made._file.close()


def torch_holding(size, probe):
    sizes = {"all": {"current": size, "peak": size, "allocated": 9}}
    names = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes", "allocation")
    stats = dict.fromkeys(names, sizes)
    cuda = SimpleNamespace(memory_stats_as_nested_dict=lambda device: stats)
    return Torch(SimpleNamespace(cuda=cuda), probe), stats


def put_vllm(monkeypatch, *blocks):
    allocator = SimpleNamespace(pointer_to_data=dict(enumerate(blocks)))
    module = SimpleNamespace(CuMemAllocator=SimpleNamespace(instance=allocator))
    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", module)


def test_memory_that_vllm_has_unmapped_is_not_held_and_waking_is_loading(probe, monkeypatch):
    torch, _ = torch_holding(131 * GIB, probe)
    cache = SimpleNamespace(handle=(0, 60 * GIB, 1, 1), is_asleep=True)
    put_vllm(monkeypatch, cache, SimpleNamespace(handle=(1, GIB, 2, 2), is_asleep=True))
    counters = torch.counters(0)
    assert (counters.live, counters.reserved, counters.peak) == (71 * GIB, 71 * GIB, 0)
    assert not torch.loaded_at
    cache.is_asleep = False
    assert torch.counters(0).live == 131 * GIB
    assert 0 in torch.loaded_at


def test_a_vllm_that_does_not_mark_sleeping_memory_gets_one_note(probe, monkeypatch):
    torch, _ = torch_holding(GIB, probe)
    put_vllm(monkeypatch, SimpleNamespace(handle=(0, GIB, 1, 1)))
    assert torch.counters(0).live == torch.counters(0).live == GIB
    assert len(probe._notes) == 1


def test_an_allocation_that_pytorch_rejects_in_advance_is_a_failure(probe):
    torch, stats = torch_holding(GIB, probe)
    for stats["num_oom_rejections"] in (0, 1, 1):
        probe._read_pool(torch, 0)
    assert probe.pools["torch", 0].failures == 1
    assert requested_bytes("was preemptively rejected. Requested size: 2.00 GiB") == 2 * GIB


def test_jax_devices_with_no_hardware_id_are_numbered_in_order(probe):
    jax = Jax(None, probe)
    jax._clients = lambda: [SimpleNamespace(local_devices=lambda: [object(), object()])]
    assert jax.devices() == [0, 1]


def test_a_jax_failure_has_the_live_bytes_of_its_wait_though_xla_has_freed_them(probe, monkeypatch):
    jax, clock = Jax(None, probe), [100.0]
    monkeypatch.setattr("gpumem_exporter.probe.agent.pools.monotonic", lambda: clock[0])
    for live in (*[8 * GIB] * 10, 3 * GIB):
        clock[0] += 1
        jax.counters = lambda device, live=live: Counters(live, 8 * GIB, allocations=5)
        probe._read_pool(jax, 0)
    probe._note_failure(list(probe.pools.values()), GIB, None, ())
    assert probe._failure["live_bytes"] == 8 * GIB


def test_stacks_of_a_program_that_allocates_very_often_stop_although_it_still_grows(probe):
    probe._read_pool(torch_holding(GIB, probe)[0], 0)
    [pool] = probe.pools.values()
    pool.trigger.until, pool.new_allocations, recording = float("inf"), 130_000, []
    for _ in range(8):
        probe._decide_on_stacks()
        recording.append(probe._recording_since is not None)
    assert recording == [True] * 3 + [False] * 5


def test_a_long_stack_loses_library_frames_and_keeps_the_users():
    library = [("/lib/site-packages/deep.py", line, "layer") for line in range(1, 80)]
    site, main = ("/home/me/model.py", 5, "forward"), ("/home/me/main.py", 9, "<module>")
    stack = describe_site(site, [*library[:40], site, *library[40:], main])["stack"]
    assert (len(stack), stack[0], stack[-1], site in stack) == (24, library[0], main, True)


@pytest.mark.parametrize(("times_on_path", "expected"), [(1, sites.INSTALLED), (2, sites.USERS)])
def test_a_target_folder_is_installed_code_unless_the_program_lives_there(
    tmp_path, monkeypatch, times_on_path, expected
):
    """It comes first on the path once a launcher has removed the program's own folder."""
    (tmp_path / "library-1.0.dist-info").mkdir()
    monkeypatch.setattr(sites, "_PYTHONPATH", {str(tmp_path)})
    monkeypatch.setattr(sys, "path", [str(tmp_path)] * times_on_path + sys.path)
    assert sites.origin(f"{tmp_path}/library.py") == expected


def test_a_record_that_does_not_fit_loses_stacks_before_sites(probe):
    site = {"file": "a.py", "line": 1, "stack": [("x" * 500, 1, "f")] * 24}
    pool = {"framework": "torch", "live_bytes": 1, "sites": [site] * 5}
    pools = [{**pool, "device": device} for device in range(2)]
    probe._file.write({"time": 1, "ending": "running", "pools": pools, "failure": None})
    record = RecordReader(probe._file._file).read()
    assert [len(site.stack) for site in record.pools[1].sites] == [24, 0, 0, 0, 0]
