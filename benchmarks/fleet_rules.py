"""The rules that the fleet runs, how far back they search, and what they record."""

import re
from collections import defaultdict
from typing import Any

from benchmarks.fleet_model import Series
from tests.alerts.promtool import Evaluated, groups, row
from tests.support.tools import seconds_in

GROUPS: list[dict[str, Any]] = groups()
# A fifth of the fleet has thresholds of its own.
GROUPS[0]["rules"] += [
    {
        "record": "owner:gpumem_setting:override",
        "labels": {"name": name, "match": "namespace"},
        "expr": f'{value} * present_over_time(gpumem_owner_info{{namespace="team-4"}}[1h])',
    }
    for name, value in {"leak_pages": 0, "idle_bytes": 4 * 2**30}.items()
]
RULES = [rule for group in GROUPS for rule in group["rules"]]

_LOOKBACK_DELTA_MINUTES = 5
_LONGEST_MINUTES = 120  # one rule searches a week, for the exporters that are down: none is
_SELECTOR = r"([\w:]*gpumem[\w:]*|\bup\b)(?:\{[^}]*\})?(?:\[(\w+)\])?(?: offset (\w+))?"


def look_back_minutes() -> dict[str, int]:
    """Return how far back each metric is searched: as far as any query with it looks."""
    depths: dict[str, int] = {}
    for rule in RULES:
        for query in (rule["expr"], *rule.get("annotations", {}).values()):
            found = re.findall(_SELECTOR, query)
            deepest = max((seconds_in(span + offset) // 60 for _, span, offset in found), default=0)
            deepest = min(deepest, _LONGEST_MINUTES) + _LOOKBACK_DELTA_MINUTES
            for name, _, _ in found:
                depths[name] = max(depths.get(name, 0), deepest)
    return depths


def recorded(inputs: Series, minutes: range) -> Series:
    """Run the rules minute by minute."""
    read, rows = look_back_minutes(), []
    for pairs, values in inputs.items():
        labels = dict(pairs)
        if (name := labels.pop("__name__")) in read:
            rows.append(row(name, labels, values, minutes))
    evaluated = Evaluated(rows, len(minutes) - 1, GROUPS, kept=".+:.+")
    series: Series = defaultdict(dict)
    for name in {rule["record"] for rule in RULES if "record" in rule}:
        for minute, labels, value in evaluated.samples(name):
            series[tuple(sorted({"__name__": name, **labels}.items()))][minutes[minute]] = value
    return series
