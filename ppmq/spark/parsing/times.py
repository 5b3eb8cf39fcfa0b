"""Reads the times in payloads, and suggests a `Formats` entry for those that are ambiguous."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from zoneinfo import ZoneInfo

from ppmq.config.pipelines import EPOCH_UNITS, SYSLOG

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_NUMBER = re.compile(r"-?\d{1,24}(\.\d{1,24})?([eE][+-]?\d\d?)?", re.ASCII)
_ISO = re.compile(
    r"(\d{4})-(\d\d?)-(\d\d?)(?:[T ](\d\d?)(?::(\d\d?)(?::(\d\d?)(?:[.,](\d*))?)?)? ?(\S+)?)?", re.ASCII
)
_ACCESS_LOG = re.compile(r"(\d\d)/(\w{3})/(\d{4}):(\d\d):(\d\d):(\d\d) ([+-]\d{4})", re.ASCII)
_SYSLOG = re.compile(r"(\w{3}) {1,2}(\d\d?) (\d\d):(\d\d):(\d\d)(?:\.(\d+))?", re.ASCII)
_OFFSET = re.compile(r"(?:UTC?|GMT)?([+-])(\d\d?)(?::?(\d\d)(?::?(\d\d))?)?", re.ASCII)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_MOST_SECONDS = 10**11  # As milliseconds this is in 1973, so a larger number is likely to be of those.
# These digits are more likely a year, a month, a date or a time of day than seconds since 1970.
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_CALENDAR_DIGITS = re.compile(rf"{_YEAR}({_MONTH}{_DAY}?)?|({_DAY}{_MONTH}|{_MONTH}{_DAY}){_YEAR}|0\d+")
_LONGEST_LEAP_CYCLE = 8
# A time without a year, or without a day, may be this far past the hour in which it was published.
_YEAR_SLACK, _DAY_SLACK = timedelta(days=2), timedelta(hours=2)

_DATES = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y")
_CLOCKS = ("%H:%M:%S", "%H:%M:%S.%f", "%H:%M")
_USUAL_PATTERNS = (
    *("%Y%m%d", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%S%z", "%d/%b/%Y:%H:%M:%S"),
    *("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S.%f %Y", "%a, %d %b %Y %H:%M:%S %z"),
    *("%a, %d %b %Y %H:%M:%S %Z", *_DATES, *_CLOCKS),
    *(f"{date} {clock}" for date in _DATES for clock in _CLOCKS),
)
_DIRECTIVE_SHAPES = {"Y": _YEAR, "f": r"\d+", "z": r"\S+"} | dict.fromkeys("abZ", r"\w{3}")


def _shape(pattern: str) -> re.Pattern[str]:
    """Return a quick test of whether `strptime`, which is slow, could take a text."""
    two_digits = r"\d\d" if pattern.startswith("%Y%m") else r" ?\d\d?"
    return re.compile(re.sub("%(.)", lambda found: _DIRECTIVE_SHAPES.get(found[1], two_digits), pattern))


_SHAPES = {pattern: _shape(pattern) for pattern in _USUAL_PATTERNS}


def find_zone(name: str) -> tzinfo:
    """Return the zone of a name such as Europe/Berlin, Z or +01:00. Raises ValueError."""
    if name in ("Z", "z", "UT", "UTC", "GMT"):
        return UTC
    if offset := _OFFSET.fullmatch(name):
        hours, minutes, seconds = (int(part or 0) for part in offset.groups()[1:])
        span = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        return timezone(-span if offset[1] == "-" else span)
    try:
        return ZoneInfo(name)
    except (KeyError, OSError):
        raise ValueError(name) from None


def read_time(text: str, format: str | None, zone: tzinfo, published_hour: str) -> datetime:
    """Return the time in the zone that the text names, or else in `zone`. Raises ValueError.

    A time that lacks its year or day takes it from `published_hour`, such as 2030-01-02T03. That is stored
    with the message, so a replay gives the same time.
    """
    text = text.strip()
    try:
        if format is not None and "%" in format:
            return _by_pattern(text, format, zone, published_hour)
        if _NUMBER.fullmatch(text):
            return _from_unix(text, format).astimezone(zone)
        if format == SYSLOG and (found := _SYSLOG.fullmatch(text)):
            return _from_syslog(found, zone, published_hour)
        return _self_describing(text, zone)
    except OverflowError:
        raise ValueError(text) from None


def unix_us(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def formats_for(text: str) -> list[str]:
    """Return the entries of `Formats` that would read this text as a likely time."""
    text = text.strip()
    if _SYSLOG.fullmatch(text):
        return [SYSLOG]
    found = []
    for pattern, shape in _SHAPES.items():
        if shape.fullmatch(text):
            with suppress(ValueError):
                datetime.strptime(text, pattern)
                found.append(pattern)
    if not found and _NUMBER.fullmatch(text):
        number = abs(Decimal(text))
        found += [name for name, unit in EPOCH_UNITS.items() if number < _MOST_SECONDS * unit][:1]
    return found


def _from_unix(text: str, format: str | None) -> datetime:
    number = Decimal(text)
    if format not in EPOCH_UNITS and (not 0 <= number < _MOST_SECONDS or _CALENDAR_DIGITS.fullmatch(text)):
        raise ValueError(text)
    return _EPOCH + timedelta(microseconds=int(number * 1_000_000 / EPOCH_UNITS.get(format or "", 1)))


def _self_describing(text: str, zone: tzinfo) -> datetime:
    if found := _ISO.fullmatch(text):
        try:
            time = datetime.fromisoformat(text)
        except ValueError:
            year, month, day, hour, minute, second = (int(part or 0) for part in found.groups()[:6])
            named = find_zone(found[8]) if found[8] else None
            time = datetime(year, month, day, hour, minute, second, _microseconds(found[7]), named)
        return time if time.tzinfo else time.replace(tzinfo=zone)
    if found := _ACCESS_LOG.fullmatch(text):
        day, year, hour, minute, second = map(int, found.group(1, 3, 4, 5, 6))
        return datetime(year, _month(found[2]), day, hour, minute, second, 0, find_zone(found[7]))
    raise ValueError(text)


def _from_syslog(found: re.Match[str], zone: tzinfo, published_hour: str) -> datetime:
    month, (day, hour, minute, second) = _month(found[1]), map(int, found.group(2, 3, 4, 5))
    latest = _published(published_hour, zone) + _YEAR_SLACK
    for year in _years_back(latest):
        with suppress(ValueError):
            time = datetime(year, month, day, hour, minute, second, _microseconds(found[6]), zone)
            if time <= latest:
                return time
    raise ValueError(found[0])


def _by_pattern(text: str, pattern: str, zone: tzinfo, published_hour: str) -> datetime:
    directives = set(re.findall("%(.)", pattern))
    if "Z" in directives and "z" not in directives:
        # strptime takes this host's names for zones too, and then ignores the name.
        if not re.search("UTC|GMT", text):
            raise ValueError(text)
        zone = UTC

    def read(text: str, pattern: str) -> datetime:
        time = datetime.strptime(text, pattern)
        return time if time.tzinfo else time.replace(tzinfo=zone)

    if not directives.isdisjoint("YyGcx"):
        return read(text, pattern)
    if directives.isdisjoint("mbBdj"):
        clock = read(text, pattern).timetz()
        latest = _published(published_hour, clock.tzinfo or zone) + _DAY_SLACK
        time = datetime.combine(latest.date(), clock)
        return time if time <= latest else time - timedelta(days=1)
    latest = _published(published_hour, zone) + _YEAR_SLACK
    for year in _years_back(latest):
        with suppress(ValueError):
            if (time := read(f"{year} {text}", f"%Y {pattern}")) <= latest:
                return time
    raise ValueError(text)


def _published(hour: str, zone: tzinfo) -> datetime:
    return datetime.fromisoformat(f"{hour}:00Z").astimezone(zone)


def _years_back(latest: datetime) -> range:
    return range(latest.year, latest.year - _LONGEST_LEAP_CYCLE - 1, -1)


def _month(name: str) -> int:
    return _MONTHS.index(name.lower()) + 1


def _microseconds(fraction: str | None) -> int:
    return int(fraction[:6].ljust(6, "0")) if fraction else 0
