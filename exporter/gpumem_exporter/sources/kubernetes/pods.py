"""Turns a pod's manifest into the few facts that the exporter keeps."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import msgspec

from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.model.endings import KILLED, Ending
from gpumem_exporter.model.snapshot import GpuQuota, Owner, SourceStatus
from gpumem_exporter.model.text import MAX_LABEL_LENGTH, label_value

from .api_objects import ContainerSpec, ContainerStatus, Manifest, Metadata

_QUANTITY = re.compile(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)([mkKMGTPE]?)(i?)")
_MAX_QUANTITY = 2**63
_CRON_RUN = re.compile(r"(.+)-([0-9]{8})")
_WEEK_MINUTES = 7 * 24 * 60

# HAMi and Volcano choose a pod's GPUs themselves, and record UUID,TYPE,MEMORY,PERCENT_OF_CORES for
# each. ":" separates GPUs, and ";" separates containers.
_HAMI_ANNOTATION = "hami.io/vgpu-devices-allocated"
_VOLCANO_ANNOTATION = "volcano.sh/vgpu-ids-new"
_SLICE = re.compile(r"([^,]+),[^,]*,([0-9]{1,12}),([0-9]{1,4})(?:,.*)?")
_MAX_SLICES = 256
# KAI and Run:ai let one pod reserve a GPU, and start others on it. Both kinds have this label.
_RESERVATION_LABEL = "runai-gpu-group"
# All of a hub's pods run under one uid. This annotation is unescaped, unlike the label.
_HUB_USER = ("hub.jupyter.org/username", "user")
_SYSTEM_OWNERS = ("DaemonSet", "Node", "ClusterPolicy", "NVIDIADriver")
_SYSTEM_NAMES = ("nvidia-cuda-validator-", "mps-control-daemon-")


class Container(NamedTuple):
    name: str
    memory_limit: int | None = None
    gpu_quota: GpuQuota | None = None


class Slice(NamedTuple):
    """The part of a GPU that HAMi or Volcano gave to a container."""

    uuid: str
    memory: int  # HAMi's is in MiB. Volcano's is in blocks of `gpuMemoryFactor` MiB.
    cores: float  # a ratio
    in_blocks: bool


class Needs(NamedTuple):
    """What a pod's manifest says about its devices, and the kubelet's list leaves out."""

    start_time: float | None = None  # when the kubelet accepted the pod
    phase: str = ""
    devices: Mapping[str, int] = {}  # how many of each resource device plugins must give it
    claims: frozenset[str] = frozenset()  # its DRA claims; "" for one that has no name yet
    slices: tuple[Slice, ...] = ()
    uids: Mapping[str, int] = {}  # by container, where its image does not decide
    shares_a_reservation: bool = False
    serves_the_node: bool = False  # as the GPU Operator's pods do, which see every GPU by design

    @property
    def is_active(self) -> bool:
        return self.start_time is not None and self.phase not in ("Succeeded", "Failed")


class Pod(NamedTuple):
    namespace: str
    name: str
    workload: str
    containers: dict[str, Container]  # by the runtime's ID
    labels: dict[str, str]  # allow-listed, under our names
    needs: Needs = Needs()
    endings: Mapping[str, Ending] = {}  # of its last containers, by the runtime's ID


class Pods(Protocol):
    """This node's pods, by UID."""

    def get(self, uid: str) -> Pod | None: ...

    def ending(self, container_id: str) -> Ending | None:
        """How a container ended, once the kubelet has said so. It outlasts the pod."""

    def is_current(self) -> bool:
        """Whether a pod that is not here is really not on this node."""

    def status(self, needed: bool) -> SourceStatus | None:
        """`needed`: a GPU process is in a pod. None if Kubernetes plays no part here."""


def is_static(uid: str) -> bool:
    """Whether this is a static pod's UID, a hash. Such a pod runs whatever the API server says."""
    return "-" not in uid


def cgroup_uid(pod: dict[str, Any]) -> str:
    """Return the UID in the pod's cgroup path. Raises msgspec.ValidationError."""
    metadata = msgspec.convert(pod.get("metadata"), Metadata)
    mirrored = metadata.annotations.get("kubernetes.io/config.mirror", "")
    # Anyone can write that annotation, so it must not displace an ordinary pod.
    return mirrored if mirrored and is_static(mirrored) else metadata.uid


def parse_pod(pod: dict[str, Any], config: KubernetesConfig) -> Pod:
    """Parse a manifest. Raises msgspec.ValidationError only if its metadata is malformed."""
    try:
        manifest = msgspec.convert(pod, Manifest)
    except msgspec.ValidationError:  # still list the pod, or its processes would count as orphans
        manifest = Manifest(msgspec.convert(pod.get("metadata"), Metadata))
    metadata = manifest.metadata
    return Pod(
        metadata.namespace,
        metadata.name,
        _workload(metadata),
        _containers(manifest),
        _labels(metadata, config),
        _needs(manifest),
        _endings(manifest),
    )


def pod_owner(pod: Pod) -> Owner:
    """The labels that a pod gives its processes and allocations."""
    return Owner(
        pid=0,
        user=label_value(pod.labels.get("user", "")),
        namespace=label_value(pod.namespace),
        pod=label_value(pod.name),
        workload=label_value(pod.workload),
        extra=tuple((key, label_value(text)) for key, text in pod.labels.items() if key != "user"),
    )


def _labels(metadata: Metadata, config: KubernetesConfig) -> dict[str, str]:
    labels: dict[str, str] = {}
    for values, allowed in (
        (metadata.labels, config.pod_labels),
        (metadata.annotations, (*config.pod_annotations, _HUB_USER)),
    ):
        for key, label in allowed:
            if value := values.get(key):
                labels.setdefault(label, value[:MAX_LABEL_LENGTH])
    return labels


def _workload(metadata: Metadata) -> str:
    """Derive the Deployment, CronJob or other workload from names: we may read only pods."""
    owner = next((owner for owner in metadata.owner_references if owner.controller), None)
    if not owner:
        return ""
    if owner.kind == "Node":
        return metadata.name.removesuffix(f"-{owner.name}")
    if owner.kind == "ReplicaSet":
        labels = metadata.labels
        revision = labels.get("pod-template-hash") or labels.get("rollouts-pod-template-hash")
        return owner.name.removesuffix(f"-{revision}") if revision else owner.name
    run, created = _CRON_RUN.fullmatch(owner.name), metadata.creation_timestamp
    if owner.kind != "Job" or not (run and created):
        return owner.name
    # A CronJob appends the scheduled time in minutes; a date such as 20250131 is far off that.
    return run[1] if abs(created.timestamp() / 60 - int(run[2])) < _WEEK_MINUTES else owner.name


def _with_statuses(manifest: Manifest) -> Iterator[tuple[ContainerSpec, ContainerStatus]]:
    """Pair each container's spec with its status. Either may be blank."""
    spec, status = manifest.spec, manifest.status
    for specs, statuses in (
        (spec.containers, status.container_statuses),
        (spec.init_containers, status.init_container_statuses),
        (spec.ephemeral_containers, status.ephemeral_container_statuses),
    ):
        unmatched = {each.name: each for each in statuses}
        yield from ((each, unmatched.pop(each.name, ContainerStatus(each.name))) for each in specs)
        yield from ((ContainerSpec(name), each) for name, each in unmatched.items())


def _containers(manifest: Manifest) -> dict[str, Container]:
    found, given_mib = {}, _hami_mib(manifest)
    for spec, status in _with_statuses(manifest):
        quota = _gpu_quota(spec, given_mib.get(spec.name, 0))
        container = Container(spec.name, _limit(spec, "memory"), quota)
        for url in (status.container_id, status.last_state.terminated.container_id):
            if runtime_id := url.rpartition("/")[2]:
                found[runtime_id] = container
    return found


def _endings(manifest: Manifest) -> dict[str, Ending]:
    is_deleted, endings = manifest.metadata.deletion_timestamp is not None, {}
    for _, status in _with_statuses(manifest):
        if is_deleted and status.container_id:  # a forced deletion leaves no time for a status
            endings[status.container_id] = Ending(KILLED[-1], was_told_to_stop=True)
        for ended in (status.last_state.terminated, status.state.terminated):
            # With this reason, the kubelet has lost the container and made up the exit code.
            if ended.container_id and ended.reason != "ContainerStatusUnknown":
                is_killed = ended.reason == "OOMKilled"
                endings[ended.container_id] = Ending(ended.exit_code, is_killed, is_deleted)
    return {url.rpartition("/")[2]: ending for url, ending in endings.items()}


def _gpu_quota(container: ContainerSpec, given_mib: int) -> GpuQuota | None:
    """Return HAMi's limit on a container, whose resources have their default names.

    The spec's `gpumem` is multiplied by HAMi's `memoryFactor`, so only the annotation has the size.
    """
    if asked := _limit(container, "nvidia.com/gpumem"):
        return GpuQuota(given_mib * 2**20) if given_mib and given_mib % asked == 0 else None
    percent = _limit(container, "nvidia.com/gpumem-percentage")
    return GpuQuota(share=percent / 100) if percent else None


def _hami_mib(manifest: Manifest) -> dict[str, int]:
    """Return the MiB that HAMi gave each container on each of its GPUs, by container name."""
    entries = manifest.metadata.annotations.get(_HAMI_ANNOTATION, "").split(";")[:_MAX_SLICES]
    sizes = [slices[0].memory for entry in entries if (slices := _slices(entry, in_blocks=False))]
    spec = manifest.spec
    # Only some versions have entries for init containers, or for containers without a GPU.
    for containers in (spec.containers, spec.init_containers + spec.containers):
        names = [each.name for each in containers if _asks_for_a_gpu(each)]
        if len(names) == len(sizes):
            return dict(zip(names, sizes, strict=True))
    return {}


def _asks_for_a_gpu(container: ContainerSpec) -> bool:
    limits = container.resources.limits
    return any(name.startswith("nvidia.com/gpu") and _limit(container, name) for name in limits)


def _slices(annotation: str, in_blocks: bool) -> list[Slice]:
    matches = map(_SLICE.fullmatch, re.findall("[^:;]+", annotation)[:_MAX_SLICES])
    return [Slice(each[1], int(each[2]), int(each[3]) / 100, in_blocks) for each in matches if each]


def _needs(manifest: Manifest) -> Needs:
    metadata, status = manifest.metadata, manifest.status
    return Needs(
        start_time=status.start_time.timestamp() if status.start_time else None,
        phase=status.phase,
        devices=_plugin_devices(manifest),
        claims=_claims(manifest),
        slices=(
            *_slices(metadata.annotations.get(_HAMI_ANNOTATION, ""), in_blocks=False),
            *_slices(metadata.annotations.get(_VOLCANO_ANNOTATION, ""), in_blocks=True),
        ),
        uids=_uids(manifest),
        shares_a_reservation=any(
            key.partition("/")[0] == _RESERVATION_LABEL for key in metadata.labels
        ),
        serves_the_node=any(owner.kind in _SYSTEM_OWNERS for owner in metadata.owner_references)
        or manifest.spec.priority_class_name == "system-node-critical"
        or metadata.name.startswith(_SYSTEM_NAMES),
    )


def _plugin_devices(manifest: Manifest) -> dict[str, int]:
    """Count a pod's devices. An init container hands its own on, unless it is a sidecar."""
    mappings = manifest.status.extended_resource_claim_status.request_mappings
    from_dra = {mapping.resource_name for mapping in mappings}

    def devices(container: ContainerSpec) -> Counter[str]:
        names = (name for name in container.resources.limits.keys() - from_dra if "/" in name)
        return Counter({name: _limit(container, name) or 0 for name in names})

    together: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for container in manifest.spec.init_containers:
        most |= together + devices(container)
        if container.restart_policy == "Always":
            together += devices(container)
    for container in manifest.spec.containers:
        together += devices(container)
    return dict(most | together)


def _claims(manifest: Manifest) -> frozenset[str]:
    status = manifest.status
    # A claim from a template gets its name in the status. No name there means none was needed.
    generated = {each.name: each.resource_claim_name for each in status.resource_claim_statuses}
    names = [
        claim.resource_claim_name or generated.get(claim.name, "")
        for claim in manifest.spec.resource_claims
    ]
    names.append(status.extended_resource_claim_status.resource_claim_name or None)
    return frozenset(name for name in names if name is not None)


def _uids(manifest: Manifest) -> dict[str, int]:
    uids = {}
    for spec, status in _with_statuses(manifest):
        candidates = (
            status.user.linux.uid,  # newer runtimes also report the user that an image chose
            spec.security_context.run_as_user,
            manifest.spec.security_context.run_as_user,
        )
        if known := [uid for uid in candidates if uid is not None]:
            uids[spec.name] = known[0]
    return uids


def _limit(container: ContainerSpec, resource: str) -> int | None:
    """Return a limit such as "1.5Gi" as a number, or None if it is absent, zero or malformed."""
    quantity = container.resources.limits.get(resource, "")
    if not (match := _QUANTITY.fullmatch(str(quantity))):
        return None
    number, prefix, binary = match.groups()
    power = -1 if prefix == "m" else " KMGTPE".index(prefix.upper() or " ")
    size = float(number) * (1024.0 if binary else 1000.0) ** power
    return int(size) if 1 <= size < _MAX_QUANTITY else None
