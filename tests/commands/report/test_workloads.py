"""--workload, against each kind of server with a made-up past."""

import csv
import io

import pytest

from gpumem_exporter.commands.report.sizes import mig_profiles, smallest
from tests.commands.report.past import GIB, Node

pytestmark = pytest.mark.long


def pod(node, name, during, gib, pid=7, gpus=(0,)):
    owner = {"namespace": "ml", "workload": name.split("-")[0], "pod": name}
    node.give(owner, gpus, during, pod_uid=f"{name}-{during[0]}")
    for gpu in gpus:
        node.run(owner, pid, gpu, during, gib)
    return owner


def make_past(past):
    for number in range(2):
        node = Node(past, f"llm{number}", gpus=1)
        pod(node, f"llm-6d4f8b9c7-aaaa{number}", (10, 120), 28 + number)
        pod(node, f"llm-79c5d6f5b8-bbbb{number}", (121, 300), 78.5, pid=8)
    Node(past, "small", gpus=1, model="NVIDIA L40S", card=45 * GIB)
    Node(past, "large", gpus=1, model="NVIDIA H200", card=140 * GIB)

    node = Node(past, "leaky", gpus=1)
    pod(node, "ocr-5b8d7c9f4-aaaaa", (10, 60), 6)
    for pid, start in enumerate((61, 140, 220)):  # the container restarts in one pod
        owner = {"namespace": "ml", "workload": "ocr", "pod": "ocr-7f9c6b5d8-bbbbb"}
        during = (start, start + 78)
        process = node.run(owner, pid, 0, during, lambda minute, start=start: minute - start + 1)
        node.rule("holder:gpumem_leak:held", 900, (start + 40, during[1]), **process, kind="gpu")
        rate = "holder:gpumem_growth_bytes_per_second:sustained"
        node.rule(rate, GIB / 60, (start + 30, during[1]), **process, kind="gpu")
        node.out_of_memory(process, during[1] + 0.2, cause="leak", advice="Fix the leak.")
    node.give(owner, [0], (61, 300), pod_uid="b")

    node = Node(past, "rollback", gpus=1)
    pod(node, "asr-5b8d7c9f4-aaaaa", (10, 100), 12)
    killed = pod(node, "asr-7f9c6b5d8-bbbbb", (101, 110), 13, pid=8)
    node.out_of_memory(killed, 110.2)
    pod(node, "asr-5b8d7c9f4-ccccc", (111, 300), 12, pid=9)

    node = Node(past, "replaced", gpus=1)  # the exit and the pod's successor come in one scrape
    killed = pod(node, "ner-0", (10, 100), 79)
    node.out_of_memory(killed | {"pid": 7, "gpu": 0}, 101)
    pod(node, "ner-0", (101, 300), 12, pid=8)

    node = Node(past, "mig", gpus=1, card=int(9.75 * GIB), parent="GPU-card")
    pod(node, "tts-5b8d7c9f4-aaaaa", (-9000, 300), 8.5)  # older than the history

    for ordinal in range(2):  # a StatefulSet with two GPUs a pod
        node = Node(past, f"db{ordinal}")
        pod(node, f"db-{ordinal}", (10, 100 + 5 * ordinal), 10, gpus=(0, 1))
        pod(node, f"db-{ordinal}", (101 + 5 * ordinal, 300), 11, pid=8, gpus=(0, 1))


@pytest.fixture
def rollouts(report):
    def read(name, *keys):
        result = report("--workload", name, "--json")
        assert result.status == 0, result.errors
        return [tuple(each[key] for key in keys) for each in result.data["rollouts"]]

    return read


def test_a_release_that_needs_more_stands_out(report, rollouts):
    keys = ("rollout", "pods", "running_pods", "peak_bytes", "needs_more", "mig_profile", "card")
    assert rollouts("ml/llm", *keys) == [
        ("6d4f8b9c7", 2, 0, 29 * GIB, False, "3g.40gb", "NVIDIA L40S"),
        ("79c5d6f5b8", 2, 2, 78.5 * GIB, True, None, "NVIDIA H200"),
    ]
    assert "79c5d6f5b8 held 78.5 GiB, up from 29.0 GiB" in report("--workload", "ml/llm").text


def test_a_leaking_rollout_has_no_size_that_would_do(rollouts):
    keys = ("growth", "gpu_oom_exits", "mig_profile", "card", "why_none")
    assert rollouts("ml/ocr", *keys) == [
        ("steady", 0, "1g.10gb", "NVIDIA L40S", None),
        ("leak", 3, None, None, "it leaks"),
    ]
    _, (peak, rate, advice) = rollouts("ml/ocr", "peak_bytes", "growth_bytes_per_second", "advice")
    assert (peak, rate, advice) == (79 * GIB, pytest.approx(GIB / 60), "Fix the leak.")


def test_after_a_rollback_the_advice_is_for_the_rollout_that_runs(report, rollouts):
    keys = ("pods", "gpu_oom_exits", "host_oom_exits", "mig_profile")
    assert rollouts("ml/asr", *keys) == [(2, 0, 0, "1g.20gb"), (1, 0, 1, None)]
    assert "would hold it is MIG 1g.20gb" in report("--workload", "ml/asr").text


def test_an_exit_counts_only_for_the_pod_that_ended_with_it(rollouts):
    assert rollouts("ml/ner", "gpu_oom_exits") == [(1,), (0,)]


def test_pods_without_a_revision_are_grouped_by_start_and_two_gpus_get_no_mig(rollouts):
    assert rollouts("ml/db", "pods", "peak_bytes", "needs_more", "mig_profile", "card") == [
        (2, 10 * GIB, False, None, "NVIDIA L40S"),
        (2, 11 * GIB, False, None, "NVIDIA L40S"),
    ]


def test_a_workload_that_fits_its_mig_instance_keeps_it(rollouts):
    [(profile, advice)] = rollouts("ml/tts", "mig_profile", "advice")
    assert (profile, advice[:14]) == ("1g.10gb", "Keep this size")


def test_as_csv_and_html(report):
    rows = csv.DictReader(io.StringIO(report("--workload", "ml/llm", "--csv").text))
    assert [(row["change_bytes"], row["started_at"]) for row in rows] == [
        ("", "2026-01-01T00:10:17+00:00"),
        (str(int(49.5 * GIB)), "2026-01-01T02:01:17+00:00"),
    ]
    assert 'data-series="79c5d6f5b8"' in report("--workload", "ml/llm", "--html", "-").text


def test_an_unknown_workload_and_one_with_too_many_pods(report, monkeypatch):
    assert report("--workload", "web/llm").status == 1
    monkeypatch.setattr("gpumem_exporter.commands.report.workload.MAX_PODS", 3)
    result = report("--workload", "ml/llm")
    assert (result.status, "limit of 3 pods" in result.errors) == (2, True)


@pytest.mark.parametrize(
    ("model", "gib", "profile"),
    [
        ("NVIDIA H200", 17, "1g.35gb"),  # a 1g.18gb has only 16 GiB
        ("NVIDIA A100-SXM4-40GB", 10, "3g.20gb"),
        ("NVIDIA A100 80GB PCIe", 10, "1g.20gb"),
        ("NVIDIA A100 80GB PCIe", 40, None),
        ("NVIDIA GH200 480GB", 10, None),
        ("NVIDIA RTX A3000", 1, None),
    ],
)
def test_a_mig_profile_is_chosen_by_the_memory_that_it_really_has(model, gib, profile):
    found = smallest(mig_profiles(model), gib * GIB)
    assert (found and found.name) == profile
