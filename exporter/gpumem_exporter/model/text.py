"""Makes text from outside, such as process names and error messages, safe to show."""

import re

MAX_LABEL_LENGTH = 256

_URL_OR_PATH = re.compile(
    r"""(?P<scheme>\w+://) (?:\S*@)? (?P<host>[^\s/?]*) (?:[/?]\S*[^\s:;,.])?
      | (?<![\w./~-]) (?!/(?:dev|proc|sys)/)
        (?: [~.]*/ | (?=[\w./-]*/[\w-]*\.\w) )     # absolute, or relative and with a suffix
        (?: (?:(?![:;,]\s|\s[(/])[^/'"\n])*/ )*    # folders, whose names may have spaces
        (?P<last>[\w.@+-]*\w)?""",
    re.VERBOSE,
)


def printable(text: str) -> str:
    """Replace control and formatting characters, which could steer a terminal or split a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def label_value(text: str) -> str:
    return printable(text[:MAX_LABEL_LENGTH])


def without_folders(message: str) -> str:
    """Reduce each path in a message to its file's name, and each URL to its host.

    The kernel's paths, under /dev, /proc and /sys, are the same everywhere and stay.
    """

    def shorten(match: re.Match[str]) -> str:
        if match["scheme"]:
            return match["scheme"] + match["host"]
        last = match["last"] or ""
        return last if "." in last.lstrip(".") else "..."  # without a suffix, it may be a folder

    return _URL_OR_PATH.sub(shorten, message)
