"""Writes that lie over a store until they reach it."""

from collections.abc import Callable, Sequence
from itertools import islice

from sortedcontainers import SortedList

_SCANNED_UNSORTED = 64  # Up to this many keys, looking at each is quicker than sorting them.


class Overlay(dict[bytes, bytes | None]):
    """A value of None hides its key. Keys are never removed, and are sorted only once a scan needs that."""

    __slots__ = ("_sorted",)

    def __init__(self) -> None:
        self._sorted: SortedList[bytes] | None = None

    def clear(self) -> None:
        super().clear()
        self._sorted = None

    def get_many(
        self, keys: Sequence[bytes], below: Callable[[Sequence[bytes]], list[bytes | None]]
    ) -> list[bytes | None]:
        """Return the value of each key. `below` is asked once, for all those that are not here."""
        if self.keys().isdisjoint(keys):
            return below(keys)
        rest = iter(below([key for key in keys if key not in self]))
        return [self[key] if key in self else next(rest) for key in keys]

    def head(self, start: bytes, stop: bytes, limit: int) -> tuple[dict[bytes, bytes | None], bytes]:
        """Return the writes of a range up to its first `limit` values, and the key before which they end."""
        if len(self) <= _SCANNED_UNSORTED:
            return {key: value for key, value in self.items() if start <= key < stop}, stop
        if self._sorted is None:
            self._sorted = SortedList(self)
        elif unsorted := len(self) - len(self._sorted):
            self._sorted.update(islice(reversed(self), unsorted))
        found: dict[bytes, bytes | None] = {}
        for key in self._sorted.irange(start, stop, (True, False)):
            if not limit:
                return found, key
            value = found[key] = self[key]
            limit -= value is not None
        return found, stop
