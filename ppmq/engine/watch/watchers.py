"""The watches of all clients, from their start to their end. Other layers reach watches through this."""

from ppmq.engine.core.client import Client, WatchOptions
from ppmq.engine.core.context import Context
from ppmq.engine.topics.registry import TopicRegistry
from ppmq.engine.watch import catch_up
from ppmq.engine.watch.live import LiveFlow
from ppmq.engine.watch.presence import Presence
from ppmq.engine.watch.watch import Watch
from ppmq.engine.watch.watch_index import WatchIndex


class Watchers:
    def __init__(self, context: Context, topics: TopicRegistry) -> None:
        self._context, self._topics = context, topics
        self.index = WatchIndex()
        self.live = LiveFlow(context, self.index)
        self.presence = Presence(self.index)
        self._by_client: dict[Client, dict[tuple[str, str], Watch]] = {}
        self._wanting_deltas: set[Watch] = set()

    def watch(self, client: Client, options: WatchOptions) -> Watch:
        """Begin a watch, in place of the client's earlier one with the same filters.

        Asking again is how a watcher recovers, so others hear of no leave and join unless it has changed.
        """
        filters = options.topic, options.route
        old = self._by_client.get(client, {}).get(filters)
        if old and (old.options.presence, old.options.info) == (options.presence, options.info):
            self._forget_bases(old)
            old.reset(options)
            self._begin(old)
            return old
        if old:
            self._end(old)
        watch = self._by_client.setdefault(client, {})[filters] = Watch(client, options)
        self.index.add(watch)
        self._begin(watch)
        self.presence.join(watch)
        return watch

    def unwatch(self, client: Client, topic_filter: str, route: str | None) -> None:
        """End the client's watch with these filters, or without a route, those on every route."""
        if route is None:
            for watch in self.index.of_client(client, topic_filter):
                self._end(watch)
        elif found := self._by_client.get(client, {}).get((topic_filter, route)):
            self._end(found)

    def connect(self, client: Client) -> None:
        """Take up the watches that the client had with an earlier engine. It may have missed events."""
        for options in list(client.watches.values()):
            self.index.lose_position(self.watch(client, options))

    def disconnect(self, client: Client) -> None:
        for watch in list(self._by_client.get(client, {}).values()):
            self._end(watch)
        self._by_client.pop(client, None)

    def wake(self, client: Client) -> None:
        for watch in self._by_client.get(client, {}).values():
            if watch.needs_catch_up():
                self.index.catching_up[watch] = None

    def apply_rights(self, client: Client) -> None:
        """The client's rights have changed. Each message is checked against them as it is sent."""
        for watch in self._by_client.get(client, {}).values():
            watch.unbroken_from = None  # It may not have seen a delta's base.
            if watch.options.retained:
                self.index.lose_position(watch)  # It may now read other retained values than it was sent.

    def dispatch(self) -> None:
        """Send the turn's events, which must be durable, and let watchers that are behind catch up."""
        if self.index.count or self.live.events:
            catch_up.send_retained(self._context, self.index)
            self.live.send()
            self.presence.send()
            catch_up.send_missed(self.index, self._topics)

    def _begin(self, watch: Watch) -> None:
        watch.client.watches[watch.options.topic, watch.options.route] = watch.options
        self.index.serial += 1
        watch.serial = self.index.serial
        if watch.options.delta:
            self._wanting_deltas.add(watch)
        if watch.needs_catch_up():
            self.index.catching_up[watch] = None

    def _end(self, watch: Watch) -> None:
        filters = watch.options.topic, watch.options.route
        del self._by_client[watch.client][filters], watch.client.watches[filters]
        self.index.remove(watch)
        self._forget_bases(watch)
        self.presence.leave(watch)

    def _forget_bases(self, leaving: Watch) -> None:
        """Free the bases of deltas once no watch can use them. A new watch begins with whole payloads."""
        self._wanting_deltas.discard(leaving)
        if not self._wanting_deltas:
            self.live.deltas.forget()
