"""Builds PromQL selectors. Label values are quoted, so a user's text can't change a query."""

import json
import re
from collections.abc import Iterable


def select(metric: str, *matchers: str) -> str:
    """Return a selector. Empty matchers are left out."""
    return f"{metric}{{{', '.join(filter(None, matchers))}}}"


def narrowed(selector: str, *matchers: str) -> str:
    """Add matchers to a selector that `select` made."""
    metric, _, earlier = selector.removesuffix("}").partition("{")
    return select(metric, earlier, *matchers)


def equals(label: str, value: str) -> str:
    return f"{label}={_quoted(value)}"


def matches(label: str, pattern: str) -> str:
    return f"{label}=~{_quoted(pattern)}"


def one_of(label: str, values: Iterable[str]) -> str:
    return matches(label, "|".join(map(literal, sorted(set(values)))))


def none_of(label: str, values: Iterable[str]) -> str:
    return one_of(label, values).replace("=~", "!~", 1)


def literal(text: str) -> str:
    """Escape text for a regular expression. `re.escape` escapes more than Go's syntax allows."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _quoted(text: str) -> str:
    # An argument that is not UTF-8 reaches Python with surrogates, which can't be sent.
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    # PromQL takes the replacement character only as an escape.
    return json.dumps(text, ensure_ascii=False).replace("\ufffd", r"\ufffd")
