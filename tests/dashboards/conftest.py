from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.dashboards import fleets, history


@pytest.fixture(scope="session")
def histories(tmp_path_factory):
    """Each fleet's folder and series, by name."""
    plans = {site: (fleets.with_incidents(site), fleets.LAST_MINUTE) for site in fleets.SITES}
    healthy = [fleets.node(fleets.WELL)]
    plans |= {
        "troubled": (fleets.troubled(), fleets.TROUBLE_SEEN),
        "healthy": (healthy, fleets.TROUBLE_SEEN),
        "no rules": (healthy, fleets.TROUBLE_SEEN, False),
    }
    folders = {name: tmp_path_factory.mktemp("fleet") for name in plans}

    def make(name):
        series = history.replay(folders[name], *plans[name])
        history.store(folders[name], series)
        return name, (folders[name], series)

    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(make, plans))


@pytest.fixture(scope="module")
def servers(histories, tmp_path_factory):
    """A Prometheus for each fleet, and one that is empty."""
    folders = {name: folder for name, (folder, _) in histories.items()}
    folders["empty"] = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        yield {name: stack.enter_context(history.prometheus(f)) for name, f in folders.items()}
