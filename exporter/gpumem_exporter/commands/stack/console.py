"""What the stack prints: notifications on standard output, and all else on standard error."""

import queue
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, TextIO

import msgspec
from rich.text import Text

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.text import printable
from gpumem_exporter.render.terminal import Terminal, styled

SIMULATED_PREFIX = "SIMULATED: "
_SIMULATED = "SIMULATED: no GPU, process or user here is real, so run no command but `who`."
_ANNOTATIONS_BY_ROW = {
    "What": "summary",
    "Detail": "description",
    "Owner": "owner",
    "Next": "action",
    "See": "dashboard",
    "Runbook": "runbook",
}
_TIME_LEFT = re.compile(r": out of memory [^:]*$")  # it no longer holds once an alert has ended
_MAX_SUMMARIES = 5
_MAX_WIDTH = 100
_STYLES = {"PAGE": "bold red", "TICKET": "bold yellow", "RESOLVED": "bold green"}
_NO_BREAK = "\N{NO-BREAK SPACE}"  # `printable` removes these, so any in the text are ours


class Alert(msgspec.Struct, rename="camel", omit_defaults=True):
    """An alert as Alertmanager's API takes it, and as its webhook sends it."""

    labels: dict[str, str]
    annotations: dict[str, str]
    starts_at: datetime
    ends_at: datetime | None = None
    status: str = "firing"

    @property
    def name(self) -> str:
        return self.labels.get("alertname", "")


class Notification(msgspec.Struct):
    receiver: str
    alerts: Annotated[list[Alert], msgspec.Meta(min_length=1)]


class Console:
    """Any thread may add text. The main thread prints it, and so learns when printing fails."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[TextIO, Text]] = queue.SimpleQueue()

    def tell(self, line: str) -> None:
        self._waiting.put((sys.stderr, styled(line)))

    def tell_now(self, line: str) -> None:
        self.tell(line)
        self.flush()

    def notify(self, notification: Notification) -> None:
        width = min(Terminal().width, _MAX_WIDTH) if sys.stdout.isatty() else None
        self._waiting.put((sys.stdout, render(notification, datetime.now(), width)))

    def flush(self, wait_seconds: float = 0) -> None:
        """Print all that has been added. If there is nothing, wait this long for something."""
        with suppress(queue.Empty):
            while True:
                stream, text = self._waiting.get(timeout=wait_seconds)
                wait_seconds = 0
                try:
                    Terminal(stream).print(text, soft_wrap=True)
                except OSError as error:
                    raise UsageError(f"the stack can't print: {error.strerror}") from error


def render(notification: Notification, now: datetime, width: int | None) -> Text:
    """Show the newest alert in full, and the others in a line each: a job's ranks say the same.

    Without a `width`, each row stays on one line, for a log.
    """
    firing = [alert for alert in notification.alerts if alert.status == "firing"]
    firing.sort(key=lambda alert: alert.starts_at, reverse=True)
    resolved = [alert for alert in notification.alerts if alert.status != "firing"]
    first = (firing or resolved)[0]
    kind = "PAGE" if notification.receiver == "gpumem-page" else "TICKET"
    kind = kind if firing else "RESOLVED"
    heading = styled(f"{kind}  {first.name}", _STYLES[kind])
    prefix = SIMULATED_PREFIX if first.labels.get("simulated") == "true" else ""
    lines = _wrap("  ", _SIMULATED, width) if prefix else []
    for label, text in _rows(firing, resolved):
        if text := text.removeprefix(prefix).strip():
            lines += _wrap(f"  {label:<9}", text, width)
    return Text.assemble(f"{now:%Y-%m-%d %H:%M:%S}  ", heading, "\n".join(["", *lines, ""]))


def _rows(firing: list[Alert], resolved: list[Alert]) -> Iterator[tuple[str, str]]:
    if firing:
        newest, *others = firing
        for label, annotation in _ANNOTATIONS_BY_ROW.items():
            yield label, newest.annotations.get(annotation, "")
            if annotation == "summary":
                yield from _summaries("Also", others)
    yield from _summaries("Ended", resolved)


def _summaries(label: str, alerts: list[Alert]) -> Iterator[tuple[str, str]]:
    for alert in alerts[:_MAX_SUMMARIES]:
        summary = alert.annotations.get("summary", alert.name)
        yield label, summary if alert.status == "firing" else _TIME_LEFT.sub("", summary)
    if len(alerts) > _MAX_SUMMARIES:
        yield label, f"{len(alerts) - _MAX_SUMMARIES} more"


def _wrap(start: str, text: str, width: int | None) -> list[str]:
    text = printable(text.replace("\n", " "))
    if width is None:
        return [start + text]
    # Keep each `command` on one line: a copied half could run as a different command.
    text = re.sub(r"`[^`]*`", lambda found: found[0].replace(" ", _NO_BREAK), text)
    lines = textwrap.wrap(
        text,
        width,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace(_NO_BREAK, " ") for line in lines]
