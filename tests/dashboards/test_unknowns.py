"""Nothing wrong, nothing known and no data must each read as what they are."""

import pytest

from tests.dashboards.fleets import GIB, ODD_USER, PRICE, TROUBLE_SEEN
from tests.dashboards.grafana import DASHBOARDS, Cell, View
from tests.dashboards.history import epoch

pytestmark = pytest.mark.long

WRONG = "What is wrong"


@pytest.fixture
def view(servers):
    def opened(fleet, name, hours=2, **chosen):
        return View(servers(fleet), f"gpumem-{name}", TROUBLE_SEEN, hours, **chosen)

    return opened


def headlines(view):
    """Each figure, and the note of each table that has no rows."""
    cells = {}
    for title, panel in view.panels().items():
        if isinstance(panel, Cell):
            cells[title] = panel
        elif isinstance(panel, list) and "Status" in panel[0]:
            (row,) = panel
            cells[title] = row["Status"]
    return cells


def all_clear(view):
    return {title for title, cell in headlines(view).items() if cell.colour == "green"}


@pytest.mark.parametrize("name", ["fleet", "gpu", "process", "job"])
def test_a_healthy_node_is_all_clear(view, name):
    healthy = view("healthy", name)
    assert all_clear(healthy) >= {WRONG, "What to do"}
    assert not {cell.text for cell in headlines(healthy).values()} & {"Unknown", "No data"}


def test_a_healthy_node_wastes_nothing(view):
    assert all_clear(view("healthy", "waste")) >= {"GPU-hours wasted", "By user", "By account"}


def test_an_empty_gpu_says_so(view):
    gpu = view("healthy", "gpu", gpu_uuid="GPU-simulated-0-b")
    assert gpu["Who holds it"][0]["Status"].text == "No process holds memory here"
    assert gpu["Activity"]["GPU 0"][epoch(TROUBLE_SEEN)].text == "No process"


@pytest.mark.parametrize("uid", DASHBOARDS)
def test_without_data_every_panel_says_so(servers, uid):
    empty = View(servers("empty"), uid, TROUBLE_SEEN)
    said = headlines(empty)
    assert all(cell.text.startswith(("No data", "Not found")) for cell in said.values())
    assert not any(panel for title, panel in empty.panels().items() if title not in said)


@pytest.mark.parametrize("name", ["fleet", "gpu", "process", "job", "waste"])
def test_without_the_rules_nothing_is_judged(view, name):
    shown = view("no rules", name)
    assert all_clear(shown) <= {"Xids"}
    first_table = "By user" if name == "waste" else WRONG
    assert "rules are not loaded" in shown[first_table][0]["Status"].text


def test_the_fleet_leads_with_broken_gpus_then_pages_then_nodes_it_cannot_watch(view):
    fleet = view("troubled", "fleet")
    rows = [(row["Node"].text, row["Problem"].text) for row in fleet[WRONG]]
    assert {node for node, _ in rows[:4]} == {"assorted", "lost-gpu", "lost-silently"}
    assert [node for node, _ in rows[4:6]] == ["refilled", "crowded"]
    problems = {node: problem for node, problem in rows[6:] if node != "assorted"}
    assert list(problems)[:4] == ["blind", "down", "no-driver", "outdated"]
    assert problems["no-allocations"] == "Can't read who was given the GPUs"
    failing = {row["Node"].text: row["What fails"].text for row in fleet["Failing sources"]}
    assert failing == {
        "no-api": "kubernetes",
        "no-allocations": "allocations",
        "no-driver": "driver: timeout",
    }
    assert fleet["Not watched"].value == 8


def test_the_variable_that_keeps_the_memory_is_named_only_where_a_probe_says_so(view):
    (row,) = view("troubled", "process", instance="assorted", pid="700")["Kept by"]
    assert (row["Variable"].text, row["As"].text) == ("meter.history[*]", "autograd graph")
    assert row["Grew by"].value == 8 * GIB
    (row,) = view("troubled", "process", instance="assorted", pid="701")["Kept by"]
    assert row["Status"].text.startswith("Unknown")


def test_a_leak_at_its_limit_is_out_of_memory(view):
    process = view("troubled", "process", instance="refilled", pid="900")
    gpu = view("troubled", "gpu", instance="refilled")
    cells = [process["Verdict"], process["Time left"], gpu["Time left"]]
    cells += [gpu[WRONG][0]["Time left"], gpu["Who holds it"][0]["Verdict"]]
    assert {(cell.text, cell.colour) for cell in cells} == {("Out of memory", "red")}


def test_a_workload_that_ran_out_of_memory_is_not_all_clear_in_its_next_life(view):
    process = view("troubled", "process", 1, instance="refilled", pid="902")
    job = view("troubled", "job", 1, workload="llm")
    script = view("troubled", "process", 1, instance="refilled", pid="903")
    (row,) = script["Processes, on up to 16 nodes"]
    assert {each["Verdict"].text for each in (process, script, row)} == {"Ran out before"}
    for shown in (process, job, script):
        assert not all_clear(shown)
        assert shown[WRONG][0]["Status"].colour == "orange"
    fleet = view("troubled", "fleet", 1, instance="refilled", namespace="ml")
    assert not all_clear(fleet) & {"Leaking", "OOM exits", WRONG}
    assert WRONG in all_clear(view("troubled", "process", instance="refilled", pid="80001"))


@pytest.mark.parametrize("node", ["blind", "down", "no-driver", "outdated"])
def test_a_node_that_is_not_watched_is_not_all_clear(view, node):
    for name in ("fleet", "gpu", "process"):
        assert all_clear(view("troubled", name, instance=node)) <= {"Xids"}, name
    process = view("troubled", "process", instance=node)
    assert process["Verdict"].text == process["Time left"].text == "Unknown"
    assert {row["Verdict"].text for row in process["Processes, on up to 16 nodes"]} == {"Unknown"}


@pytest.mark.parametrize(("node", "state"), [("blind", "Blind"), ("lost-gpu", "Lost")])
def test_the_node_marks_the_gpu_that_it_cannot_watch(view, node, state):
    first = view("troubled", "gpu", instance=node)["GPUs of this node"][0]
    assert (first["Health"].text, first["GPU"].text) == (state, "7")


def test_unknown_activity_is_neither_idle_nor_active(view):
    fleet = view("troubled", "fleet", instance="mig")
    assert fleet["To reclaim"].text == "None known"
    split = fleet["Where the GPU memory is"]
    drawn = {state for state, line in split.items() if line[max(line)].value}
    assert drawn == {"Activity unknown", "Unattributed", "Free"}
    waste = view("troubled", "waste", instance="mig")
    assert all_clear(waste) == {"Of them unused"}
    assert waste["GiB-hours unknown"].value > 0


def test_without_allocations_no_gpu_is_known_to_be_used(servers):
    for name, title in (
        ("fleet", "Unused GPUs"),
        ("waste", "Of them unused"),
        ("job", "GPUs unused"),
    ):
        cell = View(servers("bare"), f"gpumem-{name}", TROUBLE_SEEN)[title]
        assert cell.text in ("None known", "Unknown")


def test_a_partitioned_card_shows_its_instances(view):
    (row,) = view("troubled", "gpu", instance="mig", gpu_uuid="GPU-card-b")["Who holds it"]
    assert (row["Process"].text, row["Activity"].text) == ("80001 vllm", "Activity unknown")


def test_waste_has_a_price_and_keeps_barely_used_memory_apart(view):
    waste = view("troubled", "waste", instance="crowded")
    assert waste["Cost"].value == pytest.approx(PRICE * waste["GPU-hours wasted"].value)
    users = {row["User"].text: row for row in waste["By user"]}
    assert users["wide"]["Cost"].value == pytest.approx(PRICE * users["wide"]["Idle"].value)
    assert users["light"]["Barely used GiB-h"].value > 0
    assert users["light"]["GiB-hours"].text == users["light"]["GPU-hours"].text == "-"


def test_workers_that_pile_up_are_one_leak_and_none_of_them_is_steady(view):
    gpu = view("troubled", "gpu", instance="crowded", gpu_uuid="GPU-simulated-0-b")
    together, *workers = gpu["Who holds it"]
    assert (together["Verdict"].text, together["Owner"].text) == ("Leaking", ODD_USER)
    assert {row["Verdict"].text for row in workers} == {"Piling up"}
    process = gpu.follow(together["Process"].link)
    assert process["Growth per hour"].value == pytest.approx(30 * GIB, rel=0.1)
    assert "Held together" in process["GPU memory"]
    assert gpu.follow(workers[0]["Process"].link)[WRONG][0]["Alert"].text == "Page"


def test_a_crowded_node_loses_no_memory_from_its_graph(view, histories):
    lines = view("troubled", "gpu", instance="crowded")["Memory by process"]
    assert len(lines) <= 9
    now = {name: line[max(line)].value for name, line in lines.items() if name != "Capacity"}
    series = histories("troubled")[1]
    held = ("gpumem_process_memory_used_bytes", "gpumem_device_memory_unattributed_bytes")
    assert sum(now.values()) == sum(
        samples.get(epoch(TROUBLE_SEEN), 0)
        for name, samples in series.items()
        if name.startswith(held) and 'instance="crowded"' in name
    )
