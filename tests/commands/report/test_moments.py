"""--at, against each kind of server with a made-up past."""

import csv
import io
import subprocess

import pytest

from tests.commands.report.past import GIB, Node, unix
from tests.support.exporter import COMMAND, environment

pytestmark = pytest.mark.long


def make_past(past):
    node = Node(past, "gpu1.example.org", gpus=3, gaps=[(200, 260)], blind=[2])
    first, second = {"job_id": 1, "user": "ana"}, {"namespace": "ml", "pod": "-x", "user": "bo"}
    node.give(first, [0, 1], (10, 100))
    process = node.run(first, 7, 0, (10, 100), 20, spike=(59.2, 50), info={"_program": "a.py"})
    node.waste(first, [1], (10, 100))
    node.out_of_memory({"namespace": "ml", "pod": "oom"}, 150.1)
    node.rule("process:gpumem_memory_bytes:by_state", 1, (50, 100), **process, state="idle")
    node.run(second, 8, 0, (100, 300), 5)
    node.gauge("device_memory_used_bytes", 20 * GIB, gpu=0)
    node.gauge("device_allocated", 0, (100, 300), gpu=1)
    node.xid(0, 31, 20, 65, 66)
    Node(past, "gpu10", peaks=False, allocations=False).run({"user": "cy"}, 9, 0, (0, 300), 1)
    for gpu in (0, 1):
        Node(past, "both").xid(gpu, 79, 50)
    for cluster in ("east", "west"):
        Node(past, "twin", cluster=cluster).run({"user": cluster}, 9, 0, (0, 300), 1)


def holders(result):
    return [
        holder for node in result.data["nodes"] for gpu in node["gpus"] for holder in gpu["holders"]
    ]


@pytest.mark.parametrize("at", ["01:00:30", "2026-01-01 01:00:30 UTC", "4h", int(unix(60)) + 1])
def test_who_held_what(report, at):
    assert report("--at", at, "--node", "gpu1").text.splitlines() == [
        "gpu1.example.org, as scraped at 2026-01-01 01:00:17 UTC",
        "  GPU 0     20.0 GiB of 80.0 GiB in use; given to job 1 of ana.",
        "  GPU 1     unknown of 80.0 GiB in use; no process; given to job 1 of ana; unused.",
        "  GPU 2     unknown of 80.0 GiB in use; the exporter could not see whose it was.",
        "  GPU  PID  program  user  job or pod  state      held  2-minute peak",
        "  0    7    a.py     ana   job 1       idle   20.0 GiB       50.0 GiB",
        "",
        "Within 15 minutes of then",
        "  01:05:17  Xid 31 on GPU 0.",
        "  01:06:17  Xid 31 on GPU 0.",
    ]


def test_a_process_that_had_just_ended_is_not_listed(report):
    result = report("--at", "01:41", "--node", "GPU1.example.org:19835", "--json")
    assert [holder["pid"] for holder in holders(result)] == ["8"]
    assert [gpu["allocations"] for gpu in result.data["nodes"][0]["gpus"]] == [None, [], None]
    rows = csv.DictReader(io.StringIO(report("--at", "01:41", "--node", "gpu1", "--csv").text))
    assert [(row["pod"], row["used_bytes"]) for row in rows] == [
        ("'-x", str(5 * GIB)),
        *[("", "")] * 2,
    ]


def test_a_node_without_peaks_and_a_name_in_two_clusters(report):
    [old] = holders(report("--at", "1h", "--node", "gpu10.example.org", "--json"))
    assert (old["user"], old["used_bytes"], old["peak_bytes"]) == ("cy", GIB, None)
    twins = holders(report("--at", "1h", "--node", "twin", "--json"))
    assert [twin["user"] for twin in twins] == ["east", "west"]


@pytest.mark.parametrize(
    ("at", "node", "said"),
    [
        ("04:00", "gpu1", "gap in the data: the last scrape before is at 2026-01-01 03:20:17"),
        ("04:00", "gpu1", "the first scrape after is at 2026-01-01 04:20:17"),
        ("yesterday 23:00", "gpu1", "beyond its retention"),
        ("2025-06-01", "gpu1", "beyond its retention"),
        ("1h", "gpu.*", "It knows no such node, but both, gpu1.example.org, gpu10, twin."),
    ],
)
def test_no_data_is_never_an_empty_node(report, at, node, said):
    result = report("--at", at, "--node", node)
    assert result.status == 1
    assert said in result.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "needs one of"),
        (("--node", "gpu1"), "--node needs a name, and --at"),
        (("--at", "1h", "--node", "gpu1", "--top", "3"), "--top does not go with --at"),
        (("--workload", "llm"), "is not NAMESPACE/NAME"),
        (("--at", "01:00 CET"), "is UTC then, not CET"),
        (("--at", "2026-02-01", "--node", "gpu1"), "is in the future"),
        (("--at", "25:00", "--node", "gpu1"), "--at: '25:00' is not like"),
        (("--job", "1", "--pod", "a/b"), "different reports"),
        (("--job", "1", "--by", "user"), "--by does not go with --job"),
        (("--job", " "), "--job is empty"),
        (("--job", "1,2"), "is not one job"),
        (("--pod", "a/b/c"), "is not NAMESPACE/NAME"),
        (("--since", "1h", "--until", "2h"), "must be earlier"),
        (("--since", "2y"), "limit of 400 days"),
    ],
)
def test_bad_flags(report, arguments, said):
    result = report(*arguments)
    assert (result.status, result.text) == (2, "")
    assert said in result.errors


def test_a_page_that_cannot_be_written_does_not_cost_the_report(report, tmp_path):
    result = report("--job", 1, "--html", tmp_path / "no/page.html")
    assert (result.status, result.text[:5]) == (2, "Job 1")
    assert "No such file or directory" in result.errors


def test_a_full_disk_for_the_output_gets_a_message(url):
    command = [*COMMAND, "report", "--prometheus", url, "--at", str(unix(60)), "--node", "gpu1"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment())
    assert done.returncode == 2
    assert done.stderr == b"gpumem-exporter: can't write the result: No space left on device\n"


def test_the_page_lists_events_that_share_a_second(report):
    page = report("--at", "01:00", "--node", "both", "--html", "-").text
    assert page.count("Xid 79") == 2


def test_an_exit_for_host_ram_is_listed(report):
    text = report("--at", "02:30", "--node", "gpu1").text
    assert "A container (pod ml/oom) ran out of host RAM." in text


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/Sao_Paulo", "Asia/Kathmandu"])
def test_a_printed_time_can_be_given_back(report, zone):
    flags = ("--node", "gpu1", "--timezone", zone)
    heading = report("--at", int(unix(60)) + 1, *flags).text.splitlines()[0]
    printed = heading.partition("as scraped at ")[2]
    assert report("--at", printed, *flags, "--json").data["at"] == int(unix(60))
