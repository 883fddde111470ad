"""Real /proc/PID/cgroup shapes, kept outside the project in $SHARED_DIR."""

import json
import os
from pathlib import Path

import pytest

from gpumem_exporter.sources.host.cgroup import parse_cgroup

LINES = Path(os.environ["SHARED_DIR"], "data/cgroups.jsonl").read_text().splitlines()
OUR_NAMES = {"batch_system": "scheduler", "batch_job_id": "job_id"}


@pytest.mark.parametrize("row", [json.loads(line) for line in LINES], ids=lambda row: row["name"])
def test_shape(row):
    found = parse_cgroup(row["cgroup"])
    found = found._replace(job_id=found.job_id or found.sluid)
    ours = {key: getattr(found, OUR_NAMES.get(key, key)) for key in row["expect"]}
    assert {key: None if value == "" else value for key, value in ours.items()} == row["expect"]
