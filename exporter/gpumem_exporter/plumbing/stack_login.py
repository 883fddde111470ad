"""Gives the password of a stack's Prometheus to the commands that the stack's owner runs.

So `report --prometheus http://127.0.0.1:19837` needs no flag for it. The password passes through an
abstract Unix socket. The kernel says which user is at the other end, and the socket ends with the
stack, so the password is never sent to a stranger who takes the port later.
"""

import os
import socket
import struct
from contextlib import suppress
from urllib.parse import urlsplit

from .threads import start_thread

USER = "owner"
_PEER_CREDENTIALS = struct.Struct("iII")  # struct ucred: PID, uid, gid


def offer(port: int, password: str) -> None:
    """Until this process ends, give the password of this port to our own user and to root."""
    listener = socket.create_server(_socket_name(port), family=socket.AF_UNIX)

    def answer() -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as client:
                if _peer_uid(client) in (0, os.geteuid()):
                    client.sendall(password.encode())

    start_thread("login", answer)


def login_for(url: str) -> tuple[str, str] | None:
    """Return the user and password, if the URL is that of a stack which this user runs here."""
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as stack:
        parts = urlsplit(url)
        if parts.hostname in ("127.0.0.1", "localhost") and parts.port and not parts.username:
            stack.settimeout(5)
            stack.connect(_socket_name(parts.port))
            if os.geteuid() in (0, _peer_uid(stack)) and (password := stack.recv(1024).decode()):
                return USER, password
    return None


def _peer_uid(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, uid, _ = _PEER_CREDENTIALS.unpack(peer)
    return int(uid)


def _socket_name(port: int) -> str:
    return f"\0gpumem-exporter/stack/{port}"
