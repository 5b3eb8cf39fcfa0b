"""Maps MQTT's topic names to topics, and hands MQTT's publishes to the Publisher."""

import sys
from contextlib import nullcontext

from ppmq.engine.core import effort
from ppmq.engine.core.access import address
from ppmq.engine.log.batch import Batch, MqttOrigin
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.router import SessionRouter
from ppmq.engine.publish.capacity import NoRoom
from ppmq.engine.publish.publisher import Publisher
from ppmq.engine.topics import retained
from ppmq.engine.topics.catalog import Catalog
from ppmq.engine.topics.topic import Topic, TopicServices
from ppmq.protocol.addresses import BUILT_IN_TOPIC, NAME_BYTES
from ppmq.protocol.errors import Code, quoted
from ppmq.protocol.frames import Message


class MqttIngress:
    """Its batches have an MqttOrigin. A message with Retain comes in a batch of its own."""

    def __init__(
        self,
        services: TopicServices,
        catalog: Catalog,
        publisher: Publisher,
        router: SessionRouter,
        acl: AclCache,
    ) -> None:
        self._context, self._writes = services.context, services.context.writes
        self._observers = services.observers
        self._catalog, self._topics = catalog, catalog.topics
        self._publisher, self._router, self._acl = publisher, router, acl

    def resolve(self, name: str) -> tuple[str, str | None]:
        """Return the topic that takes this name, and the route key. That holds until the next command."""
        topics, end = self._topics, 0
        all_loaded = topics.state.count == len(topics.loaded)
        while end < len(name) and not name.startswith("$"):
            found = name.find("/", end + 1)
            end = len(name) if found < 0 else found
            if end > NAME_BYTES or end + 1 == len(name):  # No route key spells a name that ends in a slash.
                break
            head = name[:end]
            topic = topics.get(head) if not all_loaded or head in topics.loaded else None
            if (topic and not topic.orphaned) or (self._acl.settings.patterns and self._may_create(head)):
                return head, name[end + 1 :] or None
        return BUILT_IN_TOPIC, name

    def spent_effort(self) -> int:
        """Return how much the present turn has spent."""
        return self._context.effort

    def batch_limit(self, topic_name: str) -> int:
        """Return the most messages whose room in all of the topic's queues can be checked in one turn."""
        topic = self._topics.loaded.get(topic_name)
        if not (topic and topic.settings.max_queued):
            return sys.maxsize
        return 1 + effort.TURN // (1 + len(topic.queues) * (1 + effort.KEYED_MESSAGE * topic.settings.dedupe))

    def check_room(self, topic_name: str, batch: Batch) -> None:
        """Raise Refused unless the batch may be published."""
        if topic := self._topics.get(topic_name):
            self._context.effort += len(topic.queues)  # However small the batch is, each queue is looked at.
        self._publisher.check_room(topic, batch)
        first, user = batch.messages[0], _origin(batch).user
        if first.retain and not self.may_retain(topic_name, first, user):
            limit = self._acl.settings.limits.retained
            cause = f"user {quoted(user)} has {limit} retained messages (Limits.Retained)"
            raise NoRoom(Code.TOO_LARGE, cause)

    def must_wait(self, client_id: str, topic_name: str) -> bool:
        """Say whether a client's last messages have yet to reach their queues. It may publish no faster."""
        topic = self._topics.loaded.get(topic_name)
        return self._router.unrouted.is_from(client_id) or (topic is not None and topic.is_behind())

    def may_retain(self, topic_name: str, message: Message, user: str) -> bool:
        if not message.payload or retained.count_of(self._writes, user) < self._acl.settings.limits.retained:
            return True
        topic = self._topics.get(topic_name)
        return topic is not None and topic.retained.owner(message.route_key or "") == user

    def needs_disk(self, topic_name: str, batch: Batch) -> bool:
        """Say whether anybody would hold these messages, or get them through a queue."""
        if batch.messages[0].retain or self._needs_log(topic_name, self._topics.get(topic_name)):
            return True
        return self._router.needs_queue(topic_name, batch)

    def publish_unstored(self, topic_name: str, batch: Batch) -> None:
        """Pass messages for which there is no room to the connections that take them at QoS 0."""
        with self._writes.deferred:
            self._router.route_unstored(topic_name, batch)

    def publish(self, topic_name: str, batch: Batch) -> None:
        """Publish a batch. At QoS 0 its sync is put off, unless a reader that must wait for that is there."""
        topic = self._topics.get(topic_name)
        self._publisher.flush()  # What frames have staged must ask for its own sync.
        is_awaited = _origin(batch).qos or self._has_live_reader(topic_name, topic)
        with nullcontext() if is_awaited else self._writes.deferred:
            self._publish(topic_name, topic, batch)

    def _publish(self, topic_name: str, topic: Topic | None, batch: Batch) -> None:
        first = batch.messages[0]
        if topic_name == BUILT_IN_TOPIC and not (first.retain or self._needs_log(topic_name, topic)):
            self._router.route(topic_name, batch, True)
            return
        if topic is None or topic.orphaned:
            topic = self._catalog.declare_topic(topic_name, None, topic_name != BUILT_IN_TOPIC)
        if first.retain and topic_name != BUILT_IN_TOPIC and (built_in := self._topics.get(BUILT_IN_TOPIC)):
            # The name may have had a value before its topic was declared.
            built_in.retained.clear(address(topic_name, first.route_key))
        self._publisher.publish(topic, batch)

    def _needs_log(self, name: str, topic: Topic | None) -> bool:
        """Say whether anything but sessions would see a message of this topic."""
        if self._is_watched(name) or (topic is None and name != BUILT_IN_TOPIC):
            return True
        return bool(topic and (topic.queues or topic.cursors.by_name or topic.settings.history))

    def _has_live_reader(self, name: str, topic: Topic | None) -> bool:
        """Say whether a watcher or a worker may get a message of this topic without asking first.

        Any other reader sends a command, and the reply to that follows a sync of all that waits for one.
        """
        if self._is_watched(name) or (name != BUILT_IN_TOPIC and (topic is None or topic.orphaned)):
            return True
        queues = topic.queues.values() if topic else ()
        return any(queue.dispatcher.consumers or queue.subscriber.socket for queue in queues)

    def _is_watched(self, name: str) -> bool:
        return any(observer.needs_lines(name) for observer in self._observers)

    def _may_create(self, name: str) -> bool:
        topics, limits = self._topics, self._acl.settings.limits
        pattern = topics.pattern(name)
        return (
            pattern is not None
            and len(name.encode()) <= NAME_BYTES
            and topics.state.count < limits.topics
            and not (pattern.subscribers and len(self._catalog.entries) >= limits.queues)
            and not any(topics.nested_with(name))
        )


def _origin(batch: Batch) -> MqttOrigin:
    assert batch.options.mqtt
    return batch.options.mqtt
