"""Runs the HTTP server until a signal ends it. The exporter and the demo share this."""

import ctypes
import logging
import os
import signal
import time
from argparse import Namespace
from collections.abc import Callable, Mapping

from gpumem_exporter import __version__
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.node.monitor import Monitor
from gpumem_exporter.plumbing.flags import DEFAULT_PORT

from .routes import routes
from .server import Access, Server

log = logging.getLogger(__name__)

_STOP = {signal.SIGTERM, signal.SIGINT}
NEWCOMER_SIGNAL = signal.SIGURG  # the driver's worker sends it when a new process uses a GPU
_SIGNALS = {*_STOP, signal.SIGUSR1, signal.SIGUSR2, NEWCOMER_SIGNAL}
_EXIT_VARIABLE = "GPUMEM_EXIT_WITHOUT_LIBRARY_SECONDS"
# A container gets the driver's library only as it is created.
_NEEDS_A_NEW_CONTAINER = ("no_library", "version_mismatch")
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # from glibc's malloc.h


def hold_signals() -> None:
    """Block the signals that `serve` waits for. Call it before any thread starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _give_freed_memory_back() -> None:
    """Make glibc use one heap. By default each thread keeps one as large as any response."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 256 * 1024)


def listen(options: Namespace, default_host: str, monitor: Monitor, host_name: str) -> Server:
    _give_freed_memory_back()
    access = Access()
    if options.web_config_file:
        from .security import Security  # only now, as bcrypt and ssl take memory

        access = Security(options.web_config_file)
    host, port = options.web_listen_address or (default_host, DEFAULT_PORT)
    shown = f"[{host}]" if ":" in host else host
    try:
        server = Server(host, port, routes(monitor, host_name), access)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise UsageError(
            f"can't listen on {shown}:{port}: {cause}. Choose another --web.listen-address."
        ) from error
    scheme = "https" if access.uses_tls else "http"
    address = f"{scheme}://{shown or '0.0.0.0'}:{server.port}/"
    log.info("gpumem-exporter %s is listening on %s", __version__, address)
    return server


def _seconds_to_wait_for_library() -> float:
    text = os.environ.get(_EXIT_VARIABLE, "").strip() or "0"
    if not text.isdecimal():
        raise UsageError(f"{_EXIT_VARIABLE}: expected whole seconds, found {text!r}")
    return int(text) or float("inf")


def serve(server: Server, monitor: Monitor, actions: Mapping[int, Callable[[], None]]) -> None:
    """Serve and sample until SIGTERM or SIGINT. `actions` handles the other signals."""
    library_timeout, had_library_at = _seconds_to_wait_for_library(), time.monotonic()
    server.start()
    while True:
        received = signal.sigtimedwait(_SIGNALS, monitor.keep_up())
        if received and received.si_signo in _STOP:
            log.info("stopping")
            return
        if received and (action := actions.get(received.si_signo)):
            with monitor.lock:
                action()
            monitor.snapshot()
        if monitor.failure_reason() not in _NEEDS_A_NEW_CONTAINER:
            had_library_at = time.monotonic()
        elif time.monotonic() - had_library_at > library_timeout:
            log.warning("stopping, so that a new container can be given the NVIDIA library")
            return
