"""Starts a command under `run`, and keeps its account, its output and a recording."""

import os
import subprocess
import sys

from tests.support.exporter import environment
from tests.support.tools import ROOT


def start_recorded(command, folder, file, tools, variables=None):
    """Writes FILE.json, FILE.log and FILE.json.xz. `tools` is a folder for the PATH."""
    variables = {
        "PATH": os.pathsep.join([str(tools), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), environment()["PYTHONPATH"]]),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    } | (variables or {})
    recorder = [sys.executable, "-m", "tests.support.recording", f"{file}.json.xz"]
    with open(f"{file}.log", "w") as log:
        return subprocess.Popen(
            ["timeout", "-k5", "130", *recorder, "run", f"--json={file}.json", "--", *command],
            cwd=folder,
            env=environment(variables),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
