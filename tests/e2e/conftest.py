"""Each suite here runs inside a sandbox: see tests/e2e/run."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.e2e.slurm_node import jobs  # noqa: F401
from tests.support import standin
from tests.support.exporter import serving
from tests.support.tools import ROOT


@pytest.fixture
def _in_a_sandbox():
    assert os.environ.get("SANDBOX"), "these tests need their sandbox: see tests/e2e/run"


def _readable_by_all(source):
    """The same folder, under the sandbox's own /run."""
    if not (target := Path("/run", source.name)).exists():
        target.mkdir()
        subprocess.run(["mount", "--bind", "--read-only", source, target], check=True)
    return str(target)


@pytest.fixture
def unprivileged(_in_a_sandbox):
    """A stand-in driver, and a way to serve it as an ordinary user, who can't read our home."""
    modules = map(_readable_by_all, (ROOT / "exporter", Path(sysconfig.get_path("purelib"))))
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "state").mkdir()
        os.chown(folder / "state", 60001, 60001)
        its_driver = standin.Driver(folder / "driver", standin.build(folder))
        options = {
            "env": its_driver.environment
            | {"PYTHONPATH": ":".join(modules), "XDG_STATE_HOME": str(folder / "state")},
            "command": ["/usr/bin/python3", "-Pm", "gpumem_exporter"],
            "config": "orphans: {grace_seconds: 0}",
        }

        def serve_it(*arguments, capabilities="-all"):
            prefix = ["setpriv", "--reuid=60001", "--regid=60001", "--clear-groups"]
            prefix += [f"--inh-caps={capabilities}", f"--ambient-caps={capabilities}"]
            return serving(folder, *arguments, prefix=prefix, **options)

        yield its_driver, serve_it
