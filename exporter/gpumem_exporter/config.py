"""The settings of --config.file: their types, limits and defaults.

docs/configuration.md explains each key. `yamlfile` reads the file by these declarations.
"""

import math
import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from gpumem_exporter.model.snapshot import Owner

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_DAY_SECONDS = 86400
_MAX_PATTERN_REPEATS = 100_000
# The labels that the exporter, Prometheus or the alerts set. Only `user` may come from a pod.
_RESERVED_LABELS = {
    *Owner._fields,
    *("gpu", "gpu_uuid", "reason", "xid", "job", "instance", "node"),
    *("alertname", "alertstate", "severity", "le", "quantile"),
} - {"user", "extra"}


def _watch_pattern(text: str) -> re.Pattern[str]:
    if not text.strip():
        raise ValueError("an empty pattern would match every process")
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from error
    # The matcher expands a count such as {400} in memory, and the counts of groups multiply.
    group_repeats = math.prod(int(count) or 1 for count in re.findall(r"\)\{(\d+)", text))
    other_repeats = max(map(int, re.findall(r"(?<!\))\{(\d+)[,}]", text)), default=1)
    if group_repeats * max(1, other_repeats) > _MAX_PATTERN_REPEATS:
        raise ValueError(f"{text!r} counts more repeats than the limit of {_MAX_PATTERN_REPEATS:,}")
    return pattern


def _label_name(text: str) -> str:
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", text):
        raise ValueError(f"{text!r} is not a label name: use letters, digits and _")
    if text in _RESERVED_LABELS:
        raise ValueError(f"the label {text!r} is taken; choose another name")
    return text


def _server_url(text: str) -> str:
    if not re.fullmatch(r"(https?://[^/\s]+/?)?", text.strip(), re.IGNORECASE):
        raise ValueError(f"expected https://HOST:PORT, found {text!r}")
    return text.strip().rstrip("/")


def _gpu_name(text: str) -> str:
    if not re.fullmatch(r"(/dev/nvidia)?[0-9]+|(GPU|MIG)-[\w/-]+", text.strip(), re.IGNORECASE):
        raise ValueError(f"expected one GPU's index, UUID or /dev/nvidiaN, found {text!r}")
    return text.strip()


_WatchPattern = Annotated[re.Pattern[str], Meta(extra={"parse": _watch_pattern})]
_GpuName = Annotated[str, Meta(extra={"parse": _gpu_name})]
# Pairs of a pod's label or annotation key, and the metric label that gets its value.
_LabelMapping = tuple[tuple[str, Annotated[str, Meta(extra={"parse": _label_name})]], ...]


class DriverConfig(Struct, frozen=True):
    activity_interval_seconds: Annotated[float, Meta(ge=1, le=10)] = 7.5
    start_timeout_seconds: Annotated[float, Meta(ge=1, le=600)] = 25
    release_seconds: Annotated[float, Meta(ge=1, le=_DAY_SECONDS)] = 900


class GrowthConfig(Struct, frozen=True):
    step_seconds: Annotated[float, Meta(ge=0.1, le=600)] = 60


class OrphansConfig(Struct, frozen=True):
    grace_seconds: Annotated[float, Meta(ge=0, le=_DAY_SECONDS)] = 120


class ProcessesConfig(Struct, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=100_000)] = 2000
    watch: tuple[_WatchPattern, ...] = ()


class KubernetesConfig(Struct, frozen=True):
    enabled: bool = True
    node_name: str = ""
    api_server: Annotated[str, Meta(extra={"parse": _server_url})] = ""
    token_file: Path = _SERVICE_ACCOUNT / "token"
    ca_file: Path = _SERVICE_ACCOUNT / "ca.crt"
    pod_labels: _LabelMapping = ()
    pod_annotations: _LabelMapping = ()
    events: bool = False


class AllocationsConfig(Struct, frozen=True):
    enabled: bool = False
    kubelet_socket: Path = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
    slurm_conf: Path | None = None
    slurm_gpus: Annotated[tuple[_GpuName, ...], Meta(extra={"unique": True})] = ()
    slurm_records: Path = Path("/run/gpumem-allocations")


class Config(Struct, frozen=True):
    driver: DriverConfig = DriverConfig()
    orphans: OrphansConfig = OrphansConfig()
    processes: ProcessesConfig = ProcessesConfig()
    kubernetes: KubernetesConfig = KubernetesConfig()
    growth: GrowthConfig = GrowthConfig()
    allocations: AllocationsConfig = AllocationsConfig()


def load_config(file: Path | None) -> Config:
    """Read the config file, or return the defaults if there is none. Raises UsageError."""
    if file is None:
        return Config()
    # Imported only now, since PyYAML takes memory and most nodes have no config.
    from gpumem_exporter.plumbing import yamlfile

    return yamlfile.load(file).convert(Config)
