import pytest

from tests.support.native import Toolchain


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("cuda"))
