"""The flags of `run`."""

from argparse import REMAINDER, ArgumentParser
from pathlib import Path


def add_flags(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The account goes to standard error. Exit status: the command's; 3 if --fail-on-leak "
        "found a leak; 2 if it could not judge, or for bad flags; "
        "126 or 127 if the command can't be started."
    )
    text = "also write the account as JSON"
    parser.add_argument("--json", type=Path, metavar="FILE", help=text)
    text = "also write it as one self-contained page, with graphs and source lines"
    parser.add_argument("--html", type=Path, metavar="FILE", help=text)
    text = "exit with 3 if the command succeeded and leaked, and 2 if that can't be judged"
    parser.add_argument("--fail-on-leak", action="store_true", help=text)
    text = (
        "growth here is no leak: a variable as the account names it, FILE:LINE, or host; repeatable"
    )
    parser.add_argument("--expect-growth", action="append", default=[], metavar="NAME", help=text)
    text = "run nothing, and give the account of a simulated job; needs no GPU"
    parser.add_argument("--example", action="store_true", help=text)
    text = "run nothing, and copy the probe to DIR, for jobs to put on their PYTHONPATH"
    parser.add_argument("--copy-probe", type=Path, metavar="DIR", help=text)
    parser.add_argument("program", nargs=REMAINDER, metavar="-- COMMAND", help="what to run")
