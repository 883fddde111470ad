"""Defaults and value checks that the flags of several commands share."""

import argparse
import math
from collections.abc import Callable

DEFAULT_PORT = 19835


def number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            raise argparse.ArgumentTypeError(f"{text!r} is no number from {lowest} to {highest}")
        return value

    return parse
