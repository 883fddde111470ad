"""Bad input is refused before any server starts, with its cause."""

import socket

import pytest

from tests.support.exporter import run
from tests.support.stack_command import free_ports


@pytest.fixture
def refusal(tmp_path):
    def refused(*flags, before=()):
        env = {"PATH": "", "XDG_CACHE_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
        done = run(*before, "stack", f"--port={free_ports().exporter}", *flags, env=env)
        assert (done.returncode, done.stdout) == (2, "")
        assert "Traceback" not in done.stderr
        return done.stderr

    return refused


@pytest.mark.long
@pytest.mark.parametrize(("index", "part"), [(0, "the exporter"), (3, "Alertmanager")])
def test_a_port_in_use_is_named(index, part, refusal):
    ports = free_ports()
    with socket.create_server(("127.0.0.1", ports[index])):
        said = refusal("--demo", f"--port={ports.exporter}")
    assert f"port {ports[index]}, for {part}, is in use. Choose another --port" in said
    assert "--running-exporter" not in said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port=65535"], "not a port from 1 to 65532"),
        (["--webhook=example.org/hook"], "like https://HOST/PATH"),
        (["--webhook=https://hooks.slack.com/services/x"], "receivers.yaml"),
        (["--folder="], "it is empty"),
        (["--folder=/dev/null/stack"], "/dev/null/stack: Not a directory"),
        (["--demo", "--folder=here"], "--demo takes no --folder"),
        (["--demo", "--config.file=a.yaml"], "--config.file is for an exporter of real GPUs"),
        (["--running-exporter"], "no exporter answers"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(flags, cause, refusal):
    assert cause in refusal(*flags)


def test_a_flag_of_the_server_is_not_ignored(refusal):
    assert "listens on loopback" in refusal(before=["--web.listen-address=127.0.0.1:1"])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("retention.yaml", "days: 90d", "line 1: days: expected a whole number"),
        ("receivers.yaml", "receivers:\n- name: slack", "line 2: receivers: the names must be"),
        ("prometheus.password", "short", "Delete the file to get a new password"),
        ("receivers.yaml", "route: {}", "the keys here are receivers, global"),
        ("receivers.yaml", "global: {smtp_from: !secret x}", "line 1: global: not valid YAML"),
        ("settings.rules.yaml", "groups: [{rules: [~]}]", "a rule is empty"),
        ("settings.rules.yaml", "groups:\n\t- name: a", "line 2: a tab"),
        ("settings.rules.yaml", "groups: [{rules: [4]}]", "expected 'key: value' lines"),
    ],
)
def test_a_mistake_in_a_users_file_is_named_and_the_file_is_kept(
    name, text, cause, refusal, tmp_path
):
    (tmp_path / name).write_text(text)
    said = refusal(f"--folder={tmp_path}")
    assert str(tmp_path / name) in said
    assert cause in said
    assert (tmp_path / name).read_text() == text
