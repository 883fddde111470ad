import json
import os
import signal
import socket

import pytest

from gpumem_exporter import __version__
from tests.support.exporter import run, serving
from tests.support.standin import MIB, NOT_LOADED
from tests.support.tools import free_port


def rows(result):
    return {
        row["pid"]: row for gpu in json.loads(result.stdout)["gpus"] for row in gpu["processes"]
    }


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)


def test_version_and_help():
    assert run("--version").stdout == f"gpumem-exporter {__version__}\n"
    text = run("--help").stdout
    assert all(word in text for word in ("demo", "who", "check", "--web.listen-address", ":19835"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--web.listen-address", "9100"], "is not HOST:PORT"),
        (["--config.file", "/no/such.yaml"], "/no/such.yaml: No such file"),
        (["--path.passwd", "/no/such"], "/no/such is not a file"),
        (["demo", "--speed", "nan"], "no number from 1"),
        (["--config.file", "any.yaml", "demo"], "the demo reads no --config.file"),
        (["who", "--url", "https://a:secret@127.0.0.1:1"], "--url 127.0.0.1:1: a login in"),
        (["check", "--gpus", ""], "no GPU is named"),
    ],
)
def test_bad_flags_name_the_cause(arguments, cause):
    result = run(*arguments)
    assert (result.returncode, cause in result.stderr) == (2, True), result


@pytest.mark.long
def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run("demo", "--web.listen-address", address)
    assert result.returncode == 2
    assert f"{address}: Address already in use" in result.stderr


@pytest.mark.long
def test_who_works_with_no_server(driver, puppet):
    busy, stopped = puppet().pid, puppet().pid
    stop(stopped)
    driver.charge(busy, 40000, percent=90)
    driver.charge(stopped, 25081, device=1)
    found = rows(run("who", "--json", env=driver.environment))
    assert (found[busy]["verdict"], found[busy]["used_bytes"]) == ("active", 40000 * MIB)
    assert found[stopped]["verdict"] == "stopped"
    table = run("who", env=driver.environment)
    [line] = [line for line in table.stdout.splitlines() if f"kill -CONT {stopped}" in line]
    assert "24.5 GiB  [###.......]" in line
    assert "growth and idleness are unknown" in table.stderr


@pytest.mark.long
def test_who_adds_what_only_the_exporter_remembers(driver, serve, puppet):
    child = puppet()
    child.do("rename(b'remembered')")
    driver.charge(child.pid, 100)
    exporter = serve(config="orphans: {grace_seconds: 0}")
    exporter.scrape()
    child.kill()
    exporter.until(lambda scrape: scrape.orphan_reason(child.pid))
    assert rows(run("who", "--json", env=driver.environment))[child.pid]["command"] == ""
    row = rows(run("who", "--json", "--url", exporter.url, env=driver.environment))[child.pid]
    assert (row["command"], row["orphan_reason"]) == ("remembered", "owner_dead")


@pytest.mark.long
def test_who_shows_another_nodes_exporter_as_it_is(driver, tmp_path):
    with serving(tmp_path, "demo") as demo:
        table = run("who", "--url", f"{demo.url}/metrics", env=driver.environment).stdout
    assert table.startswith("SIMULATED")
    assert "Stand-in" not in table


def test_who_says_why_it_cannot_answer(driver):
    absent = run("who", "--url", f"127.0.0.1:{free_port()}", env=driver.environment)
    assert (absent.returncode, "Connection refused" in absent.stderr) == (2, True)
    driver.fault("nvmlInit", "error", NOT_LOADED)
    assert "kernel module is not loaded" in run("who", env=driver.environment).stdout
