"""`gpumem-exporter backtest`: the leak alerts that a team's own history would have raised."""

import math
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import tzinfo

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.times import find_zone, flag_time
from gpumem_exporter.prometheus.api import connect

from . import output
from .details import Details, PrometheusDetails
from .logs.reader import Logs
from .prometheus_history import PrometheusHistory
from .records import Moment
from .replay import replay
from .summary import Summary
from .thresholds import Thresholds, load_thresholds

_LOOK_BACK_SECONDS = 14 * 86400
_FOR_LOGS = "columns total interval start date_order decimal_mark gpus gpu_per_process"
_FOR_PROMETHEUS = "exporter selector step token_file ca_file tenant tenant_header"


def run(options: Namespace) -> int:
    _check_source(options)
    thresholds = load_thresholds(options.settings, options.set)
    zone, summary = find_zone(options.timezone), Summary()
    with _history(options, zone, thresholds, summary) as (moments, details):
        alerts = replay(summary.watch(moments), thresholds, summary.fills.append, details)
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


@contextmanager
def _history(
    options: Namespace, zone: tzinfo | None, thresholds: Thresholds, summary: Summary
) -> Iterator[tuple[Iterator[Moment], Details]]:
    now = time.time()
    if options.until:
        until = flag_time("--until", options.until, now, zone)
    else:
        until = math.inf if options.files else now
    default = 0 if options.files else max(0, until - _LOOK_BACK_SECONDS)
    since = flag_time("--since", options.since, now, zone) if options.since else default
    if since >= until:
        raise UsageError("--since must be earlier than --until, which is now unless given")
    if options.files:
        start = flag_time("--start", options.start, now, zone) if options.start else None
        yield Logs(options, zone, start, summary).moments(since, until), Details()
        return
    with closing(connect(options.prometheus, options)) as server:
        selector, step = options.selector or "", options.step or 60
        history = PrometheusHistory(server, selector, since, until, step)
        details = PrometheusDetails(server, selector)
        yield history.moments(options.exporter, summary), details
        for override in thresholds.overrides:
            if details.matches_nobody(override, since, until):
                whom = ", ".join(f"{label} {pattern}" for label, pattern in override.patterns)
                summary.note(f"The override of {override.name} for {whom} matches no owner.")
