"""Sends watchers the retained values and what they have missed, as fast as they read it."""

from itertools import groupby, islice

from msgspec import Raw, json

from ppmq.engine.core.context import SLICE, Context
from ppmq.engine.topics import retained
from ppmq.engine.topics.reader import read_range
from ppmq.engine.topics.registry import TopicRegistry
from ppmq.engine.watch.watch import Watch
from ppmq.engine.watch.watch_index import WatchIndex
from ppmq.protocol.addresses import grants
from ppmq.protocol.errors import Code

_FRAME_BYTES = 128 << 10
_FRAMES_A_TURN = 16


def send_retained(context: Context, index: WatchIndex) -> None:
    """This runs before the turn's live events, so that a short listing arrives first, and whole."""
    for watch in islice(index.catching_up, _FRAMES_A_TURN):
        if watch.listing is not None and not watch.lost and watch.client.sink.has_room():
            _list(context, watch)


def send_missed(index: WatchIndex, topics: TopicRegistry) -> None:
    """This runs after the turn's live events, which leave out the watchers that are behind.

    Those share the turn's frames in rotation, so one that is alone gains on a busy publisher.
    """
    waiting = index.catching_up
    for _ in range(_FRAMES_A_TURN):
        if not waiting:
            return
        del waiting[watch := next(iter(waiting))]
        if not watch.client.sink.has_room():
            continue
        if watch.lost:
            watch.lost = False
            _send_lost(watch, watch.options.topic)
        elif watch.behind:
            _replay(topics, watch)
        if watch.needs_catch_up():
            waiting[watch] = None


def _list(context: Context, watch: Watch) -> None:
    options, found, size_bytes = watch.options, [], 0
    after, watch.listing = watch.listing or None, None

    def route_of(topic: str) -> str | None:
        return options.route if grants(options.topic, topic) else None

    values = retained.values(context.writes, options.topic, route_of, after, context.wall.now_ns())
    for count, value in enumerate(values, 1):
        if value.line and watch.sees(value.topic, value.route_key):
            found.append(value)
            size_bytes += len(value.line)
        if size_bytes >= _FRAME_BYTES or count >= 4 * SLICE:
            watch.listing = (value.topic, value.route_key)
            break
    for (topic, epoch), run in groupby(found, lambda value: (value.topic, value.epoch)):
        messages = [Raw(value.line or b"") for value in run]
        _send(watch, topic=topic, epoch=epoch, retained=True, messages=messages)
    if watch.listing is None:
        _send(watch, topic=options.topic, retained=True, end=True, messages=[])


def _replay(topics: TopicRegistry, watch: Watch) -> None:
    name = next(iter(watch.behind))
    (epoch, after), topic = watch.behind.pop(name), topics.get(name)
    if topic is None or topic.log.state.epoch != epoch or after + 1 < topic.log.contiguous_from():
        _send_lost(watch, name)
        return
    offsets = range(after + 1, topic.log.state.last_offset + 1)
    messages, covered = read_range(topic, watch.client.access, offsets, watch.options.route, _FRAME_BYTES)
    if len(messages) > len(b"[]"):
        _send(watch, topic=name, epoch=epoch, messages=messages)
    if covered < len(offsets):
        watch.behind[name] = (epoch, after + covered)
    watch.unbroken_from = None


def _send_lost(watch: Watch, topic: str) -> None:
    cause = "the watcher has missed something that is no longer kept; it goes on from now"
    _send(watch, topic=topic, error={"code": Code.POSITION_LOST, "message": cause})


def _send(watch: Watch, **frame: object) -> None:
    watch.client.sink.send(json.encode(frame) + b"\n")
