"""Ordinary leaks and their look-alikes, through `backtest`'s engine. All are simulated."""

import random

import pytest

from gpumem_exporter.commands.backtest import output
from gpumem_exporter.commands.backtest.records import Moment
from gpumem_exporter.commands.backtest.replay import replay
from gpumem_exporter.commands.backtest.summary import Summary
from gpumem_exporter.commands.backtest.thresholds import load_thresholds

MIB = 2**20
THRESHOLDS = load_thresholds(None, ())
PAGE, SLOW, HEADROOM = "GPUMemoryLeak", "GPUMemoryLeakSlow", "GPUMemoryHeadroomLow"


def backtest(mib, minutes, total=81559, every=1, owner=lambda minute: (("pid", "7"),)):
    """Return the alerts, the fills and the printed text."""
    summary = Summary()
    moments = (
        Moment(60 * minute, "gpu", (), total * MIB, None, {owner(minute): int(mib(minute)) * MIB})
        for minute in range(0, minutes + 1, every)
    )
    alerts = replay(summary.watch(moments), THRESHOLDS, summary.fills.append)
    return alerts, summary.fills, output.as_text(alerts, summary, THRESHOLDS, None)


def whole_gpu(minute):
    return ()


def names(alerts):
    return [alert.alertname for alert in alerts]


def paged_at(alerts):
    (page,) = (alert for alert in alerts if alert.alertname == PAGE)
    return page.starts_at / 60


def ramp(minute, start, end, low, high):
    return low + (high - low) * min(1, max(0, (minute - start) / (end - start)))


@pytest.mark.parametrize("period", [10, 40, 90, 160])
def test_a_leak_under_two_phases_pages_and_the_phases_alone_do_not(period):
    def phase(minute):
        return 10000 * (minute % period >= period / 2)

    alerts, _, _ = backtest(lambda minute: ramp(minute, 0, 720, 55000, 71200) + phase(minute), 719)
    assert paged_at(alerts) < 620
    assert backtest(lambda minute: 68000 + phase(minute), 1440)[0] == []


@pytest.mark.parametrize(("earlier", "lasted"), [(70000, 500), (79500, 120)])
def test_a_leak_after_a_higher_level_pages(earlier, lasted):
    def mib(minute):
        return earlier if minute < lasted else ramp(minute, lasted, lasted + 150, 20000, 81200)

    assert paged_at(backtest(mib, lasted + 150)[0]) < lasted + 125


def test_a_collectors_climb_back_to_its_old_level_does_not():
    assert backtest(lambda minute: 30000 + 400 * (minute % 100), 1440)[0] == []


def test_a_ratchet_gets_a_ticket_before_its_last_step_and_a_page_once_the_card_is_full():
    alerts, _, text = backtest(lambda minute: 30500 + 4500 * min(4, minute // 15), 70, 49140)
    assert names(alerts) == [HEADROOM, PAGE]
    assert 45 <= alerts[0].starts_at / 60 < 50
    assert 60 <= paged_at(alerts) < 65
    assert "in 4 equal steps" in text


@pytest.mark.parametrize(
    "levels", [(10000, 14500, 19000, 23500, 28000), (21000, 34000, 42000, 46500, 48000)]
)
def test_steps_that_leave_room_or_that_shrink_are_no_leak(levels):
    alerts, fills, _ = backtest(lambda minute: levels[min(4, minute // 15)], 400, 49140)
    assert names(alerts) == ([HEADROOM] if levels[-1] > 47000 else [])
    assert not any(alert.stairs for alert in alerts)
    assert fills == []


def test_a_page_that_counts_on_a_spike_names_it():
    def mib(minute):
        creep = 960 + 7.5 * max(0, minute - 100) + random.Random(minute).uniform(-60, 60)
        return 7300 if minute in (107, 148) else creep

    (page,), _, text = backtest(mib, 240, 8192)
    assert page.spike_bytes == pytest.approx(6 * 2**30, rel=0.05)
    assert "if a spike of 6." in text


def test_a_leak_that_rests_at_night_and_at_weekends_is_one_ticket():
    def mib(minute):
        working = (at for at in range(0, minute, 20) if at % 1440 < 540 and at // 1440 % 7 < 5)
        return 400 + 33 * len(list(working))

    (ticket,), _, _ = backtest(mib, 12 * 1440, 12288, every=20)
    assert (ticket.alertname, ticket.ends_at) == (SLOW, None)


def test_a_leak_at_its_limit_keeps_its_page_until_its_memory_is_released():
    def mib(minute):
        return min(20000 + 170 * minute, 80300) if minute < 3000 else 20000

    alerts, (fill,), _ = backtest(mib, 3100)
    (page,) = (alert for alert in alerts if alert.alertname != SLOW)
    assert (page.alertname, page.ends_at / 60) == (PAGE, pytest.approx(3010, abs=2))
    assert 355 <= fill.at / 60 < 400


def test_a_page_for_growth_that_stops_with_room_left_ends():
    (page,), fills, _ = backtest(lambda minute: ramp(minute, 0, 200, 20000, 70000), 500)
    assert 260 <= page.ends_at / 60 < 290
    assert fills == []


@pytest.mark.parametrize("owner", [whole_gpu, lambda minute: (("pid", str(minute // 21 + 1)),)])
def test_a_restart_loop_fills_the_card_and_pages_early_from_its_second_life(owner):
    def mib(minute):
        return 0 if minute % 21 == 20 and owner is whole_gpu else 1900 + 1185 * min(19, minute % 21)

    alerts, fills, text = backtest(mib, 210, 24564, owner=owner)
    assert [fill.recurrence.times for fill in fills] == list(range(1, 11))
    assert names(alerts) == [PAGE] * 9
    assert 21 < alerts[0].starts_at / 60 < 30
    assert "the tenth time in 3 hours, about every 21 minutes" in text


def test_the_next_life_does_not_page_for_loading_its_model_or_for_staying_level():
    def mib(minute):
        return 20000 + 1020 * minute if minute <= 60 else ramp(minute, 61, 69, 500, 60000)

    def owner(minute):
        return (("pid", "1" if minute <= 60 else "2"),)

    alerts, (_,), _ = backtest(mib, 300, owner=owner)
    assert {dict(alert.labels)["pid"] for alert in alerts} == {"1"}


def test_nor_for_warming_up_if_the_earlier_life_ended_in_a_jump():
    def mib(minute):
        return (
            20000
            if minute < 180
            else 81000
            if minute == 180
            else ramp(minute, 181, 230, 20000, 28000)
        )

    alerts, (fill,), _ = backtest(
        mib, 400, owner=lambda minute: (("pid", str(1 + (minute > 180))),)
    )
    assert (alerts, fill.recurrence.leaked) == ([], False)
