"""The writes that wait for the next commit. They are laid over the store, so the engine reads its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from ppmq.engine.core import keys
from ppmq.protocol.limits import SECOND_NS
from ppmq.storage.interface import Pair, Store
from ppmq.storage.overlay import Overlay

_LAZY_NS = SECOND_NS // 4  # Lazy writes wait at most this long for a commit that they can share.
_DEFERRED_NS = 10 * SECOND_NS  # Those of MQTT's QoS 0 wait this long, which spares flash memory.


class Saveable(Protocol):
    def save(self) -> None:
        """Put whatever has changed into the write batch."""


class WriteBatch:
    """Every write asks for a sync at the end of its turn, unless it is made inside `lazy` or `deferred`.

    A turn whose only urgent writes are in `ahead` commits just those. The rest then waits like a lazy write.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.pending = Overlay()
        self.dirty: dict[Saveable, None] = {}
        self.needs_sync = False
        # These are new records and receipts, from which a start can redo the rest of a publish. `get` and
        # `scan` do not see them before their commit.
        self.ahead: dict[bytes, bytes] = {}
        # This is set while a lazy write waits that later records depend on, such as a topic or a message.
        self.must_be_whole = False
        self.redo_effort = 0  # After a crash now, a start would spend this much on redoing publishes.
        outer: list[bool] = []
        self.lazy, self.deferred = _LazyScope(self, _LAZY_NS, outer), _LazyScope(self, _DEFERRED_NS, outer)
        self.wait_ns = _DEFERRED_NS  # The most urgent lazy write since the last commit may wait this long.
        self.commits = 0
        self.added_bytes = 0  # This many bytes of messages were added since the last commit.
        self.freed_bytes = 0  # This many were freed since the store was last told so.

    def put(self, key: bytes, value: bytes | None) -> None:
        """Set a key, or delete it if the value is None."""
        self.pending[key] = value
        self.needs_sync = True

    def delete(self, key: bytes) -> None:
        self.put(key, None)

    def update(self, pairs: Mapping[bytes, bytes | None]) -> None:
        self.pending.update(pairs)
        self.needs_sync = True

    def count_freed(self, key: bytes, size_bytes: int) -> None:
        """Call this before a value is replaced. One that never reached the store leaves nothing there."""
        if key not in self.pending:
            self.freed_bytes += size_bytes

    def mark_dirty(self, part: Saveable) -> None:
        """Have the part saved once before the next commit, however often it changes until then."""
        self.dirty[part] = None
        self.needs_sync = True

    def unmark(self, part: Saveable) -> None:
        self.dirty.pop(part, None)

    def sync_all(self) -> None:
        """Have this turn commit the lazy writes too, because a reply will vouch for them."""
        self.needs_sync = True

    def join_ahead(self) -> None:
        """Make ordinary writes of those in `ahead`."""
        if self.ahead:
            self.update(self.ahead)
            self.ahead = {}

    def housekeeping(self) -> AbstractContextManager[None]:
        """Return a scope for work that a restart would do again. It joins any commit that is put off."""
        return nullcontext() if self.is_empty() else self.deferred

    def is_empty(self) -> bool:
        return not (self.pending or self.dirty)

    def get(self, key: bytes) -> bytes | None:
        return self.pending[key] if key in self.pending else self.store.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return self.pending.get_many(keys, self.store.get_many)

    def prefetch(self, keys: Iterable[bytes]) -> None:
        """Announce a `get` of each key, so that a remote store is asked only once."""
        self.store.prefetch(key for key in keys if key not in self.pending)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Pair]:
        pending, stop = self.pending.head(start, stop, limit)
        if not pending:
            return self.store.scan(start, stop, limit)
        deleted = sum(value is None for value in pending.values())
        merged = dict(self.store.scan(start, stop, limit + deleted)) | pending
        return sorted((key, value) for key, value in merged.items() if value is not None)[:limit]

    def items(self, prefix: bytes) -> Iterator[Pair]:
        """Yield every pair with this prefix, which is cut from the keys."""
        start = prefix
        while pairs := self.scan(start, keys.end(prefix), 1000):
            yield from ((key[len(prefix) :], value) for key, value in pairs)
            start = pairs[-1][0] + b"\0"

    def save_dirty(self) -> None:
        while self.dirty:
            self.dirty.popitem()[0].save()

    def commit(self, during_sync: Callable[[], None] | None = None) -> None:
        """Make one atomic, synced write. If it raises, the engine must be thrown away.

        The store may call `during_sync` while it waits for the disk. Any writes of that call must be lazy,
        and belong to the next commit.
        """
        self.join_ahead()
        self.save_dirty()
        self.needs_sync = self.must_be_whole = False
        self.added_bytes, self.redo_effort, self.wait_ns = 0, 0, _DEFERRED_NS
        if batch := self.pending:
            self.pending = Overlay()
            self._write(batch, during_sync)

    def commit_ahead(self, during_sync: Callable[[], None] | None) -> None:
        """Do as `commit` does, for the writes in `ahead` alone."""
        batch, self.ahead = self.ahead, {}
        self._write(batch, during_sync)

    def _write(self, batch: Mapping[bytes, bytes | None], during_sync: Callable[[], None] | None) -> None:
        self.store.write(batch, during_sync)
        assert not self.needs_sync, "something asked for a sync during the write"
        self.commits += 1


class _LazyScope:
    """A scope for writes that nobody waits for, such as unconfirmed acks. They join a later commit.

    The outermost scope says how long they may wait.
    """

    def __init__(self, batch: WriteBatch, wait_ns: int, outer: list[bool]) -> None:
        self._batch, self._wait_ns = batch, wait_ns
        self._outer = outer  # For each open scope, this has whether a sync was asked for before it.

    def __enter__(self) -> None:
        self._outer.append(self._batch.needs_sync)
        self._batch.needs_sync = False

    def __exit__(self, *_: object) -> None:
        batch, before = self._batch, self._outer.pop()
        if self._outer:
            batch.needs_sync |= before
            return
        if batch.needs_sync and self._wait_ns < batch.wait_ns:
            batch.wait_ns = self._wait_ns
        batch.needs_sync = before
