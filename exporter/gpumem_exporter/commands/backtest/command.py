"""`gpumem-exporter backtest`: the leak alerts that a team's own history would have raised."""

import math
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from datetime import tzinfo

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.times import find_zone, flag_time
from gpumem_exporter.prometheus.api import connect

from . import output
from .logs.reader import Logs
from .prometheus_history import PrometheusHistory
from .records import Moment
from .replay import replay
from .summary import Summary
from .thresholds import load_thresholds

_FOR_LOGS = "columns total interval start date_order decimal_mark gpus gpu_per_process"
_FOR_PROMETHEUS = "exporter selector step token_file ca_file tenant tenant_header"


def run(options: Namespace) -> int:
    _check_source(options)
    thresholds = load_thresholds(options.settings, options.set)
    zone, summary = find_zone(options.timezone), Summary()
    alerts = replay(
        summary.watch(_moments(options, zone, summary)), thresholds, summary.fills.append
    )
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    if options.json:
        for caveat in output.caveats(alerts, summary):
            print(caveat, file=sys.stderr)
        text = output.as_json(alerts, summary, thresholds)
    else:
        text = output.as_text(alerts, summary, thresholds, zone)
    try:
        print(text, flush=True)
    except OSError as error:
        raise UsageError(f"can't write the result: {error.strerror}") from error
    return 0


def _check_source(options: Namespace) -> None:
    if bool(options.files) == bool(options.prometheus):
        raise UsageError("backtest reads either logs (FILE...) or --prometheus URL")
    others, source = (_FOR_PROMETHEUS, "--prometheus") if options.files else (_FOR_LOGS, "logs")
    for name in others.split():
        if getattr(options, name):
            raise UsageError(f"--{name.replace('_', '-')} is only for {source}")


def _moments(options: Namespace, zone: tzinfo | None, summary: Summary) -> Iterator[Moment]:
    now = time.time()
    since = flag_time("--since", options.since or "14d", now, zone)
    until = flag_time("--until", options.until or "now", now, zone)
    if options.files:
        since, until = since if options.since else 0, until if options.until else math.inf
    elif not options.since:
        since = max(0, since - (now - until))
    if since >= until:
        raise UsageError("--since must be earlier than --until, which is now unless given")
    if options.files:
        start = flag_time("--start", options.start, now, zone) if options.start else None
        yield from Logs(options, zone, start, summary).moments(since, until)
        return
    with closing(connect(options.prometheus, options)) as server:
        history = PrometheusHistory(
            server, options.selector or "", since, until, options.step or 60
        )
        yield from history.moments(options.exporter, summary)
