"""A queue's dedupe index, which gives for each key the position and priority of its one live version."""

from collections.abc import Iterable
from functools import cached_property
from struct import Struct as Packing

from ppmq.engine.core.write_batch import WriteBatch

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
    def __init__(self, writes: WriteBatch, prefix: bytes) -> None:
        self._writes, self._prefix = writes, prefix
        self._slots = bytearray([_SATURATED])  # Until the index uses a filter, any key may be in it.
        self._mask = 0

    def use_filter(self, key_filter: CountingBloomFilter) -> None:
        """The index must be empty, because a start reads no index and so cannot count what is stored."""
        self._slots = key_filter.slots
        self._mask = len(self._slots) - 1

    def prefetch(self, keys: Iterable[str]) -> None:
        """Announce a `get` or `add` of each key."""
        entries = (self._prefix + key.encode() for key in keys)
        self._writes.prefetch(entry for entry in entries if self._slots[hash(entry) & self._mask])

    def get(self, key: str) -> tuple[int, int] | None:
        entry = self._prefix + key.encode()
        stored = self._writes.get(entry) if self._slots[hash(entry) & self._mask] else None
        return _ENTRY.unpack(stored) if stored else None

    def add(self, key: str, position: int, priority: int) -> bool:
        """Add the key unless it is there already, and say whether it was added."""
        entry = self._prefix + key.encode()
        slot = hash(entry) & self._mask
        if (count := self._slots[slot]) and self._writes.get(entry):
            return False
        if count < _SATURATED:
            self._slots[slot] = count + 1
        self._writes.put(entry, _ENTRY.pack(position, priority))
        return True

    def update(self, key: str, position: int, priority: int) -> None:
        """The key must be in the index."""
        self._writes.put(self._prefix + key.encode(), _ENTRY.pack(position, priority))

    def remove(self, keys: Iterable[str]) -> None:
        """Each key must be in the index."""
        entries, slots, mask = [self._prefix + key.encode() for key in keys], self._slots, self._mask
        self._writes.update(dict.fromkeys(entries).items())
        for entry in entries:
            if (count := slots[slot := hash(entry) & mask]) < _SATURATED:
                slots[slot] = count - 1
