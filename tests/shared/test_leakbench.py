"""The shipped rules against the scorer that is kept outside the project, in $SHARED_DIR."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import ROOT, tool


@pytest.mark.timeout(1800)
def test_seed_1_meets_the_targets():
    scorer = Path(os.environ["SHARED_DIR"], "leakbench/score.py").resolve()
    command = [sys.executable, "-B", scorer, *sorted(ROOT.glob("alerts/*.rules.yaml")), "--seed=1"]
    path = f"{Path(tool('promtool')).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    figures = {name: float(n) for name, n in re.findall(r"(\w+) ([\d.]+)(?:%| min)", output)}
    assert min(figures["caught"], figures["named"]) >= 95, output
    assert figures["false_pages"] <= 1, output
    assert figures["false_alerts"] <= 10, output
    assert figures["lead"] >= 120, output
