"""Sizes as people write them."""

import re

from .records import AmbiguousInput

MIB = 2**20
# Scripts that say MB or GB nearly always print nvidia-smi's binary units under that name.
UNITS = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **dict.fromkeys(("k", "kb", "ki", "kib"), 2**10),
    **dict.fromkeys(("m", "mb", "mi", "mib"), MIB),
    **dict.fromkeys(("g", "gb", "gi", "gib"), 2**30),
}
MAX_BYTES = 2**44  # more than any GPU has, so the unit must be wrong
_SIZE = r"\+?([\d.,]+(?:e\+?\d{1,2})?)([a-z]*)"


def parse_size(text: str, unit: int = MIB, decimal_mark: str | None = None) -> int:
    """Return bytes, or raise ValueError. `unit` is for a number that names none."""
    match = re.fullmatch(_SIZE, "".join(text.lower().replace("'", "").split()))
    if not match or (match[2] and match[2] not in UNITS):
        raise ValueError(text)
    number, unit = match[1], UNITS.get(match[2], unit)
    if grouped := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", number):
        mark, more_groups = grouped.groups()
        if not more_groups and unit <= MIB and not decimal_mark:
            advice = "Give --decimal-mark point or --decimal-mark comma"
            raise AmbiguousInput(f"the number {text.strip()} is ambiguous. {advice}")
        if more_groups or (unit <= MIB and (mark == ".") != (decimal_mark == "point")):
            number = number.replace(mark, "")
    elif "." in number and "," in number:  # the later one is the decimal mark
        number = number.replace(min(".,", key=number.rindex), "")
    size = float(number.replace(",", ".")) * unit
    if size > MAX_BYTES:
        raise ValueError(text)
    return int(size)
