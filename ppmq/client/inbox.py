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
Place = tuple[str, str, int]  # topic, epoch and offset


class _Shelf(Struct, gc=False):
    """The messages of one log, by offset."""

    unread: dict[int, Fields] = {}
    held: set[int] = set()


class Inbox:
    def __init__(self) -> None:
        self.unread = 0
        self._shelves: dict[tuple[str, str], _Shelf] = {}  # none is empty
        # As they came. One that was settled unread keeps its place, which its redelivery may take.
        self._order: deque[tuple[Origin, _Shelf, deque[int]]] = deque()

    def add(self, origin: Origin, messages: list[Fields]) -> None:
        """A redelivery replaces its unread twin."""
        if not messages:
            return
        shelf = self._shelves.setdefault((origin.topic, origin.epoch), _Shelf())
        arrived = dict(zip(map(_offset_of, messages), messages, strict=True))
        if new := deque(filterfalse(shelf.unread.__contains__, arrived)):
            self._order.append((origin, shelf, new))
            self.unread += len(new)
        shelf.unread |= arrived

    def pop(self) -> Delivery:
        """The first unread one, which is then held."""
        while True:
            origin, shelf, offsets = self._order[0]
            offset = offsets.popleft()
            if not offsets:
                self._order.popleft()
            if fields := shelf.unread.pop(offset, None):
                shelf.held.add(offset)
                self.unread -= 1
                return origin, fields

    def pop_many(self, limit: int) -> list[Delivery]:
        popped: list[Delivery] = []
        while self.unread and (room := limit - len(popped)):
            origin, shelf, offsets = self._order[0]
            if len(offsets) > room:
                offsets = deque(map(deque.popleft, repeat(offsets, room)))
            else:
                self._order.popleft()
            found = list(filter(None, map(shelf.unread.pop, offsets, repeat(None))))
            shelf.held.update(map(_offset_of, found))
            self.unread -= len(found)
            popped += zip(repeat(origin), found)
        return popped

    def held(self) -> list[Place]:
        return [(*log, offset) for log, shelf in self._shelves.items() for offset in shelf.held]

    def holds_any(self) -> bool:
        return any(shelf.held for shelf in self._shelves.values())

    def let_go(self, origin: Origin, offsets: Sequence[int]) -> None:
        if shelf := self._shelves.get(log := (origin.topic, origin.epoch)):
            shelf.held.difference_update(offsets)
            if not (shelf.held or shelf.unread):
                del self._shelves[log]

    def settle(self, origin: Origin, offsets: Sequence[int]) -> set[int]:
        """Like `let_go`, and drops their unread twins. Returns those."""
        shelf, twins = self._shelves.get((origin.topic, origin.epoch)), set()
        if shelf and not shelf.unread.keys().isdisjoint(offsets):
            twins = {offset for offset in offsets if shelf.unread.pop(offset, None)}
            self.unread -= len(twins)
            if not self.unread:
                self._order.clear()
        self.let_go(origin, offsets)
        return twins

    def drop_all_unread(self) -> None:
        self.unread = 0
        self._order.clear()
        self._shelves = {log: _Shelf(held=s.held) for log, s in self._shelves.items() if s.held}
