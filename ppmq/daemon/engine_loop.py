"""Runs the engine on the event loop. All frames that arrive in one turn of the loop share one commit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from ppmq.config.settings import Settings
from ppmq.daemon import memory
from ppmq.daemon.fair_share import FairShare
from ppmq.daemon.listening_clock import ListeningClock
from ppmq.daemon.logs import log
from ppmq.engine.core.client import Client
from ppmq.engine.core.host import Host
from ppmq.engine.engine import Engine
from ppmq.storage.interface import Store, StoreFailed, StoreUnusable

_RETRY_WAITING_S = 0.02
_RELOAD_S = 0.5  # After a failure, the tries to load the engine are this far apart.
_FIRST_RELOAD_S = 1.0  # Frames wait this long for the first try, before they are refused.
_RECLAIM_S = 1.0


class WorkSource(Protocol):
    """A source brings the engine work. It is a connection, a push subscriber or an internal request."""

    def work(self, engine: Engine | None) -> int:
        """Hand the engine a bounded amount of work, and hold the replies. Return the size of both.

        The engine is None while the store is down.
        """

    def backlog_bytes(self) -> int:
        """Estimate how much work it has. In a crowded turn, those with little are favoured."""

    def poll_socket(self) -> bool:
        """Read what has arrived since the event loop last looked, if that is cheap.

        Return whether anything has.
        """

    def after_commit(self) -> None:
        """Send the replies, now that what `work` did is durable."""

    def recover(self) -> None:
        """Cope with the loss of the engine. What `work` did since `after_commit` may or may not be stored."""

    def client(self) -> Client | None:
        """Return the client that a new engine must be told of, if there is one."""


class EngineLoop:
    """Runs the engine's turns, and reloads it after a failure.

    It refuses all work while it has no store. Whoever opened a store closes it.
    """

    def __init__(
        self,
        store: Store | None,
        settings: Settings,
        host: Host,
        fail: Callable[[Exception], None],
        clock: ListeningClock | None = None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.clock = clock or ListeningClock()
        self.share: FairShare[WorkSource] = FairShare(self.clock)
        self.busy_since_ns = 0  # While a turn or the reclaiming of space runs, this is when it began.
        self.settings = settings
        self.sources: dict[WorkSource, None] = {}
        self.engine: Engine | None = None
        # This says why there is no engine, and holds no secret.
        self.unavailable_reason: str | None = "no store is open"
        self.on_memory_error: Callable[[], None] = lambda: None
        self._host, self._fail = host, fail
        self._store: Store | None = None
        # Reopening has its own thread, so that a silent server does not hold up the loop.
        self._reopener = ThreadPoolExecutor(1, "ppmq-reopen")
        self._reopening: Future[None] | None = None
        self._reloads = 0  # This counts the tries to reload since a running engine last failed.
        self._active: dict[WorkSource, None] = {}
        # The last commit answered these, so they may be about to send more.
        self._served: dict[WorkSource, None] = {}
        self._waiting: dict[WorkSource, None] = {}  # These wait for room, in the order of their coming.
        self._has_garbage = False  # An engine ran out of memory, and what is left of it must go first.
        self._soon = False
        self._pause: asyncio.TimerHandle | None = None  # The store has asked that no turn begin before this.
        self.may_pause = True
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = 0.0
        self._retry: asyncio.TimerHandle | None = None
        self._reclaim: asyncio.TimerHandle | None = None
        self._reload_s = 0.0
        self._commits_seen = 0
        if store:
            self.attach_store(store)

    def attach_store(self, store: Store) -> None:
        """Load the engine from a store that was just opened. If this raises, the store is not attached."""
        engine = self._load(store)
        self._store, self._reload_s = store, 0.0
        live_bytes = sum(topic.log.state.size_bytes for topic in engine.state.catalog.topics.loaded.values())
        engine.writes.freed_bytes += max(0, store.usage().bytes - live_bytes)
        self.wake()

    def detach_store(self, reason: str) -> None:
        """Drop the engine and the store, with no last write. The store is not touched after this returns."""
        self._release_store()
        self._stop_engine(reason)

    def activate(self, source: WorkSource) -> None:
        self._active[source] = None
        if not self._soon:
            self.wake()

    def wake(self) -> None:
        if not self._soon:
            self._soon = True
            self.loop.call_soon(self._turn)

    def wait_for_room(self, source: WorkSource) -> None:
        """Give the source another turn whenever there may be more room."""
        self._waiting[source] = None

    def stop_waiting(self, source: WorkSource) -> None:
        self._waiting.pop(source, None)

    def retry_waiting(self) -> None:
        self._retry = None
        if self._waiting:
            self._active = (
                self._active | self._waiting if self.share.is_crowded else self._waiting | self._active
            )
            self.wake()

    def is_active(self, source: WorkSource) -> bool:
        return source in self._active

    def is_idle(self) -> bool:
        return not self._active

    def close(self) -> None:
        """Store the acks that still wait for a commit. No turn follows."""
        engine, self.engine, self._soon = self.engine, None, True
        self._release_store()
        self._reopener.shutdown()
        for timer in filter(None, (self._timer, self._retry, self._reclaim, self._pause)):
            timer.cancel()
        if engine:
            engine.commit()

    def _release_store(self) -> None:
        if self._reopening:
            wait([self._reopening])
        self._store = self._reopening = None

    def _load(self, store: Store) -> Engine:
        engine = Engine(store, self.settings, self.clock, self._host)
        for source in self.sources:
            if client := source.client():
                engine.connect(client)
        self.engine, self.unavailable_reason, self._reloads = engine, None, 0
        self._reclaim_soon()
        self.retry_waiting()
        return engine

    def _turn(self) -> None:
        if self._pause:
            return
        self._soon = False
        active, self._active, clock = self._active, {}, self.clock
        self.busy_since_ns = clock.stop_listening()

        def send_replies() -> None:
            for source in active:
                source.after_commit()

        try:
            if self.engine is None and self._store:
                self._reload(self._store)
            engine = self.engine
            active = self._work(active, engine)
            if engine:
                self._served = active if engine.run_turn(send_replies) else {}
                if (pause_s := engine.writes.store.pause_s()) and self.may_pause:
                    self._pause = self.loop.call_later(pause_s, self._end_pause)
            else:
                send_replies()
        except Exception as error:
            self._active |= active
            self._discard_engine(error)
            return
        finally:
            self.busy_since_ns = 0
            clock.resume_listening()
        if engine is None:
            if self._store:
                self._sleep(_RELOAD_S)
            return
        if self._reclaim is None:
            self._reclaim_soon()
        if self._waiting and self._retry is None and engine.has_made_room():
            self._retry = self.loop.call_later(_RETRY_WAITING_S, self.retry_waiting)
        if (sleep_ns := engine.sleep_ns()) is not None:
            self._sleep(sleep_ns / 1e9)

    def _work(self, active: dict[WorkSource, None], engine: Engine | None) -> dict[WorkSource, None]:
        """Serve as many sources as fit in a turn, and return those. The rest come first in the next."""
        share = self.share
        if len(active) > 1 or share.is_crowded:
            active, rest = share.serve(active, lambda source: source.work(engine))
            if rest:
                self._active = rest | self._active
                self.wake()
                if engine:  # The clock that would time the lazy writes may stand still.
                    engine.writes.sync_all()
                return active
        else:
            share.begin(self.busy_since_ns)
            for source in active:
                source.work(engine)
        if engine and self._served:
            self._join_group_commit(active, engine)
        return active

    def _join_group_commit(self, active: dict[WorkSource, None], engine: Engine) -> None:
        """Let clients that answer our last replies share this turn's sync, and so save another."""
        for source in self._served:
            if source not in active and source.poll_socket():
                active[source] = self._active.pop(source, None)
                if not self.share.spend(source.work(engine)):
                    return

    def _sleep(self, sleep_s: float) -> None:
        if not sleep_s:
            self.wake()
            return
        sleep_s += 0.001  # The loop's clock counts whole milliseconds.
        at_s = self.loop.time() + sleep_s
        if self._timer is None or at_s < self._timer_s - 0.002:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_s = self.loop.call_later(sleep_s, self._on_timer), at_s

    def _end_pause(self) -> None:
        self._pause = None
        if self._soon:
            self._turn()

    def _on_timer(self) -> None:
        self._timer = None
        self.wake()

    def _discard_engine(self, error: Exception) -> None:
        if isinstance(error, StoreUnusable):
            self.detach_store(str(error))
            self._fail(error)
        elif isinstance(error, StoreFailed):
            log.error("%s; reopening the store", error)
            self._stop_engine(str(error))
        elif isinstance(error, MemoryError):
            log.error("out of memory; reloading from the store, and taking large messages one at a time")
            self.on_memory_error()
            self._has_garbage = True
            self._stop_engine("the daemon ran out of memory")
        else:
            log.error("internal error; reloading from the store", exc_info=error)
            self._stop_engine("an internal error, which is in the log")

    def _stop_engine(self, reason: str) -> None:
        self.engine, self.unavailable_reason = None, reason
        for source in list(self.sources):
            source.recover()
        self.wake()

    def _reload(self, store: Store) -> None:
        if self._has_garbage:
            self._has_garbage = False
            memory.collect_everything()
        if self._reopening is None and self.loop.time() >= self._reload_s:
            self._reload_s, self._reloads = self.loop.time() + _RELOAD_S, self._reloads + 1
            self._reopening = self._reopener.submit(store.reopen)
            self._reopening.add_done_callback(lambda _: self.loop.call_soon_threadsafe(self.wake))
            wait([self._reopening], _FIRST_RELOAD_S if self._reloads == 1 else 0)
        if self._reopening and self._reopening.done():
            reopening, self._reopening = self._reopening, None
            reopening.result()
            self._load(store)
            log.info("the store is open again")

    def _reclaim_soon(self) -> None:
        if self._reclaim is None:
            self._reclaim = self.loop.call_later(_RECLAIM_S, self._reclaim_now)

    def _reclaim_now(self) -> None:
        self._reclaim = None
        if self.engine is None:
            return
        writes = self.engine.writes
        idle = writes.commits == self._commits_seen and writes.is_empty()  # Deferred writes are work too.
        self._commits_seen = writes.commits
        freed_bytes, writes.freed_bytes = writes.freed_bytes, 0
        # None of this counts, since a turn may follow before the sockets are read again.
        self.busy_since_ns = self.clock.stop_listening(0)
        try:
            if writes.store.reclaim(freed_bytes, idle) or not idle:
                self._reclaim_soon()
        except (StoreFailed, StoreUnusable) as error:
            self._discard_engine(error)
        finally:
            self.busy_since_ns = 0
            self.clock.resume_listening()
