"""Periods of time."""

from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    """A period of time, in Unix seconds."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def overlap(self, other: "Span") -> "Span | None":
        both = Span(max(self.start, other.start), min(self.end, other.end))
        return both if both.seconds >= 0 else None

    def last(self, seconds: float) -> "Span":
        return Span(max(self.start, self.end - seconds), self.end)

    def hull(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.end, other.end))


def joined(spans: list[Span], within: float = 0) -> list[Span]:
    """Sort spans, and merge those that overlap or are at most `within` seconds apart."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and span.start <= result[-1].end + within:
            result[-1] = result[-1].hull(span)
        else:
            result.append(span)
    return result


def gaps_between(spans: list[Span], whole: Span) -> list[Span]:
    """Return the parts of `whole` outside `spans`, which must be sorted and must not overlap."""
    inside = [both for span in spans if (both := span.overlap(whole))]
    edges = [Span(whole.start, whole.start), *inside, Span(whole.end, whole.end)]
    return [Span(before.end, after.start) for before, after in pairwise(edges)]


class Window(NamedTuple):
    """What a query gave for one series, in one part of a span."""

    span: Span
    value: float
