"""Sets up the daemon's log, which has one line an event on stderr, and holds back repeats."""

import logging
import os
import sys
import time

_WINDOW_S = 10
_LINES_A_WINDOW = 20  # Each place that logs may show this many different lines in a window.
_SUMMARY = "%d more like this were not shown: %s"
_JOURNAL_PRIORITIES = {
    logging.DEBUG: 7,
    logging.INFO: 6,
    logging.WARNING: 4,
    logging.ERROR: 3,
    logging.CRITICAL: 2,
}

log = logging.getLogger("ppmq")


class _Window:
    def __init__(self) -> None:
        self.ends_s = time.monotonic() + _WINDOW_S
        self.shown: set[str] = set()
        self.held_back = 0
        self.last = (logging.INFO, "")  # This is the level and text of the last line that was held back.


class Repeats(logging.Filter):
    """Shows each line once in a window, and a few of each kind. Then one line counts the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], _Window] = {}  # The key is the file and line number that logs.

    def filter(self, record: logging.LogRecord) -> bool:
        if record.msg is _SUMMARY:
            return True
        self.sum_up()
        kind, line = (record.pathname, record.lineno), record.getMessage()
        window = self._windows.setdefault(kind, _Window())
        if line in window.shown or len(window.shown) >= _LINES_A_WINDOW:
            window.held_back, window.last = window.held_back + 1, (record.levelno, line)
            return False
        window.shown.add(line)
        return True

    def sum_up(self, stopping: bool = False) -> None:
        """Close the windows that are over. Any thread may call it."""
        for kind, window in list(self._windows.items()):
            if stopping or window.ends_s <= time.monotonic():
                closed = self._windows.pop(kind, None)
                if closed and closed.held_back:
                    log.log(closed.last[0], _SUMMARY, closed.held_back, closed.last[1])


repeats = Repeats()


class _ForJournal(logging.Formatter):
    """The journal adds the time, and takes each line's priority from its prefix."""

    def format(self, record: logging.LogRecord) -> str:
        return _with_priority(record.levelno, super().format(record))


def _with_priority(level: int, text: str) -> str:
    prefix = f"<{_JOURNAL_PRIORITIES.get(level, 6)}>"
    return prefix + text.replace("\n", f"\n{prefix}")


def _is_stderr_the_journal() -> bool:
    journal = os.environ.get("JOURNAL_STREAM")
    if not journal:
        return False
    stream = os.fstat(sys.stderr.fileno())
    return journal == f"{stream.st_dev}:{stream.st_ino}"


def as_error(text: str) -> str:
    """Return the text to write to stderr, so that the journal, if it reads that, files it as an error."""
    return _with_priority(logging.ERROR, text) if _is_stderr_the_journal() else text


def set_up() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(repeats)
    if _is_stderr_the_journal():
        handler.setFormatter(_ForJournal())
    else:
        handler.setFormatter(
            logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
        )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    log.setLevel(logging.INFO)
