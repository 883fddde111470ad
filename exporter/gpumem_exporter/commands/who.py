"""`gpumem-exporter who`: this node as it is now, with a running exporter's history."""

import shutil
import signal
import sys
import time
from argparse import Namespace
from contextlib import closing, suppress

from rich.text import Text

from gpumem_exporter.analysis.merge import same_node, with_history
from gpumem_exporter.config import load_config
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.snapshot import Snapshot
from gpumem_exporter.model.text import printable
from gpumem_exporter.node.wiring import Node, without_grace
from gpumem_exporter.render import node_json, who_table
from gpumem_exporter.render.terminal import Terminal
from gpumem_exporter.web.remote import ask_exporter

_DRIVER_SECONDS = 10  # without persistence mode, starting NVML takes seconds
_EXPORTER_SECONDS = 5
_PODS_SECONDS = 2


class _Reader:
    """Reads this node, and adds what only a running exporter knows."""

    def __init__(self, node: Node, url: str | None) -> None:
        self._node, self._url = node, url
        self._follows_schedulers = False

    def read(self) -> tuple[Snapshot, str]:
        """Return a snapshot, and a note on what it lacks. Raises UsageError if --url fails."""
        served, why_not = ask_exporter(self._url, _EXPORTER_SECONDS)
        if self._url and not served:
            raise UsageError(printable(f"--url {self._url.rpartition('@')[2]}: {why_not}"))
        has_allocations = served and any(
            device.allocations is not None for device in served.devices
        )
        # Ask Kubernetes and Slurm ourselves only for what the exporter does not tell.
        lacks_allocations = self._node.wants_allocations and not has_allocations
        if (lacks_allocations or not served) and not self._follows_schedulers:
            self._follows_schedulers = True
            self._node.pods.start(_PODS_SECONDS)
            if self._node.wants_allocations:
                self._node.follow_allocations(_PODS_SECONDS)
        fresh = self._node.look_twice()
        if served and same_node(fresh, served):
            return with_history(fresh, served), ""
        if served and (self._url or fresh.failure):
            return _located(served, fresh), ""
        why_not = why_not or "the one here serves other GPUs"
        note = f"No exporter's history ({why_not}), so growth and idleness are unknown."
        return fresh, "" if fresh.failure else printable(note)


def _located(served: Snapshot, fresh: Snapshot) -> Snapshot:
    """Mark a snapshot as remote unless it is surely this node's. Loopback may be a tunnel."""
    is_here = fresh.failure and served.location.node == fresh.location.node
    is_remote = not (is_here or served.simulated)
    return served._replace(location=served.location._replace(is_remote=is_remote))


def run(options: Namespace) -> int:
    if options.watch and not sys.stdout.isatty():
        raise UsageError("--watch needs a terminal; with kubectl exec or ssh, add -t")
    config = without_grace(load_config(options.config_file))
    with closing(Node(options, config, _DRIVER_SECONDS)) as node:
        reader = _Reader(node, options.url)
        snapshot, note = reader.read()
        if options.watch:
            _watch(reader, snapshot, note, options.watch)
            return 0
    if note:
        print(note, file=sys.stderr)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    if options.json:
        sys.stdout.write(node_json.render(snapshot))
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        sys.stdout.write(who_table.render(snapshot, width))
    return 2 if snapshot.failure else 0


def _watch(reader: _Reader, snapshot: Snapshot | None, note: str, seconds: float) -> None:
    """Redraw the screen until Ctrl-C."""
    terminal = Terminal()
    screens = who_table.Screens(
        who_table.UNICODE_LEVELS if terminal.encoding == "utf-8" else who_table.ASCII_LEVELS
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the screen is restored
    with suppress(KeyboardInterrupt), terminal.screen():
        while True:
            width, height = shutil.get_terminal_size()
            lines = [f"{time.strftime('%X')}, every {seconds:g} s. Ctrl-C ends."[:width]]
            lines += who_table.wrapped([note], width)
            if snapshot:
                lines += screens.next(snapshot, width, height - len(lines))
            # rich's Live would pad each line, and a space after a backslash splits a command.
            with terminal:
                terminal.clear()
                terminal.print(Text("\n".join(lines[:height])), end="", soft_wrap=True)
            time.sleep(seconds)
            try:
                snapshot, note = reader.read()
            except UsageError as error:  # the last table's commands may be wrong by now
                snapshot, note = None, str(error)
