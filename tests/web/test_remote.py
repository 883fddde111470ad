"""What `who` takes from a listener. Those of other users are in tests/e2e/test_slurm.py."""

import os
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from gpumem_exporter.analysis.merge import same_node, unverified
from gpumem_exporter.analysis.verdicts.holders import judge, judge_host_ram
from gpumem_exporter.render import node_json as report
from gpumem_exporter.render import who_table
from gpumem_exporter.sources.host.listeners import is_trusted, listeners
from gpumem_exporter.web.remote import ask_exporter
from tests.support.exporter import serving
from tests.support.tools import free_port


@contextmanager
def answering(*pieces):
    def answer():
        with suppress(OSError), server.accept()[0] as connection:
            connection.recv(4096)
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_ports_owner_is_found():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert listeners(port) == {(os.geteuid(), os.fstat(server.fileno()).st_ino)}
    assert not listeners(port)


def test_only_named_accounts_are_trusted(monkeypatch):
    assert [is_trusted(uid) for uid in (0, os.geteuid(), 61999)] == [True, True, False]
    monkeypatch.setenv("GPUMEM_EXPORTER_USER", "61999")
    assert is_trusted(61999)
    monkeypatch.setenv("GPUMEM_EXPORTER_USER", "no-such-account")
    assert not is_trusted(61999)


@pytest.mark.long
def test_no_advice_is_built_from_an_unverified_reply(tmp_path):
    with serving(tmp_path, "demo") as demo:
        served, _ = ask_exporter(demo.url, 30)

    def advice(snapshot):
        rows = [row for gpu in judge(snapshot) for row in gpu.rows] + judge_host_ram(snapshot)
        return {row.free_command for row in rows}

    not_verified = unverified(served, "a stranger")
    assert any("kill" in command for command in advice(served))
    assert (
        advice(not_verified) == advice(report.parse(report.render(not_verified).encode())) == {""}
    )
    assert "can't be verified (a stranger)" in who_table.render(not_verified)
    assert not unverified(served._replace(deaths=("any",)), "a stranger").deaths
    assert (same_node(served, served), same_node(served, not_verified)) == (True, False)


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([f"HTTP/1.0 302 Found\r\nLocation: http://127.0.0.1:{free_port()}\r\n\r\n"], "status 302"),
        (["HTTP/1.0 200 OK\r\n\r\n", *" " * 100], "timed out"),
        (["HTTP/1.0 200 OK\r\n\r\n" + "[" * 200_000], "recursion"),
    ],
    ids=["redirect", "endless", "nested"],
)
def test_an_odd_reply_is_only_a_reason(pieces, cause):
    with answering(*map(str.encode, pieces)) as address:
        served, why_not = ask_exporter(address, 2)
    assert (served, cause in why_not) == (None, True), why_not
