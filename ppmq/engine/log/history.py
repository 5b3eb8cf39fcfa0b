"""A topic's history: the tail of its log, held by size and by age."""

from ppmq.engine.core import effort
from ppmq.engine.core.context import SLICE, Context
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.log.batch import HistoryRetention
from ppmq.engine.log.log import Log
from ppmq.protocol.limits import SECOND_NS

_SLACK_NS = SECOND_NS // 10  # Messages may expire this late, so that neighbours share a commit.


class History:
    """Its bounds are those of the last publish, so an edit of the config alone removes nothing."""

    def __init__(self, context: Context, log: Log) -> None:
        self._context, self._now_ns = context, context.wall.now_ns
        self._log = log
        self._state = log.state
        self.timer = Timer(context.wall, self._expire_by_timer)
        log.set_watermark(self, self._state.history_from or None)
        self._set_timer()

    def first(self) -> int:
        """Return the oldest offset in the history, or the log's next offset if it is empty."""
        return self._state.history_from or self._state.last_offset + 1

    def extend(self, first: int, retention: HistoryRetention | None) -> None:
        """Take in what the log has just appended, from this offset on."""
        state = self._state
        self._log.mark_active()
        state.meta_ttl_ns = retention.meta_ttl_ns if retention else 0
        if retention is None or not (retention.size or retention.ttl_ns):
            self.drop_to(state.last_offset)
            return
        renewed = not state.history_from or retention.ttl_ns != state.history_ttl_ns
        state.history_ttl_ns = retention.ttl_ns
        first_by_size = state.last_offset + 1 - retention.size if retention.size else 0
        self._move(max(state.history_from or first, first_by_size))
        if renewed:
            self._set_timer()

    def drop_to(self, offset: int) -> None:
        if 0 < self._state.history_from <= offset:
            self._move(offset + 1)

    def expire(self) -> None:
        """Release one slice of the messages that are too old."""
        state, now_ns, until = self._state, self._now_ns(), self._context.effort + effort.TURN
        for _ in range(SLICE):
            if not (state.history_from and state.history_ttl_ns):
                return
            record = self._log.record(state.history_from)
            if record.published_ns + state.history_ttl_ns > now_ns:
                self._set_timer()
                return
            self._move(record.first + record.count)
            self._context.effort += effort.KEYED_MESSAGE
            if self._context.effort >= until:
                break
        self.timer.fire_by(now_ns)

    def _expire_by_timer(self) -> None:
        with self._context.writes.housekeeping():
            self.expire()

    def _move(self, first: int) -> None:
        self._state.history_from = first if first <= self._state.last_offset else 0
        self._log.set_watermark(self, self._state.history_from or None)
        self._log.mark_dirty()

    def _set_timer(self) -> None:
        state = self._state
        if state.history_from and state.history_ttl_ns:
            self.timer.fire_by(self._log.published_ns(state.history_from) + state.history_ttl_ns + _SLACK_NS)
