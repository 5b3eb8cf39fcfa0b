"""The one way into a topic. Frames, MQTT and transactions all ask `check_room`, and then call `publish`."""

from ppmq.engine.calls.registry import Calls
from ppmq.engine.core import effort
from ppmq.engine.core.client import RoomCheck
from ppmq.engine.core.context import Context
from ppmq.engine.log.batch import (
    CALL,
    IDEMPOTENCY_KEY,
    NO_OPTIONS,
    STAMP_BYTES,
    Batch,
    join_batches,
    make_batch,
)
from ppmq.engine.publish.capacity import NoRoom, Overflow, check_topic_limits
from ppmq.engine.publish.idempotency import Idempotency
from ppmq.engine.topics.registry import TopicRegistry
from ppmq.engine.topics.topic import Topic, WrittenAhead
from ppmq.protocol.errors import Code, quoted
from ppmq.protocol.frames import Message

_STAGED_BYTES = 256 << 10
# Up to this product of messages and queues, a turn can enqueue them whatever features they use.
_STAGED_FAN_OUT = effort.TURN // effort.TIMED_MESSAGE
_SPARE_BYTES = 16 << 10  # The disk is asked for this much ahead, so that not every small batch has to ask.


class _Staged:
    """The batches of one topic that have been promised its next offsets."""

    __slots__ = ("batches", "next_offset", "tail")

    def __init__(self, topic: Topic) -> None:
        self.batches: list[Batch] = []
        self.tail: list[Message] = []  # These come after the batches, and will be measured together.
        self.next_offset = topic.log.state.last_offset + 1

    def close_tail(self) -> None:
        self.batches.append(make_batch(self.tail))
        self.tail = []

    def joined(self) -> Batch:
        if not self.batches:
            return make_batch(self.tail)
        if self.tail:
            self.close_tail()
        return join_batches(self.batches)


class Publisher:
    """It stages consecutive publishes and appends them as one batch, since much of the cost is per batch.

    Whoever else is about to look at a topic calls `flush` first. The engine does so for every command.
    """

    def __init__(
        self, context: Context, topics: TopicRegistry, idempotency: Idempotency, calls: Calls
    ) -> None:
        self._context, self._writes = context, context.writes
        self._topics, self._idempotency, self._calls = topics, idempotency, calls
        self._staged: dict[Topic, _Staged] = {}
        # By name, these are the topics that `extend` may take until the next flush. They were published to
        # since the last one, and have no limit but the disk's.
        self.extendable_topics: dict[str | None, Topic] = {}
        self._staged_bytes = self._staged_fan_out = 0
        self._granted_bytes = 0  # Until the next flush, the disk has room for this many staged bytes.

    def check_room(
        self,
        topic: Topic | None,
        batch: Batch,
        check: RoomCheck | None = None,
        overflow: Overflow = Overflow.NEVER,
        reserve_bytes: int = 0,
    ) -> None:
        """Raise NoRoom unless the topic and the disk can take the batch. A topic not yet made is None.

        A caller that passes a `check` must try again after CheckUnfinished. The batch may use `reserve_bytes`
        of the space that a full disk keeps for acks.
        """
        is_limited = topic and (topic.settings.max_queued or topic.settings.max_bytes)
        if topic and is_limited and topic.settings.when_full == "reject" and overflow != Overflow.ALWAYS:
            self.flush()
            check_topic_limits(topic, batch, overflow, check)
        staged_bytes = self._staged_bytes + batch.size_bytes
        if staged_bytes <= self._granted_bytes or (not reserve_bytes and self._ask_ahead(staged_bytes)):
            return
        wanted_bytes = self._writes.added_bytes + staged_bytes - reserve_bytes
        if cause := self._writes.store.no_space_reason(wanted_bytes):
            self.flush()
            raise NoRoom(Code.DISK_FULL, cause + self._largest_topic())

    def publish(self, topic: Topic, batch: Batch, user: str = "") -> int:
        """Publish messages that are checked and no duplicates, and return the offset of the first.

        If the topic `is_behind` afterwards, its queues have yet to get them, and the publisher should wait.
        """
        has_options, count = batch.options is not NO_OPTIONS, len(batch.messages)
        if has_options:
            self.flush()  # Only batches without options are joined.
        staged = self._staged.get(topic)
        if staged is None:
            staged = self._staged[topic] = _Staged(topic)
            settings = topic.settings
            if not (topic.orphaned or settings.max_queued or settings.max_bytes or topic.is_behind()):
                self.extendable_topics[topic.name] = topic
        elif staged.tail:
            staged.close_tail()
        first = staged.next_offset
        staged.next_offset += count
        staged.batches.append(batch)
        self._staged_bytes += batch.size_bytes
        self._staged_fan_out += count * len(topic.queues)
        if batch.fields & IDEMPOTENCY_KEY:
            self._idempotency.remember_keys(topic, batch, first)
        if batch.fields & CALL:
            self._calls.open(topic, batch, first, user)
        is_large = self._staged_bytes > _STAGED_BYTES or self._staged_fan_out > _STAGED_FAN_OUT
        if has_options or is_large or self._context.effort >= effort.TURN:
            self.flush()
        return first

    def extend(self, topic: Topic, messages: list[Message], text_bytes: int) -> int:
        """Stage more for one of `extendable_topics`. Return the first offset, or 0 if room must be checked.

        The messages are checked FastMessages, and came in no more JSON than `text_bytes`.
        """
        count = len(messages)
        staged_bytes = self._staged_bytes + text_bytes + STAMP_BYTES * count
        fan_out = self._staged_fan_out + count * len(topic.queues)
        if fan_out > _STAGED_FAN_OUT or staged_bytes > _STAGED_BYTES:
            return 0
        if staged_bytes > self._granted_bytes and not self._ask_ahead(staged_bytes):
            return 0
        staged = self._staged.get(topic) or self._staged.setdefault(topic, _Staged(topic))
        self._staged_bytes, self._staged_fan_out, first = staged_bytes, fan_out, staged.next_offset
        staged.next_offset = first + count
        staged.tail += messages
        return first

    def flush(self) -> None:
        """Append what is staged to its topics."""
        self._granted_bytes = 0
        self.extendable_topics.clear()
        if self._writes.ahead:
            self._writes.join_ahead()
        if self._staged:
            for topic, staged in self._take_staged().items():
                topic.append(staged.joined())

    def has_staged(self) -> bool:
        return bool(self._staged)

    def write_ahead(self, least_effort: int) -> list[WrittenAhead]:
        """Do as `flush` does, but write only the records of the batches that allow it and cost this much.

        The commit must follow, and then `Topic.adopt`, before anything else looks at those topics. They stay
        extendable, so that a busy publisher's next frame is spared the checks of its topic.
        """
        written = []
        if self._staged:
            self._granted_bytes -= self._staged_bytes
            self.extendable_topics.clear()
            for topic, staged in self._take_staged().items():
                if ahead := topic.write_ahead(staged.joined(), least_effort):
                    written.append(ahead)
                    self.extendable_topics[topic.name] = topic
        if not written:
            self._writes.join_ahead()
        return written

    def _ask_ahead(self, staged_bytes: int) -> bool:
        """Ask the disk for this much and some to spare, and say whether it has that."""
        if self._writes.store.no_space_reason(self._writes.added_bytes + staged_bytes + _SPARE_BYTES):
            return False
        self._granted_bytes = staged_bytes + _SPARE_BYTES
        return True

    def _take_staged(self) -> dict[Topic, _Staged]:
        staged, self._staged = self._staged, {}
        self._staged_bytes = self._staged_fan_out = 0
        return staged

    def _largest_topic(self) -> str:
        sizes = {t.log.state.size_bytes + t.reserved_bytes: t for t in self._topics.loaded.values()}
        if not (size_bytes := max(sizes, default=0)):
            return ""
        topic = sizes[size_bytes]
        name, holder = quoted(topic.name), topic.largest_holder()
        return f"; topic {name} has the most, {size_bytes} bytes, held by {holder}"
