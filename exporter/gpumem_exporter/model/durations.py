"""Durations as Prometheus spells them. Every command loads this, so it imports little."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800, "y": 31536000}
DURATION = r"(\d+(?:\.\d+)?)(ms|[smhdwy])"


def parse_duration(text: str) -> float | None:
    """Return the seconds in a duration such as 90s, 1h30m or 14d, or None for other text."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{DURATION})+", text):
        return None
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(DURATION, text))
