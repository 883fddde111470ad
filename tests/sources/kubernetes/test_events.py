"""Events are written once, within limits, and say nothing of other tenants."""

import pytest

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.pod_events import PodEvent
from gpumem_exporter.model.snapshot import Death, Holding, Leak, Owner, Process, Tenant
from gpumem_exporter.render.pod_events import find_events
from gpumem_exporter.sources.kubernetes.events import EventWriter
from gpumem_exporter.sources.kubernetes.pod_watch import PodWatcher
from tests.support.pod_api import pod_api
from tests.support.snapshots import CARD, holding_alone


@pytest.fixture
def api():
    with pod_api([]) as server:
        yield server


@pytest.fixture
def writer(api, tmp_path):
    (token := tmp_path / "token").write_text(api.token)
    url = f"http://127.0.0.1:{api.server_port}"
    config = KubernetesConfig(node_name="node", api_server=url, token_file=token)
    return lambda events: EventWriter(PodWatcher(config), lambda: events)


def event(pod="web", reason="GPUMemoryLeak", identity=0):
    return PodEvent("ml", pod, reason, str(identity), "text")


def test_an_event_is_written_once_also_across_a_restart_and_again_once_dropped(api, writer):
    first = writer([event()])
    first.send_due(0), first.send_due(60), writer([event()]).send_due(120)
    assert (len(api.requests), len(api.created)) == (2, 1)
    api.created.clear()
    first.send_due(3600)
    assert len(api.created) == 1


def test_a_pod_and_a_node_are_limited_and_a_leak_does_not_crowd_out_its_end(api, writer):
    ranks = [event(identity=rank) for rank in range(64)]
    writer([*ranks, event(reason="GPUOutOfMemory"), *map(event, map(str, range(200)))]).send_due(0)
    web = [each["reason"] for name, each in api.created.items() if name.startswith("web.")]
    assert (web, len(api.created)) == (5 * ["GPUMemoryLeak"] + ["GPUOutOfMemory"], 100)


@pytest.mark.parametrize(("status", "said"), [(403, "`create` on events"), (500, "HTTP 500")])
def test_a_failure_is_said_once_and_tried_again_later(api, writer, caplog, status, said):
    api.status, failing = status, writer([event()])
    for second in (0, 5, 1000):
        failing.send_due(second)
    assert (len(api.requests), caplog.text.count(said)) == (2, 1)
    api.status = 200
    failing.send_due(2000)
    assert len(api.created) == 1


def test_no_event_names_a_neighbour_or_is_about_a_process_outside_pods():
    owner = Owner(7, "python", "1000", "ml", "web")
    process, other = Process(owner), Process(Owner(8, "secret.py", "eve"))
    snapshot = holding_alone(process, Holding(7, 9), Holding(8, 9))
    leaks = [Leak("gpu", CARD, Tenant.of(p, 9), 1, 3700, "", False, 1) for p in (process, other)]
    death = Death(1, CARD, owner, 9, "neighbour", "secret.py of eve held it.", "Move it.", True)
    snapshot = snapshot._replace(processes={7: process, 8: other}, leaks=leaks, deaths=(death,))
    ended, leaking = (each.message for each in find_events(snapshot._replace(time=2)))
    assert leaking.endswith("GPU 0: out of memory in 1h 1m.")
    assert ended.endswith("Other processes held what it needed. Move it.")
