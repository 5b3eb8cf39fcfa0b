"""These errors say what is wrong with a config, and where."""

import difflib
from collections.abc import Iterable
from pathlib import Path

from ppmq.protocol.errors import Error, quoted


class ConfigError(Error):
    """The config cannot be used. The message names file, line and cause."""


class Mistake(ValueError):
    """Code that does not know the file's name raises this, with a cause and its line."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line

    def in_file(self, path: Path) -> str:
        return f"{path}:{self.line}: {self}" if self.line else f"{path}: {self}"


def nearest(word: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:255].lower(), spellings, 1, likeness)
    return spellings[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a clause that suggests a known word, or an empty text if none is close."""
    close = nearest(word, known)
    return f"; did you mean {quoted(close)}?" if close else ""
