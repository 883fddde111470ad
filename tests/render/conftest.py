import pytest

from gpumem_exporter.cli import INCIDENTS
from gpumem_exporter.commands.demo.simulation import Simulation


@pytest.fixture(scope="session")
def simulation():
    """The demo's snapshots, one for each minute."""
    simulation = Simulation(INCIDENTS, began=1e9)
    simulation.warm_up()
    return [simulation.snapshot_at(minute) for minute in range(170)]
