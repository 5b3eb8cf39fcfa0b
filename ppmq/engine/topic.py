"""A topic: its log, the queues and cursors that hold it, and the room that is left in them."""

from ppmq.config.settings import SubscriberSettings, TopicSettings
from ppmq.engine.admission import Batch, Keeping, NoRoom, Overflow
from ppmq.engine.agenda import Alarm
from ppmq.engine.backlog import DEAD
from ppmq.engine.bitmaps import single
from ppmq.engine.cursors import Cursors
from ppmq.engine.history import History
from ppmq.engine.log import Log
from ppmq.engine.queue import Queue
from ppmq.engine.retained import Retained
from ppmq.engine.runtime import Runtime
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import Message

HEIR = ""  # the name of the queue that keeps an auto-created topic's messages for its first subscriber


class Topic:
    def __init__(self, runtime: Runtime, topic_id: int, name: str) -> None:
        self._runtime = runtime
        self.id = topic_id
        self.name = name
        self.log = Log(runtime, topic_id)
        self.cursors = Cursors(runtime.changes, topic_id, self.log)
        self.history = History(runtime, self.log)
        self.retained = Retained(runtime, topic_id, name, self.log.state.epoch)
        self.queues: dict[str, Queue] = {}  # by subscriber
        self.doomed: list[Queue] = []  # deleted queues that still have messages to let go of
        self.staged: Batch | None = None  # messages that were promised the next offsets
        # The room that prepared publishes hold.
        self.reserved = 0
        self.reserved_bytes = 0
        self.configure(None)

    def configure(self, settings: TopicSettings | None) -> None:
        """None makes it an orphan."""
        self.orphaned = settings is None
        self.settings = settings = settings or TopicSettings(self.name)
        self._keeping = Keeping.of(settings.history) if settings.history else None
        if heir := self.queues.get(HEIR):
            heir.topic = settings

    def open_heir(self, queue_id: int) -> Queue:
        heir = self.queues[HEIR] = Queue(
            self._runtime, queue_id, self.log, self.settings, SubscriberSettings(HEIR)
        )
        heir.routes = ("#",)
        return heir

    def has_subscribers(self) -> bool:
        return len(self.queues) > (HEIR in self.queues) or bool(self.doomed)

    def publish_staged(self) -> None:
        if batch := self.staged:
            self.staged = None
            self.publish(batch)

    def publish(self, batch: Batch) -> None:
        """Store the messages, which then have their offsets, and queue them. Room is the caller's matter."""
        if self.staged:
            self.publish_staged()
        messages, settings, state, body = batch.messages, self.settings, self.log.state, b""
        is_watched = self._runtime.watchers.count and self._runtime.watchers.follow(self.name)
        if batch.bare and not (batch.publisher or is_watched):
            self.log.append_bare(messages, settings.dedupe, batch.plain)
        else:
            body = self.log.append(messages, settings.dedupe, batch.publisher)
        if self._keeping or (state.history_from and not self.orphaned):
            self.history.follow(messages[0].offset, batch.keeping or self._keeping)
        for queue in self.queues.values():
            if queue.routes:
                queue.enqueue(batch)
        if self._runtime.sessions:
            self._runtime.sessions.route(self.name, batch, settings.expire)
        if is_watched:
            self._runtime.watchers.published(
                self.name, state.epoch, self._runtime.wall.now_ns(), messages, body
            )
        if not (batch.plain or batch.bare) and any(message.retain for message in messages):
            # A value that is replaced within the batch was never current.
            lines = zip(messages, body.splitlines(), strict=True)
            for message, line in {m.route_key or "": (m, line) for m, line in lines if m.retain}.values():
                self.retained.keep(message, line, settings.expire, batch.origin)
        if settings.max_bytes and settings.when_full == "drop":
            self._trim(settings.max_bytes, batch.size_bytes)

    def next_deadline_ns(self) -> int:
        """When it must be in memory again, on the wall clock. 0 is never."""
        deadlines = [alarm.entry[0] for alarm in self._alarms() if alarm.entry]
        if self.log.state.unswept:
            deadlines.append(self._runtime.wall.now_ns())
        return min(filter(None, (*deadlines, self.lapses_ns())), default=0)

    def meet_deadlines(self) -> None:
        for alarm in self._alarms():
            if alarm.entry and alarm.entry[0] <= self._runtime.wall.now_ns():
                alarm.cancel()
                alarm.action()

    def lapses_ns(self) -> int:
        """When MetaTTL removes it if nothing more happens. 0 while it holds anything."""
        if not (self._keeping and (ttl_ns := self.log.state.meta_ttl_ns or self._keeping.meta_ttl_ns)):
            return 0
        self.log.settle()
        holds = (
            self.log.state.size_bytes or self.retained.state.count or self.cursors.by_name or self.reserved
        )
        return 0 if holds else self.log.state.active_ns + ttl_ns

    def unload(self) -> None:
        """Write nothing more. It has no subscribers."""
        self.log.close()
        for alarm in self._alarms():
            alarm.cancel()
        if heir := self.queues.get(HEIR):
            heir.close()

    def _alarms(self) -> list[Alarm]:
        heir = self.queues.get(HEIR)
        return [
            self.history.alarm,
            self.retained.timers.alarm,
            *([heir.backlog.timers.alarm] if heir else []),
        ]

    def check_room(self, batch: Batch, overflow: Overflow) -> None:
        settings = self.settings
        if settings.when_full == "drop" or overflow == Overflow.ALWAYS:
            return
        if limit := settings.max_queued:
            for name, queue in self.queues.items():
                size = queue.size() + self.reserved
                if size + len(batch.messages) <= limit or (overflow and not size):
                    continue
                if (count := self._growth(queue, batch.messages)) and size + count > limit:
                    raise NoRoom(
                        Code.QUEUE_FULL,
                        f"subscriber {quoted(name)} has {size} messages of topic {quoted(self.name)}, "
                        f"and MaxQueued is {limit}: no room for {count} more",
                    )
        if limit := settings.max_bytes:
            if len(batch.messages) == 1 and batch.size_bytes > limit and not overflow:
                raise Refused(
                    Code.TOO_LARGE,
                    f"the message takes {batch.size_bytes} bytes, "
                    f"and MaxBytes of topic {quoted(self.name)} is {limit}",
                )
            if self.log.state.size_bytes + self.reserved_bytes + batch.size_bytes > limit:
                self.log.settle()  # which frees what was acknowledged since the last commit
            size = self.log.state.size_bytes + self.reserved_bytes
            if size + batch.size_bytes > limit and (size or not overflow):
                raise NoRoom(
                    Code.QUEUE_FULL,
                    f"topic {quoted(self.name)} has {size} bytes, held by {self.largest_holder()}, "
                    f"and MaxBytes is {limit}: no room for {batch.size_bytes} more",
                )

    def largest_holder(self) -> str:
        top = self.log.state.top
        holders = [(self.reserved, "prepared publishes"), (top + 1 - self.history.first(), "its history")]
        holders += [(top - c.offset, f"cursor {quoted(name)}") for name, c in self.cursors.by_name.items()]
        for name, queue in self.queues.items():
            holder = f"subscriber {quoted(name)}" if name != HEIR else "the queue for its first subscriber"
            holders.append((queue.size() + queue.backlog.count(DEAD), holder))
        count, holder = max(holders)
        return f"{holder} ({count} messages)" if count else "nobody"

    def _growth(self, queue: Queue, messages: list[Message]) -> int:
        """How many messages the queue would gain: not those that it filters out, or that replace another."""
        wanted = list(filter(queue.wants, messages))
        if not self.settings.dedupe:
            return len(wanted)
        olds = map(queue.backlog.by_key, {message.key for message in wanted if message.key})
        return sum(not message.key for message in wanted) + sum(not old or old.lane == DEAD for old in olds)

    def _trim(self, limit_bytes: int, incoming_bytes: int) -> None:
        """Give up the oldest records. A publish frees about its size, so a lower limit acts gradually."""
        log = self.log
        if log.state.size_bytes > limit_bytes:
            log.settle()
        limit_bytes = max(limit_bytes, log.state.size_bytes - 2 * incoming_bytes)
        while log.state.size_bytes > limit_bytes and (record := log.oldest_record()):
            offsets = record.offsets
            for queue in (*self.queues.values(), *self.doomed):
                for reference in filter(None, map(queue.find, offsets)):
                    queue.end(reference, "max_bytes")
            self.cursors.overtake(offsets[-1])
            self.history.drop_to(offsets[-1])
            log.sweep(*single(record.first))
            log.settle()
