"""Users choose process names, job names and annotations. This makes them inert text."""

MAX_LABEL_LENGTH = 256


def printable(text: str) -> str:
    """Replace what could steer a terminal or split a line: control and formatting characters."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def label_value(text: str) -> str:
    return printable(text[:MAX_LABEL_LENGTH])
