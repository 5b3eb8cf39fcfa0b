"""Slows writers while LevelDB's compactions are behind, before LevelDB stops them altogether."""

from ppmq.protocol.limits import MIB
from ppmq.storage.leveldb.database import Database

# At 12 unmerged tables, LevelDB stops all writes until a compaction has ended. From the first of these counts
# on, writes are held to the rate beside it, in bytes a second.
_RATES = {8: 16 * MIB, 9: 8 * MIB, 10: 4 * MIB, 11: 2 * MIB, 12: MIB}
_LONGEST_PAUSE_S = 0.1


class Pacer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._rate: int | None = None  # This is set while compactions are behind.

    def update(self) -> None:
        """Call this at each write to the database."""
        self._rate = _RATES.get(min(self._database.unmerged_tables(), max(_RATES)))

    def pause_after_s(self, size_bytes: int) -> float:
        """Return how long the writer of a commit of this size should pause."""
        if self._rate:
            self.update()
        return min(size_bytes / self._rate, _LONGEST_PAUSE_S) if self._rate else 0
