"""A simulated job of two workers, one of which leaks. Its readings are judged as real ones are."""

import random

from gpumem_exporter.analysis.account.history import DeviceSample, RunHistory
from gpumem_exporter.analysis.account.judge import judge
from gpumem_exporter.analysis.account.records import Account
from gpumem_exporter.analysis.oom.causes import Neighbour
from gpumem_exporter.model.hardware import Card, Memory
from gpumem_exporter.model.pools import Frame, Pool, Site
from gpumem_exporter.model.probe_record import FailedAllocation, Record
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.source_code import Excerpt

_MIB = 2**20
_TOTAL, _CONTEXT, _WEIGHTS, _STEP = (mib * _MIB for mib in (24_000, 620, 5_200, 6_000))
_LEAK_PER_SECOND = 290 * _MIB
_FILE, _LINE = "simulated/train.py", 41
_STACK = (Frame(_FILE, _LINE, "train"), Frame("simulated/main.py", 12, "main"))
_PREVIEWS_PER_SECOND = 4
_SOURCE = """\
    for images, labels in loader:
        loss = train_step(model, images, labels)
        if rank == 0:
            previews.append(model.decode(images))
        progress.update(loss.item())
    if rank == 0:
        save_previews(previews[-8:])"""


def simulate() -> Account:
    history, noise = RunHistory(started_at=0), random.Random(0)
    now, failed = 2.0, False
    excerpt = Excerpt(dict(enumerate(_SOURCE.splitlines(), _LINE - 3)))
    for rank in (0, 1):
        worker = history.started(4100 + rank, f"python train.py --local-rank={rank}")
        worker.excerpts[_FILE, _LINE] = excerpt
    while not failed:
        now += 0.25
        for rank in (1, 0):
            failed = _observe(history, rank, now, noise)
    for rank in (0, 1):
        history.ended(4100 + rank, now + 0.5)
    account = judge(history, ["torchrun", "--nproc-per-node=2", "train.py"], 1, now + 1)
    return account._replace(simulated=True)


def _observe(history: RunHistory, rank: int, now: float, noise: random.Random) -> bool:
    """Add one reading of a worker, and return whether it has run out of memory."""
    pid, uuid = 4100 + rank, f"simulated-{rank}"
    leaked = int(_LEAK_PER_SECOND * max(0, now - 4)) if rank == 0 else 0
    floor = int(_WEIGHTS * min(1, (now - 2) / 1.5)) + leaked
    reserved = (floor + _STEP * (now > 4)) // (512 * _MIB) * 512 * _MIB + 512 * _MIB
    failed = reserved + _CONTEXT > _TOTAL
    reserved = min(reserved, _TOTAL - _CONTEXT - 100 * _MIB)
    used = reserved + _CONTEXT
    card = Card(rank, f"GPU-{uuid}", "Simulated GPU")
    memory = Memory(_TOTAL, used, _TOTAL - used)
    history.add_samples([DeviceSample(now, card, memory, (Neighbour(pid, "python", used),))])

    site = Site(_FILE, _LINE, "train", leaked, leaked, growing=True, stack=_STACK)
    samples = ((now - 0.12, floor), (now, floor + int(_STEP * noise.uniform(0.5, 0.9) * (now > 4))))
    live = reserved - 40 * _MIB if failed else samples[-1][1]
    pool = Pool("torch", rank, uuid, live, floor, live, reserved, samples=samples)
    pool = pool._replace(sites=(site,) if leaked else (), failures=int(failed))
    failure = FailedAllocation(now, "torch", rank, uuid, 512 * _MIB, live, reserved)
    ending = "out_of_memory" if failed else "running"
    record = Record(now, ending, (pool,), failure if failed else None)
    history.add_record(pid, record._replace(retainers=(_previews(leaked, now),) if leaked else ()))
    return failed


def _previews(leaked: int, now: float) -> Retainer:
    count = round(_PREVIEWS_PER_SECOND * (now - 4))
    return Retainer(
        "previews[*]",
        bytes=leaked,
        growth_bytes=leaked,
        count=count,
        growth_count=count,
        trend="accumulating",
        gains=count,
        first_gain_at=4.25,
        last_gain_at=now,
        container="list",
        item="Tensor",
    )
