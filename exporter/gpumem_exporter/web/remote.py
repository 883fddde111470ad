"""Fetches a running exporter's snapshot, and verifies that a trusted account sent it."""

import http.client
import ipaddress
import os
import time
from contextlib import closing
from urllib.parse import urlsplit

from gpumem_exporter.analysis.merge import unverified
from gpumem_exporter.model.snapshot import Snapshot
from gpumem_exporter.plumbing.flags import DEFAULT_PORT
from gpumem_exporter.render import node_json
from gpumem_exporter.sources.host.listeners import is_trusted, listeners

_MAX_REPORT_BYTES = 64 * 2**20


def ask_exporter(url: str | None, timeout: float) -> tuple[Snapshot | None, str]:
    """Return the exporter's snapshot, or None and the reason why there is none.

    An exporter that can't be verified is asked only if `url` names it, and its answer comes back
    without anything that a command to kill is built from.
    """
    address = url or os.environ.get("GPUMEM_EXPORTER_URL") or f"127.0.0.1:{DEFAULT_PORT}"
    if "@" in address:
        return None, "a login in the address is not supported"
    try:
        return _ask(address.strip(), timeout, even_unverified=bool(url)), ""
    except http.client.RemoteDisconnected:
        return None, "it hung up; if it uses TLS, start the address with https://"
    except (OSError, ValueError, RecursionError, http.client.HTTPException) as error:
        return None, str(getattr(error, "strerror", None) or error)


def _ask(address: str, timeout: float, even_unverified: bool) -> Snapshot:
    # Not urllib: a proxy or a redirect would put someone else at the other end.
    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("the address is not HOST:PORT, or an http:// or https:// URL")
    has_tls = parts.scheme == "https"
    kind = http.client.HTTPSConnection if has_tls else http.client.HTTPConnection
    with closing(kind(parts.netloc, timeout=timeout)) as connection:
        why_unverified = _connect(connection)
        if has_tls:  # its certificate has been checked
            why_unverified = ""
        if why_unverified and not even_unverified:
            raise ValueError(why_unverified)
        connection.request("GET", parts.path.rstrip("/").removesuffix("/metrics") + "/api/v1/node")
        snapshot = node_json.parse(_body(connection.getresponse(), time.monotonic() + timeout))
    return unverified(snapshot, why_unverified) if why_unverified else snapshot


def _connect(connection: http.client.HTTPConnection) -> str:
    """Connect. Return why the other end can't be verified, or "" if it is trusted."""
    before = listeners(connection.port)
    connection.connect()
    peer, ours = connection.sock.getpeername()[0], connection.sock.getsockname()[0]
    if peer != ours and not ipaddress.ip_address(peer).is_loopback:
        return "it is on another machine, and has shown no certificate"
    # Checked twice, since a stranger could listen just long enough to get our connection.
    if not before or before != listeners(connection.port):
        return f"who listens on port {connection.port} can't be seen"
    if strangers := [each.uid for each in before if not is_trusted(each.uid)]:
        hint = "if that is the exporter's account, set GPUMEM_EXPORTER_USER"
        return f"port {connection.port} belongs to uid {strangers[0]}; {hint}"
    return ""


def _body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    if response.status == http.client.UNAUTHORIZED:
        raise ValueError("it wants a password, and none can be sent")
    if response.status != http.client.OK:
        raise ValueError(f"it answered with HTTP status {response.status}")
    body = bytearray()
    while len(body) < _MAX_REPORT_BYTES and (more := response.read1(2**20)):
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
        body += more
    return bytes(body)
