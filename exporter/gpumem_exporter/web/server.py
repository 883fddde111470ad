"""The HTTP server of the exporter and of `stack`. No client can keep another waiting.

Each connection has a thread, and h11 parses the requests. The ready-made servers fall short:
http.server buffers 6 MiB of headers for each client, and cheroot does the TLS handshake in the
thread that accepts connections, so that one silent client holds up every scrape.
"""

import contextlib
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import h11

from gpumem_exporter.plumbing.threads import start_thread, try_start_thread

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
MAX_UNSENT_BYTES = 8 * 2**20
_MAX_HEADER_BYTES = 32 * 1024
_SMALL_BODY_BYTES = 64 * 1024
# The kernel would buffer megabytes for each stalled reader, and charge them to our cgroup.
_SEND_BUFFER_BYTES = 128 * 1024
_IDLE_SECONDS = 120  # longer than a scrape interval, so that Prometheus keeps its connection
_SEND_SECONDS = 10
_WITHOUT_THREAD_SECONDS = 1


class Request(NamedTuple):
    headers: Mapping[str, str]  # by lower-case name
    body: bytes = b""


class Response(NamedTuple):
    body: str | bytes
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    headers: tuple[tuple[str, str], ...] = ()


class Route(NamedTuple):
    respond: Callable[[Request], Response]
    needs_password: bool = True
    max_post_bytes: int = 0  # if set, the route takes POST in place of GET and HEAD


def refusal(status: HTTPStatus, *headers: tuple[str, str]) -> Response:
    return Response(f"{status.phrase}.\n", status=status, headers=headers)


class Access:
    """Who may use a server. This base class allows everyone, without TLS."""

    uses_tls = False

    def wrap(self, connection: socket.socket) -> socket.socket:
        """Return the socket through which to talk to a new client."""
        return connection

    def check(self, authorization: bytes) -> HTTPStatus:
        """Return OK, or the status with which to refuse this Authorization header."""
        return HTTPStatus.OK

    def headers(self) -> Mapping[str, str]:
        """Return the headers to add to every response."""
        return {}


class Connections:
    """Limits the open connections, and the memory of responses that wait for slow readers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_busy: dict[socket.socket, bool] = {}  # least recently active first
        self._unsent: dict[socket.socket, bytes] = {}  # oldest first

    def admit(self, connection: socket.socket) -> bool:
        """Add a connection. At the limit, close the one that has been idle longest to make room."""
        with self._lock:
            if len(self._is_busy) >= MAX_CONNECTIONS:
                idle = next((each for each, busy in self._is_busy.items() if not busy), None)
                if idle is None:
                    return False
                del self._is_busy[idle]
                _hang_up(idle)
            self._is_busy[connection] = False
            return True

    def mark(self, connection: socket.socket, busy: bool) -> None:
        with self._lock:
            if self._is_busy.pop(connection, None) is not None:
                self._is_busy[connection] = busy

    def remove(self, connection: socket.socket) -> None:
        with self._lock:
            self._is_busy.pop(connection, None)

    @contextlib.contextmanager
    def sending(self, connection: socket.socket, body: bytes) -> Iterator[None]:
        """Make room for this body by closing the connections that have been slowest to read."""
        if len(body) <= _SMALL_BODY_BYTES:  # a health check must not cut a large scrape short
            yield
            return
        with self._lock:
            self._unsent[connection] = body
            for other, other_body in list(self._unsent.items()):
                if self._unsent_bytes() <= MAX_UNSENT_BYTES:
                    break
                if other_body is not body:
                    del self._unsent[other]
                    _hang_up(other)
        try:
            yield
        finally:
            with self._lock:
                self._unsent.pop(connection, None)

    def _unsent_bytes(self) -> int:
        """Count a body once, however many readers share it."""
        return sum({id(body): len(body) for body in self._unsent.values()}.values())


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # the TCP socket, even under TLS


def _headers(request: h11.Request) -> dict[str, str]:
    """Return the headers by name. The values of a repeated header are joined with commas."""
    values: dict[str, list[str]] = {}
    for name, value in request.headers:
        values.setdefault(name.decode(), []).append(value.decode("latin-1"))
    return {name: ",".join(parts) for name, parts in values.items()}


class _Handler(socketserver.BaseRequestHandler):
    """Answers the requests of one connection."""

    server: "Server"
    request: socket.socket
    idle_seconds: float = _IDLE_SECONDS
    send_seconds: float = _SEND_SECONDS
    closing_headers: tuple[tuple[str, str], ...] = ()

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.request.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._http = h11.Connection(h11.SERVER, _MAX_HEADER_BYTES)
        try:
            while isinstance(request := self._next_event(), h11.Request):
                self._send(self._answer(request), with_body=request.method != b"HEAD")
                if self._http.their_state is h11.SEND_BODY:
                    self._next_event()  # the request's end, unless it has a body that nobody read
                if set(self._http.states.values()) != {h11.DONE}:
                    return
                self._http.start_next_cycle()
        except h11.RemoteProtocolError as error:
            self._send(refusal(HTTPStatus(error.error_status_hint)), with_body=True)

    def _next_event(self) -> object:
        deadline = time.monotonic() + self.idle_seconds
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self.request.settimeout(max(0, deadline - time.monotonic()))
            self._http.receive_data(self.request.recv(4096))
        return event

    def _answer(self, request: h11.Request) -> Response:
        route = self.server.routes.get(request.target.decode().partition("?")[0])
        if route is None:
            return refusal(HTTPStatus.NOT_FOUND)
        methods = ("POST",) if route.max_post_bytes else ("GET", "HEAD")
        if request.method.decode() not in methods:
            return refusal(HTTPStatus.METHOD_NOT_ALLOWED, ("Allow", ", ".join(methods)))
        if route.needs_password:
            status = self.server.access.check(dict(request.headers).get(b"authorization", b""))
            if status != HTTPStatus.OK:
                return refusal(status, ("WWW-Authenticate", 'Basic realm="gpumem"'))
        body = bytearray()
        while route.max_post_bytes and isinstance(part := self._next_event(), h11.Data):
            body += part.data
            if len(body) > route.max_post_bytes:
                return refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        self.server.connections.mark(self.request, busy=True)
        try:
            return route.respond(Request(_headers(request), bytes(body)))
        except Exception:
            log.exception("answering %r failed", request.target)
            return refusal(HTTPStatus.INTERNAL_SERVER_ERROR)
        finally:
            self.server.connections.mark(self.request, busy=False)

    def _send(self, response: Response, with_body: bool) -> None:
        body = response.body.encode() if isinstance(response.body, str) else response.body
        status = response.status
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(body)),
            "X-Content-Type-Options": "nosniff",
            **dict(response.headers + self.closing_headers),
            **self.server.access.headers(),
        }
        head = h11.Response(status_code=status, reason=status.phrase, headers=[*headers.items()])
        events = [head, h11.Data(body)] if with_body else [head]
        self.request.settimeout(self.send_seconds)
        with self.server.connections.sending(self.request, body):
            for event in (*events, h11.EndOfMessage()):
                for part in self._http.send_with_data_passthrough(event) or ():  # copies nothing
                    self.request.sendall(part)


class _OneRequestHandler(_Handler):
    """Answers one request with short timeouts, in the thread that accepts connections."""

    idle_seconds = send_seconds = _WITHOUT_THREAD_SECONDS
    closing_headers = (("Connection", "close"),)


class Server(socketserver.ThreadingTCPServer):
    """Listens from when it is made, and answers once it is started."""

    request_queue_size = 128

    def __init__(self, host: str, port: int, routes: Mapping[str, Route], access: Access) -> None:
        self.routes, self.access = routes, access
        self.connections = Connections()
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        dual_stack = host in ("", "::") and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual_stack or ":" in host else socket.AF_INET
        self.socket = socket.create_server(
            (host, port), family=family, backlog=self.request_queue_size, dualstack_ipv6=dual_stack
        )
        self.port: int = self.socket.getsockname()[1]

    def start(self) -> None:
        """Answer until the process ends. Nothing asks the server to stop, so it does not poll."""
        start_thread("http", partial(self.serve_forever, poll_interval=86400))

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        return self.access.wrap(connection), address

    def process_request(self, request: Any, client_address: Any) -> None:
        answer = partial(self.process_request_thread, request, client_address)
        if not try_start_thread("connection", answer):
            _OneRequestHandler(request, client_address, self)
            self.shutdown_request(request)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.connections.admit(request)

    def shutdown_request(self, request: Any) -> None:
        self.connections.remove(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("%s: the connection failed", client_address[0], exc_info=True)
