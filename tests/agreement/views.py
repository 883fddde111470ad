"""What each view says of a node at one minute, read from its output as claims that can be compared.

To add a view, write a function that yields claims, and list the kinds that it can make in `@view`.
"""

import html
import json
import re
from typing import NamedTuple
from unittest.mock import patch

from gpumem_exporter.model.units import clock, duration
from gpumem_exporter.render import node_json, node_page, who_table
from tests.dashboards.grafana import View
from tests.dashboards.history import epoch, fired
from tests.support.exporter import run

RAM = "RAM"
STATES = ("orphaned", "stopped", "idle", "stalled")
KINDS = (*STATES, "leak", "time left", "spare", "unused", "xid", "lost", "out of memory", "name")
VIEWS = {}
_WORDS = {
    "orphaned": "orphan: ",
    "stopped": "stopped",
    "idle": "idle for ",
    "stalled": "stalled: ",
    "leak": "leak[:,] ",
    "spare": "unused: ",
}


class Claim(NamedTuple):
    kind: str
    gpu: str
    pid: str = ""
    value: str = ""


def view(*kinds):
    def register(read):
        VIEWS[read.__name__] = (read, set(kinds))
        return read

    return register


def _all_but(*kinds):
    return set(KINDS) - set(kinds)


def _of_a_verdict(gpu, pid, program, words):
    yield Claim("name", gpu, pid, program)
    yield from (Claim(kind, gpu, pid) for kind, said in _WORDS.items() if re.search(said, words))
    yield from (Claim("time left", gpu, pid, left) for left in re.findall(r"full in (\w+)", words))


def _of_notes(gpu, text):
    yield from (Claim("xid", gpu, value=xid) for xid in re.findall(r": (?:<b>)?Xid (\d+)", text))
    if ", unused for " in text:
        yield Claim("unused", gpu)
    if re.search(r"Lost[: ]", text):
        yield Claim("lost", gpu)


def _of_exits(text, minute):
    last_hour = {clock(epoch(minute - ago)) for ago in range(60)}
    exits = (
        r"(\d+ \w+ [\d:]+ \S+): PID (\d+) \(([^,]*).*? ran out of (?:memory on GPU|host) (\d+|RAM)"
    )
    for time, pid, program, gpu in re.findall(exits, text):
        if time in last_hour:
            yield from (Claim("out of memory", gpu, pid), Claim("name", gpu, pid, program))


def _as_who_gets_it(node, minute):
    return node_json.parse(node_json.render(node.snapshots[minute]).encode())


@view(*KINDS)
def who_json(node, minute):
    report = json.loads(node_json.render(_as_who_gets_it(node, minute)))
    rows = [(RAM, row) for row in report["host_processes"]]
    for card in report["gpus"]:
        gpu = str(card["gpu"])
        rows += [(gpu, row) for row in card["processes"] or ()]
        if card["loss"]:
            yield Claim("lost", gpu)
        if any(given["unused"] == "unused" for given in card["allocations"] or ()):
            yield Claim("unused", gpu)
    for gpu, row in rows:
        pid = str(row["pid"])
        holds = {
            "stalled": row["stall"],
            "leak": row["leaking"],
            "spare": row["verdict"] == "unused",
        }
        yield from (Claim(kind, gpu, pid) for kind in (*filter(holds.get, holds), row["state"]))
        yield Claim("name", gpu, pid, row["program"])
        if row["seconds_left"] is not None:
            yield Claim("time left", gpu, pid, duration(row["seconds_left"]))
    yield from (Claim("xid", str(xid["gpu"]), value=str(xid["xid"])) for xid in report["xids"])
    for row in report["out_of_memory"]:
        if row["time"] > epoch(minute - 60):
            gpu, pid = RAM if row["gpu"] is None else str(row["gpu"]), str(row["pid"])
            yield from (Claim("out of memory", gpu, pid), Claim("name", gpu, pid, row["program"]))


@view(*KINDS)
def who(node, minute):
    text = who_table.render(_as_who_gets_it(node, minute))
    for gpu, section in re.findall(r"^(?:GPU|Host) (\d+|RAM)\b.*\n((?: .*\n)*)", text, re.M):
        for pid, program, words in re.findall(
            r"^ +(\d+)  \S+ +(\S+) .*?\] +\w+  (.*)", section, re.M
        ):
            yield from _of_a_verdict(gpu, pid, program, words.partition("  ")[0])
        yield from _of_notes(gpu, section)
    yield from _of_exits(text, minute)


@view(*KINDS)
def the_node_page(node, minute):
    with patch.object(node_page.time, "time", lambda: epoch(minute)):
        page = html.unescape(node_page.render(node.snapshots[minute], node.name))
    holder = r'-pid-(\d+)".*?class="who"><b>(.*?)</b>.*?class="verdict \w+">(.*?)</span>'
    for name, card in re.findall(r'class="card memory" id="\w+-(\w+)"(.*?)</section>', page, re.S):
        gpu, (notes, *holders) = name.upper(), card.split("<details")
        for each in holders:
            yield from _of_a_verdict(gpu, *re.search(holder, each, re.S).groups())
        yield from (*_of_notes(gpu, notes), *_of_exits(notes, minute))


def _place(labels):
    return labels.get("gpu") or RAM, labels.get("pid", "")


@view(*STATES, "leak", "time left")
def the_recording_rules(node, minute):
    def read(name):
        query = f'{name}{{instance="{node.name}"}}'
        rows = node.server.get("query", query=query, time=epoch(minute))["result"]
        return {_place(row["metric"]): (row["metric"], float(row["value"][1])) for row in rows}

    for place, (labels, _) in read("process:gpumem_memory_bytes:by_state").items():
        yield Claim(labels["state"], *place)
    yield from (Claim("stalled", *place) for place in read("process:gpumem_stalled:seen"))
    leaks = read("holder:gpumem_leak:held")
    yield from (Claim("leak", *place) for place in leaks)
    for place, (_, seconds) in (read("holder:gpumem_time_left_seconds:min") | leaks).items():
        yield Claim("time left", *place, duration(seconds))


@view(*_all_but("spare", "time left"))
def the_alerts(node, minute):
    of_a_process = {
        "GPUMemoryLeak": "leak",
        "GPUMemoryLeakSlow": "leak",
        "HostMemoryLeak": "leak",
        "GPUOrphanedProcess": "orphaned",
        "GPUStoppedHolder": "stopped",
        "GPUIdleHolder": "idle",
        "GPUOutOfMemory": "out of memory",
    }
    snapshot = node.snapshots[minute]
    for labels, said in fired(node.folder, minute):
        name, (gpu, pid) = labels["alertname"], _place(labels)
        if labels["instance"] != node.name:
            continue
        if name.startswith("GPUXid"):
            yield Claim("xid", gpu, value=labels["xid"])
        elif name == "GPULost":
            yield Claim("lost", gpu)
        elif name == "GPUAllocatedUnused":
            yield from (Claim("unused", n) for n in re.findall(r"GPU (\d+)", said["description"]))
        elif name == "GPUJobStalled":  # it names the job, and so all of its ranks
            for device in snapshot.devices:
                for holding in device.holdings or ():
                    if snapshot.processes[holding.pid].owner.job_id == labels["job_id"]:
                        yield Claim("stalled", str(device.card.gpu), str(holding.pid))
        else:
            yield Claim(of_a_process[name], gpu, pid)
            yield Claim("name", gpu, pid, re.search(rf"(\S+) \(PID {pid}\)", said["summary"])[1])


@view("leak", "name")
def backtest(node, minute):
    for alert in node.backtest:
        if alert["starts_at"] <= epoch(minute) < (alert["ends_at"] or float("inf")):
            yield Claim("leak", *_place(alert["labels"]))
            yield Claim("name", *_place(alert["labels"]), alert["program"])


@view(*_all_but("spare", "time left"))
def report(node, minute):
    flags = (f"--node={node.name}", f"--at={node.date(minute)}", "--json")
    done = run("report", f"--prometheus=http://{node.server.address}", *flags)
    assert done.returncode == 0, done.stderr
    (found,) = json.loads(done.stdout)["nodes"]
    for card in found["gpus"]:
        gpu = card["gpu"]
        if card["up"] is False:
            yield Claim("lost", gpu)
        if any(given["state"] == "unused" for given in card["allocations"] or ()):
            yield Claim("unused", gpu)
        for row in card["holders"]:
            yield from (
                Claim(state.removesuffix("ing"), gpu, row["pid"]) for state in row["states"]
            )
            yield Claim("name", gpu, row["pid"], row["program"])
    for xid in (xid for xid in found["xids"] if xid["at"] <= epoch(minute)):
        yield Claim("xid", xid["gpu"], value=xid["xid"])
    for row in (row for row in found["out_of_memory"] if row["at"] <= epoch(minute)):
        place = _place(row)
        yield from (Claim("out of memory", *place), Claim("name", *place, row["program"]))


@view(*KINDS)
def the_dashboards(node, minute):
    words = {
        "Leaking": "leak",
        "Out of memory": "leak",
        "Unused": "spare",
        "May have stalled": "stalled",
    }
    shown = View(node.server, "gpumem-process", minute, hours=1, instance=node.name)
    for row in shown["Processes, on up to 16 nodes"]:
        gpu, (pid, _, program) = (
            row["GPU"].text.replace("-", RAM),
            row["Process"].text.partition(" "),
        )
        for word in (row["Verdict"].text, row["Activity"].text):
            yield Claim(words.get(word, word.lower()), gpu, pid)
        if row["Verdict"].text not in ("Ended", "Unknown"):
            yield Claim("name", gpu, pid, program)
        if row["Time left"].value is not None:
            yield Claim("time left", gpu, pid, duration(row["Time left"].value))
    shown = View(node.server, "gpumem-gpu", minute, hours=1, instance=node.name)
    for row in shown["GPUs of this node"]:
        said = {row["State"].text.lower(), row["Health"].text.lower()}
        yield from (Claim(kind, row["GPU"].text) for kind in said & {"unused", "lost"})
    shown = View(node.server, "gpumem-fleet", minute, hours=1, instance=node.name)
    for row in (row for row in shown["Xid errors"] if "Xid" in row):
        yield Claim("xid", row["GPU"].text, value=row["Xid"].text)
    for row in (row for row in shown["Out-of-memory exits"] if "Process" in row):
        gpu, (pid, _, program) = (
            row["GPU"].text.replace("-", RAM),
            row["Process"].text.partition(" "),
        )
        yield from (Claim("out of memory", gpu, pid), Claim("name", gpu, pid, program))
