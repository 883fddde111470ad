"""Pods with several programs or a hub's user, memory left on another GPU, and MPS's limit."""

import pytest

from gpumem_exporter.analysis.verdicts.holders import judge
from gpumem_exporter.commands.demo.processes import RESEARCH, in_session
from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.hardware import Card
from gpumem_exporter.render import metrics
from gpumem_exporter.sources.host.mps import LIMIT_VARIABLE, mps_quota, parse_limits
from gpumem_exporter.sources.kubernetes.pods import parse_pod, pod_owner
from tests.support.exporter import Scrape
from tests.support.pod_api import pod
from tests.support.ram_node import GIB, MIB, trainer
from tests.support.scripted import Script, ScriptedNode

ALONE = in_session(RESEARCH)


def rows(snapshot, gpu=5):
    return {row.holding.pid: row for row in judge(snapshot)[gpu].rows}


@pytest.mark.parametrize(
    ("programs", "parent", "ends_the_pod"),
    [
        (("ray::IDLE", "ray::Trainer"), 0, False),
        (("embed.py", "serve.py"), 0, False),
        (("VLLM::Worker_TP0", "VLLM::Worker_TP1"), 0, True),
        (("tritonserver", "triton_python_backend_stub"), 501, True),
    ],
)
def test_the_advice_spares_a_pods_other_programs(programs, parent, ends_the_pod):
    first = trainer(program=programs[0], container_pid=40)
    second = trainer(pid=502, program=programs[1], container_pid=41, parent=parent)
    command = rows(ScriptedNode(Script([first, second])).play_until(1))[501].free_command
    assert ("delete pod" in command) == ends_the_pod
    assert command.endswith("-c main -- sh -c 'kill 40'") != ends_the_pod


@pytest.mark.parametrize(("labels", "user"), [((), "ann@lab"), ((("owner", "user"),), "bo")])
def test_a_hubs_user_is_named_unless_the_config_names_another(labels, user):
    hub = {"hub.jupyter.org/username": "ann@lab"}
    manifest = pod("jupyter-ann", annotations=hub, labels={"owner": "bo"})
    assert pod_owner(parse_pod(manifest, KubernetesConfig(pod_labels=labels))).user == user


@pytest.mark.parametrize(
    ("mib", "client_ends", "is_idle"), [(50000, 10, True), (500, 10, False), (20000, 999, False)]
)
def test_memory_kept_for_a_dead_client_is_idle(mib, client_ends, is_idle):
    server = trainer(ALONE, gpus=(4, 5), gpu_mib=lambda age: mib)
    client = trainer(ALONE, pid=502, end=client_ends)
    snapshot = ScriptedNode(Script([server, client], spare=[(5, 501)])).play_until(80)
    idle = Scrape(metrics.render(snapshot)).find("process_state_since_seconds", state="idle")
    assert [(each.labels["pid"], each.labels["gpu"]) for each in idle] == [("501", "5")] * is_idle
    assert bool(rows(snapshot)[501].free_command) != is_idle


@pytest.mark.parametrize("is_client", [True, False])
def test_time_left_counts_to_each_mps_clients_own_limit(is_client):
    def as_clients(minute, reading):
        contexts = (each._replace(shares_activity=is_client) for each in reading.contexts)
        return reading._replace(contexts=tuple(contexts))

    limited = ALONE._replace(environment=((LIMIT_VARIABLE, "0=5000M"),))
    leaking = trainer(limited, gpu_mib=lambda age: 1500 + 35 * age)
    snapshot = ScriptedNode(
        Script([leaking, trainer(limited, pid=502)], edit=as_clients)
    ).play_until(93)
    left = [leak.seconds_left for leak in snapshot.leaks if leak.is_confirmed]
    assert left == [pytest.approx(420, rel=0.2)] * is_client


def test_an_mps_limit_is_read_from_a_real_process(driver, serve, puppet):
    driver.charge(puppet(env={LIMIT_VARIABLE: "0=2G"}).pid, 100, lists="M")
    serve().until(lambda scrape: scrape.value("process_memory_quota_bytes") == 2 * GIB)


@pytest.mark.parametrize(
    ("text", "gpus", "size"),
    [
        ("0=1G, 1=1024MB", 2, GIB),
        ("GPU-0=512m,GPU-1=1G", 1, 512 * MIB),
        ("0=1G,1=2G", 1, None),
        ("0=1G", 2, None),
        ("1G", 1, None),
    ],
)
def test_an_mps_limit_counts_only_where_it_is_plain(text, gpus, size):
    cards = [Card(gpu, f"GPU-{gpu}abc") for gpu in range(gpus)]
    quota = mps_quota(parse_limits({LIMIT_VARIABLE: text}), cards)
    assert (quota and quota.bytes) == size
