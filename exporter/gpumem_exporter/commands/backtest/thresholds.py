"""Reads thresholds from a settings.rules.yaml, and from --set."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from gpumem_exporter.model.durations import parse_duration
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing import yamlfile
from gpumem_exporter.plumbing.packaged import ASSETS
from gpumem_exporter.plumbing.yamlfile import Value
from gpumem_exporter.prometheus.promql import literal

from .records import Labels

_PACKAGED = ASSETS / "alerts/settings.rules.yaml"
_RECORD = "fleet:gpumem_setting:value"
_OVERRIDE_RECORD = "owner:gpumem_setting:override"
_MATCHER = r'(\w+)\s*(=~?)\s*("(?:[^"\\]|\\.)*")'
_OVERRIDE = re.compile(
    r"(?P<value>[^{]+)\*\s*present_over_time\(\s*gpumem_owner_info"
    rf"\{{(?P<matchers>(?:\s*{_MATCHER}\s*,?)+)\s*\}}\[\w+\]\s*\)"
)
_BREADTH = {"namespace": 1, "account": 1, "partition": 2}  # any other label is narrower


class Override(NamedTuple):
    """A threshold for the owners whose labels match."""

    name: str
    value: float
    patterns: Labels  # a regular expression for each label
    match: str  # its rule's list of those labels

    @property
    def specificity(self) -> tuple[int, int]:
        return min(self.match.count(","), 3), -_BREADTH.get(self.match, 0)

    def is_for(self, labels: Mapping[str, str]) -> bool:
        return all(re.fullmatch(text, labels.get(label, "")) for label, text in self.patterns)


class Thresholds(NamedTuple):
    """The settings that the leak rules use, named as in alerts/settings.rules.yaml."""

    leak_page_seconds: float
    leak_warning_seconds: float
    leak_pages: float  # 0 turns every page into a ticket
    headroom_ratio: float
    overrides: tuple[Override, ...] = ()

    def for_owner(self, labels: Mapping[str, str]) -> "Thresholds":
        """Return a holder's thresholds, by the order of preference in alerts/policy.rules.yaml."""
        first_lines = {
            (each.name, each.match): each for each in self.overrides[::-1] if each.is_for(labels)
        }
        ranked = sorted(first_lines.values(), key=attrgetter("specificity", "value"))
        values: dict[str, Any] = {each.name: each.value for each in ranked}
        return self._replace(**values) if values else self


THRESHOLD_NAMES = tuple(name for name in Thresholds._fields if name != "overrides")


def load_thresholds(settings: Path | None, assignments: Iterable[str]) -> Thresholds:
    """Take each threshold from --set, or else from `settings`, or else from the packaged file.

    A value from --set is for every owner, so it also replaces that threshold's overrides.
    """
    values: dict[str, float] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if (name := name.strip().lower()) not in THRESHOLD_NAMES:
            known = ", ".join(THRESHOLD_NAMES)
            raise UsageError(f"--set {assignment!r}: the names are {known}")
        try:
            values[name] = _value(name, text)
        except ValueError as error:
            raise UsageError(f"--set {error}") from None
    overrides = _read_overrides(settings, THRESHOLD_NAMES - values.keys()) if settings else ()
    for file in filter(None, (settings, _PACKAGED)):
        values |= _read(file, THRESHOLD_NAMES - values.keys())
    return Thresholds(**values, overrides=overrides)


def _rules(file: Path, record: str) -> list[Value]:
    """Return the rules that record this name."""
    top = yamlfile.load(file)
    groups = (top["spec"] or top)["groups"]  # the chart's PrometheusRule has them under `spec`
    rules = [rule for group in groups.items() for rule in group["rules"].items()]
    return [rule for rule in rules if rule["record"].text() == record and rule["expr"]]


def _read(file: Path, wanted: Collection[str]) -> dict[str, float]:
    if not (rules := _rules(file, _RECORD)):
        raise UsageError(f"{file}: no rule records {_RECORD}, as settings.rules.yaml does")
    values = {}
    for rule in rules:
        if (name := rule["labels"]["name"].text()) in values:
            rule["labels"]["name"].fail(f"{name} is set twice")
        if name in wanted:
            try:
                values[name] = _value(name, rule["expr"].text())
            except ValueError as error:
                rule["expr"].fail(f"{error}. Give its value with --set {name}=VALUE")
    return values


def _read_overrides(file: Path, wanted: Collection[str]) -> tuple[Override, ...]:
    overrides, known = [], [rule["labels"]["name"].text() for rule in _rules(_PACKAGED, _RECORD)]
    for rule in _rules(file, _OVERRIDE_RECORD):
        if (name := rule["labels"]["name"].text()) not in known:
            rule["labels"]["name"].fail(f"{name!r} is no threshold. They are {', '.join(known)}")
        if name in wanted:
            lines = re.split(r"(?<=\))\s*\bor\b", re.sub(r"#.*", "", rule["expr"].text()))
            match = rule["labels"]["match"].text() if rule["labels"]["match"] else ""
            try:
                overrides += [_override(name, match, line) for line in lines]
            except (ValueError, re.error) as error:
                rule["expr"].fail(f"{error}. Give one value for all with --set {name}=VALUE")
    return tuple(overrides)


def _override(name: str, match: str, line: str) -> Override:
    if not (found := _OVERRIDE.fullmatch(line.strip())):
        form = 'VALUE * present_over_time(gpumem_owner_info{LABEL="TEXT"}[1h])'
        raise ValueError(f"{name}: an override must have the form {form}")
    if "vector" in found["value"]:
        raise ValueError(f"{name}: an override with vector() matches nobody, so write a number")
    patterns = []
    for label, operator, quoted in re.findall(_MATCHER, found["matchers"]):
        text = json.loads(quoted)
        patterns.append((label, re.compile(text).pattern if operator == "=~" else literal(text)))
    labels = sorted({label for label, _ in patterns})
    if sorted(match.split(",")) != labels:
        raise ValueError(f'{name}: for this selector, `match` must be "{",".join(labels)}"')
    return Override(name, _value(name, found["value"]), tuple(patterns), match)


def _value(name: str, text: str) -> float:
    """Read a number, a duration or a product such as 8 * 1024^3, with or without vector()."""
    product = re.sub(r"^vector\((.*)\)$", r"\1", re.sub(r"#.*|\s", "", text).lower())
    value = 1.0
    try:
        for operator, factor in re.findall(r"([*/])([^*/]*)", f"*{product}"):
            base, _, power = factor.partition("^")
            number = float(base) if (seconds := parse_duration(base)) is None else seconds
            value *= math.pow(number, float(power or 1) * (1 if operator == "*" else -1))
    except (ValueError, OverflowError):
        cause = f"{text.strip()[:80]!r} is not a number or a product, such as 2 * 3600"
        raise ValueError(f"{name}: {cause}") from None
    highest = math.inf if name.endswith("_seconds") else 1
    if not 0 <= value <= highest or math.isinf(value):
        allowed = "from 0 to 1" if highest == 1 else "0 or more"
        raise ValueError(f"{name}: must be {allowed}, found {value:g}")
    return value
