"""Who watches a topic. It tells the watchers that ask for it who else joins and leaves."""

from functools import cache

from msgspec import json

from ppmq.engine.core.access import Access
from ppmq.engine.core.client import Client
from ppmq.engine.watch.watch import Watch
from ppmq.engine.watch.watch_index import WatchIndex
from ppmq.protocol.addresses import is_literal, overlaps
from ppmq.protocol.filter_tree import FilterTree

# A turn's joins and leaves may look at this many listeners. Past that, telling each listener of each event
# would hold up the daemon, so they are told that they have lost their position, and ask who is there.
_LOOKS_A_TURN = 50_000
_IDENTITY_BYTES = 64
_MEASURED_CLIENTS = 512


class Presence:
    def __init__(self, index: WatchIndex) -> None:
        self._index = index
        self._listeners: dict[Watch, None] = {}
        self._by_topic: FilterTree[dict[Watch, None]] = FilterTree()
        self._events: list[tuple[int, bytes, list[Watch]]] = []  # Each has a serial, a frame and listeners.
        self._looks = 0

    def clients(self, topic: str, but: Client | None = None) -> list[dict[str, object]]:
        return [
            client.identity(watch.options.info)
            for client, watch in self._index.present(topic).items()
            if client is not but and client.access.reads_some(topic)
        ]

    def reply_bytes(self, topic: str) -> int:
        """Estimate the size of what `clients` returns, or more cheaply that it is large."""
        watches = self._index.present(topic).values()
        size_bytes = _IDENTITY_BYTES * len(watches)
        if len(watches) > _MEASURED_CLIENTS:
            return size_bytes
        return size_bytes + len(json.encode([watch.options.info for watch in watches]))

    def join(self, watch: Watch) -> None:
        self._add_event("join", watch)
        if watch.options.presence:
            self._listeners[watch] = self._by_topic.setdefault(watch.options.topic, {})[watch] = None

    def leave(self, watch: Watch) -> None:
        if watch.options.presence:
            alike = self._by_topic.setdefault(watch.options.topic, {})
            del self._listeners[watch], alike[watch]
            if not alike:
                self._by_topic.remove(watch.options.topic)
        self._add_event("leave", watch)
        if not self._listeners:  # Without any watch, `send` is not called again.
            self._events.clear()
            self._looks = 0

    def send(self) -> None:
        for serial, frame, listeners in self._events:
            for listener in listeners:
                if listener not in self._listeners or listener.serial > serial:
                    continue
                if listener.client.sink.keeps_up():
                    listener.client.sink.send(frame)
                else:
                    self._index.lose_position(listener)
        if self._looks > _LOOKS_A_TURN:
            for listener in self._listeners:
                self._index.lose_position(listener)
        self._events.clear()
        self._looks = 0

    def _add_event(self, event: str, watch: Watch) -> None:
        topic, client, index = watch.options.topic, watch.client, self._index
        if not self._listeners or self._looks > _LOOKS_A_TURN or index.has_another(watch, topic):
            return
        if literal := is_literal(topic):
            near = [other for alike in self._by_topic.match(topic) for other in alike]
        else:
            near = [other for other in self._listeners if overlaps(other.options.topic, topic)]
        self._looks += len(near if literal else self._listeners)
        is_news = cache(lambda name: client.access.reads_some(name) and not index.has_another(watch, name))
        may_hear = cache(Access.reads_some)
        listeners: dict[Client, Watch] = {}  # A connection is told once, however many watches it has.
        for other in near:
            shared = other.options.topic if not literal and is_literal(other.options.topic) else topic
            if other.client is not client and may_hear(other.client.access, shared) and is_news(shared):
                listeners[other.client] = other
        if listeners:
            frame = json.encode({"topic": topic, event: client.identity(watch.options.info)}) + b"\n"
            self._events.append((index.serial, frame, list(listeners.values())))
