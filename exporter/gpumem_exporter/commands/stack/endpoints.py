"""Where the stack's servers listen, the passwords that they want, and requests to them."""

import base64
import http.client
import secrets
from contextlib import closing, suppress
from typing import NamedTuple

from gpumem_exporter.plumbing.stack_login import USER

HOST = "127.0.0.1"
_MAX_RESPONSE_BYTES = 64 * 2**20


class Endpoint(NamedTuple):
    port: int
    password: str = ""

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def url(self, path: str = "") -> str:
        return f"http://{self.address}/{path}"

    def authorization(self) -> str:
        """Return the value of the Authorization header."""
        return "Basic " + base64.b64encode(f"{USER}:{self.password}".encode()).decode()

    def request(self, path: str, json: bytes | None = None, timeout: float = 10) -> bytes | None:
        """GET a path, or POST JSON to it. Return the body, or None unless the status is 200.

        urllib and requests would send the password to $http_proxy.
        """
        headers = {"Content-Type": "application/json"}
        if self.password:
            headers["Authorization"] = self.authorization()
        with (
            suppress(OSError, http.client.HTTPException),
            closing(http.client.HTTPConnection(HOST, self.port, timeout=timeout)) as connection,
        ):
            connection.request("POST" if json else "GET", f"/{path}", json, headers)
            response = connection.getresponse()
            if response.status == http.client.OK:
                return response.read(_MAX_RESPONSE_BYTES)
        return None


class Endpoints(NamedTuple):
    """The four servers, in the order of their ports."""

    exporter: Endpoint
    site: Endpoint  # the manual, which is open, and our own webhook
    prometheus: Endpoint
    alertmanager: Endpoint

    @classmethod
    def starting_at(cls, port: int, prometheus_password: str) -> "Endpoints":
        """Prometheus's password is kept, since Grafana stores it. The others are new each time."""
        return cls(
            Endpoint(port),
            Endpoint(port + 1, new_password()),
            Endpoint(port + 2, prometheus_password),
            Endpoint(port + 3, new_password()),
        )


def new_password() -> str:
    return secrets.token_hex(16)
