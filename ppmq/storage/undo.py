"""Gives snapshots to a store that has none of its own. As its only writer, we keep what we overwrite."""

import sqlite3
from collections.abc import Callable, Collection, Iterable

from ppmq.storage.chunks import END, first_chunk
from ppmq.storage.interface import Pair, Reader, SnapshotLost
from ppmq.storage.scratch import Scratch

_ABSENT, _PRESENT = b"-", b"+"


class UndoSnapshot:
    """A snapshot is in its store's `snapshots` until it is closed.

    The store calls `keep` before each write.
    """

    def __init__(self, store: Reader, snapshots: list["UndoSnapshot"], in_memory: bool = False) -> None:
        self._store, self._snapshots = store, snapshots
        self._earlier = Scratch(in_memory)
        self._start = b""  # All keys before this one have been read.
        self._cause = "the store was reopened"
        snapshots.append(self)

    def keep(self, keys: Collection[bytes], fetch: Callable[[list[bytes]], Iterable[bytes | None]]) -> None:
        unread = [key for key in keys if key >= self._start]
        values = (_ABSENT if value is None else _PRESENT + value for value in fetch(unread))
        try:
            self._earlier.add(zip(unread, values, strict=True))
        except sqlite3.Error as fault:  # The write matters more than the snapshot, which is given up.
            self._cause = f"what changed meanwhile found no room in the temporary folder: {fault}"
            self.close()

    def read(self) -> list[Pair] | None:
        if self not in self._snapshots:
            raise SnapshotLost(self._cause)
        current = self._store.chunk(self._start, END)
        stop = current[-1][0] + b"\0" if current else END
        try:
            earlier = first_chunk(self._earlier.items(self._start, stop))
            if earlier and any(self._earlier.items(earlier[-1][0] + b"\0", stop)):
                stop = earlier[-1][0] + b"\0"
        except sqlite3.Error as fault:
            raise SnapshotLost(f"its temporary file failed: {fault}") from fault
        if not (current or earlier):
            return None
        self._start = stop
        changed = {key for key, _ in earlier}
        pairs = [pair for pair in current if pair[0] < stop and pair[0] not in changed]
        return sorted(pairs + [(key, value[1:]) for key, value in earlier if value != _ABSENT])

    def close(self) -> None:
        if self in self._snapshots:
            self._snapshots.remove(self)
            self._earlier.close()
