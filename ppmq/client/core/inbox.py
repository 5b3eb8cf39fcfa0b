"""The messages that one connection has brought: those still unread, and those that the program holds."""

from collections import deque
from collections.abc import Sequence
from itertools import filterfalse, repeat
from operator import attrgetter

from msgspec import Struct

from ppmq.client.messages import Fields

_offset_of = attrgetter("offset")


class Origin(Struct, frozen=True, eq=False, gc=False):
    """One delivery's frame."""

    topic: str
    epoch: str
    connection: int  # counts the subscription's connections; a message is in flight only on its own


Delivery = tuple[Origin, Fields]
MessageRef = tuple[str, str, int]  # topic, epoch and offset


class _OffsetIndex(Struct, gc=False):
    """The messages of one log, by offset."""

    unread: dict[int, Fields] = {}
    held: set[int] = set()


class Inbox:
    def __init__(self) -> None:
        self.unread = 0
        self._indexes: dict[tuple[str, str], _OffsetIndex] = {}  # none is empty
        # As they came. One that was settled unread keeps its place, which its redelivery may take.
        self._order: deque[tuple[Origin, _OffsetIndex, deque[int]]] = deque()

    def add(self, origin: Origin, messages: list[Fields]) -> None:
        """A redelivery replaces its unread twin."""
        if not messages:
            return
        index = self._indexes.setdefault((origin.topic, origin.epoch), _OffsetIndex())
        arrived = dict(zip(map(_offset_of, messages), messages, strict=True))
        if new := deque(filterfalse(index.unread.__contains__, arrived)):
            self._order.append((origin, index, new))
            self.unread += len(new)
        index.unread |= arrived

    def pop(self) -> Delivery:
        """The first unread one, which is then held."""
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
        """Like `let_go`, and drops their unread twins. Returns those."""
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
