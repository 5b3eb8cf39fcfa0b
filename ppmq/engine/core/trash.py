"""Wipes the keys of deleted topics, queues and transactions, in slices that resume after a crash."""

from ppmq.engine.core import keys
from ppmq.engine.core.context import SLICE, Context, SlicedWork

_SLICE_BYTES = 1 << 18
_OWNERS_A_SLICE = 32


class Trash:
    def __init__(self, context: Context) -> None:
        self._context, self._writes = context, context.writes
        # While the trash is being emptied, no owner in it has a lower id than this.
        self._lowest_id: int | None = None
        if self._writes.scan(keys.TRASH, keys.end(keys.TRASH), 1):
            self._empty_from(0)

    def add(self, owner_id: int) -> None:
        """Delete every key under this id."""
        self._writes.put(keys.TRASH + keys.u64(owner_id), b"")
        self._empty_from(owner_id)

    def _empty_from(self, owner_id: int) -> None:
        if self._lowest_id is None:
            self._context.background.append(self._empty())
        self._lowest_id = owner_id if self._lowest_id is None else min(owner_id, self._lowest_id)

    def _empty(self) -> SlicedWork:
        writes, stop = self._writes, keys.end(keys.TRASH)
        while owners := writes.scan(keys.TRASH + keys.u64(self._lowest_id or 0), stop, _OWNERS_A_SLICE):
            self._lowest_id = keys.number(owners[-1][0][len(keys.TRASH) :])
            freed_bytes = writes.freed_bytes
            for key, _ in owners:
                yield from self._wipe(keys.number(key[len(keys.TRASH) :]))
                writes.delete(key)
                if writes.freed_bytes - freed_bytes >= _SLICE_BYTES:
                    yield
                    freed_bytes = writes.freed_bytes
            if len(owners) == _OWNERS_A_SLICE:
                yield
        self._lowest_id = None

    def _wipe(self, owner_id: int) -> SlicedWork:
        """An owner with only a few keys takes no slice of its own."""
        writes, start, limit = self._writes, keys.owned(owner_id), 4
        stop = keys.end(start)
        while True:
            pairs = writes.scan(start, stop, limit)
            size_bytes = sum(len(key) + len(value) for key, value in pairs)
            writes.update({key: None for key, _ in pairs})
            writes.freed_bytes += size_bytes
            if len(pairs) < limit:
                return
            start = pairs[-1][0]
            # A scan loads its values, which may be of any size, so the stride follows the sizes seen so far.
            limit = min(2 * limit, SLICE) if size_bytes < _SLICE_BYTES else max(1, limit // 2)
            yield
