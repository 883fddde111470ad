"""`gpumem-exporter report`: a job, a workload, one moment, or who wasted most, from Prometheus."""

import os
import signal
import sys
import time
from argparse import Namespace
from contextlib import closing

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.model.times import find_zone, flag_time
from gpumem_exporter.prometheus.api import connect
from gpumem_exporter.prometheus.promql import equals

from .archive import Archive
from .cluster import cluster_report
from .document import Clock, Document, as_csv, as_html, as_json, as_text
from .flags import RANKINGS, URL_VARIABLE
from .job.document import job_report
from .job.search import job_target, pod_target, workload_target
from .moment import moment_report
from .spans import Span
from .waste import waste_report
from .workload import workload_report

NOTHING_FOUND = 1
_DAY = 86400
_LOOK_BACK_SECONDS = 30 * _DAY
_MAX_DAYS = 400
_CLOCK_SKEW_SECONDS = 60


def run(options: Namespace) -> int:
    _check_flags(options)
    if not (url := options.prometheus or os.environ.get(URL_VARIABLE, "").strip()):
        raise UsageError(f"report needs --prometheus URL, or ${URL_VARIABLE}")
    clock, now = Clock(find_zone(options.timezone)), round(time.time(), 3)
    until = min(now, flag_time("--until", options.until or "now", now, clock.zone))
    cluster = "" if options.cluster is None else equals("cluster", options.cluster)
    with closing(connect(url, options)) as server:
        document = _read(Archive(server, [options.selector, cluster], until, now), options, clock)
    document = document._replace(notes=[*document.notes, *server.warning_notes()])
    try:
        _print(document, options, clock)
    except OSError as error:
        raise UsageError(f"can't write the result: {error.strerror}") from error
    # The page comes last, so that an unwritable file loses only the page.
    if options.html and str(options.html) != "-":
        try:
            options.html.write_text(as_html(document), "utf-8", "replace")
        except OSError as error:
            cause = f"--html: can't write {options.html}: {error.strerror}"
            raise UsageError(printable(cause)) from error
    return 0 if document.found else NOTHING_FOUND


def _check_flags(options: Namespace) -> None:
    def given(*names: str) -> list[str]:
        return [f"--{name}" for name in names if getattr(options, name) is not None]

    subjects = given("job", "pod", "workload", "at")
    if subjects[1:]:
        raise UsageError(f"{' and '.join(subjects)} are different reports: give one")
    if options.node is not None and not (options.at is not None and options.node.strip()):
        raise UsageError("--node needs a name, and --at TIME")
    if not subjects and options.since is None:
        raise UsageError(
            "report needs one of: --job ID, --pod NAMESPACE/NAME, --workload NAMESPACE/NAME, "
            "--at TIME, --since 7d"
        )
    foreign = given("price") + (given("since", "until") if options.at else [])
    if options.at is None or options.node:
        foreign += given("by", "top")
    if subjects and foreign:
        raise UsageError(f"{foreign[0]} does not go with {subjects[0]}")
    if str(options.html) == "-" and (options.json or options.csv):
        raise UsageError("--html needs a file here: --json or --csv has the standard output")


def _read(archive: Archive, options: Namespace, clock: Clock) -> Document:
    now = archive.now
    rankings, top = list(dict.fromkeys(options.by or RANKINGS)), int(options.top or 10)
    if options.at is not None:
        at = flag_time("--at", options.at, now, clock.zone)
        if at > now + _CLOCK_SKEW_SECONDS:
            raise UsageError(f"--at: {clock.at(at)} is in the future")
        if options.node is None:
            return cluster_report(archive, min(at, now), rankings, top, clock)
        return moment_report(archive, options.node.strip(), min(at, now), clock)
    since = archive.until - _LOOK_BACK_SECONDS
    if options.since is not None:
        since = flag_time("--since", options.since, now, clock.zone)
    span = Span(since, archive.until)
    if span.seconds < 1:
        raise UsageError("--since must be earlier than --until, which is now unless given")
    if span.seconds > _MAX_DAYS * _DAY:
        raise UsageError(f"that is more than the limit of {_MAX_DAYS} days. Give a later --since")
    if options.workload is not None:
        return workload_report(archive, workload_target(options.workload), span, clock)
    if options.job is not None:
        return job_report(archive, job_target(options.job), span, clock)
    if options.pod is not None:
        return job_report(archive, pod_target(options.pod), span, clock)
    return waste_report(archive, span, options.price, rankings, top, clock)


def _print(document: Document, options: Namespace, clock: Clock) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    if options.json or options.csv or str(options.html) == "-":
        sys.stderr.write("".join(f"{printable(notice)}\n" for notice in document.notices))
        if options.csv:
            text = as_csv(document, clock)
        else:
            text = as_json(document) if options.json else as_html(document)
        sys.stdout.buffer.write(text.encode(errors="replace"))
    else:
        sys.stdout.write(as_text(document))
    sys.stdout.flush()
