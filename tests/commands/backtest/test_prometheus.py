"""Real Prometheus, filled with made-up series in the shapes that each exporter gives them."""

from contextlib import closing

import pytest

from gpumem_exporter.commands.backtest.prometheus_history import PrometheusHistory
from gpumem_exporter.commands.backtest.summary import Summary
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.prometheus.api import Prometheus
from tests.commands.backtest.backfill import MIB, START, backfill, prometheus

MINUTES = range(40)
GAP = [minute for minute in MINUTES if not 10 <= minute < 20]


def series():
    for cluster, used in (("east", 3000), ("west", 5000)):
        node = f'cluster="{cluster}",instance="n1.example:1"'
        gpu, owner = f'{node},gpu="0",gpu_uuid="GPU-a"', 'pid="7",user="ann",team="red"'
        for name, labels, mib in (
            ("device_memory_total", gpu, 8000),
            ("device_memory_used", gpu, used),
            ("device_memory_free", gpu, 7900 - used),
            ("process_memory_used", f"{gpu},{owner}", used - 300),
            ("process_memory_used", f'{gpu},pid="other"', 100),
            ("host_memory_total", node, 64000),
            ("host_memory_available", node, 30000),
            ("process_host_memory", f"{node},{owner}", 900),
            ("process_host_memory_headroom", f"{node},{owner}", 124),
        ):
            yield f"gpumem_{name}_bytes{{{labels}}}", dict.fromkeys(GAP, mib * MIB)
        yield f"gpumem_simulated{{{node}}}", dict.fromkeys(GAP, int(cluster == "west"))
    for name, mib in (("USED", 600), ("FREE", 390), ("RESERVED", 10)):
        for labels, minutes in (
            # The exporter's pod is replaced halfway.
            ('UUID="GPU-d",instance="10.0.0.1",pod="dcgm-1",exported_pod="job"', range(20)),
            ('UUID="GPU-d",instance="10.0.0.2",pod="dcgm-2",exported_pod="job"', range(20, 40)),
            ('UUID="GPU-shared",pod="one"', MINUTES),
            ('UUID="GPU-shared",pod="two"', MINUTES),
            ('UUID="GPU-mig",GPU_I_ID="1"', MINUTES),
            ('UUID="GPU-mig",GPU_I_ID="2"', MINUTES),
            *((f'UUID="GPU-{n}",fleet="large"', MINUTES) for n in range(40)),
        ):
            yield (
                f'DCGM_FI_DEV_FB_{name}{{gpu="0",Hostname="n2",modelName="X",{labels}}}',
                dict.fromkeys(minutes, mib),
            )
    yield from shared_and_split_gpus()
    bare = 'cluster="bare",gpu="0"'  # with the UUID and most of the device's series dropped
    yield f"gpumem_device_memory_total_bytes{{{bare}}}", dict.fromkeys(MINUTES, 900 * MIB)
    yield f'gpumem_process_memory_used_bytes{{{bare},pid="5"}}', dict.fromkeys(MINUTES, 80 * MIB)
    node = 'cluster="gb10",instance="n4"'  # its GPU has no memory of its own
    gpu = f'{node},gpu="0",gpu_uuid="GPU-u"'
    yield f"gpumem_device_up{{{gpu}}}", dict.fromkeys(MINUTES, 1)
    yield f'gpumem_process_memory_used_bytes{{{gpu},pid="6"}}', dict.fromkeys(MINUTES, 70 * MIB)
    for name, mib in (("total", 128000), ("available", 50000)):
        yield f"gpumem_host_memory_{name}_bytes{{{node}}}", dict.fromkeys(MINUTES, mib * MIB)
    nvitop = 'hostname="n3",index="1",devicename="X",uuid="GPU-t"'
    for name, mib in (("total", 1000), ("used", 600), ("free", 390)):
        yield f"gpu_memory_{name}_MiB{{{nvitop}}}", dict.fromkeys(MINUTES, mib)
        yield f'nvidia_smi_memory_{name}_bytes{{uuid="s"}}', dict.fromkeys(MINUTES, mib * MIB)
    yield f'process_gpu_memory_MiB{{{nvitop},pid="9",username="bo"}}', dict.fromkeys(MINUTES, 550)
    yield (
        'nvidia_smi_compute_app_used_memory_bytes{uuid="s",pid="9",process_name="py"}',
        dict.fromkeys(MINUTES, 550 * MIB),
    )


def shared_and_split_gpus():
    # dcgm-exporter is upgraded to 4.9 halfway.
    for name, mib in (("USED", 600), ("FREE", 400)):
        yield f'DCGM_FI_DEV_FB_{name}{{UUID="GPU-new"}}', dict.fromkeys(range(20), mib)
        yield (
            f'DCGM_FI_DEV_FB_{name}_BYTES{{UUID="GPU-new"}}',
            dict.fromkeys(range(20, 40), mib * MIB),
        )
    yield 'DCGM_FI_DEV_FB_CAPACITY_BYTES{UUID="GPU-new"}', dict.fromkeys(range(20, 40), 1010 * MIB)
    for share, own in enumerate((100, 450)):
        pod = f'pod="p{share}",pod_uid="u{share}",vgpu="{share}",app="a{share}"'
        for uuid, used in (("GPU-repeated", 600), ("GPU-per-pod", own)):
            yield f'DCGM_FI_DEV_FB_USED{{UUID="{uuid}",{pod}}}', dict.fromkeys(MINUTES, used)
            yield f'DCGM_FI_DEV_FB_FREE{{UUID="{uuid}",{pod}}}', dict.fromkeys(MINUTES, 400)
    yield 'DCGM_FI_DEV_FB_USED{UUID="GPU-per-pod"}', dict.fromkeys(MINUTES, 600)
    instance = 'uuid="m",gpu_instance_id="3"'
    for name, mib in (
        ('memory_total_bytes{uuid="m"}', 80000),
        ('memory_used_bytes{uuid="m"}', 9000),
        (f"mig_memory_total_bytes{{{instance}}}", 10000),
        (f"mig_memory_used_bytes{{{instance}}}", 9000),
        (f'compute_app_used_memory_bytes{{{instance},compute_instance_id="0",pid="9"}}', 8000),
        ('compute_app_used_memory_bytes{uuid="m",pid="4"}', 500),
    ):
        yield f"nvidia_smi_{name}", dict.fromkeys(MINUTES, mib * MIB)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """It takes so few samples a query that a page of the large fleet must be split."""
    folder = backfill(tmp_path_factory.mktemp("prometheus"), series())
    with prometheus(folder, "--query.max-samples=500") as address:
        yield address


def read(url, exporter=None, selector="", step=60):
    summary = Summary()
    with closing(Prometheus(url)) as server:
        history = PrometheusHistory(server, selector, START, START + 3600, step)
        return list(history.moments(exporter, summary)), summary


def in_mib(sizes):
    return {labels: size / MIB for labels, size in sizes.items()}


def test_our_series_with_clusters_apart_and_gaps_left_empty(url):
    moments, summary = read(url)
    assert summary.simulated
    assert "dcgm-exporter" in summary.notes()[0]
    owner = (("pid", "7"), ("team", "red"), ("user", "ann"))
    for cluster, used in (("east", 3000), ("west", 5000)):
        own = [moment for moment in moments if ("cluster", cluster) in moment.memory]
        gpu, host = ([m for m in own if m.kind == kind] for kind in ("gpu", "host"))
        assert [m.time for m in gpu] == [m.time for m in host] == [START + 60 + 60 * n for n in GAP]
        assert in_mib(gpu[0].held_bytes) == {owner: used - 300, (): 200}
        assert (gpu[0].total_bytes, gpu[0].free_bytes) == (8000 * MIB, (7900 - used) * MIB)
        assert in_mib(host[0].held_bytes) == {owner: 900}
        assert in_mib(host[0].headroom_bytes) == {owner: 124}
        assert (host[0].total_bytes, host[0].free_bytes) == (64000 * MIB, 30000 * MIB)


def test_a_server_that_keeps_few_series_and_labels(url):
    moments, _ = read(url, selector='cluster="bare"')
    assert len(moments) == 40
    assert in_mib(moments[0].held_bytes) == {(("pid", "5"),): 80}
    assert (moments[0].total_bytes, moments[0].free_bytes) == (900 * MIB, None)


def test_a_gpu_with_no_memory_of_its_own_draws_on_the_nodes_ram(url):
    moments, summary = read(url, selector='cluster=~"gb10|east"')
    shared = [moment for moment in moments if moment.shares_ram]
    assert [dict(moment.memory)["gpu_uuid"] for moment in shared] == ["GPU-u"] * 40
    assert in_mib(shared[0].held_bytes) == {(("pid", "6"),): 70}
    assert (shared[0].total_bytes, shared[0].free_bytes) == (128000 * MIB, 50000 * MIB)
    assert summary.skipped == 0


def test_a_selector_narrows_it(url):
    moments, summary = read(url, selector='cluster="east"')
    assert {dict(moment.memory)["cluster"] for moment in moments} == {"east"}
    assert not summary.simulated
    with pytest.raises(UsageError, match=r"has no series.*--selector"):
        read(url, selector='cluster="north"')
    with pytest.raises(UsageError, match="It has those of gpumem-exporter"):
        read(url, "dcgm-exporter", 'cluster="east"')
    with pytest.raises(UsageError, match=r"HTTP 400.*regexp"):
        read(url, selector='cluster=~"("')


@pytest.mark.parametrize(
    ("exporter", "memory", "owner"),
    [
        ("nvitop-exporter", {"gpu": "1", "gpu_uuid": "GPU-t", "instance": "n3"}, {"user": "bo"}),
        ("nvidia_gpu_exporter", {"gpu_uuid": "GPU-s"}, {"command": "py"}),
    ],
)
def test_other_exporters_that_list_processes(url, exporter, memory, owner):
    moments, _ = read(url, exporter, 'uuid!="m"')
    assert len(moments) == 40
    assert dict(moments[0].memory) == memory
    assert in_mib(moments[0].held_bytes) == {
        tuple(sorted((owner | {"pid": "9"}).items())): 550,
        (): 50,
    }
    assert (moments[0].total_bytes, moments[0].free_bytes) == (1000 * MIB, 390 * MIB)


def test_dcgm_in_pages_that_the_server_accepts(url):
    by_memory = {}
    for moment in read(url, "dcgm-exporter", 'Hostname="n2"')[0]:
        by_memory.setdefault(moment.memory, []).append(moment)
    assert len(by_memory) == 44
    for memory, moments in by_memory.items():
        assert [moment.time for moment in moments] == [START + 60 + 60 * n for n in MINUTES]
        assert dict(memory)["instance"] == "n2"
        owner = (("pod", "job"),) if ("gpu_uuid", "GPU-d") in memory else ()
        for moment in moments:
            assert (in_mib(moment.held_bytes), moment.total_bytes) == ({owner: 600}, 1000 * MIB)


def test_dcgm_series_in_bytes_continue_those_in_mib(url):
    moments, _ = read(url, "dcgm-exporter", 'UUID="GPU-new"')
    assert [in_mib(moment.held_bytes) for moment in moments] == [{(): 600}] * 40
    assert [moment.total_bytes / MIB for moment in moments] == [1000] * 20 + [1010] * 20


def test_dcgm_shares_are_one_gpu_and_only_a_pods_own_figure_is_charged_to_it(url):
    moments, _ = read(url, "dcgm-exporter", 'UUID="GPU-repeated"')
    assert [in_mib(moment.held_bytes) for moment in moments] == [{(): 600}] * 40
    moments, _ = read(url, "dcgm-exporter", 'UUID="GPU-per-pod"')
    first, second = ((("pod", f"p{n}"), ("pod_uid", f"u{n}")) for n in range(2))
    assert [in_mib(m.held_bytes) for m in moments] == [{first: 100, second: 450, (): 50}] * 40
    assert moments[0].total_bytes == 1000 * MIB


def test_under_mig_a_process_grows_into_its_instance(url):
    moments, summary = read(url, "nvidia_gpu_exporter", 'uuid="m"')
    assert {moment.memory for moment in moments} == {(("gpu_uuid", "GPU-m"), ("mig_instance", "3"))}
    assert in_mib(moments[0].held_bytes) == {(("pid", "9"),): 8000, (): 1000}
    assert moments[0].free_bytes == 1000 * MIB
    assert "no MIG instance" in summary.notes()[0]


def test_more_steps_than_one_query_may_have(url):
    moments, _ = read(url, "nvitop-exporter", step=0.25)
    assert len(moments) == 40
