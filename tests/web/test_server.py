import base64
import http.client
import os
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import bcrypt
import psutil
import pytest

from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.web.server import MAX_CONNECTIONS
from gpumem_exporter.web.settings import load_settings
from tests.support.exporter import run
from tests.support.tools import eventually, tool

TLS = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n"
MUTUAL_TLS = TLS + "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: client.crt\n"


def make_certificate(folder, name):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    command = [tool("openssl"), "req", "-x509", *key, *subject, *files]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def users(password, rounds=4):
    hashed = bcrypt.hashpw(password.encode(), bcrypt.gensalt(rounds)).decode()
    return f"basic_auth_users:\n  Prometheus: {hashed.replace('$2b$', '$2y$')}\n"  # as htpasswd


def client(folder, name=None):
    context = ssl.create_default_context(cafile=folder / "server.crt")
    if name:
        context.load_cert_chain(folder / f"{name}.crt", folder / f"{name}.key")
    return context


def request(exporter, path="/metrics", tls=None, login=None, method="GET"):
    address = ("127.0.0.1", exporter.port)
    if tls:
        connection = http.client.HTTPSConnection(*address, context=tls, timeout=60)
    else:
        connection = http.client.HTTPConnection(*address, timeout=60)
    headers = {"Authorization": b"Basic " + base64.b64encode(login.encode())} if login else {}
    with closing(connection):
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.read()
        return response


@pytest.fixture
def web_file(tmp_path):
    for name in ("server", "client", "stranger"):
        make_certificate(tmp_path, name)
    return tmp_path / "web.yaml"


@pytest.fixture
def secured(serve, web_file):
    def start(text):
        web_file.write_text(text)
        return serve("--web.config.file", web_file)

    return start


@pytest.mark.parametrize(
    ("text", "cause"), [(TLS, "https://"), (users("secret"), "password")], ids=["TLS", "password"]
)
def test_who_says_what_a_secured_exporter_wants(text, cause, secured):
    result = run("who", "--url", f"127.0.0.1:{secured(text).port}")
    assert (result.returncode, cause in result.stderr) == (2, True), result


def test_routes_and_methods(serve):
    exporter = serve()
    assert request(exporter, "/metrics?x=1").headers["Content-Type"].startswith("text/plain")
    assert request(exporter, "/", method="HEAD").status == 200
    assert request(exporter, "/nothing").status == 404
    assert request(exporter, method="POST").status == 405


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /-/healthy HTTP/1.0\r\n\r\n", b"200"),
        (b"GET /\xff\x00 nonsense\r\n\r\n", b"400"),
        (b"GET / HTTP/1.1\r\nCookie: " + b"x" * 33000, b"431"),
    ],
    ids=["old client", "garbage", "endless header"],
)
def test_odd_requests_get_an_answer(sent, status, serve):
    with socket.create_connection(("127.0.0.1", serve().port), timeout=60) as connection:
        connection.sendall(sent)
        assert connection.recv(100).split()[1] == status


def test_one_connection_serves_many_scrapes(serve):
    with closing(http.client.HTTPConnection("127.0.0.1", serve().port, timeout=60)) as connection:
        connection.connect()
        first = connection.sock
        for _ in range(3):
            connection.request("GET", "/metrics")
            assert b"gpumem_up 1" in connection.getresponse().read()
        assert connection.sock is first


@pytest.mark.long
@pytest.mark.parametrize("with_tls", [False, True])
def test_idle_and_slow_connections_block_no_scrape(with_tls, secured, tmp_path):
    exporter = secured(TLS if with_tls else "")
    with ExitStack() as held:
        for number in range(3 * MAX_CONNECTIONS):
            idler = held.enter_context(socket.create_connection(("127.0.0.1", exporter.port)))
            idler.sendall((b"\x16\x03" if with_tls else b"GET /met") * (number % 2))
        assert request(exporter, tls=client(tmp_path) if with_tls else None).status == 200
        threads = psutil.Process(exporter.process.pid).num_threads
        eventually(lambda: threads() <= MAX_CONNECTIONS + 2)


def test_client_certificates_are_required_and_verified(secured, tmp_path):
    exporter = secured(MUTUAL_TLS)
    assert request(exporter, tls=client(tmp_path, "client")).status == 200
    for refused in (client(tmp_path), client(tmp_path, "stranger"), None):
        with pytest.raises((OSError, http.client.HTTPException)):
            request(exporter, tls=refused)


def test_a_renewed_certificate_is_picked_up_and_a_broken_one_is_not(secured, tmp_path):
    exporter, trusts_the_old = secured(TLS), client(tmp_path)
    (tmp_path / "server.crt").write_text("half written")
    assert request(exporter, tls=trusts_the_old).status == 200
    assert "keeping the previous web settings" in exporter.log()
    make_certificate(tmp_path, "server")
    assert request(exporter, tls=client(tmp_path)).status == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        request(exporter, tls=trusts_the_old)


@pytest.mark.long
def test_certificates_that_come_after_the_config_names_them_are_loaded(secured, web_file, tmp_path):
    exporter, trusts_the_old = secured(TLS), client(tmp_path)
    web_file.write_text(TLS.replace("server.", "late."))
    assert request(exporter, tls=trusts_the_old).status == 200
    make_certificate(tmp_path, "late")
    trusts_the_new = ssl.create_default_context(cafile=tmp_path / "late.crt")
    eventually(lambda: request(exporter, tls=trusts_the_new).status == 200)
    assert exporter.log().count("keeping the previous") == 1


def test_an_odd_path_on_reload_leaves_the_server_answering(secured, web_file, tmp_path):
    exporter = secured(TLS)
    os.mkfifo(tmp_path / "pipe")
    for path in ('"a\\0.crt"', '"\\ud800"', "pipe", ".", "x" * 5000):
        web_file.write_text(TLS.replace("server.crt", path))
        assert request(exporter, tls=client(tmp_path)).status == 200
    assert exporter.log().count("tls_server_config.cert_file") == 5


def test_passwords_guard_all_but_the_probes(secured, web_file):
    exporter = secured(users("sésame:1") + "http_server_config: {headers: {X-Frame-Options: deny}}")
    assert request(exporter, login="Prometheus:sésame:1").headers["X-Frame-Options"] == "deny"
    for path in ("/", "/metrics", "/api/v1/node"):
        assert request(exporter, path, login="Prometheus:sésame:1").status == 200
        for wrong in (None, "Prometheus:", "Prometheus:" + "x" * 200, "other:sésame:1"):
            assert request(exporter, path, login=wrong).status == 401
    assert request(exporter, "/-/healthy").status == request(exporter, "/-/ready").status == 200
    web_file.write_text("")
    assert request(exporter).status == 401
    web_file.write_text(users("new"))
    assert request(exporter, login="Prometheus:sésame:1").status == 401
    assert request(exporter, login="Prometheus:new").status == 200


@pytest.mark.long
def test_wrong_passwords_cannot_queue_up_ahead_of_a_known_client(secured):
    exporter = secured(users("right", rounds=12))
    assert request(exporter, login="Prometheus:right").status == 200
    logins = ["Prometheus:stale"] * 30 + ["Prometheus:right"]
    with ThreadPoolExecutor(len(logins)) as pool:
        *wrong, right = pool.map(lambda login: request(exporter, login=login).status, logins)
    assert (set(wrong), right) == ({401, 429}, 200)


def test_an_unsupported_key_is_refused_at_start(web_file):
    web_file.write_text(TLS + "  cipher_suites: [TLS_AES_128_GCM_SHA256]\n")
    result = run("--web.config.file", web_file, "--web.listen-address=127.0.0.1:0")
    assert result.returncode == 2
    assert f"{web_file}, line 4: tls_server_config.cipher_suites: unsupported key" in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tls_server_config: {cert_file: server.crt}", "key_file: is required"),
        ("tls_server_config: {cert_file: gone.crt, key_file: server.key}", "gone.crt: No such"),
        ("tls_server_config: {cert_file: server.crt, key_file: client.key}", "MISMATCH"),
        (TLS + "  client_ca_file: client.crt", "would check nobody"),
        (TLS + "  client_auth_type: RequestClientCert", "not supported"),
        (TLS + "  min_version: TLS10", "use one of TLS12, TLS13"),
        ("basic_auth_users: {admin: hunter2}", "basic_auth_users.admin: not a bcrypt hash"),
        ("http_server_config: {http2: true}", "HTTP/2 is not supported"),
    ],
)
def test_mistakes_name_their_cause(text, cause, web_file):
    web_file.write_text(text)
    with pytest.raises(UsageError, match=cause) as raised:
        load_settings(web_file)
    assert "hunter2" not in str(raised.value)
