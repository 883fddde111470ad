"""Adds to each snapshot the findings that take a memory of earlier ones."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from gpumem_exporter.model.growth import Recurrence
from gpumem_exporter.model.snapshot import Allocation, Device, ProcessKey, Snapshot, Spin

from .faults import FaultHistory, Faults
from .load import LoadHistory
from .node_leaks import HeldLeak, follow_leaks, state_key
from .stalls import SPIN_MEMORY_SECONDS, SpinHistory, find_spinners
from .states import ProcessStanding, State, find_standings
from .waste import allocation_state, find_waste, is_watched
from .workloads import Workloads, count_deaths, mark_relapses

_UNSEEN_SECONDS = 3600  # how long a clock outlasts a time in which its subject can't be seen
# After a gap in the snapshots, it takes a few minutes to tell a spare context from one at work.
_GAP_SECONDS = 300
_Keys = Mapping[int, ProcessKey]


class _Clock(NamedTuple):
    """When a condition began, and when it was last seen to hold."""

    since: float
    seen_at: float


class FindingsState(msgspec.Struct):
    """All that `Findings` remembers. The state file has it under these field names.

    Times are in seconds since boot. A key joins the identifiers of its subject.
    """

    updated_at: float = 0
    resumed_at: float = 0  # the end of the last gap in the snapshots
    states: dict[str, tuple[State, _Clock]] = {}
    unused: dict[str, _Clock] = {}
    loads: dict[str, LoadHistory] = {}
    spins: dict[str, SpinHistory] = {}
    leaks: dict[str, HeldLeak] = {}
    workloads: Workloads = msgspec.field(default_factory=Workloads)
    counted_deaths: dict[str, Recurrence] = {}
    faults: FaultHistory = msgspec.field(default_factory=FaultHistory)
    accounts: dict[str, tuple[str, str]] = {}  # as `Snapshot.accounts`
    accounts_seen_at: dict[str, float] = {}


class Findings:
    """Follows one node. Give it every snapshot in turn, with its growth and allocations."""

    def __init__(self, history: FindingsState | None = None) -> None:
        self.history = history or FindingsState()
        self._faults = Faults(self.history.faults)

    def update(self, snapshot: Snapshot, keys: _Keys, now: float) -> Snapshot:
        """`keys` has each PID's process key, and `now` is in seconds since boot."""
        history = self.history
        if history.updated_at and now - history.updated_at > _GAP_SECONDS:
            history.resumed_at = now
        self._forget(now)
        snapshot = self._faults.update(snapshot, now)
        snapshot = count_deaths(snapshot, history.workloads, history.counted_deaths, now)
        snapshot = follow_leaks(snapshot, history.leaks, history.workloads, keys, now)
        snapshot = mark_relapses(snapshot, history.workloads, now)
        devices = zip(snapshot.devices, find_standings(snapshot), strict=True)
        snapshot = snapshot._replace(
            devices=tuple(self._device(*each, snapshot, keys, now) for each in devices),
        )
        if snapshot.devices:
            history.updated_at = now
        return snapshot._replace(accounts=self._accounts(snapshot, now))

    def _forget(self, now: float) -> None:
        history, oldest = self.history, now - _UNSEEN_SECONDS
        history.states = {
            key: (state, clock)
            for key, (state, clock) in history.states.items()
            if clock.seen_at >= oldest
        }
        history.unused = {key: at for key, at in history.unused.items() if at.seen_at >= oldest}
        history.loads = {
            uuid: load
            for uuid, load in history.loads.items()
            if load.samples and load.samples[-1].time >= oldest
        }
        history.spins = {
            key: spin
            for key, spin in history.spins.items()
            if now - spin.seen_at <= SPIN_MEMORY_SECONDS
        }

    def _device(
        self,
        device: Device,
        on_device: list[ProcessStanding],
        snapshot: Snapshot,
        keys: _Keys,
        now: float,
    ) -> Device:
        load = self.history.loads.setdefault(device.card.uuid, LoadHistory())
        load.add(device, now)
        flat = load.flat_load(device.power_limit_watts)
        spinners = {each.seat for each in find_spinners(on_device, snapshot)} if flat else set()
        judged = []
        for each in on_device:
            holding = each.holding
            key = state_key(device.card.uuid, *keys[holding.pid])
            if (seconds := self._state_seconds(key, each, now)) is not None:
                holding = holding._replace(state_seconds=seconds)
            if flat and each.seat in spinners:
                spin = self.history.spins.setdefault(key, SpinHistory(now, Spin(flat.power_ratio)))
                holding = holding._replace(spin=spin.add(flat, holding, now))
            elif key in self.history.spins and holding.active_seconds_10m is not None:
                self.history.spins[key].seconds = 0
            judged.append(each if holding is each.holding else each._replace(holding=holding))
        free, total = load.mean_free_bytes(), device.memory.total if device.memory else 0
        return device._replace(
            holdings=device.holdings and tuple(each.holding for each in judged),
            allocations=self._allocations(device, judged, snapshot, now),
            waste=tuple(find_waste(device, judged, snapshot)),
            mean_free_share=free / total if total and free is not None else None,
            least_unattributed_bytes=load.least_unattributed_bytes(),
        )

    def _state_seconds(self, key: str, standing: ProcessStanding, now: float) -> float | None:
        states = self.history.states
        if not standing.state:
            states.pop(key, None)
            return None
        state, clock = states.get(key, (None, _Clock(now, now)))
        since = clock.since if state == standing.state else now
        states[key] = (standing.state, _Clock(since, now))
        return standing.idle_seconds or now - since

    def _allocations(
        self, device: Device, on_device: list[ProcessStanding], snapshot: Snapshot, now: float
    ) -> tuple[Allocation, ...] | None:
        """Add how long each job has left the device unused. An idle context is no use either."""
        if device.allocations is None or not is_watched(device, snapshot):
            return device.allocations
        clocks, allocations, running = self.history.unused, [], set()
        for given in device.allocations:
            key = state_key(device.card.uuid, *given.owner.job)
            state = allocation_state(given, on_device)
            if state in ("unused", "idle"):
                clocks[key] = _Clock(clocks[key].since if key in clocks else now, now)
                running.add(key)
                given = given._replace(unused=state, unused_seconds=now - clocks[key].since)
            allocations.append(given)
        if not self.history.resumed_at or now - self.history.resumed_at >= _GAP_SECONDS:
            for key in clocks.keys() - running:
                if key.startswith(state_key(device.card.uuid, "")):
                    del clocks[key]
        return tuple(allocations)

    def _accounts(self, snapshot: Snapshot, now: float) -> dict[str, tuple[str, str]]:
        """Return each job's account. Only its allocation names that, so keep it for leftovers."""
        history = self.history
        allocations = [given for device in snapshot.devices for given in device.allocations or ()]
        accounts = history.accounts | {
            given.owner.job_id: (given.account, given.partition)
            for given in allocations
            if given.owner.job_id and (given.account or given.partition)
        }
        in_use = {owner.job_id: now for owner in snapshot.owners()} if accounts else {}
        seen_at = history.accounts_seen_at | in_use
        history.accounts_seen_at = {
            job: seen_at[job]
            for job in accounts.keys() & seen_at.keys()
            if now - seen_at[job] <= _UNSEEN_SECONDS
        }
        history.accounts = {job: accounts[job] for job in history.accounts_seen_at}
        return history.accounts
