"""Sizes, counts, durations and times of day, spelt for people to read."""

import time


def size(count: float | None) -> str:
    if count is None:
        return "unknown"
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def exact_size(count: float) -> str:
    """Spell a round size, such as a mark on an axis, with no trailing zeros."""
    if not count:
        return "0"
    return f"{round(count / 2**30, 2):g} GiB" if count >= 2**30 else f"{count / 2**20:g} MiB"


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    minutes, hours, days = (int(seconds // unit) for unit in (60, 3600, 86400))
    if days:
        return f"{days}d{hours % 24}h"
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m" if minutes else f"{max(0, seconds):.0f}s"


def clock(timestamp: float) -> str:
    """Spell a Unix time in the local time zone."""
    return time.strftime("%d %b %H:%M:%S %Z", time.localtime(timestamp))
