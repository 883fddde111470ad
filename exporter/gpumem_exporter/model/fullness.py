"""The one definition of "full", for a GPU, a framework's pool and a limit on host RAM."""

# Memory is full when no more than this share of it is free. An allocation fails before the last
# byte is gone, and the last sample before a failure is seldom at the peak.
FULL_FREE_SHARE = 0.03


def is_full(free_bytes: float, total_bytes: float) -> bool:
    return free_bytes <= FULL_FREE_SHARE * total_bytes
