"""A client of the kubelet's pod-resources API, version 1. Imported only where it is used."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf import descriptor_pb2, message, message_factory

from .device_ids import is_gpu

LARGEST_REPLY_MIB = 4
TIMEOUT_SECONDS = 10

# The fields that we read, by their numbers in the kubelet's api.proto. Others are skipped.
_MESSAGES = {
    "Pods": {1: "repeated Pod pods"},
    "Pod": {1: "string name", 2: "string namespace", 3: "repeated Container containers"},
    "Container": {1: "string name", 2: "repeated Devices devices", 5: "repeated Claim claims"},
    "Devices": {1: "string resource", 2: "repeated string ids"},
    "Claim": {2: "string name", 4: "repeated ClaimedDevice devices"},
    "ClaimedDevice": {2: "string driver", 4: "string name"},
    "Offer": {1: "repeated Devices devices"},
}


class KubeletError(Exception):
    pass


class _TransientError(KubeletError):
    """The next call may well succeed."""


class PluginDevice(NamedTuple):
    resource: str  # such as nvidia.com/gpu
    id: str


class ClaimedDevice(NamedTuple):
    claim: str
    driver: str
    name: str


class ContainerDevices(NamedTuple):
    name: str
    from_plugins: list[PluginDevice]  # GPUs only
    from_claims: list[ClaimedDevice]


class ListedPod(NamedTuple):
    namespace: str
    name: str
    containers: list[ContainerDevices]


def message_types(messages: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    """Build message classes from fields written as in a .proto file.

    Generated code would need a compiler, and would tie us to one version of protobuf.
    """
    kinds = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": kinds.TYPE_STRING, "bool": kinds.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="api.proto", syntax="proto3")
    for name, fields in messages.items():
        declared = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field_name = declaration.split()
            declared.field.add(
                name=field_name,
                number=number,
                label=kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL,
                type=scalars.get(kind, kinds.TYPE_MESSAGE),
                type_name=None if kind in scalars else kind,
            )
    return dict(message_factory.GetMessages([file]))


TYPES = message_types(_MESSAGES)


def list_pods(socket: Path) -> list[ListedPod]:
    """List the pods and their devices. Init containers are missing, except for sidecars."""
    return [
        ListedPod(pod.namespace, pod.name, [_container(each) for each in pod.containers])
        for pod in _call(socket, "List", "Pods").pods
    ]


def list_offered(socket: Path) -> list[PluginDevice] | None:
    """List the device plugins' healthy GPUs, given or not. None if the kubelet never will."""
    try:
        return _plugin_devices(_call(socket, "GetAllocatableResources", "Offer").devices)
    except _TransientError:
        raise
    except KubeletError:
        return None


def _call(socket: Path, method: str, reply_type: str) -> Any:
    options = {
        "grpc.max_receive_message_length": LARGEST_REPLY_MIB * 2**20,
        "grpc.default_authority": "localhost",  # Go's server refuses a path as the host
        "grpc.enable_http_proxy": 0,
    }
    # A channel for each call: a kept one would back off for minutes after a kubelet's restart.
    with grpc.insecure_channel(f"unix:{socket}", list(options.items())) as channel:
        try:
            call = channel.unary_unary(f"/v1.PodResourcesLister/{method}")
            return TYPES[reply_type].FromString(call(b"", timeout=TIMEOUT_SECONDS))
        except grpc.RpcError as error:
            raise _explain(socket, error.code(), error.details() or "") from None
        except message.DecodeError:
            raise KubeletError("the kubelet's reply makes no sense") from None


def _explain(socket: Path, code: grpc.StatusCode, details: str) -> KubeletError:
    match code.name:
        case "RESOURCE_EXHAUSTED" if "larger than max" in details:
            return KubeletError(f"the kubelet's reply is over {LARGEST_REPLY_MIB} MiB")
        case "RESOURCE_EXHAUSTED":
            return _TransientError("the kubelet is throttling its clients")
        case "DEADLINE_EXCEEDED":
            return _TransientError(f"the kubelet did not answer in {TIMEOUT_SECONDS} s")
        case "UNAVAILABLE" if "Permission denied" in details:
            return KubeletError(f"only root may open {socket}")
        case "UNAVAILABLE":
            return _TransientError(f"no kubelet listens at {socket}")
        case "UNIMPLEMENTED":
            return KubeletError(f"{socket} is not the kubelet's pod-resources socket")
    return KubeletError(f"the kubelet answered {code.name}: {details[:200]!r}")


def _container(container: Any) -> ContainerDevices:
    claimed = [
        ClaimedDevice(claim.name, device.driver, device.name)
        for claim in container.claims
        for device in claim.devices
        if device.driver  # an old kubelet gives only CDI names, which need not say which device
    ]
    return ContainerDevices(container.name, _plugin_devices(container.devices), claimed)


def _plugin_devices(groups: Iterable[Any]) -> list[PluginDevice]:
    """Return the GPUs, once each: the kubelet repeats a device for each of its NUMA nodes."""
    found = (PluginDevice(sys.intern(each.resource), name) for each in groups for name in each.ids)
    return list(dict.fromkeys(device for device in found if is_gpu(*device)))
