"""Times with a zone's name, as reports print them."""

from zoneinfo import ZoneInfo

import pytest

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.times import flag_time

PARIS = ZoneInfo("Europe/Paris")


def seconds(text):
    return flag_time("--at", text, 0, PARIS)


def test_the_zones_name_tells_apart_the_hour_that_comes_twice():
    assert seconds("2026-10-25 02:30 CEST") == seconds("2026-10-25 00:30 UTC")
    assert seconds("2026-10-25 02:30 CET") == seconds("2026-10-25T01:30Z")


def test_another_zones_name_is_refused():
    with pytest.raises(UsageError, match="CET then, not EST"):
        seconds("2026-01-31 08:00 EST")
