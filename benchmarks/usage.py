"""What a running exporter costs, its child processes included."""

import http.client
import time
from typing import NamedTuple

import psutil

MIB = 2**20


class Usage(NamedTuple):
    cpu_seconds: float
    pss_mib: float
    rss_mib: float
    threads: int
    files: int


def usage(pid: int) -> Usage:
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    memory = [member.memory_full_info() for member in family]
    return Usage(
        # The clock that clock_getcpuclockid(3) names: nanoseconds, where /proc has 10 ms ticks.
        sum(time.clock_gettime(~member.pid << 3 | 2) for member in family),
        sum(each.pss for each in memory) / MIB,
        sum(each.rss for each in memory) / MIB,
        sum(member.num_threads() for member in family),
        sum(member.num_fds() for member in family),
    )


class Scraper:
    """Keeps its connection where the server allows, as Prometheus does."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)

    def scrape(self) -> bytes:
        self._connection.request("GET", "/metrics")
        return self._connection.getresponse().read()
