"""One colour and one word for each meaning, on every dashboard."""

from collections.abc import Mapping

from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models import dashboard as model

# Each is readable as text on the dark theme and on the light one.
FINE = "green"
URGENT = "red"
WARNING = "orange"
GROWING = "#B58900"
LEVELLED_OFF = "blue"
BARELY_USED = "#A08A5F"
STOPPED = "#B5703A"
ORPHANED = "purple"
STALLED = "#D6569B"
UNUSED = "#4E93B8"
FREE = "#7F93A8"
UNKNOWN = "#8E8E8E"
SIMULATED = "#00A3A3"
PLAIN = "text"

NO_DATA = "No data"

# A text and its colour.
Word = tuple[str, str]
Words = Mapping[int | str, Word]

ENDED: Word = ("Ended", UNKNOWN)
NOT_KNOWN: Word = ("Unknown", UNKNOWN)
NOT_FOUND: Word = ("Not found", UNKNOWN)
OUT_OF_MEMORY: Word = ("Out of memory", URGENT)
NOT_GIVEN: Word = ("Not given to it", WARNING)
# The recorded `state` label.
STATES: Mapping[str, Word] = {
    "active": ("Active", FINE),
    "unknown": ("Activity unknown", UNKNOWN),
    "barely_used": ("Barely used", BARELY_USED),
    "unused": ("Unused", UNUSED),
    "idle": ("Idle", WARNING),
    "stopped": ("Stopped", STOPPED),
    "orphaned": ("Orphaned", ORPHANED),
    "stalled": ("Stalled", STALLED),
    "unattributed": ("Unattributed", GROWING),
    "free": ("Free", FREE),
}
WASTED = ("unused", "idle", "stopped", "orphaned", "stalled")


def value_map(words: Words) -> model.ValueMap:
    return model.ValueMap(
        {str(value): model.ValueMappingResult(*word) for value, word in words.items()}
    )


def band(start: float, end: float, word: Word) -> model.RangeMap:
    result = model.ValueMappingResult(*word)
    return model.RangeMap(model.DashboardRangeMapOptions(start, end, result))


def rewritten(pattern: str, text: str) -> model.RegexMap:
    """Replace a text that matches the whole pattern, or each match of a /pattern/g."""
    pattern = pattern if pattern.startswith("/") else f"^{pattern}$"
    return model.RegexMap(model.DashboardRegexMapOptions(pattern, model.ValueMappingResult(text)))


def missing_as(text: str) -> model.SpecialValueMap:
    return model.SpecialValueMap(
        model.DashboardSpecialValueMapOptions(
            model.SpecialValueMatch.NULL_AND_NAN, model.ValueMappingResult(text, UNKNOWN)
        )
    )


def fixed(colour: str) -> FieldColor:
    return FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def properties(settings: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    """Return the settings of a field override, without the empty ones."""
    return [model.DynamicConfigValue(name, value) for name, value in settings.items() if value]
