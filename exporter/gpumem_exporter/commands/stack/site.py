"""The stack's own port. It serves the manual to anyone, and takes Alertmanager's notifications."""

import hmac
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

import msgspec

from gpumem_exporter.plumbing.packaged import ASSETS
from gpumem_exporter.web.server import Access, Request, Response, Route, Server

from .console import Notification
from .endpoints import HOST, Endpoint
from .manual import Manual

WEBHOOK_PATH = "notifications"
_MAX_NOTIFICATION_BYTES = 32 * 2**20


class _OnePassword(Access):
    def __init__(self, endpoint: Endpoint) -> None:
        self._expected = endpoint.authorization().encode()

    def check(self, authorization: bytes) -> HTTPStatus:
        matches = hmac.compare_digest(authorization, self._expected)
        return HTTPStatus.OK if matches else HTTPStatus.UNAUTHORIZED


def start(endpoint: Endpoint, notify: Callable[[Notification], None]) -> Server:
    """Serve until the process ends. `notify` is called from the server's threads."""
    manual = Manual(ASSETS / "docs")

    def page(name: str, _: Request) -> Response:
        return Response(manual.render(name), "text/html; charset=utf-8")

    def receive(request: Request) -> Response:
        try:
            notify(msgspec.json.decode(request.body, type=Notification))
        except msgspec.DecodeError as error:
            return Response(f"This is no notification: {error}\n", status=HTTPStatus.BAD_REQUEST)
        return Response("Received.\n")

    routes = {
        f"/{name}": Route(partial(page, name), needs_password=False) for name in ("", *manual.pages)
    }
    routes[f"/{WEBHOOK_PATH}"] = Route(receive, max_post_bytes=_MAX_NOTIFICATION_BYTES)
    server = Server(HOST, endpoint.port, routes, _OnePassword(endpoint))
    server.start()
    return server
