"""The sessions' queues: made when first needed, in memory while they are busy, and emptied in the end."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from ppmq.engine.core import keys
from ppmq.engine.core.context import SLICE, Context, SlicedWork
from ppmq.engine.core.trash import Trash
from ppmq.engine.mqtt_sessions.queue import ReassignableMessage, SessionQueue
from ppmq.engine.mqtt_sessions.session import Session
from ppmq.engine.mqtt_sessions.session_log import SessionLog
from ppmq.engine.queue import scans
from ppmq.engine.queue.queue_store import QueueStore

_CACHED_QUEUES = 1024
_RECORD_EFFORT = 16  # Reading a record, or loading a queue, costs as much as this many messages.


class QueueCache:
    def __init__(
        self,
        context: Context,
        trash: Trash,
        log: SessionLog,
        wake: Callable[[Session], None],
        reassign: Callable[[list[ReassignableMessage]], list[ReassignableMessage]],
    ) -> None:
        self._context, self._trash, self._log = context, trash, log
        self._wake, self._reassign = wake, reassign
        self._loaded: OrderedDict[Session, SessionQueue] = OrderedDict()
        self._with_new_timer: list[Session] = []
        self._ended: deque[tuple[int, str]] = deque()  # Each has a queue id and a client id.
        for key, _ in context.writes.items(keys.ENDED):
            self._empty_soon(keys.number(key), "")

    def of(self, session: Session) -> SessionQueue:
        """The caller may keep the queue only for this turn."""
        if queue := self._loaded.get(session):
            self._loaded.move_to_end(session)
            return queue
        queue = self._loaded[session] = self._open(session)
        return queue

    def borrow(self, session: Session) -> SessionQueue | None:
        """Open a queue that is not in memory, for a moment and without caching it. `unload` must follow."""
        return None if session in self._loaded else self._open(session)

    def unload(self, session: Session, queue: SessionQueue) -> None:
        """Keep in the session what must be known of its queue while that is not in memory."""
        session.queued, session.wake_ns = queue.store.size(), queue.store.next_timer_ns()
        if session.wake_ns:
            self._with_new_timer.append(session)
        queue.unload()

    def size(self, session: Session) -> int:
        queue = self._loaded.get(session)
        return queue.store.size() if queue else session.queued

    def has_in_flight(self, session: Session) -> bool:
        """Only a queue that is in memory counts, since any other has not been served for long."""
        queue = self._loaded.get(session)
        return queue is not None and queue.in_flight() > 0

    def prefetch(self, sessions: Iterable[Session]) -> None:
        self._context.writes.prefetch(
            QueueStore.state_key(session.entry.queue_id)
            for session in sessions
            if session.entry.queue_id and session not in self._loaded
        )

    def evict_idle(self) -> list[Session]:
        """Unload the least recently used queues. Return the sessions whose `wake_ns` has been set."""
        while len(self._loaded) > _CACHED_QUEUES:
            self.unload(*self._loaded.popitem(last=False))
        sessions, self._with_new_timer = self._with_new_timer, []
        return sessions

    def delete(self, session: Session) -> None:
        """The queue releases its messages in slices, which resume after a crash."""
        if queue := self._loaded.pop(session, None):
            queue.unload()
        session.wake_ns = 0
        if queue_id := session.entry.queue_id:
            self._context.writes.put(keys.ENDED + keys.u64(queue_id), b"")
            self._empty_soon(queue_id, session.client_id)

    def _open(self, session: Session) -> SessionQueue:
        entry, session.wake_ns = session.entry, 0
        if not entry.queue_id:
            entry.queue_id = self._context.new_id()
            session.mark_dirty()
        return SessionQueue(
            self._context, entry.queue_id, self._log, session.client_id, lambda: self._wake(session)
        )

    def _empty_soon(self, queue_id: int, client_id: str) -> None:
        if not self._ended:
            self._context.background.append(self._empty())
        self._ended.append((queue_id, client_id))

    def _empty(self) -> SlicedWork:
        """Empty the queues of ended sessions, one after the other. Small ones share a slice."""
        effort = 0
        while self._ended:
            queue_id, client_id = self._ended[0]
            queue = SessionQueue(self._context, queue_id, self._log, client_id, lambda: None)
            for some in queue.reassignable():
                for taken in self._reassign(some):
                    queue.store.drop(taken.reference, "reassigned")
                if (effort := effort + _RECORD_EFFORT + len(some)) >= SLICE:
                    effort = 0
                    yield
            effort += _RECORD_EFFORT // 2 + queue.store.size()
            yield from scans.empty(queue.store)
            queue.close()
            self._context.writes.delete(keys.ENDED + keys.u64(queue_id))
            self._trash.add(queue_id)
            self._ended.popleft()
            if effort >= SLICE and self._ended:
                effort = 0
                yield
