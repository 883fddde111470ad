import json
from types import SimpleNamespace

import pytest

from gpumem_exporter.cli import main
from tests.commands.backtest.conftest import _no_proxy  # noqa: F401
from tests.commands.report.past import Past, unix
from tests.commands.report.servers import SERVERS


@pytest.fixture(scope="module", params=SERVERS, ids=lambda server: server.__name__)
def url(request, tmp_path_factory):
    """Each kind of server in turn, with what the module's `make_past` adds."""
    request.module.make_past(past := Past())
    with request.param(tmp_path_factory.mktemp("past"), past.series()) as address:
        yield address


@pytest.fixture
def report(url, capfd, monkeypatch):
    """Runs the command at minute 300, or at `now`."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments, now=300):
        monkeypatch.setattr(
            "gpumem_exporter.commands.report.command.time",
            SimpleNamespace(time=lambda: unix(now) + 1),
        )
        status = main(["report", "--prometheus", url, "--timezone=UTC", *map(str, arguments)])
        text, errors = capfd.readouterr()
        data = json.loads(text) if "--json" in arguments and text else None
        return SimpleNamespace(status=status, text=text, errors=errors, data=data)

    return run
