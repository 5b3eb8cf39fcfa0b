"""The live flow to watchers. A watcher holds nothing, so one that lags must catch up from the log."""

from functools import cached_property

from msgspec import Struct, json

from ppmq.config.settings import TopicSettings
from ppmq.engine.core.access import EVERYTHING, Access
from ppmq.engine.core.context import Context
from ppmq.engine.log.batch import Batch
from ppmq.engine.log.record import with_time
from ppmq.engine.topics.observer import TopicObserver
from ppmq.engine.watch.deltas import Deltas
from ppmq.engine.watch.watch import Watch
from ppmq.engine.watch.watch_index import WatchIndex

_FRAME_BYTES = 256 << 10  # The publishes of one commit share a frame up to this size.


class _Published(Struct):
    serial: int
    topic: str
    epoch: str
    first: int
    published_ns: int
    route_keys: list[str]
    lines: bytearray


class _Removed(Struct):
    serial: int
    topic: str
    epoch: str
    reasons: dict[str, str]  # The keys are route keys.

    def frame(self, route_keys: list[str]) -> bytes:
        removals = [{"RouteKey": key, "Reason": self.reasons[key]} for key in sorted(route_keys)]
        fields = {"topic": self.topic, "epoch": self.epoch, "removed": removals}
        return json.encode(fields) + b"\n" if removals else b""


class LiveFlow(TopicObserver):
    """It collects a turn's events, and sends them once they are durable."""

    def __init__(self, context: Context, index: WatchIndex) -> None:
        self._now_ns, self._index = context.wall.now_ns, index
        self.deltas = Deltas()
        self.events: list[_Published | _Removed] = []
        self._last: dict[str, _Published | _Removed] = {}  # This has each topic's last event.

    def needs_lines(self, topic: str) -> bool:
        return self._index.is_watched(topic)

    def keeps_alive(self, topic: str) -> bool:
        return self._index.is_watched_by_name(topic)

    def published(self, topic: TopicSettings, epoch: str, first: int, batch: Batch, lines: bytes) -> None:
        if not lines:
            return
        last = self._joinable(topic.name, epoch)
        if not isinstance(last, _Published) or len(last.lines) + len(lines) > _FRAME_BYTES:
            if not self._index.is_watched(topic.name):
                return
            last = _Published(self._index.serial, topic.name, epoch, first, self._now_ns(), [], bytearray())
            self._add(last)
        last.route_keys += [message.route_key or "" for message in batch.messages]
        last.lines += lines

    def retained_removed(self, topic: str, epoch: str, route_key: str, reason: str) -> None:
        if isinstance(last := self._joinable(topic, epoch), _Removed):
            last.reasons[route_key] = reason
        elif self._index.is_watched(topic):
            self._add(_Removed(self._index.serial, topic, epoch, {route_key: reason}))

    def retained_emptied(self, topic: str) -> None:
        for watch in self._index.of_topic(topic):
            if watch.options.retained:
                self._index.lose_position(watch)

    def send(self) -> None:
        self.deltas.begin_turn()
        for event in self.events:
            if isinstance(event, _Published):
                self._send_published(event)
            else:
                self._send_removed(event)
        self.events.clear()
        self._last.clear()

    def _joinable(self, topic: str, epoch: str) -> _Published | _Removed | None:
        last = self._last.get(topic)
        return last if last and last.serial == self._index.serial and last.epoch == epoch else None

    def _add(self, event: _Published | _Removed) -> None:
        self.events.append(event)
        self._last[event.topic] = event

    def _send_published(self, event: _Published) -> None:
        topic, serial = event.topic, event.serial
        matching = self._index.by_routes(topic, set(event.route_keys))
        if not matching:
            return
        frames = _Frames(event, self.deltas)
        for alike, matched in matching.items():
            shared, usual = frozenset(matched), b""
            permitted: dict[Access, frozenset[str]] = {}
            for watch in alike.watches:
                if watch.serial > serial or watch.lost or topic in watch.behind:
                    continue
                seen, client = shared, watch.client
                if client.access is not EVERYTHING and not watch.sees_all(topic):
                    if client.access not in permitted:
                        permitted[client.access] = frozenset(key for key in shared if watch.sees(topic, key))
                    if not (seen := permitted[client.access]):
                        continue
                if not client.sink.keeps_up():
                    self._index.leave_behind(watch, topic, event.epoch, event.first - 1)
                elif seen is shared and not watch.options.delta:
                    client.sink.send(usual := usual or frames.for_watch(watch, seen))
                else:
                    client.sink.send(frames.for_watch(watch, seen))

    def _send_removed(self, event: _Removed) -> None:
        for alike, matched in self._index.by_routes(event.topic, set(event.reasons)).items():
            frames: dict[Access, bytes] = {}
            for watch in alike.watches:
                if not watch.options.retained or watch.serial > event.serial or watch.lost:
                    continue
                client = watch.client
                if client.access not in frames:
                    frames[client.access] = event.frame([k for k in matched if watch.sees(event.topic, k)])
                if not (frame := frames[client.access]):
                    continue
                if event.topic in watch.behind or not client.sink.keeps_up():
                    self._index.lose_position(watch)  # No log has removals, so they cannot be replayed.
                else:
                    client.sink.send(frame)


class _Frames:
    """The frames of one event. Each is encoded once, however many watchers get it."""

    def __init__(self, event: _Published, deltas: Deltas) -> None:
        self._event, self._deltas = event, deltas
        self._all_lines, self._distinct = bytes(event.lines), len(set(event.route_keys))
        self._made: dict[tuple[frozenset[str], int | None], bytes] = {}
        self._differences: list[tuple[int, bytes] | None] = []
        self._first_serial = self._oldest_base = 0

    def for_watch(self, watch: Watch, route_keys: frozenset[str]) -> bytes:
        bases_from = None
        if watch.options.delta:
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
        return self._all_lines.splitlines()

    @cached_property
    def _indexes(self) -> dict[str, list[int]]:
        """This has the lines' indexes by route key, so that a watcher of one route costs only its own."""
        indexes: dict[str, list[int]] = {}
        for index, route_key in enumerate(self._event.route_keys):
            indexes.setdefault(route_key, []).append(index)
        return indexes

    def _work_out_differences(self) -> None:
        if not self._differences:
            self._first_serial = self._deltas.serial
            self._differences = [self._deltas.follow(self._event.topic, line) for line in self._lines]
            self._oldest_base = min(
                (found[0] for found in self._differences if found), default=self._deltas.serial
            )

    def _make(self, route_keys: frozenset[str], bases_from: int | None) -> bytes:
        event, lines = self._event, self._all_lines
        if bases_from is not None or len(route_keys) < self._distinct:
            indexes = sorted(index for key in route_keys for index in self._indexes[key])
            lines = b"".join(self._line(index, bases_from) + b"\n" for index in indexes)
        head = json.encode({"topic": event.topic, "epoch": event.epoch})[:-1]
        return b'%b,"messages":[%b]}\n' % (head, with_time(lines, event.published_ns)[:-1])

    def _line(self, index: int, bases_from: int | None) -> bytes:
        if bases_from is not None and (found := self._differences[index]) and found[0] >= bases_from:
            return found[1]
        return self._lines[index]
