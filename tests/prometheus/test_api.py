"""The Prometheus client, against servers on loopback that refuse, redirect or misbehave."""

import json
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.prometheus.api import MAX_ANSWER_BYTES, Prometheus, TooLarge
from tests.commands.backtest.conftest import _no_proxy  # noqa: F401
from tests.support.exporter import run
from tests.support.tools import free_port, tool

GOOD = (200, json.dumps({"status": "success", "data": ["a"], "warnings": ["partial"]}), {})
TOKEN = "made-up-token"


@pytest.fixture
def server():
    """Gives its answers in turn, then the last one again. Returns its URL and what it was sent."""

    def start(*answers, tls=None):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append(self.headers)
                answer = answers[min(len(requests), len(answers)) - 1]
                status, body, headers = answer(self.path) if callable(answer) else answer
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, *_):
                pass

        http = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            http.socket = tls.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(http.shutdown)
        return f"{'https' if tls else 'http'}://127.0.0.1:{http.server_port}", requests

    with ExitStack() as stack:
        yield start


def ask(url, **options):
    with closing(Prometheus(url, **options)) as client:
        return client.label_values("job", "up", 0, 1), client.warnings


def test_a_busy_server_is_asked_again(server):
    url, requests = server((429, "", {"Retry-After": "9999"}), (503, "not ready", {}), GOOD)
    assert ask(url, token=TOKEN, headers={"X-Scope-OrgID": "red"}) == (["a"], {"partial"})
    sent = [(each["Authorization"], each["X-Scope-OrgID"]) for each in requests]
    assert sent == [(f"Bearer {TOKEN}", "red")] * 3


def test_a_query_that_timed_out_is_not_sent_again(server):
    timeout = {"status": "error", "errorType": "timeout", "error": "query timed out in evaluation"}
    url, requests = server((503, json.dumps(timeout), {}))
    with pytest.raises(TooLarge):
        ask(url)
    assert len(requests) == 1


def test_an_answer_marked_partial_is_not_called_free_of_alerts(server):
    data = {"result": [{"metric": {}, "values": [[60 * n, "9"] for n in range(60)]}]}
    names = ["gpu_memory_used_MiB", "gpu_memory_total_MiB"]

    def answer(path):
        content = {"status": "success", "isPartial": True}
        return 200, json.dumps(content | {"data": names if "/label/" in path else data}), {}

    done = run("backtest", "--prometheus", server(answer)[0], "--since=1h")
    assert "partial" in done.stdout
    assert "No alert would have fired" not in done.stdout
    assert "1 seen for long enough" in done.stdout


def test_a_redirect_to_another_server_does_not_carry_the_token(server):
    elsewhere, received = server(GOOD)
    url, _ = server((307, "", {"Location": elsewhere}))
    assert ask(url, token=TOKEN)[0] == ["a"]
    assert "Authorization" not in received[0]


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        ((401, f"bad token {TOKEN}\x1b[2J", {}), UsageError, "HTTP 401.*--token-file"),
        ((404, "not found", {}), UsageError, "before /api/v1"),
        ((200, "<html>Sign in</html>", {}), UsageError, "does not answer as Prometheus does"),
        ((200, '{"status": "success", "data": 1}', {}), UsageError, "not a list of label values"),
        (
            (422, '{"error": "the query exceeded the maximum number of series"}', {}),
            TooLarge,
            "422",
        ),
        ((200, " " * (MAX_ANSWER_BYTES + 1), {}), TooLarge, "passes 8 MiB"),
    ],
    ids=["token", "path", "login", "shape", "limit", "size"],
)
def test_errors_name_the_cause_and_no_secret(server, answer, kind, cause):
    url, _ = server(answer)
    with pytest.raises(UsageError, match=cause) as error:
        ask(url.replace("//", "//ann:made-up-password@"), token=TOKEN)
    assert error.type is kind
    assert "made-up" not in str(error.value)
    assert str(error.value).isprintable()


def test_what_cannot_be_sent():
    url = f"127.0.0.1:{free_port()}"
    with pytest.raises(UsageError, match=r"Connection refused$"):
        ask(url)
    with pytest.raises(UsageError, match="one word") as error:
        ask(url, token=f"{TOKEN}\nmore")
    assert TOKEN not in str(error.value)
    with pytest.raises(UsageError, match="is not a URL"):
        ask("http://127.0.0.1:port")


def test_a_private_authority(server, tmp_path):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [tool("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    url, _ = server(GOOD, tls=tls)
    with pytest.raises(UsageError, match=r"certificate verify failed.*--ca-file"):
        ask(url)
    assert ask(url, ca_file=certificate)[0] == ["a"]
    with pytest.raises(UsageError, match="no PEM certificate"):
        ask(url, ca_file=key)
