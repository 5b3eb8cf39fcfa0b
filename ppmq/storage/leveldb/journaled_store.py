"""Puts a journal in front of LevelDB, to make small commits cheaper.

Such commits wait in memory too, until a checkpoint writes them to LevelDB in one synced batch. That batch
also stores a new generation, and only the journal's entries of the stored generation count.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress

from msgspec import msgpack, structs

from ppmq.storage.chunks import END
from ppmq.storage.interface import DuringSync, Pair, Snapshot, StoreFailed, StoreUnusable, Usage
from ppmq.storage.leveldb.journal import Generation, Journal
from ppmq.storage.leveldb.store import LevelStore

_GENERATION = END + b"generation"  # This key sorts beyond every scan.
_ENTRY_KEYS = 64
_ENTRY_BYTES = 32 << 10
_RECENT_KEYS = 512  # This is kept small, since each scan looks through all recent keys.

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(dict[bytes, bytes | None]).decode

log = logging.getLogger("ppmq")


class JournaledStore:
    def __init__(self, level: LevelStore) -> None:
        """Take ownership of `level`, which is closed even if the journal cannot be opened."""
        self._level = level
        # These writes are in the journal, and not yet in LevelDB.
        self._recent: dict[bytes, bytes | None] = {}
        self._recent_bytes = 0
        self._generation = Generation(b"", 0)
        with ExitStack() as opened:
            opened.callback(level.close)
            try:
                self._journal = Journal(level.path)
                opened.callback(self._journal.close)
                self._replay()
            except (OSError, StoreFailed) as fault:
                raise StoreUnusable(f"cannot open the store in {level.path}: {fault}") from fault
            self._opened = opened.pop_all()

    def get(self, key: bytes) -> bytes | None:
        return self._recent[key] if key in self._recent else self._level.get(key)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Pair]:
        recent = {key: value for key, value in self._recent.items() if start <= key < stop}
        if not (recent and limit):
            return self._level.scan(start, stop, limit)
        pairs = self._level.scan(start, stop, limit, but=recent)
        pairs += [(key, value) for key, value in recent.items() if value is not None]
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
        is_small = len(batch) <= _ENTRY_KEYS and sum(map(len, filter(None, batch.values()))) <= _ENTRY_BYTES
        if not is_small or len(self._recent) >= _RECENT_KEYS:
            self._checkpoint(batch, self._journal.position)
        elif not self._journal.has_room(entry := _encode(batch)):
            self._checkpoint(batch, 0)
            with suppress(OSError):  # If this fails, the next write tries again.
                self._journal.wrap_around()
        else:
            try:
                self._journal.append(self._generation, entry, during_sync)
            except OSError as fault:
                # On a copy-on-write file system the disk may be full. LevelDB can then still write, using the
                # reserve.
                log.warning("cannot write to the journal in %s: %s", self._level.path, fault)
                self._checkpoint(batch, self._journal.position)
            else:
                self._recent.update(batch)
                self._recent_bytes += len(entry)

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
        self._checkpoint_recent()
        return self._level.reclaim(freed_bytes, idle)

    def reopen(self) -> None:
        self._recent, self._recent_bytes = {}, 0
        self._level.reopen()
        try:
            self._replay()
        except OSError as fault:
            raise StoreFailed(f"the store in {self._level.path} failed: {fault}") from fault

    def close(self) -> None:
        """Close without a checkpoint. What is only in the journal stays there, as after a kill."""
        self._opened.close()

    def _replay(self) -> None:
        """Copy the journal into LevelDB.

        Its last entry may not have been synced, so nothing is read before that.
        """
        self._journal.mark_full()
        if stored := self._level.get(_GENERATION):
            for entry in self._journal.batches(msgpack.decode(stored, type=Generation)):
                self._recent.update(_decode(entry))
        self._checkpoint_recent()

    def _checkpoint_recent(self) -> None:
        if self._recent:
            self._checkpoint({}, self._journal.position)

    def _checkpoint(self, batch: Mapping[bytes, bytes | None], start: int) -> None:
        # The tag is random, so that no payload can pass for an entry.
        generation = Generation(os.urandom(8), start)
        self._level.write({**self._recent, **batch, _GENERATION: _encode(generation)})
        self._recent, self._recent_bytes, self._generation = {}, 0, generation
