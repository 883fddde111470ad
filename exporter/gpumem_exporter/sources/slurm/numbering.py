"""Which GPU Slurm means by each of its numbers, as in SLURM_JOB_GPUS.

A number is a place in a list that slurmd builds at start-up from the node's `Gres=`, gres.conf and,
under AutoDetect, the cards that it finds. This module builds the same list.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpumem_exporter.model.hardware import Card

NVIDIA_FILE = re.compile(r"/dev/nvidia[0-9]+")


class GresEntry(NamedTuple):
    """One GPU in Slurm's configuration."""

    type: str = ""  # in lower case
    file: str = ""  # empty if AutoDetect is left to find it
    has_links: bool = False


class GpuConfig(NamedTuple):
    """What Slurm's configuration says about this node's GPUs."""

    entries: tuple[GresEntry, ...] = ()  # in the order of gres.conf
    # The count of each type, in the order of the node's Gres=. An untyped count is under "".
    # Empty if the node's Gres= was not found.
    counts: Mapping[str, int] = {}
    autodetect: str = ""

    @property
    def names_gpus(self) -> bool:
        """Whether Slurm tells a job which GPUs it has. If not, the job may be entitled to all."""
        return bool(self.entries) or self.autodetect not in ("", "off")


def gpu_order(config: GpuConfig, cards: Sequence[Card]) -> list[str]:
    """Return the device file of each of Slurm's GPU numbers, or [] if the order is unknown."""
    if any(card.parent_uuid for card in cards):
        return []  # each MIG instance has a number too, in no documented order
    config = config._replace(entries=_with_nvidia_files(config.entries, cards))
    if not all(NVIDIA_FILE.fullmatch(entry.file) for entry in config.entries):
        return []
    if config.autodetect not in ("nvml", "nvidia", "full"):
        if not config.counts and len({entry.type for entry in config.entries}) > 1:
            return []  # the order of the types is unknown
        return [entry.file for entry in _configured(config) if entry.file]
    # Slurm sorts what it detects, so a GPU that we can't see would shift the others.
    if [card.gpu for card in cards] != list(range(len(cards))):
        return []
    if not {entry.file for entry in config.entries} <= set(map(device_file, cards)):
        return []
    if not (config.counts or config.entries):
        if len({card.model for card in cards}) > 1:
            return []  # the node's Gres= may leave one model out
        config = config._replace(counts={"": len(cards)})
    return _detected_order(_configured(config), cards, config.autodetect)


def gpu_name(order: Sequence[str], number: str) -> str:
    """Return the name of the GPU that has this number in `order`, or "" if there is none."""
    return {str(place): name for place, name in enumerate(order)}.get(number, "")


def device_file(card: Card) -> str:
    return f"/dev/nvidia{card.minor}"


def _natural(file: str) -> tuple[int, str]:
    """A sort key that puts /dev/nvidia9 before /dev/nvidia10."""
    return len(file), file


def _with_nvidia_files(
    entries: tuple[GresEntry, ...], cards: Sequence[Card]
) -> tuple[GresEntry, ...]:
    """Rename files such as /dev/gpu0, if each card has one and only one pairing is plausible."""
    files = sorted((entry.file for entry in entries), key=_natural)
    indexes_are_minors = all(card.gpu == card.minor == place for place, card in enumerate(cards))
    if any(map(NVIDIA_FILE.fullmatch, files)) or len(files) != len(cards) or not indexes_are_minors:
        return entries
    renamed = dict(zip(files, map(device_file, cards), strict=True))
    return tuple(entry._replace(file=renamed[entry.file]) for entry in entries)


def _configured(config: GpuConfig) -> list[GresEntry]:
    """Take from gres.conf as many GPUs of each type as the node's Gres= has, in that order."""
    if not config.counts:
        return list(config.entries)
    taken: list[GresEntry] = []
    for gpu_type, count in config.counts.items():
        listed = [entry for entry in config.entries if gpu_type in ("", entry.type)][:count]
        taken += [entry._replace(type=gpu_type) for entry in listed]
        taken += [GresEntry(gpu_type)] * (count - len(listed))
    return taken


def _detected_order(entries: list[GresEntry], cards: Sequence[Card], autodetect: str) -> list[str]:
    """Pair the entries with detected cards. A card that matches no entry gets no number."""
    unpaired = _detected_types(entries, cards)
    detected, undetected = [], []
    for entry in sorted(entries, key=lambda entry: (not entry.file, _natural(entry.file))):
        matches = (
            file
            for file in sorted(unpaired, key=_natural)
            if entry.type in ("", unpaired[file]) and entry.file in ("", file)
        )
        if file := next(matches, ""):
            del unpaired[file]
            detected.append(file)
        elif entry.file:  # its Type is not in its model's name, but Slurm keeps it
            undetected.append(entry.file)
    if undetected and any(entry.has_links for entry in entries):
        return []
    # NVML's links between GPUs give Slurm the PCI order. Without links it sorts by file.
    with_nvml = [file for file in map(device_file, cards) if file in detected] + undetected
    without_nvml = sorted(with_nvml, key=_natural)
    if autodetect == "full":  # NVML if this slurmd was built with it, which its files don't say
        return with_nvml if with_nvml == without_nvml else []
    return with_nvml if autodetect == "nvml" else without_nvml


def _detected_types(entries: list[GresEntry], cards: Sequence[Card]) -> dict[str, str]:
    """Return each card's type by its file: the longest unused type that is in its model's name."""
    types = {device_file(card): card.model.lower().replace(" ", "_") for card in cards}
    unused = sorted((entry.type for entry in entries if entry.type), key=_longest_first)
    for file in sorted(types, key=lambda file: (_longest_first(types[file]), _natural(file))):
        if gpu_type := next((name for name in unused if name in types[file]), ""):
            unused.remove(gpu_type)
            types[file] = gpu_type
    return types


def _longest_first(name: str) -> tuple[int, str]:
    return -len(name), name
