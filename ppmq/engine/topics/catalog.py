"""Which subscribers and queues exist: by the config file, by declaration, or as orphans.

The file wins over a declaration of the same name. What neither defines any longer is kept as an orphan.
"""

from collections.abc import Callable

from msgspec import Struct, json, msgpack, structs

from ppmq.config.options import subscriber_options
from ppmq.config.settings import Settings, SubscriberSettings
from ppmq.engine.core import effort, keys
from ppmq.engine.core.context import SlicedWork
from ppmq.engine.core.trash import Trash
from ppmq.engine.queue import scans
from ppmq.engine.queue.queue import Queue
from ppmq.engine.queue.workers import Workers
from ppmq.engine.topics.backlog_transfer import BacklogTransfers
from ppmq.engine.topics.registry import Options, TopicRegistry
from ppmq.engine.topics.temporary import TemporarySubscribers
from ppmq.engine.topics.topic import HOLDING, Topic, TopicServices


class QueueEntry(Struct, array_like=True):
    topic: str
    subscriber: str
    routes: list[str] | None = None  # These were bound at run time. With None, it never was.
    deleted: bool = False
    file_routes: list[str] = []  # The file last had these. They hold if the topic lives on without the file.


class Catalog:
    """Its callers have checked names, limits and conflicts, so nothing here refuses."""

    def __init__(
        self,
        services: TopicServices,
        trash: Trash,
        workers: Workers,
        hang_up: Callable[[str], None],
        settings: Settings,
    ) -> None:
        self._context, self._writes = services.context, services.context.writes
        self._trash, self._workers, self._hang_up = trash, workers, hang_up
        self._transfers = BacklogTransfers(self._context, self._delete_holding_queue)
        self._temporary = TemporarySubscribers(self._context, workers, self.delete_subscriber)
        self.topics = TopicRegistry(services, trash, settings)
        self.subscribers: dict[str, SubscriberSettings] = {}  # Orphans are not among them.
        self.entries: dict[Queue, QueueEntry] = {}
        self._queues: dict[str, dict[str, Queue]] = {}  # The keys are a subscriber, and then a topic.
        self._file_routes: dict[tuple[str, str], list[str]] = {}  # The keys are a topic and a subscriber.
        for key, stored in self._writes.items(keys.QUEUES):
            entry = msgpack.decode(stored, type=QueueEntry)
            queue = self._open(keys.number(key), entry)
            if entry.deleted:
                self._start_deleting(queue)
            else:
                self._list(queue)
        self._follow_subscribers(settings)
        for topic in list(self.topics.loaded.values()):
            if topic.log.state.fan_out:
                self._resume_fan_out(topic)
            elif topic.has_subscribers() and topic.log.next_ahead():
                self._redo(topic)
        self._follow_topics(settings)

    def configure(self, settings: Settings) -> None:
        """Take up an edited config file."""
        self.topics.configure(settings)
        self._follow_subscribers(settings)
        self._follow_topics(settings)

    def queues_of(self, subscriber: str) -> list[Queue]:
        return list(self._queues.get(subscriber, {}).values())

    def file_routes(self, topic: str, subscriber: str) -> list[str]:
        return list(self._file_routes.get((topic, subscriber), ()))

    def declare_topic(self, name: str, options: Options | None, by_pattern: bool = False) -> Topic:
        """Without options, a topic that is live stays as it is."""
        topic = self.topics.get(name)
        if topic and not topic.orphaned and options is None:
            return topic
        new, revived = topic is None, topic is not None and topic.orphaned
        topic = self.topics.declare(name, options, by_pattern)
        for subscriber, queue in list(topic.queues.items()):
            if subscriber != HOLDING:
                if revived and self.entries[queue].file_routes:
                    self.declare_subscriber(subscriber, None)
                self._refresh(queue)
        for binding in topic.settings.subscribers if new else ():
            self.bind(topic, binding.name, binding.route)
        return topic

    def auto_create(self, name: str, for_subscriber: bool = False) -> Topic:
        """Make a topic on first use. With AutoCreate, one that nothing else holds gets a holding queue."""
        topic = self.declare_topic(name, None, by_pattern=not self._auto_create)
        held = topic.queues or topic.cursors.by_name or topic.settings.history
        if self._auto_create and not (held or for_subscriber):
            self.topics.set_holding_queue(topic, self._context.new_id())
        return topic

    def subscriber_options(self, name: str) -> Options:
        """Return the options with which the subscriber was last declared."""
        return json.decode(self._writes.get(keys.SUBSCRIBERS + name.encode()) or b"{}", type=Options)

    def declare_subscriber(self, name: str, options: Options | None) -> None:
        if name in self.subscribers and options is None:
            return
        self._writes.put(keys.SUBSCRIBERS + name.encode(), json.encode(options or {}))
        self._set_subscriber(name, subscriber_options(name, options or {}))
        for queue in self.queues_of(name):
            self._refresh(queue)

    def declare_temporary(self, name: str, wait: str) -> None:
        """Make a temporary subscriber, or have one that exists wait anew for a connection."""
        if known := self.subscribers.get(name):
            self._temporary.expect(name, known.temporary_ns)
        else:
            self.declare_subscriber(name, {"Temporary": wait})

    def bind(self, topic: Topic, subscriber: str, route: str) -> None:
        self.declare_subscriber(subscriber, None)
        queue = self._queue(topic, subscriber, takes_all=route == "#")
        entry, is_new_route = self.entries[queue], route not in queue.routes
        entry.routes = list(dict.fromkeys([*(entry.routes or ()), route]))
        self._store(queue)
        if is_new_route:
            self._transfers.start(topic, queue)

    def unbind(self, queue: Queue, route: str | None) -> None:
        entry = self.entries[queue]
        if entry.topic not in self.topics.in_file and entry.file_routes:
            entry.routes, entry.file_routes = [*entry.file_routes, *(entry.routes or ())], []
        if entry.routes:
            entry.routes = [other for other in entry.routes if route not in (None, other)]
            self._store(queue)

    def delete_topic(self, topic: Topic) -> None:
        for queue in filter(self.entries.__contains__, (*topic.queues.values(), *topic.deleting_queues)):
            self._unlist(queue)
            self._discard(queue)
        self.topics.delete(topic)

    def delete_subscriber(self, name: str) -> None:
        for queue in self.queues_of(name):
            self.delete_queue(queue)
        self._set_subscriber(name, None)
        self._writes.delete(keys.SUBSCRIBERS + name.encode())

    def delete_queue(self, queue: Queue) -> None:
        """The queue is gone at once. It releases its messages in slices, which resume after a crash."""
        self._unlist(queue)
        self.entries[queue].deleted = True
        self._write(queue)
        self._start_deleting(queue)

    def _resume_fan_out(self, topic: Topic) -> None:
        """Finish a fan-out that a stop has interrupted, unless it is long and can go on in the background.

        It must end by the stored routes, so before an edited file applies.
        """
        entries = [self.entries[queue] for name, queue in topic.queues.items() if name != HOLDING]
        is_long = topic.unqueued_count() * len(entries) * effort.KEYED_MESSAGE > 2 * effort.TURN
        if not (is_long and self._has_same_routes(topic, entries)):
            self._restore_routes(topic)
            topic.sliced_fan_out.finish()

    def _redo(self, topic: Topic) -> None:
        """Adopt what was written ahead, by the settings that allowed that, whatever the file says now."""
        self._restore_routes(topic)
        for queue in topic.queues.values():
            queue.topic_settings = structs.replace(topic.settings, max_queued=None, expire=True)
            queue.subscriber = structs.replace(queue.subscriber, delay_ns=0)
        topic.redo()

    def _restore_routes(self, topic: Topic) -> None:
        """Let a topic's queues take messages by their stored routes, until the file is followed."""
        for name, queue in topic.queues.items():
            if name != HOLDING:
                entry = self.entries[queue]
                queue.routes = (*entry.file_routes, *(entry.routes or ()))
                queue.subscriber = self.subscribers.get(name, queue.subscriber)
                queue.topic_settings = topic.settings

    def _has_same_routes(self, topic: Topic, entries: list[QueueEntry]) -> bool:
        in_file = self.topics.in_file.get(topic.name)
        bound = {(binding.name, binding.route) for binding in in_file.subscribers} if in_file else set()
        stored = {(entry.subscriber, route) for entry in entries for route in entry.file_routes}
        return bound == stored and all(each.subscriber in self.subscribers for each in entries if each.routes)

    def _follow_subscribers(self, settings: Settings) -> None:
        self.file_subscribers = {subscriber.name: subscriber for subscriber in settings.subscribers}
        declared = {
            key.decode(): subscriber_options(key.decode(), json.decode(options))
            for key, options in self._writes.items(keys.SUBSCRIBERS)
        }
        subscribers = declared | self.file_subscribers
        for name in self.subscribers | subscribers:
            self._set_subscriber(name, subscribers.get(name))

    def _follow_topics(self, settings: Settings) -> None:
        self._auto_create = settings.auto_create
        self._file_routes = {}
        for topic in settings.topics:
            for binding in topic.subscribers:
                self._file_routes.setdefault((topic.name, binding.name), []).append(binding.route)
        for (topic_name, subscriber), routes in self._file_routes.items():
            is_alone = len(self.topics.in_file[topic_name].subscribers) == len(routes)
            self._queue(self.topics[topic_name], subscriber, takes_all=is_alone and "#" in routes)
        for loaded in self.topics.loaded.values():
            loaded.cursors.configured.clear()
        for pipeline in settings.pipelines:
            for source in pipeline.sources:
                cursors = self.declare_topic(source, None).cursors
                cursors.declare(pipeline.name, None)
                cursors.configured.add(pipeline.name)
        for queue, entry in self.entries.items():
            if not entry.deleted:
                self._refresh(queue)

    def _set_subscriber(self, name: str, settings: SubscriberSettings | None) -> None:
        old = self.subscribers.pop(name, None)
        if settings:
            self.subscribers[name] = settings
        if (wait_ns := settings.temporary_ns if settings else 0) != (old.temporary_ns if old else 0):
            self._temporary.expect(name, wait_ns)
        if old and old.socket and old.socket != (settings.socket if settings else None):
            self._hang_up(name)

    def _queue(self, topic: Topic, subscriber: str, takes_all: bool) -> Queue:
        """Find or make a subscriber's queue. A new one that takes all the backlog is the holding queue."""
        queue = topic.queues.get(subscriber)
        if queue is None:
            holding, entry = topic.queues.get(HOLDING), QueueEntry(topic.name, subscriber)
            is_paused = bool(holding and holding.paused and not topic.has_subscribers())
            if holding and takes_all and not self._transfers.is_running(topic):
                self.topics.set_holding_queue(topic, 0)
                queue, self.entries[holding], holding.on_drop = holding, entry, None
            else:
                queue = self._open(self._context.new_id(), entry)
            queue.pause(is_paused)  # Only a topic's first subscriber inherits its pause.
            self._list(queue)
            self._store(queue)
        return queue

    def _open(self, queue_id: int, entry: QueueEntry) -> Queue:
        queue = self.topics[entry.topic].open_queue(queue_id, entry.subscriber)
        self.entries[queue] = entry
        return queue

    def _list(self, queue: Queue) -> None:
        entry = self.entries[queue]
        self.topics[entry.topic].set_queue(entry.subscriber, queue)
        self._transfers.attach(self.topics[entry.topic], queue)
        self._queues.setdefault(entry.subscriber, {})[entry.topic] = queue

    def _unlist(self, queue: Queue) -> None:
        entry = self.entries[queue]
        if not entry.deleted:
            self.topics[entry.topic].set_queue(entry.subscriber, None)
            del self._queues[entry.subscriber][entry.topic]
            if not self._queues[entry.subscriber]:
                del self._queues[entry.subscriber]
            queue.orphaned, queue.routes, queue.subscriber = True, (), SubscriberSettings(entry.subscriber)
            self._workers.match_queue(queue)

    def _write(self, queue: Queue) -> None:
        self._writes.put(keys.QUEUES + keys.u64(queue.id), msgpack.encode(self.entries[queue]))

    def _store(self, queue: Queue) -> None:
        self._write(queue)
        self._refresh(queue)

    def _refresh(self, queue: Queue) -> None:
        entry = self.entries[queue]
        topic, subscriber = self.topics[entry.topic], self.subscribers.get(entry.subscriber)
        routes, before = entry.file_routes, (queue.orphaned, queue.subscriber)
        if entry.topic in self.topics.in_file:
            routes = self.file_routes(entry.topic, entry.subscriber)
        if routes != entry.file_routes:
            if not set(routes) <= set(entry.file_routes):
                self._transfers.start(topic, queue)
            entry.file_routes = routes
            self._write(queue)
        queue.orphaned = topic.orphaned or subscriber is None or not (routes or entry.routes is not None)
        queue.topic_settings = topic.settings
        if queue.orphaned:
            # Only what was prepared earlier still enters an orphaned topic, and that must not be lost.
            queue.routes = ("#",) if topic.orphaned else ()
            subscriber = None
        else:
            queue.routes = tuple(dict.fromkeys([*routes, *(entry.routes or ())]))
        queue.subscriber = subscriber or SubscriberSettings(entry.subscriber)
        queue.rates.configure(queue.subscriber)
        if (queue.orphaned, queue.subscriber) != before or not queue.dispatcher.consumers:
            self._workers.match_queue(queue)

    def _delete_holding_queue(self, topic: Topic) -> None:
        if topic.has_subscribers():
            holding = topic.queues[HOLDING]
            self.topics.set_holding_queue(topic, 0)
            holding.close()
            self._trash.add(holding.id)

    def _start_deleting(self, queue: Queue) -> None:
        topic = self.topics[self.entries[queue].topic]
        topic.deleting_queues.append(queue)
        self._context.background.append(self._finish_deleting(topic, queue))

    def _finish_deleting(self, topic: Topic, queue: Queue) -> SlicedWork:
        yield from scans.empty(queue.store)
        if not queue.store.closed:
            topic.deleting_queues.remove(queue)
            self.topics.mark_used(topic.name)
            self._discard(queue)

    def _discard(self, queue: Queue) -> None:
        queue.close()
        del self.entries[queue]
        self._writes.delete(keys.QUEUES + keys.u64(queue.id))
        self._trash.add(queue.id)
