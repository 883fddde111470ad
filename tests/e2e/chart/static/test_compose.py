"""The Compose file, as Compose itself reads it. No Docker engine runs here."""

import json
import subprocess

import pytest

from tests.e2e.chart.helm import TOOLS
from tests.support.tools import ROOT


@pytest.mark.parametrize(("profile", "source"), [("gpu", "exporter"), ("demo", "demo")])
def test_a_profile_has_one_source_and_listens_on_loopback(profile, source):
    command = [TOOLS / "docker-compose", f"--profile={profile}", "config", "--format=json"]
    output = subprocess.check_output(command, cwd=ROOT / "deploy/compose")
    services = json.loads(output)["services"]
    assert set(services) == {source, "prometheus", "alertmanager", "grafana"}
    assert {port["host_ip"] for each in services.values() for port in each["ports"]} == {
        "127.0.0.1"
    }
    assert services[source]["build"]["context"] == str(ROOT)
    assert (b"nvidia" in output) == (profile == "gpu")
