"""Asks the kubelet in the background which pod has which GPU, so that no scrape waits on it."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from gpumem_exporter.model.ledger import Ledger
from gpumem_exporter.model.snapshot import Device
from gpumem_exporter.plumbing.threads import start_thread

from .api_objects import AllocatedDevice
from .device_ids import DRA_DRIVER
from .pod_watch import ApiError, PodWatcher
from .pods import Pod

if TYPE_CHECKING:  # gRPC costs 20 MiB, which a node without a kubelet must not pay
    from .pod_ledger import Listing

log = logging.getLogger(__name__)

POLL_SECONDS = 10.0
# A kubelet that is away starts no pod, so its last answer holds while it restarts.
OLDEST_ANSWER_SECONDS = 60.0
_CLAIM_RETRY_SECONDS = 300

_Claim = tuple[str, str]  # namespace and name


class KubeletAllocations:
    """The AllocationSource for Kubernetes."""

    def __init__(self, socket: Path, pods: PodWatcher) -> None:
        self._socket, self._pods = socket, pods
        self._claims = _ClaimReader(pods)
        self._answer: tuple[Listing, float] | None = None  # with the time when it came
        self._seconds = 0.0
        self._problem = "the kubelet has not answered yet"
        self._has_kubelet = self._has_dra = False
        self._ledger: tuple[object, Ledger] | None = None  # with what it was made from
        self._tried, self._stopped = threading.Event(), threading.Event()

    def start(self, patience: float) -> None:
        """Wait a little for the first answer, so that a restart leaves no gap in the series."""
        self._look_for_a_kubelet()
        start_thread("kubelet", self._run)
        self._tried.wait(patience)

    def stop(self) -> None:
        self._stopped.set()

    def read(self, devices: Sequence[Device]) -> Ledger | None:
        if not self._has_kubelet:
            return None
        listing, answered_at = self._answer or (None, 0.0)
        if not listing or time.monotonic() - answered_at > OLDEST_ANSWER_SECONDS:
            problem = self._problem or "the kubelet's last answer is too old"
            return Ledger({}, (), self._seconds, f"pods' GPUs are unknown: {problem}")
        if listing.listed and not listing.pods:
            problem = "pods' GPUs are unknown until the API server has listed this node's pods"
            return Ledger({}, (), self._seconds, problem)
        from .pod_ledger import build_ledger

        live = frozenset(uid for uid, pod in self._pods.all().items() if pod.needs.is_active)
        inputs = answered_at, live, [(d.card, d.instance, bool(d.memory)) for d in devices]
        if not self._ledger or self._ledger[0] != inputs:
            self._ledger = inputs, build_ledger(listing, devices, live)
        return self._ledger[1]._replace(seconds=self._seconds)

    def _look_for_a_kubelet(self) -> None:
        in_a_cluster = self._pods.status(needed=False) is not None
        # Only root may look into the socket's folder, so the folder itself must count.
        self._has_kubelet |= in_a_cluster or os.path.exists(self._socket.parent)

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._look_for_a_kubelet()
            if self._has_kubelet:
                began = time.monotonic()
                try:
                    self._answer, self._problem = (self._ask(), time.monotonic()), ""
                except Exception as error:  # whatever it is, this thread must live and say so
                    self._problem = str(error) or repr(error)
                self._seconds = time.monotonic() - began
            self._tried.set()
            self._stopped.wait(POLL_SECONDS)

    def _ask(self) -> "Listing":
        from .pod_ledger import Listing
        from .pod_resources import list_offered, list_pods

        pods = self._pods.all()  # first: a name must not be taken for a pod that came after
        listed = list_pods(self._socket)
        claims = self._claims.read(pods)
        containers = (container for pod in listed for container in pod.containers)
        drivers = {device.driver for container in containers for device in container.from_claims}
        drivers |= {device.driver for devices in claims.values() for device in devices}
        self._has_dra |= DRA_DRIVER in drivers
        return Listing(listed, list_offered(self._socket), pods, claims, self._has_dra)


class _ClaimReader:
    """Reads pods' DRA claims from the API server.

    The kubelet does not say which claims have admin access, and it omits the claims that no
    running container names.
    """

    def __init__(self, api: PodWatcher) -> None:
        self._api = api
        self._devices: dict[_Claim, list[AllocatedDevice] | None] = {}  # None if it was not found
        self._users: dict[_Claim, set[str]] = {}  # the UIDs of each claim's pods
        self._retry_at = 0.0

    def read(self, pods: Mapping[str, Pod]) -> dict[_Claim, list[AllocatedDevice]]:
        """Return the devices of each active pod's claims, leaving out those that are unreadable."""
        users: dict[_Claim, set[str]] = {}
        for uid, pod in pods.items():
            if pod.needs.is_active:
                for name in pod.needs.claims - {""}:
                    users.setdefault((pod.namespace, name), set()).add(uid)
        # A claim can't change while a pod uses it, but a later pod may get other devices by it.
        self._devices = {
            claim: devices
            for claim, devices in self._devices.items()
            if self._users[claim] & users.get(claim, set())
        }
        self._users = users
        for claim in users.keys() - self._devices.keys():
            if self._api.is_current() and time.monotonic() >= self._retry_at:
                try:
                    self._devices[claim] = self._fetch(*claim)
                except Exception as error:  # the ledger makes do without
                    if not self._retry_at:
                        log.warning("can't read a DRA claim, which needs `get` on them: %r", error)
                    self._retry_at = time.monotonic() + _CLAIM_RETRY_SECONDS
        return {claim: found for claim, found in self._devices.items() if found is not None}

    def _fetch(self, namespace: str, name: str) -> list[AllocatedDevice] | None:
        path = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"
        try:
            claim = self._api.fetch(quote(path))
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:  # just deleted, or Kubernetes is before 1.34
                return None
            raise
        results = claim["status"]["allocation"].get("devices", {}).get("results", [])
        return msgspec.convert(results, list[AllocatedDevice])
