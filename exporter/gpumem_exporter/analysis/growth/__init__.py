"""The one leak detector: samples in, a finding out. It has no clock and does no I/O."""

from gpumem_exporter.model.growth import Finding

from .detector import Detector

__all__ = ["Detector", "Finding"]
