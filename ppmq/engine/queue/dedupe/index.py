"""A queue's dedupe index, which gives for each key the position and priority of its one live version."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import itemgetter
from struct import Struct as Packing

from ppmq.engine.core.write_batch import WriteBatch
from ppmq.engine.queue.dedupe.key_table import KeyTable, Place, Repeat
from ppmq.protocol.frames import Message

_ENTRY = Packing(">QH")
_SLOTS = 1 << 21
_SATURATED = 255  # A slot that has reached this value has lost count, and stays there.


class CountingBloomFilter:
    """It counts how many entries of all indexes hash to each slot. Where none does, the store is not asked.

    Its size is fixed, and a deleted topic's keys stay counted until the next start. So with millions of
    keys it spares few reads, but it is never wrong.
    """

    @cached_property
    def slots(self) -> bytearray:
        return bytearray(_SLOTS)


class DedupeIndex:
    """The entries of the table's positions are in memory alone. All others are in the store.

    index_buffer.py moves that range, and fills it again after a restart.
    """

    def __init__(self, writes: WriteBatch, prefix: bytes) -> None:
        self.table = KeyTable()
        self.stored = StoredIndex(writes, prefix)

    def get(self, key: str) -> Place | None:
        return self.table.get(key) or self.stored.get(key)

    def add(self, key: str, position: int, priority: int) -> bool:
        """Add the key unless it is there already, and say whether it was added."""
        return not self.add_all((position,), (Message(key, priority=priority),))

    def add_all(self, offsets: Sequence[int], messages: Sequence[Message]) -> list[Repeat]:
        """Add each key that is new, and return the other messages. All or no offsets are buffered."""
        if offsets and offsets[0] in self.table.positions:
            home: KeyTable | StoredIndex = self.table
            elsewhere = self.stored.find_all(offsets, messages)
        else:
            home = self.stored
            pairs = zip(offsets, messages, strict=True) if self.table.count else ()
            elsewhere = [(at, each, place) for at, each in pairs if (place := self.table.get(each.key or ""))]
        if not elsewhere:
            return home.add_all(offsets, messages)
        rest = dict(zip(offsets, messages, strict=True))
        for offset, _, _ in elsewhere:
            del rest[offset]
        return sorted(elsewhere + home.add_all(list(rest), list(rest.values())), key=itemgetter(0))

    def prefetch(self, messages: Iterable[Message]) -> None:
        """Announce a `get` or `add` of each message's key."""
        self.stored.prefetch(messages)

    def update(self, places: dict[str, Place]) -> None:
        """Give keys that are in the index another position and priority."""
        buffered = {key: place for key, place in places.items() if place[0] in self.table.positions}
        if were_stored := self.table.update(buffered):
            self.stored.remove(were_stored)
        if len(buffered) < len(places):
            self.remove(others := {key: place for key, place in places.items() if key not in buffered})
            self.stored.add_new(others)

    def remove(self, keys: Iterable[str]) -> None:
        """Each key must be in the index."""
        if rest := self.table.remove(keys):
            self.stored.remove(rest)

    def remove_at(self, page: int, mask: int, keys: Iterable[str]) -> None:
        """Remove the keys that have these positions. This is quicker than `remove`."""
        if not (in_memory := self.table.live_at(page) & mask):
            self.stored.remove(keys)
        elif in_memory == mask:
            self.table.remove_at(page, mask)
        else:
            self.remove(keys)


class StoredIndex:
    def __init__(self, writes: WriteBatch, prefix: bytes) -> None:
        self._writes, self._prefix = writes, prefix
        self._slots = bytearray([_SATURATED])  # Until the index uses a filter, any key may be in it.
        self._mask = 0
        self._filter: CountingBloomFilter | None = None  # This is set while the index is known to be empty.

    def use_filter(self, key_filter: CountingBloomFilter) -> None:
        """The index must be empty, because a start reads no index and so cannot count what is stored."""
        self._filter = key_filter

    def prefetch(self, messages: Iterable[Message]) -> None:
        if not self._filter:
            entries = (self._prefix + message.key.encode() for message in messages if message.key)
            self._writes.prefetch(entry for entry in entries if self._slots[hash(entry) & self._mask])

    def get(self, key: str) -> Place | None:
        found = self.find_all((0,), (Message(key),))
        return found[0][2] if found else None

    def find_all(self, offsets: Sequence[int], messages: Sequence[Message]) -> list[Repeat]:
        """Return the messages whose keys are in the index."""
        if self._filter:
            return []
        prefix, slots, mask, get, found = self._prefix, self._slots, self._mask, self._writes.get, []
        for offset, message in zip(offsets, messages, strict=True):
            entry = prefix + message.key.encode()  # type: ignore[union-attr]
            if slots[hash(entry) & mask] and (stored := get(entry)):
                found.append((offset, message, _ENTRY.unpack(stored)))
        return found

    def add_all(self, offsets: Sequence[int], messages: Sequence[Message]) -> list[Repeat]:
        """Add each key that is new, and return the other messages."""
        repeats = self.find_all(offsets, messages)
        known, added = {offset for offset, _, _ in repeats}, dict[str, Place]()
        for offset, message in zip(offsets, messages, strict=True):
            if offset not in known:
                place = added.setdefault(message.key or "", (offset, message.priority))
                if place[0] != offset:
                    repeats.append((offset, message, place))
        self.add_new(added)
        return sorted(repeats, key=itemgetter(0))

    def add_new(self, places: dict[str, Place]) -> None:
        """None of the keys may be in the index."""
        if self._filter:
            self._slots, self._filter = self._filter.slots, None
            self._mask = len(self._slots) - 1
        prefix, slots, mask, pack = self._prefix, self._slots, self._mask, _ENTRY.pack
        entries = {prefix + key.encode(): pack(*place) for key, place in places.items()}
        self._writes.update(entries)
        for entry in entries:
            if (count := slots[slot := hash(entry) & mask]) < _SATURATED:
                slots[slot] = count + 1

    def remove(self, keys: Iterable[str]) -> None:
        """Each key must be in the index."""
        prefix, slots, mask = self._prefix, self._slots, self._mask
        entries = dict.fromkeys([prefix + key.encode() for key in keys])
        self._writes.update(entries)
        for entry in entries:
            if (count := slots[slot := hash(entry) & mask]) < _SATURATED:
                slots[slot] = count - 1
