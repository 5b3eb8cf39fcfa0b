"""The short way for a frame that only publishes or only acks. A turn's publishes enter a log as one batch."""

from operator import attrgetter

from ppmq.engine.admission import STAMP_BYTES, admit, proven_bytes
from ppmq.engine.client import Client
from ppmq.engine.commands import consuming
from ppmq.engine.commands.request import Reply, Request
from ppmq.engine.state import State
from ppmq.engine.topic import Topic
from ppmq.protocol.brief import AnyFrame, Brief, in_full
from ppmq.protocol.frames import Frame

_STAGED_BYTES = 256 << 10
_SPARE_BYTES = 8 << 10  # of the disk, that are asked for ahead, so that not every small frame has to ask

_idempotency_key_of = attrgetter("idempotency_key")


class Express:
    """A frame that a method turns down is unchanged, and takes the long way."""

    def __init__(self, state: State) -> None:
        self._state, self._topics, self._changes = state, state.catalog.topics, state.runtime.changes
        self.topics: dict[str | None, Topic] = {}  # those that may have staged messages
        self._granted_bytes = 0  # that the store has room for
        self._left_bytes = 0  # of those
        self._proven_bytes = 0

    def publish(self, client: Client, frame: AnyFrame, frame_bytes: int) -> Reply | None:
        name, messages = frame.topic, frame.messages
        if frame.acks or frame.receipt or not (name and messages and client.access.publishes_all(name)):
            return None
        if self._granted_bytes > _STAGED_BYTES:
            self.flush()
        topic = self.topics.get(name) or self._open(name)
        if topic is None:
            return None
        count, staged, checked = len(messages), topic.staged, None
        if not (staged and type(frame) is Brief and frame_bytes <= self._proven_bytes):
            if type(frame) is Frame and _asks_for_more(frame):
                return None
            checked = admit(messages, frame_bytes, topic.settings, self._state.settings.limits)
        size_bytes = frame_bytes + STAMP_BYTES * count
        if size_bytes > self._left_bytes and not self._grant(size_bytes):
            return None
        self._left_bytes -= size_bytes
        state = topic.log.state
        first = state.top + 1
        if staged:
            first += len(staged.messages)
            staged.messages += messages
            staged.size_bytes += size_bytes
            if checked:
                staged.plain, staged.bare = staged.plain and checked.plain, staged.bare and checked.bare
        else:
            topic.staged = checked
        return {"epoch": state.epoch, "offsets": [*range(first, first + count)]}

    def ack(self, client: Client, frame: Brief, frame_bytes: int) -> bool:
        """Takes those of a consumer for its own queue. Only while nothing is staged."""
        topic = self._topics.loaded.get(frame.topic or "")  # one with a consumer stays in memory
        queue = topic.queues.get(frame.subscriber) if topic and frame.subscriber else None
        if not (queue and frame.acks and (consumer := client.consumers.get(queue))):
            return False
        is_stale = frame.epoch and frame.epoch != queue.log.state.epoch
        if is_stale or not client.access.acts_as(queue.subscriber.name):
            return False
        if rest := queue.ack_whole(frame.acks, consumer):
            consuming.ack_parts(Request(self._state, client, in_full(frame), frame_bytes), queue, rest)
        queue.log.keep_up()
        return True

    def flush(self) -> None:
        """Before anything else looks at the engine's state."""
        for topic in self.topics.values():
            topic.publish_staged()
        self.topics.clear()
        self._granted_bytes = self._left_bytes = 0

    def _grant(self, size_bytes: int) -> bool:
        staged_bytes = self._granted_bytes - self._left_bytes
        wanted_bytes = staged_bytes + size_bytes + _SPARE_BYTES
        if self._changes.store.shortage(self._changes.added_bytes + wanted_bytes):
            return False
        self._granted_bytes, self._left_bytes = wanted_bytes, wanted_bytes - staged_bytes
        return True

    def _open(self, name: str) -> Topic | None:
        topic = self._topics.get(name)
        if topic is None or topic.orphaned or topic.settings.max_queued or topic.settings.max_bytes:
            return None
        self.topics[name] = topic
        self._proven_bytes = proven_bytes(self._state.settings.limits)
        return topic


def _asks_for_more(frame: Frame) -> bool:
    if frame.command or frame.producer or frame.sequence or frame.identify or frame.history:
        return True
    return bool(frame.idempotency_ttl) or any(map(_idempotency_key_of, frame.messages or ()))
