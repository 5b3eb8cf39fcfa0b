"""Moves event time on while no rows come, for `Watermark.Idle`.

Spark's watermark moves only with rows, so the source adds a tick: a row that has nothing but a time. The
driver, which sees what became of each batch, tells the source through a file in the checkpoint.
"""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ppmq.config.pipelines import Watermark
from ppmq.protocol.limits import SECOND_NS
from ppmq.spark.checkpoint import Checkpoint

_LONGEST_TICK_NS = 10 * SECOND_NS
_REPORT_WAIT_S, _REPORT_POLL_S = 2.0, 0.02


class _Activity(msgspec.Struct):
    batch: int
    batch_ns: int  # This is when that batch ended.
    rows_ns: int  # This is when the last batch with a well-formed row ended.
    watermark_us: int  # That batch left this watermark.
    has_state: bool


def _path(checkpoint: Checkpoint) -> Path:
    return checkpoint.folder / "activity.json"


def _load(checkpoint: Checkpoint) -> _Activity | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):  # It is not synced, as a start can make it anew.
        return msgspec.json.decode(_path(checkpoint).read_bytes(), type=_Activity)
    return None


def note_batch(checkpoint: Checkpoint, batch: int, *, has_rows: bool, has_state: bool) -> None:
    now_ns, last = time.time_ns(), _load(checkpoint)
    if has_rows or last is None:
        activity = _Activity(batch, now_ns, now_ns, checkpoint.watermark_us(batch), has_state)
    else:
        activity = _Activity(batch, now_ns, last.rows_ns, last.watermark_us, has_state)
    draft = _path(checkpoint).with_suffix(".new")
    draft.write_bytes(msgspec.json.encode(activity))
    draft.replace(_path(checkpoint))


def note_start(checkpoint: Checkpoint) -> None:
    """If a kill kept the last batch from being noted, assume that it had rows."""
    batch, last = checkpoint.last_batch("commits"), _load(checkpoint)
    if batch is not None and (last is None or last.batch != batch):
        note_batch(checkpoint, batch, has_rows=True, has_state=True)


class IdleClock:
    """Decides, in the source, when a batch gets a tick."""

    def __init__(self, checkpoint: Checkpoint, watermark: Watermark) -> None:
        assert watermark.idle_ns is not None
        self._checkpoint = checkpoint
        self._idle_ns = watermark.idle_ns
        self._delay_us = watermark.delay_ns // 1000
        self._due_ns = 0

    def wait_anew(self) -> None:
        """After a start or an outage, publishers get the whole of `Idle` to send what they held back."""
        self._due_ns = time.monotonic_ns() + self._idle_ns

    def tick_us(self, *, has_messages: bool) -> int | None:
        """Return the event time for a batch that reaches the end of every topic, if it is to have a tick."""
        if time.monotonic_ns() < self._due_ns or not self._quiet_ns(_load(self._checkpoint), has_messages):
            return None
        activity = self._of_last_batch()
        if activity is None or not (quiet_ns := self._quiet_ns(activity, has_messages)):
            return None
        self._due_ns = time.monotonic_ns() + min(self._idle_ns, _LONGEST_TICK_NS)
        return activity.watermark_us + self._delay_us + quiet_ns // 1000

    def _quiet_ns(self, activity: _Activity | None, has_messages: bool) -> int:
        """Return for how long no row has come, or 0 if that is too short or no window waits for a tick."""
        if activity is None or not activity.has_state or not activity.watermark_us:
            return 0
        # Messages that are yet to be parsed may be rows, so they vouch for no time since the last batch.
        quiet_ns = (activity.batch_ns if has_messages else time.time_ns()) - activity.rows_ns
        return quiet_ns if quiet_ns >= self._idle_ns else 0

    def _of_last_batch(self) -> _Activity | None:
        """The driver hears of a batch a moment after Spark has finished it."""
        batch, deadline_s = self._checkpoint.last_batch("commits"), time.monotonic() + _REPORT_WAIT_S
        while time.monotonic() < deadline_s:
            if (activity := _load(self._checkpoint)) and activity.batch == batch:
                return activity
            time.sleep(_REPORT_POLL_S)
        return None
