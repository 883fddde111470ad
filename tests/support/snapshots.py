"""Small snapshots, for tests of what is judged and shown."""

from gpumem_exporter.analysis.growth import Finding
from gpumem_exporter.model.growth import Outlook, Room
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.pools import Pool, Site
from gpumem_exporter.model.snapshot import (
    Device,
    Holding,
    Snapshot,
)

CARD = Card(0, "GPU-0")


LEAK = Outlook(Finding("growing", 1, 1, 1, 1), 1, (Room("GPU-0", 1, 1),))


POOL = Pool("torch", 0, "", 1, 1, 1, 1, 1, 1, sites=(Site("a.py", 1, growth_bytes=1),))


def holding_alone(process, *holdings):
    holdings = holdings or [Holding(7, 2**30)]
    memory = Memory(2**34, 2**30, 2**33)
    devices = [
        Device(Card(n, f"GPU-{n}"), memory=memory, holdings=(each,))
        for n, each in enumerate(holdings)
    ]
    return Snapshot(False, None, "1", tuple(devices), {7: process})
