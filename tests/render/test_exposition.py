"""The formats of /metrics, as a client negotiates them and as Prometheus stores them."""

import gzip
import http.client
import json
import random
from contextlib import closing

import psutil
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.exposition import choose_encoder
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from gpumem_exporter.web.rendering import ReusingEncoder
from tests.support.stack import stack
from tests.support.tools import eventually

OPENMETRICS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"


def get(exporter, *headers):
    with closing(http.client.HTTPConnection("127.0.0.1", exporter.port, timeout=60)) as connection:
        connection.putrequest("GET", "/metrics", skip_accept_encoding=True)
        for header in headers:
            connection.putheader(*header)
        connection.endheaders()
        response = connection.getresponse()
        assert response.status == 200
        return response.headers, response.read()


def steady(series):
    """From (name, labels, value), those that do not change from one scrape to the next."""
    moving = (
        "age_seconds",
        "duration_seconds",
        "available_bytes",
        "headroom_bytes",
        "active_seconds_total",
    )
    return {
        (name, json.dumps(labels, sort_keys=True)): None if name.endswith(moving) else value
        for name, labels, value in series
        if name.startswith("gpumem_")
    }


def test_format_and_compression_are_negotiated(serve):
    exporter = serve()
    for asked, content_type, packed in [
        ([], "text/plain; version=0.0.4", False),
        ([("Accept", "*/*"), ("Accept-Encoding", "br, GZIP")], "text/plain", True),
        ([("Accept", "\xff;;version=,="), ("Accept-Encoding", "br")], "text/plain", False),
        ([("Accept", OPENMETRICS)], "application/openmetrics-text", False),
        ([("Accept-Encoding", "gzip"), ("accept-encoding", "br")], "text/plain", True),
    ]:
        headers, body = get(exporter, *asked)
        assert headers["Content-Type"].startswith(content_type), asked
        assert headers["Content-Encoding"] == ("gzip" if packed else None), asked
        assert headers["Vary"] == "Accept, Accept-Encoding"
        text = gzip.decompress(body) if packed else body
        assert b"\ngpumem_up 1" in text
        assert text.endswith(b"# EOF\n") == ("openmetrics" in content_type)


@pytest.mark.long
def test_prometheus_stores_from_openmetrics_what_the_text_format_says(
    driver, serve, puppet, tmp_path
):
    driver.charge(pid := puppet().pid, 70000.5, percent=50)
    exporter = serve()
    exporter.until(lambda s: s.value("up"))
    driver.raise_xid(31)
    exporter.until(
        lambda s: (
            s.find("process_active_seconds_total", pid=pid) and s.find("device_xid_errors_total")
        )
    )
    strict = text_string_to_metric_families(get(exporter, ("Accept", OPENMETRICS))[1].decode())
    types = {sample.name: family.type for family in strict for sample in family.samples}
    assert types == {name: "counter" if name.endswith("_total") else "gauge" for name in types}
    assert not [name for name in types if name.endswith("_created")]

    def stored():
        for labels, value in running.query('{__name__=~"gpumem_.*"}'):
            own = {key: labels[key] for key in labels.keys() - {"job", "instance", "node"}}
            yield own.pop("__name__"), own, value

    def same():
        return steady(stored()) == steady(sample[:3] for sample in exporter.scrape().samples)

    with stack(f"127.0.0.1:{exporter.port}", tmp_path) as running:
        eventually(same)
        # Only OpenMetrics names a counter's family without its suffix.
        assert running.api("metadata")["gpumem_device_xid_errors"][0]["type"] == "counter"


def test_reusing_unchanged_families_gives_what_the_library_would():
    registry, encoder = CollectorRegistry(), ReusingEncoder()
    size = Gauge("size", "Size.", ["pid"], registry=registry)
    errors = Counter("errors", "Errors.", registry=registry)
    steps = [size.labels(7).inc, errors.inc, size.clear, lambda: registry.unregister(errors)]
    for step, accept in zip(steps, ["", "", OPENMETRICS, OPENMETRICS], strict=True):
        step()
        encode, content_type = choose_encoder(accept)
        assert encoder.encode(encode, content_type, registry) == encode(registry)


@pytest.mark.parametrize("accept", ["", OPENMETRICS])
def test_reusing_unchanged_series_gives_what_the_library_would(accept):
    encoder, (encode, content_type) = ReusingEncoder(), choose_encoder(accept)
    registry, chance = CollectorRegistry(), random.Random(1)
    size = Gauge("size", "Size.", ["name"], registry=registry)
    errors = Counter("errors", "Errors.", ["name"], registry=registry)
    for _ in range(200):
        for name in chance.sample(
            ["a", "b", "line\nfeed", "carriage\rreturn"], chance.randrange(3)
        ):
            metric = chance.choice([size, errors])
            metric.labels(name).inc()
            if chance.random() < 0.2:
                metric.remove(name)
        assert encoder.encode(encode, content_type, registry) == encode(registry)


def test_the_standard_process_metrics_describe_the_exporter(serve):
    exporter = serve()
    samples = exporter.scrape().samples
    own = {sample.name: sample.value for sample in samples if sample.name.startswith("process_")}
    process = psutil.Process(exporter.process.pid)
    assert own["process_start_time_seconds"] == pytest.approx(process.create_time(), abs=1)
    assert own["process_resident_memory_bytes"] == pytest.approx(process.memory_info().rss, rel=0.2)
    assert own["process_cpu_seconds_total"] > 0
    assert 0 < own["process_open_fds"] < own["process_max_fds"]
