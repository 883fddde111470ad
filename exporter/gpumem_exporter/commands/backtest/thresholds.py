"""Reads thresholds from a settings.rules.yaml, and from --set."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from gpumem_exporter.model.durations import parse_duration
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.plumbing import yamlfile
from gpumem_exporter.plumbing.packaged import ASSETS
from gpumem_exporter.plumbing.yamlfile import Value

from .records import THRESHOLD_NAMES, Override, Thresholds

_RECORD = "fleet:gpumem_setting:value"
_OVERRIDE_RECORD = "owner:gpumem_setting:override"
_MATCHER = r'(\w+)\s*(=~?)\s*("(?:[^"\\]|\\.)*")'
_OVERRIDE = re.compile(
    r"(?P<value>[^{]+)\*\s*present_over_time\(\s*gpumem_owner_info"
    rf"\{{(?P<matchers>(?:\s*{_MATCHER}\s*,?)+)\s*\}}\[\w+\]\s*\)"
)
_BREADTH = {"namespace": 1, "account": 1, "partition": 2}  # any other label is narrower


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
    for file in filter(None, (settings, ASSETS / "alerts/settings.rules.yaml")):
        values |= _read(file, THRESHOLD_NAMES - values.keys())
    return Thresholds(**values, overrides=overrides)


def _rules(file: Path, record: str) -> Iterator[tuple[dict[str, Value], Value]]:
    """Yield the labels and the expression of each rule that records this name."""
    top = yamlfile.load(file).entries(fold_case=True)
    top = top["spec"].entries() if "spec" in top else top  # the chart's PrometheusRule
    for group in top["groups"].items() if "groups" in top else ():
        rules = group.entries(fold_case=True).get("rules")
        for rule in rules.items() if rules else ():
            keys = rule.entries(fold_case=True)
            if keys.keys() >= {"record", "labels", "expr"} and keys["record"].text() == record:
                yield keys["labels"].entries(fold_case=True), keys["expr"]


def _read(file: Path, wanted: Collection[str]) -> dict[str, float]:
    if not (rules := list(_rules(file, _RECORD))):
        raise UsageError(f"{file}: no rule records {_RECORD}, as settings.rules.yaml does")
    values = {}
    for labels, expression in rules:
        if (label := labels.get("name")) and (name := label.text()) in wanted:
            if name in values:
                label.fail(f"{name} is set twice")
            try:
                values[name] = _value(name, expression.text())
            except ValueError as error:
                expression.fail(f"{error}. Give its value with --set {name}=VALUE")
    return values


def _read_overrides(file: Path, wanted: Collection[str]) -> tuple[Override, ...]:
    """Return the overrides in the order in which alerts/policy.rules.yaml prefers them."""
    ranked = []
    for labels, expression in _rules(file, _OVERRIDE_RECORD):
        if (label := labels.get("name")) and (name := label.text()) in wanted:
            match = labels["match"].text() if "match" in labels else ""
            rank = min(match.count(","), 3), -_BREADTH.get(match, 0)
            try:
                lines = re.split(r"(?<=\))\s*\bor\b", re.sub(r"#.*", "", expression.text()))
                ranked += [(rank, _override(name, line)) for line in lines]
            except (ValueError, re.error) as error:
                expression.fail(f"{error}. Give one value for all with --set {name}=VALUE")
    ranked.sort(key=lambda each: each[0], reverse=True)
    return tuple(override for _, override in ranked)


def _override(name: str, line: str) -> Override:
    if not (found := _OVERRIDE.fullmatch(line.strip())):
        form = 'VALUE * present_over_time(gpumem_owner_info{LABEL="TEXT"}[1h])'
        raise ValueError(f"{name}: an override must have the form {form}")
    patterns = []
    for label, operator, quoted in re.findall(_MATCHER, found["matchers"]):
        text = json.loads(quoted)
        patterns.append((label, re.compile(text).pattern if operator == "=~" else re.escape(text)))
    return Override(name, _value(name, found["value"]), tuple(patterns))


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
