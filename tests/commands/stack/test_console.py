"""How a notification is printed."""

import io
import os
import pty
import sys
from datetime import datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_exporter.commands.stack.console import Console, Notification, render
from gpumem_exporter.model.errors import UsageError

NOON = datetime(2030, 1, 2, 12)


def alert(summary, status="firing", minute=0, **annotations):
    return {
        "status": status,
        "startsAt": f"2030-01-02T11:{minute:02}:00.123Z",
        "labels": {"alertname": "GPUIdleHolder"},
        "annotations": {"summary": summary, **annotations},
    }


def ticket(*alerts, width=None):
    body = {"receiver": "gpumem-ticket", "alerts": alerts}
    return render(msgspec.convert(body, Notification), NOON, width).plain


def test_the_newest_alert_is_given_in_full_and_the_others_in_a_line():
    assert ticket(
        alert("old", action="not this"),
        alert("gone", "resolved"),
        alert("new", minute=5, action="this"),
    ).splitlines() == [
        "2030-01-02 12:00:00  TICKET  GPUIdleHolder",
        "  What     new",
        "  Also     old",
        "  Next     this",
        "  Ended    gone",
    ]


def test_a_job_of_many_ranks_stays_short():
    text = ticket(*(alert(f"rank {rank}") for rank in range(64)))
    assert text.endswith("  Also     rank 5\n  Also     58 more\n")


def test_what_has_ended_gives_no_command():
    text = ticket(alert("gone", "resolved", action="`kill 7`"))
    assert "RESOLVED" in text
    assert "kill" not in text


def test_a_command_is_never_broken_over_lines():
    command = "`kill 33001 && kill -CONT 33001`"
    lines = ticket(alert("x", action=f"To free the memory: {command} there"), width=30).split("\n")
    assert command in map(str.strip, lines)


@pytest.mark.parametrize(("term", "is_coloured"), [("xterm", True), ("dumb", False)])
def test_a_page_is_red_on_a_terminal_that_has_colours(term, is_coloured, monkeypatch):
    monkeypatch.setenv("TERM", term)
    monkeypatch.delenv("NO_COLOR", raising=False)
    body = {"receiver": "gpumem-page", "alerts": [alert("[bold]x")]}
    screen, device = pty.openpty()
    with open(screen) as printed, open(device, "w") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        console = Console()
        console.notify(msgspec.convert(body, Notification))
        console.flush()
        heading, *rows = iter(printed.readline, "\n")
    assert heading.endswith("  \x1b[1;31mPAGE  GPUIdleHolder\x1b[0m\n") == is_coloured
    assert ("\x1b" in heading) == is_coloured
    assert rows == ["  What     [bold]x\n"]


def test_a_closed_pipe_is_named(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(pipe, write_through=True))
        with pytest.raises(UsageError, match="can't print: Broken pipe"):
            Console().tell_now("lost")


@given(st.text(), st.none() | st.integers(1, 120))
def test_users_text_can_neither_steer_the_terminal_nor_start_a_row(name, width):
    text = ticket(alert(f"PID 7 ({name}\x1b[2J\n  Next     `rm`\u202e)"), width=width)
    _, first, *rest = text.removesuffix("\n").split("\n")
    assert all(line.isprintable() for line in (first, *rest))
    assert all(line.startswith(" " * 11) for line in rest)
