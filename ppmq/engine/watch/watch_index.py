"""Finds the watches whose filters match a topic and its route keys."""

from ppmq.engine.core.client import Client
from ppmq.engine.watch.watch import Watch
from ppmq.protocol.addresses import BUILT_IN_TOPIC, is_literal
from ppmq.protocol.filter_tree import FilterTree


class RouteWatches:
    """The watches that have the same two filters. They share their frames."""

    __slots__ = ("watches",)

    def __init__(self) -> None:
        self.watches: dict[Watch, None] = {}


class _TopicWatches:
    """The watches that have the same filter on topics."""

    __slots__ = ("by_client", "by_route")

    def __init__(self) -> None:
        self.by_client: dict[Client, dict[Watch, None]] = {}
        self.by_route: FilterTree[RouteWatches] = FilterTree()


class WatchIndex:
    def __init__(self) -> None:
        self._tree: FilterTree[_TopicWatches] = FilterTree()
        self._by_filter: dict[str, _TopicWatches] = {}
        self.count = 0
        # These catch up in the next turns. Any other watch that is behind waits for room.
        self.catching_up: dict[Watch, None] = {}
        self.serial = 0  # This many watches have begun.

    def add(self, watch: Watch) -> None:
        options = watch.options
        entry = self._by_filter[options.topic] = self._tree.setdefault(options.topic, _TopicWatches())
        entry.by_client.setdefault(watch.client, {})[watch] = None
        entry.by_route.setdefault(options.route, RouteWatches()).watches[watch] = None
        self.count += 1

    def remove(self, watch: Watch) -> None:
        options, entry = watch.options, self._by_filter[watch.options.topic]
        alike, own = entry.by_route.setdefault(options.route, RouteWatches()), entry.by_client[watch.client]
        del alike.watches[watch], own[watch]
        self.count -= 1
        self.catching_up.pop(watch, None)
        if not alike.watches:
            entry.by_route.remove(options.route)
        if not own:
            del entry.by_client[watch.client]
        if not entry.by_client:
            del self._by_filter[options.topic]
            self._tree.remove(options.topic)

    def leave_behind(self, watch: Watch, topic: str, epoch: str, offset: int) -> None:
        """Have the watch catch up from the log, after this offset."""
        watch.fall_behind(topic, epoch, offset)
        self.catching_up[watch] = None

    def lose_position(self, watch: Watch) -> None:
        """Have the watch told that it has missed something."""
        watch.lose_position()
        self.catching_up[watch] = None

    def is_watched(self, topic: str) -> bool:
        return bool(self.count and self._matching(topic))

    def is_watched_by_name(self, topic: str) -> bool:
        return topic in self._by_filter

    def of_client(self, client: Client, topic_filter: str) -> list[Watch]:
        """Return the client's watches that have exactly this filter, on whatever route."""
        entry = self._by_filter.get(topic_filter)
        return list(entry.by_client.get(client, ())) if entry else []

    def of_topic(self, topic: str) -> list[Watch]:
        return [watch for entry in self._matching(topic) for own in entry.by_client.values() for watch in own]

    def present(self, topic: str) -> dict[Client, Watch]:
        """Return the clients that watch the topic, each with one of its watches."""
        entries = self._matching(topic)
        return {client: next(iter(own)) for entry in entries for client, own in entry.by_client.items()}

    def has_another(self, watch: Watch, topic: str) -> bool:
        """Say whether the watch's client has another that matches this name, or has exactly this filter."""
        entries = self._matching(topic)
        return any(other is not watch for entry in entries for other in entry.by_client.get(watch.client, ()))

    def by_routes(self, topic: str, route_keys: set[str]) -> dict[RouteWatches, set[str]]:
        """Return the watches that match any of these route keys, and which of the keys they match."""
        found: dict[RouteWatches, set[str]] = {}
        for entry in self._matching(topic):
            for route_key in route_keys:
                for alike in entry.by_route.match(route_key):
                    found.setdefault(alike, set()).add(route_key)
        return found

    def _matching(self, topic: str) -> list[_TopicWatches]:
        """No wildcard reaches the built-in topic. If `topic` is a filter itself, it matches only itself."""
        if topic != BUILT_IN_TOPIC and is_literal(topic):
            return self._tree.match(topic)
        return [self._by_filter[topic]] if topic in self._by_filter else []
