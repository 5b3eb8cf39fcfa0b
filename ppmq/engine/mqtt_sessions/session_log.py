"""What all sessions share: the log that their queues refer to, and totals that outlast each of them."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct, json, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS
from ppmq.engine.core.context import Context
from ppmq.engine.log.log import Log
from ppmq.engine.log.record import Record, RecordCache, encode_lines
from ppmq.engine.mqtt_sessions.session import SessionMessage
from ppmq.engine.queue.queue import DropListener
from ppmq.engine.queue.queue_state import count_drops

_TOPIC = "$sessions"  # This is how `$drops` names the log.
_SIZED_PAGES = 128

_decode_messages = json.Decoder(SessionMessage).decode_lines


class SessionsState(Struct, array_like=True):
    log_id: int = 0
    enqueued: int = 0
    acked: int = 0
    expired: int = 0
    drops: dict[str, int] = {}
    # Queues count the bytes of messages from this offset on. Earlier ones were queued by a version that
    # counted none.
    sized_from: int = 0
    # These are the numbers of the first run that is still to be routed, and of the next one to be stored.
    unrouted_from: int = 0
    unrouted_to: int = 0
    routed_to: str = ""  # If a step of routing is half done, the sessions up to this client id have had it.


class SessionLog:
    def __init__(self, context: Context, records: RecordCache, on_drop: DropListener) -> None:
        self._context, self._records, self._on_drop = context, records, on_drop
        stored = context.writes.get(keys.SESSIONS_STATE)
        self.state = msgpack.decode(stored, type=SessionsState) if stored else SessionsState()
        self._log = Log(context, records, self.state.log_id) if self.state.log_id else None
        # For a page, this has the size of each message, or 0 where that has not been looked up.
        self._sizes: Callable[[int], array[int]] = lru_cache(_SIZED_PAGES)(lambda _: array("I", [0]) * PAGE)
        if not self.state.sized_from:  # This is saved with the first count of a new message.
            self.state.sized_from = self._log.state.last_offset + 1 if self._log else 1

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
        first, lines = self.log.state.last_offset + 1, encode_lines(messages)
        count, now_ns = len(messages), self._context.wall.now_ns()
        self.log.append(Record(first, count, now_ns, False, [""] * count, lines, False))
        self._note_sizes(first, lines)
        return first

    def holds_all(self, first: int, count: int) -> bool:
        """Say whether each of these messages is in some queue, so that more queues may take it."""
        return all(map(self.log.is_queued, range(first, first + count)))

    def sizes(self, offsets: Sequence[int]) -> Sequence[int]:
        """Return the sizes of these ascending offsets of one page, which must still be in the log."""
        while not all(sizes := self._known_sizes(offsets)):
            record = self.log.record(offsets[sizes.index(0)])
            self._note_sizes(record.first, record.stored)
        return sizes

    def counted_bytes(self, offsets: Sequence[int]) -> int:
        """Return what these ascending offsets add to a queue's count of bytes."""
        size_bytes, rest = 0, offsets[bisect_left(offsets, self.state.sized_from) :]
        while rest:
            inside = bisect_left(rest, (rest[0] | PAGE - 1) + 1)
            size_bytes, rest = size_bytes + sum(self.sizes(rest[:inside])), rest[inside:]
        return size_bytes

    def count_to_free(self, offsets: Sequence[int], wanted_bytes: int) -> int:
        """Return how many of the first offsets have this many bytes. It reads at most one record."""
        self.sizes(offsets[:1])
        sizes = self._known_sizes(offsets)
        known = len(sizes) if all(sizes) else sizes.index(0)
        return min(known, bisect_left(list(accumulate(sizes)), wanted_bytes) + 1)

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

    def count_unqueued(self, count: int, reason: str) -> None:
        """Count messages as dropped that never entered a queue."""
        self.count(enqueued=count)
        count_drops(self.state, count, reason)

    def save(self) -> None:
        self._context.writes.put(keys.SESSIONS_STATE, msgpack.encode(self.state))

    def _known_sizes(self, offsets: Sequence[int]) -> Sequence[int]:
        page, base = self._sizes(offsets[0] >> PAGE_BITS), offsets[0] & -PAGE
        if isinstance(offsets, range):
            return page[offsets.start - base : offsets.stop - base]
        return [page[offset - base] for offset in offsets]

    def _note_sizes(self, first: int, lines: bytes) -> None:
        sizes = array("I", map(len, lines.splitlines(keepends=True)))
        while sizes:
            page, bit = divmod(first, PAGE)
            count = min(len(sizes), PAGE - bit)
            self._sizes(page)[bit : bit + count] = sizes[:count]
            first, sizes = first + count, sizes[count:]
