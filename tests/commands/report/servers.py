"""The kinds of server that must all give the same report on one made-up past."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.commands.backtest.backfill import backfill, prometheus
from tests.commands.report.past import unix
from tests.support.tools import HTTP, eventually, free_port, running, tool


def strict_prometheus(folder, series):
    # So few samples that the larger queries are refused, and must be split.
    return prometheus(backfill(folder, series), "--query.max-samples=3000")


def replicas(folder, series, delay_minutes=0):
    """As a querier that does not deduplicate shows a pair, under a label of no usual name."""
    pair = [
        (f'{name[:-1]},twin="{twin}"}}', {at + delay: value for at, value in values.items()})
        for name, values in series
        for twin, delay in (("a", 0), ("b", delay_minutes))
    ]
    return prometheus(backfill(folder, pair))


@contextmanager
def victoria_metrics(folder, series):
    """With its cache on, as by default, it moves the times of a long range query."""
    address = f"127.0.0.1:{free_port()}"
    command = [tool("victoria-metrics"), f"-httpListenAddr={address}", "-retentionPeriod=100y"]
    lines = [
        f"{name} {value} {round(unix(at) * 1000)}\n"
        for name, values in series
        for at, value in values.items()
    ]
    url = f"http://{address}"

    def has_stored_all():
        HTTP.open(f"{url}/internal/force_flush").close()
        with HTTP.open(f"{url}/api/v1/export/csv?format=__value__&match[]={{job!=''}}") as answer:
            return answer.read().count(b"\n") == len(lines)

    with (folder / "log").open("w") as log, running(command, cwd=folder, stderr=log):
        eventually(lambda: HTTP.open(f"{url}/health").read(), timeout=60)
        HTTP.open(f"{url}/api/v1/import/prometheus", "".join(lines).encode()).close()
        eventually(has_stored_all, timeout=60, interval=0.5)
        yield url


@contextmanager
def aligning_front_end(folder, series):
    """Rounds a range query's times down to its step, as Thanos Query Frontend does."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = urlsplit(self.path)
            parameters = dict(parse_qsl(request.query))
            if "step" in parameters:
                step = round(float(parameters["step"]) * 1000)
                for name in ("start", "end"):
                    milliseconds = round(float(parameters[name]) * 1000)
                    parameters[name] = (milliseconds - milliseconds % step) / 1000
            try:
                answer = HTTP.open(f"{behind}{request.path}?{urlencode(parameters)}")
            except HTTPError as error:
                answer = error
            with answer:
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(answer.read())

        def log_message(self, *_):
            pass

    with (
        prometheus(backfill(folder, series)) as behind,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


SERVERS = (strict_prometheus, replicas, victoria_metrics, aligning_front_end)
