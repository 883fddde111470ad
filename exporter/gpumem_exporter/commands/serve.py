"""`gpumem-exporter`: serve this node."""

import signal
import socket
from argparse import Namespace
from contextlib import closing

from gpumem_exporter.commands.node import Node
from gpumem_exporter.commands.serving import hold_signals, listen, serve
from gpumem_exporter.config import load_config
from gpumem_exporter.tracking.monitor import Monitor

_FIRST_PODS_SECONDS = 5


def run(options: Namespace) -> int:
    hold_signals()
    config = load_config(options.config_file)
    with closing(Node(options, config)) as node:
        monitor = Monitor(node.tracker, config.processes.limit)
        node.pods.start(_FIRST_PODS_SECONDS)
        server = listen(options, "", monitor, node.pods.node_name or socket.gethostname())
        serve(
            server,
            monitor,
            {signal.SIGUSR1: node.driver.release, signal.SIGUSR2: node.driver.resume},
        )
    return 0
