"""`gpumem-exporter who`: this node as it is now, with a running exporter's history."""

import shutil
import signal
import sys
from argparse import Namespace
from contextlib import closing

from gpumem_exporter.commands.node import Node, without_grace
from gpumem_exporter.commands.remote import ask_exporter
from gpumem_exporter.config import load_config
from gpumem_exporter.errors import UsageError
from gpumem_exporter.text import printable
from gpumem_exporter.tracking.merge import same_node, with_history
from gpumem_exporter.views import report, table

_DRIVER_SECONDS = 10  # without persistence mode, starting NVML takes seconds
_EXPORTER_SECONDS = 5
_PODS_SECONDS = 2


def run(options: Namespace) -> int:
    config = without_grace(load_config(options.config_file))
    served, why_not = ask_exporter(options.url, _EXPORTER_SECONDS)
    if options.url and not served:
        raise UsageError(printable(f"--url {options.url.rpartition('@')[2]}: {why_not}"))
    with closing(Node(options, config, _DRIVER_SECONDS)) as node:
        if not served:
            node.pods.start(_PODS_SECONDS)
        snapshot = node.look_twice()
    if served and same_node(snapshot, served):
        snapshot = with_history(snapshot, served)
    elif served and (options.url or snapshot.failure):
        snapshot = served
    elif not snapshot.failure:
        why_not = why_not or "the one here serves other GPUs"
        note = f"No exporter's history ({why_not}), so growth and idleness are unknown."
        print(printable(note), file=sys.stderr)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    sys.stdout.write(report.render(snapshot) if options.json else table.render(snapshot, width))
    return 2 if snapshot.failure else 0
