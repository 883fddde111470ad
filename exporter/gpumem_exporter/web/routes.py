"""What each path answers."""

from http import HTTPStatus

from gpumem_exporter.tracking.monitor import Monitor
from gpumem_exporter.views import metrics
from gpumem_exporter.web.server import Response, Route, refusal


def routes(monitor: Monitor, host_name: str) -> dict[str, Route]:
    def ready() -> Response:
        # Ready even with the driver down: that is when `gpumem_up 0` must be scraped.
        return (
            Response("Ready.\n") if monitor.is_ready() else refusal(HTTPStatus.SERVICE_UNAVAILABLE)
        )

    def scrape() -> Response:
        return Response(metrics.render(monitor.snapshot()), metrics.CONTENT_TYPE)

    # Most nodes never serve these two, so their modules load at the first request.
    def node_page() -> Response:
        from gpumem_exporter.views import page

        return Response(page.render(monitor.snapshot(), host_name), page.CONTENT_TYPE)

    def node_report() -> Response:
        from gpumem_exporter.views import report

        return Response(report.render(monitor.snapshot()), report.CONTENT_TYPE)

    return {
        "/": Route(node_page),
        "/metrics": Route(scrape),
        "/api/v1/node": Route(node_report),
        "/-/healthy": Route(lambda: Response("Healthy.\n"), needs_password=False),
        "/-/ready": Route(ready, needs_password=False),
    }
