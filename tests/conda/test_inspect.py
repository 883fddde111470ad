"""`inspect` on each Python that it supports."""

import pytest

from tests.commands.inspect.test_command import inspect, server
from tests.commands.inspect.test_entry import check_wait
from tests.support.tools import ROOT

pytestmark = pytest.mark.long


@pytest.fixture(params=["3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def python(request):
    return ROOT / ".tools/conda" / request.param / "bin/python"


def test_it_names_what_holds_the_memory(python, driver, tmp_path):
    with server(driver, 0, python) as pid:
        text, _ = inspect(driver, tmp_path, pid, 0)
    assert "Holds service.weights (1.0 GiB)" in text


def test_an_idle_event_loop_is_entered_and_its_timer_is_not_late(python):
    check_wait("asyncio", python)
