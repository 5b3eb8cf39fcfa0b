"""The real JournaledStore, over a stand-in for LevelDB, and held against what it has confirmed."""

from itertools import islice

from sortedcontainers import SortedDict

from ppmq.storage.chunks import first_chunk
from ppmq.storage.interface import StoreFailed, Usage
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.journaled_store import GENERATION_KEY, JournaledStore
from tests.simulation.disk import Killed

_WRITE_WEIGHT = 3  # LevelDB writes more seldom than the journal, so each of its writes fails more often.


class Level:
    """It behaves as LevelStore does, and outlives the process. A failed write lands whole or not at all."""

    def __init__(self, disk):
        self.path = self._disk = disk
        self.pairs = SortedDict()
        self._is_open = False
        self._steps = None  # This is what is left of the write in the background.
        self._failure = None  # That write has failed, and nobody has asked yet.
        disk.background = self._run_background

    def get(self, key):
        assert self._is_open, "LevelDB was used after a failure"
        return self.pairs.get(key)

    def get_many(self, keys):
        return list(map(self.get, keys))

    def scan(self, start, stop, limit, but=()):
        assert self._is_open, "LevelDB was used after a failure"
        if self._disk.random.random() < self._disk.failure_rate / 50:
            raise StoreFailed("a read failed")
        keys = (key for key in self.pairs.irange(start, stop, (True, False)) if key not in but)
        return [(key, self.pairs[key]) for key in islice(keys, limit)]

    def chunk(self, start, stop):
        return first_chunk((key, self.pairs[key]) for key in self.pairs.irange(start, stop, (True, False)))

    def write(self, batch):
        self.finish_write()
        try:
            self._write(batch)
        except StoreFailed:
            self._is_open = False
            raise

    def begin_write(self, batch, then):
        self.finish_write()
        self._disk.events["checkpoints"] += 1
        self._steps = [lambda: self._write(batch), then]

    def finish_write(self):
        assert self._is_open, "LevelDB was used after a failure"
        while self._steps:
            self._step()
        if self._failure:
            self._is_open = False
            raise self._failure

    def abandon_write(self):
        while self._steps:
            self._step()

    def lose_process(self):
        self._steps = None

    def reopen(self):
        self.abandon_write()
        self._is_open, self._failure = False, None
        self._disk.drop_caches()
        journal.check(self._disk)
        if self._disk.random.random() < self._disk.failure_rate * _WRITE_WEIGHT:
            raise StoreFailed("it cannot be opened")
        self._is_open = True

    @property
    def pacer(self):
        return self

    def pause_after_s(self, size_bytes):
        if not size_bytes or self._disk.random.random() >= self._disk.failure_rate:
            return 0
        self._disk.events["pauses for compaction"] += 1
        return 0.1

    def no_space_reason(self, wanted_bytes):
        return "the disk is full" if self._disk.is_full and wanted_bytes > 0 else None

    def usage(self):
        self.finish_write()
        return Usage(0, None, None, self._disk.is_full)

    def reclaim(self, freed_bytes, idle):
        self.finish_write()
        return False

    def mark_format(self):
        pass

    def close(self):
        self._is_open = False

    def _run_background(self):
        if self._steps and self._disk.random.random() < 0.1:
            self._step()

    def _step(self):
        (step, *rest), self._steps = self._steps, None
        try:
            step()
        except StoreFailed as failure:
            self._failure = failure
        else:
            self._steps = rest

    def _write(self, batch):
        fault = self._disk.draw_fault(_WRITE_WEIGHT)
        if not fault or self._disk.random.random() < 0.5:
            self.land(batch)
        if fault:
            raise fault if isinstance(fault, Killed) else StoreFailed("a write failed")

    def land(self, batch):
        _apply(batch, self.pairs)
        self._disk.note_synced(b"\0".join(filter(None, batch.values())))


class History:
    """The writes that the store has confirmed, and the one whose outcome is unknown."""

    def __init__(self):
        self.confirmed, self.unknown = {}, {}

    def compare(self, found):
        if found != self.confirmed:
            _apply(self.unknown, self.confirmed)
            wrong = sorted({key for key, _ in found.items() ^ self.confirmed.items()})
            assert not wrong, f"the store has lost, torn or revived a write, at {wrong[:3]}"
        self.unknown = {}


class CheckedStore(JournaledStore):
    def __init__(self, level, history):
        self._history, self._syncing = history, {}
        level.reopen()
        super().__init__(level)
        self._compare()

    def get(self, key):
        value = super().get(key)
        latest = self._syncing.get(key, self._history.confirmed.get(key))
        assert value == latest, f"the store gave an old value of {key}"
        return value

    def get_many(self, keys):
        values = super().get_many(keys)
        assert values == list(map(self.get, keys)), "the store gave other values for several keys at once"
        return values

    def write(self, batch, during_sync=None):
        self._history.unknown = self._syncing = dict(batch)
        try:
            super().write(batch, during_sync)
        finally:
            self._syncing = {}
        self._history.unknown = {}
        _apply(batch, self._history.confirmed)

    def reopen(self):
        super().reopen()
        self._compare()

    def _compare(self):
        """Opening has copied the whole journal into LevelDB."""
        found = dict(dict.items(self._level.pairs))
        found.pop(GENERATION_KEY, None)
        self._history.compare(found)


def _apply(batch, pairs):
    for key, value in batch.items():
        if value is None:
            pairs.pop(key, None)
        else:
            pairs[key] = value
