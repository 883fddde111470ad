"""The config file: what is read from it, and how mistakes are reported."""

import re

import msgspec
import pytest

from gpumem_exporter.config import Config, load_config
from gpumem_exporter.model.errors import UsageError
from tests.support.tools import ROOT

CLEAN = """\
orphans:
  grace_seconds: 300
processes:
  watch:
    - 'Serve\\.py'
kubernetes:
  enabled: false
  node_name: 007
  pod_labels:
    example.org/Team: team
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        file = tmp_path / "gpumem.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file)

    return write_and_load


def test_config_values_are_read_as_written(load):
    config = load(CLEAN)
    assert config.orphans.grace_seconds == 300
    assert config.processes.watch == (re.compile(r"Serve\.py"),)
    assert (config.kubernetes.enabled, config.kubernetes.node_name) == (False, "007")
    assert config.kubernetes.pod_labels == (("example.org/Team", "team"),)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("orphans", "Orphans").replace("grace_seconds", "GRACE_SECONDS"),
        CLEAN.replace("false", "No").replace("300", '"300"'),
        CLEAN.replace("300", "+3_00."),
    ],
)
def test_line_ends_encodings_letter_case_and_quotes_do_not_change_the_config(saved, load):
    assert load(saved) == load(CLEAN)


def test_a_relative_path_starts_at_the_config_files_folder(load, tmp_path):
    config = load("allocations: {slurm_conf: etc/slurm.conf, slurm_records: /run/records}")
    assert config.allocations.slurm_conf == tmp_path / "etc/slurm.conf"
    assert str(config.allocations.slurm_records) == "/run/records"


@pytest.mark.parametrize("empty", ["", "# nothing yet\n", "driver:\n"])
def test_an_empty_config_file_gives_the_defaults(empty, load):
    assert load(empty) == Config()


def test_the_documented_defaults_are_the_real_ones(load):
    text = (ROOT / "docs/configuration.md").read_text()
    example = text.split("```yaml\n")[1].split("```")[0]
    assert load(example) == Config()
    for section in msgspec.structs.astuple(Config()):
        assert all(f" {key}:" in example for key in section.__struct_fields__)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("orphan:\n  x: 1", "line 2: orphan: unsupported key .did you mean 'orphans'"),
        ("orphans: {grace_seconds: 2m}", "orphans.grace_seconds: expected a plain number"),
        ("orphans: {grace_seconds: -1}", "grace_seconds: expected a number >= 0.0, found '-1'"),
        ("driver: {}\nprocesses:\n  limit: 0", "line 3: processes.limit: expected a whole number"),
        ("growth: {step_seconds: nan}", "growth.step_seconds: expected a number"),
        ("kubernetes: {enabled: maybe}", "kubernetes.enabled: 'maybe' is not supported"),
        ("kubernetes: {api_server: 'host:6443'}", "api_server: expected https://HOST:PORT"),
        ("kubernetes:\n  pod_labels:\n    a: b\n    c: le", "line 4: kubernetes.pod_labels.c: "),
        ("allocations: {slurm_gpus: [0, 1, 0]}", "slurm_gpus: 0 is given twice"),
        ("allocations: {slurm_gpus: ['0,1']}", "slurm_gpus: expected one GPU's index"),
        ("orphans: {grace_seconds: .nan}", "expected a plain number"),
        ("orphans: {}\nOrphans: {}", "'orphans' is given twice"),
        ("processes: {limit: 1.5}", "processes.limit: expected a whole number"),
        ("processes: {watch: python}", "processes.watch: expected a list"),
        ("processes: {watch: ['*.py']}", "not a regular expression"),
        ("processes: {watch: ['a{99999999999}']}", "not a regular expression"),
        ("processes: {watch: ['(a{9000}){9000}']}", "more repeats than the limit"),
        ("processes: {watch: ['']}", "would match every process"),
        ("kubernetes: {pod_labels: {a: job}}", "the label 'job' is taken"),
        ("kubernetes: {pod_labels: {a: my-team}}", "not a label name"),
        ("driver:\n\trelease_seconds: 1", "line 2: a tab or no-break space"),
        ("driver:\n  release_seconds:\u00a01", "line 2: a tab or no-break space"),
        ("driver: [1\norphans:", "line 2: not valid YAML"),
        ("driver: {}\n---\norphans: {}", "a second YAML document"),
        (b"# caf\xe9\n", "not UTF-8"),
        ("[" * 5000, "nested deeper"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_config_error_names_the_file_the_key_and_the_cause(content, cause, load):
    with pytest.raises(UsageError, match=f"gpumem.yaml.*{cause}"):
        load(content)
