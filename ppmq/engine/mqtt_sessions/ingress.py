"""Maps MQTT's topic names to topics, and hands MQTT's publishes to the Publisher."""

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
        self._writes, self._observers = services.context.writes, services.observers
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

    def check_room(self, topic_name: str, batch: Batch) -> None:
        """Raise Refused unless the batch may be published."""
        self._publisher.check_room(self._topics.get(topic_name), batch)
        first, user = batch.messages[0], _origin(batch).user
        if first.retain and not self.may_retain(topic_name, first, user):
            limit = self._acl.settings.limits.retained
            cause = f"user {quoted(user)} has {limit} retained messages (Limits.Retained)"
            raise NoRoom(Code.TOO_LARGE, cause)

    def may_retain(self, topic_name: str, message: Message, user: str) -> bool:
        if not message.payload or retained.count_of(self._writes, user) < self._acl.settings.limits.retained:
            return True
        topic = self._topics.get(topic_name)
        return topic is not None and topic.retained.owner(message.route_key or "") == user

    def publish(self, topic_name: str, batch: Batch) -> None:
        topic, first = self._topics.get(topic_name), batch.messages[0]
        if topic_name == BUILT_IN_TOPIC and not (first.retain or self._needs_log(topic)):
            self._router.route_without_topic(batch)
            return
        if topic is None or topic.orphaned:
            topic = self._catalog.declare_topic(topic_name, None, topic_name != BUILT_IN_TOPIC)
        if first.retain and topic_name != BUILT_IN_TOPIC and (built_in := self._topics.get(BUILT_IN_TOPIC)):
            # The name may have had a value before its topic was declared.
            built_in.retained.clear(address(topic_name, first.route_key))
        self._publisher.publish(topic, batch)

    def _needs_log(self, built_in: Topic | None) -> bool:
        """Say whether anything but sessions would see a message of the built-in topic."""
        if any(observer.needs_lines(BUILT_IN_TOPIC) for observer in self._observers):
            return True
        return bool(built_in and (built_in.queues or built_in.cursors.by_name or built_in.settings.history))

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
