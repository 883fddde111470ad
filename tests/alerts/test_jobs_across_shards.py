"""Two simulated jobs that span two real Prometheus shards, one of which restarts meanwhile."""

import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpumem_exporter.render import metrics
from tests.alerts.cluster import ASLEEP, TRANSFORMER, WAITING_KERNEL, Exporter, Gpu, given, rank
from tests.support.stack import Stack, alertmanager, prometheus
from tests.support.tools import eventually

pytestmark = pytest.mark.long

SPEED = 60
ROUTE_SPEED = 10  # slower, since the shards start some seconds apart
ONSET, RESTART = 50, 95
SMALL, HUNG = {"user": "ann", "job_id": "4411"}, {"user": "bo", "job_id": "77"}
UNUSED = {"gpu-1": 1, "gpu-2": 2}


def first_node(minute):
    return [
        rank(1, SMALL, TRANSFORMER, given=[given(SMALL)]),
        Gpu([], [given(SMALL)], ASLEEP),
        rank(2, HUNG, TRANSFORMER if minute < ONSET else WAITING_KERNEL, given=[given(HUNG)]),
    ]


def second_node(minute):
    return [
        *[Gpu([], [given(SMALL)], ASLEEP)] * 2,
        rank(3, HUNG, TRANSFORMER if minute < ONSET else ASLEEP, given=[given(HUNG)]),
    ]


@contextmanager
def serving(exporter, minute):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(metrics.render(exporter.snapshot(minute(), time.time())).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """What was notified, and each node's shard."""
    folder, began = tmp_path_factory.mktemp("shards"), time.monotonic()

    def minute():
        return (time.monotonic() - began) * SPEED / 60

    with alertmanager(folder, ROUTE_SPEED) as received, ExitStack() as servers:
        nodes = {
            name: servers.enter_context(serving(Exporter(name, node, SPEED), minute))
            for name, node in {"gpu-1": first_node, "gpu-2": second_node}.items()
        }
        shards = [Stack(SPEED), Stack(SPEED)]

        def start(number):
            (data := folder / f"shard-{number}").mkdir(exist_ok=True)
            running = servers.enter_context(ExitStack())
            started = prometheus(nodes, data, SPEED, received.alertmanager, number, shards=2)
            shards[number].prometheus = running.enter_context(started)
            return running

        restarts, _ = start(0), start(1)
        eventually(lambda: minute() > RESTART, timeout=2 * RESTART * 60 / SPEED)
        restarts.close()
        time.sleep(10 * 60 / SPEED)
        start(0)
        eventually(lambda: len(received.messages) >= 2, timeout=120)
        yield received, {"gpu-2": shards[0], "gpu-1": shards[1]}


def test_each_job_is_one_ticket_with_its_true_count(played):
    received, shards = played
    assert shards["gpu-2"].query('ALERTS{alertname="GPUIdleHolder"}'), "it can't see the stall"
    stalled, unused = (each["title"] for each in received.messages)
    assert stalled == "Job 77 of bo has stalled"
    assert unused.startswith("Job 4411 of ann has used ")
    assert unused.endswith(" (3 GPUs unused in all)")


def test_each_shard_counts_the_minutes_that_it_saw_and_no_others(played):
    counted = {}
    for node, shard in played[1].items():
        unused = 'sum(sum_over_time(owner:gpumem_gpus:by_state{state="unused"}[1d]))'
        minutes = "sum(count_over_time(instance:gpumem_waste:counted[1d]))"
        ((_, gpus),) = shard.query(f"{unused} / {minutes}")
        assert gpus == pytest.approx(UNUSED[node], rel=0.02)
        ((_, counted[node]),) = shard.query(minutes)
    assert 100 < counted["gpu-2"] < counted["gpu-1"] - 5


def test_no_rule_failed(played):
    for shard in played[1].values():
        rules = [rule for group in shard.api("rules")["groups"] for rule in group["rules"]]
        assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
