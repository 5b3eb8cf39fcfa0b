"""Reads the retained values that a new subscription is sent, a slice at a time."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct, json

from ppmq.engine.core.access import address
from ppmq.engine.core.context import SLICE, Context
from ppmq.engine.mqtt_sessions.session import SessionEntry, SessionMessage
from ppmq.engine.topics import retained
from ppmq.protocol.addresses import BUILT_IN_TOPIC, grants, levels, overlaps
from ppmq.protocol.times import format_instant

_SLICE_BYTES = 256 << 10

Address = tuple[str, str]  # This is a topic and a route key.


class _Line(Struct, rename="pascal"):
    payload: str
    time: str
    encoding: str | None = None
    tags: dict[str, str] | None = None


_decode_line = json.Decoder(_Line).decode


def next_values(
    context: Context,
    entry: SessionEntry,
    filter: str,
    limit: int,
    limit_bytes: int,
    may_read: Callable[[str], bool],
) -> tuple[list[tuple[SessionMessage, int]], Address | None, int]:
    """Return some values, each with its QoS; the address after which to go on, or None at the end; and how
    many values were looked at.
    """
    found: list[tuple[SessionMessage, int]] = []
    seen, size_bytes, now_ns = 0, 0, context.wall.now_ns()
    since, now = format_instant(entry.subscribed_ns.get(filter, now_ns)), format_instant(now_ns)
    for seen, value in enumerate(_values(context, filter, entry.pending_replays[filter])):
        name = address(value.topic, value.route_key)
        if value.line and name and grants(filter, name) and may_read(name):
            line = _decode_line(value.line)
            # A value since the subscription was sent live. One from the future shows a clock set back.
            if not since < line.time <= now:
                fields = line.payload, line.encoding, True, line.tags, value.expires_ns, filter
                found.append((SessionMessage(name, *fields), value.qos))
        size_bytes += len(value.line or b"")
        if len(found) == limit or seen == SLICE or size_bytes >= min(limit_bytes, _SLICE_BYTES):
            return found, (value.topic, value.route_key), seen
    return found, None, seen


def _values(context: Context, filter: str, after: Address | None) -> Iterator[retained.RetainedValue]:
    """Yield the values of the built-in topic, and then of the topics that begin as the filter does."""
    writes, now_ns = context.writes, context.wall.now_ns()
    if after is None or after[0] == BUILT_IN_TOPIC:
        yield from retained.values(writes, BUILT_IN_TOPIC, lambda _: filter, after, now_ns)
        after = None
    if not filter.startswith("$"):
        topics = "#" if filter.startswith(("+", "#")) else f"{levels(filter)[0]}/#"
        for value in retained.values(writes, topics, partial(_route_filter, filter), after, now_ns):
            if value.topic != BUILT_IN_TOPIC:
                yield value


def _route_filter(filter: str, topic: str) -> str | None:
    """Return what the filter says of this topic's route keys, or None if it reaches none of them."""
    if topic == BUILT_IN_TOPIC or not overlaps(filter, f"{topic}/#"):
        return None
    rest = levels(filter)[len(levels(topic)) :]
    return "/".join(rest) if rest or not filter.endswith("#") else "#"
