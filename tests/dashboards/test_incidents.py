"""The demo's incidents. Expected values come from its scenario."""

from urllib.parse import parse_qs, urlsplit

import pytest

from gpumem_exporter.commands.demo import scenario
from tests.dashboards.fleets import BUSY, LAST_MINUTE, SICK, WELL
from tests.dashboards.grafana import DASHBOARDS, Cell, View
from tests.dashboards.history import epoch

pytestmark = pytest.mark.long

MIB = 2**20
WRONG, TO_DO = "What is wrong", "What to do"
PROCESSES, ITS_GPUS = "Processes, on up to 16 nodes", "Its GPUs, on up to 16 nodes"
WORKER, OTHER_WORKER, CPU_WORKER = scenario.inference_leak(0)
_, RANK, FAULTING_RANK = scenario.illegal_access(0)
_, STOPPED = scenario.stopped_holder(0)
_, SOLVER = scenario.pool_plateau(0)
(NOTEBOOK,) = scenario.refit_ratchet(0)
_, DEAD, *LOADERS = scenario.dead_owner(0)
_, LEFTOVER = scenario.job_leftover(0)
*_, PRETRAINING, _ = scenario.healthy(0)


@pytest.fixture
def view(servers):
    def opened(name, minute, site="mixed", **chosen):
        return View(servers(site), f"gpumem-{name}", minute, **chosen)

    return opened


def held(simulated, minute):
    return simulated.gpu_mib(minute - simulated.start) * MIB


def hourly_growth(size_at_age):
    return (size_at_age(120) - size_at_age(0)) / 2 * MIB


def free(processes, minute):
    capacity = (scenario.CARDS[processes[0].gpus[0]][1] - scenario.RESERVED_MIB) * MIB
    return capacity - sum(held(simulated, minute) for simulated in processes)


def pids(rows):
    return [int(row["Process"].text.split()[0]) for row in rows]


def row_of(rows, simulated, **texts):
    (row,) = (
        row
        for row in rows
        if row["Process"].text.startswith(f"{simulated.pid} ")
        and all(row[key].text == text for key, text in texts.items())
    )
    assert row["Owner"].text.endswith(scenario.ACCOUNTS[simulated.identity.uid])
    assert row["GPU"].text == str(simulated.gpus[0] if simulated.gpus else "-")
    return row


def column(rows, heading):
    return [row[heading].text for row in rows]


def last_points(lines, minute):
    return {
        name: line[epoch(minute)].value for name, line in lines.items() if epoch(minute) in line
    }


@pytest.mark.parametrize("site", ["mixed", "bare"])
@pytest.mark.parametrize("uid", DASHBOARDS)
def test_no_panel_is_empty_and_every_link_opens_what_it_names(servers, site, uid):
    node = {"instance": SICK} if uid == "gpumem-gpu" else {}
    shown = View(servers(site), uid, BUSY, **node)
    links = set()
    for title, panel in shown.panels().items():
        if (site, title) == ("bare", "Other ranks or replicas"):  # it has no jobs or workloads
            continue
        assert panel.value is not None if isinstance(panel, Cell) else panel, title
        if isinstance(panel, list):
            assert "Status" not in panel[0] or title == "Failing sources", title
            links |= {cell.link for row in panel[:6] for cell in row.values() if cell.link}
    for annotation in shown.dashboard["annotations"]["list"]:
        assert shown.annotations(annotation["name"]), annotation["name"]
    assert links
    for link in (*links, *shown.page_links().values()):
        target = shown.follow(link)
        for name, values in parse_qs(urlsplit(link).query).items():
            if options := target.options.get(name.removeprefix("var-")):
                assert values == ["All"] or values[0] in options, link
        assert target["Data"].text == "Simulated", link


@pytest.mark.parametrize("name", ["fleet", "process", "waste"])
def test_the_header_link_keeps_the_node(view, name):
    shown = view(name, BUSY, instance=SICK)
    gpu = shown.follow(shown.page_links()["Node and GPU"])
    assert gpu.values["instance"] == [SICK] != list(gpu.options["instance"])[:1]


def test_the_fleet_lists_pages_by_time_left_and_then_tickets_by_size(view):
    fleet = view("fleet", BUSY)
    rows = fleet[WRONG]
    leakers = (WORKER, OTHER_WORKER, CPU_WORKER, NOTEBOOK)
    assert set(pids(rows[:4])) == {simulated.pid for simulated in leakers}
    assert column(rows[:7], "Alert") == ["Page"] * 4 + ["Ticket"] * 3
    times = [row["Time left"].value for row in rows[:4]]
    assert times == sorted(times)
    both_use_it_up = free([WORKER, OTHER_WORKER], BUSY) / (2 * hourly_growth(WORKER.gpu_mib)) * 3600
    worker = row_of(rows, WORKER, Node=SICK, Problem="Leaking GPU memory")
    assert worker["Time left"].value == pytest.approx(both_use_it_up, rel=0.15)

    holders = (STOPPED, DEAD, LEFTOVER)
    assert pids(rows[4:7]) == [simulated.pid for simulated in holders]
    assert [row["Memory"].value for row in rows[4:7]] == [held(each, BUSY) for each in holders]
    assert row_of(rows, LEFTOVER)["Owner"].text == "job 6100 sweep, demo-training"
    steps = {row["For"].text: row["Next step"].text for row in fleet[TO_DO]}
    kill = f"`kill {LOADERS[0].pid} {LOADERS[1].pid}` on the node"
    assert steps[row_of(rows, DEAD)["Process"].text].endswith(kill)
    counts = ("Leaking", "To reclaim", "Unused GPUs", "Xids")
    assert [fleet[title].value for title in counts] == [4, 3, 4, 1]


@pytest.mark.parametrize("by", ["namespace", "user", "workload"])
def test_the_fleet_ranks_who_holds_most_and_leaves_nobody_out(view, by):
    fleet = view("fleet", BUSY)
    sizes = [row["Memory"].value for row in fleet[f"Who holds most, by {by}"]]
    split = last_points(fleet["Where the GPU memory is"], BUSY)
    assert len(sizes) > 1
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) == sum(split.values()) - split["Free"] - split["Unattributed"]


def test_a_namespace_that_holds_memory_leads_to_its_processes(view):
    fleet = view("fleet", BUSY)
    rows = {row["Namespace"].text: row for row in fleet["Who holds most, by namespace"]}
    notebooks = rows["notebooks"]
    assert (notebooks["Memory"].value, notebooks["GPUs"].value) == (held(NOTEBOOK, BUSY), 1)
    assert pids(fleet.follow(notebooks["Namespace"].link)[PROCESSES])[0] == NOTEBOOK.pid


def test_the_fleet_lists_the_out_of_memory_exits_of_its_time_range(view):
    fleet = view("fleet", 110, hours=1)
    rows = fleet["Out-of-memory exits"]
    assert sorted(pids(rows)) == [WORKER.pid, OTHER_WORKER.pid, CPU_WORKER.pid]
    assert fleet["OOM exits"].value == 3
    exited = row_of(rows, WORKER, Node=SICK, Cause="Ran out of memory: a leak")
    assert exited["When"].value / 1000 == pytest.approx(epoch(WORKER.end), abs=60)
    assert view("fleet", 110, hours=0.1)["OOM exits"].text == "None now"


def test_the_split_adds_up_to_the_nodes_memory(view):
    now = last_points(view("fleet", BUSY, instance=SICK)["Where the GPU memory is"], BUSY)
    cards = (*scenario.CARDS, *scenario.EXTRA_CARDS)
    assert sum(now.values()) == sum(size - scenario.RESERVED_MIB for _, size in cards) * MIB
    assert now["Stopped"] == held(STOPPED, BUSY)
    assert now["Orphaned"] == held(DEAD, BUSY) + held(LEFTOVER, BUSY)


def test_an_xid_that_is_over_still_leads_to_who_was_on_that_gpu(view):
    fleet, when = view("fleet", BUSY), epoch(FAULTING_RANK.end)
    (error,) = fleet["Xid errors"]
    assert (error["Cause"].text, error["Last"].value) == ("Application fault", when * 1000)

    assert f"PID {FAULTING_RANK.pid} " in error["Who was there"].text

    gpu = fleet.follow(error["GPU"].link)
    (alert,) = gpu[WRONG]
    assert (alert["Alert"].text, alert["Problem"].text) == ("Ended", "Xid 31: an application fault")
    assert ("Xid 31", f"{SICK} GPU {FAULTING_RANK.gpus[0]}", when) in gpu.annotations("Xid errors")
    other = view("gpu", BUSY, instance=SICK, gpu_uuid=f"GPU-simulated-{RANK.gpus[0]}")
    assert other[WRONG][0]["Status"].colour == "green"


def test_the_gpu_shows_its_holders_against_its_capacity(view):
    gpu = view("gpu", BUSY, instance=SICK, gpu_uuid="GPU-simulated-0")
    assert gpu.options["gpu_uuid"]["GPU-simulated-0"] == "0: GPU-simulated-0"
    rows = gpu["Who holds it"]
    assert column(rows, "Verdict") == ["Leaking", "Leaking", "Ended", "Ended"]
    row = row_of(rows, WORKER)
    assert row["Memory"].value == pytest.approx(held(WORKER, BUSY), abs=2 * MIB)
    assert row["Live"].value < row["Reserved"].value < row["Memory"].value
    assert gpu["Time left"].value == row["Time left"].value
    now = last_points(gpu["Memory by process"], BUSY)
    assert now.pop("Capacity") == sum(now.values()) + gpu["Least free"].value


@pytest.mark.parametrize(("name", "title"), [("gpu", "Who holds it"), ("process", PROCESSES)])
def test_the_urgent_come_first_and_the_ended_last(view, name, title):
    rows = view(name, 110, instance=SICK)[title]
    assert pids(rows)[0] == NOTEBOOK.pid
    verdicts = column(rows, "Verdict")
    assert set(verdicts[verdicts.index("Ended") :]) == {"Ended"}
    dead = row_of(rows, WORKER, Verdict="Ended", Activity="-", **{"Time left": "-"})
    if name == "gpu":
        assert dead["Last seen"].value == epoch(WORKER.end - 1) * 1000


def test_the_graph_of_all_processes_is_about_one_that_still_leaks(view):
    assert any(str(NOTEBOOK.pid) in name for name in view("process", 110)["GPU memory"])


def test_a_program_has_one_name_on_every_panel(view):
    gpu = view("gpu", BUSY, instance=SICK, gpu_uuid=f"GPU-simulated-{STOPPED.gpus[0]}")
    tables = (view("fleet", BUSY)[WRONG], gpu[WRONG], gpu["Who holds it"])
    name = f"{STOPPED.pid} train.py"
    assert {row_of(rows, STOPPED)["Process"].text for rows in tables} == {name}
    assert name in gpu["Memory by process"]
    assert name in column(gpu[TO_DO], "For")


def test_a_pool_has_levelled_off(view):
    process = view("process", int(SOLVER.end) - 10, instance=SICK, pid=str(SOLVER.pid))
    answers = [process[title].text for title in ("Verdict", "Time left", "Growth per hour")]
    assert answers == ["Levelled off", "Not running out", "Not growing"]


def test_a_leak_shows_its_rate_its_line_and_its_limit(view):
    process = view("process", BUSY, instance=SICK, pid=str(WORKER.pid))
    rate = hourly_growth(WORKER.gpu_mib)
    assert process["Growth per hour"].value == pytest.approx(rate, rel=0.1)
    (line,) = column(process["Leaking lines"], "Line")
    assert line.endswith("api.py:88")
    assert "api.py:88" in process[TO_DO][0]["Next step"].text
    for minute in (BUSY, BUSY - 60):
        parts = last_points(process["GPU memory"], minute)
        limit = parts.pop("Limit")
        assert list(parts) == [f"Live in {WORKER.pid} on GPU 0", "Cached", "Outside the pool"]
        assert sum(parts.values()) == pytest.approx(held(WORKER, minute), abs=2 * MIB)
        assert 0 < limit - sum(parts.values()) <= free([WORKER, OTHER_WORKER], minute)


@pytest.mark.parametrize("minute", [int(WORKER.end) + 1, LAST_MINUTE])
def test_a_dead_process_is_marked_as_ended(view, minute):
    dead = view("process", minute, instance=SICK, pid=str(WORKER.pid))
    assert dead["Verdict"].text == dead["Time left"].text == "Ended"
    gone = {"Alert": "Ended", "Time left": "-", "Memory": "-"}
    row_of(dead[WRONG], WORKER, Problem="Leaking GPU memory", **gone)
    assert "Ran out of memory: a leak" in column(dead[WRONG], "Problem")
    assert not any("kubectl" in cell.text for row in dead[TO_DO] for cell in row.values())
    assert {max(line) for line in dead["GPU memory"].values()} == {epoch(WORKER.end - 1)}


@pytest.mark.parametrize(
    "link",
    [
        "d/gpumem-process?var-instance=gpu-a1%3A19835&var-pid=404",
        "d/gpumem-process?var-instance=removed&var-pid=11001",
        "d/gpumem-gpu?var-instance=removed",
        "d/gpumem-gpu?var-instance=gpu-a1%3A19835&var-gpu_uuid=GPU-replaced",
        "d/gpumem-job?var-job_id=404",
    ],
)
def test_a_link_to_what_has_gone_says_so(servers, link):
    screen = View.of_link(servers("mixed"), link, BUSY).first_screen()
    del screen["Data"]
    for title, panel in screen.items():
        cell = panel if isinstance(panel, Cell) else panel[0]["Status"]
        assert cell.text.startswith("Not found"), title


def test_one_rank_brings_the_rest_of_its_job(view):
    def ranks(simulated):
        process = view("process", 0, hours=1, instance=SICK, pid=str(simulated.pid))
        names = map(str.split, process["Other ranks or replicas"])
        return {(words[0], int(words[-1])) for words in names}

    assert ranks(PRETRAINING) == {(WELL, PRETRAINING.pid)}
    assert ranks(WORKER) == {(SICK, OTHER_WORKER.pid)}
    assert not ranks(STOPPED)


def test_a_job_shows_which_of_its_gpus_are_unused(view):
    job = view("job", BUSY, hours=2, job_id="4411")
    assert [job[f"GPUs {what}"].value for what in ("given", "in use", "unused")] == [4, 1, 3]
    assert job["GPU-hours wasted"].value == pytest.approx(3 * 2, rel=0.01)
    states = {row["GPU"].text: row["State"].text for row in job[ITS_GPUS]}
    assert states == {"8": "In use", "9": "Unused", "10": "Unused", "11": "Unused"}


def test_a_stall_shows_on_the_job_and_on_each_of_its_ranks_and_gpus(view):
    job = view("job", 110, job_id="5200")
    assert column(job[ITS_GPUS], "State") == ["Spins", "Spins"]
    gpu = job.follow(job[ITS_GPUS][0]["GPU"].link)
    rank = gpu.follow(gpu["Who holds it"][0]["Process"].link)
    assert rank["Activity"].text == gpu["Who holds it"][0]["Activity"].text == "Stalled"
    for shown in (gpu, rank):
        assert shown[WRONG][0]["Problem"].text.startswith("Looks stalled")


def test_a_job_that_has_ended_says_so(view):
    job = view("job", BUSY, job_id="8100")
    assert job["GPUs given"].text == job["GPUs in use"].text == "Ended"
    assert column(job[ITS_GPUS], "State") == ["No process seen"] * 2


def test_waste_is_gpus_and_memory_times_hours(view):
    waste = view("waste", BUSY, hours=1)
    research = waste["By user"][0]
    assert research["User"].text == "demo-research"
    assert [research[each].value for each in ("GPU-hours", "Unused", "Stopped")] == pytest.approx(
        [4, 3, 1], rel=0.02
    )
    gib = (held(STOPPED, BUSY) + held(DEAD, BUSY)) / 2**30
    assert research["GiB-hours"].value == pytest.approx(gib, rel=0.02)
    assert waste["Cost"].text == "No price set"


@pytest.mark.parametrize("by", ["user", "namespace", "account", "workload"])
def test_each_ranking_adds_up_to_the_total(view, by):
    waste = view("waste", LAST_MINUTE)
    rows = waste[f"By {by}"]

    def total(*headings):
        return sum(row[heading].value or 0 for row in rows for heading in headings)

    states = ("Unused", "Idle", "Stopped", "Orphaned", "Stalled")
    assert len(rows) > 1
    assert [total("GPU-hours"), total(*states)] == pytest.approx(
        [waste["GPU-hours wasted"].value] * 2
    )
    assert total("GiB-hours") == pytest.approx(waste["GiB-hours wasted"].value)


def test_filters_narrow_the_panels_and_each_other(view):
    notebooks = view("fleet", BUSY, namespace="notebooks")
    assert list(notebooks.options["user"]) == [scenario.ACCOUNTS[scenario.NOTEBOOK]]
    assert all("notebooks/" in owner for owner in column(notebooks[WRONG], "Owner"))
    assert view("fleet", BUSY, instance=WELL)["Leaking"].text == "None"
    assert view("fleet", BUSY, instance=[WELL, SICK])["Leaking"].value == 4
