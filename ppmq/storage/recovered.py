"""Holds the newest version of each key that could be read from a damaged store, in a temporary file."""

import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ppmq.storage.interface import Pair
from ppmq.storage.scratch import Scratch

_NEWEST = """
INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
SET (version, value, file, start, length) =
    (excluded.version, excluded.value, excluded.file, excluded.start, excluded.length)
WHERE excluded.version > version
"""


class Place(NamedTuple):
    """Says where a large value is, which saves copying it."""

    file: Path
    start: int
    length: int


class RecoveredPairs:
    """Where the newest version of a key was damaged, this may have an older one, or none.

    Any call may raise sqlite3.Error or OSError.
    """

    def __init__(self) -> None:
        self.damage: list[str] = []  # Each sentence names a file, and says what is wrong with it.
        # These pairs were read from bytes that fail their checksum. They only hint at what was there.
        self.unverified = Scratch()
        # These are sound, but so old that their keys may have been deleted since without a trace.
        self.outdated = Scratch()
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute(
            "CREATE TABLE versions (key BLOB PRIMARY KEY, version, value, file, start, length) WITHOUT ROWID"
        )

    def add(self, key: bytes, version: int, value: bytes | Place | None) -> None:
        """Note a write of a key, or with None its deletion. A later one has a higher version."""
        if isinstance(value, Place):
            self._db.execute(_NEWEST, (key, version, b"", os.fsencode(value.file), *value[1:]))
        else:
            self._db.execute(_NEWEST, (key, version, value, None, 0, 0))

    def forget(self, key: bytes) -> None:
        """Make it as if no write of the key had been found."""
        self._db.execute("DELETE FROM versions WHERE key = ?", (key,))

    def stored(self) -> Iterator[tuple[bytes, bytes | Place]]:
        """Yield each key that was not deleted, from the last to the first, without reading large values."""
        query = (
            "SELECT key, value, file, start, length FROM versions WHERE value IS NOT NULL ORDER BY key DESC"
        )
        for key, value, file, start, length in self._db.execute(query):
            yield key, value if file is None else Place(Path(os.fsdecode(file)), start, length)

    def version(self, key: bytes) -> int | None:
        """Return the version of the key's last write or deletion, or None if none was found."""
        row = self._db.execute("SELECT version FROM versions WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def get(self, key: bytes) -> bytes | None:
        return next((value for _, value in self.items(key, key + b"\0")), None)

    def keys(self, start: bytes, stop: bytes) -> Iterator[bytes]:
        query = "SELECT key FROM versions WHERE key >= ? AND key < ? AND value IS NOT NULL ORDER BY key"
        return (key for (key,) in self._db.execute(query, (start, stop)))

    def items(self, start: bytes, stop: bytes) -> Iterator[Pair]:
        for key, value, file, position, length in self._db.execute(
            "SELECT key, value, file, start, length FROM versions "
            "WHERE key >= ? AND key < ? AND value IS NOT NULL ORDER BY key",
            (start, stop),
        ):
            if file is not None:
                with open(file, "rb", buffering=0) as opened:
                    value = os.pread(opened.fileno(), length, position)
            yield key, value

    def close(self) -> None:
        self._db.close()
        self.unverified.close()
        self.outdated.close()
