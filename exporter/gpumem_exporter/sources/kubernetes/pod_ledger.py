"""Turns the kubelet's list of pods and devices into a ledger of this node's GPUs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumem_exporter.model.jobs import Job
from gpumem_exporter.model.ledger import Ledger
from gpumem_exporter.model.snapshot import Allocation, Device
from gpumem_exporter.model.text import label_value

from .api_objects import AllocatedDevice
from .device_ids import DRA_DRIVER, DeviceIds, is_gpu_resource, without_replica
from .pod_resources import ClaimedDevice, ContainerDevices, ListedPod, PluginDevice
from .pods import Pod, Slice, pod_owner

# Older releases of Volcano's plugin offer this many memory blocks for any card.
_VOLCANO_FIXED_BLOCKS = 32767


class Listing(NamedTuple):
    """One answer of the kubelet, with what the API server had said before it."""

    listed: Sequence[ListedPod]
    offered: Sequence[PluginDevice] | None  # None if the kubelet would not say
    pods: Mapping[str, Pod]  # by uid
    # The devices of each DRA claim that could be read, by namespace and name.
    claims: Mapping[tuple[str, str], Sequence[AllocatedDevice]]
    has_dra: bool  # NVIDIA's DRA driver has been seen on this node


def build_ledger(listing: Listing, devices: Sequence[Device], live_uids: frozenset[str]) -> Ledger:
    """Build the ledger. `live_uids` are the pods that have not ended or been deleted since."""
    builder = _LedgerBuilder(listing, devices)
    # The kubelet gives no uid, so a name means only a pod that it had accepted before it answered.
    uids = {
        (pod.namespace, pod.name): uid for uid, pod in listing.pods.items() if pod.needs.start_time
    }
    times_listed = Counter((each.namespace, each.name) for each in listing.listed)
    unlisted = set(live_uids & set(uids.values()))
    for each in listing.listed:
        uid = uids.get((each.namespace, each.name))
        if uid is None or times_listed[each.namespace, each.name] > 1:
            builder.add_unknown_pod(each)
        elif uid in live_uids:  # an older kubelet also lists the pods that have ended
            builder.add_pod(uid, each.containers)
            unlisted.discard(uid)
    for uid in unlisted:  # as just after the kubelet's restart
        builder.note_unlisted_devices(listing.pods[uid], ())
    return builder.ledger()


class _Grant(NamedTuple):
    device: Device
    container: str
    part: float | None  # of the device; None if its size, or that it is the pod's, is unknown


class _LedgerBuilder:
    """Sorts the devices into given, free and unknown, one pod at a time."""

    def __init__(self, listing: Listing, devices: Sequence[Device]) -> None:
        self._listing, self._devices, self._ids = listing, devices, DeviceIds(devices)
        held = (d for pod in listing.listed for each in pod.containers for d in each.from_plugins)
        gpus = {*held, *(listing.offered or ())}
        self._gpu_resources = {each.resource for each in gpus}
        self._hands_out_gpus = bool(gpus) or listing.has_dra
        self._replicas = Counter(without_replica(name) for name in {each.id for each in gpus})
        # Volcano's plugin offers a card's memory as UUID-memory-0, UUID-memory-1 and so on.
        blocks = {each.id for each in listing.offered or () if "-memory-" in each.id}
        self._memory_blocks = Counter(name.partition("-memory-")[0] for name in blocks)
        self._given: dict[str, list[Allocation]] = {}
        self._unknown: set[str] = set()
        self._any_may_be_given = False
        self._fully_known: set[Job] = set()
        self._problem = ""

    def add_pod(self, uid: str, containers: Sequence[ContainerDevices]) -> None:
        pod = self._listing.pods[uid]
        containers = [*containers, self._omitted_claims(pod, containers)]
        grants, complete = self._grants(pod.namespace, pod, containers)
        for device, container, part in grants:
            if part is None or pod.needs.shares_a_reservation:
                self._unknown.add(device.card.uuid)
                complete = False
            else:
                allocation = _allocation(uid, pod, container, part)
                self._given.setdefault(device.card.uuid, []).append(allocation)
        complete &= not self.note_unlisted_devices(pod, containers)
        if complete and not (pod.needs.serves_the_node or pod.needs.shares_a_reservation):
            self._fully_known.add(pod_owner(pod).job)

    def add_unknown_pod(self, listed: ListedPod) -> None:
        """Mark a pod's GPUs as unknown. Without the pod's labels, they would look unused."""
        grants, _ = self._grants(listed.namespace, None, listed.containers)
        self._unknown.update(grant.device.card.uuid for grant in grants)

    def note_unlisted_devices(self, pod: Pod, containers: Sequence[ContainerDevices]) -> bool:
        """Return whether the pod has more devices than are listed, as an init container may."""
        listed = Counter(d.resource for d in {d for each in containers for d in each.from_plugins})
        lacks_devices = any(
            count > listed[resource]
            for resource, count in pod.needs.devices.items()
            if resource in self._gpu_resources or is_gpu_resource(resource)
        )
        claims = {device.claim for each in containers for device in each.from_claims}
        lacks_claims = any(
            self._listing.claims.get((pod.namespace, name)) != []
            for name in pod.needs.claims - claims
        )
        claims_may_be_gpus = self._listing.has_dra or not self._gpu_resources
        self._any_may_be_given |= lacks_devices or (lacks_claims and claims_may_be_gpus)
        is_running = bool(containers) and pod.needs.phase == "Running"
        if lacks_claims and is_running and not (claims or self._hands_out_gpus):
            self._problem = "the kubelet lists no DRA claims, as it does from Kubernetes 1.34"
        return lacks_devices or lacks_claims

    def ledger(self) -> Ledger:
        managed = self._managed()
        free = set() if self._any_may_be_given else managed - self._unknown
        given: dict[str, list[Allocation]] = {uuid: [] for uuid in free} | self._given
        # Where nothing hands GPUs out, every pod must help itself.
        fully_known = self._fully_known if self._hands_out_gpus else ()
        return Ledger(given, fully_known, problem=self._problem)

    def _omitted_claims(self, pod: Pod, containers: Sequence[ContainerDevices]) -> ContainerDevices:
        """Return the devices of the claims that the kubelet lists under no container."""
        listed = {device.claim for container in containers for device in container.from_claims}
        devices = [
            ClaimedDevice(name, each.driver, each.device)
            for name in sorted(pod.needs.claims - listed)
            for each in self._listing.claims.get((pod.namespace, name), ())
        ]
        return ContainerDevices("", [], devices)

    def _managed(self) -> set[str]:
        """Return the devices that the kubelet could give. Only those can be known to be free."""
        if self._listing.has_dra or self._listing.offered is None:
            found: list[Device | None] = list(self._devices)
        else:
            found = [self._ids.of_plugin(id_) or self._ids.of_slot(id_) for id_ in self._replicas]
        uuids = {device.card.uuid for device in found if device}
        instances = (d.card for d in self._devices if d.card.parent_uuid in self._unknown)
        return uuids - {card.uuid for card in instances} - {""}

    def _grants(
        self, namespace: str, pod: Pod | None, containers: Sequence[ContainerDevices]
    ) -> tuple[list[_Grant], bool]:
        """Return the containers' GPUs, and whether those are all that they may use."""
        grants, unmapped, has_admin_access, slots_in = [], [], False, ""
        for container in containers:
            ids = (without_replica(each.id) for each in container.from_plugins)
            for name, held in Counter(ids).items():
                if device := self._ids.of_plugin(name):
                    grants.append(_Grant(device, container.name, held / self._replicas[name]))
                elif self._ids.of_slot(name):
                    slots_in = slots_in or container.name
                else:
                    unmapped.append(name)
            for claim, driver, name in container.from_claims:
                if driver != DRA_DRIVER or name.startswith("gpu-vfio-"):  # that is a VM's
                    continue
                allocated = self._listing.claims.get((namespace, claim))
                if any(each.admin_access and each.device == name for each in allocated or ()):
                    has_admin_access = True
                elif device := self._ids.of_claim(name):
                    may_only_watch = allocated is None and pod and pod.needs.serves_the_node
                    grants.append(_Grant(device, container.name, None if may_only_watch else 1))
                else:
                    unmapped.append(name)
        if slots_in and pod:
            unmapped += self._add_slices(grants, pod, slots_in)
        if unmapped:
            self._problem = (
                f"the kubelet gave out {label_value(unmapped[0])!r}, which matches no device here"
            )
        self._any_may_be_given |= bool(unmapped or (slots_in and not pod))
        return grants, not (unmapped or has_admin_access)

    def _add_slices(self, grants: list[_Grant], pod: Pod, container: str) -> list[str]:
        """Add the pod's slices to `grants`. Return the names that match no device."""
        unmapped = [] if pod.needs.slices else [f"a part of a GPU to {pod.name}"]
        for part in pod.needs.slices:
            device = self._ids.of_plugin(part.uuid)
            if device and not device.partitioned:
                grants.append(_Grant(device, container, self._share(part, device)))
            else:
                unmapped.append(part.uuid)
        return unmapped

    def _share(self, part: Slice, device: Device) -> float | None:
        """Return the slice's share of memory or of cores, whichever is larger. None if unknown."""
        total_mib = device.memory.total / 2**20 if device.memory else 0
        blocks = self._memory_blocks[part.uuid]
        if part.in_blocks and blocks not in (0, _VOLCANO_FIXED_BLOCKS):
            memory = part.memory / blocks
        elif total_mib and (not part.in_blocks or part.memory > total_mib / 2):
            memory = part.memory / total_mib  # so many blocks fit only if each is 1 MiB
        else:
            return 1 if part.cores >= 1 else None
        return min(1, max(memory, part.cores)) or None


def _allocation(uid: str, pod: Pod, container: str, part: float) -> Allocation:
    owner = pod_owner(pod)._replace(container=label_value(container))
    if not owner.user and (user := pod.needs.uids.get(container)) is not None:
        owner = owner._replace(user=str(user or "root"))
    return Allocation(owner, part, pod.needs.start_time, pod_uid=uid)
