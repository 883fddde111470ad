"""Label matchers in which a user's text stays text."""

import json
import re
from collections.abc import Iterable


def equals(label: str, value: str) -> str:
    return f"{label}={_quoted(value)}"


def matches(label: str, pattern: str) -> str:
    return f"{label}=~{_quoted(pattern)}"


def one_of(label: str, values: Iterable[str]) -> str:
    return matches(label, "|".join(map(literal, sorted(set(values)))))


def none_of(label: str, values: Iterable[str]) -> str:
    return one_of(label, values).replace("=~", "!~", 1)


def literal(text: str) -> str:
    """As a regular expression. `re.escape` also escapes characters that Go's syntax must not."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _quoted(text: str) -> str:
    # An argument that is not UTF-8 reaches Python with surrogates, which can't be sent.
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    # PromQL takes the replacement character only as an escape.
    return json.dumps(text, ensure_ascii=False).replace("\ufffd", r"\ufffd")
