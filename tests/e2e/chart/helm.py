"""Runs Helm on the chart."""

import json
import subprocess

import yaml

from tests.support.tools import ROOT

CHART = ROOT / "helm/gpumem-exporter"
TOOLS = ROOT / ".tools/chart/bin"
HELM = {3: TOOLS / "helm", 4: ROOT / ".tools/kubernetes/bin/helm"}


def helm(*arguments, values=None, version=4):
    command = [HELM[version], *arguments, *(["--values=-"] if values is not None else [])]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def example(name):
    return yaml.safe_load((CHART / "examples" / f"{name}.yaml").read_text())


class Manifests(list):
    def all(self, kind):
        return [each for each in self if each["kind"] == kind]

    def one(self, kind):
        (found,) = self.all(kind)
        return found


def pod_spec(values=None, *flags):
    """The spec of the exporter's pods."""
    return render(values, *flags).one("DaemonSet")["spec"]["template"]["spec"]


def render(values=None, *flags, chart=CHART, version=4):
    arguments = ["template", "gpumem-exporter", chart, "--namespace=gpumem", *flags]
    result = helm(*arguments, values=values or {}, version=version)
    assert result.returncode == 0, result.stderr
    return Manifests(filter(None, yaml.safe_load_all(result.stdout)))
