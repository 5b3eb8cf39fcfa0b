"""A queue's dedupe index, which gives for each key the position and priority of its one live version."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from struct import Struct as Packing

from ppmq.engine.core.write_batch import WriteBatch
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
    def __init__(self, writes: WriteBatch, prefix: bytes) -> None:
        self._writes, self._prefix = writes, prefix
        self._slots = bytearray([_SATURATED])  # Until the index uses a filter, any key may be in it.
        self._mask = 0

    def use_filter(self, key_filter: CountingBloomFilter) -> None:
        """The index must be empty, because a start reads no index and so cannot count what is stored."""
        self._slots = key_filter.slots
        self._mask = len(self._slots) - 1

    def prefetch(self, messages: Iterable[Message]) -> None:
        """Announce a `get` or `add` of each message's key."""
        entries = (self._prefix + message.key.encode() for message in messages if message.key)
        self._writes.prefetch(entry for entry in entries if self._slots[hash(entry) & self._mask])

    def get(self, key: str) -> tuple[int, int] | None:
        entry = self._prefix + key.encode()
        stored = self._writes.get(entry) if self._slots[hash(entry) & self._mask] else None
        return _ENTRY.unpack(stored) if stored else None

    def add(self, key: str, position: int, priority: int) -> bool:
        """Add the key unless it is there already, and say whether it was added."""
        return not self.add_all((position,), (Message(key, priority=priority),))

    def add_all(
        self, offsets: Sequence[int], messages: Sequence[Message]
    ) -> list[tuple[int, Message, tuple[int, int]]]:
        """Add each key that is new. Return the other messages, each with its offset and its key's entry."""
        prefix, slots, mask, pack, get = self._prefix, self._slots, self._mask, _ENTRY.pack, self._writes.get
        added: dict[bytes, bytes] = {}
        repeats = []
        for offset, message in zip(offsets, messages, strict=True):
            entry = prefix + message.key.encode()  # type: ignore[union-attr]
            slot = hash(entry) & mask
            if count := slots[slot]:
                if stored := added.get(entry) or get(entry):
                    repeats.append((offset, message, _ENTRY.unpack(stored)))
                    continue
                slots[slot] = min(count + 1, _SATURATED)
            else:
                slots[slot] = 1
            added[entry] = pack(offset, message.priority)
        self._writes.update(added)
        return repeats

    def update(self, entries: dict[str, tuple[int, int]]) -> None:
        """Give keys that are in the index another position and priority."""
        prefix = self._prefix
        self._writes.update({prefix + key.encode(): _ENTRY.pack(*entry) for key, entry in entries.items()})

    def remove(self, keys: Iterable[str]) -> None:
        """Each key must be in the index."""
        prefix, slots, mask = self._prefix, self._slots, self._mask
        entries = dict.fromkeys([prefix + key.encode() for key in keys])
        self._writes.update(entries)
        for entry in entries:
            if (count := slots[slot := hash(entry) & mask]) < _SATURATED:
                slots[slot] = count - 1
