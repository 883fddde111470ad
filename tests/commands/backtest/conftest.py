import pytest


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    """The client honours $HTTP_PROXY, and these tests talk only to loopback."""
    monkeypatch.setenv("no_proxy", "*")
