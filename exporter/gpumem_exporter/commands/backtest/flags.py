"""The flags of `backtest`. Every command loads this module, so it imports little."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from gpumem_exporter.model.durations import parse_duration
from gpumem_exporter.prometheus.flags import add_server_flags

from .exporters import METRICS
from .sizes import parse_size


def _duration(text: str) -> float:
    seconds = float(text) if re.fullmatch(r"\d*\.?\d+", text) else parse_duration(text)
    if seconds is None or not 0.001 <= seconds <= 86400:
        raise ArgumentTypeError(f"{text!r} is not a duration from 1ms to 1d, such as 5s or 1m")
    return seconds


def _size(text: str) -> int:
    try:
        size = parse_size(text, decimal_mark="point")
    except ValueError:
        size = 0
    if size < 2**28:
        raise ArgumentTypeError(f"{text!r} is not a GPU's size; write it as 80GiB or 81559MiB")
    return size


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,2}", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999")
    return int(text)


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (FILE... | --prometheus URL)"
    parser.epilog = "Exit status: 0 whatever it finds, or 2 if the history can't be read."
    flag = parser.add_argument
    text = "logs of nvidia-smi (table, CSV or dmon), gpustat or W&B; - is standard input"
    flag("files", nargs="*", type=Path, metavar="FILE", help=text)
    flag("--json", action="store_true", help="print JSON")
    text = "a date, or how long ago (default: 14d of Prometheus, and all of a log)"
    flag("--since", metavar="TIME", help=text)
    flag("--until", metavar="TIME", help="a date, or how long ago (default: now)")
    text = "the zone of the output and of dates without one, as in Europe/Paris (default: local)"
    flag("--timezone", metavar="ZONE", help=text)
    text = "your settings.rules.yaml (default: the shipped one)"
    flag("--settings", type=Path, metavar="FILE", help=text)
    text = "one threshold, such as leak_page_seconds=2h; can be repeated"
    flag("--set", action="append", default=[], metavar="NAME=VALUE", help=text)

    flag = parser.add_argument_group("for logs that don't say").add_argument
    text = "every column's name, such as timestamp,_,memory.used,memory.total[B]"
    flag("--columns", metavar="LIST", help=text)
    flag("--total", type=_size, metavar="SIZE", help="each GPU's memory, such as 80GiB")
    text = "the time between polls, such as 5s"
    flag("--interval", type=_duration, metavar="DURATION", help=text)
    flag("--start", metavar="TIME", help="when the log began")
    text = "the order of day, month and year in dates such as 01/02/2026"
    flag("--date-order", type=str.lower, choices=("dmy", "mdy", "ymd"), help=text)
    flag("--decimal-mark", choices=("point", "comma"), help="in numbers such as 12,345")
    text = "how many GPUs each poll lists, where no column names the GPU"
    flag("--gpus", type=_count, metavar="N", help=text)
    text = "judge each process as alone on its GPU, where no column names the GPU"
    flag("--gpu-per-process", action="store_true", help=text)

    group = parser.add_argument_group("for Prometheus")
    add_server_flags(group, "any server with Prometheus's query API")
    flag = group.add_argument
    text = f"whose series to read (default: the first found of {', '.join(METRICS)})"
    flag("--exporter", type=str.lower, choices=METRICS, metavar="NAME", help=text)
    text = "the time between samples (default 1m)"
    flag("--step", type=_duration, metavar="DURATION", help=text)
