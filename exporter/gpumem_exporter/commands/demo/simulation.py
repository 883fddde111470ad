"""The real tracker, fed by the simulated sources."""

import re
import time
from collections.abc import Collection

from gpumem_exporter.config import Config, ProcessesConfig
from gpumem_exporter.model.snapshot import Snapshot
from gpumem_exporter.node.tracker import Tracker
from gpumem_exporter.sources.host.accounts import Accounts

from . import scenario
from .sources import (
    SimulatedAllocations,
    SimulatedDriver,
    SimulatedHost,
    SimulatedNode,
    SimulatedPods,
)

_WARM_UP_MINUTES = 235


class Simulation:
    def __init__(self, incidents: Collection[str], began: float, speed: float = 1) -> None:
        """`began` is the wall-clock time of simulated minute 0."""
        self._minute, self._speed = 0.0, speed
        self._live_since: float | None = None
        node = SimulatedNode(incidents, began, speed)
        watch = (re.compile(re.escape(scenario.WATCH_PATTERN)),)
        self.tracker = Tracker(
            SimulatedDriver(node, self._clock),
            SimulatedHost(node),
            Accounts(scenario.ACCOUNTS.__getitem__),
            SimulatedPods(node),
            Config(processes=ProcessesConfig(watch=watch)),
            simulated=True,
        )
        self.tracker.allocations.sources = [SimulatedAllocations(node)]

    def snapshot_at(self, minute: float) -> Snapshot:
        """Return the snapshot of a simulated minute. Minutes must rise from call to call."""
        self._minute = minute
        return self.tracker.snapshot()

    def warm_up(self) -> None:
        """Give the tracker some history, so that the page has verdicts from the first request."""
        for minute in range(-_WARM_UP_MINUTES, 0):
            self.snapshot_at(minute)

    def run_live(self) -> None:
        self._live_since = time.monotonic()

    def _clock(self) -> float:
        if self._live_since is None:
            return self._minute
        return (time.monotonic() - self._live_since) * self._speed / 60
