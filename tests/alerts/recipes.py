"""The examples in docs/alerts.md, so that tests run them as they are printed."""

import re

import yaml

from tests.support.tools import ROOT


def _block(start):
    (text,) = re.findall(rf"```yaml\n({start}.*?)```", (ROOT / "docs/alerts.md").read_text(), re.S)
    return text


def recipe(key):
    """Return the value of the YAML example that begins with this key."""
    return yaml.safe_load(_block(key))[key]


def with_a_teams_route():
    """Return the shipped Alertmanager config, edited as the manual says."""
    shipped = (ROOT / "alerts/alertmanager/alertmanager.yaml").read_text()
    indented = _block("routes: &teams").replace("\n", "\n" + " " * 10)
    config = yaml.safe_load(shipped.replace("routes: &teams []", indented))
    config["receivers"].append({"name": "vision"})
    return config
