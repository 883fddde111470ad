"""The exporter's HTTP routes."""

import gzip
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from prometheus_client import ProcessCollector
from prometheus_client.exposition import choose_encoder, gzip_accepted

from gpumem_exporter.model.snapshot import Snapshot
from gpumem_exporter.node.monitor import Monitor
from gpumem_exporter.render import metrics
from gpumem_exporter.sources.nvml.client import ANSWER_SECONDS

from .rendering import ReusingEncoder, SharedRenderer
from .server import Request, Response, Route, refusal

_GZIP_LEVEL = 1  # labels repeat so much that higher levels only cost time
_SHARE_FOR_READING = 0.75  # of a scrape's timeout; the rest is for encoding and the network
_LONGEST_WAIT_SECONDS = 10
# no-store: a cached copy would be taken for current figures.
_HEADERS = (("Vary", "Accept, Accept-Encoding"), ("Cache-Control", "no-store"))
_GZIPPED = ("Content-Encoding", "gzip")


def _seconds_for_reading(request: Request) -> float:
    """Return how long a scrape may wait for the driver, given the timeout that Prometheus sent."""
    try:
        timeout = float(request.headers.get("x-prometheus-scrape-timeout-seconds", ""))
    except ValueError:
        return ANSWER_SECONDS
    seconds = min(timeout * _SHARE_FOR_READING, _LONGEST_WAIT_SECONDS)
    return seconds if timeout > 0 else ANSWER_SECONDS


def routes(monitor: Monitor, host_name: str) -> dict[str, Route]:
    own_process = ProcessCollector(registry=None)
    encoder, renderer = ReusingEncoder(), SharedRenderer()

    def answer(
        request: Request,
        content_type: str,
        render: Callable[[Snapshot], str],
        within: float = ANSWER_SECONDS,
    ) -> Response:
        gzipped = gzip_accepted(request.headers.get("accept-encoding", ""))

        def encode(snapshot: Snapshot) -> bytes:
            text = render(snapshot).encode()
            return gzip.compress(text, _GZIP_LEVEL) if gzipped else text

        body = renderer.get(monitor.snapshot(within), (content_type, gzipped), encode)
        return Response(body, content_type, headers=(*_HEADERS, _GZIPPED) if gzipped else _HEADERS)

    def ready(_: Request) -> Response:
        # Ready even with the driver down: that is when `gpumem_up 0` must be scraped.
        if monitor.is_ready():
            return Response("Ready.\n")
        return refusal(HTTPStatus.SERVICE_UNAVAILABLE)

    def scrape(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        encode = partial(encoder.encode, encode, content_type)

        def render(snapshot: Snapshot) -> str:
            return metrics.render(snapshot, encode, also=own_process.collect())

        return answer(request, content_type, render, _seconds_for_reading(request))

    # Most nodes never serve these two, so their modules load at the first request.
    def page(request: Request) -> Response:
        from gpumem_exporter.render import node_page

        render = partial(node_page.render, host_name=host_name, past_of=monitor.past)
        return answer(request, node_page.CONTENT_TYPE, render)

    def report(request: Request) -> Response:
        from gpumem_exporter.render import node_json

        return answer(request, node_json.CONTENT_TYPE, node_json.render)

    return {
        "/": Route(page),
        "/metrics": Route(scrape),
        "/api/v1/node": Route(report),
        "/-/healthy": Route(lambda _: Response("Healthy.\n"), needs_password=False),
        "/-/ready": Route(ready, needs_password=False),
    }
