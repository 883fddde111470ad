"""`check` on real processes. The healthy odd nodes under real Slurm are in tests/e2e."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumem_exporter.sources.host.procfs import Procfs, is_exiting
from tests.support import standin
from tests.support.exporter import COMMAND, environment, run
from tests.support.standin import Device
from tests.support.tools import eventually

# In a container, memory that nobody is charged for may be that of a process outside.
IF_IT_SEES_ALL = {status: status if Procfs().in_host_pid_namespace else 2 for status in (0, 1)}


@pytest.fixture
def check(driver):
    def run_check(*arguments, driver=driver):
        result = run("check", "--timeout=30", *arguments, env=driver.environment)
        assert result.stdout.count("\n") == 1, result
        return result.returncode, result.stdout

    return run_check


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)


@pytest.mark.long
def test_check_fails_on_a_stopped_holder_of_the_given_gpus_only(driver, check, puppet):
    driver.charge(puppet().pid, 100)
    assert check() == (0, "no leftovers on GPU 0,1\n")
    stop(pid := puppet().pid)
    driver.charge(pid, 25081, device=1)
    for name in ("1", "0, 1", "gpu-STANDIN-1", "/dev/nvidia1"):
        status, line = check("--gpus", name)
        assert status == 1
        assert f"GPU 1: PID {pid} " in line
        assert "24.5 GiB: stopped" in line
    assert check("--gpus", "0")[0] == 0
    assert check("--gpus", "7") == (2, "can't tell: this node has no GPU '7'\n")


@pytest.mark.long
def test_check_leaves_other_jobs_alone(driver, check, puppet):
    stop(pid := puppet(env={"LSB_JOBID": "12"}).pid)
    driver.charge(pid, 100)
    assert check()[0] == check("--ended-job", "13")[0] == 0
    assert check("--ended-job", "12")[0] == 1


def test_check_can_refuse_anyone_outside_a_job(driver, check, puppet):
    driver.charge(puppet().pid, 100)
    status, line = check("--jobs-only")
    assert (status, "it is in no job" in line) == (1, True)


@pytest.mark.long
def test_check_finds_a_dead_owner_and_can_wait_for_it(driver, check, puppet, open_gpu):
    child = puppet()
    _, holder = child.do(f"{open_gpu}, fork()")
    driver.charge(child.pid, 2566)
    child.kill()
    status, line = check()
    assert (status, line.endswith(f"Next: kill {holder}\n")) == (1, True)
    driver.fault("nvmlDeviceGetCount", "note")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(check, "--wait", "50")
        eventually(lambda: len(driver.noted_calls()) > 2)
        driver.free(child.pid)
        assert waiting.result()[0] == 0


@pytest.mark.long
def test_check_never_passes_memory_that_nobody_is_charged_for(driver, check):
    driver.devices[0].uncharged_mib = 7829
    driver.save()
    # Which of the two depends on whether these tests run in a container.
    status, line = check()
    assert (status, "7.6 GiB is charged to no" in line, "Blind" in line) in [
        (1, True, False),
        (2, False, True),
    ]


@pytest.mark.long
def test_check_cannot_tell_when_the_driver_is_sick(driver, check):
    driver.devices[1].lost = True
    driver.save()
    assert (check()[0], check("--gpus", "0")[0]) == (2, 0)
    driver.fault("nvmlInit", "wedge")
    result = run("check", env=driver.environment)
    assert (result.returncode, "within 0.6 s" in result.stdout) == (2, True)


def test_check_cannot_tell_whose_uncharged_memory_it_is(driver, check, puppet):
    driver.devices[0].uncharged_mib = 70000
    driver.charge(puppet().pid, 4)
    assert check()[0] == 2


@pytest.mark.parametrize("looks", [1, 2, 6])
def test_memory_that_is_still_being_freed_is_no_leftover(looks, driver, check, puppet):
    (child := puppet()).kill()
    driver.charge(child.pid, 9000)
    driver.devices[1].uncharged_mib = 9000
    driver.fault("nvmlDeviceGetCount", "note")
    with ThreadPoolExecutor() as pool:
        checking = pool.submit(check)
        eventually(lambda: len(driver.noted_calls()) >= looks or checking.done(), interval=0.005)
        driver.devices[1].uncharged_mib = 0
        driver.free(child.pid)
        assert checking.result()[0] in (0, IF_IT_SEES_ALL[0])


@pytest.mark.long
def test_a_dead_pid_that_stays_charged_is_a_leftover(driver, check, puppet):
    (child := puppet()).kill()
    driver.charge(child.pid, 10151)
    assert check()[0] == IF_IT_SEES_ALL[1]


@pytest.mark.long
def test_a_process_that_is_on_its_way_out_is_not_accused(driver, check, puppet):
    leaving, staying = puppet(), puppet()
    staying.do("end_main_thread()")
    leaving.process.kill()
    os.waitid(os.P_PID, leaving.pid, os.WEXITED | os.WNOWAIT)
    assert (is_exiting(leaving.pid), is_exiting(staying.pid)) == (True, False)
    driver.charge(leaving.pid, 9000)
    driver.charge(staying.pid, 9000, device=1)
    status, line = check("--gpus=0")
    assert (status, "it is still exiting" in line) == (2, True)
    assert check("--gpus=1")[0] == 1


def test_a_debuggers_breakpoint_is_not_a_forgotten_process(driver, check, puppet):
    debugger = puppet()
    traced = debugger.do("fork(lambda: libc.ptrace(0, 0, 0, 0))")
    debugger.do(f"os.kill({traced}, {signal.SIGSTOP:d}), os.waitpid({traced}, 0)")
    driver.charge(traced, 9000)
    status, line = check()
    assert (status, "a debugger has stopped it" in line) == (2, True)


@pytest.mark.long
def test_an_old_drivers_reserve_is_no_leftover(check, tmp_path):
    old = standin.Driver(tmp_path / "old", standin.build(tmp_path, "OLD_DRIVER"), gpus=3)
    old.devices[0].reserved_mib, old.devices[1].reserved_mib = 850, 3000
    old.devices[2].uncharged_mib = 30000
    old.save()
    statuses = [check("--gpus", gpu, driver=old)[0] for gpu in "012"]
    assert statuses == [0, 2, IF_IT_SEES_ALL[1]]


def test_pages_that_the_os_keeps_are_no_leftovers(driver, check, puppet):
    driver.devices[0].numa_node, driver.devices[0].uncharged_mib = 2, 30000
    driver.save()
    assert check()[0] == IF_IT_SEES_ALL[0]
    stop(pid := puppet().pid)
    driver.charge(pid, 25081)
    assert check()[0] == 1


@pytest.mark.long
def test_a_slurm_job_is_checked_on_its_own_gpus(driver, check, puppet, tmp_path):
    driver.environment["SLURM_CONF"] = str(tmp_path / "slurm.conf")
    stop(pid := puppet().pid)
    driver.charge(pid, 25081, device=1)
    assert check("--slurm-gpus=0")[0] == 1  # with no slurm.conf, Slurm's 0 may be either card
    (tmp_path / "slurm.conf").touch()
    for files, statuses in (("[0-1]", [0, 1]), ("1", [1, 1])):
        (tmp_path / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia{files}")
        assert [check("--slurm-gpus", gpu)[0] for gpu in "01"] == statuses
    driver.devices[0].minor, driver.devices[1].minor = 1, 0
    driver.save()
    slurms_list = "--gpus=/dev/nvidia0,/dev/nvidia1"
    assert [check(slurms_list, "--slurm-gpus", gpu)[0] for gpu in "01"] == [1, 0]


@pytest.mark.long
def test_under_mig_a_number_is_not_a_card(driver, check, puppet):
    driver.devices += [Device(0, "MIG-a", instance=1), Device(0, "MIG-b", instance=2)]
    stop(pid := puppet().pid)
    driver.charge(pid, 4000, device=3)
    assert check("--slurm-gpus=MIG-a") == (0, "no leftovers on GPU 0 (MIG-a)\n")
    for name in ("MIG-b", "1", "MIG-of-a-second-compute-instance"):
        status, line = check("--slurm-gpus", name)
        assert (status, line.startswith(f"GPU 0 (MIG-b): PID {pid} ")) == (1, True)
    os.kill(pid, signal.SIGCONT)
    assert [check("--jobs-only", "--slurm-gpus", name)[0] for name in ("MIG-b", "1")] == [1, 2]


@pytest.mark.parametrize("redirect", [">/dev/full", ">&-", ">/dev/full 2>&1", ">&- 2>&-"])
def test_a_finding_that_cannot_be_written_is_status_2(redirect, driver, puppet):
    stop(pid := puppet().pid)
    driver.charge(pid, 25081)
    command = ["sh", "-c", f'exec "$@" {redirect}', "sh", *COMMAND, "check", "--timeout=30"]
    assert subprocess.run(command, env=environment(driver.environment)).returncode == 2


@pytest.mark.parametrize("module", ["argparse", "psutil", "pynvml", "queue"])
def test_a_broken_install_is_status_2(module, driver, tmp_path):
    (tmp_path / f"{module}.py").write_text("raise ImportError('half an upgrade')")
    env = environment(driver.environment)
    env["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    assert subprocess.run([*COMMAND, "check", "--timeout=30"], env=env).returncode == 2


def test_check_cannot_tell_if_no_thread_can_be_started(driver):
    no_room = "import threading; threading.stack_size(2**60)"
    program = f"{no_room}; from gpumem_exporter.__main__ import main; raise SystemExit(main())"
    command, env = [sys.executable, "-c", program, "check"], environment(driver.environment)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout.startswith("can't tell: ")) == (2, True)
