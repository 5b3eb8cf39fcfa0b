"""The line of progress: rewritten in place on a terminal, and at most once a minute in a log."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.text import Text

from ppmq.config.pipelines import PipelineSettings
from ppmq.protocol.health import State

_LOG_EVERY_S = 60


@dataclass
class Stats:
    """What a pipeline has done in this run."""

    settings: PipelineSettings
    place: str = ""
    state: State = "starting"
    read: int = 0
    written: int = 0
    malformed: int = 0
    late: int = 0
    gaps: int = 0
    lag: int = 0
    last_batch_ns: int = 0
    failures: int = 0
    error: str | None = None  # It stays after the pipeline has recovered.
    error_ns: int = 0

    def fail(self, error: str) -> None:
        self.error, self.error_ns = error, time.time_ns()
        self.failures += 1
        self.state = "failed"

    def __str__(self) -> str:
        line = f"{self.settings.name}: {self.read:,} read, {self.written:,} written"
        rare = (
            (self.malformed, "rejected" if self.settings.rejects_topic else "dropped"),
            (self.late, "behind the watermark"),
            (self.gaps, "gap skipped" if self.gaps == 1 else "gaps skipped"),
            (self.lag, "waiting"),
        )
        line += "".join(f", {count:,} {what}" for count, what in rare if count)
        return f"{line}, failed" if self.state == "failed" else line


class Progress:
    def __init__(self, live: Live | None, silent_s: float = 0) -> None:
        self._live = live
        self._logged = ""
        self._due_s = time.monotonic() + silent_s

    def show(self, stats: Sequence[Stats], *, last: bool = False) -> None:
        lines = "\n".join(map(str, stats))
        if self._live:
            self._live.update(Text(lines), refresh=True)
        elif lines != self._logged and (last or time.monotonic() >= self._due_s):
            print(lines, flush=True)
            self._logged, self._due_s = lines, time.monotonic() + _LOG_EVERY_S


@contextmanager
def showing_progress(*, once: bool) -> Iterator[Progress]:
    """A service logs a line to show that it has started. A short run logs only its result."""
    console = Console()
    if not console.is_terminal:
        yield Progress(None, _LOG_EVERY_S if once else 0)
        return
    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        live.update(Text("Starting Spark..."), refresh=True)
        yield Progress(live)
