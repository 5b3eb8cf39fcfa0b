"""The topic whose retained values are Celery's results, and the waiting for them."""

import contextlib
import functools
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from time import monotonic, sleep

from msgspec import Struct, json

from ppmq.celery import values
from ppmq.celery.link import Link, reply_of
from ppmq.client.core.channel import Reply, longer_backoff
from ppmq.client.endpoint import Endpoint
from ppmq.client.errors import Unavailable
from ppmq.client.messages import Fields
from ppmq.protocol.errors import Error
from ppmq.protocol.frames import Message

TOPIC = "celery.results"
# This frame goes before each other. Otherwise first use would make the topic with a holding queue, which
# nobody empties.
_OPEN = {"command": "OPEN", "topic": TOPIC}
_FRAME_KEYS = 1000
_WATCHES = 1000  # A caller that waits for more values watches the whole topic.
_IDLE_LINKS = 16


class _Pushed(Struct):
    messages: list[Fields] = []
    error: Reply | None = None


_decode_pushed = json.Decoder(_Pushed).decode


class Watcher(Link):
    """A link that can also follow values, over restarts of the daemon."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        super().__init__(endpoint, timeout)
        # By route key, this has the offset and the key of the last value that was returned.
        self._offsets: dict[str, tuple[int, str]] = {}
        self._keys: frozenset[str] = frozenset()
        self._changes: deque[Fields] = deque()
        self._is_current = False  # It has missed no change since it last read the values.
        self._backoff_seconds = 0.0

    def follow(self, keys: Collection[str]) -> None:
        """Follow these values from now on, and no others."""
        if self._keys and self.socket:
            with contextlib.suppress(Unavailable):
                self.send({"command": "UNWATCH", "topic": TOPIC})
        self._keys, self._is_current, self._offsets = frozenset(keys), False, {}
        self._changes.clear()

    def changes(self, seconds: float) -> list[Fields]:
        """Return the current values at first, and later those that are set within this time."""
        if self._is_current:
            self.wait(lambda: self._changes or not self._is_current, seconds)
        else:
            self._catch_up(seconds)
        new = []
        while self._changes:
            value = self._changes.popleft()
            key, version = value.route_key or "", (value.offset, value.key)
            if value.payload and self._offsets.get(key) != version:
                self._offsets[key] = version
                new.append(value)
        return new

    def pushed(self, line: bytes) -> None:
        frame = _decode_pushed(line)
        self._changes += (value for value in frame.messages if value.route_key in self._keys)
        self._is_current &= frame.error is None

    def lost(self, error: Error | None) -> None:
        self._is_current = False

    def _catch_up(self, seconds: float) -> None:
        routes = self._keys if len(self._keys) <= _WATCHES else ("#",)
        watches = ({"command": "WATCH", "topic": TOPIC, "route": route} for route in routes)
        began = monotonic()
        try:
            for call in self.attempt_all([_OPEN, *watches], patient=False)[1:]:
                reply_of(call)
            self._is_current = True
            self._changes.clear()  # These may be left from an earlier caller, and the read has what is newer.
            self._changes.extendleft(list(_read(self, sorted(self._keys), patient=False)))
            self._backoff_seconds = 0.0
        except Unavailable:
            self._is_current = False
            self._backoff_seconds = longer_backoff(self._backoff_seconds)
            sleep(max(0, min(self._backoff_seconds, began + seconds - monotonic())))


class Results:
    """Any thread may use this. Each takes a link of its own for as long as it needs one."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._idle: deque[Watcher] = deque(maxlen=_IDLE_LINKS)

    def read(self, keys: Sequence[str]) -> dict[str, Fields]:
        with self._link() as link:
            return {value.route_key or "": value for value in _read(link, keys, patient=True)}

    def read_below(self, parent: str) -> list[Fields]:
        with self._link() as link:
            return list(values.read(link, TOPIC, {"route": f"{parent}/+"}, patient=True))

    def write(self, messages: Sequence[Message]) -> None:
        starts = range(0, len(messages), _FRAME_KEYS)
        self.call_all([{"messages": messages[start : start + _FRAME_KEYS]} for start in starts])

    def call_all(self, frames: list[Reply]) -> list[Reply]:
        """Send frames about the topic together, and return their replies."""
        with self._link() as link:
            calls = link.attempt_all([_OPEN, *({"topic": TOPIC, **frame} for frame in frames)], patient=True)
        return [reply_of(call) for call in calls[1:]]

    @contextlib.contextmanager
    def watching(self, keys: Collection[str]) -> Iterator[Watcher]:
        with self._link() as link:
            link.follow(keys)
            try:
                yield link
            finally:
                link.follow(())

    @contextlib.contextmanager
    def _link(self) -> Iterator[Watcher]:
        try:
            link = self._idle.pop()
        except IndexError:
            link = Watcher(self._endpoint, self._timeout)
        try:
            yield link
        finally:
            self._idle.append(link)


# Celery makes a backend for each thread or greenlet, and these share their idle links.
results_at = functools.lru_cache(maxsize=8)(Results)


def _read(link: Link, keys: Sequence[str], patient: bool) -> Iterator[Fields]:
    for start in range(0, len(keys), _FRAME_KEYS):
        yield from values.read(link, TOPIC, {"keys": keys[start : start + _FRAME_KEYS]}, patient)
