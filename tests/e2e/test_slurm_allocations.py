"""Which GPUs real Slurm gave to a job, as the node alone can learn it."""

import json
import os
import re
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpumem_exporter.sources.slurm.conf import read_setup
from tests.e2e.slurm_node import HOLD, UNTIL_FINISH, cancel_all, reconfigured, restarted, slurm
from tests.support import whole_job
from tests.support.exporter import WITHOUT_CAPABILITIES, run
from tests.support.standin import Device
from tests.support.tools import ROOT, eventually

pytestmark = pytest.mark.usefixtures("_in_a_sandbox")
once = pytest.mark.skipif(
    os.environ.get("TRACK") != "cgroup", reason="how jobs are tracked plays no part in it"
)


def given(scrape):
    return {
        (int(sample.labels["gpu"]), sample.labels["job_id"]): sample.value
        for sample in scrape.find("device_allocation_gpus")
    }


def allocated(scrape):
    return {int(sample.labels["gpu"]): sample.value for sample in scrape.find("device_allocated")}


def with_flags(flags):
    return lambda text: f"{text}PrologFlags={flags}\n"


@pytest.fixture
def records(jobs):
    for hook in ("prolog", "epilog"):
        slurm("install", ROOT / "deploy/slurm/gpumem-record", f"/run/slurm/{hook}")
    yield (folder := Path("/run/gpumem-allocations"))
    cancel_all()
    shutil.rmtree(folder)


@contextmanager
def nvidia_files():
    """In the sandbox's own /dev: other names for the four stand-ins, which nothing opens."""
    slurm("mkdir", "-p", "/run/dev")
    slurm("mount", "-t", "tmpfs", "tmpfs", "/run/dev")
    slurm("cp", "-a", *(f"/dev/{name}" for name in ("null", "zero", "urandom")), "/run/dev")
    for minor, stand_in in enumerate(("tty62", "tty63", "tty60", "tty61")):
        for name in (stand_in, f"nvidia{minor}"):
            slurm("cp", "-a", f"/dev/{stand_in}", f"/run/dev/{name}")
        os.chown(f"/run/dev/nvidia{minor}", 65534, 65534)
    slurm("mount", "--no-mtab", "--move", "/run/dev", "/dev")
    try:
        yield
    finally:
        slurm("umount", "--lazy", "/dev")


def test_a_job_with_no_gpu_process_is_known_with_its_labels(jobs, driver, serve):
    exporter, submitted = serve("--allocations"), time.time()
    flags = ("--gres=gpu:2", "--account=physics", '--job-name=a "b"')
    job_id = jobs.submit(f"srun --gres=gpu:1 {HOLD}", *flags)
    scrape = exporter.until(given, timeout=60)
    assert given(scrape) == {(0, job_id): 1, (1, job_id): 1}
    owner = {"user": "nobody", "job_id": job_id, "job_name": 'a "b"'}
    labels = owner | {"account": "physics", "partition": "main"}
    assert scrape.labels("allocation_start_time_seconds") == labels
    assert submitted - 2 < (began := scrape.value("allocation_start_time_seconds")) < time.time()
    assert scrape.value("source_success", source="allocations") == 1

    driver.charge(pid := jobs.holder(), 4000)
    assert owner.items() <= exporter.until(lambda it: it.owner(pid)).owner(pid).items()
    restarted_one = serve("--allocations").scrape()
    assert restarted_one.value("allocation_start_time_seconds") == pytest.approx(began, abs=1)
    for flag in (f"--url={exporter.url}", "--allocations"):
        gpus = json.loads(run("who", "--json", flag, env=driver.environment).stdout)["gpus"]
        assert [[it["used"] for it in gpu["allocations"]] for gpu in gpus] == [[True], [False]]
    assert not serve().scrape().find("device_allocated")

    cancel_all()  # salloc could take them now, and this node would not hear of it
    assert not allocated(exporter.until(lambda it: not given(it)))


@once
def test_a_job_that_uses_one_of_two_gpus_is_ticketed_charged_and_reported(
    jobs, driver, serve, tmp_path
):
    def start():
        job_id = jobs.submit(f"{HOLD} & {UNTIL_FINISH}", "--gres=gpu:2", "--account=physics")
        labels = {"job_id": job_id, "user": "nobody", "account": "physics", "partition": "main"}
        return whole_job.Job(jobs.holder(), labels, ["--job", job_id], jobs.finish)

    whole_job.check_one_of_two_gpus(serve("--allocations"), driver, start, tmp_path)


@once
def test_the_units_capabilities_are_enough(jobs, unprivileged):
    _, serve_as_a_user = unprivileged
    job_id = jobs.submit(HOLD, "--gres=gpu:1")
    with serve_as_a_user("--allocations", capabilities="+sys_ptrace,+dac_read_search") as exporter:
        assert given(exporter.until(given, timeout=60)) == {(0, job_id): 1}


def test_only_a_job_that_was_not_given_the_gpu_is_outside(jobs, driver, serve, puppet):
    exporter = serve("--allocations")
    jobs.submit(HOLD, "--gres=gpu:1")
    inside = jobs.holder()
    # As when a job with GPUs submits one without.
    stray_job = jobs.submit(HOLD, "--export=ALL,SLURM_JOB_GPUS=0,SLURM_STEP_GPUS=0")
    eventually(lambda: len(jobs.pids()) == 2, timeout=60)
    stray = jobs.holder()
    with jobs.outside(SLURM_JOB_ID=stray_job, SLURMD_NODENAME="node1") as pretender:
        for pid in (inside, stray, pretender.pid, puppet().pid):
            driver.charge(pid, 1000)
        driver.charge(inside, 500, device=1)
        scrape = exporter.until(lambda it: len(it.find("process_memory_used_bytes")) == 5)
    outside = {
        (it.labels["gpu"], it.labels["pid"]) for it in scrape.find("process_outside_allocation")
    }
    assert outside == {("0", str(stray)), ("1", str(inside))}
    assert "outside its allocation" in run("who", f"--url={exporter.url}").stdout


def test_a_step_tells_of_its_own_gpus_and_of_no_others(jobs, driver, serve):
    exporter = serve("--allocations")
    with jobs.start("--ntasks=2", "--gpus-per-task=1", script=HOLD):
        exporter.until(lambda scrape: len(given(scrape)) == 2, timeout=60)
        cancel_all()
    job_id = jobs.allocate("--gres=gpu:2")
    assert not allocated(exporter.until(lambda scrape: not given(scrape)))
    starts = set()
    for _ in range(2):
        with jobs.start(f"--jobid={job_id}", "--gres=gpu:1", script=HOLD):
            scrape = exporter.until(given, timeout=60)
            starts.add(scrape.value("allocation_start_time_seconds"))
            driver.charge(pid := jobs.holder(), 1000, device=1)
            assert allocated(scrape) == {0: 1}
            assert not exporter.scrape().find("process_outside_allocation")
            driver.free(pid)
        exporter.until(lambda scrape: not given(scrape), timeout=60)
        time.sleep(1)
    assert len(starts) == 1


@once
def test_array_tasks_and_the_runs_of_a_requeued_job_are_kept_apart(jobs, serve):
    exporter = serve("--allocations")
    array = jobs.submit(HOLD, "--gres=gpu:1", "--array=7-8")
    scrape = exporter.until(lambda it: len(given(it)) == 2, timeout=60)
    tasks = {it.labels["array_task_id"]: it for it in scrape.find("allocation_start_time_seconds")}
    assert {task.labels["array_job_id"] for task in tasks.values()} == {array}
    assert {job_id for _, job_id in given(scrape)} == {tasks[n].labels["job_id"] for n in "78"}
    time.sleep(1)
    slurm("scontrol", "requeue", f"{array}_7")
    eventually(lambda: slurm("squeue", "-h", "-t", "PENDING"), timeout=60)
    slurm("scontrol", "update", f"JobId={array}_7", "StartTime=now")
    eventually(lambda: len(jobs.pids()) == 3, timeout=180)
    scrape = exporter.until(lambda it: len(given(it)) == 2)
    assert scrape.value("allocation_start_time_seconds", array_task_id=7) > tasks["7"].value
    assert scrape.value("allocation_start_time_seconds", array_task_id=8) == tasks["8"].value


@once
def test_what_cannot_be_read_is_unknown_and_never_free(jobs, driver, serve):
    with restarted(slurm=with_flags("Contain")):
        exporter = serve("--allocations")
        assert allocated(exporter.scrape()) == {0: 0, 1: 0}
        jobs.submit(HOLD, "--gres=gpu:1")
        exporter.until(lambda scrape: allocated(scrape) == {0: 1, 1: 0}, timeout=60)
        conf = {"SLURM_CONF": os.environ["SLURM_CONF"]}
        blind = serve("--allocations", env=conf, prefix=WITHOUT_CAPABILITIES)
        assert not allocated(scrape := blind.scrape())
        assert scrape.value("source_success", source="allocations") == 0
        assert "need CAP_SYS_PTRACE" in blind.log()
        jobs.allocate("--gres=gpu:1")
        exporter.until(lambda scrape: allocated(scrape) == {0: 1})


@once
def test_a_prologs_record_covers_salloc_and_needs_no_privilege(jobs, records, driver, serve):
    with restarted(slurm=with_flags("Alloc")):
        job_id = jobs.allocate("--gres=gpu:1", "--account=physics")
        config = f"allocations: {{enabled: true, slurm_conf: {os.environ['SLURM_CONF']}}}"
        exporter = serve(config=config, prefix=WITHOUT_CAPABILITIES)
        scrape = exporter.until(given, timeout=60)
        assert allocated(scrape) == {0: 1, 1: 0}
        assert scrape.find(
            "device_allocation_info", job_id=job_id, user="nobody", account="physics"
        )

        liar = jobs.submit(f"exec env SLURM_JOB_GPUS=0 {HOLD}", "--gres=gpu:1", "--job-name=liar")
        jobs.holder()
        scrape = serve("--allocations").scrape()
        assert given(scrape) == given(exporter.scrape()) == {(0, job_id): 1, (1, liar): 1}
        assert scrape.find("device_allocation_info", gpu=1, job_name="liar")
        assert exporter.scrape().value("source_success", source="allocations") == 1
        cancel_all()
        exporter.until(lambda scrape: allocated(scrape) == {0: 0, 1: 0})
        assert not list(records.iterdir())


@once
@pytest.mark.parametrize(("gres", "count", "asked"), [("shard", 8, 1), ("mps", 200, 25)])
def test_jobs_that_share_a_card_have_their_parts(gres, count, asked, jobs, serve):
    def conf(text):
        return text.replace("Types=gpu", f"Types=gpu,{gres}").replace(":2", f":2,{gres}:{count}")

    unconstrained = {"cgroup": lambda text: text.replace("Devices=yes", "Devices=no")}
    with restarted(slurm=conf, **unconstrained):
        exporter = serve("--allocations")
        small, large = (jobs.submit(HOLD, f"--gres={gres}:{n * asked}") for n in (1, 2))
        found = given(exporter.until(lambda scrape: len(given(scrape)) == 2, timeout=60))
        assert {job_id: gpus for (_, job_id), gpus in found.items()} == {small: 0.25, large: 0.5}


@once
def test_slurms_numbers_are_places_in_gres_conf(jobs, driver, serve):
    """The kernel is the witness: the job may open only the file of the GPU that is reported."""
    gres = "NodeName=other Name=gpu File=/dev/nvidia[0-1]\n"
    gres += "NodeName=node[1-2] Name=gpu File=/dev/nvidia1\n"
    gres += "NodeName=node1 Name=gpu File=/dev/nvidia0\n"
    with nvidia_files(), restarted(gres=lambda _: gres):
        jobs.submit(f"for n in 0 1; do [ -r /dev/nvidia$n ] && echo $n; done >may; {HOLD}", "-G1")
        jobs.holder()
        assert (jobs.folder / "may").read_text() == "1\n"
        assert allocated(serve("--allocations").scrape()) == {1: 1}
        driver.devices[0].minor, driver.devices[1].minor = 1, 0
        driver.save()
        assert allocated(serve("--allocations").scrape()) == {0: 1}


@once
@pytest.mark.parametrize("detected", [False, True])
def test_allocations_and_check_agree_with_the_kernel_on_mixed_types(
    detected, jobs, driver, serve, puppet, tmp_path
):
    """Card 0 drives a display and is not Slurm's. The types are not in the order of the files."""
    models = ["NVIDIA T400", "Tesla V100", "NVIDIA A100", "NVIDIA A100"]
    driver.devices = [Device(n, f"GPU-standin-{n}", model=model) for n, model in enumerate(models)]
    driver.save()
    gres = "Name=gpu Type=v100 File=/dev/nvidia1\nName=gpu Type=a100 File=/dev/nvidia[2-3]\n"
    config, fakes = {"enabled": True}, Path("/run/slurm/fake_gpus.conf")

    def typed(text):
        return text.replace("Gres=gpu:2", "Gres=gpu:a100:2,gpu:v100:1")

    if detected:
        # This slurmd has no NVML. It detects the cards in its file of fakes instead, and refuses
        # the AutoDetect line, so the exporter reads a copy of the configuration that has it.
        types = (model.lower().replace(" ", "_") for model in models)
        fakes.write_text("".join(f"{t}|2|0-1|(null)|/dev/nvidia{n}\n" for n, t in enumerate(types)))
        (tmp_path / "slurm.conf").write_text(typed(Path(os.environ["SLURM_CONF"]).read_text()))
        (tmp_path / "gres.conf").write_text("AutoDetect=nvidia")
        gres, config["slurm_conf"] = "", str(tmp_path / "slurm.conf")
    (settings := tmp_path / "check.yaml").write_text(json.dumps({"allocations": config}))
    may_open = "for n in 1 2 3; do [ -r /dev/nvidia$n ] && echo $n $SLURM_JOB_GPUS; done"
    os.kill(leftover := puppet().pid, signal.SIGSTOP)
    with nvidia_files(), restarted(slurm=typed, gres=lambda _: gres):
        fakes.unlink(missing_ok=True)
        for gpu_type in ("a100", "v100"):
            job_id = jobs.submit(f"{may_open} >{gpu_type}; {HOLD}", f"--gres=gpu:{gpu_type}:1")
            witness = jobs.folder / gpu_type
            gpu, number = map(int, eventually(witness.read_text, timeout=60).split())
            assert gpu != number
            assert gpu_type in models[gpu].lower()
            scrape = serve(config=settings.read_text()).until(given, timeout=60)
            assert given(scrape) == {(gpu, job_id): 1}
            driver.charge(leftover, 1000, device=number)
            flags = (f"--config.file={settings}", f"--slurm-gpus={number}", "--timeout=30")
            checked = run("check", *flags, env=driver.environment)
            assert checked.stdout == f"no leftovers on GPU {gpu}\n"
            driver.free(leftover)
            cancel_all()


@once
@pytest.mark.parametrize("flag", ["NoHold", "DeferBatch"])
def test_slurm_agrees_on_which_prolog_flags_imply_alloc(flag):
    with reconfigured("slurm.conf", with_flags(flag)):
        implied = re.search("PrologFlags.*Alloc", slurm("scontrol", "show", "config"))
        setup = read_setup(Path(os.environ["SLURM_CONF"]), {"node1"})
    assert setup.prolog_at_allocation == bool(implied)


@once
def test_slurm_tells_a_prolog_each_variable_that_the_record_keeps(jobs):
    Path("/run/slurm/prolog").write_text(f"#!/bin/sh\n/usr/bin/env >{jobs.folder}/told\n")
    jobs.submit(HOLD, "--gres=gpu:1", "--account=physics", "--array=3", "--job-name=named")
    jobs.holder()
    told = set(re.findall(r"^(\w+)=", (jobs.folder / "told").read_text(), re.MULTILINE))
    kept = re.findall(r'"(SLURM_\w+)=', (ROOT / "deploy/slurm/gpumem-record").read_text())
    assert {"SLURM_JOB_GPUS"} < set(kept) <= told


@once
def test_a_mig_instance_is_found_by_its_uuid(jobs, driver, serve):
    # Slurm's own means of faking what AutoDetect finds. Its number 0 is the driver's second.
    found = "mig|2|0|-1,0|/dev/tty62|MIG-a|nvidia_gpu_env\nmig|2|0|0,-1|/dev/tty63|MIG-b|"
    driver.devices[1:] = [Device(0, "MIG-b", 1), Device(0, "MIG-a", 2, model="A100 MIG 3g.40gb")]
    driver.save()
    with reconfigured("fake_gpus.conf", lambda _: found + "nvidia_gpu_env\n"):
        eventually(lambda: jobs.run("--gres=gpu:1", script="echo $CUDA_VISIBLE_DEVICES") == "MIG-a")
        jobs.submit(HOLD, "--gres=gpu:1")
        scrape = serve("--allocations").until(given, timeout=60)
    assert scrape.labels("device_allocation_gpus")["gpu_uuid"] == "MIG-a"
    assert scrape.value("device_allocation_gpus") == pytest.approx(3 / 7)
