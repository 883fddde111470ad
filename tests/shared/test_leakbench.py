"""`backtest` against the scorer and the real traces that are kept outside, in $SHARED_DIR."""

import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.leakbench.score import score

_LINE = r"^([a-z ]+): caught (\d+) of (\d+)\D+(\d+) min; of (\d+) healthy, (\d+) paged and (\d+)"


def test_seed_1_meets_the_targets():
    scorer = Path(os.environ["SHARED_DIR"], "leakbench/replay.py")
    command = [sys.executable, "-B", scorer, Path(sys.executable).with_name("gpumem-exporter")]
    output = subprocess.check_output([*command, "--seed=1"], text=True)
    suites = {name: list(map(int, rest)) for name, *rest in re.findall(_LINE, output, re.M)}
    targets = {
        "simulated": (95, 150),
        "leaks on the fleet": (93, 75),
        "leaks on other traces": (97, 0),
    }
    for name, (percent, minutes) in targets.items():
        caught, leaks, lead, healthy, paged, _ = suites[name]
        assert 100 * caught >= percent * leaks > 0, output
        assert lead >= minutes, output
        assert 100 * paged <= healthy, output
    *_, healthy, paged, alerted = suites["real"]
    assert healthy > 100, output
    assert paged == 0, output
    assert alerted <= 2, output


def test_our_own_suites_are_no_worse_than_in_the_first_release():
    for suite, (caught, lead, alerted) in {"harder": (54, 130, 4), "unseen": (68, 161, 6)}.items():
        found = score(suite, seed=1)
        assert found.caught >= caught, found
        assert found.lead_minutes >= lead, found
        assert found.paged <= 1, found
        assert found.alerted <= alerted, found


def test_leaks_in_ordinary_shapes_are_caught():
    found = score("ordinary", seed=1)
    assert found.caught >= 57, found
    assert found.alerted <= 1, found
