"""`helm test`: scrape every exporter of the release as Prometheus would, and say what is wrong.

With the argument `unadmitted`, report whether this pod, which the NetworkPolicy does not admit, can
connect to the exporters all the same.
"""

import base64
import http.client
import json
import os
import re
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
CREDENTIALS = Path("/credentials")
RETRY_FOR_SECONDS = 30
FAULTS = {
    r'gpumem_driver_failure_info\{reason="(\w+)"': "can't reach the driver: {}",
    r'gpumem_device_up\{gpu="(\d+)".* 0': "GPU {} is lost",
    r'gpumem_device_blind\{gpu="(\d+)".* 1': "can't see who holds GPU {}",
    r'gpumem_source_success\{source="(?!driver")(\w+)"\} 0': "the source {} fails; see the log",
}


def get(host: str, port: int, path: str, auth: str, tls: ssl.SSLContext | None, name: str) -> str:
    connection = http.client.HTTPConnection(host, port)
    plain = socket.create_connection((host, port), timeout=10)
    connection.sock = tls.wrap_socket(plain, server_hostname=name) if tls else plain
    with connection.sock:
        connection.request("GET", path, headers={"Authorization": auth} if auth else {})
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise OSError(f"HTTP {response.status} {response.reason}")
        return response.read().decode()


def exporter_pods() -> Any:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    query = urlencode({"labelSelector": os.environ["SELECTOR"]})
    path = f"/api/v1/namespaces/{(ACCOUNT / 'namespace').read_text()}/pods?{query}"
    token = f"Bearer {(ACCOUNT / 'token').read_text()}"
    tls = ssl.create_default_context(cadata=(ACCOUNT / "ca.crt").read_text())
    return json.loads(get(host, port, path, token, tls, host))["items"]


def scrape(address: str, port: int) -> str:
    tls, auth = None, ""
    if server_name := os.environ["TLS_SERVER_NAME"]:
        tls = ssl.create_default_context(cafile=CREDENTIALS / "ca.crt")
        if (CREDENTIALS / "tls.crt").exists():
            tls.load_cert_chain(CREDENTIALS / "tls.crt", CREDENTIALS / "tls.key")
    if (CREDENTIALS / "username").exists():
        pair = b":".join((CREDENTIALS / key).read_bytes() for key in ("username", "password"))
        auth = f"Basic {base64.b64encode(pair).decode()}"
    return get(address, port, "/metrics", auth, tls, server_name)


def endpoint(pod: Any) -> tuple[str, int]:
    containers = {container["name"]: container for container in pod["spec"]["containers"]}
    return pod["status"]["podIP"], containers["exporter"]["ports"][0]["containerPort"]


def accepts_connection(pod: Any) -> bool:
    try:
        socket.create_connection(endpoint(pod), timeout=3).close()
    except OSError:
        return False
    return True


def report_network_policy() -> int:
    """Print whether the policy is enforced. It passes either way: the exporters still work."""
    pods = [pod for pod in exporter_pods() if pod["status"].get("phase") == "Running"]
    with ThreadPoolExecutor(64) as pool:
        reached = sum(pool.map(accepts_connection, pods))
    if reached:
        print(
            f"WARN a pod with no special labels reached {reached} of {len(pods)} exporter(s), so "
            "tenants may be able to read each other's data. Either the network plugin ignores "
            "NetworkPolicies, or a policy admits this pod. Turn on enforcement, or set "
            "web.basicAuth: see docs/kubernetes.md."
        )
    elif pods:
        print(f"ok   a pod with no special labels reached none of {len(pods)} exporter(s)")
    return 0


def check_exporter(pod: Any) -> tuple[bool, str]:
    if pod["status"].get("phase") != "Running":
        return False, "not running; `kubectl describe` says why"
    try:
        text = scrape(*endpoint(pod))
    except (OSError, http.client.HTTPException) as error:
        return False, f"can't be scraped: {error}"
    faults = [
        fault.format(found)
        for pattern, fault in FAULTS.items()
        for found in re.findall(f"^{pattern}", text, re.MULTILINE)
    ]
    devices = text.count("\ngpumem_device_up{")
    return devices > 0 and not faults, "; ".join(faults) or f"sees {devices} device(s)"


def scrape_all() -> int:
    deadline = time.monotonic() + RETRY_FOR_SECONDS
    while True:
        pods = exporter_pods()
        with ThreadPoolExecutor(32) as pool:
            verdicts = list(pool.map(check_exporter, pods))
        healthy = bool(pods) and all(passed for passed, _ in verdicts)
        if healthy or time.monotonic() > deadline:
            break
        time.sleep(3)
    for pod, (passed, text) in zip(pods, verdicts, strict=True):
        where = f"{pod['spec'].get('nodeName', 'no node')} ({pod['metadata']['name']})"
        print("ok  " if passed else "FAIL", f"{where}: {text}")
    if not pods:
        print("FAIL no exporter pod: no node matches, or `kubectl describe daemonset` says why")
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(report_network_policy() if "unadmitted" in sys.argv else scrape_all())
