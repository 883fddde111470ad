"""Times and zones as people write them in flags."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from .durations import parse_duration
from .errors import UsageError

YEAR_2200 = 7_258_118_400
_ZONE_NAME = re.compile(r"(?<=\d) ?([A-Za-z]{3,5})$")  # as in "08:00 CET", which reports print
_TIME_OF_DAY = re.compile(r"(?:(today|yesterday) +)?(\d{1,2}):(\d\d)(?::(\d\d))?")


def find_zone(name: str | None) -> tzinfo | None:
    """Return the zone that --timezone names. None stands for the local zone."""
    if name is None or name.upper() == "UTC":
        return UTC if name else None
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise UsageError(f"--timezone: {name!r} is no zone's name, such as Europe/Paris") from None


def flag_time(flag: str, text: str, now: float, zone: tzinfo | None) -> float:
    """Return Unix seconds, from a date, a time of day, Unix seconds, or how long ago it was."""
    text = text.strip()
    ago = (
        0
        if text.lower() == "now"
        else parse_duration(text.removeprefix("now-").removesuffix(" ago"))
    )
    if ago is not None:
        return max(0, now - ago)
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d{9,}(\.\d+)?", text):
            return parse_epoch(text)
        clock_text, zone_name = _ZONE_NAME.sub("", text), _ZONE_NAME.search(text)
        name = zone_name[1].upper() if zone_name else ""
        zone = UTC if name in ("UTC", "GMT") else zone
        if clock := _TIME_OF_DAY.fullmatch(clock_text.lower()):
            when = _time_of_day(clock, now, zone)
        else:
            when = datetime.fromisoformat(
                re.sub(r" (?=[-+]\d+$)", "", clock_text).replace("/", "-")
            )
        # When summer time ends, an hour comes twice, and the zone's name tells which is meant.
        for fold in (0, 1):
            seconds = when.replace(tzinfo=when.tzinfo or zone, fold=fold).timestamp()
            in_use = datetime.fromtimestamp(seconds, UTC).astimezone(zone).tzname() or ""
            if name in ("", "GMT", in_use.upper()):
                return seconds
        raise UsageError(
            f"{flag}: the time zone in use is {in_use} then, not {name}. Give --timezone"
        )
    raise UsageError(f"{flag}: {text!r} is not like 14d, 08:00, 2026-01-31 or '2026-01-31 08:00'")


def _time_of_day(clock: re.Match[str], now: float, zone: tzinfo | None) -> datetime:
    """Return a time of day with its date. Without a day, take its latest occurrence."""
    day, hour, minute, second = clock.groups("0")
    today = datetime.fromtimestamp(now, zone)
    when = today.replace(hour=int(hour), minute=int(minute), second=int(second), microsecond=0)
    is_yesterday = day == "yesterday" or (day != "today" and when > today)
    return when - timedelta(days=is_yesterday)


def parse_epoch(text: str) -> float:
    """Return Unix seconds, from a count of seconds, milli-, micro- or nanoseconds."""
    number = float(text.replace(",", "."))
    for per_second in (1, 1e3, 1e6, 1e9):
        if number < YEAR_2200 * per_second:
            return number / per_second
    raise ValueError(text)
