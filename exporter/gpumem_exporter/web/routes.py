"""What each path answers."""

from http import HTTPStatus

from gpumem_exporter.tracking.monitor import Monitor
from gpumem_exporter.views import metrics, page, report
from gpumem_exporter.web.server import Response, Route


def routes(monitor: Monitor, host_name: str) -> dict[str, Route]:
    def ready() -> Response:
        # Ready even with the driver down: that is when `gpumem_up 0` must be scraped.
        if monitor.is_ready():
            return Response("Ready.\n")
        return Response("Starting.\n", status=HTTPStatus.SERVICE_UNAVAILABLE)

    return {
        "/": Route(lambda: Response(page.render(monitor.snapshot(), host_name), page.CONTENT_TYPE)),
        "/metrics": Route(
            lambda: Response(metrics.render(monitor.snapshot()), metrics.CONTENT_TYPE)
        ),
        "/api/v1/node": Route(
            lambda: Response(report.render(monitor.snapshot()), report.CONTENT_TYPE)
        ),
        "/-/healthy": Route(lambda: Response("Healthy.\n"), needs_password=False),
        "/-/ready": Route(ready, needs_password=False),
    }
