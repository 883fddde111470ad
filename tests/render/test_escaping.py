"""Users' text stays text in metrics, pages, commands and terminals."""

import io
import shlex
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_exporter.analysis.verdicts.advice import advise
from gpumem_exporter.model.pools import Site
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import (
    Death,
    Holding,
    Location,
    Owner,
    Process,
    ProcessInfo,
)
from gpumem_exporter.model.text import MAX_LABEL_LENGTH, label_value
from gpumem_exporter.render import html, metrics, node_page, terminal, who_table
from tests.support.exporter import Scrape
from tests.support.snapshots import CARD, LEAK, POOL, holding_alone

HOSTILE = "[bold]a[/] :smile: <b>\x1b[2J\n"
INERT = "[bold]a[/] :smile: <b>\ufffd[2J\ufffd"


def test_a_page_escapes_markup_and_replaces_control_characters():
    page = html.render("base.html", title=HOSTILE)
    assert page.startswith("<!doctype html>")
    assert "<h1>[bold]a[/] :smile: &lt;b&gt;\ufffd[2J\ufffd</h1>" in page


def test_piped_text_is_not_read_as_markup_or_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    pipe = io.StringIO()
    terminal.Terminal(pipe).print(HOSTILE * 50, terminal.styled(HOSTILE, "red"))
    assert pipe.getvalue() == f"{INERT * 50} {INERT}\n"


def test_table_cells_stay_text_and_line_up():
    table = terminal.table(["NAME", "SIZE", "NOTE"], [[HOSTILE, "1", ""], ["字", "22", "x"]], [1])
    assert terminal.plain_lines(table) == [
        f"{'NAME':<{len(INERT)}}  SIZE  NOTE",
        f"{INERT}     1",
        f"{'字':<{len(INERT) - 1}}    22  x",
    ]


def test_a_closed_pipe_raises_and_does_not_end_the_command():
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        terminal.Terminal(ClosedPipe()).print("text")


TRICKS = ['"', "\\", "\n", "\x1b[2J", "\u202e", "\ud800", "<script>", "&lt;", "} 1", "$(id)", "'"]


hostile = st.lists(st.sampled_from(TRICKS) | st.text(max_size=90), min_size=1).map("".join)


def named(text):
    owner = Owner(7, *[text] * 8, extra=(("team", text),))
    holding = Holding(7, 2**30, outlook=LEAK, pools=(POOL._replace(sites=(Site(text, 1),)),))
    kept = Retainer(text, growth_bytes=1, container=text, item=text)
    holding = holding._replace(retainers=(kept,))
    snapshot = holding_alone(Process(owner, ProcessInfo(uid=1, systemd_unit=text)), holding)
    return snapshot._replace(
        deaths=(Death(1, CARD, owner, 1, "leak", text, text, True, split=text),)
    )


@pytest.mark.long
@given(hostile.filter(bool))
def test_labels_come_back_as_the_text_that_they_were(text):
    owner = Scrape(metrics.render(named(text)).encode().decode()).owner(7)
    assert owner.keys() == {"gpu", "gpu_uuid", "team", *Owner._fields[:-1]}
    assert owner["job_name"] == owner["team"] == label_value(text)
    assert len(owner["team"]) <= MAX_LABEL_LENGTH
    assert owner["team"] == text[:MAX_LABEL_LENGTH] or not text.isprintable()


@given(hostile.filter(bool), st.sampled_from([None, 80]))
def test_text_cannot_steer_a_terminal_or_add_a_line(text, width):
    lines = who_table.render(named(text), width).split("\n")
    assert all(line.isprintable() for line in lines)
    assert width or len(lines) == len(who_table.render(named("x")).split("\n"))


@given(hostile.filter(bool))
def test_text_adds_no_markup_to_the_page(text):
    def tags(markup):
        parser, found = HTMLParser(), []
        parser.handle_starttag = lambda *tag: found.append(tag)
        parser.feed(markup.encode().decode())
        return found

    assert tags(node_page.render(named(text), text)) == tags(node_page.render(named("x"), "x"))


@given(hostile)
def test_text_adds_no_word_to_a_command(text):
    process = Process(Owner(7, job_id=text), ProcessInfo(1, scheduler="pbs", job_verified=True), 1)
    assert shlex.split(advise(process, CARD, Location()).command) == ["qdel", text]
