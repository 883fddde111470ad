"""A small threaded HTTP server on which no client can keep another waiting."""

import contextlib
import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any, NamedTuple

from gpumem_exporter.text import printable

if TYPE_CHECKING:
    from gpumem_exporter.web.security import Security

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_IDLE_SECONDS = 120  # longer than a scrape interval, so that Prometheus keeps its connection
_SEND_SECONDS = 10


class Response(NamedTuple):
    body: str
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK


class Route(NamedTuple):
    respond: Callable[[], Response]
    needs_password: bool = True


class _Handler(BaseHTTPRequestHandler):
    server: "Server"
    protocol_version = "HTTP/1.1"
    timeout = _IDLE_SECONDS
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.server.connections.mark(self.connection, answering=True)
        try:
            response = self._respond()
        except Exception:
            log.exception("answering %s failed", printable(self.path))
            response = Response("See the log.\n", status=HTTPStatus.INTERNAL_SERVER_ERROR)
        finally:
            self.server.connections.mark(self.connection, answering=False)
        self.connection.settimeout(_SEND_SECONDS)
        self._send(response)
        self.connection.settimeout(_IDLE_SECONDS)

    do_HEAD = do_GET

    def _respond(self) -> Response:
        route, security = self.server.routes.get(self.path.partition("?")[0]), self.server.security
        if route is None:
            return Response("Not found. Try /metrics.\n", status=HTTPStatus.NOT_FOUND)
        authorization = self.headers.get("Authorization", "")
        if security and route.needs_password and not security.admits(authorization):
            return Response("Unauthorized.\n", status=HTTPStatus.UNAUTHORIZED)
        return route.respond()

    def _send(self, response: Response) -> None:
        body = response.body.encode()
        headers = {
            "Content-Type": response.content_type,
            "Content-Length": str(len(body)),
            "X-Content-Type-Options": "nosniff",
            **(self.server.security.headers() if self.server.security else {}),
        }
        if response.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="gpumem-exporter"'
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug("%s: %s", self.client_address[0], printable(format % args))


class _Connections:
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


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(
        self, host: str, port: int, routes: Mapping[str, Route], security: "Security | None"
    ) -> None:
        self.routes, self.security = routes, security
        self.connections = _Connections()
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        both = host in ("", "::") and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        self.socket = socket.create_server(
            (host, port), family=family, backlog=self.request_queue_size, dualstack_ipv6=both
        )
        self.port: int = self.socket.getsockname()[1]

    def start(self) -> None:
        # It ends with the process, so it need never wake up to look for a request to stop.
        threading.Thread(target=self.serve_forever, args=(86400,), name="http", daemon=True).start()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        return (self.security.wrap(connection) if self.security else connection), address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self.connections.admit(request)

    def shutdown_request(self, request: Any) -> None:
        self.connections.remove(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("%s: the connection failed", client_address[0], exc_info=True)
