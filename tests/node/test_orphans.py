import json
import os
import signal

import pytest

from tests.support.exporter import WITHOUT_CAPABILITIES
from tests.support.standin import MIB

NO_GRACE = "orphans: {grace_seconds: 0}"
HIDE_OWN_FILES = "libc.prctl(4, 0)"


@pytest.fixture
def trainer(puppet, driver, open_gpu):
    child = puppet()
    child.do(f"rename(b'train'), {open_gpu}")
    driver.charge(child.pid, 2566)
    return child


def test_a_dead_owner_keeps_its_labels_and_its_holders_are_named(driver, serve, trainer):
    worker = trainer.do("fork(lambda: rename(b'loader'))")
    exporter = serve(config=NO_GRACE)
    before = exporter.scrape().owner(trainer.pid)
    trainer.kill()
    scrape = exporter.until(lambda scrape: scrape.orphan_reason(trainer.pid) == "owner_dead")
    assert scrape.owner(trainer.pid) == before
    assert scrape.holders(trainer.pid) == {worker}
    assert scrape.value("process_memory_used_bytes") == 2566 * MIB
    assert scrape.value("device_blind", gpu=0) == 0
    for unknown in ("process_active_seconds_total", "process_stopped", "process_host_memory_bytes"):
        assert not scrape.find(unknown)
    driver.free(trainer.pid)
    assert "gpumem_process_" not in exporter.scrape().text


def test_only_forks_that_keep_the_gpu_open_are_named_as_holders(
    driver, serve, trainer, puppet, open_gpu, library
):
    holder = trainer.do("fork()")
    with_own_context = trainer.do("fork()")
    driver.charge(with_own_context, 500)
    trainer.do("fork(lambda: rename(b'nvidia-cuda-mps-control'))")
    trainer.do(f"fork(lambda: ctypes.CDLL('{library}'))")  # a monitor: NVML, and no mapping
    trainer.do("subprocess.Popen(['sleep', '600']).pid")  # exec closed its copy
    puppet().do(open_gpu)  # a stranger that has only opened the device
    neighbour = puppet()
    neighbour.do(f"{open_gpu}, fork()")
    driver.charge(neighbour.pid, 900)
    exporter = serve(config=NO_GRACE)
    exporter.scrape()
    trainer.kill()
    scrape = exporter.until(lambda scrape: scrape.orphan_reason(trainer.pid) == "owner_dead")
    assert scrape.holders(trainer.pid) == {holder}


@pytest.mark.long
def test_an_unprivileged_exporter_names_the_children_that_it_remembers(driver, serve, trainer):
    trainer.do(HIDE_OWN_FILES)
    worker = trainer.do("fork(os.setsid)")  # nothing but memory links it to its parent
    try:
        trainer.do("subprocess.Popen(['sleep', '600']).pid")
        exporter = serve(config=NO_GRACE, prefix=WITHOUT_CAPABILITIES)
        exporter.scrape()
        trainer.kill()
        scrape = exporter.until(lambda scrape: scrape.orphan_reason(trainer.pid))
        assert scrape.holders(trainer.pid) == {worker}
        late = serve(config=NO_GRACE, prefix=WITHOUT_CAPABILITIES)
        assert not late.until(lambda scrape: scrape.owner(trainer.pid)).holders(trainer.pid)
    finally:
        os.kill(worker, signal.SIGKILL)


def test_an_owner_that_died_before_the_exporter_started_gets_its_forks_labels(serve, trainer):
    worker = trainer.do("fork(lambda: (rename(b'loader'), os.setsid()))")
    try:
        trainer.kill()
        scrape = serve(config=NO_GRACE).until(lambda scrape: scrape.orphan_reason(trainer.pid))
        assert scrape.holders(trainer.pid) == {worker}
        assert scrape.owner(trainer.pid)["command"] == "loader"
        assert scrape.owner(trainer.pid)["user"]
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.long
def test_a_slow_exit_is_not_an_orphan_within_the_grace_time(serve, trainer):
    patient, hasty = serve(), serve(config="orphans: {grace_seconds: 1}")
    assert patient.scrape().owner(trainer.pid) == hasty.scrape().owner(trainer.pid)
    trainer.kill()
    for _ in range(3):
        patient.scrape()
    hasty.until(lambda scrape: scrape.orphan_reason(trainer.pid))
    assert not patient.scrape().find("process_orphaned")


def test_a_zombie_whose_threads_live_is_an_orphan(serve, trainer):
    trainer.do("end_main_thread()")
    exporter = serve(config=NO_GRACE)
    scrape = exporter.until(lambda scrape: scrape.orphan_reason(trainer.pid) == "zombie")
    assert scrape.owner(trainer.pid)["command"] == "train"
    assert not scrape.find("process_host_memory_bytes")
    assert f"kill -KILL {trainer.pid}" in exporter.get("/")


def test_an_unreaped_zombie_is_kept_by_its_child(serve, trainer):
    worker = trainer.do("fork()")
    exporter = serve(config=NO_GRACE)
    exporter.scrape()
    trainer.process.kill()
    scrape = exporter.until(lambda scrape: scrape.orphan_reason(trainer.pid) == "zombie")
    assert scrape.holders(trainer.pid) == {worker}


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.long
def test_a_worker_whose_grandparent_died_is_an_orphan(watched, driver, serve, puppet, tmp_path):
    server = puppet()
    server.do(f"fork(lambda: open('{tmp_path}/worker', 'w').write(str(fork())))")
    driver.charge(worker := int((tmp_path / "worker").read_text()), 100)
    if watched:
        exporter = serve(config=NO_GRACE)
        assert not exporter.scrape().find("process_orphaned")
    server.kill()
    exporter = exporter if watched else serve(config=NO_GRACE)
    assert exporter.until(lambda s: s.orphan_reason(worker)).orphan_reason(worker) == "parent_died"


def test_the_new_parent_need_not_be_init(driver, serve, puppet, tmp_path):
    reaper = puppet()
    reaper.do("libc.prctl(36, 1)")
    parent = reaper.do(f"fork(lambda: open('{tmp_path}/child', 'w').write(str(fork())))")
    driver.charge(child := int((tmp_path / "child").read_text()), 100)
    exporter = serve(config=NO_GRACE)
    assert not exporter.scrape().find("process_orphaned")
    os.kill(parent, signal.SIGKILL)
    assert exporter.until(lambda s: s.orphan_reason(child)).orphan_reason(child) == "parent_died"
    assert f'"parent_pid": {reaper.pid}' in exporter.get("/api/v1/node")


def test_with_no_slurm_in_sight_no_job_has_ended(driver, serve, puppet):
    child = puppet(env={"SLURM_JOB_ID": "4294000", "SLURMD_NODENAME": "node1"})
    driver.charge(child.pid, 100)
    scrape = serve(config=NO_GRACE).scrape()
    assert scrape.owner(child.pid)["job_id"] == "4294000"
    assert not scrape.find("process_orphaned")
    assert scrape.value("source_success", source="slurm") == 0


def test_unexplained_memory_points_at_who_has_the_gpu_open(driver, serve, puppet, open_gpu):
    opener = puppet()
    opener.do(open_gpu)
    exporter = serve()

    def suspects():
        exporter.scrape()
        return json.loads(exporter.get("/api/v1/node"))["gpus"][0]["suspect_pids"]

    assert suspects() == []
    driver.devices[0].uncharged_mib = 9000
    driver.save()
    assert opener.pid in suspects()


def test_a_dead_ranks_worker_is_found_in_a_live_ranks_group(driver, serve, trainer, tmp_path):
    rank = trainer.do(f"fork(lambda: open('{tmp_path}/worker', 'w').write(str(fork())))")
    driver.charge(rank, 900)
    trainer.do(f"os.kill({rank}, 9), os.waitpid({rank}, 0)")
    scrape = serve(config=NO_GRACE).until(lambda scrape: scrape.holders(rank))
    assert scrape.holders(rank) == {int((tmp_path / "worker").read_text())}
