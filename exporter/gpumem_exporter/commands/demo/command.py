"""`gpumem-exporter demo`: serve a simulated node through the real tracker and server."""

import logging
import time
from argparse import Namespace

from gpumem_exporter.analysis.verdicts.wording import SIMULATED_NOTICE
from gpumem_exporter.config import ProcessesConfig
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.node.monitor import Monitor
from gpumem_exporter.web.serving import hold_signals, listen, serve

from . import INCIDENTS
from .simulation import Simulation

log = logging.getLogger(__name__)


def run(options: Namespace) -> int:
    if options.config_file:
        raise UsageError("the demo reads no --config.file; to check one, give it to `who`")
    hold_signals()
    simulation = Simulation(options.incident or INCIDENTS, time.time(), options.speed)
    simulation.warm_up()
    simulation.run_live()
    monitor = Monitor(simulation.tracker, ProcessesConfig().limit, options.speed)
    log.info(SIMULATED_NOTICE)
    serve(listen(options, "127.0.0.1", monitor, "a simulated node"), monitor, {})
    return 0
