"""Implements the store of `DataPath: mem`. Nothing in it outlives the process."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from sortedcontainers import SortedDict

from ppmq.storage.chunks import first_chunk
from ppmq.storage.interface import DuringSync, Pair, Snapshot, Usage
from ppmq.storage.quota import Quota
from ppmq.storage.undo import UndoSnapshot


class MemoryStore:
    def __init__(self, max_bytes: int | None = None) -> None:
        self._pairs: SortedDict[bytes, bytes] = SortedDict()
        self._quota = Quota(max_bytes)
        self._snapshots: list[UndoSnapshot] = []

    def get(self, key: bytes) -> bytes | None:
        return self._pairs.get(key)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Pair]:
        keys = self._pairs.irange(start, stop, inclusive=(True, False))
        return [(key, self._pairs[key]) for key in islice(keys, limit)]

    def chunk(self, start: bytes, stop: bytes) -> list[Pair]:
        keys = self._pairs.irange(start, stop, inclusive=(True, False))
        return first_chunk((key, self._pairs[key]) for key in keys)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return list(map(self.get, keys))

    def prefetch(self, keys: Iterable[bytes]) -> None:
        pass

    def snapshot(self) -> Snapshot:
        return UndoSnapshot(self, self._snapshots, in_memory=True)

    def write(self, batch: Mapping[bytes, bytes | None], during_sync: DuringSync | None = None) -> None:
        pairs, quota = self._pairs, self._quota
        for snapshot in list(self._snapshots):
            snapshot.keep(batch, lambda keys: map(pairs.get, keys))
        for key, value in batch.items():
            old = pairs.get(key)
            if old is not None:
                quota.bytes -= len(key) + len(old)
            if value is not None:
                quota.bytes += len(key) + len(value)
                pairs[key] = value
            elif old is not None:
                del pairs[key]
        if during_sync:
            during_sync()

    def pause_s(self) -> float:
        return 0

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        return self._quota.no_space_reason(wanted_bytes)

    def usage(self) -> Usage:
        return self._quota.usage()

    def set_limits(self, max_bytes: int | None, min_free_bytes: int | None) -> None:
        self._quota.max_bytes = max_bytes

    def reclaim(self, freed_bytes: int, idle: bool) -> bool:
        return False

    def reopen(self) -> None:
        """No write can fail halfway, so only the snapshots are thrown away."""
        while self._snapshots:
            self._snapshots[0].close()

    def close(self) -> None:
        self.reopen()
        self._pairs.clear()
