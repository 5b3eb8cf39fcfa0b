"""What all sessions share: the log that their queues refer to, and totals that outlast each of them."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct, json, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.context import Context
from ppmq.engine.log.log import Log
from ppmq.engine.log.record import RecordCache, encode_lines
from ppmq.engine.mqtt_sessions.session import SessionMessage
from ppmq.engine.queue.queue import DropListener
from ppmq.engine.queue.queue_store import count_drops

_TOPIC = "$sessions"  # This is how `$drops` names the log.

_decode_messages = json.Decoder(SessionMessage).decode_lines


class SessionsState(Struct, array_like=True):
    log_id: int = 0
    enqueued: int = 0
    acked: int = 0
    expired: int = 0
    drops: dict[str, int] = {}


class SessionLog:
    def __init__(self, context: Context, records: RecordCache, on_drop: DropListener) -> None:
        self._context, self._records, self._on_drop = context, records, on_drop
        stored = context.writes.get(keys.SESSIONS_STATE)
        self.state = msgpack.decode(stored, type=SessionsState) if stored else SessionsState()
        self._log = Log(context, records, self.state.log_id) if self.state.log_id else None

    @property
    def log(self) -> Log:
        if self._log is None:
            self.state.log_id = self._context.new_id()
            self._log = Log(self._context, self._records, self.state.log_id)
            self._context.writes.mark_dirty(self)
        return self._log

    def size_bytes(self) -> int:
        if self._log is None:
            return 0
        self._log.reclaim()
        return self._log.state.size_bytes

    def append(self, messages: list[SessionMessage]) -> int:
        """Store the messages, and return the first one's offset."""
        first = self.log.state.last_offset + 1
        self.log.append_lines([""] * len(messages), encode_lines(messages), False)
        return first

    def read(self, offsets: Sequence[int]) -> list[SessionMessage]:
        """Read as many of these ascending offsets as share the first one's record."""
        record = self.log.record(offsets[0])
        inside = offsets[: bisect_left(offsets, record.first + record.count)]
        return _decode_messages(record.stored_of(inside))

    def count(self, enqueued: int = 0, acked: int = 0) -> None:
        self.state.enqueued += enqueued
        self.state.acked += acked
        if enqueued != acked:  # Counts that balance by themselves need cause no write.
            self._context.writes.mark_dirty(self)

    def count_drops(self, client_id: str, offsets: Sequence[int], reason: str) -> None:
        count_drops(self.state, len(offsets), reason)
        self._context.writes.mark_dirty(self)
        self._on_drop(_TOPIC, client_id, reason, offsets)

    def save(self) -> None:
        self._context.writes.put(keys.SESSIONS_STATE, msgpack.encode(self.state))
