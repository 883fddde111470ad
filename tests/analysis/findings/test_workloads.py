import msgspec
import pytest

from gpumem_exporter.analysis.findings.workloads import MOST_WORKLOADS, Workloads, workload_key
from gpumem_exporter.analysis.verdicts.wording import describe_again, ordinal
from gpumem_exporter.model.growth import Recurrence

HOUR = 3600


def test_the_ranks_of_a_job_and_a_process_that_is_counted_twice_run_out_once():
    workloads = Workloads()
    for rank in range(8):
        workloads.add("job", str(rank), 6 * HOUR + rank, 6 * HOUR)
    assert workloads.add("job", "0", 9 * HOUR, 9 * HOUR).times == 1
    assert workloads.add("job", "9", 12 * HOUR, 3 * HOUR) == (2, 12 * HOUR, 3 * HOUR, True)


def test_a_crash_loop_and_a_flood_of_jobs_take_bounded_memory_and_spare_a_service():
    workloads = Workloads()
    for life in (1, 2):
        workloads.add("service", str(life), life * HOUR, HOUR)
    for number in range(100_000):
        now = 2 * HOUR + number / 2
        workloads.add(f"job {number}", str(number), now, 0.4)
        workloads.add("crash loop", str(number), now, 0.4)
    assert len(workloads.by_key) == MOST_WORKLOADS
    assert len(msgspec.json.encode(workloads)) < 30_000
    assert workloads.recurrence("service", now).times == 2
    assert workloads.recurrence("crash loop", now).times == 100_000


def test_a_process_outlives_the_pattern_and_the_workload_is_forgotten():
    workloads = Workloads()
    workloads.add("service", "1", 0, 6 * HOUR)
    assert workloads.threat("service", 11 * HOUR, 11 * HOUR)
    assert not workloads.threat("service", 13 * HOUR, 13 * HOUR)
    workloads.forget_lapsed(25 * HOUR)
    assert workloads.by_key == {}


def test_a_workload_is_the_same_in_a_new_pod_or_job_but_not_in_another_program():
    def key(program="serve.py", **labels):
        return workload_key("gpu", labels, program)

    llm = {"namespace": "ml", "workload": "llm"}
    assert key(**llm, pod="llm-1") == key(**llm, pod="llm-2") != key("other.py", **llm)
    assert key(user="ann", job_name="a", job_id="1") == key(user="ann", job_name="a", job_id="2")
    assert key(namespace="hub", pod="ann") != key(namespace="hub", pod="bo")


@pytest.mark.parametrize(
    ("times", "hours", "words"),
    [
        (1, 6, ""),
        (3, 18.05, "the third time in 18 hours, about every 6"),
        (22, 72, "the 22nd time in 3 days, about every 3 hours"),
    ],
)
def test_the_words(times, hours, words):
    assert describe_again(Recurrence(times, hours * HOUR, 0)) == words


def test_ordinals():
    assert list(map(ordinal, (2, 10, 11, 21, 113))) == ["second", "tenth", "11th", "21st", "113th"]
