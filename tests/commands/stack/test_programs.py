"""Where the servers come from. tests/test_package.py fetches them for real."""

import platform

import pytest

from gpumem_exporter.commands.stack import programs
from gpumem_exporter.commands.stack.programs import ALERTMANAGER, PROMETHEUS
from gpumem_exporter.model.errors import UsageError


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def put(name, script):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return file

    return put


@pytest.mark.parametrize("name", ["alertmanager", "prometheus-alertmanager"])
def test_the_path_comes_before_the_cache_under_either_name(name, on_path):
    on_path("cache/gpumem-exporter/bin/prometheus-alertmanager", "echo version 0.25.0")
    ours = on_path(name, "echo 'alertmanager, version 0.28.1+ds (branch: HEAD)'")
    assert programs.find(ALERTMANAGER, pytest.fail) == (ours, (0, 28))


def test_one_that_is_too_old_is_passed_over_and_that_is_said(on_path):
    old = on_path("prometheus", "echo prometheus, version 2.15.2 >&2")
    cached = on_path("cache/gpumem-exporter/bin/prometheus", "echo prometheus, version 3.5.0")
    told = []
    assert programs.find(PROMETHEUS, told.append) == (cached, (3, 5))
    assert told == [f"Not using {old}, which is 2.15: 2.29 or later is needed."]


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "from EPEL"),
        ({"ID": "opensuse-leap", "ID_LIKE": "suse opensuse"}, "sudo zypper install"),
        ({"ID": "nixos"}, "prometheus.io/download"),
    ],
)
def test_without_apt_it_says_how_to_get_them_here(release, command, on_path, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    with pytest.raises(UsageError, match=f"(?s)no usable Prometheus.*no apt-get.*{command}"):
        programs.find(PROMETHEUS, pytest.fail)


def test_a_failed_download_gives_apts_reason(on_path):
    on_path("apt-get", "echo 'E: Temporary failure resolving the mirror' >&2; exit 100")
    with pytest.raises(UsageError, match=r"(?s)Temporary failure.*Without root"):
        programs.find(PROMETHEUS, lambda _: None)


def test_a_build_that_does_not_know_its_version_is_used(on_path):
    built = on_path("prometheus", "echo 'prometheus, version  (branch: )\n  go version: go1.17'")
    assert programs.find(PROMETHEUS, pytest.fail) == (built, None)
