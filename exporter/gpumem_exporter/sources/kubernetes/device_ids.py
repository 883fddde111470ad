"""Finds the device that a Kubernetes device plugin or DRA driver means by a name."""

import re
from collections.abc import Sequence

from gpumem_exporter.model.snapshot import Device

DRA_DRIVER = "gpu.nvidia.com"

_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu(\.shared)?|mig-.+)")
_GPU_ID = re.compile(r"GPU-|MIG-|nvidia[0-9]")
_REPLICA = re.compile(r"(::|/vgpu)[0-9]+$")  # of a time-sliced or MPS device: NVIDIA's, and GKE's
_DRA_INSTANCE = re.compile(r"gpu-([0-9]+)-mig-(.+)-([0-9]+)-([0-9]+)")


def is_gpu_resource(resource: str) -> bool:
    """Whether the name is a GPU resource's. A renamed resource is recognized only by its IDs."""
    return bool(_GPU_RESOURCE.fullmatch(resource))


def is_gpu(resource: str, device_id: str) -> bool:
    return is_gpu_resource(resource) or bool(_GPU_ID.match(device_id))


def without_replica(device_id: str) -> str:
    return _REPLICA.sub("", device_id)


class DeviceIds:
    """This node's devices, by each of the names that Kubernetes may have for them."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = [device for device in devices if device.card.uuid]
        self._by_id = {name: device for device in self._devices for name in _plugin_ids(device)}
        self._cards = {f"gpu-{d.card.minor}": d for d in self._devices if not d.card.parent_uuid}

    def of_plugin(self, device_id: str) -> Device | None:
        """Find the device of a device plugin's ID, which must have no replica suffix."""
        return self._by_id.get(device_id)

    def of_slot(self, device_id: str) -> Device | None:
        """Find the card of a slot, UUID-N. HAMi and Volcano ignore which slot the kubelet picks."""
        return next((d for d in self._devices if device_id.startswith(f"{d.card.uuid}-")), None)

    def of_claim(self, name: str) -> Device | None:
        """Find a DRA device: gpu-MINOR, or gpu-MINOR-mig-PROFILE-PROFILE_ID-PLACEMENT."""
        if not (match := _DRA_INSTANCE.fullmatch(name)):
            return self._cards.get(name)
        minor, profile, before_last, last = match.groups()
        # Earlier releases of NVIDIA's DRA driver say gpu-MINOR-mig-PROFILE_ID-PLACEMENT-SIZE.
        placement = before_last if profile.isdecimal() else last
        fitting = [
            device
            for device in self._devices
            if device.instance
            and str(device.card.minor) == minor
            and (
                _profile(device) == profile
                if device.instance.placement is None
                else str(device.instance.placement) == placement
            )
        ]
        return fitting[0] if len(fitting) == 1 else None


def _plugin_ids(device: Device) -> list[str]:
    """Return the device's possible IDs. NVIDIA's plugin uses UUIDs, and GKE's uses device files."""
    card = device.card
    if device.instance:
        return [card.uuid, *device.instance.uuids, f"nvidia{card.minor}/gi{device.instance.id}"]
    return [card.uuid, f"nvidia{card.minor}", str(card.gpu)]


def _profile(device: Device) -> str:
    """`NVIDIA A100 MIG 1g.5gb+me` is `1g5gb-me` in a DRA device's name."""
    return device.card.model.rpartition(" MIG ")[2].replace(".", "").replace("+", "-").lower()
