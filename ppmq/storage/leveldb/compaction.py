"""Makes one pass over LevelDB's keys, to drop what was deleted.

LevelDB makes none itself while it is idle.
"""

import re
from itertools import pairwise
from threading import Event, Thread

import plyvel

from ppmq.storage.leveldb.database import FIRST_KEY, LAST_KEY

SLICE_BYTES = 8 << 20

# This matches a table's size and its first key.
_TABLE = re.compile(rb"^ \d+:(\d+)\['(.*?)' @ ", re.MULTILINE)
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


class Compaction(Thread):
    """Works in slices, so that it needs little room, stops promptly, and lets LevelDB serve writes."""

    def __init__(self, dbs: list[plyvel.DB], garbage_bytes: int) -> None:
        super().__init__(name="ppmq-compaction", daemon=True)
        self.garbage_bytes = garbage_bytes
        self._dbs = dbs
        self._stopping = Event()

    def run(self) -> None:
        for db in self._dbs:
            # LevelDB leaves out of a compaction the table that it first makes of its write buffer. So this
            # call only makes that table.
            db.compact_range(start=LAST_KEY, stop=LAST_KEY)
            for start, stop in pairwise(_bounds(db)):
                if self._stopping.is_set():
                    return
                db.compact_range(start=start, stop=stop)

    def stop(self) -> None:
        """Stop after the current slice, and wait.

        Closing LevelDB while a thread is inside it crashes the process.
        """
        self._stopping.set()
        self.join()


def _bounds(db: plyvel.DB) -> list[bytes]:
    tables = sorted(
        (_ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), key), int(size))
        for size, key in _TABLE.findall(db.get_property(b"leveldb.sstables"))
    )
    bounds = [FIRST_KEY]
    slice_bytes = 0
    for key, size in tables:
        if slice_bytes >= SLICE_BYTES:
            bounds.append(key)
            slice_bytes = 0
        slice_bytes += size
    return [*bounds, LAST_KEY]
