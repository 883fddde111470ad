"""Too few threads, too many readers, and a pattern that would take for ever."""

import hashlib
import json
import math
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import example, given, reject
from hypothesis import strategies as st

from gpumem_exporter.node.watchlist import _with_time_limit
from gpumem_exporter.sources.host import blocking
from gpumem_exporter.sources.host.blocking import TimeLimitedReader
from gpumem_exporter.web.rendering import SharedRenderer
from gpumem_exporter.web.server import MAX_UNSENT_BYTES, Connections
from tests.support.standin import MIB
from tests.support.tools import eventually, running

# While the file in the first argument exists, new threads fail as they do at a limit on tasks.
# Root, who runs CI, is exempt from the real limit.
SHORT_OF_THREADS = """
import os, sys, threading
from gpumem_exporter.cli import main
shortage, real_start = sys.argv.pop(1), threading.Thread.start
def start(thread):
    if os.path.exists(shortage):
        raise RuntimeError("can't start new thread")
    real_start(thread)
threading.Thread.start = start
sys.exit(main())
"""


@pytest.mark.long
def test_the_exporter_keeps_serving_when_no_thread_can_start(driver, serve, puppet, tmp_path):
    exporter = serve(command=[sys.executable, "-c", SHORT_OF_THREADS, tmp_path / "shortage"])
    exporter.until(lambda scrape: scrape.value("up"))
    (tmp_path / "shortage").touch()
    driver.charge(pid := puppet().pid, 100)
    with socket.create_connection(("127.0.0.1", exporter.port)):  # one that never asks
        scrape = exporter.scrape()
    assert scrape.value("process_memory_used_bytes", pid=pid) == 100 * MIB
    assert scrape.owner(pid)["command"].startswith("python")


def test_with_no_thread_and_a_blocked_read_the_rest_is_unknown(monkeypatch):
    release = threading.Event()
    reader = TimeLimitedReader(lambda key: key or release.wait(), timeout=0.05)
    assert reader([0]) == {}

    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert reader([1]) == {}
    release.set()
    eventually(lambda: reader([1]) == {1: 1})


def compute(seconds):
    """Uses that much CPU time, mostly outside the interpreter's lock, as a read of /proc does."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(bytes(2**16))


@pytest.mark.long
def test_a_read_that_only_waits_for_a_processor_gets_longer(monkeypatch):
    monkeypatch.setattr(blocking, "_MAX_STARVED_SECONDS", math.inf)
    core = {min(os.sched_getaffinity(0))}

    def read_behind_a_busy_process(key):
        os.sched_setaffinity(0, core)  # both calls change only this thread
        os.nice(19)
        compute(0.02)
        return key

    busy = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with running(busy, stdout=subprocess.PIPE) as hog:
        os.sched_setaffinity(hog.pid, core)
        hog.stdout.readline()
        assert TimeLimitedReader(read_behind_a_busy_process)([1]) == {1: 1}


def test_a_read_that_computes_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(blocking, "_MAX_STARVED_SECONDS", math.inf)
    release = threading.Event()

    def read(key):
        while not key and not release.is_set():
            compute(0.001)
        return key

    reader = TimeLimitedReader(read)
    try:
        assert 0 not in reader([0])
        assert reader.stuck() == {0}
    finally:
        release.set()


@pytest.mark.parametrize(("shared", "hung_up"), [(True, 0), (False, 6)])
def test_unsent_answers_are_bounded_and_the_slowest_readers_go(shared, hung_up):
    connections, body, clients = Connections(), bytes(MAX_UNSENT_BYTES // 2), []
    with ExitStack() as stack:
        for _ in range(8):
            ours, client = map(stack.enter_context, socket.socketpair())
            stack.enter_context(connections.sending(ours, body if shared else bytes(len(body))))
            clients.append(client)
        assert select.select(clients, [], [], 0)[0] == clients[:hung_up]


def test_a_small_answer_does_not_cut_a_large_one_short():
    connections, (ours, client), other = Connections(), socket.socketpair(), socket.socket()
    with ours, client, other, connections.sending(ours, bytes(MAX_UNSENT_BYTES + 1)):
        with connections.sending(other, b"Healthy."):
            ours.sendall(b"still open")
        assert client.recv(100) == b"still open"


def test_a_crowd_of_requests_shares_one_rendering_of_the_newest_snapshot():
    bodies, rendered, go_on = SharedRenderer(), [], threading.Event()

    def render(snapshot):
        rendered.append(snapshot)
        go_on.wait()
        return snapshot

    with ThreadPoolExecutor(9) as pool:
        answers = []
        for number in range(9):
            answers.append(pool.submit(bodies.get, number, "text", render))
            eventually(lambda: rendered and bodies._waiting == len(answers), interval=0.001)
        go_on.set()
    assert ([answer.result() for answer in answers], rendered) == ([0, *[8] * 8], [0, 8])
    assert bodies.get(9, "text", render) == 9


@pytest.mark.parametrize(
    ("pattern", "argument"),
    [(".*python.*serve.*", "some-library.jar:" * 6000), (" (a|aa)+$", "a" * 200 + "b")],
    ids=["long line", "exponential"],
)
def test_no_pattern_stalls_a_scrape_or_hides_other_matches(pattern, argument, serve, puppet):
    bystander, wanted = puppet(argument).pid, puppet("my-own-marker").pid
    exporter = serve(config=json.dumps({"processes": {"watch": [pattern, "my-own-marke[r]$"]}}))
    scrape = exporter.until(lambda scrape: scrape.find("process_host_memory_bytes", pid=wanted))
    assert not scrape.find("process_host_memory_bytes", pid=bystander)
    assert scrape.value("source_duration_seconds", source="proc") < 5
    if "aa" in pattern:
        eventually(lambda: exporter.scrape() and "takes too long" in exporter.log())


PIECES = [*"ab.*+?|()^$ {}", "[ab]", "[^a]", "{2}", "{,2}", "{e}", "{i}", r"\b", r"\{", r"\1"]
PIECES += ["(?=a)", "(?<!b)", "(?i:A)", r"\N{LATIN SMALL LETTER A}", r"\\", r"\d", "[{e}]"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.text("ab {e}\\", max_size=8))
@example("a{e}", "b")
def test_a_pattern_means_what_it_does_to_pythons_re(text, line):
    try:
        pattern = re.compile(text)
    except re.error:
        reject()
    assert bool(_with_time_limit(pattern).search(line)) == bool(pattern.search(line))
