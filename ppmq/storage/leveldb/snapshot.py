"""Reads a LevelDB store as it was at one moment, through iterators, which are consistent views too.

Under one of LevelDB's own snapshots, garbage would move to the deepest level and stay there.
"""

from collections.abc import Iterator

import plyvel

from ppmq.storage.chunks import END, first_chunk
from ppmq.storage.interface import SALVAGE, Pair, SnapshotLost
from ppmq.storage.leveldb.database import FAULTS, cause_of, pairs_of
from ppmq.storage.leveldb.file_check import Damage
from ppmq.storage.leveldb.large_records import is_pointer


class LevelSnapshot:
    def __init__(self, main: plyvel.DB, records: plyvel.DB | None, snapshots: list["LevelSnapshot"]) -> None:
        """It is listed in `snapshots` for as long as it is open."""
        self._main = main.raw_iterator(verify_checksums=True, fill_cache=False)
        self._records = records and records.raw_iterator(verify_checksums=True, fill_cache=False)
        self._pairs = self._read_all()
        self._snapshots = snapshots
        snapshots.append(self)

    def read(self) -> list[Pair] | None:
        if self not in self._snapshots:
            raise SnapshotLost("the store was reopened")
        try:
            return first_chunk(self._pairs) or None
        except FAULTS as fault:
            self.close()
            raise SnapshotLost(
                f"the store cannot be read: {cause_of(fault)}. Stop the daemon. {SALVAGE}"
            ) from fault

    def close(self) -> None:
        if self in self._snapshots:
            self._snapshots.remove(self)
            for cursor in filter(None, (self._main, self._records)):
                cursor.close()

    def _read_all(self) -> Iterator[Pair]:
        for key, value in pairs_of(self._main, b"", END):
            yield key, self._record(value + key) if is_pointer(key, value) else value

    def _record(self, stored_key: bytes) -> bytes:
        if cursor := self._records:
            cursor.seek(stored_key)
            if cursor.valid() and cursor.key() == stored_key:
                return bytes(cursor.value())
        raise Damage("a record is missing")
