"""Notices a process that ran out of GPU memory and did not exit: it hangs, or fails each request.

A server that takes the card at its start and waits looks the same afterwards. The difference is
in the past: this process was at work on much less memory, and stopped just as it filled the card.
"""

from gpumem_exporter.analysis.activity import BARELY_USED_SECONDS
from gpumem_exporter.analysis.growth.history import History
from gpumem_exporter.analysis.growth.shapes import find_jump
from gpumem_exporter.model.snapshot import Holding, Process
from gpumem_exporter.model.units import size

from .causes import Explanation

# In the history's steps, which on a node are minutes.
_QUIET_STEPS = 10
_COINCIDENT_STEPS = 2  # between the jump and the end of its work


def explain_stop(process: Process, holding: Holding, history: History) -> Explanation | None:
    """Return why a live process is taken to be out of memory, or None. `history` is its size."""
    outlook, quiet, step = holding.outlook, holding.quiet_seconds or 0, history.step_seconds
    if not outlook or process.stopped or quiet < _QUIET_STEPS * step:
        return None
    # With a probe, a pool that has taken the card but holds little in it is not short of memory.
    is_short = outlook.pool_spare_bytes is not None or any(pool.failures for pool in holding.pools)
    if outlook.spare_bytes is None or (holding.pools and not is_short):
        return None
    was_busy = (holding.active_seconds_1h or 0) >= BARELY_USED_SECONDS * step / 60
    if not (was_busy and (jump := find_jump(history))):
        return None
    seconds_ago, jump_bytes = jump
    if abs(seconds_ago - quiet) > _COINCIDENT_STEPS * step:
        return None
    why = f"It suddenly took {size(jump_bytes)} more, filled the GPU, and then stopped working."
    advice = (
        "It still holds the memory. Look in its log for an out-of-memory error, restart it, and "
        "limit the size of its inputs."
    )
    return Explanation("stuck", why, (advice,), certain=False)
