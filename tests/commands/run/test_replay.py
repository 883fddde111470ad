"""What `run` saw of programs on a real GPU, judged by the code as it is now."""

from pathlib import Path

import pytest

from gpumem_exporter.analysis.account import trends
from tests.gpu.programs import truth
from tests.gpu.zoo.cases import CASES, check
from tests.support.recording import play, replay

RECORDINGS = Path(__file__).parent / "recordings"
PROGRAMS = sorted((RECORDINGS / "programs").iterdir())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_account_is_right(case):
    check(case, replay(RECORDINGS / f"{case.name}.json.xz"))


@pytest.mark.parametrize("file", PROGRAMS, ids=lambda file: file.name.partition(".")[0])
def test_a_realistic_program_gets_its_diagnosis_and_its_fix(file):
    truth.check(file.name.partition(".")[0], replay(file))


@pytest.mark.parametrize(
    "name",
    [
        "torch-too_deep",
        "torch-slow_first_step",
        "libraries-timm_batch_too_large",
        "libraries-transformers_too_long",
    ],
)
def test_a_job_that_does_not_fit_is_no_leak_wherever_the_curves_steps_fall(name, monkeypatch):
    [case], floors = [case for case in CASES if case.name == name], trends._floors
    for part in range(12):

        def shifted(points, step, part=part):
            shift = step * part / 12
            moved = floors([(at + shift, value) for at, value in points], step)
            return [(at - shift, value) for at, value in moved]

        monkeypatch.setattr(trends, "_floors", shifted)
        check(case, replay(RECORDINGS / f"{name}.json.xz"))


@pytest.mark.parametrize("name", ["best", "epoch_stairs_ci.py:17"])
def test_growth_can_be_marked_as_expected(name):
    _, account = play(RECORDINGS / "programs/epoch_stairs_ci.json.xz", expected=[name])
    assert (account.processes[0].verdict, account.inconclusive) == ("growing", "")


def test_a_graph_that_the_failing_backward_pass_hides_keeps_its_size():
    [state] = replay(RECORDINGS / "torch-carries_its_state.json.xz")["processes"][0]["retainers"]
    assert (state["path"], state["partly_seen"], state["estimated"]) == ("state", True, False)
    assert state["bytes"] > 2**30


def test_each_failed_request_is_counted_once():
    [server] = replay(RECORDINGS / "programs/server_500s.json.xz")["processes"]
    assert server["failed_allocations"] == 300 - server["retainers"][0]["count"]


@pytest.mark.parametrize("file", sorted(RECORDINGS.rglob("*.xz")), ids=lambda file: file.name)
def test_the_figures_are_possible_and_the_graph_agrees_with_them(file):
    for process in play(file)[1].processes:
        death, failure = process.out_of_memory, process.failure
        if process.grew_in == "live":
            assert process.grown_bytes <= sum(d.peak_live_bytes or 0 for d in process.devices)
        if death and death.cause == "leak":
            assert death.leaked_bytes == process.grown_bytes
        if failure and failure.framework and failure.live_bytes:  # only a pool has a live curve
            curves = [curve for device in process.devices for curve in device.curves]
            ends = [points[-1][1] for name, points in curves if name.startswith("live")]
            assert failure.live_bytes in ends
