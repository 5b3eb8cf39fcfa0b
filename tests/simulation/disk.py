"""A store whose calls fail at random. The engine's pending writes are all that is unsynced."""

import re

from ppmq.storage.interface import StoreFailed
from ppmq.storage.memory import MemoryStore

TOKEN = re.compile(rb"<(\d+)>")


class Disk(MemoryStore):
    def __init__(self, random):
        super().__init__()
        self._random = random
        self.failure_rate = 0.0
        self.full = False
        self.tokens = set()  # of all messages that were ever synced

    def write(self, batch, during_sync=None):
        """One that fails has landed or not, by a coin's toss."""
        if during_sync and self._random.random() < 0.5:
            during_sync()
        fails = self._random.random() < self.failure_rate
        if not fails or self._random.random() < 0.5:
            self.land(batch)
        if fails:
            raise StoreFailed("a write failed")

    def land(self, batch):
        super().write(batch)
        self.tokens.update(int(token) for value in batch.values() for token in TOKEN.findall(value or b""))

    def scan(self, start, stop, limit):
        if self._random.random() < self.failure_rate / 20:
            raise StoreFailed("a read failed")
        return super().scan(start, stop, limit)

    def no_space_reason(self, wanted_bytes):
        return "the disk is full" if self.full and wanted_bytes > 0 else None
