"""Opens the mailbox, and runs what `inspect` puts there. It has to fit on a thread's stack."""

import ctypes
import fcntl
import os
import time

__package__ = "gpumem_probe_visit"  # the walk skips frames of its own package


def knock(name: str, size: int, letter_at: int, seconds: float) -> None:
    first = ctypes.CDLL(None).memfd_create(name.encode(), 3)  # MFD_CLOEXEC, MFD_ALLOW_SEALING
    mailbox = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)  # never a closed standard stream's
    os.close(first)
    identity, deadline = os.fstat(mailbox), time.monotonic() + seconds

    def is_ours() -> bool:  # the program may close it, and reuse the number
        return os.path.samestat(identity, os.fstat(mailbox))

    try:
        os.ftruncate(mailbox, size)
        fcntl.fcntl(mailbox, 1033, 6)  # F_ADD_SEALS: F_SEAL_SHRINK, F_SEAL_GROW
        while time.monotonic() < deadline:
            # The first byte is written last.
            if os.pread(mailbox, 1, letter_at) == b"#":
                letter = os.pread(mailbox, size, letter_at).rstrip(b"\0")
                if is_ours():
                    space = {"__package__": __package__, "mailbox": mailbox}
                    exec(compile(letter, "<gpumem-probe loader>", "exec"), space)
                return
            time.sleep(0.005)
    finally:
        if is_ours():
            os.close(mailbox)
