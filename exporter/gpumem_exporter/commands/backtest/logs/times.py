"""Reads the times in a log, however they are spelt."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser

from gpumem_exporter.model.times import YEAR_2200, parse_epoch

from ..records import AmbiguousInput

_HOUR, _DAY = 3600, 86400
_MAX_ELAPSED = 10**9  # a smaller number counts from the log's start, and a larger one from 1970
_NUMBER = re.compile(r"\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?")
_THOUSANDS_MARK = re.compile(r"[.,](?=\d{3}[.,])|[\s'](?=\d{3}\b)")
_SPREADSHEET_DAYS = re.compile(r"4\d{4}(?:[.,]\d+)?")  # 2009 to 2036
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_DIGITS_ONLY = re.compile(r"(20\d\d[01]\d[0-3]\d)[T_ -]?(\d\d)(\d\d)(\d\d)")
_TIME_OF_DAY = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?")
_YEAR_LAST = re.compile(r"(?<![\d:])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d\d)(?![\d:])")


class _Hour(NamedTuple):
    first: float  # when it began
    second: float  # later than `first` only for the hour that comes twice as summer time ends
    dateless: bool


class LogClock:
    """Reads the times of one log, in the order in which they were written."""

    def __init__(self, zone: tzinfo | None, date_order: str | None, start: float | None) -> None:
        self._zone, self._start = zone, start
        self._orders = {date_order} if date_order else {"dmy", "mdy", "ymd"}
        self._last_text: str | None = None
        self._counts_days: bool | None = None
        self._last = self._shift = self._elapsed = 0.0
        # dateutil is slow, so it reads each hour once, and the minutes and seconds are added.
        self._hour = lru_cache(maxsize=64)(self._read_hour)
        self.elapsed_unit = 1.0  # in seconds, for times that count from the log's start
        self.notes: set[str] = set()

    def after_start(self, seconds: float) -> float:
        if self._start is None:
            self.notes.add("times count from 1970, as no --start says when it began.")
        return (self._start or 0) + seconds

    def preview(self, texts: Iterable[str]) -> None:
        """Settle the order of day and month, if some date such as 13/02 tells it."""
        for match in filter(None, map(_YEAR_LAST.search, texts)):
            self._orders = set(self._readings(match)) or self._orders

    def read(self, text: str) -> float:
        """Return Unix seconds. Raises ValueError."""
        # The rows of one poll differ at most in their milliseconds.
        whole, _, fraction = text.rpartition(".")
        if whole[-3:-2] != ":" or not fraction.isdecimal():
            whole, fraction = text, ""
        if whole != self._last_text:
            self._last, self._last_text = self._read(whole.strip(" \t\n\ufeff[]")), whole
        return self._last + float("." + fraction) if fraction else self._last

    def _read(self, text: str) -> float:
        if ":" not in text:
            text = _THOUSANDS_MARK.sub("", text)
            if self._counts_days is None and _NUMBER.fullmatch(text):
                self._counts_days = bool(_SPREADSHEET_DAYS.fullmatch(text))  # else it's seconds
            if self._counts_days and _SPREADSHEET_DAYS.fullmatch(text):
                seconds = round(float(text.replace(",", ".")) * _DAY, 3)
                text = str(_SPREADSHEET_EPOCH + timedelta(seconds=seconds))
            elif digits := _DIGITS_ONLY.fullmatch(text):
                text = "{} {}:{}:{}".format(*digits.groups())
            elif _NUMBER.fullmatch(text):
                if (number := float(text.replace(",", "."))) >= _MAX_ELAPSED:
                    return parse_epoch(text)
                if re.fullmatch(r"\d+[.,]\d{3}", text) and 1 <= number < self._elapsed / 100:
                    raise AmbiguousInput(f"the time {text} may have a thousands mark. Remove those")
                self._elapsed = number
                return self.after_start(number * self.elapsed_unit)
        if not (match := _TIME_OF_DAY.search(text)):
            raise ValueError(text)
        hour = f"{text[: match.end(1)]}:00:00{text[match.end() :]}".replace("_", " ")
        start = self._hour(hour)
        time = start.first + int(match[2]) * 60 + float((match[3] or "0").replace(",", "."))
        back = self._last - time - self._shift
        if back < 60:
            return time + self._shift
        if start.second > start.first and back <= _HOUR:
            time += start.second - start.first
        elif start.dateless and back > 2 * _HOUR:
            self._shift += _DAY
        elif start.dateless:
            raise AmbiguousInput("its times have no date, and go backwards. Put its rows in order")
        elif _HOUR - 600 <= back <= _HOUR:
            self.notes.add("its times go back an hour. If summer time ended, give its --timezone.")
        return time + self._shift

    def _read_hour(self, text: str) -> _Hour:
        dated = _YEAR_LAST.sub(self._year_first, text)

        def parse(day: date) -> datetime:
            default = datetime(day.year, day.month, day.day)
            return parser.parse(dated, default=default, tzinfos=self._named_zone)

        try:
            # What the text leaves out shows as a difference between two defaults.
            when, other = parse(date(2000, 1, 1)), parse(date(2004, 3, 3))
            dateless = when.day != other.day
            if when != other and self._start is not None:
                when = parse(datetime.fromtimestamp(self._start, self._zone))
            elif when != other:
                cause = "its times have no full date"
                raise AmbiguousInput(f"{cause}. Say when the log began, as in --start 2026-01-31")
            when = when.replace(tzinfo=when.tzinfo or self._zone)
            if not 0 <= when.timestamp() < YEAR_2200:
                raise ValueError(text)
            return _Hour(when.timestamp(), when.replace(fold=1).timestamp(), dateless)
        except OverflowError as error:
            raise ValueError(text) from error

    def _named_zone(self, name: str | None, offset: int | None) -> tzinfo | None:
        """Return the zone of an offset. A name such as CST or IST is ignored: it has several."""
        return None if offset is None else timezone(timedelta(seconds=offset))

    def _year_first(self, match: re.Match[str]) -> str:
        readings = self._readings(match)
        if not readings:
            raise ValueError(match[0])
        self._orders = set(readings)
        if len(set(readings.values())) > 1:
            choices = " or ".join(f"{order} for {day:%d %B %Y}" for order, day in readings.items())
            raise AmbiguousInput(f"the date {match[0]} is ambiguous. Give --date-order {choices}")
        return readings.popitem()[1].isoformat()

    def _readings(self, match: re.Match[str]) -> dict[str, date]:
        """Return the date under each order of day, month and year that is still possible."""
        orders = {"dmy"} if match[2] == "." and len(self._orders) > 1 else self._orders
        found = {}
        for order in sorted(orders):
            parts = dict(zip(order, (match[1], match[3], match[4]), strict=True))
            with suppress(ValueError):
                if len(parts["y"]) > 1:
                    year = int(parts["y"]) + 2000 * (len(parts["y"]) == 2)
                    found[order] = date(year, int(parts["m"]), int(parts["d"]))
        return found
