from tests.support.fixtures import driver, library, puppet, serve  # noqa: F401
