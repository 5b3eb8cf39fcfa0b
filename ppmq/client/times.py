"""These functions check a program's durations and instants, and convert them to and from the wire's text."""

import math
from datetime import datetime, timedelta

from ppmq.protocol import frames
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.times import format_instant, parse_duration_ns

Duration = float | timedelta | str  # A number is in seconds, and a text is written like "1h30m".


def seconds(duration: Duration) -> float:
    if isinstance(duration, str):
        try:
            return parse_duration_ns(duration) / 1e9
        except ValueError as error:
            raise Refused(Code.INVALID, str(error)) from None
    span = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(span, int | float) or not 0 <= span < math.inf:
        raise Refused(Code.INVALID, f"{quoted(duration)} is not a duration; give seconds, from 0 up")
    return span


def wait_seconds(timeout: Duration | None) -> float | None:
    """Return a timeout in seconds. A number is not checked, as what is left of a deadline may be below 0."""
    return seconds(timeout) if isinstance(timeout, str | timedelta) else timeout


def duration_text(duration: Duration | None) -> str | None:
    return None if duration is None else f"{seconds(duration):.6f}".rstrip("0").rstrip(".") + "s"


def instant_text(name: str, instant: datetime | None) -> str:
    if not (isinstance(instant, datetime) and instant.tzinfo):
        raise Refused(Code.INVALID, f"{name} must be a datetime with a time zone, such as datetime.now(UTC)")
    return format_instant(max(0, min(round(instant.timestamp() * 1e6) * 1000, 1 << 63)))


def instant_of(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text and text != frames.NEVER else None
