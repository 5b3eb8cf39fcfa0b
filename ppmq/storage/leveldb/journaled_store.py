"""Puts a journal in front of LevelDB, so that a commit waits for one sync in place and for nothing else.

Commits wait in memory too, until a checkpoint writes them to LevelDB in one synced batch. That batch also
stores the next generation, and only the journal's entries of that one and of its successor count. When half
of the journal is full, its checkpoint runs in the background while the other half takes the commits.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from msgspec import msgpack, structs

from ppmq.storage.chunks import END
from ppmq.storage.interface import DuringSync, Pair, Snapshot, StoreFailed, StoreUnusable, Usage
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.journal import HALF_BYTES, Generation, Journal
from ppmq.storage.leveldb.store import LevelStore
from ppmq.storage.overlay import Overlay

GENERATION_KEY = END + b"generation"  # This key sorts beyond every scan.
_ENTRY_BYTES = HALF_BYTES * 3 // 4  # A larger commit goes straight to LevelDB.
# Waiting for a checkpoint pays where it saves rewrites of many keys. A few large values only take memory.
_BULK_BYTES, _BULK_KEYS = HALF_BYTES // 3, 512
_MOST_KEYS = 4096  # In memory a small pair takes several times its size in the journal.
_IDLE_BYTES = 16 << 10  # The reclaiming of space leaves this much in the journal, which saves it a sync.
_BUSY_BYTES = 256 << 10  # While commits go on and there is room, it waits until this much is deleted.

_encode = msgpack.Encoder().encode
decode_batch = msgpack.Decoder(dict[bytes, bytes | None]).decode

log = logging.getLogger("ppmq")


class JournaledStore:
    def __init__(self, level: LevelStore) -> None:
        """Take ownership of `level`, which is closed even if the journal cannot be opened."""
        self._level = level
        self._recent = Overlay()  # These writes are in the journal's current half, and not in LevelDB.
        self._recent_bytes = 0
        self._older = Overlay()  # These are in its other half, and in LevelDB or on their way there.
        self._other_half_is_free = False
        self._freed_bytes = 0  # The values that the recent writes have deleted had this size.
        self._unpaused_bytes = 0  # This much was committed since the last call of `pause_s`.
        with ExitStack() as opened:
            opened.callback(level.close)
            try:
                self._journal = Journal(level.path)
                opened.callback(self._journal.close)
                opened.callback(level.abandon_write)
                self._replay()
            except (OSError, StoreFailed) as fault:
                raise StoreUnusable(f"cannot open the store in {level.path}: {fault}") from fault
            self._opened = opened.pop_all()

    def get(self, key: bytes) -> bytes | None:
        if key in self._recent:
            return self._recent[key]
        return self._older[key] if key in self._older else self._level.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._recent.get_many(keys, partial(self._older.get_many, below=self._level.get_many))

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Pair]:
        recent, stop = self._recent.head(start, stop, limit)
        older, stop = self._older.head(start, stop, limit + len(recent))
        if not ((recent or older) and limit):
            return self._level.scan(start, stop, limit)
        overlay = older | recent
        pairs = self._level.scan(start, stop, limit, but=overlay)
        pairs += [(key, value) for key, value in overlay.items() if value is not None]
        return sorted(pairs)[:limit]

    def chunk(self, start: bytes, stop: bytes) -> list[Pair]:
        self._checkpoint_recent()
        return self._level.chunk(start, stop)

    def prefetch(self, keys: Iterable[bytes]) -> None:
        pass

    def snapshot(self) -> Snapshot:
        self._checkpoint_recent()
        return self._level.snapshot()

    def write(self, batch: Mapping[bytes, bytes | None], during_sync: DuringSync | None = None) -> None:
        if self._older and self._other_half_is_free:  # Its checkpoint has ended, so its memory can go.
            self._level.finish_write()
            self._older = Overlay()
        # The values are measured first, so that a large commit is never copied for nothing.
        is_small = self._journal.generation and sum(map(len, filter(None, batch.values()))) <= _ENTRY_BYTES
        if not is_small or len(entry := _encode(batch)) > _ENTRY_BYTES or not self._make_room(len(entry)):
            self._level.mark_format()
            self._unpaused_bytes += sum(len(key) + len(value or b"") for key, value in batch.items())
            self._checkpoint(batch)
            return
        self._recent.update(batch)
        self._recent_bytes += len(entry)
        self._unpaused_bytes += len(entry)
        try:
            self._journal.append(entry, during_sync)
        except OSError as fault:
            # On a copy-on-write file system the disk may be full. LevelDB can then still use the reserve.
            log.warning("cannot write to the journal in %s: %s", self._level.path, fault)
            self._checkpoint({})

    def pause_s(self) -> float:
        size_bytes, self._unpaused_bytes = self._unpaused_bytes, 0
        return self._level.pacer.pause_after_s(size_bytes)

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        cause = self._level.no_space_reason(wanted_bytes + self._recent_bytes)
        if cause and self._recent:
            # The journal counts each version of a key, so ask again after a checkpoint.
            self._checkpoint_recent()
            return self._level.no_space_reason(wanted_bytes)
        return cause

    def usage(self) -> Usage:
        usage = self._level.usage()
        return structs.replace(usage, bytes=usage.bytes + self._recent_bytes)

    def set_limits(self, max_bytes: int | None, min_free_bytes: int | None) -> None:
        self._level.set_limits(max_bytes, min_free_bytes)

    def reclaim(self, freed_bytes: int, idle: bool) -> bool:
        self._freed_bytes += freed_bytes
        enough_bytes = _IDLE_BYTES if idle or self._level.usage().full else _BUSY_BYTES
        if self._freed_bytes >= enough_bytes or (idle and self._recent_bytes >= _IDLE_BYTES):
            self._checkpoint_recent()
        freed_bytes = 0
        if not self._recent:  # A compaction could not drop what only the journal knows to be deleted.
            freed_bytes, self._freed_bytes = self._freed_bytes, 0
        return self._level.reclaim(freed_bytes, idle)

    def reopen(self) -> None:
        self._level.reopen()
        try:
            self._replay()
        except OSError as fault:
            raise StoreFailed(f"the store in {self._level.path} failed: {fault}") from fault

    def close(self) -> None:
        """Close without a checkpoint. What is only in the journal stays there, as after a kill."""
        self._level.expect_write(self._recent_bytes)
        self._opened.close()

    def _replay(self) -> None:
        """Copy the journal into LevelDB. Its last entry may not be synced, so nothing is read before that."""
        self._journal.generation = None
        self._recent, self._older, self._recent_bytes = Overlay(), Overlay(), 0
        if stored := self._level.get(GENERATION_KEY):
            for entry in journal.batches(self._journal.read(), msgpack.decode(stored, type=Generation)):
                self._recent.update(decode_batch(entry))
        if self._recent:
            self._write_through({}, 0)

    def _make_room(self, size_bytes: int) -> bool:
        """Switch to the journal's other half if the current one is full. Say whether there is room now."""
        current = self._journal.generation
        if not current:
            return False
        is_bulky = self._recent_bytes > _BULK_BYTES and len(self._recent) < _BULK_KEYS
        if self._journal.has_room(size_bytes) and not is_bulky and len(self._recent) < _MOST_KEYS:
            return True
        self._level.finish_write()
        if not self._other_half_is_free:
            self._journal.generation = None
            return False
        following = current.successor(self._journal.position)
        self._recent[GENERATION_KEY] = _encode(following)
        self._other_half_is_free = False
        self._level.begin_write(self._recent, partial(self._free_half, current.half))
        self._older, self._recent, self._recent_bytes = self._recent, Overlay(), 0
        self._journal.begin(following)
        return True

    def _free_half(self, half: int) -> None:
        """This runs in the background, after the half's checkpoint."""
        with suppress(OSError):  # The next switch then resets the whole journal instead.
            self._journal.free_half(half)
            self._other_half_is_free = True

    def _checkpoint_recent(self) -> None:
        self._level.finish_write()
        if self._recent:
            self._checkpoint({})

    def _checkpoint(self, batch: Mapping[bytes, bytes | None]) -> None:
        """Write the recent commits and this batch to LevelDB, and wait for that."""
        if self._journal.generation:
            self._journal.begin(self._write_through(batch, self._journal.position))
            return
        generation = self._write_through(batch, 0)
        with suppress(OSError):  # If this fails, the next write tries again.
            self._journal.reset(generation)
            self._other_half_is_free = True

    def _write_through(self, batch: Mapping[bytes, bytes | None], start: int) -> Generation:
        generation = Generation(os.urandom(8), start)  # It is random, so that no payload passes for an entry.
        self._level.write({**self._recent, **batch, GENERATION_KEY: _encode(generation)})
        self._recent, self._older, self._recent_bytes = Overlay(), Overlay(), 0
        return generation
