"""A topic's cursors: named offsets, each of which holds the log from there on."""

from msgspec import Struct, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.write_batch import WriteBatch
from ppmq.engine.log.log import Log


class Cursor(Struct, array_like=True):
    offset: int  # This is the last offset that it has released.
    owner: str | None  # With None, it was made for a pipeline of the config.
    lost: int = 0  # MaxBytes dropped this many messages before the cursor had released them.
    skipped: int = 0  # Its reader has not yet advanced past this many of the lost ones.


class Cursors:
    def __init__(self, writes: WriteBatch, topic_id: int, log: Log) -> None:
        self._writes = writes
        self._key = keys.owned(topic_id) + keys.CURSORS
        self._log = log
        stored = writes.get(self._key)
        self.by_name = msgpack.decode(stored, type=dict[str, Cursor]) if stored else {}
        self.configured: set[str] = set()  # These belong to the pipelines of the config.
        log.set_watermark(self, self._watermark())

    def declare(self, name: str, owner: str | None) -> Cursor:
        if name not in self.by_name:
            self.by_name[name] = Cursor(self._log.contiguous_from() - 1, owner)
            self._store()
        return self.by_name[name]

    def advance(self, cursor: Cursor, offset: int) -> None:
        if offset > cursor.offset - cursor.skipped:
            cursor.offset, cursor.skipped = max(offset, cursor.offset), max(0, cursor.offset - offset)
            self._store()

    def overtake(self, offset: int) -> None:
        """Move every cursor past this offset, and count what each loses by it."""
        for cursor in self.by_name.values():
            if (count := offset - cursor.offset) > 0:
                cursor.offset = offset
                cursor.lost += count
                cursor.skipped += count
                self._store()

    def delete(self, name: str) -> None:
        del self.by_name[name]
        self._store()

    def _watermark(self) -> int | None:
        return min((cursor.offset + 1 for cursor in self.by_name.values()), default=None)

    def _store(self) -> None:
        self._writes.put(self._key, msgpack.encode(self.by_name))
        self._log.set_watermark(self, self._watermark())
