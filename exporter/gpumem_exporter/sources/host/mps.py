"""The limit on GPU memory that a client of MPS has in its environment."""

import re
from collections.abc import Collection, Mapping

from gpumem_exporter.model.hardware import Card
from gpumem_exporter.model.snapshot import GpuQuota

LIMIT_VARIABLE = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
_ENTRY = re.compile(r"([\w-]+)=([0-9]{1,9})([GM])B?", re.IGNORECASE)


def parse_limits(environment: Mapping[str, str]) -> dict[str, int]:
    """Return the bytes by device, from a value such as "0=1G,GPU-7ce23cd8=512MB"."""
    entries = (
        _ENTRY.fullmatch(each.strip()) for each in environment.get(LIMIT_VARIABLE, "").split(",")
    )
    return {each[1]: int(each[2]) << (30 if each[3] in "Gg" else 20) for each in entries if each}


def mps_quota(limits: Mapping[str, int], cards: Collection[Card]) -> GpuQuota | None:
    """Return the quota if it is plainly the same on all the client's GPUs.

    A number is the client's own for a device, which can't be told from outside.
    """
    applying = [
        size
        for device, size in limits.items()
        if device.isdecimal() or any(card.uuid.startswith(device) for card in cards)
    ]
    if len(applying) < len(cards) or len(set(applying)) != 1:
        return None
    return GpuQuota(applying[0], is_per_process=True)
