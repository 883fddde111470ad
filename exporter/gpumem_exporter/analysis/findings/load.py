"""A device's readings of the last half hour, and what they show together."""

import math
from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

import msgspec

from gpumem_exporter.model.snapshot import Device

_KEPT_SECONDS, _SPACING_SECONDS = 1800, 25
_WINDOW_SECONDS, _UNATTRIBUTED_SECONDS = 600, 300
_LEAST_UTILIZATION, _MOST_DEVIATION, _MOST_MEMORY_UTILIZATION = 0.25, 0.004, 0.2
# A kernel that waits reads 100%, with no memory traffic. A stream of tiny kernels reads 99%.
_WAITING_UTILIZATION, _WAITING_MEMORY_UTILIZATION = 0.998, 0.02
_USUAL_POWER_QUANTILE = 0.9


class _Sample(NamedTuple):
    time: float
    utilization: float | None
    memory_utilization: float | None
    power_watts: float | None
    free_bytes: int | None
    unattributed_bytes: int | None


class FlatLoad(NamedTuple):
    """Ten minutes in which a GPU was busy at a fixed utilisation, with little memory traffic."""

    power_ratio: float  # the highest power, as a share of the limit
    is_saturated: bool  # it read 100% throughout
    power_fell: bool  # to under half of what was usual in the last half hour, with no traffic left


class LoadHistory(msgspec.Struct):
    """A device's recent readings. The last is always the latest, and earlier ones are thinned."""

    samples: list[_Sample] = []

    def add(self, device: Device, now: float) -> None:
        samples = self.samples
        if len(samples) > 1 and samples[-1].time - samples[-2].time < _SPACING_SECONDS:
            samples.pop()
        load = (device.utilization, device.memory_utilization, device.power_watts)
        free = device.memory.free if device.memory else None
        samples.append(_Sample(now, *load, free, device.unattributed_bytes))
        while samples[0].time < now - _KEPT_SECONDS:
            del samples[0]

    def mean_free_bytes(self) -> float | None:
        return _mean(_known([each.free_bytes for each in self._last(_WINDOW_SECONDS)]))

    def least_unattributed_bytes(self) -> int | None:
        """Return the least of five minutes: single readings jump while processes allocate."""
        sizes = (each.unattributed_bytes for each in self._last(_UNATTRIBUTED_SECONDS))
        return min((size for size in sizes if size is not None), default=None)

    def flat_load(self, power_limit_watts: float | None) -> FlatLoad | None:
        latest = self.samples[-1]
        if not (power_limit_watts and latest.utilization and latest.power_watts is not None):
            return None
        window = self._last(_WINDOW_SECONDS)
        levels = _known([each.utilization for each in window])
        level = _mean(levels) or 0
        deviation = math.sqrt(_mean([(each - level) ** 2 for each in levels]) or 0)
        if len(levels) < 2 or level <= _LEAST_UTILIZATION or deviation >= _MOST_DEVIATION:
            return None
        traffic = _mean(_known([each.memory_utilization for each in window])) or 0
        if traffic > _MOST_MEMORY_UTILIZATION:
            return None
        powers = sorted(_known([each.power_watts for each in self.samples]))
        usual = powers[round(_USUAL_POWER_QUANTILE * (len(powers) - 1))]
        return FlatLoad(
            power_ratio=max(_known([each.power_watts for each in window])) / power_limit_watts,
            is_saturated=level > _WAITING_UTILIZATION,
            power_fell=usual > 2 * latest.power_watts and traffic <= _WAITING_MEMORY_UTILIZATION,
        )

    def _last(self, seconds: float) -> list[_Sample]:
        since = self.samples[-1].time - seconds
        return self.samples[bisect_left(self.samples, since, key=attrgetter("time")) :]


def _known(values: list[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: list[float]) -> float | None:
    return sum(values) / len(values) if values else None
