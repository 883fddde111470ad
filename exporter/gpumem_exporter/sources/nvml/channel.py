"""Messages between the exporter and its own worker, over a private socket pair."""

import pickle
import select
import socket

_HEADER_BYTES = 4


class Channel:
    """Pickled messages with a length prefix.

    multiprocessing.Connection has no time limit on a message that has begun to arrive, so a worker
    that is stopped in the middle of one would block the exporter.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = b""
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        body = pickle.dumps(message)
        self._connection.settimeout(None)
        self._connection.sendall(len(body).to_bytes(_HEADER_BYTES) + body)

    def is_readable(self, timeout: float = 0) -> bool:
        """Wait up to `timeout`, and return whether data has arrived or the peer has closed."""
        return bool(self._received or self._poll.poll(timeout * 1000))

    def receive(self, timeout: float) -> object:
        """Return the next message.

        Raises ConnectionError if the peer is gone. After a TimeoutError the call can be repeated,
        and no data is lost.
        """
        self._connection.settimeout(max(timeout, 0.001))
        while len(self._received) < (
            end := _HEADER_BYTES + int.from_bytes(self._received[:_HEADER_BYTES])
        ):
            if not (more := self._connection.recv(65536)):
                raise ConnectionResetError
            self._received += more
        body, self._received = self._received[_HEADER_BYTES:end], self._received[end:]
        return pickle.loads(body)

    def close(self) -> None:
        self._connection.close()
