"""Finds who listens on a local port, since any user can take it while the exporter is down."""

import os
import pwd
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

_SERVICE = "gpumem-exporter"
_LISTEN = "0A"


class Listener(NamedTuple):
    uid: int
    inode: int


def listeners(port: int) -> frozenset[Listener]:
    """Return the sockets that listen on a port, at any address.

    psutil does not give a socket's owner, and reads every process's files to find its PID.
    """
    found = set()
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as lines:
            for line in islice(lines, 1, None):
                _, address, _, state, _, _, _, uid, _, inode, *_ = line.split()
                if state != _LISTEN:
                    break  # the kernel lists the listening sockets first
                if int(address.rpartition(":")[2], 16) == port:
                    found.add(Listener(int(uid), int(inode)))
    return frozenset(found)


def is_trusted(uid: int) -> bool:
    """Return whether a uid is root's, our own, the systemd unit's or the exporter's account's."""
    if uid in (0, os.geteuid()) or uid in _service_uids():
        return True
    account = os.environ.get("GPUMEM_EXPORTER_USER", "").strip() or _SERVICE
    try:
        return uid == (int(account) if account.isdecimal() else pwd.getpwnam(account).pw_uid)
    except KeyError:
        return False


def _service_uids() -> set[int]:
    """Return the uids in the systemd unit's cgroup, where only root can put a process.

    The unit has no fixed uid: DynamicUser gives it a new one at each start.
    """
    uids = set()
    for hierarchy in ("", "systemd"):
        group = Path("/sys/fs/cgroup", hierarchy, f"system.slice/{_SERVICE}.service")
        with suppress(OSError):
            for pid in (group / "cgroup.procs").read_text().split():
                with suppress(psutil.Error):
                    uids.add(psutil.Process(int(pid)).uids().effective)
    return uids
