"""Whether a job uses the GPU that it was given."""

import pytest

from gpumem_exporter.analysis.findings.states import find_standings
from gpumem_exporter.analysis.findings.waste import allocation_state
from gpumem_exporter.analysis.verdicts.allocations import is_used
from gpumem_exporter.model.snapshot import Allocation, Owner, Process
from tests.support.snapshots import holding_alone


@pytest.mark.parametrize(("job_id", "used"), [("77", True), ("78", False), ("", False)])
def test_the_views_and_the_alert_agree_on_a_batch_job_inside_a_pod(job_id, used):
    snapshot = holding_alone(Process(Owner(7, namespace="ml", pod="worker", job_id=job_id)))
    given = Allocation(Owner(0, job_id="77"))
    assert is_used(given, snapshot.devices[0], snapshot) is used
    assert allocation_state(given, find_standings(snapshot)[0]) == (None if used else "unused")
