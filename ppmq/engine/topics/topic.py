"""A topic: its log, and the queues, cursors and history that hold it."""

from msgspec import Struct

from ppmq.config.settings import SubscriberSettings, TopicSettings
from ppmq.engine.core import effort, keys
from ppmq.engine.core.context import Context
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.log.batch import CALL, EXPIRES, ORDER_KEY, RETAIN, Appended, Batch, HistoryRetention
from ppmq.engine.log.cursors import Cursors
from ppmq.engine.log.encoding import whole_record
from ppmq.engine.log.history import History
from ppmq.engine.log.log import Log
from ppmq.engine.log.record import Record, RecordCache
from ppmq.engine.queue.queue import Queue, QueueServices, content_effort
from ppmq.engine.queue.reference import DEAD
from ppmq.engine.topics.observer import TopicObserver
from ppmq.engine.topics.retained import Retained
from ppmq.engine.topics.sliced_fan_out import SlicedFanOut
from ppmq.engine.topics.trimming import Trimmer
from ppmq.protocol.errors import quoted
from ppmq.protocol.frames import Message

# The holding queue keeps an auto-created topic's messages until a subscriber is bound for them.
HOLDING = ""


class TopicServices(Struct, frozen=True):
    """What all topics share."""

    context: Context
    records: RecordCache
    queues: QueueServices
    observers: list[TopicObserver]


class WrittenAhead(Struct):
    """A batch whose records are in the coming commit, and which its log and queues have yet to take."""

    topic: "Topic"
    records: list[Record]
    new: Appended
    effort: int
    is_awaited: bool  # A consumer of one of the queues may have room for it.


class _Plan(Struct):
    queues: list[Queue]  # These take the batch.
    deduped: bool
    effort: int  # Enqueuing it in all of them costs this much.


class Topic:
    def __init__(self, services: TopicServices, topic_id: int, name: str) -> None:
        self._services, context = services, services.context
        self._now_ns = context.wall.now_ns
        self.id = topic_id
        self.name = name
        self.receipt_prefix = keys.RECEIPTS + keys.u64(topic_id)
        self.log = Log(context, services.records, topic_id)
        self.cursors = Cursors(context.writes, topic_id, self.log)
        self.history = History(context, self.log)
        self.retained = Retained(context, services.observers, topic_id, name, self.log.state.epoch)
        self.queues: dict[str, Queue] = {}  # The keys are subscribers' names, and HOLDING.
        self.deleting_queues: list[Queue] = []  # These are deleted, but still have messages to release.
        # Prepared publishes hold room for this many messages and bytes.
        self.reserved = 0
        self.reserved_bytes = 0
        self.sliced_fan_out = SlicedFanOut(context, self.log, self.queues.values(), self._trim)
        self.trimmer: Trimmer | None = None
        self._is_ahead = False  # `write_ahead` has been called, and `adopt` has not.
        self.configure(None)

    def configure(self, settings: TopicSettings | None) -> None:
        """Take up new settings. Without any, the topic is an orphan."""
        self.orphaned = settings is None
        self.settings = settings = settings or TopicSettings(self.name)
        self._retention = HistoryRetention.of(settings.history) if settings.history else None
        if holding := self.queues.get(HOLDING):
            holding.topic_settings = settings

    def open_queue(self, queue_id: int, subscriber: str) -> Queue:
        return Queue(self._services.queues, queue_id, self.log, self.settings, SubscriberSettings(subscriber))

    def set_queue(self, subscriber: str, queue: Queue | None) -> None:
        """Add or remove a queue. The holding queue takes new messages only while there is no other."""
        if queue:
            self.queues[subscriber] = queue
        else:
            del self.queues[subscriber]
        if holding := self.queues.get(HOLDING):
            holding.routes = ("#",) if len(self.queues) == 1 else ()

    def has_subscribers(self) -> bool:
        return len(self.queues) > (HOLDING in self.queues) or bool(self.deleting_queues)

    def append(self, batch: Batch) -> None:
        """Store the batch in the log, and hand it to the queues and observers. Only Publisher calls this."""
        self._append(batch, self._plan(batch))

    def write_ahead(self, batch: Batch, least_effort: int) -> WrittenAhead | None:
        """Do the part of `append` that must precede the commit, if a start could redo the rest from that.

        Otherwise, or if the rest costs less than `least_effort`, do all of `append` and return None.
        """
        context, plan = self._services.context, self._plan(batch)
        if plan.effort < least_effort or not self._is_redoable(batch.fields, plan):
            self._append(batch, plan)
            return None
        is_awaited = False
        for queue in plan.queues:
            is_awaited |= bool(queue.dispatcher.available)
            if batch.fields & ORDER_KEY or (plan.deduped and queue.groups.exist()):
                context.writes.sync_all()  # The order of a group depends on the acks that still wait.
        context.effort += plan.effort
        whole = self._encode(batch, plan.deduped)
        self._is_ahead = True
        self._notify(batch, whole.first, whole.full_lines())
        new = Appended.of_batch(batch, whole, len(plan.queues))
        return WrittenAhead(self, self.log.write_ahead(whole), new, plan.effort, is_awaited)

    def adopt(self, records: list[Record], new: Appended) -> None:
        """Have the log and the queues take messages that were written ahead."""
        self._is_ahead = False
        for record in records:
            self.log.adopt(record)
        for queue in self.queues.values():
            if queue.routes:
                queue.enqueue(new)

    def redo(self) -> None:
        """Adopt all that was written ahead before a stop. The queues must have their stored routes."""
        queue_count = sum(bool(queue.routes) for queue in self.queues.values())
        while record := self.log.next_ahead():
            self.adopt([record], Appended.of_record(record, record.first, queue_count))

    def is_behind(self) -> bool:
        """Say whether earlier publishes have left work for later. More of them should wait."""
        is_trimming = self.trimmer is not None and self.trimmer.is_running
        return self.log.state.fan_out is not None or is_trimming or self._is_ahead

    def unqueued_count(self) -> int:
        """Count the messages that are in the log, and not yet in every queue."""
        state = self.log.state
        return state.last_offset + 1 - state.fan_out[0] if state.fan_out else 0

    def next_deadline_ns(self) -> int:
        """Return when the topic must be in memory again, on the wall clock, or 0 for never."""
        deadlines = [timer.due_ns for timer in self._timers()]
        if self.log.state.gc_pages or self.log.state.fan_out:
            deadlines.append(self._now_ns())
        return min(filter(None, (*deadlines, self.idle_expiry_ns())), default=0)

    def fire_due_timers(self) -> None:
        for timer in self._timers():
            if 0 < timer.due_ns <= self._now_ns():
                timer.fire()

    def idle_expiry_ns(self) -> int:
        """Return when MetaTTL removes the topic if nothing more happens, or 0 while it holds anything."""
        state = self.log.state
        if not (self._retention and (ttl_ns := state.meta_ttl_ns or self._retention.meta_ttl_ns)):
            return 0
        self.log.reclaim()
        holds = state.size_bytes or self.retained.state.count or self.cursors.by_name or self.reserved
        return 0 if holds else state.active_ns + ttl_ns

    def largest_holder(self) -> str:
        last = self.log.state.last_offset
        holders = [(self.reserved, "prepared publishes"), (last + 1 - self.history.first(), "its history")]
        holders += [(last - c.offset, f"cursor {quoted(name)}") for name, c in self.cursors.by_name.items()]
        for name, queue in self.queues.items():
            holder = f"subscriber {quoted(name)}" if name != HOLDING else "its holding queue"
            holders.append((queue.store.size() + queue.store.count(DEAD), holder))
        count, holder = max(holders)
        return f"{holder} ({count} messages)" if count else "nobody"

    def unload(self) -> None:
        """Write nothing more. The topic must have no subscribers."""
        self.log.close()
        for timer in self._timers():
            timer.cancel()
        if holding := self.queues.get(HOLDING):
            holding.close()

    def _timers(self) -> list[Timer]:
        timers = [self.history.timer, self.retained.timers.timer]
        if holding := self.queues.get(HOLDING):
            timers.append(holding.store.timers.timer)
        return timers

    def _append(self, batch: Batch, plan: _Plan) -> None:
        settings, state = self.settings, self.log.state
        whole = self._encode(batch, plan.deduped)
        first, lines = whole.first, whole.full_lines()
        self.log.append(whole)
        if self._retention or (state.history_from and not self.orphaned):
            self.history.extend(first, batch.options.retention or self._retention)
        if state.fan_out or (plan.queues and not self._can_afford(plan.effort)):
            self.sliced_fan_out.start(first)
        else:
            self._services.context.effort += plan.effort
            new = Appended.of_batch(batch, whole, len(plan.queues))
            for queue in plan.queues:
                queue.enqueue(new)
        self._notify(batch, first, lines)
        if batch.fields & RETAIN:
            self.retained.update(batch, lines, settings.expire)
        if settings.max_bytes:
            self._trim(batch.size_bytes)

    def _notify(self, batch: Batch, first: int, lines: bytes) -> None:
        for observer in self._services.observers:
            observer.published(self.settings, self.log.state.epoch, first, batch, lines)

    def _plan(self, batch: Batch) -> _Plan:
        queues, cost, count, fields = [], 0, len(batch.messages), batch.fields
        # Nothing can replace a call that has no Key, so such calls are spared the dedupe index.
        deduped = self.settings.dedupe and not (fields & CALL and all(map(_is_keyless_call, batch.messages)))
        for queue in self.queues.values():
            if queue.routes:
                queues.append(queue)
                cost += queue.enqueue_effort(count, fields, deduped)
        if fields:
            cost += len(queues) * content_effort(batch.messages, fields, deduped)
        return _Plan(queues, deduped, cost)

    def _can_afford(self, cost: int) -> bool:
        context = self._services.context
        return context.effort + cost <= context.effort_limit + effort.TURN

    def _encode(self, batch: Batch, deduped: bool) -> Record:
        assert not self._is_ahead, "a batch came before the last one was adopted, and would reuse its offsets"
        state, full_form = self.log.state, False
        for observer in self._services.observers:
            full_form |= observer.needs_lines(self.name)
        return whole_record(batch, state.epoch, state.last_offset + 1, self._now_ns(), deduped, full_form)

    def _is_redoable(self, fields: int, plan: _Plan) -> bool:
        """Say whether a start could take such a batch from its records with the same outcome.

        Calls that end and messages that a limit drops are reported to others, so they must be stored first.
        A history's bounds may have been edited by then.
        """
        settings, state = self.settings, self.log.state
        if state.fan_out or state.has_calls or settings.max_queued or settings.max_bytes or self.orphaned:
            return False
        if fields & RETAIN or self._retention or state.history_from:
            return False
        if not (plan.queues and self._can_afford(plan.effort)):
            return False
        for queue in self.queues.values():
            if not queue.is_enqueue_repeatable(fields, plan.deduped):
                return False
        # A topic without subscribers is redone when it is next loaded, which no timer on disk would cause.
        return HOLDING not in self.queues or (len(self.queues) == 1 and not fields & EXPIRES)

    def _trim(self, incoming_bytes: int) -> None:
        if self.settings.max_bytes and self.settings.when_full == "drop":
            self.trimmer = self.trimmer or Trimmer(
                self._services.context,
                self.log,
                self.cursors,
                self.history,
                lambda: [*self.queues.values(), *self.deleting_queues],
            )
            self.trimmer.trim(self.settings.max_bytes, incoming_bytes)


def _is_keyless_call(message: Message) -> bool:
    return bool(message.call) and not message.key
