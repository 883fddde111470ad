"""How often a workload has run out of memory, in words that every view shares."""

from gpumem_exporter.model.growth import Recurrence

_ORDINALS = ("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def describe_again(recurrence: Recurrence | None) -> str:
    """Return "the third time in 18 hours, about every 6", or "" for a first time."""
    if not recurrence or recurrence.times < 2:
        return ""
    return f"the {ordinal(recurrence.times)} time {_pace(recurrence)}"


def describe_earlier(recurrence: Recurrence) -> str:
    """Return "twice in 12 hours, about every 6", to follow "ran out of memory"."""
    if recurrence.times == 1:
        return "before, after {} {}".format(*_rounded(recurrence.life_seconds))
    times = "twice" if recurrence.times == 2 else f"{recurrence.times} times"
    return f"{times} {_pace(recurrence)}"


def ordinal(number: int) -> str:
    """Spell an ordinal from the second on."""
    if number - 2 < len(_ORDINALS):
        return _ORDINALS[number - 2]
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return str(number) + {1: "st", 2: "nd", 3: "rd"}.get(last, "th")


def _pace(recurrence: Recurrence) -> str:
    whole, unit = _rounded(recurrence.seconds)
    each, own_unit = _rounded(recurrence.seconds / recurrence.times)
    return f"in {whole} {unit}, about every {each}" + ("" if own_unit == unit else f" {own_unit}")


def _rounded(seconds: float) -> tuple[int, str]:
    """Return a duration in the largest unit of which it has at least two."""
    name, length = next((unit for unit in _UNITS if seconds >= 2 * unit[1]), _UNITS[-1])
    return max(2, round(seconds / length)), f"{name}s"
