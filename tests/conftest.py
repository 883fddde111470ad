"""Fixtures for every suite that runs the exporter."""

import os
import signal
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from gpumem_exporter.probe.native import build as tracer
from tests.support import standin
from tests.support.exporter import serving
from tests.support.puppet import Puppet

pytest.register_assert_rewrite("tests.support.whole_job", "tests.gpu.zoo.cases")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    # A shell's background job ignores SIGINT, and the programs that tests interrupt would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not tracer.is_current():
        tracer.build()


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("library"))


@pytest.fixture
def driver(tmp_path, library):
    return standin.Driver(tmp_path / "driver", library)


@pytest.fixture
def open_gpu(driver, tmp_path):
    """An expression with which a puppet opens GPU 0's device file.

    The exporter searches the whole machine for that file's holders. So the file is numbered after
    this process, or the orphans of suites that run at the same time would be found too.
    """
    driver.devices[0].minor = minor = 1000 + os.getpid()
    driver.save()
    (tmp_path / "dev").mkdir()
    return f"os.open('{tmp_path}/dev/nvidia{minor}', os.O_CREAT)"


@pytest.fixture
def puppet():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Puppet(*args, **options)))


@pytest.fixture
def serve(tmp_path, driver):
    """Starts exporters on the stand-in driver."""
    with ExitStack() as stack:

        def start(*arguments, env=None, **options):
            env = driver.environment | (env or {})
            return stack.enter_context(serving(tmp_path, *arguments, env=env, **options))

        yield start
