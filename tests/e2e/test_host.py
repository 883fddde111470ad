"""What takes root to arrange on a bare host."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.exporter import run
from tests.support.standin import MIB
from tests.support.tools import running

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")
NO_GRACE = "orphans: {grace_seconds: 0}"


@contextmanager
def mounted(*arguments):
    subprocess.run(["mount", *arguments], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", arguments[-1]], check=True)


def start_with_pid(pid, puppet, folder):
    (proc := folder / "proc").mkdir()
    with mounted("-t", "proc", "proc", proc):
        for _ in range(20):  # another process may take it first
            (proc / "sys/kernel/ns_last_pid").write_text(str(pid - 1))  # this sandbox's own
            if (child := puppet()).pid == pid:
                return child
    raise AssertionError(f"could not reuse PID {pid}")


def test_it_needs_no_root_and_a_uid_needs_no_account(unprivileged, puppet):
    driver, start = unprivileged
    roots, strangers = puppet(), puppet()
    strangers.do("os.setuid(54321)")
    for child in (roots, strangers):
        driver.charge(child.pid, 100)
    with start() as exporter:
        scrape = exporter.scrape()
    assert [scrape.owner(child.pid)["user"] for child in (roots, strangers)] == ["root", "54321"]
    assert all(sample.value == 1 for sample in scrape.find("source_success"))


def test_a_reused_pid_is_a_new_process(driver, serve, puppet, tmp_path):
    first = puppet()
    first.do("rename(b'first')")
    driver.charge(first.pid, 100, percent=50)
    exporter = serve()
    before = exporter.until(lambda scrape: scrape.value("process_active_seconds_total"))
    driver.charge(first.pid, 100)
    time.sleep(1)  # until the last sample of its work has been taken
    exporter.scrape()
    first.kill()
    start_with_pid(first.pid, puppet, tmp_path).do("rename(b'second'), os.setuid(54321)")
    after = exporter.scrape()
    assert [after.owner(first.pid)[key] for key in ("command", "user")] == ["second", "54321"]
    assert after.value("process_active_seconds_total") == 0
    assert after.value("process_start_time_seconds") > before.value("process_start_time_seconds")


def test_a_stranger_with_a_dead_owners_pid_is_not_blamed(driver, serve, puppet, open_gpu, tmp_path):
    parent = puppet()
    owner = parent.do(f"fork(lambda: (rename(b'owner'), {open_gpu}, fork()))")
    driver.charge(owner, 2000)
    exporter = serve(config=NO_GRACE)
    exporter.scrape()
    parent.do(f"os.kill({owner}, 9), os.waitpid({owner}, 0)")
    holders = exporter.until(lambda scrape: scrape.holders(owner)).holders(owner)
    start_with_pid(owner, puppet, tmp_path)
    scrape = exporter.scrape()
    assert (scrape.owner(owner)["command"], scrape.holders(owner)) == ("owner", holders)


def test_another_users_fork_is_never_a_holder(driver, serve, puppet, open_gpu):
    puppet().do(f"fork(lambda: (rename(b'web worker'), {open_gpu}, os.setuid(54321)))")
    driver.charge((trainer := puppet()).pid, 2000)
    trainer.do(open_gpu)
    exporter = serve(config=NO_GRACE)
    exporter.scrape()
    holder = trainer.do("fork(os.setsid)")  # unseen, so only its files tell
    trainer.kill()
    assert exporter.until(lambda s: s.holders(trainer.pid)).holders(trainer.pid) == {holder}
    late = serve(config=NO_GRACE).until(lambda scrape: scrape.owner(trainer.pid))
    assert not late.holders(trainer.pid)  # it can't tell the two apart, and does not guess
    os.kill(holder, signal.SIGKILL)


def test_a_proc_read_that_blocks_stalls_no_scrape(driver, serve, puppet, tmp_path):
    stuck, healthy = puppet().pid, puppet().pid
    for pid in (stuck, healthy):
        driver.charge(pid, 100)
    exporter = serve(config=NO_GRACE)
    before = exporter.scrape().owner(stuck)
    os.mkfifo(never_written := tmp_path / "fifo")
    with mounted("--bind", never_written, f"/proc/{stuck}/stat"):
        for _ in range(30):
            scrape = exporter.scrape()
        assert scrape.owner(stuck) == before
        assert [s.labels["pid"] for s in scrape.find("process_stopped")] == [str(healthy)]
        assert not scrape.find("process_orphaned")
        assert scrape.value("source_success", source="proc") == 0
        assert len(os.listdir(f"/proc/{exporter.process.pid}/task")) < 10
    os.close(os.open(never_written, os.O_WRONLY))
    exporter.until(lambda scrape: scrape.value("process_stopped", pid=stuck) == 0)


def test_a_proc_that_hides_other_users_makes_it_blind_not_orphaned(unprivileged, puppet):
    driver, start = unprivileged
    driver.charge(pid := puppet().pid, 4000)
    with mounted("-t", "proc", "-o", "hidepid=2", "proc", "/proc"), start() as exporter:
        exporter.until(lambda scrape: scrape.value("device_blind", gpu=0))
        scrape = exporter.scrape()
    assert scrape.value("process_memory_used_bytes", pid=pid) == 4000 * MIB
    assert not scrape.find("process_orphaned")


def test_pids_from_outside_its_namespace_make_it_blind_not_orphaned(driver, serve):
    driver.charge(4_000_000, 4000)  # old drivers give the host's PID
    driver.devices[1].uncharged_mib = 1038  # new ones leave the process out
    driver.save()
    exporter = serve(config=NO_GRACE)
    exporter.until(lambda scrape: all(sample.value for sample in scrape.find("device_blind")))
    assert not exporter.scrape().find("process_orphaned")
    assert exporter.log().count("hostPID") == 1
    assert run("check", "--timeout=30", env=driver.environment).returncode == 2


IN_A_CGROUP_NAMESPACE = (
    "sh",
    "-c",
    'own=/sys/fs/cgroup/memory/pods/own; mkdir -p $own; echo $$ >$own/cgroup.procs; exec "$@"',
    *("sh", "unshare", "--cgroup"),
)


@pytest.mark.parametrize("prefix", [(), IN_A_CGROUP_NAMESPACE])
def test_a_containers_id_and_memory_limit_come_from_its_cgroup(driver, serve, puppet, prefix):
    container_id = f"c0ffee0{len(prefix)}" * 8
    (group := Path("/sys/fs/cgroup/memory/docker", container_id)).mkdir(parents=True)
    (group / "memory.limit_in_bytes").write_text(str(512 * MIB))
    (group / "cgroup.procs").write_text(str((child := puppet()).pid))
    child.do("len(ballast := b'x' * (200 << 20))")
    driver.charge(child.pid, 100)
    exporter = serve(prefix=prefix)
    scrape = exporter.scrape()
    assert scrape.labels("process_info")["container_id"] == container_id
    assert scrape.value("process_host_memory_limit_bytes") == 512 * MIB
    assert 290 * MIB < scrape.value("process_host_memory_headroom_bytes") <= 312 * MIB
    [row] = json.loads(exporter.get("/api/v1/node"))["gpus"][0]["processes"]
    assert row["free_command"] == f"docker stop {container_id[:12]}"


def test_the_advice_for_a_stopped_holder_ends_it(driver):
    with running(["bash", "-c", "trap exit TERM; while :; do sleep .1; done"]) as holder:
        time.sleep(0.5)
        holder.send_signal(signal.SIGSTOP)
        driver.charge(holder.pid, 25081)
        line = run("check", "--timeout=30", env=driver.environment).stdout
        assert holder.poll() is None
        subprocess.run(["bash", "-c", line.partition("Next: ")[2]], check=True)
        assert holder.wait(10) is not None
