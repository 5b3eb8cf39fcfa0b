"""Keeps sorted pairs that would not fit in memory, in a temporary file without a name."""

import sqlite3
from collections.abc import Iterable, Iterator

from ppmq.storage.interface import Pair


class Scratch:
    """Any call may raise sqlite3.Error, as when the temporary folder is full."""

    def __init__(self, in_memory: bool = False) -> None:
        # A store is reopened on another thread, and closes its snapshots there.
        self._db = sqlite3.connect(":memory:" if in_memory else "", check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE pairs (key BLOB PRIMARY KEY, value BLOB NOT NULL)")

    def add(self, pairs: Iterable[Pair]) -> None:
        """Add pairs. A key that is already there keeps its first value."""
        self._db.executemany("INSERT OR IGNORE INTO pairs VALUES (?, ?)", pairs)

    def get(self, key: bytes) -> bytes | None:
        row = self._db.execute("SELECT value FROM pairs WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def items(self, start: bytes, stop: bytes) -> Iterator[Pair]:
        query = "SELECT key, value FROM pairs WHERE key >= ? AND key < ? ORDER BY key"
        return self._db.execute(query, (start, stop))

    def close(self) -> None:
        self._db.close()
