"""All topics. Those of the config file and those with subscribers stay in memory; any other is loaded on use.

A topic that is not in memory has a timer on disk, which loads it in time for its next deadline.
"""

import gc
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, json, msgpack, structs
from sortedcontainers import SortedDict

from ppmq.config.options import topic_options
from ppmq.config.settings import Settings, TopicSettings
from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import DurableTimers, TimerState
from ppmq.engine.core.trash import Trash
from ppmq.engine.topics.topic import HOLDING, Topic, TopicServices
from ppmq.protocol.addresses import matches

Options = dict[str, Any]

_CACHED_TOPICS = 512
_UNLOADS_A_COLLECTION = 1024
_WAKE_SLACK_NS = 20_000_000


class TopicEntry(Struct, array_like=True):
    id: int
    # A topic from the file or a pattern becomes an orphan when that is gone. One made by use never does.
    origin: Literal["file", "pattern", "use"]
    options: bytes | None = None  # These are the options of DECLARE, as JSON.
    holding_queue_id: int = 0
    wake_ns: int = 0


class TopicsState(Struct, array_like=True):
    timers: TimerState
    count: int = 0


class TopicRegistry:
    def __init__(self, services: TopicServices, trash: Trash, settings: Settings) -> None:
        self._services, self._trash = services, trash
        self._context = context = services.context
        self._writes = context.writes
        self.loaded: SortedDict[str, Topic] = SortedDict()
        self._entries: dict[str, TopicEntry] = {}  # Each topic that is loaded has one.
        self._recent: OrderedDict[str, None] = OrderedDict()  # These may be unloaded, in order of last use.
        self._used: dict[str, None] = {}  # These were used since the last commit.
        self._unloads = 0
        stored = self._writes.get(keys.TOPICS_STATE)
        self.state = msgpack.decode(stored, type=TopicsState) if stored else TopicsState(TimerState())
        self._stored_state = msgpack.encode(self.state)
        self._timers = DurableTimers(
            context, keys.TOPIC_TIMERS, self.state.timers, self._wake, _WAKE_SLACK_NS
        )
        self._timers.start()
        self.configure(settings)
        for key, _ in self._writes.scan(keys.TOPICS, keys.end(keys.TOPICS), _CACHED_TOPICS):
            self.get(key[len(keys.TOPICS) :].decode())

    def configure(self, settings: Settings) -> None:
        self.in_file = {topic.name: topic for topic in settings.topics}
        self._patterns = settings.patterns
        for topic in self.loaded.values():
            self._apply_settings(topic)
        for name in self.in_file:
            if self.get(name) is None:
                self._add(name, TopicEntry(self._context.new_id(), "file"))

    def get(self, name: str) -> Topic | None:
        """The caller may keep the topic only for this turn, unless it is resident."""
        topic = self.loaded.get(name)
        if topic is None:
            stored = self._writes.get(keys.TOPICS + name.encode())
            return self._load(name, msgpack.decode(stored, type=TopicEntry)) if stored else None
        if name not in self.in_file:
            self.mark_used(name)
        return topic

    def __getitem__(self, name: str) -> Topic:
        topic = self.get(name)
        assert topic, "what holds a topic's name outlived it"
        return topic

    def is_resident(self, topic: Topic) -> bool:
        """Say whether the topic stays in memory. Limits.Queues and the config file bound how many do."""
        return topic.name in self.in_file or topic.has_subscribers() or bool(topic.cursors.configured)

    def mark_used(self, name: str) -> None:
        """Have the next commit bring the topic's timer on disk up to date. A mere look asks for no sync."""
        self._recent[name] = None
        self._recent.move_to_end(name)
        if name not in self._used:
            self._used[name] = None
            with self._writes.deferred:
                self._writes.mark_dirty(self)

    def names(self, start: str, stop: str | None, limit: int) -> list[str]:
        """Return the first few names from `start` up to `stop`, in order."""
        found = set(zip(self.loaded.irange(start, stop, (True, False)), range(limit), strict=False))
        names, first = {name for name, _ in found}, keys.TOPICS + start.encode()
        last, stored = keys.TOPICS + stop.encode() if stop else keys.end(keys.TOPICS), 0
        # Each new topic is loaded, so only the store need be scanned, and not the pending writes.
        while stored < limit and (pairs := self._writes.store.scan(first, last, limit)):
            kept = [key for key, _ in pairs if self._writes.pending.get(key, b"") is not None]
            names.update(key[len(keys.TOPICS) :].decode() for key in kept)
            first, stored = pairs[-1][0] + b"\0", stored + len(kept)
        return sorted(names)[:limit]

    def nested_with(self, name: str) -> Iterator[str]:
        """Yield the topics that would share addresses with one of this name."""
        yield from (
            name[:end] for end, character in enumerate(name) if character == "/" and self.get(name[:end])
        )
        yield from self.names(f"{name}/", f"{name}0", 1)

    def pattern(self, name: str) -> TopicSettings | None:
        found = next((pattern for pattern in self._patterns if matches(pattern.name, name)), None)
        return structs.replace(found, name=name) if found else None

    def auto_create_settings(self, name: str) -> TopicSettings:
        return self.pattern(name) or TopicSettings(name, expire=True)

    def options(self, name: str) -> Options:
        """Return the options with which the topic was last declared."""
        return json.decode((self.get(name) and self._entries[name].options) or b"{}", type=Options)

    def declare(self, name: str, options: Options | None, by_pattern: bool = False) -> Topic:
        """Make or revive a topic. Without options, it takes those of its pattern, or the defaults."""
        topic, stored = self.get(name), json.encode(options) if options else None
        origin: Literal["pattern", "use"] = "pattern" if by_pattern else "use"
        if topic is None:
            return self._add(name, TopicEntry(self._context.new_id(), origin, stored))
        self._entries[name].origin, self._entries[name].options = origin, stored
        self._store(name)
        self._apply_settings(topic)
        return topic

    def set_holding_queue(self, topic: Topic, queue_id: int) -> None:
        """Give the topic a holding queue with this id, or with 0, take its holding queue off its list."""
        topic.set_queue(HOLDING, topic.open_queue(queue_id, HOLDING) if queue_id else None)
        self._entries[topic.name].holding_queue_id = queue_id
        self._store(topic.name)

    def delete(self, topic: Topic) -> None:
        """Its subscribers' queues must be gone already."""
        entry = self._entries[topic.name]
        self._set_wake(topic.name, 0)
        self._unload(topic)
        topic.retained.close()
        self._writes.delete(keys.TOPICS + topic.name.encode())
        self.state.count -= 1
        self._writes.mark_dirty(self)
        for owner_id in filter(None, (entry.id, entry.holding_queue_id)):
            self._trash.add(owner_id)

    def has_too_many_loaded(self) -> bool:
        return len(self._recent) > _CACHED_TOPICS

    def evict_idle(self) -> None:
        """Unload the topics that were used longest ago. Call this only right after a commit."""
        while len(self._recent) > _CACHED_TOPICS:
            topic = self.loaded[self._recent.popitem(last=False)[0]]
            if topic.is_behind():
                self._recent[topic.name] = None
                break
            if not self.is_resident(topic) and not topic.reserved:
                self._unload(topic)
        if self._unloads >= _UNLOADS_A_COLLECTION:
            # A topic and its timers form cycles, which by now only Python's rare full collection would free.
            self._unloads = 0
            gc.collect()

    def save(self) -> None:
        for name in self._used:
            topic, wake_ns = self.loaded[name], self._entries[name].wake_ns
            at_ns = 0 if self.is_resident(topic) else topic.next_deadline_ns()
            if at_ns and not 0 < wake_ns <= at_ns:
                self._set_wake(name, at_ns)
        self._used.clear()
        if (state := msgpack.encode(self.state)) != self._stored_state:
            self._stored_state = state
            self._writes.put(keys.TOPICS_STATE, state)

    def _add(self, name: str, entry: TopicEntry) -> Topic:
        topic = self._load(name, entry)
        self.state.count += 1
        self._store(name)
        return topic

    def _load(self, name: str, entry: TopicEntry) -> Topic:
        self._entries[name] = entry
        topic = self.loaded[name] = Topic(self._services, entry.id, name)
        if entry.holding_queue_id:
            topic.set_queue(HOLDING, topic.open_queue(entry.holding_queue_id, HOLDING))
            # If anything was written ahead, the holding queue was the topic's only one, and so takes it all.
            with self._writes.lazy:
                topic.redo()
        self._apply_settings(topic)
        return topic

    def _apply_settings(self, topic: Topic) -> None:
        """The config file wins over a declaration, and a declaration over a pattern."""
        name, entry = topic.name, self._entries[topic.name]
        settings = self.in_file.get(name)
        if settings is None and entry.options:
            settings = topic_options(name, json.decode(entry.options))
        elif settings is None:
            settings = self.auto_create_settings(name) if entry.origin == "use" else self.pattern(name)
        topic.configure(settings)
        self.mark_used(name)

    def _unload(self, topic: Topic) -> None:
        topic.unload()
        self._unloads += 1
        del self.loaded[topic.name], self._entries[topic.name]
        self._recent.pop(topic.name, None)
        self._used.pop(topic.name, None)

    def _store(self, name: str) -> None:
        self._writes.put(keys.TOPICS + name.encode(), msgpack.encode(self._entries[name]))

    def _set_wake(self, name: str, at_ns: int) -> None:
        entry = self._entries[name]
        if entry.wake_ns:
            self._timers.remove(entry.wake_ns, name.encode())
        if at_ns:
            self._timers.add(at_ns, name.encode())
        entry.wake_ns = at_ns
        self._store(name)

    def _wake(self, key: bytes) -> None:
        topic = self[key.decode()]
        self._set_wake(topic.name, 0)
        self.mark_used(topic.name)
        topic.fire_due_timers()
        if not self.is_resident(topic) and 0 < topic.idle_expiry_ns() <= self._context.wall.now_ns():
            if any(observer.keeps_alive(topic.name) for observer in self._services.observers):
                topic.log.mark_active()
            else:
                self.delete(topic)
