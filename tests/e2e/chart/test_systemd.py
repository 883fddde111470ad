"""The unit under real systemd, in the image's files. Run through ../host.sh, after build-image."""

import json
import os
import shutil
import subprocess
import tarfile
import urllib.request
from pathlib import Path

import pytest

from tests.e2e.chart.cluster import process_status, shell
from tests.support.exporter import Scrape
from tests.support.standin import Driver
from tests.support.tools import ROOT, eventually

UNIT = "gpumem-exporter.service"
PATIENCE = 120
# With no other unit on its path, systemd starts nothing else.
BOOT = """
mount --rbind "$1" "$1"; cd "$1"
mount -t proc proc proc; mount --rbind /sys sys; mount --rbind /proc/sys proc/sys
mount -t tmpfs -o mode=755 tmpfs dev
for node in null zero random urandom; do cp -a /dev/$node dev/; done
pivot_root . mnt; umount --lazy mnt
exec env -i container=test SYSTEMD_UNIT_PATH=/etc/units:/run/systemd/transient \\
  setpriv --bounding-set=-sys_boot,-sys_time,-sys_module /lib/systemd/systemd --unit=basic.target
"""


class Host:
    def __init__(self, root, init):
        self.root, self._init = root, init

    def run(self, *command):
        return shell("nsenter", f"--target={self._init}", "--mount", "--pid", *command)

    def show(self, unit, name):
        return self.run("systemctl", "show", "--value", f"--property={name}", unit).strip()

    def override(self, text):
        (self.root / f"etc/units/{UNIT}.d/override.conf").write_text(f"[Service]\n{text}\n")
        self.run("systemctl", "daemon-reload")
        self.run("systemctl", "restart", UNIT)


def until(condition, port=19835):
    def holds():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=20) as response:
            scrape = Scrape(response.read().decode())
        return condition(scrape) and scrape

    return eventually(holds, PATIENCE, 0.5)


@pytest.fixture(scope="module")
def host(tmp_path_factory, library):
    root = Path(os.environ["SANDBOX"]) / "root"  # set by host.sh
    root.mkdir()
    with tarfile.open(ROOT / ".tools/image/image.tar") as image:
        for layer in json.load(image.extractfile("manifest.json"))[0]["Layers"]:
            subprocess.run(["tar", "-xC", root], input=image.extractfile(layer).read(), check=True)
    units = root / "etc/units"
    (units / f"{UNIT}.d").mkdir(parents=True)
    shutil.copy(ROOT / "deploy/systemd" / UNIT, units)
    for target in ("basic", "sysinit"):
        (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    shutil.copy(library, root / "usr/lib")
    (units / f"{UNIT}.d/driver.conf").write_text(
        "[Service]\nEnvironment=STANDIN_NVML_STATE=/srv/driver\nStandardOutput=append:/srv/log\n"
    )
    with (root / "etc/passwd").open("a") as passwd:
        passwd.write("alice:x:4321:4321::/:/bin/sh\n")

    namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
    with subprocess.Popen([*namespaces, "sh", "-ec", BOOT, "boot", root]) as boot:
        try:
            init = int(eventually(Path(f"/proc/{boot.pid}/task/{boot.pid}/children").read_text))
            eventually(Path(f"/proc/{init}/root/run/systemd/private").exists, PATIENCE)
            yield Host(root, init)
        finally:
            boot.kill()


@pytest.fixture(scope="module")
def job(host):
    """Another user's process, with a batch job's environment."""
    variables = ["--setenv=SLURM_JOB_ID=42", "--setenv=SLURM_JOB_NAME=finetune"]
    host.run(
        "systemd-run",
        "--unit=train",
        "--uid=alice",
        "--service-type=exec",
        *variables,
        "sleep",
        "infinity",
    )
    return int(host.show("train", "MainPID"))


@pytest.fixture(autouse=True)
def running(host, job, library):
    Driver(host.root / "srv/driver", library).charge(job, 2048)
    (host.root / "etc/default/gpumem-exporter").unlink(missing_ok=True)
    host.run("systemctl", "stop", UNIT)
    (host.root / "var/lib/private/gpumem-exporter/state.json").unlink(missing_ok=True)
    host.run("systemctl", "reset-failed")  # else the tests' restarts reach the start limit
    host.override("")
    yield
    assert "Traceback" not in (host.root / "srv/log").read_text()


def test_systemd_finds_no_fault_and_little_exposure(host):
    verify = f"SYSTEMD_UNIT_PATH=/etc/units systemd-analyze verify {UNIT} 2>&1"
    assert host.run("sh", "-c", verify) == ""
    host.run("systemd-analyze", "security", "--threshold=30", UNIT)


def test_the_confined_exporter_names_another_users_job(job):
    owner = until(lambda scrape: scrape.owner(job)).owner(job)
    assert (owner["user"], owner["job_id"], owner["job_name"]) == ("alice", "42", "finetune")
    status = process_status(int(shell("pgrep", "--exact", "gpumem-exporter")))
    assert status["Uid"][0] != "0"
    assert int(status["CapEff"][0], 16) == 1 << 2 | 1 << 19
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])


def assert_history_restored():
    scrape = until(lambda scrape: scrape.find("state_loaded_info"))
    assert scrape.labels("state_loaded_info") == {"result": "restored"}
    assert scrape.value("source_success", source="state") == 1


def test_the_history_survives_a_restart_in_a_private_folder(host, job):
    until(lambda scrape: scrape.owner(job))
    host.run("systemctl", "restart", UNIT)
    assert_history_restored()
    assert host.run("stat", "-Lc%a", "/var/lib/gpumem-exporter") == "700\n"


def test_no_setting_turns_a_device_filter_on(host):
    """The stand-in opens no device, so it would not notice one."""
    wanted = {
        "DevicePolicy": "auto",
        "DeviceAllow": "",
        "PrivateDevices": "no",
        "ProtectClock": "no",
    }
    assert {name: host.show(UNIT, name) for name in wanted} == wanted


def test_without_capabilities_the_exporter_loses_only_the_environment(host, job):
    host.override("AmbientCapabilities=\nCapabilityBoundingSet=")
    owner = until(lambda scrape: scrape.owner(job)).owner(job)
    assert owner["user"] == "alice"
    assert "job_name" not in owner


def test_flags_come_from_the_defaults_file(host):
    config = host.root / "etc/gpumem-exporter.yaml"
    config.write_text("processes: {watch: ['^/lib/systemd/systemd ']}\n")
    config.chmod(0o600)
    (host.root / "etc/default/gpumem-exporter").write_text(
        'ARGS="--web.listen-address=127.0.0.1:20000 --config.file=/etc/gpumem-exporter.yaml"\n'
    )
    host.run("systemctl", "restart", UNIT)
    until(lambda scrape: scrape.find("process_host_memory_bytes", pid=1), port=20000)


def test_the_service_releases_the_driver_restarts_after_a_crash_and_stops_cleanly(host):
    def send(name):
        host.run("systemctl", "kill", "--kill-who=main", f"--signal={name}", UNIT)

    until(lambda scrape: scrape.value("up") == 1)
    send("USR1")
    until(lambda scrape: scrape.find("driver_failure_info", reason="released"))
    send("KILL")
    until(lambda scrape: scrape.value("up") == 1)
    assert_history_restored()
    host.run("systemctl", "stop", UNIT)
    assert host.show(UNIT, "Result") == "success"
