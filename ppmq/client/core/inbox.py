"""An inbox tracks the messages of one connection, both the unread ones and those that the program holds."""

from collections import deque
from collections.abc import Sequence
from itertools import filterfalse, repeat
from operator import attrgetter

from msgspec import Struct

from ppmq.client.messages import Fields

_offset_of = attrgetter("offset")


class Origin(Struct, frozen=True, eq=False, gc=False):
    """This identifies the frame in which messages were delivered."""

    topic: str
    epoch: str
    # This numbers the subscription's connections. A message is in flight only on the one that brought it.
    connection: int


Delivery = tuple[Origin, Fields]
MessageRef = tuple[str, str, int]  # These are the topic, the epoch and the offset.


class _OffsetIndex(Struct, gc=False):
    """This indexes the messages of one topic and epoch by their offsets."""

    unread: dict[int, Fields] = {}
    held: set[int] = set()


class Inbox:
    def __init__(self) -> None:
        self.unread = 0
        self._indexes: dict[tuple[str, str], _OffsetIndex] = {}  # An index is removed once it is empty.
        # This is the order of arrival. A message that was acked unread keeps its position, and its redelivery
        # may take that position.
        self._order: deque[tuple[Origin, _OffsetIndex, deque[int]]] = deque()

    def add(self, origin: Origin, messages: list[Fields]) -> None:
        """Add delivered messages. A redelivery replaces the unread message with the same offset."""
        if not messages:
            return
        index = self._indexes.setdefault((origin.topic, origin.epoch), _OffsetIndex())
        arrived = dict(zip(map(_offset_of, messages), messages, strict=True))
        if new := deque(filterfalse(index.unread.__contains__, arrived)):
            self._order.append((origin, index, new))
            self.unread += len(new)
        index.unread |= arrived

    def pop(self) -> Delivery:
        """Return the first unread message, which the program then holds."""
        while True:
            origin, index, offsets = self._order[0]
            offset = offsets.popleft()
            if not offsets:
                self._order.popleft()
            if fields := index.unread.pop(offset, None):
                index.held.add(offset)
                self.unread -= 1
                return origin, fields

    def pop_many(self, limit: int) -> list[Delivery]:
        popped: list[Delivery] = []
        while self.unread and (room := limit - len(popped)):
            origin, index, offsets = self._order[0]
            if len(offsets) > room:
                offsets = deque(map(deque.popleft, repeat(offsets, room)))
            else:
                self._order.popleft()
            found = list(filter(None, map(index.unread.pop, offsets, repeat(None))))
            index.held.update(map(_offset_of, found))
            self.unread -= len(found)
            popped += zip(repeat(origin), found)
        return popped

    def held(self) -> list[MessageRef]:
        return [(*log, offset) for log, index in self._indexes.items() for offset in index.held]

    def holds_any(self) -> bool:
        return any(index.held for index in self._indexes.values())

    def release(self, origin: Origin, offsets: Sequence[int]) -> None:
        if index := self._indexes.get(log := (origin.topic, origin.epoch)):
            index.held.difference_update(offsets)
            if not (index.held or index.unread):
                del self._indexes[log]

    def settle(self, origin: Origin, offsets: Sequence[int]) -> set[int]:
        """Release acked messages, drop their unread redeliveries, and return the offsets of those."""
        index, redelivered = self._indexes.get((origin.topic, origin.epoch)), set()
        if index and not index.unread.keys().isdisjoint(offsets):
            redelivered = {offset for offset in offsets if index.unread.pop(offset, None)}
            self.unread -= len(redelivered)
            if not self.unread:
                self._order.clear()
        self.release(origin, offsets)
        return redelivered

    def drop_all_unread(self) -> None:
        self.unread = 0
        self._order.clear()
        self._indexes = {log: _OffsetIndex(held=s.held) for log, s in self._indexes.items() if s.held}
