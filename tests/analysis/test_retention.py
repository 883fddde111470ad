"""Which variables are to blame for a failed allocation, and for how much."""

import pytest

from gpumem_exporter.analysis.retention import blamed_for_failure
from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Contents, Retainer

GIB = 2**30


@pytest.mark.parametrize(("gib_of_each_part", "gib"), [(1, 6), (4, 8)])
def test_growth_that_the_last_walk_missed_counts_once_for_a_variable(gib_of_each_part, gib):
    runs = Retainer("runs[*]", bytes=gib_of_each_part * GIB, growth_bytes=6 * GIB, partly_seen=True)
    runs = runs._replace(trend="accumulating", gains=6, first_gain_at=10, last_gain_at=60)
    parts = tuple(runs._replace(part=part) for part in ("parameters", "gradients"))
    failure = FailedAllocation(60, live_bytes=9 * GIB, contents=Contents(60, {}, parts))
    [blamed] = blamed_for_failure(Record(60, failure=failure))
    assert blamed.bytes == blamed.growth_bytes == gib * GIB


@pytest.mark.parametrize("other", [{"reason": "view"}, {"part": "activations"}])
@pytest.mark.parametrize(("gib_seen", "partly_seen"), [(2, True), (6, False)])
def test_a_variable_that_is_listed_twice_shares_its_growth(other, gib_seen, partly_seen):
    kept = Retainer("kept[*]", growth_bytes=6 * GIB, partly_seen=partly_seen)
    kept = kept._replace(trend="accumulating", gains=6, first_gain_at=10, last_gain_at=60)
    quarter = gib_seen * GIB // 4
    entries = (kept._replace(bytes=3 * quarter), kept._replace(bytes=quarter, **other))
    failure = FailedAllocation(60, live_bytes=20 * GIB, contents=Contents(60, {}, entries))
    blamed = blamed_for_failure(Record(60, failure=failure))
    assert [each.growth_bytes / GIB for each in blamed] == [4.5, 1.5]
    assert [each.bytes / GIB for each in blamed] == [4.5, 1.5]
