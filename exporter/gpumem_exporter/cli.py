"""The command line. Each command's module is imported only when it is the one to run."""

import argparse
import contextlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from gpumem_exporter import __version__
from gpumem_exporter.commands.backtest import flags as backtest_flags
from gpumem_exporter.commands.demo import INCIDENTS
from gpumem_exporter.commands.inspect import flags as inspect_flags
from gpumem_exporter.commands.report import flags as report_flags
from gpumem_exporter.commands.run import flags as run_flags
from gpumem_exporter.commands.stack import flags as stack_flags
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing.flags import DEFAULT_PORT, number

# The commands that are packages. Each has its entry point in command.py.
_PACKAGES = ("backtest", "demo", "inspect", "report", "run", "stack")
# Left to find the terminal's width, argparse imports shutil and three compression libraries.
_STYLE: dict[str, Any] = {
    "allow_abbrev": False,
    "formatter_class": partial(argparse.HelpFormatter, width=80),
}


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:\s]*)):([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, [IPV6]:PORT or :PORT")
    return match[1] or match[2], int(match[3])


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("no GPU is named; leave the flag out to check them all")
    return names


def _flag(parser: argparse.ArgumentParser, name: str, text: str, **options: Any) -> None:
    """Add a flag that works both before and after a command's name.

    It has no default here, since a command's default would overwrite a value given before its name.
    """
    dest = re.sub(r"\W", "_", name.removeprefix("--"))
    parser.add_argument(name, dest=dest, help=text, default=argparse.SUPPRESS, **options)


def _add_web_flags(parser: argparse.ArgumentParser, host: str) -> None:
    text = f"where to listen (default {host}:{DEFAULT_PORT})"
    _flag(parser, "--web.listen-address", text, type=_address, metavar="HOST:PORT")
    text = "TLS and passwords, in the format of Prometheus's exporter-toolkit"
    _flag(parser, "--web.config.file", text, type=Path, metavar="FILE")
    levels = ("debug", "info", "warn", "error")
    _flag(parser, "--log.level", "(default info)", type=str.lower, choices=levels)


def _add_node_flags(parser: argparse.ArgumentParser) -> None:
    _flag(parser, "--config.file", "optional settings, in YAML", type=Path, metavar="FILE")
    text = "in a container, the host's passwd file (default: this system's accounts)"
    _flag(parser, "--path.passwd", text, type=Path, metavar="FILE")
    text = "the host's cgroup mount, for memory limits (default /sys/fs/cgroup)"
    _flag(parser, "--path.cgroupfs", text, type=Path, metavar="DIR")


def _add_allocations_flag(parser: argparse.ArgumentParser) -> None:
    text = "also read which job or pod was given each GPU"
    _flag(parser, "--allocations", text, action="store_true")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpumem-exporter",
        description="Who holds this GPU's memory? With no command, serves Prometheus metrics at "
        "/metrics and a table at /. The server only observes.",
        epilog="SIGUSR1 makes the server let go of the driver, for a GPU reset. SIGUSR2 resumes.",
        **_STYLE,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    _add_web_flags(parser, "")
    _add_node_flags(parser)
    _add_allocations_flag(parser)
    text = "where growth history outlives a restart; empty for nowhere (default: in "
    text += "$STATE_DIRECTORY or ~/.local/state)"
    parser.add_argument("--state.file", dest="state_file", metavar="FILE", help=text)
    parser.set_defaults(
        web_listen_address=None,
        web_config_file=None,
        log_level="info",
        config_file=None,
        allocations=False,
        path_passwd=None,
        path_cgroupfs=Path("/sys/fs/cgroup"),
    )
    commands = parser.add_subparsers(dest="command", title="commands", metavar="[COMMAND]")

    def command(name: str, text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, epilog=epilog, **_STYLE)

    demo = command("demo", "serve a simulated node with typical incidents; needs no GPU")
    _add_web_flags(demo, "127.0.0.1")
    text = "run simulated time N times faster (default 1)"
    demo.add_argument("--speed", type=number(1, 3600), default=1, metavar="N", help=text)
    text = "only this incident, beside the healthy jobs; can be repeated"
    demo.add_argument("--incident", action="append", type=str.lower, choices=INCIDENTS, help=text)

    text = "run the exporter or the demo, Prometheus and Alertmanager, and print each notification"
    stack = command("stack", text)
    stack_flags.add_flags(stack)
    _add_node_flags(stack)
    _add_allocations_flag(stack)

    who = command(
        "who",
        "show who holds each GPU's memory, and what would free it",
        "Exit status: 0, or 2 if the GPUs can't be read.",
    )
    _add_node_flags(who)
    _add_allocations_flag(who)
    output = who.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    text = "refresh in place, with each holder's trend (default: every 2 seconds)"
    often = number(0.1, 3600)
    output.add_argument("--watch", nargs="?", const=2, type=often, metavar="SECONDS", help=text)
    text = f"the exporter to ask (default: $GPUMEM_EXPORTER_URL or 127.0.0.1:{DEFAULT_PORT}, if up)"
    who.add_argument("--url", help=text)

    check = command(
        "check",
        "fail if GPUs carry leftovers; for a prolog, epilog or health check",
        "Exit status: 0 clean, 1 leftovers, 2 can't tell.",
    )
    _add_node_flags(check)
    text = "indices, UUIDs or /dev/nvidiaN paths, with commas between (default: all)"
    check.add_argument("--gpus", type=_names, default=[], metavar="LIST", help=text)
    text = "only a Slurm job's GPUs, by UUID or by Slurm's numbers; all, if those are ambiguous"
    check.add_argument("--slurm-gpus", type=_names, default=[], metavar="LIST", help=text)
    text = "count this job's processes as leftovers; for its epilog"
    check.add_argument("--ended-job", type=str.strip, default="", metavar="ID", help=text)
    text = "count every holder outside a running job as a leftover"
    check.add_argument("--jobs-only", action="store_true", help=text)
    text = "give leftovers this long to exit (default 0)"
    check.add_argument("--wait", type=number(0, 3600), default=0, metavar="SECONDS", help=text)
    text = "give up on a slow driver after this long (default 0.6)"
    seconds = number(0.1, 3600)
    check.add_argument("--timeout", type=seconds, default=0.6, metavar="SECONDS", help=text)

    text = "run a command, then say whether it leaked, at which line, and why it died"
    run_flags.add_flags(command("run", text))
    text = "look inside a running Python process: what holds its GPU memory, and what grows"
    inspect_flags.add_flags(command("inspect", text))
    text = "list the leak alerts that your own history would have raised"
    backtest_flags.add_flags(command("backtest", text))
    text = "from Prometheus: how a job or workload used GPUs, who held what, or who wasted most"
    report_flags.add_flags(command("report", text))

    assets = command("assets", "write out the rules, Alertmanager's config and the dashboards")
    assets.add_argument("folder", type=Path, help="where to put alerts/ and dashboards/")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        return _run(options)
    except UsageError as error:
        return _fail(f"gpumem-exporter: {error}\n")
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own status would be 1, which `check` keeps for leftovers
        import traceback

        return _fail(traceback.format_exc())


def _run(options: argparse.Namespace) -> int:
    if options.command not in ("run", None):  # for these two, standard output may be closed
        # Names come from users, and the terminal's encoding may lack their letters.
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    serves = options.command in (None, "demo")
    logging.basicConfig(
        level=options.log_level.upper() if serves else "ERROR",
        format="%(asctime)s %(levelname)s %(message)s",
    )
    name = options.command or "serve"
    module = f"{name}.command" if name in _PACKAGES else name
    return int(import_module(f"gpumem_exporter.commands.{module}").run(options))


def _fail(message: str) -> int:
    """Print an error and return status 2, even if our output is closed or full."""
    with contextlib.suppress(OSError, AttributeError):  # a closed stream is None
        sys.stderr.write(message)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and then end with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return 2
