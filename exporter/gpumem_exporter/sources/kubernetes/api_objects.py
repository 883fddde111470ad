"""The fields that we read of the API server's objects, under Kubernetes' own names."""

from datetime import datetime

from msgspec import Struct, field


class _Object(Struct, rename="camel", frozen=True):
    pass


class OwnerReference(_Object, frozen=True):
    kind: str
    name: str
    controller: bool | None = None


class Metadata(_Object, frozen=True):
    uid: str = ""
    namespace: str = ""
    name: str = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class SecurityContext(_Object, frozen=True):
    run_as_user: int | None = None


class Resources(_Object, frozen=True):
    limits: dict[str, str | int] = {}


class ContainerSpec(_Object, frozen=True):
    name: str
    resources: Resources = field(default_factory=Resources)
    restart_policy: str | None = None
    security_context: SecurityContext = SecurityContext()


class PodResourceClaim(_Object, frozen=True):
    name: str  # within the pod
    resource_claim_name: str | None = None


class PodSpec(_Object, frozen=True):
    containers: tuple[ContainerSpec, ...] = ()
    init_containers: tuple[ContainerSpec, ...] = ()
    ephemeral_containers: tuple[ContainerSpec, ...] = ()
    resource_claims: tuple[PodResourceClaim, ...] = ()
    priority_class_name: str = ""
    security_context: SecurityContext = SecurityContext()


class Terminated(_Object, frozen=True):
    container_id: str = field(name="containerID", default="")
    exit_code: int = 0
    reason: str = ""


class ContainerState(_Object, frozen=True):
    terminated: Terminated = Terminated()


class LinuxUser(_Object, frozen=True):
    uid: int | None = None


class ContainerUser(_Object, frozen=True):
    linux: LinuxUser = LinuxUser()


class ContainerStatus(_Object, frozen=True):
    name: str
    container_id: str = field(name="containerID", default="")
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    user: ContainerUser = ContainerUser()


class RequestMapping(_Object, frozen=True):
    resource_name: str


class ExtendedResourceClaim(_Object, frozen=True):
    """The claim that the scheduler makes where DRA serves a resource such as nvidia.com/gpu."""

    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class PodStatus(_Object, frozen=True):
    phase: str = ""
    start_time: datetime | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    ephemeral_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[PodResourceClaim, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaim = ExtendedResourceClaim()


class Manifest(_Object, frozen=True):
    """A pod."""

    metadata: Metadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()


class AllocatedDevice(_Object, frozen=True):
    """One device in a ResourceClaim's allocation."""

    driver: str
    device: str
    admin_access: bool | None = None  # for a monitor: it takes the device from nobody
