"""The incidents on the simulated node. Each repeats every four hours.

An incident is a function from the number of a repetition (`run`) to its processes. Run 0 is under
way when the demo begins.
"""

import math
from collections.abc import Callable

from gpumem_exporter.model.pools import Site

from .processes import (
    DAY,
    NOTEBOOK,
    PERIOD,
    RESEARCH,
    SERVING,
    SOLVER,
    TRAINING,
    SimulatedOwner,
    SimulatedProcess,
    in_pod,
    in_session,
    pid_of_run,
    slurm_job,
)

WATCH_PATTERN = "serve.py --device cpu"
HOST_MIB = 512 * 1024
RESERVED_MIB = 512
# Each card's model and MiB.
CARDS = tuple((f"Simulated {gib}GB", gib * 1024) for gib in (80, 80, 80, 32, 80, 24, 80, 80))
# GPUs 8 to 15, which the node has only when one of the incidents that use them is chosen.
EXTRA_CARDS = (("Simulated 80GB", 81920),) * 8
ON_EXTRA_CARDS = ("unused-gpus", "empty-notebook", "stalled-job")
ACCOUNTS = {
    0: "root",
    SERVING: "demo-serving",
    TRAINING: "demo-training",
    RESEARCH: "demo-research",
    SOLVER: "demo-solver",
    NOTEBOOK: "demo-notebook",
}


def _requests(age: float) -> float:
    """Memory that comes and goes with the traffic."""
    return 150 * (1 + math.sin(age * 2.3))


def healthy(run: int) -> list[SimulatedProcess]:
    slurmd = SimulatedOwner(0, "0::/system.slice/slurmd.service")
    daemon, trainer = slurm_job(70000, TRAINING, 7000, "pretrain", -2 * DAY)
    return [
        SimulatedProcess(1, "systemd", SimulatedOwner(0, "0::/init.scope"), -30 * DAY, parent=0),
        SimulatedProcess(900, "slurmd", slurmd, -30 * DAY),
        daemon,
        trainer._replace(
            gpus=(6,), gpu_mib=lambda age: 38900, host_mib=lambda age: 9000, program="pretrain.py"
        ),
        SimulatedProcess(  # takes 90% of its card at once, as model servers do
            80001,
            "vllm",
            in_pod(SERVING, "serving", "chat"),
            -9 * DAY,
            gpus=(7,),
            gpu_mib=lambda age: 73700,
            host_mib=lambda age: 6000,
            busy=lambda age: age % 5 < 3,
            container_pid=1,
        ),
    ]


def inference_leak(run: int) -> list[SimulatedProcess]:
    start = run * PERIOD - 140
    worker = SimulatedProcess(
        pid_of_run(11001, run),
        "uvicorn",
        in_pod(SERVING, "serving", "detector"),
        start,
        start + PERIOD,
        leaking_site=Site("/srv/detector/api.py", 88, "predict"),
        gpus=(0,),
        gpu_mib=lambda age: 4000 + 151 * age + _requests(age),
        container_pid=8,
    )
    on_cpu = worker._replace(
        pid=worker.pid + 2,
        identity=in_pod(SERVING, "serving", "detector-cpu", limit_mib=32768),
        gpus=(),
        host_mib=lambda age: 2000 + 126 * age + _requests(age),
        title=f"python {WATCH_PATTERN}",
        program="serve.py",
    )
    return [worker, worker._replace(pid=worker.pid + 1, container_pid=9), on_cpu]


def illegal_access(run: int) -> list[SimulatedProcess]:
    start, end = run * PERIOD - 200, run * PERIOD + 20
    daemon, rank = slurm_job(pid_of_run(22000, run), TRAINING, 8100 + run, "finetune", start, end)
    rank = rank._replace(gpus=(1,), gpu_mib=lambda age: 52400, program="finetune.py")
    return [daemon, rank, rank._replace(pid=rank.pid + 1, gpus=(2,), xid=31)]


def stopped_holder(run: int) -> list[SimulatedProcess]:
    shell = SimulatedProcess(33000, "bash", in_session(RESEARCH), -5 * DAY - 10)
    return [
        shell,
        shell._replace(
            pid=33001,
            command="python",
            start=-5 * DAY,
            parent=shell.pid,
            session=shell.pid,
            gpus=(3,),
            gpu_mib=lambda age: 25081,
            busy=lambda age: False,
            state="T",
            program="train.py",
        ),
    ]


def pool_plateau(run: int) -> list[SimulatedProcess]:
    pool_by_cycle = (14000, 22500, 28000, 31000, 32000)

    def memory(age: float) -> float:
        return pool_by_cycle[min(int(age // 10), len(pool_by_cycle) - 1)]

    start, end = run * PERIOD - 235, run * PERIOD + 5
    daemon, task = slurm_job(pid_of_run(44000, run), SOLVER, 9100 + run, "multigrid", start, end)
    return [daemon, task._replace(command="solver", gpus=(4,), gpu_mib=memory)]


def refit_ratchet(run: int) -> list[SimulatedProcess]:
    start, fit_every, left_alone_at = run * PERIOD - 55, 5, 135

    def fitting(age: float) -> bool:
        return age < left_alone_at and age % fit_every < 2

    def memory(age: float) -> float:
        return 1200 + 760 * (min(age, left_alone_at) // fit_every) + 1500 * fitting(age)

    identity = in_pod(NOTEBOOK, "notebooks", "boosted-trees")
    kernel = SimulatedProcess(pid_of_run(55001, run), "python", identity, start, start + PERIOD)
    kernel = kernel._replace(program="boosted-trees.ipynb", container_pid=74)
    return [kernel._replace(gpus=(5,), gpu_mib=memory, busy=fitting)]


def dead_owner(run: int) -> list[SimulatedProcess]:
    """A trainer is killed, and its forked data loaders keep its memory."""
    start, killed, found = (run * PERIOD + minute for minute in (-90, -30, 150))
    shell = SimulatedProcess(66000, "bash", in_session(RESEARCH), -DAY)
    trainer = SimulatedProcess(pid_of_run(66001, run), "python", shell.identity, start, killed)
    trainer = trainer._replace(parent=shell.pid, session=shell.pid, program="ablation.py")
    loader = trainer._replace(
        command="pt_data_worker", start=start + 1, end=found, parent=trainer.pid, forked_only=True
    )
    return [
        shell,
        trainer._replace(gpus=(6,), gpu_mib=lambda age: 12400, charged_until=found),
        loader._replace(pid=trainer.pid + 1),
        loader._replace(pid=trainer.pid + 2),
    ]


def job_leftover(run: int) -> list[SimulatedProcess]:
    """A process outlives its Slurm job."""
    start, end = run * PERIOD - 60, run * PERIOD - 20
    daemon, task = slurm_job(pid_of_run(77000, run), TRAINING, 6100 + run, "sweep", start, end)
    leftover = task._replace(
        command="ray::Worker",
        end=start + PERIOD,
        gpus=(6,),
        gpu_mib=lambda age: 6100,
        busy=lambda age: age < 40,
    )
    return [daemon, leftover]


def unused_gpus(run: int) -> list[SimulatedProcess]:
    """A job asked for four GPUs, and its script uses one."""
    daemon, trainer = slurm_job(88000, RESEARCH, 4411, "baseline", -DAY)
    trainer = trainer._replace(gpus=(8,), given=(8, 9, 10, 11), program="baseline.py")
    return [daemon, trainer._replace(gpu_mib=lambda age: 9800)]


def empty_notebook(run: int) -> list[SimulatedProcess]:
    """A notebook server is allocated a GPU and loads nothing on it."""
    identity = in_pod(NOTEBOOK, "notebooks", "jupyter")
    return [SimulatedProcess(89001, "jupyter-lab", identity, -2 * DAY, given=(12,))]


def stalled_job(run: int) -> list[SimulatedProcess]:
    """After two hours of training, both ranks wait in a collective, and spin."""
    start, end = run * PERIOD - 60, run * PERIOD + 180
    daemon, rank = slurm_job(pid_of_run(99000, run), TRAINING, 5200 + run, "llm-tune", start, end)
    rank = rank._replace(
        gpus=(13,), gpu_mib=lambda age: 61200, spins=lambda age: age >= 120, program="tune.py"
    )
    return [daemon, rank, rank._replace(pid=rank.pid + 1, gpus=(14,))]


INCIDENTS: dict[str, Callable[[int], list[SimulatedProcess]]] = {
    "inference-leak": inference_leak,
    "illegal-access": illegal_access,
    "stopped-holder": stopped_holder,
    "pool-plateau": pool_plateau,
    "refit-ratchet": refit_ratchet,
    "dead-owner": dead_owner,
    "job-leftover": job_leftover,
    "unused-gpus": unused_gpus,
    "empty-notebook": empty_notebook,
    "stalled-job": stalled_job,
}
