"""Who watches what, and the live flow to them. A watcher holds nothing: one that lags is owed a catch-up."""

from functools import cached_property

from msgspec import Struct, json

from ppmq.engine.access import EVERYTHING, Access
from ppmq.engine.client import Client
from ppmq.engine.deltas import Deltas
from ppmq.engine.record import timed
from ppmq.engine.watch import Watch, Wish
from ppmq.protocol.addresses import BUILT_IN_TOPIC, is_literal
from ppmq.protocol.filter_tree import FilterTree
from ppmq.protocol.frames import Message

_FRAME_BYTES = 256 << 10  # publishes of one commit share a frame up to this size


class _Group:
    """The watches with the same two filters. They share their frames."""

    __slots__ = ("watches",)

    def __init__(self) -> None:
        self.watches: dict[Watch, None] = {}


class _Crowd:
    """The watches with the same filter on topics."""

    __slots__ = ("by_client", "by_route")

    def __init__(self) -> None:
        self.by_client: dict[Client, dict[Watch, None]] = {}
        self.by_route: FilterTree[_Group] = FilterTree()


class _Published(Struct):
    serial: int
    topic: str
    epoch: str
    first: int
    published_ns: int
    route_keys: list[str]
    body: bytearray


class _Removed(Struct):
    serial: int
    topic: str
    epoch: str
    reasons: dict[str, str]  # by route key

    def frame(self, route_keys: list[str]) -> bytes:
        removals = [{"RouteKey": key, "Reason": self.reasons[key]} for key in sorted(route_keys)]
        fields = {"topic": self.topic, "epoch": self.epoch, "removed": removals}
        return json.encode(fields) + b"\n" if removals else b""


class Watchers:
    def __init__(self) -> None:
        self._topics: FilterTree[_Crowd] = FilterTree()
        self._crowds: dict[str, _Crowd] = {}  # the same, by their filter
        self.count = 0
        self.owed: dict[Watch, None] = {}  # those to catch up now; the rest wait for room
        self.serial = 0  # how many watches have begun
        self._untold: list[_Published | _Removed] = []
        self._last: dict[str, _Published | _Removed] = {}  # of each topic's untold events
        self._deltas = Deltas()
        self._wanting_deltas: set[Watch] = set()

    def add(self, watch: Watch) -> None:
        wish = watch.wish
        crowd = self._crowds[wish.topic] = self._topics.setdefault(wish.topic, _Crowd())
        crowd.by_client.setdefault(watch.client, {})[watch] = None
        crowd.by_route.setdefault(wish.route, _Group()).watches[watch] = None
        self.count += 1
        self._begin(watch)

    def renew(self, watch: Watch, wish: Wish) -> None:
        """It starts afresh, with the same two filters."""
        self._forget_bases(watch)
        watch.reset(wish)
        self._begin(watch)

    def remove(self, watch: Watch) -> None:
        wish, crowd = watch.wish, self._crowds[watch.wish.topic]
        group, own = crowd.by_route.setdefault(wish.route, _Group()), crowd.by_client[watch.client]
        del group.watches[watch], own[watch]
        self.count -= 1
        self.owed.pop(watch, None)
        self._forget_bases(watch)
        if not group.watches:
            crowd.by_route.remove(wish.route)
        if not own:
            del crowd.by_client[watch.client]
        if not crowd.by_client:
            del self._crowds[wish.topic]
            self._topics.remove(wish.topic)

    def of_client(self, client: Client, topic_filter: str) -> dict[Watch, None]:
        """Its watches with just this filter, on whatever route."""
        crowd = self._crowds.get(topic_filter)
        return crowd.by_client.get(client, {}) if crowd else {}

    def present(self, topic: str) -> dict[Client, Watch]:
        """Who watches it, each with one of their watches."""
        crowds = self._matching(topic)
        return {client: next(iter(own)) for crowd in crowds for client, own in crowd.by_client.items()}

    def has_another(self, watch: Watch, topic: str) -> bool:
        """Whether its client has another watch that takes in this name, or has just this filter."""
        crowds = self._matching(topic)
        return any(other is not watch for crowd in crowds for other in crowd.by_client.get(watch.client, ()))

    def is_watched_by_name(self, topic: str) -> bool:
        return topic in self._crowds

    def follow(self, topic: str) -> bool:
        return bool(self._matching(topic))

    def published(self, topic: str, epoch: str, now_ns: int, messages: list[Message], body: bytes) -> None:
        last = self._joinable(topic, epoch)
        if not isinstance(last, _Published) or len(last.body) + len(body) > _FRAME_BYTES:
            if not self._matching(topic):
                return
            last = _Published(self.serial, topic, epoch, messages[0].offset, now_ns, [], bytearray())
            self._note(last)
        last.route_keys += [message.route_key or "" for message in messages]
        last.body += body

    def removed(self, topic: str, epoch: str, route_key: str, reason: str) -> None:
        """An address has no retained value any more."""
        if isinstance(last := self._joinable(topic, epoch), _Removed):
            last.reasons[route_key] = reason
        elif self._matching(topic):
            self._note(_Removed(self.serial, topic, epoch, {route_key: reason}))

    def emptied(self, topic: str) -> None:
        """All of a topic's retained values are gone at once."""
        for crowd in self._matching(topic):
            for own in crowd.by_client.values():
                for watch in own:
                    if watch.wish.retained:
                        self.lose(watch)

    def leave_behind(self, watch: Watch, topic: str, epoch: str, offset: int) -> None:
        watch.fall_behind(topic, epoch, offset)
        self.owed[watch] = None

    def lose(self, watch: Watch) -> None:
        watch.lose()
        self.owed[watch] = None

    def tell(self) -> None:
        """Only once the events are durable."""
        self._deltas.begin_turn()
        for event in self._untold:
            if isinstance(event, _Published):
                self._tell_published(event)
            else:
                self._tell_removed(event)
        self._untold.clear()
        self._last.clear()

    def has_news(self) -> bool:
        return bool(self._untold)

    def _matching(self, topic: str) -> list[_Crowd]:
        """No wildcard reaches the built-in topic. A filter matches only itself."""
        if topic != BUILT_IN_TOPIC and is_literal(topic):
            return self._topics.match(topic)
        return [self._crowds[topic]] if topic in self._crowds else []

    def _begin(self, watch: Watch) -> None:
        self.serial += 1
        watch.born = self.serial
        if watch.wish.delta:
            self._wanting_deltas.add(watch)
        if watch.is_owed():
            self.owed[watch] = None

    def _forget_bases(self, leaving: Watch) -> None:
        """If no other can have a delta of them, as a new watch begins with whole payloads."""
        self._wanting_deltas.discard(leaving)
        if not self._wanting_deltas:
            self._deltas.forget()

    def _joinable(self, topic: str, epoch: str) -> _Published | _Removed | None:
        last = self._last.get(topic)
        return last if last and last.serial == self.serial and last.epoch == epoch else None

    def _note(self, event: _Published | _Removed) -> None:
        self._untold.append(event)
        self._last[event.topic] = event

    def _audience(self, topic: str, route_keys: set[str]) -> dict[_Group, set[str]]:
        audience: dict[_Group, set[str]] = {}
        for crowd in self._matching(topic):
            for route_key in route_keys:
                for group in crowd.by_route.match(route_key):
                    audience.setdefault(group, set()).add(route_key)
        return audience

    def _tell_published(self, event: _Published) -> None:
        topic, serial = event.topic, event.serial
        audience = self._audience(topic, set(event.route_keys))
        if not audience:
            return
        frames = _Frames(event, self._deltas)
        for group, matched in audience.items():
            shared, usual = frozenset(matched), b""
            permitted: dict[Access, frozenset[str]] = {}
            for watch in group.watches:
                if watch.born > serial or watch.lost or topic in watch.behind:
                    continue
                seen, client = shared, watch.client
                if client.access is not EVERYTHING and not watch.sees_all(topic):
                    if client.access not in permitted:
                        permitted[client.access] = frozenset(key for key in shared if watch.sees(topic, key))
                    if not (seen := permitted[client.access]):
                        continue
                if not client.outlet.keeps_up():
                    self.leave_behind(watch, topic, event.epoch, event.first - 1)
                elif seen is shared and not watch.wish.delta:
                    client.outlet.send(usual := usual or frames.for_watch(watch, seen))
                else:
                    client.outlet.send(frames.for_watch(watch, seen))

    def _tell_removed(self, event: _Removed) -> None:
        for group, matched in self._audience(event.topic, set(event.reasons)).items():
            frames: dict[Access, bytes] = {}
            for watch in group.watches:
                if not watch.wish.retained or watch.born > event.serial or watch.lost:
                    continue
                client = watch.client
                if client.access not in frames:
                    frames[client.access] = event.frame([k for k in matched if watch.sees(event.topic, k)])
                if not (frame := frames[client.access]):
                    continue
                if event.topic in watch.behind or not client.outlet.keeps_up():
                    self.lose(watch)  # no log has removals, to replay them in their order
                else:
                    client.outlet.send(frame)


class _Frames:
    """The frames of one event. Each is encoded once, however many watchers get it."""

    def __init__(self, event: _Published, deltas: Deltas) -> None:
        self._event, self._deltas = event, deltas
        self._body, self._distinct = bytes(event.body), len(set(event.route_keys))
        self._made: dict[tuple[frozenset[str], int | None], bytes] = {}
        self._differences: list[tuple[int, bytes] | None] = []
        self._first_serial = self._oldest_base = 0

    def for_watch(self, watch: Watch, route_keys: frozenset[str]) -> bytes:
        bases_from = None
        if watch.wish.delta:
            self._work_out_differences()
            if watch.unbroken_from is None:
                watch.unbroken_from = self._first_serial
            bases_from = max(watch.unbroken_from, self._oldest_base)
        frame = self._made.get((route_keys, bases_from))
        if frame is None:
            frame = self._made[route_keys, bases_from] = self._make(route_keys, bases_from)
        return frame

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._body.splitlines()

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """By route key, so that a watcher of one route costs only its own messages."""
        places: dict[str, list[int]] = {}
        for place, route_key in enumerate(self._event.route_keys):
            places.setdefault(route_key, []).append(place)
        return places

    def _work_out_differences(self) -> None:
        if not self._differences:
            self._first_serial = self._deltas.serial
            self._differences = [self._deltas.follow(self._event.topic, line) for line in self._lines]
            self._oldest_base = min(
                (found[0] for found in self._differences if found), default=self._deltas.serial
            )

    def _make(self, route_keys: frozenset[str], bases_from: int | None) -> bytes:
        event, body = self._event, self._body
        if bases_from is not None or len(route_keys) < self._distinct:
            places = sorted(place for key in route_keys for place in self._places[key])
            body = b"".join(self._line(place, bases_from) + b"\n" for place in places)
        head = json.encode({"topic": event.topic, "epoch": event.epoch})[:-1]
        return b'%b,"messages":[%b]}\n' % (head, timed(body, event.published_ns)[:-1])

    def _line(self, place: int, bases_from: int | None) -> bytes:
        if bases_from is not None and (found := self._differences[place]) and found[0] >= bases_from:
            return found[1]
        return self._lines[place]
