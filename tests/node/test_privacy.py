"""The open port serves no argument and no folder name, wherever the exporter read them."""

from types import SimpleNamespace

import pytest

from gpumem_exporter.analysis.growth.history import Past
from gpumem_exporter.model.hardware import Failure
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.snapshot import Holding, Owner, Process, ProcessInfo, SourceStatus
from gpumem_exporter.node.monitor import Monitor
from gpumem_exporter.render import metrics, node_json, node_page
from tests.support.snapshots import LEAK, POOL, holding_alone
from tests.support.tools import eventually

PATHS = ("/metrics", "/api/v1/node", "/")


def set_title(process, title):
    """As setproctitle does: overwrite the arguments, and copy the start into the kernel's name."""
    start, end = process.do("open('/proc/self/stat').read().split()[47:49]")
    process.do(f"ctypes.memset({start}, 0, {end} - {start}), rename({title!r})")
    process.do(f"ctypes.memmove({start}, {title!r}, {len(title)})")


def test_no_title_or_job_name_gives_an_argument_or_folder_away(driver, serve, puppet):
    titles = {b"db -psecret": "db", b"/secret-folder-of-ours/train --key secret": "train"}
    commands = {}
    for title, command in titles.items():
        process = puppet()
        set_title(process, title)
        commands[process.pid] = command
    job = puppet("--key=secret", env={"LSB_JOBID": "7", "LSB_JOBNAME": "secret/go.sh -p secret"})
    for pid in (*commands, job.pid):
        driver.charge(pid, 100)
    exporter = serve()
    scrape = exporter.until(lambda scrape: scrape.find("process_memory_used_bytes", pid=job.pid))
    assert {pid: scrape.owner(pid)["command"] for pid in commands} == commands
    assert scrape.owner(job.pid)["job_name"] == "go.sh"
    assert [path for path in PATHS if "secret" in exporter.get(path)] == []


def test_a_folder_in_an_error_is_logged_but_not_served(serve, tmp_path):
    (tmp_path / "secret").write_text("a file, where the state file's folder should be")
    exporter = serve(f"--state.file={tmp_path}/secret/state.json")
    eventually(lambda: "state.json" in exporter.get("/api/v1/node"))
    assert "secret/state.json" in exporter.log()
    assert [path for path in PATHS if "secret" in exporter.get(path)] == []


@pytest.mark.parametrize(
    "render", [metrics.render, node_json.render, lambda snapshot: node_page.render(snapshot, "a")]
)
def test_sites_units_and_messages_are_served_without_folders(render):
    pool = POOL._replace(sites=(Site("/home/secret/train.py", 41, growth_bytes=1),))
    process = Process(Owner(7), ProcessInfo(1, systemd_unit="train@secret.service"))
    snapshot = holding_alone(process, Holding(7, 2**30, outlook=LEAK, pools=(pool,)))._replace(
        failure=Failure("error", "can't load /opt/secret/libnvidia-ml.so"),
        sources=(SourceStatus("kubernetes", 0, "https://me:secret@api/secret: refused"),),
    )
    leaks = SimpleNamespace(past=lambda *_: Past([], []))
    served = Monitor(SimpleNamespace(snapshot=lambda _: snapshot, leaks=leaks), 10).snapshot()
    assert "secret" in render(snapshot)
    assert "secret" not in render(served)
    assert all(name in render(served) for name in ("train.py", "train@.service"))
