"""The flags of `report`. Every command loads this module, so it imports little."""

from argparse import ArgumentParser
from pathlib import Path

from gpumem_exporter.plumbing.flags import number
from gpumem_exporter.prometheus.flags import add_server_flags

URL_VARIABLE = "GPUMEM_PROMETHEUS_URL"
RANKINGS = ("user", "namespace", "account", "workload")


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --prometheus URL [OPTIONS]\n"
        "         (--job ID | --pod NAMESPACE/NAME | --workload NAMESPACE/NAME\n"
        "          | --at TIME [--node NAME] | --since TIME)"
    )
    parser.epilog = "Exit status: 0; 1 if Prometheus has nothing on it; 2 if it can't be read."
    flag = parser.add_argument_group("what to report on").add_argument
    text = "a batch job, running or ended: 4411, a whole array, or its task 4411_3"
    flag("--job", metavar="ID", help=text)
    flag("--pod", metavar="NAMESPACE/NAME", help="a pod, running or ended")
    text = "a Deployment or other workload: its rollouts side by side"
    flag("--workload", metavar="NAMESPACE/NAME", help=text)
    text = "who held what then: 03:12, '2026-01-31 03:12', or 8h for that long ago"
    flag("--at", metavar="TIME", help=text)
    flag("--node", metavar="NAME", help="the node, for --at (default: the whole cluster)")
    text = "who wasted most since then, as in 7d; or how far back the others look (30d)"
    flag("--since", metavar="TIME", help=text)
    flag("--until", metavar="TIME", help="a date, or how long ago (default: now)")
    flag("--cluster", metavar="NAME", help="only series with this `cluster` label")

    flag = parser.add_argument_group(
        "for who wasted most, and for --at without --node"
    ).add_argument
    text = f"only this ranking, of {', '.join(RANKINGS)}; can be repeated"
    flag("--by", action="append", type=str.lower, choices=RANKINGS, metavar="WHAT", help=text)
    text = "how many of each ranking the text shows (default 10)"
    flag("--top", type=number(1, 1_000_000), metavar="N", help=text)
    text = "of a GPU-hour (default: the rules' setting gpu_hour_price)"
    flag("--price", type=number(0, 1_000_000), metavar="NUMBER", help=text)

    output = parser.add_argument_group("output")
    flag = output.add_mutually_exclusive_group().add_argument
    flag("--json", action="store_true", help="print JSON")
    flag("--csv", action="store_true", help="print CSV that is safe in a spreadsheet")
    text = "also write one self-contained page; - prints it instead"
    output.add_argument("--html", type=Path, metavar="FILE", help=text)
    text = "of times that name none, and of the output, as in Europe/Paris (default: local)"
    output.add_argument("--timezone", metavar="ZONE", help=text)

    text = f"any server with Prometheus's query API (default: ${URL_VARIABLE})"
    add_server_flags(parser.add_argument_group("the server"), text)
