"""Checks the text of an INTERVAL or a TIME, which Spark casts. A cast that fails would stop the query."""

import re
from decimal import Decimal

from pyspark.sql import types

_MONTHS = {"year": 12, "month": 1}
_MICROSECONDS = {"day": 86_400_000_000, "hour": 3_600_000_000, "minute": 60_000_000, "second": 1_000_000}
_MOST_MONTHS, _MOST_DAYS, _MOST_MICROSECONDS = (1 << 31) - 1, (1 << 31) - 1, (1 << 63) - 1
# Each unit but an interval's first has this separator before it, and stays below this bound.
_LATER_UNITS = {"month": ("-", 12), "hour": (" ", 24), "minute": (":", 60), "second": (":", 60)}

_FLAGS = re.ASCII | re.IGNORECASE
_TIME = re.compile(r"T?(\d\d?):(\d\d?)(?::(\d\d?)(?:\.(\d*))?)?(?:\s*([AP])M)?", _FLAGS)
_TERM = re.compile(r"([+-]?)\s*(\d{1,19}(?:\.\d{0,9})?|\.\d{1,9})\s+([a-z]+?)s?(?:\s+|\Z)", _FLAGS)
# An INTERVAL without units of its own keeps months, days and microseconds apart.
_CALENDAR_PARTS = (
    (_MONTHS, _MOST_MONTHS),
    ({"week": 7, "day": 1}, _MOST_DAYS),
    ({**_MICROSECONDS, "day": 0, "millisecond": 1000, "microsecond": 1}, _MOST_MICROSECONDS),
)


def time_of_day(text: str) -> str:
    """Return a time such as `7:25 PM` as `19:25:00.000000000`. Raises ValueError."""
    if not (found := _TIME.fullmatch(text)):
        raise ValueError
    hour, minute, second = (int(part or 0) for part in found.group(1, 2, 3))
    if found[5]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if found[5] in "Pp" else 0)
    if hour > 23 or minute > 59 or second > 59:
        raise ValueError
    return f"{hour:02}:{minute:02}:{second:02}.{(found[4] or '')[:9]:0<9}"


class UnitInterval:
    """Checks an interval of a type with units, such as `1 02:03` or `INTERVAL '1 02:03' DAY TO MINUTE`."""

    def __init__(self, kind: types.YearMonthIntervalType | types.DayTimeIntervalType) -> None:
        of_months = isinstance(kind, types.YearMonthIntervalType)
        self._sizes, self._most = (
            (_MONTHS, _MOST_MONTHS) if of_months else (_MICROSECONDS, _MOST_MICROSECONDS)
        )
        first, *later = self._units = list(self._sizes)[kind.startField : kind.endField + 1]
        digits = len(str(self._most // self._sizes[first]))
        later_digits = r"\d{1,10}" if of_months else r"\d\d?"
        body = rf"[+-]?(?P<{first}>\d{{1,{digits}}})"
        body += "".join(f"{_LATER_UNITS[unit][0]}(?P<{unit}>{later_digits})" for unit in later)
        body += r"(?P<fraction>\.\d{1,9})?" if self._units[-1] == "second" else ""
        name = rf"{first}\s+TO\s+{later[-1]}" if later else first
        self._form = re.compile(rf"(INTERVAL\s+[+-]?')?{body}(?(1)'\s+{name})", _FLAGS)

    def __call__(self, text: str) -> str:
        """Return the text. Raises ValueError."""
        if not (found := self._form.fullmatch(text)):
            raise ValueError
        total = sum(int(found[unit]) * self._sizes[unit] for unit in self._units)
        total += int(Decimal(found.groupdict().get("fraction") or 0) * _MICROSECONDS["second"])
        if total > self._most or any(int(found[unit]) >= _LATER_UNITS[unit][1] for unit in self._units[1:]):
            raise ValueError
        return text


def calendar_interval(text: str) -> str:
    """Return a text such as `interval 1 day -2.5 seconds` in fixed units. Raises ValueError."""
    position = found.end() if (found := re.match(r"interval\s+", text, _FLAGS)) else 0
    terms: list[tuple[Decimal, str]] = []
    while position < len(text) or not terms:
        if not (term := _TERM.match(text, position)):
            raise ValueError
        unit, position = term[3].lower(), term.end()
        if not any(unit in sizes for sizes, _ in _CALENDAR_PARTS) or ("." in term[2] and unit != "second"):
            raise ValueError
        terms.append((Decimal(term[1] + term[2]), unit))
    totals = [sum(int(count * sizes.get(unit, 0)) for count, unit in terms) for sizes, _ in _CALENDAR_PARTS]
    if any(abs(total) > most for total, (_, most) in zip(totals, _CALENDAR_PARTS, strict=True)):
        raise ValueError
    return "{} months {} days {} microseconds".format(*totals)
