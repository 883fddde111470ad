"""Decides whether the kernel ended a program for want of host RAM. `run` uses this too."""

from collections.abc import Sequence
from typing import Literal

from gpumem_exporter.model.endings import KILLED, Ending
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import CgroupPart
from gpumem_exporter.model.units import size

from .out_of_memory import Explanation
from .retention import fix_for, name_of

HOST_ADVICE = "Look for a list or cache that gains with every step or sample, in the dataset too."
# A program can outlive its killed worker for this long: it notices when it waits for a batch.
FATAL_KILL_SECONDS = 30

PART_NAMES: dict[CgroupPart, str] = {
    "shared_memory": "shared memory, such as /dev/shm",
    "gpu_processes": "its GPU processes",
    "other_processes": "processes that use no GPU, such as loader workers",
}
PART_ADVICE: dict[CgroupPart, str] = {
    "shared_memory": "Look for files in /dev/shm, or batches from loader workers, that are kept.",
    "gpu_processes": HOST_ADVICE,
    "other_processes": "Look for a dataset in Python lists, which forked workers copy bit by bit, "
    "or for a cache in each worker.",
}


def judge_kill(
    ending: Ending | None, was_counted: bool | None, was_short: bool
) -> Literal["certain", "probable"] | None:
    """Return how sure it is that a kill for host RAM ended a process, or None if none did.

    `was_counted` says whether the kernel's count of such kills rose as the process ended, and is
    None if that count can't be read. `was_short` says that its RAM was running out.
    """
    if ending and ending.is_clean:
        return None
    if was_counted:
        return "certain"
    was_killed = not ending or ending.status in KILLED
    # A runtime also says OOMKilled of a container that got over the loss of a worker hours ago.
    if ending and ending.is_oom_killed and (was_killed or was_counted is None):
        return "certain"
    return "probable" if was_counted is None and was_killed and was_short else None


def explain_ram_kill(
    why: str,
    certain: bool,
    leaked_bytes: float,
    has_workers: bool,
    retainers: Sequence[Retainer] = (),
    part: CgroupPart | None = None,
) -> Explanation:
    """`why` is a sentence on the kill itself. `part` is what grew, if that was not the process."""
    if not leaked_bytes:
        fewer = ["Use fewer loader workers, or a lower prefetch_factor."] if has_workers else []
        steps = (*fewer, "Load less at once, or give the job more RAM.")
        return Explanation("does_not_fit", why, steps, certain, memory="host", by_kernel=True)
    where, fix = (f" in {PART_NAMES[part]}", PART_ADVICE[part]) if part else ("", HOST_ADVICE)
    if retainers:
        where, fix = f", kept by {name_of(retainers[0])}", fix_for(retainers[0])
    why += f" It had leaked {size(leaked_bytes)}{where}."
    leak = Explanation("leak", why, (fix,), certain, memory="host", by_kernel=True)
    return leak._replace(retainers=tuple(retainers), leaked_bytes=int(leaked_bytes))
