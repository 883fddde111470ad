"""`gpumem-exporter`: serve this node."""

import signal
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from gpumem_exporter.config import load_config
from gpumem_exporter.node.monitor import Monitor
from gpumem_exporter.node.state_file import StateFile, default_path
from gpumem_exporter.node.wiring import Node
from gpumem_exporter.plumbing.flags import DEFAULT_PORT
from gpumem_exporter.render.pod_events import find_events
from gpumem_exporter.web.serving import NEWCOMER_SIGNAL, hold_signals, listen, serve

_FIRST_PODS_SECONDS = 5
_EVENT_ROUNDS_IN_A_STEP = 12


def run(options: Namespace) -> int:
    hold_signals()
    config = load_config(options.config_file)
    with closing(Node(options, config)) as node:
        node.driver.newcomer_signal = int(NEWCOMER_SIGNAL)
        monitor = Monitor(node.tracker, config.processes.limit)
        node.pods.start(_FIRST_PODS_SECONDS)
        if node.wants_allocations:
            node.follow_allocations(_FIRST_PODS_SECONDS)
        # Listening comes first: a second exporter on this port must not touch the first's file.
        server = listen(options, "", monitor, node.tracker.location.node)
        state = None
        if options.state_file != "":
            _, port = options.web_listen_address or ("", DEFAULT_PORT)
            path = Path(options.state_file or default_path(port))
            state = StateFile(path, node.tracker, monitor, config.growth.step_seconds)
            state.start()
        if config.kubernetes.events:
            _write_events(node, monitor, config.growth.step_seconds / _EVENT_ROUNDS_IN_A_STEP)
        serve(
            server,
            monitor,
            {
                signal.SIGUSR1: node.driver.release,
                signal.SIGUSR2: node.driver.resume,
                NEWCOMER_SIGNAL: lambda: None,  # every action is followed by a snapshot
            },
        )
        if state:
            state.stop()
        monitor.lock.acquire()  # never released, so that no scrape starts a new worker now
    return 0


def _write_events(node: Node, monitor: Monitor, period: float) -> None:
    from gpumem_exporter.sources.kubernetes.events import EventWriter

    writer = EventWriter(node.pods, lambda: find_events(last) if (last := monitor.latest()) else ())
    writer.start(period)
