"""The short way for a frame that only publishes or only acks. A turn's publishes enter a log as one batch."""

from operator import attrgetter

from ppmq.engine.admission import admit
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
        self.topics: dict[str | None, Topic] = {}  # those with staged messages
        self._staged_bytes = 0
        self._granted_bytes = 0  # that the store has room for

    def publish(self, client: Client, frame: AnyFrame, frame_bytes: int) -> Reply | None:
        name, messages = frame.topic, frame.messages
        if not (name and messages and client.access.publishes_all(name)) or frame.acks or frame.receipt:
            return None
        if type(frame) is Frame and _asks_for_more(frame):
            return None
        topic = self.topics.get(name) or self._unbounded(name)
        if topic is None:
            return None
        batch = admit(messages, frame_bytes, topic.settings, self._state.settings.limits)
        if self._staged_bytes + batch.size_bytes > self._granted_bytes and not self._grant(batch.size_bytes):
            return None
        self._staged_bytes += batch.size_bytes
        first = topic.log.state.top + 1
        if staged := topic.staged:
            first += len(staged.messages)
            staged.messages += messages
            staged.size_bytes += batch.size_bytes
            if not batch.plain:
                staged.plain, staged.bare = False, staged.bare and batch.bare
        else:
            topic.staged = batch
            self.topics[name] = topic
        return {"epoch": topic.log.state.epoch, "offsets": [*range(first, first + len(messages))]}

    def ack(self, client: Client, frame: Brief, frame_bytes: int) -> bool:
        """Takes those of a consumer for its own queue. Only while nothing is staged."""
        topic = self._topics.get(frame.topic) if frame.topic else None
        queue = topic.queues.get(frame.subscriber) if topic and frame.subscriber else None
        if not (queue and frame.acks and (consumer := client.consumers.get(queue))):
            return False
        if frame.epoch not in (None, queue.log.state.epoch) or not client.access.acts_as(
            queue.subscriber.name
        ):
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
        self._staged_bytes = self._granted_bytes = 0

    def _unbounded(self, name: str) -> Topic | None:
        topic = self._topics.get(name)
        if topic is None or topic.orphaned or topic.settings.max_queued or topic.settings.max_bytes:
            return None
        return topic

    def _grant(self, size_bytes: int) -> bool:
        if self._staged_bytes > _STAGED_BYTES:
            self.flush()
        wanted_bytes = self._staged_bytes + size_bytes + _SPARE_BYTES
        if self._changes.store.shortage(self._changes.added_bytes + wanted_bytes):
            return False
        self._granted_bytes = wanted_bytes
        return True


def _asks_for_more(frame: Frame) -> bool:
    if frame.command or frame.producer or frame.sequence or frame.identify or frame.history:
        return True
    return bool(frame.idempotency_ttl) or any(map(_idempotency_key_of, frame.messages or ()))
