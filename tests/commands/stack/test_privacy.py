"""On a shared server, only the stack's owner can read its secrets, or silence or forge alerts."""

import json
import multiprocessing
import os
import socket
import subprocess
import tarfile
import urllib.error
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest

from gpumem_exporter.commands.stack import folder as files
from gpumem_exporter.commands.stack import refusals
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing import stack_login
from gpumem_exporter.prometheus.api import Prometheus
from tests.support.stack_command import free_ports, get, stack_command, url
from tests.support.tools import eventually
from tests.support.webhook import webhook

# Left by `stack` 0.2.0, run under umask 002 for 25 s with no driver, and given one silence.
RELEASED_FOLDER = Path(__file__).parent / "stored/folder-0.2.0.tar.xz"
RELEASED_FOLDER_STOPPED_AT = 1798696253
STRANGER = 60001
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def as_a_stranger():
    fork = multiprocessing.get_context("fork")
    return ProcessPoolExecutor(1, fork, initializer=os.setuid, initargs=(STRANGER,))


@pytest.mark.long
def test_a_folder_of_the_last_release_opens_whole_and_becomes_private(tmp_path, driver):
    folder, hooked = tmp_path / "stack", []
    with tarfile.open(RELEASED_FOLDER) as archive:
        archive.extractall(folder, filter="fully_trusted")  # with its modes
    (folder / "alertmanager-templates").symlink_to("a/cache/that/is/gone")
    (folder / "retention.yaml").write_text("days: 36500")
    with webhook(hooked.append) as address:
        receiver = {"name": "gpumem-page", "webhook_configs": [{"url": f"{address}/SECRET-1"}]}
        (folder / "receivers.yaml").write_text(json.dumps({"receivers": [receiver]}))
        (folder / "receivers.yaml").chmod(0o644)  # as some editors leave it
        before = {file: file.read_bytes() for file in folder.glob("*.yaml")}
        flags = (
            f"--folder={folder}",
            "--webhook",
            f"{address}/SECRET-2",
            f"--webhook={address}/SECRET-3",
        )
        with stack_command(tmp_path, *flags, env=driver.environment) as stack:
            ports = stack.ports
            # As `report` asks, with no password given.
            assert Prometheus(url(ports.prometheus)).query("gpumem_up", RELEASED_FOLDER_STOPPED_AT)
            silences = subprocess.check_output([folder / "generated/amtool", "silence"], text=True)
            assert "made by 0.2.0" in silences
            stack.post_page("from the owner")
            eventually(lambda: len(hooked) == 3, 60)

            forged = [{"labels": {"alertname": "Forged"}}]
            for port, path, posted in (
                (ports.alertmanager, "api/v2/status", None),
                (ports.alertmanager, "api/v2/alerts", forged),
                (ports.alertmanager, "api/v2/silences", {"matchers": []}),
                (ports.alertmanager, "-/reload", forged),
                (ports.prometheus, "api/v1/query?query=up", None),
                (ports.runbooks, "notifications", hooked[0]),
            ):
                with pytest.raises(urllib.error.HTTPError, match="401"):
                    get(url(port, path), posted)

            processes = [psutil.Process(stack.process.pid), *stack.descendants()]
            public = str([process.cmdline() for process in processes]) + stack.told()
            public += stack.printed() + json.dumps(hooked)
            for secret in ("SECRET", files.read_password(folder), stack.alertmanager().password):
                assert secret not in public

    assert folder.stat().st_mode & 0o022 == 0
    entries = [entry for entry in folder.iterdir() if not entry.is_symlink()]
    assert [entry.name for entry in entries if entry.stat().st_mode & 0o077] == []
    assert {file: file.read_bytes() for file in before} == before


@needs_root
def test_only_the_owner_is_given_the_password_and_only_for_that_port():
    port = free_ports().prometheus
    stack_login.offer(port, "secret")
    assert stack_login.login_for(url(port)) == ("owner", "secret")
    assert stack_login.login_for(url(port + 1)) is None
    assert stack_login.login_for(f"http://elsewhere.invalid:{port}") is None
    with as_a_stranger() as stranger:
        assert stranger.submit(stack_login.login_for, url(port)).result() is None


def listen_until_exit(port):
    socket.create_server(("127.0.0.1", port)).detach()


@needs_root
def test_another_users_exporter_is_not_watched():
    port = free_ports().exporter
    with as_a_stranger() as stranger:
        stranger.submit(listen_until_exit, port).result()
        with pytest.raises(UsageError, match=f"uid {STRANGER}.*GPUMEM_EXPORTER_USER"):
            refusals.check_ports(port, running_exporter=True)


@needs_root
@pytest.mark.parametrize("name", [".", "receivers.yaml", "generated"])
def test_a_folder_or_file_of_another_user_is_refused(name, tmp_path):
    (tmp_path / name).touch()
    os.chown(tmp_path / name, STRANGER, STRANGER)
    with pytest.raises(UsageError, match="another user"), files.claimed(tmp_path, print):
        pass


def test_a_folder_like_tmp_is_refused_and_left_as_it_is(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(UsageError, match="shared"), files.claimed(tmp_path, print):
        pass
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777
