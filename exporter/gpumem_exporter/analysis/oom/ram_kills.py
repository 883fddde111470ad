"""Decides whether the kernel ended a program for want of host RAM. `run` uses this too."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpumem_exporter.analysis.fixes import (
    CGROUP_ADVICE,
    CGROUP_NAMES,
    HOST_ADVICE,
    fix_for,
    name_of,
)
from gpumem_exporter.model.endings import KILLED, Ending
from gpumem_exporter.model.fullness import is_full
from gpumem_exporter.model.retainers import Retainer
from gpumem_exporter.model.snapshot import Cgroup, CgroupPart, Process
from gpumem_exporter.model.units import size

from .causes import Explanation

# A program can outlive its killed worker for this long: it notices when it waits for a batch.
FATAL_KILL_SECONDS = 30

_LAST_RAM_SECONDS = 60  # RAM that would be gone in this time was running out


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
    """Add a cause to `why`, a sentence on the kill. `part` is what grew, if not the process."""
    if not leaked_bytes:
        fewer = ["Use fewer loader workers, or a lower prefetch_factor."] if has_workers else []
        steps = (*fewer, "Load less at once, or give the job more RAM.")
        return Explanation("does_not_fit", why, steps, certain, memory="host", by_kernel=True)
    where, fix = (f" in {CGROUP_NAMES[part]}", CGROUP_ADVICE[part]) if part else ("", HOST_ADVICE)
    if retainers:
        where, fix = f", kept by {name_of(retainers[0])}", fix_for(retainers[0])
    why += f" It had leaked {size(leaked_bytes)}{where}."
    leak = Explanation("leak", why, (fix,), certain, memory="host", by_kernel=True)
    return leak._replace(retainers=tuple(retainers), leaked_bytes=int(leaked_bytes))


class Kills(NamedTuple):
    """Whether the kernel's counts of kills for memory rose as a process ended. None is unknown."""

    in_its_cgroup: bool | None
    on_the_node: bool | None


def explain_host_exit(
    process: Process, cgroup: Cgroup | None, kills: Kills, ending: Ending | None
) -> Explanation | None:
    """Return why the kernel killed a process for want of host RAM, or None if it did not."""
    limit, headroom = process.host_limit_bytes, process.host_headroom_bytes
    outlooks = (cgroup.outlook if cgroup else None, process.host_outlook)
    growth = next((each for each in outlooks if each and each.is_growing), None)
    left = growth.seconds_left if growth else None
    is_short = left is not None and left < _LAST_RAM_SECONDS
    # A cgroup can vanish with its last process. The node's count is anybody's, so it can clear a
    # process, but only adds to a suspicion.
    counted = kills.in_its_cgroup
    if counted is None and kills.on_the_node is False:
        counted = False
    if kills.on_the_node and limit and headroom is not None:
        is_short |= left is not None or is_full(headroom, limit)
    if not (kill := judge_kill(ending, counted, is_short)):
        return None
    own = process.host_memory_bytes or 0
    has_workers = bool(cgroup and cgroup.held_bytes > 2 * own and process.ties.fork_pids)
    lead = "The kernel killed it, or one of its workers, for host RAM."
    if kill == "probable":
        lead = "It ended just as its host RAM ran out."
    under = f", under a limit of {size(limit)}" if limit else ""
    held = (
        f"its job or container held {size(cgroup.held_bytes)}" if cgroup else f"it held {size(own)}"
    )
    leaked = growth.finding.seen_bytes if growth else 0
    why, part = f"{lead} When last seen, {held}{under}.", cgroup.grows_in if cgroup else None
    return explain_ram_kill(why, kill == "certain", leaked, has_workers, part=part)
