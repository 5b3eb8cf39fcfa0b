"""Implements a store on LevelDB, in DataPath/ppmq-store."""

import errno
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import plyvel

from ppmq.protocol.errors import Error
from ppmq.storage.chunks import first_chunk
from ppmq.storage.interface import (
    RECORD_KEY_BYTES,
    DuringSync,
    Pair,
    Snapshot,
    StoreFailed,
    StoreUnusable,
    Usage,
    is_record_key,
)
from ppmq.storage.leveldb.compaction import Compaction
from ppmq.storage.leveldb.database import FAULTS, Database, cause_of, pairs_of
from ppmq.storage.leveldb.disk_space import MIB, DiskSpace
from ppmq.storage.leveldb.file_check import Damage, corrupt_table
from ppmq.storage.leveldb.folder import Folder
from ppmq.storage.leveldb.large_records import POINTER_BYTES, LargeRecords, has_large_record, is_pointer
from ppmq.storage.leveldb.pacing import Pacer
from ppmq.storage.leveldb.snapshot import LevelSnapshot

_ENTRY_BYTES = 32  # LevelDB adds about this much to a key and its tombstone.
_METADATA_BYTES = 64 << 10  # Once its manifest and LOG pass this size, LevelDB is reopened to shorten them.
_BUSY_PAUSE_S = 30  # Compactions are this far apart while the daemon is never idle.
_SEEKS_FROM = 4  # For fewer keys than this, an iterator costs more than it saves.
_MANY_MISSES = 1000
_RETRY_S = 2  # A compaction that failed is tried again after this long.
# A store of this size is cheap to rewrite, and no larger than LevelDB's own slack.
_SMALL_STORE_BYTES = 32 * MIB


class _Prepared(NamedTuple):
    database: Database
    batch: Any  # This is plyvel's batch, which writes nothing until it is told to.


class LevelStore:
    def __init__(
        self, data_path: Path, max_bytes: int | None = None, min_free_bytes: int | None = None
    ) -> None:
        self._compaction: Compaction | None = None
        self._freed_bytes = 0  # This much was deleted since the last compaction began.
        self._written_bytes = 0  # This much was written since the last compaction began.
        self._last_pass_s = monotonic()
        self._retry_s = 0.0
        self._metadata_bytes = 0
        self._misses = 0  # This many keys were not found since the last call of `reclaim`.
        self._writer = ThreadPoolExecutor(1, "ppmq-checkpoint")
        # This is the write that runs in the background, and its batch, in case it must be written again.
        self._writing: tuple[Future[bool], Mapping[bytes, bytes | None]] | None = None
        self._snapshots: list[LevelSnapshot] = []
        self._pinned = False  # A snapshot may have kept tables that LevelDB would have deleted.
        try:
            with ExitStack() as opened:
                opened.callback(self._writer.shutdown)
                self._folder = Folder(data_path)
                opened.callback(self._folder.close)
                self.path, self.pacer = self._folder.path, Pacer(self._folder.main)
                self._folder.check()
                self._space = DiskSpace(self._folder, max_bytes, min_free_bytes)
                opened.callback(self._space.close)
                self._open()
                opened.callback(self._close_db)
                self._space.full()  # Asking this allocates the reserve.
                self._opened = opened.pop_all()
        except (plyvel.CorruptionError, Damage) as fault:
            raise self._error(fault) from fault
        except FAULTS as fault:
            raise StoreUnusable(f"cannot open the store in {data_path}: {cause_of(fault)}") from fault

    def get(self, key: bytes) -> bytes | None:
        try:
            value: bytes | None = self._db.get(key, verify_checksums=True)
            if value is None:
                self._misses += 1
            elif len(value) == POINTER_BYTES and is_record_key(key):
                return self._large.get(key, value)
        except FAULTS as fault:
            raise self._error(fault) from fault
        return value

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """One iterator reads and checks a block once for all its keys, where `get` would do so for each."""
        if len(keys) < _SEEKS_FROM:
            return list(map(self.get, keys))
        values: list[bytes | None] = []
        cursor = self._db.raw_iterator(verify_checksums=True)
        try:
            for key in keys:
                cursor.seek(key)
                value = cursor.value() if cursor.valid() and cursor.key() == key else None
                values.append(self.get(key) if value is None or len(value) == POINTER_BYTES else value)
        except FAULTS as fault:
            raise self._error(fault) from fault
        finally:
            cursor.close()
        return values

    def scan(self, start: bytes, stop: bytes, limit: int, but: Container[bytes] = ()) -> list[Pair]:
        pairs: list[Pair] = []
        # The plain iterator would end silently at damage.
        cursor = self._db.raw_iterator(verify_checksums=True)
        try:
            cursor.seek(start)
            while limit and cursor.valid() and (key := cursor.key()) < stop:
                if key not in but:
                    pairs.append((key, cursor.value()))
                    limit -= 1
                if limit:  # A needless step could walk many tombstones.
                    cursor.next()
            return list(self._resolved(pairs)) if self._large.is_open else pairs
        except FAULTS as fault:
            raise self._error(fault) from fault
        finally:
            cursor.close()

    def chunk(self, start: bytes, stop: bytes) -> list[Pair]:
        try:
            with closing(self._db.raw_iterator(verify_checksums=True)) as cursor:
                return first_chunk(self._resolved(pairs_of(cursor, start, stop)))
        except FAULTS as fault:
            raise self._error(fault) from fault

    def prefetch(self, keys: Iterable[bytes]) -> None:
        pass

    def snapshot(self) -> Snapshot:
        records = self._folder.records.db if self._large.is_open else None
        return LevelSnapshot(self._db, records, self._snapshots)

    def write(self, batch: Mapping[bytes, bytes | None], during_sync: DuringSync | None = None) -> None:
        self.finish_write()
        self._complete(batch, lambda: self._write_prepared(self._prepare(batch)))

    def begin_write(self, batch: Mapping[bytes, bytes | None], then: Callable[[], None]) -> None:
        """Write in the background, and call `then` there if that succeeds. `finish_write` has the outcome.

        The batch must stay unchanged meanwhile. Reads may go on, and see all of it or none.
        """
        self.finish_write()
        try:
            prepared = self._prepare(batch)
        except FAULTS as fault:
            raise self._error(fault) from fault

        def write() -> bool:
            has_new_log = self._write_prepared(prepared)
            then()
            return has_new_log

        self._writing = self._writer.submit(write), batch

    def finish_write(self) -> None:
        if writing := self._writing:
            self._writing = None
            self._complete(writing[1], writing[0].result)

    def abandon_write(self) -> None:
        """Wait until the background no longer uses LevelDB, whatever the outcome of its write."""
        if writing := self._writing:
            self._writing = None
            wait([writing[0]])

    def expect_write(self, size_bytes: int) -> None:
        """Count bytes that the next opening will write, so that the reserve is left large enough for them."""
        self._space.store_bytes += size_bytes

    def mark_format(self) -> None:
        """Make older programs refuse the store, before anything is written that they could not read."""
        try:
            self._folder.mark_format()
        except OSError as fault:
            raise self._error(fault) from fault

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        try:
            self._is_compacting()  # A compaction that has just ended has made room, which this call measures.
            return self._space.no_space_reason(wanted_bytes)
        except FAULTS as fault:
            raise self._error(fault) from fault

    def usage(self) -> Usage:
        space = self._space
        self.finish_write()
        try:
            self._measure()
            return Usage(space.store_bytes, space.max_bytes, space.free_bytes(), space.full())
        except FAULTS as fault:
            raise self._error(fault) from fault

    def set_limits(self, max_bytes: int | None, min_free_bytes: int | None) -> None:
        self._space.set_limits(max_bytes, min_free_bytes)

    def reclaim(self, freed_bytes: int, idle: bool) -> bool:
        self._freed_bytes += max(0, freed_bytes)
        misses, self._misses = self._misses, 0
        self.finish_write()
        try:
            if self._is_compacting() or monotonic() < self._retry_s:
                return True
            if self._snapshots:  # Snapshots pin the tables, so a compaction would only add to them.
                self._pinned = True
                return True
            if self._pinned and (idle or self._space.full()):
                self.reopen()
            self._fit_table_cache(misses)
            self._measure()
            pending = self._compact_if_worthwhile(idle)
            self._space.full()  # Asking this restores the reserve.
            return pending or self._pinned
        except FAULTS as fault:
            raise self._error(fault) from fault

    def reopen(self) -> None:
        self._close_db()
        try:
            self._folder.check()
            self._space.free_for_compaction()
            self._open()
        except FAULTS as fault:
            raise self._error(fault) from fault

    def close(self) -> None:
        self._opened.close()

    def _databases(self) -> list[Database]:
        return [self._folder.main, self._folder.records] if self._large.is_open else [self._folder.main]

    def _resolved(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        for key, value in pairs:
            yield key, self._large.get(key, value) if is_pointer(key, value) else value

    def _prepare(self, batch: Mapping[bytes, bytes | None]) -> list[_Prepared]:
        """Build LevelDB's batches in the order in which they must be written, and make room for them."""
        folder, large, main_batch = self._folder, self._large, self._db.write_batch(sync=True)
        # A program that knows only format 1 may still open the store, and could not follow a pointer.
        if not large.is_open and folder.has_current_format() and has_large_record(batch):
            self._space.free_for_write(MIB // 4)
            large.create()
        put, delete, records, freed_bytes = main_batch.put, main_batch.delete, {}, 0
        for key, value in batch.items():
            if value is None:
                freed_bytes += 2 * len(key) + _ENTRY_BYTES
            if len(key) == RECORD_KEY_BYTES and large.is_open and is_record_key(key):
                records[key] = value
            elif value is None:
                delete(key)
            else:
                put(key, value)
        prepared = [_Prepared(folder.main, main_batch)]
        if large.is_open and (first := large.prepare(records, main_batch, may_skip=bool(batch))):
            prepared.insert(0, _Prepared(folder.records, first))
        size = sum(each.batch.approximate_size() for each in prepared)
        # LevelDB may turn its log into a table during this write, which needs room too.
        self._space.free_for_write(size + sum(each.database.log_bytes for each in prepared) + MIB // 4)
        self._freed_bytes += freed_bytes
        self._written_bytes += size
        self._space.store_bytes += size
        self.pacer.update()
        return prepared

    def _write_prepared(self, prepared: list[_Prepared]) -> bool:
        """Make the batches durable, and return whether LevelDB has begun a new log for one."""
        has_new_log = False
        for database, batch in prepared:
            batch.write()
            has_new_log |= database.note_written()
        return has_new_log

    def _complete(self, batch: Mapping[bytes, bytes | None], write: Callable[[], bool]) -> None:
        try:
            try:
                has_new_log = write()
            except plyvel.IOError as fault:
                if not _out_of_space(fault):
                    raise
                # Reopening frees space from the reserve. If the batch did land, a second write is harmless.
                self.reopen()
                has_new_log = self._write_prepared(self._prepare(batch))
            if has_new_log:
                self._measure()
        except FAULTS as fault:
            self._close_db()  # After a failed append, LevelDB would go on confirming writes and lose them.
            raise self._error(fault) from fault

    def _open(self) -> None:
        main, records = self._folder.main, self._folder.records
        try:
            main.open()
            self._db, self._large = main.db, LargeRecords(main, records)
            self._measure()
        except BaseException:
            main.close()
            records.close()
            raise

    def _close_db(self) -> None:
        self.abandon_write()
        while self._snapshots:
            self._snapshots[0].close()
        self._pinned = False
        if self._compaction:
            self._compaction.stop()
            self._freed_bytes += self._compaction.garbage_bytes
            self._retry_s = monotonic() + _RETRY_S
            self._compaction = None
        self._folder.main.close()
        self._folder.records.close()

    def _measure(self) -> None:
        self._metadata_bytes = self._space.store_bytes = 0
        for database in self._databases():
            logs_bytes, metadata_bytes = database.measure()
            self._metadata_bytes += metadata_bytes
            self._space.store_bytes += database.tables_bytes() + logs_bytes + metadata_bytes

    def _is_compacting(self) -> bool:
        if self._compaction and not self._compaction.is_alive():
            # Only a write shows whether the compaction failed. If so, `_close_db` counts its garbage again.
            self.finish_write()
            self._complete({}, self._write_nothing)
            self._compaction = None
            self._measure()
        return self._compaction is not None

    def _fit_table_cache(self, misses: int) -> None:
        """Keep many tables open if new keys are being looked up in a large index.

        Each such lookup asks a table of every level, and opening one takes about ten times as long as that.
        """
        main = self._folder.main
        if not main.could_keep_more_tables():
            main.keeps_many_tables = False
        elif misses >= _MANY_MISSES and not main.keeps_many_tables:
            main.keeps_many_tables = True
            self.reopen()

    def _write_nothing(self) -> bool:
        return self._write_prepared([_Prepared(d, d.db.write_batch(sync=True)) for d in self._databases()])

    def _compact_if_worthwhile(self, idle: bool) -> bool:
        """Compact if that frees a fixed share of the store, and return whether one runs or is due.

        The share keeps the rewriting in proportion to the gain.
        """
        space = self._space
        size, full = space.store_bytes, space.full()
        least_bytes = min(MIB // 4, (space.max_bytes or 4 * MIB) // 16)
        spare_bytes = min(least_bytes, _METADATA_BYTES) + size // 100
        if self._metadata_bytes > spare_bytes and (idle or full or self._metadata_bytes > MIB):
            self.reopen()
        garbage_bytes = self._freed_bytes
        if size <= _SMALL_STORE_BYTES:
            # In a small store overwritten keys matter too, and nobody reports those.
            garbage_bytes = max(garbage_bytes, self._written_bytes // 2)
        if garbage_bytes < max(least_bytes, size // (16 if full else 4)):
            return False
        is_near_limit = space.max_bytes is not None and size > space.max_bytes // 2
        if not (idle or full or is_near_limit or monotonic() > self._last_pass_s + _BUSY_PAUSE_S):
            return True
        if self._large.has_garbage():
            self.write({})  # An empty write deletes it without fail.
        if not all(database.tables_bytes() for database in self._databases()):
            # A first table would go straight to a deep level, garbage and all, where no compaction rewrites
            # it. Reopening puts it on the top level.
            self.reopen()
        space.free_for_compaction()
        self._last_pass_s = monotonic()
        self._freed_bytes = self._written_bytes = 0
        self._compaction = Compaction([each.db for each in reversed(self._databases())], garbage_bytes)
        self._compaction.start()
        return True

    def _error(self, fault: Exception) -> Error:
        if isinstance(fault, plyvel.CorruptionError):
            for database in self._folder.databases():
                if table := corrupt_table(database.path):
                    return self._folder.damaged(f"{database.path.name}/{table} is corrupt")
        if isinstance(fault, plyvel.CorruptionError | Damage):
            return self._folder.damaged(cause_of(fault))
        return StoreFailed(f"the store in {self._folder.path} failed: {cause_of(fault)}")


def _out_of_space(fault: Exception) -> bool:
    return cause_of(fault).endswith((os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)))
