"""Incidents that the demo does not play, on one simulated node. Each once got two answers."""

from gpumem_exporter.commands.demo.processes import DAY, SERVING, SimulatedProcess, in_pod
from gpumem_exporter.model.pools import Pool
from gpumem_exporter.model.snapshot import GpuQuota
from tests.dashboards.history import FIRST_MINUTE
from tests.support.scripted import Script, job

MIB = 2**20


def grows(gpu, first_mib, mib_a_minute):
    return {"gpus": (gpu,), "gpu_mib": lambda age: first_mib + mib_a_minute * age}


def _pool(live_mib, reserved_mib, limit_mib=None):
    def at(age):
        live, limit = round(live_mib(age)) * MIB, limit_mib and limit_mib * MIB
        return Pool("torch", 0, "", live, live, live, round(reserved_mib(age)) * MIB, limit)

    return at


def _under_a_quota(gpu):
    identity = in_pod(SERVING, "serving", "shared")
    containers = {
        name: container._replace(gpu_quota=GpuQuota(20480 * MIB))
        for name, container in identity.pod.containers.items()
    }
    identity = identity._replace(pod=identity.pod._replace(containers=containers))
    return SimulatedProcess(8001, "python", identity, FIRST_MINUTE, **grows(gpu, 2048, 40))


SCRIPT = Script(
    processes=[
        *job(300, {"gpus": (0, 1, 2)}),  # JAX opens a context on each GPU
        *job(400, grows(4, 5120, 80), start=FIRST_MINUTE),  # towards its pool's limit
        *job(410, grows(4, 20480, 15), start=FIRST_MINUTE),  # slowly, beside it
        *job(500, grows(8, 10240, 160), start=FIRST_MINUTE),  # only its cache grows
        *job(600, grows(9, 62464, 0), start=FIRST_MINUTE),  # it leaks inside its pool
        _under_a_quota(10),
        *job(700, {"gpus": (11,)}),
        *job(710, {"gpus": (12,)}),
        *job(
            720,
            {"gpus": (13,), "spins": lambda age: age >= DAY + 50},
            {"gpus": (14,), "busy": lambda age: age < DAY + 50},
        ),
    ],
    spare={(1, 3001), (2, 3001)},
    pools={
        4001: _pool(lambda age: 4096 + 80 * age, lambda age: 4196 + 80 * age, 40960),
        5001: _pool(lambda age: 8192, lambda age: 9216 + 160 * age),
        6001: _pool(lambda age: 2048 + 130 * age, lambda age: 61440, 61440),
    },
    xids=[(25, 11, 48), (102, 12, 79)],
    lost={12: 102},
)
