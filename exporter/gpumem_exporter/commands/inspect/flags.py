"""The flags of `inspect`."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from gpumem_exporter.plumbing.flags import number


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_flags(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It needs the right to debug the process. Ctrl-C ends the watch early. Exit status: 0, or "
        "2 if the process can't be inspected."
    )
    text = "the process, as this machine or container numbers it"
    parser.add_argument("pid", type=_whole_number, metavar="PID", help=text)
    text = "how long to watch for growth (default 30); 0 only shows what holds the memory now"
    parser.add_argument("--seconds", type=number(0, 86400), default=30, metavar="N", help=text)
    text = "also write the account as JSON"
    parser.add_argument("--json", type=Path, metavar="FILE", help=text)
    text = "also write it as one self-contained page, with graphs and source lines"
    parser.add_argument("--html", type=Path, metavar="FILE", help=text)
    text = "give up if the process can't be entered in this time (default 10)"
    parser.add_argument("--timeout", type=number(0.1, 600), default=10, metavar="N", help=text)
    text = "the Unix time at which it started, to refuse a reused PID; an alert fills this in"
    parser.add_argument("--started", type=number(0, 10**10), metavar="TIME", help=text)
