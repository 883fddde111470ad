"""The one table of Xids, the numbers by which NVIDIA's driver reports errors."""

from typing import Literal

XidKind = Literal["application", "hardware", "hardware_if_recovery", "follow_up", "test", "other"]

RECOVERY_XID = 154  # the driver says that the GPU needs a recovery action, such as a reset

XIDS: dict[XidKind, tuple[int, ...]] = {
    # A fault of the program, such as an illegal memory access. The GPU needs no reset.
    "application": (11, 13, 25, 31, 32, 43, 68, 69, 80),
    "hardware": (46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    # A hardware fault only together with RECOVERY_XID: a program can cause 109, and many of the
    # NVLink errors 144 to 150 are harmless.
    "hardware_if_recovery": (109, 144, 145, 146, 147, 148, 149, 150),
    # These only follow or describe another error.
    "follow_up": (45, 63, RECOVERY_XID),
    "test": (106, 107),
}


def xid_kind(xid: int) -> XidKind:
    return next((kind for kind, numbers in XIDS.items() if xid in numbers), "other")
