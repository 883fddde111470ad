"""Runs `gpumem-exporter stack` as a user would, with the tests' servers on its PATH."""

import json
import os
import random
import socket
import urllib.parse
import urllib.request
from collections import namedtuple
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import yaml

from gpumem_exporter.commands.stack.endpoints import Endpoint
from gpumem_exporter.plumbing.stack_login import login_for
from tests.support.exporter import COMMAND, environment
from tests.support.tools import HTTP, eventually, running, tool

PATIENCE = 180  # seconds, for a loaded machine


Ports = namedtuple("Ports", "exporter runbooks prometheus alertmanager")


def url(port, path=""):
    return Endpoint(port).url(path)


def free_ports():
    """Four in a row, below those that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(20000, 32000)
        with suppress(OSError), ExitStack() as taken:
            for port in range(first, first + 4):
                taken.enter_context(socket.create_server(("127.0.0.1", port)))
            return Ports(*range(first, first + 4))


def own_environment(home):
    servers = [str(Path(tool(name)).parent) for name in ("prometheus", "prometheus-alertmanager")]
    return environment(
        {
            "PATH": os.pathsep.join([*servers, os.environ["PATH"]]),
            "XDG_CACHE_HOME": str(home / "cache"),
            "XDG_STATE_HOME": str(home / "state"),
            "TMPDIR": str(home),
        }
    )


def get(address, posted=None, password=""):
    body = posted and json.dumps(posted).encode()
    request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
    if password:
        request.add_header("Authorization", Endpoint(0, password).authorization())
    with HTTP.open(request, timeout=30) as response:
        return response.read().decode()


class RunningStack:
    def __init__(self, process, ports, out, err):
        self.process, self.ports, self._out, self._err = process, ports, out, err

    def printed(self):
        return self._out.read_text()

    def told(self):
        return self._err.read_text()

    def wait_for(self, text):
        def said():
            alive = self.process.poll() is None
            found = text in self.printed() + self.told()
            assert alive or found, self.told()
            return found

        eventually(said, PATIENCE)

    def notification(self, text):
        """The first that has this text."""
        self.wait_for(text)
        return next(each for each in self.printed().split("\n\n") if text in each)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, flag):
        """The server that has this flag."""
        children = psutil.Process(self.process.pid).children()
        [found] = [child for child in children if flag in " ".join(child.cmdline())]
        return found

    def alertmanager(self):
        """With the password that Prometheus was given."""
        folder = Path(self.child("--storage.tsdb.path").cwd())
        config = yaml.safe_load((folder / "generated/prometheus.yaml").read_text())
        [login] = [each["basic_auth"] for each in config["alerting"]["alertmanagers"]]
        return Endpoint(self.ports.alertmanager, login["password"])

    def post_page(self, summary, name="GPUMemoryLeak"):
        """Old enough that Alertmanager does not wait for others of its group."""
        alert = {
            "labels": {"alertname": name, "origin": "gpumem", "severity": "critical"},
            "annotations": {"summary": summary},
            "startsAt": (datetime.now(UTC) - timedelta(minutes=10)).isoformat(),
        }
        get(url(self.ports.alertmanager, "api/v2/alerts"), [alert], self.alertmanager().password)

    def ask_prometheus(self, path):
        address = url(self.ports.prometheus, f"api/v1/{path}")
        _, password = login_for(address)
        return get(address, password=password)

    def query(self, expression):
        path = f"query?{urllib.parse.urlencode({'query': expression})}"
        return json.loads(self.ask_prometheus(path))["data"]["result"]


@contextmanager
def stack_command(home, *flags, env=None, ports=None, command=COMMAND, **popen_options):
    """Gives it once it is up."""
    ports = ports or free_ports()
    out, err = home / f"out-{ports.exporter}", home / f"err-{ports.exporter}"
    with (
        out.open("w") as stdout,
        err.open("w") as stderr,
        running(
            [*command, "stack", f"--port={ports.exporter}", *flags],
            env=own_environment(home) | (env or {}),
            cwd=home,
            **{"stdout": stdout, "stderr": stderr} | popen_options,
        ) as process,
    ):
        stack = RunningStack(process, ports, out, err)
        stack.wait_for("Ctrl-C stops it all")
        yield stack
    assert "Traceback" not in stack.told(), stack.told()
