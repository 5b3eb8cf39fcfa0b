"""Caches what a remote store last read or wrote.

Only we write to that store, so nothing here can be stale.
"""

from collections import OrderedDict
from collections.abc import Iterable

_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 180  # Python spends about this much memory on each entry.


class Cache:
    def __init__(self) -> None:
        # None records that the store has no such key.
        self.values: OrderedDict[bytes, bytes | None] = OrderedDict()
        self._size_bytes = 0

    def update(self, pairs: Iterable[tuple[bytes, bytes | None]]) -> None:
        values, size_bytes = self.values, self._size_bytes
        for key, value in pairs:
            if key in values:
                size_bytes -= _size_bytes(key, values.pop(key))
            if (added_bytes := _size_bytes(key, value)) < _CACHE_BYTES // 4:
                values[key] = value
                size_bytes += added_bytes
        while size_bytes > _CACHE_BYTES:
            size_bytes -= _size_bytes(*values.popitem(last=False))
        self._size_bytes = size_bytes


def _size_bytes(key: bytes, value: bytes | None) -> int:
    return _ENTRY_BYTES + len(key) + len(value or b"")
