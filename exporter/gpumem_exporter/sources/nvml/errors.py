"""What NVML's errors mean: a missing figure, a lost GPU, or a driver that can't be used."""

from collections.abc import Callable
from typing import TypeVar

import pynvml

from gpumem_exporter.model.hardware import Failure

T = TypeVar("T")

DRIVER_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: Failure(
        "no_library",
        "libnvidia-ml.so.1 was not found. Install the NVIDIA driver; in a container, use the "
        "NVIDIA runtime with NVIDIA_VISIBLE_DEVICES=all. To try the exporter without a GPU, "
        "run its `demo` command, or `run --example`.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Failure(
        "not_loaded",
        "the NVIDIA kernel module is not loaded, or /dev/nvidiactl is missing. "
        "Check `nvidia-smi` and `dmesg` on the node.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Failure(
        "version_mismatch",
        "the NVIDIA library and kernel module differ in version, as after an upgrade. Drain the "
        "node, then reload the module or reboot; in a container, recreate the container.",
    ),
    pynvml.NVML_ERROR_UNINITIALIZED: Failure("error", "NVML lost its connection to the driver."),
}
_NO_PERMISSION = Failure(
    "no_permission", "this user may not open /dev/nvidia*. Check their mode and the device cgroup."
)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NOT_OFFERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)


def failure_for(error: Exception) -> Failure:
    """Describe an error that ended the worker, with advice for the operator."""
    if not isinstance(error, pynvml.NVMLError):
        return Failure("error", f"the driver worker failed: {error!r}")
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return _NO_PERMISSION
    return DRIVER_FAILURES.get(error.value) or Failure(
        "error",
        f"NVML failed with '{error}'. Check `nvidia-smi` and `dmesg` on the node; a container "
        "that lost its device access must be recreated.",
    )


def is_fatal(error: pynvml.NVMLError) -> bool:
    """Return whether the GPU or the whole driver is gone, rather than just one figure."""
    return error.value in _LOST or error.value in DRIVER_FAILURES


def if_offered(call: Callable[..., T], *arguments: object) -> T | None:
    """Make an NVML call. Return None if this GPU or driver lacks it, and raise other errors."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def if_possible(call: Callable[..., T], *arguments: object) -> T | None:
    """Make an NVML call. Return None on any error but a lost GPU or driver.

    This is for secondary figures: a broken sensor must not hide the GPU's memory.
    """
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if is_fatal(error):
            raise
        return None
