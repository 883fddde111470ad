"""--job and --pod, against each kind of server with a made-up past."""

import csv
import io

import pytest

from tests.commands.report.past import CARD, GIB, Node, unix

pytestmark = pytest.mark.long
HOSTILE = '=cmd|"a"\\{.*};+1<script>\N{RIGHT-TO-LEFT OVERRIDE}'
TWO_HOURS = (10, 130)
RATE = "holder:gpumem_growth_bytes_per_second:sustained"


def job(number, **labels):
    return {"job_id": number, "user": "ana", "job_name": "train", "account": "ml"} | labels


def plain(past, number, gib=10, during=TWO_HOURS, node=None, **process):
    """One process on the one GPU that it was given, on a node of its own."""
    host = Node(past, f"n{number}", gpus=1, **node or {})
    host.give(job(number), [0], during)
    return host, host.run(job(number), 7, 0, during, gib, **process)


def make_past(past):
    node = Node(past, "n1", gpus=4)
    node.give(job(1), [0, 1, 2], TWO_HOURS)
    node.run(job(1), 7, 0, TWO_HOURS, 20, spike=(60.2, 50))
    node.run(job(1), 8, 2, TWO_HOURS, 0.5, busy=lambda minute: 2)
    node.gauge("process_host_memory_limit_bytes", 64 * GIB, TWO_HOURS, **job(1), pid=7)
    node.waste(job(1), [1], TWO_HOURS)
    node.waste(job(1), [2], (70, 130), "idle")
    node.xid(0, 31, 5, 140)  # before it and after it
    node.xid(3, 79, 50)  # on another GPU

    plain(past, 2)
    node, process = plain(past, 3, gib=lambda minute: minute / 10)
    node.rule("holder:gpumem_leak:held", 900, (60, 130), **process, kind="gpu", severity="critical")
    node.gauge("growth_trend", 2, (40, 130), **process, kind="gpu")
    node.rule(RATE, 6 * GIB / 3600, (40, 130), **process, kind="gpu")
    node.gauge("process_site_growth_bytes", 5 * GIB, (40, 130), **process, site="train.py:41")
    node, process = plain(past, 4)
    death = {"cause": "large_request", "certain": "true", "why": "It asked.", "advice": "Chunk it."}
    node.gauge("out_of_memory_timestamp_seconds", unix(130.2), (130, 999), **process, **death)
    node.gauge(
        "out_of_memory_timestamp_seconds",
        unix(200.2),
        (200, 999),
        **process | death | {"job_id": 40},
    )
    plain(past, 5, node={"gaps": [(50, 80)]})
    plain(past, 6, gib=60.4)
    plain(past, 7, gib=24.5)
    node, process = plain(past, 8, gib=60.4)
    node.gauge("process_pool_live_bytes", 5 * GIB, TWO_HOURS, **process, framework="jax")
    node, _ = plain(past, 9)
    node.xid(0, 31, 130.2, 131.2)
    plain(past, 10, during=(200, 300), node={"simulated": True})
    plain(past, 11, node={"until": 130})
    plain(past, 12, node={"gaps": [(130, 200)]})
    plain(past, 13, node={"allocations_read": lambda minute: int(minute <= 130)})
    plain(past, 14, during=(-600, 130))
    node, process = plain(past, 15)
    node.gauge("process_pool_failed_allocations_total", 2, TWO_HOURS, **process, framework="torch")
    node, process = plain(past, 16)
    node.gauge("growth_trend", 2, (40, 130), **process, kind="gpu")

    Node(past, "n20", peaks=False, allocations=False).run(
        job(20), 7, 0, TWO_HOURS, 10, spike=(60.2, 50)
    )
    node = Node(past, "n21", gpus=4, blind=[1])
    node.give(job(21), range(4), TWO_HOURS)
    node.run(job(21), 7, 0, TWO_HOURS, 10, busy=None)
    node.run({"user": "root"}, 8, 2, TWO_HOURS, 10)

    for name, until in (("n24a", 300), ("n24b", 40)):
        node = Node(past, name, gpus=3, until=until)
        node.give(job(24), [0, 1, 2], TWO_HOURS)
        node.run(job(24), 7, 0, TWO_HOURS, 10)
        node.waste(job(24), [1], TWO_HOURS)
        node.gauge("waste_gpus", 1, (10, 20), gpu=2, state="unused", **job(24))  # then it is lost

    node = Node(past, "n25a")
    for gpu, gib in enumerate((30, 20)):
        node.run(job(25), 1 + gpu, gpu, (10, 60), gib)
        node.run(job(25), 3 + gpu, gpu, (60, 130), gib + 1)
        node.gauge("device_memory_peak_bytes", (gib + 2) * GIB, gpu=gpu)
    Node(past, "n25b").run(job(25), 1, 0, TWO_HOURS, 5)
    node, _ = plain(past, 17, busy=lambda minute: (minute - 10) % 100 * 30)
    for during, started in (((0, 110), 0), ((110, 300), 110)):
        node.rule("process_start_time_seconds", unix(started), during)

    node = Node(past, "n22")
    node.give(job(22), [0, 1], TWO_HOURS, share=0.5)
    node.run(job(22), 1, 0, (10, 60), 30)
    node.run(job(22), 2, 0, (60, 130), 31)
    node.run(job(22), 3, 1, TWO_HOURS, 5, spike=(30.2, 12))
    node.run(job(22), 4, 1, TWO_HOURS, 5, spike=(90.2, 11))
    node.run(job(23), 5, 1, TWO_HOURS, 40)

    node = Node(past, "n30", gaps=[(100, 110)])
    for pid, (during, gib) in enumerate((((10, 50), 70), ((50, 52), 6), ((52, 130), 7))):
        node.give(job(30), [0], during)
        node.run(job(30), pid, 0, during, gib)
    node = Node(past, "n31", allocations=False)
    for pid, during in enumerate(((10, 50), (50.5, 60), (70, 130))):
        node.run(job(31), pid, 0, during, 5 + pid)
    for cluster, gib in (("east", 11), ("west", 22)):
        node = Node(past, "n32", cluster=cluster)
        node.give(job(32), [0], TWO_HOURS)
        node.run(job(32), 7, 0, TWO_HOURS, gib)
    node = Node(past, "n33")
    node.give(job(33), [0], (10, 60))
    process = node.run(job(33), 7, 0, (10, 300), 10)
    node.gauge("process_orphaned", 1, (62, 300), **process, reason="job_ended")

    for array, allocations in ((100, True), (200, False)):
        node = Node(past, f"n{array}", allocations=allocations)
        for task in range(1, 6):
            owner, labels = job(array + task % 5), {"array_job_id": array, "array_task_id": task}
            during = (task * 40, task * 40 + 50)
            if allocations:
                node.give(owner, [task % 2], during, **labels)
            node.run(owner, task, task % 2, during, task, info=labels)
        node.xid(1, 43, 125)
    Node(past, "n103", cluster="east").run(job(103), 7, 0, TWO_HOURS, 70)

    for name, allocations in (("db-0", True), ("db-1", False)):
        node, pod = Node(past, name, allocations=allocations), {"namespace": "ml", "pod": name}
        for uid, during in enumerate(((10, 60), (60, 130))):
            if allocations:
                node.give(pod, [0, 1], during, pod_uid=uid)
            node.run(pod | {"user": "1000"}, uid, 0, during, 5 + uid, info={"pod_uid": uid})
    node = Node(past, "odd")
    node.give({"namespace": "ml", "pod": HOSTILE}, [0], TWO_HOURS)
    node.waste({"namespace": "ml", "pod": HOSTILE}, [0], TWO_HOURS)
    node.give(job("77.pbs", job_name=HOSTILE), [1], TWO_HOURS)

    add_partly_used_jobs(past)

    node, process = plain(past, 60, gib=lambda minute: minute / 2)
    node.gauge("process_site_growth_bytes", 13 * GIB, (40, 130), **process, site="train.py:41")
    why = "It leaked 18.6 GiB at train.py:41."
    node.out_of_memory(process, 130.2, cause="leak", why=why, command="python", _program="train.py")
    node, _ = plain(past, 61)
    node.out_of_memory(job(61), 130.2, cause="host_ram", advice="Raise its memory limit.")


def add_partly_used_jobs(past):
    node = Node(past, "jax", gpus=4)  # one process, with a context on each GPU
    node.give(job(50), range(4), TWO_HOURS)
    node.run(job(50), 7, 0, TWO_HOURS, 60)
    for gpu in (1, 2, 3):
        node.run(job(50), 7, gpu, TWO_HOURS, 0.4, busy=0)
    node.waste(job(50), [1, 2, 3], (13, 130))

    node = Node(past, "touched", gpus=8)  # seven GPUs work for 90 s
    node.give(job(51), range(8), (10, 290))
    node.run(job(51), 7, 0, (10, 290), 50)
    for gpu in range(1, 8):
        node.run(job(51), 7 + gpu, gpu, (10, 11.5), 50, busy=1)
    node.waste(job(51), range(1, 8), (11.5, 290))

    # The counter starts with the exporter, or has been running while Prometheus was away.
    plain(past, 52, during=(10, 250), node={"since": 190}, busy=lambda minute: (minute - 190) * 54)
    plain(past, 53, during=(10, 250), node={"since": 190})

    node = Node(past, "found-late", since=190)
    node.give(job(57), [0, 1], (10, 290))
    node.run(job(57), 7, 0, (10, 290), 10)
    node.waste(job(57), [1], (10, 290))

    node = Node(past, "found-just-now", since=280)
    node.give(job(58), [0, 1], (10, 300))
    node.run(job(58), 7, 0, (10, 300), 10)
    node.waste(job(58), [1], (10, 300))

    node, pod = Node(past, "cpu", simulated=True), {"namespace": "ml", "pod": "cpu", "pid": 8}
    node.gauge("process_host_memory_bytes", 20 * GIB, (10, 300), **pod)
    node.rule("holder:gpumem_leak:held", 900, (200, 300), **pod, kind="host", severity="critical")
    node.out_of_memory(pod | {"pid": 7}, 100.2, cause="host_ram")

    node = Node(past, "old", findings=False)
    node.give(job(54), [0, 1], TWO_HOURS)
    node.run(job(54), 7, 0, TWO_HOURS, 10, busy=0)

    node = Node(past, "late-starter", gpus=1)
    node.give(job(55), [0], (10, 250))
    node.waste(job(55), [0], (10, 160))
    node.run(job(55), 7, 0, (160, 250), 50)

    node = Node(past, "notebook", gpus=1)
    node.give(job(56), [0], (10, 90))
    node.run(job(56), 7, 0, (10, 90), 50, busy=lambda minute: 20)
    node.waste(job(56), [0], (72, 90), "idle")


@pytest.fixture
def runs(report):
    def read(name, *arguments, flag="--job", **options):
        result = report(flag, name, "--json", *arguments, **options)
        assert result.status == 0, result.errors
        return result.data["runs"]

    return read


def peaks(run):
    return [gpu["peak_bytes"] and gpu["peak_bytes"] / GIB for gpu in run["gpus"]]


def test_a_job_in_ten_lines(report):
    assert report("--job", 1).text.splitlines() == [
        "Job 1 (train), user ana, account ml",
        "  Time      2026-01-01 00:10 to 02:10 UTC (2h00m) on n1.",
        "  GPUs      1 used of 3 given; unused: GPU 1; idle: GPU 2. Busy 90% of the time. "
        "GPU-hours: 6.0 given, 2.0 unused, 1.0 idle.",
        "  Peak      GPU 0: 50.0 GiB of 80.0 GiB (62%); GPU 2: 512 MiB of 80.0 GiB (1%).",
        "  Host RAM  8.0 GiB at most in its GPU processes, with a limit of 64.0 GiB.",
        "  Growth    Steady.",
        "  Lines     Unknown: only the probe can name a line that leaks.",
        "  Xids      None seen.",
        "  End       Ended. Its exit status is unknown.",
        "  Advice    Ask for 1 GPU instead of 3, or make it use the other 2.",
    ]


def test_a_small_job_that_was_well_seen_can_have_a_smaller_gpu(runs):
    assert "smaller GPU or a MIG instance, of 13 GiB" in runs(2)[0]["advice"]


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (3, "Fix its leak (train.py:41)"),
        (4, "Chunk it."),
        (5, "No advice on size: its data has gaps"),
        (6, "Turn on the probe"),
        (7, "Turn on the probe"),
        (8, "Cap its pool"),
        (9, "Run it under compute-sanitizer"),
        (11, "No advice on size: its data has gaps"),
        (15, "Give it no less memory"),
        (16, "Leave it room"),
        (20, "No advice on size: how much of a GPU it held is unknown"),
        (21, "No advice on size: what it held of some GPUs is unknown"),
        (22, "No advice on size: it shares"),
    ],
)
def test_a_job_in_trouble_or_in_doubt_is_not_told_to_shrink(runs, number, advice):
    assert runs(number)[0]["advice"].startswith(advice)


def test_a_leak_is_told_with_its_rate_and_line(report):
    text = report("--job", 3).text
    assert "LEAKING: PID 7 on GPU 0, 6.0 GiB an hour." in text
    assert "train.py:41 grew by 5.0 GiB" in text


def test_a_death_or_xid_after_the_last_scrape_belongs_to_the_run(runs):
    assert (
        "PID 7 ran out of memory on GPU 0 at 2026-01-01 02:10 UTC. It asked."
        in runs(4)[0]["ending"]
    )
    assert [xid["at"] for xid in runs(9)[0]["xids"]] == [pytest.approx(unix(130.2), abs=0.01)]
    [never_scraped] = runs(40)
    assert (never_scraped["gpus"], never_scraped["advice"]) == ([], "Chunk it.")


def test_a_run_has_ended_only_if_a_later_scrape_lacks_it(runs):
    assert [runs(n)[0]["state"] for n in (2, 10, 11, 12, 13)] == [
        *("ended", "running", "unknown", "ended", "unknown")
    ]
    assert "in a gap in the data" in runs(12)[0]["ending"]
    assert runs(10, now=400)[0]["state"] == "unknown"


def test_until_cuts_a_run_short_and_does_not_make_it_running(runs):
    [ended], [running] = (runs(n, "--until", int(unix(at))) for n, at in ((2, 100), (10, 250)))
    assert (ended["state"], running["state"]) == ("ended", "running")
    assert ended["last_seen_at"] == unix(99.5)
    assert ended["advice"] == "No advice on size: only a part of it was looked at."
    assert runs(11, "--until", int(unix(100)))[0]["state"] == "unknown"


def states(run):
    return [gpu["state"] for gpu in run["gpus"]]


def test_spare_contexts_are_unused_as_the_node_found(runs):
    [run] = runs(50)
    assert (states(run), list(run["wasted_gpu_hours"])) == (["used", *["unused"] * 3], ["unused"])


def test_gpus_that_were_only_touched_are_not_used(runs):
    [run] = runs(51)
    assert (run["gpus_used"], round(run["wasted_gpu_hours"]["unused"])) == (1, 33)
    assert run["advice"].startswith("Ask for 1 GPU instead of 8")


def test_a_job_that_wasted_much_of_its_time_is_not_told_to_carry_on(runs):
    [run] = runs(55)
    assert states(run) == ["used"]
    assert run["advice"].endswith("it wasted 2.5 of its 4.0 GPU-hours.")


def test_a_gpu_that_was_unused_in_all_the_time_seen_gets_cautious_advice(runs):
    [run] = runs(57)
    assert states(run) == ["used", "unused"]
    assert run["advice"].startswith("See why it hardly used 1 of its GPUs in the time seen")


def test_the_nodes_finding_counts_from_before_prometheus_has_data(runs, report):
    assert states(runs(58)[0]) == ["used", "unused"]
    assert "unused in the time seen." in report("--job", 58).text


def test_a_watched_pod_with_no_gpu_runs_on_after_one_of_its_processes_was_killed(report):
    data = report("--pod", "ml/cpu", "--json").data
    [run] = data["runs"]
    assert (data["simulated"], run["growth"]["verdict"]) == (True, "leak")
    assert (run["last_seen_at"], run["host_peak_bytes"]) == (pytest.approx(unix(300)), 20 * GIB)
    assert (run["state"], len(run["out_of_memory"])) == ("running", 1)


def test_the_hour_before_a_finding_of_idleness_counts(runs):
    assert states(runs(56)[0]) == ["idle"]


@pytest.mark.parametrize("number", [52, 53])
def test_busy_is_a_share_of_the_time_seen(number, report, runs):
    assert runs(number)[0]["gpus"][0]["busy_ratio"] == pytest.approx(0.9, abs=0.01)
    assert "Busy 90% of the time seen." in report("--job", number).text


def test_busy_leaves_out_the_time_before_since(runs):
    [run] = runs(2, "--since", int(unix(100)))
    assert run["gpus"][0]["busy_ratio"] == pytest.approx(0.9, abs=0.02)


def test_use_is_unknown_in_history_without_findings(runs):
    assert states(runs(54)[0]) == ["unknown", "unknown"]


def test_an_exit_names_the_program_and_gives_the_one_leaked_amount(report, runs):
    text = report("--job", 60).text
    assert runs(60)[0]["out_of_memory"][0]["program"] == "train.py"
    assert ("18.6 GiB" in text, "13.0 GiB" in text, "python" in text) == (True, False, False)


def test_an_exit_for_host_ram_has_no_gpu(runs):
    [run] = runs(61)
    assert [each["gpu"] for each in run["out_of_memory"]] == [None]
    assert "It ran out of host RAM" in run["ending"]
    assert run["advice"] == "Raise its memory limit."


def test_a_gap_is_said_and_does_not_split_the_run(report, runs):
    [run] = runs(5)
    assert run["gaps"] == [{"node": "n5", "start": unix(50), "end": unix(80)}]
    assert "NO DATA for 30m from 2026-01-01 00:50 to 01:20 UTC" in report("--job", 5).text


def test_what_prometheus_lacks_is_said(report):
    unknown = report("--job", 999)
    assert unknown.status == 1
    assert "nothing on job 999" in unknown.text
    assert "beyond its retention" in unknown.text
    assert "lacks the start of job 14" in report("--job", 14).text
    assert "no series of gpumem-exporter at all" in report("--job", 1, "--cluster", "north").text
    assert "It began earlier" in report("--job", 2, "--since", "4h").text


def test_series_that_the_history_lacks_are_unknown(report, runs):
    [run] = runs(20)
    assert (run["gpus_given"], run["gpu_hours"], run["gpus_used"]) == (None, None, 1)
    assert peaks(run) == [None]
    assert "Peak      Unknown" in report("--job", 20).text
    assert run["growth"]["verdict"] == "unknown"


def test_a_gpu_is_not_unused_where_a_process_could_hide(runs):
    gpus = runs(21)[0]["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["used", "unknown", "unknown", "unknown"]
    assert gpus[0]["busy_ratio"] is None


def test_a_gpu_is_not_unused_if_it_was_lost_or_its_node_went_silent(runs):
    [run] = runs(24)
    assert [gpu["state"] for gpu in run["gpus"]] == [
        *("used", "unused", "unknown"),
        *("used", "unknown", "unknown"),
    ]
    assert run["gaps"] == [{"node": "n24b", "start": unix(40), "end": unix(130)}]
    assert run["state"] == "ended"


def test_processes_add_up_only_while_they_are_there_together(runs):
    [run] = runs(22)
    assert peaks(run) == [31, 17]
    assert (run["host_peak_bytes"], run["gpu_hours"]) == (12 * GIB, pytest.approx(2))


def test_a_job_too_large_to_add_up_in_full_errs_on_the_high_side(runs, monkeypatch):
    exact = runs(25)[0]
    assert (peaks(exact), exact["host_peak_bytes"]) == ([31, 21, 5], 8 * GIB)
    for budget in ("_POINTS_A_RUN", "_HOST_SAMPLES_A_RUN"):
        monkeypatch.setattr(f"gpumem_exporter.commands.report.job.memory.{budget}", 1)
    rough = runs(25)[0]
    assert (peaks(rough), rough["host_peak_bytes"]) == ([31, 22, 5], 8 * GIB)


def test_work_before_a_restart_of_the_exporter_counts(runs):
    assert runs(17)[0]["gpus"][0]["busy_ratio"] == pytest.approx(0.5, abs=0.03)


def test_runs_of_one_id_are_kept_apart(report, runs):
    requeued = runs(30)
    assert [peaks(run) for run in requeued] == [[70], [6], [7]]
    assert [run["started_at"] for run in requeued] == [unix(10), unix(50), unix(52)]
    assert [len(run["gaps"]) for run in requeued] == [0, 0, 1]
    assert [peaks(run) for run in runs(31)] == [[6], [7]]
    assert "can't be told from a pause" in report("--job", 31).text
    assert {run["cluster"]: peaks(run) for run in runs(32)} == {"east": [11], "west": [22]}
    assert [peaks(run) for run in runs(32, "--cluster", "west")] == [[22]]


def test_an_orphan_does_not_keep_its_job_running(runs):
    [run] = runs(33)
    assert (run["state"], run["last_seen_at"]) == ("ended", unix(60))
    assert "It left orphans" in run["ending"]


@pytest.mark.parametrize("array", [100, 200])
def test_an_array_and_its_tasks(array, report, runs):
    tasks = runs(array)
    assert [(task["array_task_id"], peaks(task)) for task in tasks] == [
        (str(n), [n]) for n in range(1, 6)
    ]
    assert [len(task["xids"]) for task in tasks] == [0, 0, 1, 0, 0]
    assert {task["gpus"][0]["total_bytes"] for task in tasks} == {CARD}  # they take turns on two
    assert runs(f"{array}_*") == tasks
    [third] = runs(f"{array}_3.batch")
    assert (third["job_id"], peaks(third), third["state"]) == (str(array + 3), [3], "ended")
    assert [peaks(task) for task in runs(f"{array}_5")] == [[5]]
    assert report("--job", f"{array}_6").status == 1
    assert f"Job {array}: 5 runs" in report("--job", array).text


@pytest.mark.parametrize("name", ["ml/db-0", "db-1"])
def test_pods_of_one_name_are_kept_apart(name, runs):
    pods = runs(name, flag="--pod")
    assert [(pod["pod_uid"], peaks(pod)[0], pod["state"]) for pod in pods] == [
        ("0", 5, "ended"),
        ("1", 6, "ended"),
    ]


def test_users_text_stays_text(report, runs):
    [pod] = runs(f"ml/{HOSTILE}", flag="--pod")
    assert (pod["pod"], pod["gpus"][0]["state"]) == (HOSTILE, "unused")
    assert [report("--job", name).status for name in (".*", "1|2", '1"}', "7", "\udcff")] == [
        1,
        1,
        1,
        0,
        1,
    ]
    assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in report("--job", 77).text
    page = report("--job", 77, "--html", "-").text
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    [row] = csv.DictReader(io.StringIO(report("--job", 77, "--csv").text))
    assert row["job_name"].startswith("'=cmd|\"a\"\\{.*};'+1")
    assert (row["peak_bytes"], row["total_bytes"]) == ("", str(CARD))


def test_simulated_data_is_marked_in_every_form(report, tmp_path):
    assert "SIMULATED" in report("--job", 10, "--html", tmp_path / "page").text
    assert "SIMULATED" in (tmp_path / "page").read_text()
    assert 'data-series="held"' in (tmp_path / "page").read_text()
    assert report("--job", 10, "--json").data["simulated"]
    assert report("--job", 10, "--csv").text.endswith('"true"\r\n')
    assert "SIMULATED" not in report("--job", 2).text
