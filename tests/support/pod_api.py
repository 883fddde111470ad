"""A stand-in for the API server's list and watch of pods."""

import json
import queue
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def pod(name, owner=None, **metadata):
    owners = [{"kind": owner[0], "name": owner[1], "controller": True}] if owner else []
    identity = {"name": name, "namespace": "ml", "uid": f"uid-{name}", "resourceVersion": "2"}
    return {"metadata": identity | {"ownerReferences": owners} | metadata}


def running_pod(name, gpus=0, spec=None, status=None, **metadata):
    main = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": str(gpus)}}}
    return pod(name, **metadata) | {
        "spec": {"containers": [main]} | (spec or {}),
        "status": {"phase": "Running", "startTime": "2025-01-01T00:00:00Z"} | (status or {}),
    }


def large_pod(name, size):
    """Of about `size` bytes, in many small objects: they take the most memory once parsed."""
    names = [f"SOME_SETTING_{number:04}" for number in range(size // 121)]
    managed = {f'k:{{"name":"{name}"}}': {".": {}, "f:name": {}, "f:value": {}} for name in names}
    container = {"name": "main", "env": [{"name": name, "value": "some-value"} for name in names]}
    return pod(name, managedFields=[{"fieldsV1": managed}]) | {"spec": {"containers": [container]}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, query = self.server, parse_qs(urlsplit(self.path).query)
        api.requests.append((time.monotonic(), query))
        status = api.status if self.headers["Authorization"] == f"Bearer {api.token}" else 401
        claim = self.path.partition("/resourceclaims/")[2]
        if claim and claim not in api.claims:
            status = 403
        self.send_response(status)
        self.send_header("Retry-After", "3" if status == 429 else "0")
        self.end_headers()
        if status == 200 and claim:
            allocation = {"devices": {"results": api.claims[claim]}}
            self.wfile.write(json.dumps({"status": {"allocation": allocation}}).encode())
        elif status == 200 and "watch" in query:
            for event in iter(api.events.get, None):
                self.wfile.write(json.dumps(event).encode() + b"\n")
        elif status == 200 and api.raw_list:
            self.wfile.write(api.raw_list)
        elif status == 200:
            at = int(query.get("continue", [0])[0])
            end = at + (api.page_size or len(api.pods))
            metadata = {"resourceVersion": "1", "continue": str(end) if api.pods[end:] else ""}
            page = {"items": api.pods[at:end], "metadata": metadata}
            self.wfile.write(json.dumps(page, separators=(",", ":")).encode())

    def do_POST(self):
        api, manifest = (
            self.server,
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
        )
        api.requests.append((time.monotonic(), {}))
        name = manifest["metadata"]["name"]
        status = api.status if api.status != 200 else 409 if name in api.created else 201
        if status == 201:
            api.created[name] = manifest
        self.send_response(status)
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):  # the exporter was stopped in the middle of a list
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def pod_api(pods, page_size=None, tls=None):
    """Without a page size it ignores `limit`, as the real one's cache does. The event None ends
    a watch."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.pods, server.page_size, server.status, server.token = pods, page_size, 200, "first"
        server.events, server.requests, server.raw_list = queue.Queue(), [], None
        server.created = {}  # by name
        server.claims = {}  # the devices of each DRA claim that may be read
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.events.put(None)
        server.shutdown()
