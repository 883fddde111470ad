"""Bounds the open connections."""

import contextlib
import socket
import threading

MAX_CONNECTIONS = 64


class Connections:
    """At the limit, the one that has waited longest makes room: an idler can't shut others out."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answering: dict[socket.socket, bool] = {}  # least recently heard from first

    def admit(self, connection: socket.socket) -> bool:
        with self._lock:
            if len(self._answering) >= MAX_CONNECTIONS:
                idle = next((each for each, busy in self._answering.items() if not busy), None)
                if idle is None:
                    return False
                del self._answering[idle]
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(idle, socket.SHUT_RDWR)  # beneath TLS, if any
            self._answering[connection] = False
            return True

    def mark(self, connection: socket.socket, answering: bool) -> None:
        with self._lock:
            if self._answering.pop(connection, None) is not None:
                self._answering[connection] = answering

    def remove(self, connection: socket.socket) -> None:
        with self._lock:
            self._answering.pop(connection, None)
