"""What a history gives for a graph."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpumem_exporter.analysis.growth.history import History
from gpumem_exporter.analysis.growth.outlook import Holders
from gpumem_exporter.node import state

HOUR = 3600


def history_of(samples, step=60):
    history = History(step, 9)
    for sample in samples:
        history.add(*sample)
    return history


def test_the_past_follows_the_samples_more_finely_towards_now():
    now = 30 * HOUR
    points, gaps = history_of((t, t) for t in range(0, now + 1, 20)).past(now, 4 * HOUR)
    times = sorted({at for at, _ in points})
    assert (gaps, points[-1], points) == ([], (0, now), sorted(points))
    assert -4 * HOUR <= times[0] < -3.8 * HOUR
    assert (times[1] - times[0], times[-2] - times[-3]) == (480, 60)
    assert all(abs(size - (now + at)) <= 480 for at, size in points)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(2, 40)), min_size=1, max_size=25))
def test_no_point_lies_where_nothing_was_seen_however_many_gaps_there_are(spells):
    seen, minute = [], 0
    for watched, missed in spells:
        seen += range(minute, minute + watched)
        minute += watched + missed
    history = history_of((60 * each, each) for each in [*seen, minute])
    points, gaps = history.past(60 * minute, 48 * HOUR)
    assert len(gaps) == min(len(spells), 16)
    for missed in set(range(minute)) - set(seen):
        assert any(start < 60 * (missed - minute) < end for start, end in gaps)
    assert not any(start < at < end for at, _ in points for start, end in gaps)
    assert {size for _, size in points} <= {*seen, minute}


def test_steps_shorter_than_the_time_between_scrapes_make_no_gaps():
    assert history_of(((t, 1) for t in range(0, 200, 20)), step=1).past(180, HOUR).gaps == []


def test_gaps_survive_a_restart_which_is_one_more():
    holders, holder = Holders(), ("device", ("GPU-0",))
    for minute in (*range(10), *range(20, 30)):
        holders.detector(holder).add(60 * minute, 1)
    saved = state.encode(state.State(holders), "boot")
    for text, expected in ((saved, [10, 5]), (saved.replace(b'"gaps"', b'"other"'), [5])):
        restored = state.decode(text, "boot", 60).holders.detectors[holder]
        restored.add(60 * 35, 1)
        gaps = restored.history.past(60 * 35, HOUR).gaps
        assert [(end - start) / 60 for start, end in gaps] == expected
