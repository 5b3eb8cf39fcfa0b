"""Keeps large records in a LevelDB of their own, which is known as key-value separation.

Among keys that change, compactions would rewrite a record once for each level. Here each is stored under a
number that only grows, so new tables overlap no old ones, and stay as they were written.

The main database has that number in the record's place, and alone decides what exists. A record is synced
here before the write that points to it, and deleted only after the write that lets it go. So a crash leaves
at most garbage, which the next write to this database removes.
"""

from collections.abc import Mapping
from time import monotonic, sleep
from typing import Any

from msgspec import Struct, msgpack

from ppmq.storage.chunks import END
from ppmq.storage.interface import RECORD_KEY_BYTES, is_record_key
from ppmq.storage.leveldb.database import FIRST_KEY, Database, create_empty
from ppmq.storage.leveldb.file_check import Damage, sync

STATE_KEY = END + b"records"  # This key of the main database sorts beyond every scan.
POINTER_BYTES = 8  # A key of this database is the pointer, and then the record's own key.
_LARGE_BYTES = 2 << 10
_SKIPPED_BYTES = 1 << 20  # A write with more than this waits, lest both databases hold large buffers.
_MOST_GARBAGE = 4096
# Records that stay in the main database lengthen its compactions, during which still more would stay there.
# So a short compaction is waited for.
_PATIENCE_S, _POLL_S = 0.06, 0.002


class RecordsState(Struct, array_like=True):
    next_number: int = 0
    garbage: list[bytes] = []  # Nothing points to these keys any more, and they may still be there.


def is_pointer(key: bytes, value: bytes) -> bool:
    return len(value) == POINTER_BYTES and is_record_key(key)


def has_large_record(batch: Mapping[bytes, bytes | None]) -> bool:
    return any(_is_large(batch[key]) for key in batch if len(key) == RECORD_KEY_BYTES and is_record_key(key))


def _is_large(value: bytes | None) -> bool:
    """Say whether a record belongs here. So does one that could be taken for a pointer."""
    return value is not None and (len(value) >= _LARGE_BYTES or len(value) == POINTER_BYTES)


class LargeRecords:
    """The database is made for the first large record. After any failure, this object is thrown away."""

    def __init__(self, main: Database, database: Database) -> None:
        """`main` is open. This opens the other database, and the caller closes it."""
        self._main, self._database = main, database
        stored = main.db.get(STATE_KEY, verify_checksums=True)
        self._state = msgpack.decode(stored, type=RecordsState) if stored else RecordsState()
        self._patient_until_s: float | None = None  # This is set while the database's buffers are full.
        self.is_open = False
        if database.was_created():
            self._open()
        elif stored:
            raise Damage(f"its folder `{database.path.name}` is missing")

    def has_garbage(self) -> bool:
        return bool(self._state.garbage)

    def get(self, key: bytes, pointer: bytes) -> bytes:
        record = self._database.db.get(pointer + key, verify_checksums=True) if self.is_open else None
        if not isinstance(record, bytes):
            raise Damage(f"its folder `{self._database.path.name}` lacks a record")
        return record

    def create(self) -> None:
        """The folder gets its name only once it is whole, so whatever it lacks later has been lost."""
        path = self._database.path
        create_empty(draft := path.with_suffix(".new"))
        draft.rename(path)
        self._open()

    def prepare(self, records: Mapping[bytes, bytes | None], main_batch: Any, may_skip: bool) -> Any:
        """Add these writes of records to the main database's batch, with pointers for the large ones.

        Return the batch that must be written first, if there is one. Every earlier write must have ended.
        Without `may_skip`, all garbage is deleted, even if that must wait.
        """
        state, get = self._state, self._main.db.get
        olds = ((key, get(key, verify_checksums=True) or b"") for key in records)
        replaced = {key: old + key for key, old in olds if len(old) == POINTER_BYTES}
        # A record that is rewritten stays here, so that a salvage can tell that from a deletion.
        large = {k: v for k, v in records.items() if v is not None and (k in replaced or _is_large(v))}
        prepared = None
        if may_skip and self._is_better_skipped(large, replaced):
            large = {}
        elif large or state.garbage:
            prepared = self._delete_garbage()
            for number, (key, value) in enumerate(large.items(), state.next_number):
                prepared.put((pointer := number.to_bytes(POINTER_BYTES)) + key, value)
                main_batch.put(key, pointer)
            state.next_number += len(large)
        for key, small in records.items():
            if small is None:
                main_batch.delete(key)
            elif key not in large:
                main_batch.put(key, small)
        if prepared or replaced:
            state.garbage += replaced.values()
            main_batch.put(STATE_KEY, msgpack.encode(state))
        return prepared

    def _is_better_skipped(self, large: dict[bytes, bytes], replaced: dict[bytes, bytes]) -> bool:
        """Say whether this write should leave this database alone, and keep its records in the main one.

        All LevelDBs of a process share one background thread. While that is in a long compaction of the main
        database, it still empties the write buffer of that one, but not of this one.
        """
        if not self._stays_full() or len(self._state.garbage) > _MOST_GARBAGE:
            return False
        sizes = list(map(len, large.values()))
        return (
            sum(sizes) <= _SKIPPED_BYTES and POINTER_BYTES not in sizes and replaced.keys().isdisjoint(large)
        )

    def _stays_full(self) -> bool:
        """Say whether a write would have to wait, even after a short pause. Each fullness gets one pause."""
        while self._database.would_wait():
            self._patient_until_s = self._patient_until_s or monotonic() + _PATIENCE_S
            if monotonic() >= self._patient_until_s:
                return True
            sleep(_POLL_S)
        self._patient_until_s = None
        return False

    def _delete_garbage(self) -> Any:
        """Begin a batch with the deletions that are due."""
        prepared, garbage = self._database.db.write_batch(sync=True), self._state.garbage
        # A table that overlaps no other sinks to a level that no compaction rewrites, garbage and all. The
        # first key makes a table with deletions overlap the older ones.
        for key in (FIRST_KEY, *garbage) if garbage else ():
            prepared.delete(key)
        garbage.clear()
        return prepared

    def _open(self) -> None:
        sync(self._database.path.parent)  # Its name must last before anything points to it.
        self._database.open()
        self.is_open = True
        # Nothing points to the records of a write that was interrupted.
        start = self._state.next_number.to_bytes(POINTER_BYTES)
        with self._database.db.iterator(start=start, include_value=False) as unfinished:
            self._state.garbage += unfinished
