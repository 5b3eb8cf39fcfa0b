"""Implements a store in a database server. It is fenced, cached, and checked for writes that go missing."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import ParamSpec, TypeVar

from ppmq.storage.chunks import CHUNK_BYTES, CHUNK_PAIRS
from ppmq.storage.interface import (
    LOST_WRITES,
    DuringSync,
    Pair,
    Snapshot,
    StoreFailed,
    StoreTaken,
    StoreUnusable,
    Usage,
)
from ppmq.storage.quota import Quota
from ppmq.storage.remote.cache import Cache
from ppmq.storage.remote.commit_count import CommitCountFile
from ppmq.storage.remote.database import Database, Fence
from ppmq.storage.undo import UndoSnapshot

_P = ParamSpec("_P")
_T = TypeVar("_T")

_KEYS_A_CALL = 1000
_PREFETCHED_KEYS = 20_000  # More keys than this would push the first ones out of the cache.
_LOCK_TRIES, _LOCK_PAUSE_S = 20, 0.05  # A server takes a moment to notice that a daemon was killed.

log = logging.getLogger("ppmq")


class _Remote:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._name = f"the store at {database.url}"
        self._cache = Cache()
        self._failure: str | None = None

    def get(self, key: bytes) -> bytes | None:
        cached = self._cache.values
        return cached[key] if key in cached else self._values([key])[0]

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Pair]:
        return self._pairs([key for key, _ in self._call(self._database.index, start, stop, limit)])

    def chunk(self, start: bytes, stop: bytes) -> list[Pair]:
        keys, left_bytes = [], CHUNK_BYTES
        for key, size_bytes in self._call(self._database.index, start, stop, CHUNK_PAIRS):
            keys.append(key)
            if (left_bytes := left_bytes - size_bytes) <= 0:
                break
        return self._pairs(keys, remember=False)

    def close(self) -> None:
        self._database.close()

    def _pairs(self, keys: list[bytes], remember: bool = True) -> list[Pair]:
        pairs = zip(keys, self._values(keys, remember), strict=True)
        found = [(key, value) for key, value in pairs if value is not None]
        if len(found) < len(keys):
            raise self._fail("it was changed behind our back")
        return found

    def _values(self, keys: list[bytes], remember: bool = True) -> list[bytes | None]:
        cached = self._cache.values
        found = {key: cached[key] for key in keys if key in cached}
        missing = [key for key in keys if key not in found]
        for at in range(0, len(missing), _KEYS_A_CALL):
            some = missing[at : at + _KEYS_A_CALL]
            found.update(zip(some, self._call(self._database.values, some), strict=True))
        if remember:
            self._cache.update((key, found[key]) for key in missing)
        return [found[key] for key in keys]

    def _lock(self) -> None:
        for _ in range(_LOCK_TRIES):
            if self._call(self._database.lock):
                return
            time.sleep(_LOCK_PAUSE_S)
        if self._call(self._database.break_lock):
            log.warning("the last user of %s is silent, as after a power cut; taking its place", self._name)
            return
        raise StoreUnusable(
            f"{self._name} is in use by another ppmq daemon. Stop it, or choose another Store"
        )

    def _call(self, call: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if self._failure:  # A driver might reconnect, to a store that is no longer the one we know.
            raise StoreFailed(self._failure)
        try:
            return call(*args, **kwargs)
        except self._database.faults as fault:
            cause = self._database.url.scrub(str(fault)) or type(fault).__name__
        # This is outside the `except`, so that no traceback carries the driver's own words.
        raise self._fail(cause)

    def _fail(self, cause: str) -> StoreFailed:
        self._failure = f"{self._name} failed: {cause}"
        self._database.close()
        return StoreFailed(self._failure)


class RemoteReader(_Remote):
    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Lock the store for reading, and raise at the end if a daemon wrote to it meanwhile.

        Nothing is written, not even the fence.
        """
        self._call(self._database.connect)
        self._lock()
        if (fence := self._call(self._database.fence)) is None:
            raise StoreUnusable(f"there is no store at {self._database.url}")
        yield
        if self._call(self._database.fence) != fence:
            raise StoreTaken(f"a daemon wrote to {self._name} while it was read")


class RemoteStore(_Remote):
    def __init__(
        self,
        database: Database,
        data_path: Path | None,
        max_bytes: int | None,
        take_over: bool,
        confirmed: int = 0,
    ) -> None:
        super().__init__(database)
        self._quota = Quota(max_bytes)
        self._snapshots: list[UndoSnapshot] = []
        self._token = secrets.token_hex(8)
        self._fence = Fence()
        self._weaknesses: list[str] = []
        try:
            self._confirmed = CommitCountFile(data_path, str(database.url))
        except OSError as fault:
            raise StoreUnusable(f"cannot use DataPath {data_path}: {fault}") from fault
        self._confirmed.commits = max(self._confirmed.commits, confirmed)
        try:
            self._call(database.connect)
            if not take_over:
                self._lock()
            self._locked = not take_over
            self._call(database.prepare)
            self._claim(self._read_fence())
        except BaseException:
            self.close()
            raise

    def confirmed(self) -> int:
        """Return the count of confirmed commits.

        A daemon that later finds fewer knows that the store lost some.
        """
        return self._confirmed.commits

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        self.prefetch(keys)
        return list(map(self.get, keys))

    def prefetch(self, keys: Iterable[bytes]) -> None:
        self._values(list(dict.fromkeys(islice(keys, _PREFETCHED_KEYS))))

    def snapshot(self) -> Snapshot:
        return UndoSnapshot(self, self._snapshots)

    def write(self, batch: Mapping[bytes, bytes | None], during_sync: DuringSync | None = None) -> None:
        for snapshot in list(self._snapshots):
            snapshot.keep(batch, lambda keys: self._values(keys, remember=False))
        self._commit(batch, self._fence.commits + 1)

    def pause_s(self) -> float:
        return 0

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        return self._quota.no_space_reason(wanted_bytes)

    def usage(self) -> Usage:
        return self._quota.usage()

    def set_limits(self, max_bytes: int | None, min_free_bytes: int | None) -> None:
        self._quota.max_bytes = max_bytes

    def reclaim(self, freed_bytes: int, idle: bool) -> bool:
        """Only check the server, which reclaims space itself.

        In this way an idle daemon too notices a failure.
        """
        if self._read_fence() != self._fence:
            raise self._fail("its fence has moved")
        self._locked = self._locked or self._call(self._database.lock)
        self._check_server()
        return True

    def reopen(self) -> None:
        self._drop()
        self._failure = None
        self._call(self._database.connect)
        # If the lock is held, that may be by our own last connection, which the server has yet to give up.
        self._locked = self._call(self._database.lock)
        self._call(self._database.prepare)
        fence = self._read_fence()
        # A rollback brings back an earlier daemon's token. Any other daemon's token means that we were
        # replaced.
        strange = fence.holder and not fence.holder.endswith(self._token)
        if strange and (fence.term >= self._fence.term or not self._locked):
            self._failure = f"another ppmq daemon has taken over {self._name}"
            self._database.close()
            raise StoreTaken(self._failure)
        self._claim(fence)

    def close(self) -> None:
        self._drop()
        self._confirmed.close()

    def _drop(self) -> None:
        while self._snapshots:
            self._snapshots[0].close()
        self._cache = Cache()
        self._database.close()

    def _read_fence(self) -> Fence:
        if (fence := self._call(self._database.fence)) is None:
            raise self._fail("its fence is gone")
        return fence

    def _claim(self, earlier: Fence) -> None:
        """Raise the term, and only then read: from here on, no commit of an earlier term can land."""
        holder = f"{max(earlier.term, self._fence.term) + 1}:{self._token}"
        claimed = self._call(self._database.claim, earlier.holder, holder)
        if not claimed or (fence := self._read_fence()).holder != holder:
            raise self._fail("another daemon is claiming it")
        self._fence, self._quota.bytes = fence, fence.size_bytes
        if (lost := self._confirmed.commits - fence.commits) > 0:
            log.error(
                "%s has lost %d commits that it had confirmed; every topic gets a new epoch", self._name, lost
            )
            # LOST_WRITES and the new count share one commit, so that a crash cannot make us forget the loss.
            self._commit({LOST_WRITES: b""} if fence.size_bytes else {}, self._confirmed.commits + 1)
        self._check_server()

    def _check_server(self) -> None:
        """Look at the server's room and settings, which can change while it runs, and log what is new."""
        quota, known = self._quota, self._weaknesses
        quota.free_bytes, refusal = self._call(self._database.capacity)
        if refusal and refusal != quota.refusal:
            log.error("publishes are refused: %s", refusal)
        elif quota.refusal and not refusal:
            log.info("%s takes publishes again", self._name)
        quota.refusal, self._weaknesses = refusal, self._call(self._database.weaknesses)
        for weakness in self._weaknesses:
            if weakness not in known:
                log.warning("%s may lose confirmed messages: %s", self._name, weakness)

    def _commit(self, batch: Mapping[bytes, bytes | None], commits: int) -> None:
        size_bytes = self._call(self._database.commit, self._fence, commits, batch)
        if size_bytes is None:
            raise self._fail("its fence has moved")
        quota = self._quota
        if quota.free_bytes is not None:
            quota.free_bytes = max(0, quota.free_bytes + quota.bytes - size_bytes)
        self._fence, quota.bytes = Fence(self._fence.holder, commits, size_bytes), size_bytes
        self._cache.update(batch.items())
        try:
            self._confirmed.note(commits)
        except OSError as fault:  # The commit is safe all the same.
            log.warning("cannot note a commit in DataPath: %s", fault)
