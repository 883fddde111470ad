"""The series of each exporter that `backtest` can read, and their labels under our names."""

from typing import Literal, NamedTuple

from gpumem_exporter.model.text import label_value

OURS, DCGM = "gpumem-exporter", "dcgm-exporter"
OWNER_LABELS = {"pid", "command", "user", "namespace", "pod", "pod_uid", "container", "job_id"}
_DCGM_LABELS = {*OWNER_LABELS, "cluster", "instance", "gpu", "gpu_uuid", "mig_instance"}
# These differ between copies of one series, or change when an exporter is restarted or upgraded.
_IGNORED = {
    *("__replica__", "prometheus_replica", "replica", "service", "endpoint"),
    *("controller_revision_hash", "pod_template_generation", "pod_template_hash"),
    *("modelName", "devicename", "device", "pci_bus_id", "DCGM_FI_DRIVER_VERSION", "GPU_I_PROFILE"),
    *("vgpu", "compute_instance_id"),  # shares of a GPU, which have no memory of their own
}
_RENAMED = {
    **dict.fromkeys(("UUID", "uuid"), "gpu_uuid"),
    **dict.fromkeys(("GPU_I_ID", "gpu_instance_id"), "mig_instance"),
    "index": "gpu",
    "username": "user",
    "process_name": "command",
    "hpc_job": "job_id",
}
_NODE_LABELS = ("node", "kubernetes_node", "Hostname", "hostname")  # the best first


class MetricSet(NamedTuple):
    """One exporter's metrics for one kind of memory. They are in MiB unless named as bytes."""

    kind: Literal["gpu", "host"]
    key_label: str  # on all its series; a query asks for a few of its values at a time
    # By metric name. `total`, `used`, `free` and `reserved` are the memory's; `process`,
    # `headroom` and `quota` are a holder's, and POOL_MEANINGS its pools'; `simulated` is 1 for the
    # demo.
    meanings: dict[str, str]

    def in_use(self) -> list[str]:
        """Return the metrics of which a backtest needs at least one."""
        return [name for name, meaning in self.meanings.items() if meaning in ("used", "process")]


def _sizes(pattern: str) -> dict[str, str]:
    return {pattern.format(size): size for size in ("used", "free", "total")}


POOL_MEANINGS = ("pool_live", "pool_reserved", "pool_limit")
_OUR_GPU = {
    **_sizes("gpumem_device_memory_{}_bytes"),
    "gpumem_process_memory_used_bytes": "process",
    "gpumem_process_memory_quota_bytes": "quota",
    **{f"gpumem_process_{meaning}_bytes": meaning for meaning in POOL_MEANINGS},
}
# What stands for the sizes of a GPU that has no memory of its own, such as a GB10.
SHARED_RAM = {
    "gpumem_host_memory_total_bytes": "ram_total",
    "gpumem_host_memory_available_bytes": "ram_free",
}
_OUR_HOST = {
    "gpumem_host_memory_total_bytes": "total",
    "gpumem_host_memory_available_bytes": "free",
    "gpumem_process_host_memory_bytes": "process",
    "gpumem_process_host_memory_headroom_bytes": "headroom",
    "gpumem_cgroup_memory_bytes": "process",  # it has no `pid`
    "gpumem_cgroup_memory_headroom_bytes": "headroom",
    "gpumem_simulated": "simulated",
}
_NVITOP = _sizes("gpu_memory_{}_MiB") | {"process_gpu_memory_MiB": "process"}
_NVIDIA_GPU_EXPORTER = {
    **_sizes("nvidia_smi_memory_{}_bytes"),
    **_sizes("nvidia_smi_mig_memory_{}_bytes"),
    "nvidia_smi_compute_app_used_memory_bytes": "process",
}
_DCGM = {
    f"DCGM_FI_DEV_FB_{size.upper()}{suffix}": size
    for size in ("used", "free", "reserved")
    for suffix in ("", "_BYTES")  # the second since dcgm-exporter 4.9
} | {"DCGM_FI_DEV_FB_TOTAL": "total", "DCGM_FI_DEV_FB_CAPACITY_BYTES": "total"}
METRICS = {  # by exporter, the preferred first
    OURS: [MetricSet("gpu", "gpu_uuid", _OUR_GPU), MetricSet("host", "instance", _OUR_HOST)],
    "nvitop-exporter": [MetricSet("gpu", "uuid", _NVITOP)],
    "nvidia_gpu_exporter": [MetricSet("gpu", "uuid", _NVIDIA_GPU_EXPORTER)],
    DCGM: [MetricSet("gpu", "UUID", _DCGM)],
}


def our_labels(exporter: str, labels: dict[str, str]) -> dict[str, str]:
    """Translate a series' labels. Unknown ones, such as `cluster`, stay and keep series apart."""
    found = {
        _RENAMED.get(name, name): text for name, text in labels.items() if name not in _IGNORED
    }
    # Where the scrape names the exporter's own pod, the workload's labels become exported_*.
    own_pod = "exported_pod" in found or (
        exporter != OURS and (exporter != DCGM or "dcgm" in found.get("pod", ""))
    )
    for name in ("namespace", "pod", "container"):
        if own_pod:
            found.pop(name, None)
        if f"exported_{name}" in found:
            found[name] = found.pop(f"exported_{name}")
    # In Kubernetes `instance` is a pod's address, which changes when the exporter restarts.
    if exporter != OURS and (nodes := [found.pop(name) for name in _NODE_LABELS if name in found]):
        found["instance"] = nodes[0]
    if exporter == "nvidia_gpu_exporter" and "gpu_uuid" in found:
        found["gpu_uuid"] = "GPU-" + found["gpu_uuid"].removeprefix("GPU-")
    if exporter == DCGM and "gpu_uuid" in found:
        # dcgm-exporter can copy any of a pod's labels, which must not split one GPU into several.
        found = {name: text for name, text in found.items() if name in _DCGM_LABELS}
    return {name: label_value(text) for name, text in found.items()}
