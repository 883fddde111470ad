"""What the stack refuses before it starts anything."""

import errno
import socket
from argparse import Namespace

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.sources.host.listeners import is_trusted, listeners

from .endpoints import HOST, Endpoint

_SERVERS = ("the exporter", "the runbooks", "Prometheus", "Alertmanager")  # in the order of ports


def check_flags(options: Namespace) -> None:
    """Refuse flags that would be ignored. The parser takes the exporter's before any command."""
    if options.web_listen_address or options.web_config_file:
        raise UsageError("the stack takes no --web flags: it listens on loopback, from --port up")
    if options.state_file is not None:
        raise UsageError("the stack takes no --state.file: it keeps that in its --folder")
    if options.demo and options.folder:
        raise UsageError(
            "--demo takes no --folder: it keeps nothing, and never mixes with real data"
        )
    if options.demo or options.running_exporter:
        for flag, value in (
            ("--config.file", options.config_file),
            ("--path.passwd", options.path_passwd),
            ("--allocations", options.allocations),
        ):
            if value:
                mode = "--demo" if options.demo else "--running-exporter"
                raise UsageError(f"{flag} is for an exporter of real GPUs, and {mode} starts none")


def check_ports(first_port: int, running_exporter: bool) -> None:
    for port, server in enumerate(_SERVERS, first_port):
        if port == first_port and running_exporter:
            if problem := _why_no_real_exporter(port):
                raise UsageError(f"--running-exporter: {problem}")
            continue
        try:
            socket.create_server((HOST, port)).close()
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            cause = (
                "is in use" if in_use else f"can't be used ({errno.errorcode[error.errno or 0]})"
            )
            message = f"port {port}, for {server}, {cause}. Choose another --port: the stack takes "
            message += "that one and the next three."
            if in_use and port == first_port and not _why_no_real_exporter(port, timeout=2):
                message += " An exporter listens there: to watch it, give --running-exporter."
            raise UsageError(message) from error


def why_untrusted(port: int) -> str:
    """Say so if another user holds the exporter's port. Its metrics could be forged."""
    for listener in listeners(port):
        if not is_trusted(listener.uid):
            return f"port {port} belongs to another user, uid {listener.uid}"
    return ""


def _why_no_real_exporter(port: int, timeout: float = 15) -> str:
    if why := why_untrusted(port):
        return f"{why}; if that is the exporter's account, set GPUMEM_EXPORTER_USER"
    metrics = Endpoint(port).request("metrics", timeout=timeout) or b""
    if b"\ngpumem_up " not in metrics:
        return f"no exporter answers on {HOST}:{port} without TLS or a password; give its --port"
    if b"\ngpumem_simulated 1" in metrics:
        return f"port {port} is the demo's; stop it, and give --demo instead"
    return ""
