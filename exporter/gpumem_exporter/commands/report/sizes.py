"""Finds the smallest MIG profile, or card of the fleet, that has some amount of memory."""

import re
from typing import NamedTuple

from .archive import Archive, over_time
from .spans import Span

_GIB = 2**30
# By model: the profile with the least compute for each size below the whole card, from NVIDIA's MIG
# User Guide, and the GiB that it really has. Those vary with the driver, so they are rounded down.
# Whole numbers for the larger cards are estimates: 89% of the name, as for the H200's 1g.18gb.
_MIG_PROFILES: dict[str, dict[str, float]] = {
    r"\bA30\b": {"1g.6gb": 5.8, "2g.12gb": 11.6},
    r"\bA100\b.*40GB": {"1g.5gb": 4.75, "1g.10gb": 9.6, "3g.20gb": 19.5},
    r"\bA100\b.*80GB|\bH100 (80GB|PCIe)": {"1g.10gb": 9.5, "1g.20gb": 19.5, "3g.40gb": 39.25},
    r"\bH200\b": {"1g.18gb": 16.0, "1g.35gb": 32.5, "3g.71gb": 63},
    r"\bB200\b": {"1g.23gb": 20, "1g.45gb": 40, "3g.90gb": 80},
    r"\bRTX PRO 6000 Blackwell": {"1g.24gb": 21, "2g.48gb": 42},
}


class Size(NamedTuple):
    size_bytes: float
    name: str


def mig_profiles(model: str) -> list[Size]:
    profiles = next((each for name, each in _MIG_PROFILES.items() if re.search(name, model)), {})
    return [Size(gib * _GIB, name) for name, gib in profiles.items()]


def smallest(sizes: list[Size], needed_bytes: float) -> Size | None:
    return min((each for each in sizes if each.size_bytes >= needed_bytes), default=None)


def read_cards(archive: Archive, at: float) -> list[Size]:
    """Return the models of whole card that the fleet had shortly before a time."""
    total = archive.select("gpumem_device_memory_total_bytes")
    info = archive.select("gpumem_device_info", 'parent_uuid=""')
    models = f"group by (gpu_uuid, model) ({over_time('last', info)})"
    sizes = f"max by (gpu_uuid) ({over_time('last', total)})"
    query = f"min by (model) ({models} * on (gpu_uuid) group_left () {sizes})"
    found = archive.fold(query, Span(at - 300, at))
    return [Size(size_bytes, labels["model"]) for labels, size_bytes in found if "model" in labels]
