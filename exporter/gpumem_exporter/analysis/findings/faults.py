"""Xid errors and lost GPUs, with who was on the GPU. The driver's event names no process."""

from collections.abc import Sequence

import msgspec

from gpumem_exporter.model.hardware import Xid
from gpumem_exporter.model.programs import DISPLAY_SERVERS
from gpumem_exporter.model.snapshot import Fault, FaultKind, Loss, Process, Snapshot, Tenant
from gpumem_exporter.model.xids import RECOVERY_XID, xid_kind

_FAULT_SECONDS = 3600  # how long an Xid is a finding
_BEFORE_LOSS_SECONDS = 1800
_JUST_BEFORE_SECONDS = 120
_EXIT_SECONDS = 30  # how long the program that caused an Xid may take to leave the GPU
_MOST_TENANTS, _MOST_FAULTS = 5, 100
_MOST_DEPARTED = 32  # for each GPU, the largest; a stream of short jobs must not fill the memory

_Seen = tuple[float, Process, int | None]  # when a process was last on a GPU, and what it held


class _Event(msgspec.Struct):
    """One Xid, which is settled once it is decided whom to blame."""

    seen_at: float
    xid: Xid
    tenants: tuple[Tenant, ...]  # the largest
    suspects: list[Tenant]  # who may have caused it; once settled, the one who did, or none
    is_settled: bool = False

    @property
    def subject(self) -> object:
        """The key under which a newer event replaces an older one.

        An unsettled event replaces none, or a storm of them would never be reported.
        """
        owners = frozenset(_groups(self.suspects))
        return self.xid.uuid, self.xid.xid, owners if self.is_settled else self.seen_at


class FaultHistory(msgspec.Struct):
    """The Xids of the last hour, and the GPUs that are lost."""

    events: list[_Event] = []
    losses: dict[int, Loss] = {}  # by the GPU's index, since a lost GPU may have no UUID


class Faults:
    """Adds the faults and the lost GPUs to each snapshot."""

    def __init__(self, history: FaultHistory) -> None:
        self._history = history
        self._known: set[Xid] = set()
        self._tenants: dict[int, dict[int, _Seen]] = {}  # by GPU and PID
        self._updated_at = 0.0

    def update(self, snapshot: Snapshot, now: float) -> Snapshot:
        history = self._history
        self._note_tenants(snapshot, now)
        history.events += [self._event(xid, now) for xid in snapshot.xids if xid not in self._known]
        self._known, self._updated_at = set(snapshot.xids), now
        for event in history.events:
            self._settle(event, now)
        # A program that faults again and again is one finding.
        latest = {
            event.subject: event
            for event in history.events
            if now - event.seen_at <= _FAULT_SECONDS
        }
        history.events = sorted(latest.values(), key=lambda event: event.seen_at)[-_MOST_FAULTS:]
        if snapshot.devices:
            lost = {device.card.gpu for device in snapshot.devices if not device.up}
            history.losses = {gpu: self._loss(gpu, snapshot.time, now) for gpu in lost}
        return snapshot._replace(
            faults=tuple(filter(None, map(self._fault, history.events))),
            devices=tuple(
                device if device.up else device._replace(loss=history.losses[device.card.gpu])
                for device in snapshot.devices
            ),
        )

    def _note_tenants(self, snapshot: Snapshot, now: float) -> None:
        """Note who is or just was on each GPU. A GPU that can't be listed keeps its tenants."""
        for gpu in {each.card.gpu for each in snapshot.devices if each.holdings is not None}:
            known = self._tenants.get(gpu, {}).items()
            departed = [
                (pid, seen)
                for pid, seen in known
                if now - _JUST_BEFORE_SECONDS <= seen[0] < self._updated_at
            ]
            departed.sort(key=lambda entry: -(entry[1][2] or 0))
            present = {pid: seen for pid, seen in known if seen[0] >= self._updated_at}
            self._tenants[gpu] = dict(departed[:_MOST_DEPARTED]) | present
        for device in snapshot.devices:
            for holding in device.holdings or ():
                size = holding.peak_bytes or holding.used_bytes  # it may be half torn down by now
                process = snapshot.processes[holding.pid]
                self._tenants[device.card.gpu][holding.pid] = (now, process, size)

    def _largest_tenants(self, gpu: int) -> tuple[Tenant, ...]:
        seen = self._tenants.get(gpu, {}).values()
        tenants = [Tenant.of(process, size) for _, process, size in seen]
        largest = sorted(tenants, key=lambda tenant: -(tenant.used_bytes or 0))[:_MOST_TENANTS]
        return tuple(sorted(largest, key=lambda tenant: tenant.owner.pid))

    def _event(self, xid: Xid, now: float) -> _Event:
        suspects = [
            Tenant.of(process, size)
            for seen_at, process, size in self._tenants.get(xid.gpu, {}).values()
            if seen_at >= self._updated_at and process.owner.command not in DISPLAY_SERVERS
        ]
        is_application = xid_kind(xid.xid) == "application"
        return _Event(now, xid, self._largest_tenants(xid.gpu), suspects if is_application else [])

    def _settle(self, event: _Event, now: float) -> None:
        """Blame the owner that was alone on the GPU, or else the only one whose process left."""
        if event.is_settled:
            return
        if len(_groups(event.suspects)) > 1:
            seen = self._tenants.get(event.xid.gpu, {})
            present = {pid for pid, (seen_at, _, _) in seen.items() if seen_at == now}
            left = [each for each in event.suspects if each.owner.pid not in present]
            if not left and now - event.seen_at < _EXIT_SECONDS:
                return
            event.suspects = left if len(_groups(left)) == 1 else []
        event.suspects, event.is_settled = event.suspects[:1], True

    def _fault(self, event: _Event) -> Fault | None:
        kind = self._kind(event.xid)
        # An alert's labels must not change, so a fault waits until its owner is settled.
        if not (kind and event.is_settled):
            return None
        owner = event.suspects[0].owner if event.suspects else None
        return Fault(event.xid, kind, event.tenants, owner)

    def _kind(self, xid: Xid) -> FaultKind | None:
        kind = xid_kind(xid.xid)
        if kind == "hardware_if_recovery":
            others = (event.xid for event in self._history.events if event.xid.gpu == xid.gpu)
            return "hardware" if any(each.xid == RECOVERY_XID for each in others) else "other"
        return kind if kind in ("application", "hardware", "other") else None

    def _loss(self, gpu: int, unix_time: float, now: float) -> Loss:
        events = [
            event
            for event in self._history.events
            if event.xid.gpu == gpu
            and now - event.seen_at <= _BEFORE_LOSS_SECONDS
            and self._kind(event.xid)
        ]
        # Work often dies of the hardware's Xid, minutes before the GPU is lost.
        failures = [event.tenants for event in events if self._kind(event.xid) == "hardware"]
        tenants = next(filter(None, reversed(failures)), self._largest_tenants(gpu))
        loss = self._history.losses.get(gpu, Loss(unix_time, (), tenants))
        xids = dict.fromkeys([*loss.xids, *(event.xid.xid for event in events)])
        return loss._replace(xids=tuple(xids))


def _groups(tenants: Sequence[Tenant]) -> set[tuple[str, ...]]:
    return {tenant.owner.worker_group for tenant in tenants}
