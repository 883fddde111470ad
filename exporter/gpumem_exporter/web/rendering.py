"""Keeps rendering cheap: requests share one rendering, and unchanged metrics are encoded once."""

import threading
from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpumem_exporter.model.snapshot import Snapshot

_MAX_CACHED_SERIES = 20_000  # beyond this, the cache's memory costs more than the time it saves


class SharedRenderer:
    """Renders one response at a time, since that takes several times its size in memory.

    All requests that wait for the same format get one body, made from the newest snapshot among
    them. So any number of other requests delays a scrape by only a few renderings.
    """

    def __init__(self) -> None:
        self._counting, self._rendering = threading.Lock(), threading.Lock()
        self._newest: tuple[int, Snapshot] | None = None  # with the number of its request
        self._requests = self._waiting = 0
        self._rendered: dict[Hashable, tuple[int, bytes]] = {}

    def get(self, snapshot: Snapshot, form: Hashable, render: Callable[[Snapshot], bytes]) -> bytes:
        with self._counting:
            self._waiting += 1
            self._requests = request = self._requests + 1
            self._newest = (request, snapshot)
        del snapshot  # otherwise each waiting request would keep its own snapshot in memory
        with self._rendering:
            try:
                number, body = self._rendered.get(form, (0, b""))
                if number < request:
                    number, newest = self._newest
                    self._rendered[form] = (number, body := render(newest))
                return body
            finally:
                with self._counting:
                    self._waiting -= 1
                    if not self._waiting:
                        self._rendered = {}


class _Families(NamedTuple):
    """A list of metric families as a collector, which is what prometheus_client encodes."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class ReusingEncoder:
    """Encodes only the series that have changed since the last scrape.

    Most series rarely change, and escaping their labels is the largest part of a scrape's work.
    """

    def __init__(self) -> None:
        # Replaced whole and never changed, so that scrapes can run concurrently.
        self._last: dict[tuple[str, str, str], tuple[Metric, bytes]] = {}

    def encode(self, encode: Callable[[Any], bytes], content_type: str, source: Collector) -> bytes:
        """Return the same as `encode(source)`, for one of prometheus_client's text formats."""
        ending = encode(_Families([]))  # "# EOF" in OpenMetrics
        last, parts = self._last, {}
        for family in source.collect():
            key = (content_type, family.name, family.type)
            before, text = last.get(key, (None, b""))
            if family is not before and family != before:
                text = _encode_changes(encode, ending, family, before, text)
            parts[key] = (family, text)
        series = sum(len(family.samples) for family, _ in parts.values())
        self._last = parts if series <= _MAX_CACHED_SERIES else {}
        return b"".join(text for _, text in parts.values()) + ending


def _encode_changes(
    encode: Callable[[Any], bytes],
    ending: bytes,
    family: Metric,
    before: Metric | None,
    text_before: bytes,
) -> bytes:
    """Return a family's text, by encoding only its changed samples where that is possible.

    If all samples have one name, the text ends in one line for each. So a negative index finds both
    a sample and its line, however many comment lines come first.
    """
    names = {sample.name for sample in family.samples}
    if not before or len(before.samples) != len(family.samples) or len(names) != 1:
        return encode(_Families([family])).removesuffix(ending)
    first = -len(family.samples)
    changed = [at for at in range(first, 0) if family.samples[at] != before.samples[at]]
    changes = copy(family)
    changes.samples = [family.samples[at] for at in changed]
    new_lines = encode(_Families([changes])).removesuffix(ending).split(b"\n")[:-1]
    lines = text_before.split(b"\n")[:-1]
    for at in reversed(changed):
        lines[at] = new_lines.pop()
    return b"\n".join([*new_lines, *lines[first:], b""])
