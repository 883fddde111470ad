"""Light servers are not idle, and a notebook left alone is. It needs torchvision and ipykernel.

It may run beside other GPU programs. With GPUMEM_RECORD_THREADS=FILE it first runs without the
trainer too, and writes each thread's figures for every second. That takes a minute more.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from jupyter_client.manager import start_new_kernel

from gpumem_exporter.node.cpu_activity import SAMPLE_SECONDS
from gpumem_exporter.sources.host.procfs import cpu_use
from tests.support.exporter import environment, serving
from tests.support.tools import HTTP, ROOT, running

PROGRAM = Path(__file__).with_name("light_programs.py")
PROBE = {"PYTHONPATH": str(ROOT / "exporter/gpumem_exporter/probe/startup")}
# Each has its arguments, and for a server a path and the seconds between requests for it.
LIGHT = {
    "http, every 1 s": (["http"], "/infer", 1),
    "http, every 5 s": (["http"], "/infer", 5),
    "http, every 20 s": (["http"], "/infer", 20),
    "a thread a request, every 20 s": (["threading"], "/infer", 20),
    "asyncio, every 20 s": (["asyncio"], "/infer", 20),
    "a polling batcher, every 20 s": (["batcher", "20"],),
    "a loop, every 20 s": (["loop", "20"],),
    "probed, every 20 s": (["loop", "20"],),
}
IDLE = {
    "asleep": (["sleep", "9999"],),
    "wakes each second": (["sleep", "1"],),
    "probed, asleep": (["sleep", "9999"],),
}
EITHER = {
    "one small layer, every 20 s": (["tiny", "20"],),
    "health checks only": (["http"], "/health", 10),
}
HOLD = "import torch; held = torch.ones(500 << 20, dtype=torch.uint8, device='cuda'); held[0]"
TRAINER = """
import sys, torch, torchvision
model, batch = torchvision.models.resnet50().cuda(), torch.zeros(128, 3, 224, 224).cuda()
model(batch).sum().backward()
sys.stdin.readline()
while True:
    model(batch).sum().backward()
"""
# The first look only sets a mark, and would come after a minute. All else is as shipped.
EXPORTER = """
import sys
from gpumem_exporter.cli import main
from gpumem_exporter.node import cpu_activity as threads
threads.SAMPLE_SECONDS = 22
sys.exit(main())
"""


def start_all(stack):
    """The PIDs and the ports, by name."""
    programs = {}
    for name, (arguments, *_) in (LIGHT | IDLE | EITHER).items():
        env = environment(PROBE if name.startswith("probed") else None)
        command = [sys.executable, PROGRAM, *arguments]
        programs[name] = stack.enter_context(running(command, env=env, stdout=subprocess.PIPE))
    manager, client = start_new_kernel()
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(client.stop_channels)
    assert client.execute_interactive(HOLD, timeout=90)["content"]["status"] == "ok"
    ports = {name: int(program.stdout.readline()) for name, program in programs.items()}
    pids = {name: program.pid for name, program in programs.items()}
    return pids | {"Jupyter kernel": manager.provisioner.pid}, ports


def watch(exporter, pids, ports, seconds):
    """Sends the requests. Returns what each second showed."""
    began, looks = time.monotonic(), []
    for second in range(seconds + 1):
        time.sleep(max(0, began + second - time.monotonic()))
        looks.append({name: cpu_use(pid, None) for name, pid in pids.items()})
        for name, (_, *request) in (LIGHT | EITHER).items():
            if request and second % request[1] == 0:
                HTTP.open(f"http://127.0.0.1:{ports[name]}{request[0]}", timeout=20).close()
        if second % 2 == 0:
            exporter.get("/metrics")
    report = json.loads(exporter.get("/api/v1/node"))
    rows = {row["pid"]: row for gpu in report["gpus"] for row in gpu["processes"]}
    for name, pid in pids.items():
        figures = {key: rows[pid][f"{key}_seconds"] for key in ("active", "quiet", "still")}
        print(f"{name}: {rows[pid]['detail']}; {figures}")
        before, after = looks[0][name].threads, looks[-1][name].threads
        for tid, thread in after.items():
            if tid in before and (runs := thread.runs - before[tid].runs):
                spent = 1000 * (thread.seconds - before[tid].seconds)
                print(f"    {thread.name}: {runs} runs, {spent:.1f} ms")
    return looks, {name: rows[pid] for name, pid in pids.items()}


def test_light_servers_show_life_beside_a_trainer_and_a_notebook_shows_none(tmp_path):
    record, phases = os.environ.get("GPUMEM_RECORD_THREADS"), {}
    with ExitStack() as stack:
        command = [sys.executable, "-c", TRAINER]
        trainer = stack.enter_context(running(command, stdin=subprocess.PIPE, bufsize=0))
        pids, ports = start_all(stack)
        time.sleep(3)
        command = [sys.executable, "-c", EXPORTER]
        exporter = stack.enter_context(serving(tmp_path, command=command))
        if record:
            phases["alone"] = watch(exporter, pids, ports, SAMPLE_SECONDS + 2)
        trainer.stdin.write(b"\n")
        phases["beside a trainer"] = watch(
            exporter, pids, ports, SAMPLE_SECONDS + 2 if record else 50
        )
        if record:
            Path(record).write_text(json.dumps({name: it[0] for name, it in phases.items()}))
        assert exporter.scrape().value("process_active_seconds_total", pid=trainer.pid) > 20
    # The phase without a trainer is too short for this. CI judges its recording, at the true pace.
    _, rows = phases["beside a trainer"]
    assert [name for name in LIGHT if rows[name]["still_seconds"] > 30] == []
    assert [name for name in (*IDLE, "Jupyter kernel") if rows[name]["still_seconds"] < 45] == []
    assert rows["probed, every 20 s"]["verdict"] == "active"
