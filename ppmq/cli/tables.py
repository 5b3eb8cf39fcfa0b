"""These functions format tables and quantities for a terminal."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime

import click
from rich.cells import cell_len

from ppmq.cli.options import printable


class Figure(str):
    """A table aligns this text like a number."""


class Alarming(str):
    """A table highlights this text."""


Row = Sequence[str | int]


def table(heads: Sequence[str], rows: Sequence[Row]) -> str:
    """Format a table. A row is one line and is never cut, so that grep can read it."""
    if not rows:
        return ""
    columns = []
    for head, *cells in zip(heads, *rows, strict=True):
        texts = [head.upper(), *(f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in cells)]
        width, numeric = max(map(cell_len, texts)), any(isinstance(cell, int | Figure) for cell in cells)
        column = []
        for cell, text in zip((head, *cells), texts, strict=True):
            gap, shown = " " * (width - cell_len(text)), alarm(text) if isinstance(cell, Alarming) else text
            column.append(gap + shown if numeric else shown + gap)
        columns.append(column)
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def alarm(text: str) -> str:
    return click.style(text, fg="red", bold=True)


def show(text: str) -> None:
    """Print the text. Only a terminal gets colours, and characters that its encoding lacks are escaped."""
    encoding = sys.stdout.encoding
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(seconds: float) -> str:
    """Format a duration by its two largest units, such as 3h05m."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if hours:
        return f"{days}d{hour:02}h" if days else f"{hours}h{minute:02}m"
    return f"{minutes}m{second:02}s" if minutes else f"{second}s"


def moment(instant: str) -> str:
    """Format an instant in local time, and also relative to now."""
    when = datetime.fromisoformat(instant)
    ahead_s = (when - datetime.now(UTC)).total_seconds()
    relative = f"in {span(ahead_s)}" if ahead_s > 0 else f"{span(-ahead_s)} ago"
    return f"{when.astimezone():%Y-%m-%d %H:%M:%S} ({relative})"


def age(instant: str) -> Figure:
    return Figure(span((datetime.now(UTC) - datetime.fromisoformat(instant)).total_seconds()))
