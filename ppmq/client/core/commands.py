"""Each function here runs a command of the protocol, as steps that either client can drive."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from msgspec import Raw, convert

from ppmq.client.core.channel import Call, Channel, Reply, Steps
from ppmq.client.events import Position
from ppmq.client.messages import (
    Fields,
    FrameOptions,
    Identity,
    Outgoing,
    Payload,
    Published,
    ScheduleOptions,
    StoredMessage,
    Versioned,
    is_versioned,
    split_options,
)
from ppmq.client.times import duration_text
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import VERSIONED_COMMANDS, Ack

# These commands are idempotent, so they may be resent after a lost connection.
_REPEATABLE = frozenset(
    {"ACQUIRE", "ADVANCE", "BIND", "COMMIT", "DEAD", "DECLARE", "EXTEND", "FINISH", "HISTORY"}
    | {"PAUSE", "PEEK", "PRESENCE", "PRODUCER", "READ", "RELEASE", "RESUME", "ROLLBACK"}
    | {"LIMITS", "REPORT", "REWIND", "STATS", "TRANSACTIONS", "UNBIND", "WHY", ""}
)
_DURATION_OPTIONS = frozenset(
    {"ackretry", "deadttl", "delay", "idempotencyttl", "metattl", "retrydelays", "ttl"}
)
_SUBSCRIBER_OPTIONS = frozenset({"batchsize", "delay", "maxinflight", "orderkeyrate", "rate", "socket"})
_VERSIONED = {plain or "": versioned for versioned, plain in VERSIONED_COMMANDS.items()}
PAGE_MESSAGES = 1000  # A listing asks for this many messages at a time.


def unique_name() -> str:
    return os.urandom(16).hex()


def request(channel: Channel, command: str | None, /, **fields: Any) -> Steps[Reply]:
    name = (command or "").upper()
    name = VERSIONED_COMMANDS.get(name, name) or ""
    messages = fields.get("messages")
    if fields.get("postpone") or (isinstance(messages, list | tuple) and any(map(is_versioned, messages))):
        command = _VERSIONED.get(name, command)
    if name == "PREPARE":
        repeatable = bool(fields.get("part"))
    else:
        repeatable = name in _REPEATABLE
        if fields.get("messages") and not fields.get("receipt") and not fields.get("producer"):
            fields["receipt"] = unique_name()
    reply = yield from channel.result(channel.submit({"command": command, **fields}, repeatable))
    del reply["id"], reply["ok"]
    return reply


def read_raw(channel: Channel, topic: str, since: Position, limit: int, runs: bool) -> Steps[bytes]:
    frame = {"command": "READ", "topic": topic, "since": since._asdict(), "limit": limit, "runs": runs}
    call = channel.submit(frame, repeatable=True)
    call.raw = True
    line: bytes = (yield from channel.result(call))["raw"]
    return line


def publish_frame(topic: str, payload: Payload, options: FrameOptions) -> Reply:
    if not options and isinstance(payload, str):
        return {"topic": topic, "messages": ({"Payload": payload},), "receipt": unique_name()}
    of_message, fields = split_options(options)
    message = Outgoing(payload, **of_message)._encoded
    frame = {"topic": topic, "messages": (Raw(message),), "receipt": unique_name(), **fields}
    if type(message) is Versioned:
        frame["command"] = "PUBLISH2"
    return frame


def published(call: Call) -> Published:
    """Read the reply to a `publish_frame`."""
    reply = call.reply or {}
    # If the call was resent, the duplicate that the daemon found is most likely this very call.
    is_duplicate = bool(reply.get("duplicates")) and not call.uncertain
    return Published(reply["epoch"], reply["offsets"][0], is_duplicate)


def publish(channel: Channel, topic: str, payload: Payload, options: FrameOptions) -> Steps[Published]:
    call = channel.submit(publish_frame(topic, payload, options), repeatable=True)
    yield from channel.result(call)
    return published(call)


def declare(
    channel: Channel, topic: str | None, subscriber: str | None, options: Mapping[str, Any]
) -> Steps[None]:
    """Declare a topic, a subscriber or both. With both, each option goes to the one that it belongs to."""
    of_topic: dict[str, Any] = {}
    of_subscriber: dict[str, Any] = {}
    for key, value in _as_config(options).items():
        is_subscribers = topic is None or (subscriber is not None and key.lower() in _SUBSCRIBER_OPTIONS)
        (of_subscriber if is_subscribers else of_topic)[key] = value
    if topic is None or of_subscriber:
        yield from request(channel, "DECLARE", subscriber=subscriber, options=of_subscriber or None)
    if topic is not None:
        yield from request(channel, "DECLARE", topic=topic, subscriber=subscriber, options=of_topic or None)


def schedule(
    channel: Channel, name: str, cron: str, topic: str, payload: str, options: ScheduleOptions
) -> Steps[datetime]:
    if unknown := options.keys() - ScheduleOptions.__annotations__:
        raise TypeError(f"schedule() takes no {min(unknown)!r}")
    if not isinstance(payload, str):
        raise TypeError(f"a schedule's payload must be a str, not {type(payload).__name__}")
    named = {"time_zone" if key == "tz" else key: value for key, value in options.items() if key != "tags"}
    config = _as_config({"cron": cron, "topic": topic, "payload": payload, **named})
    config["Tags"] = dict(options.get("tags") or {})
    reply = yield from request(channel, "DECLARE", schedule=name, options=config)
    return datetime.fromisoformat(reply["next"])


def listing(
    channel: Channel, command: str, topic: str, subscriber: str, keys: Iterable[Ack] | None, limit: int
) -> Steps[list[StoredMessage]]:
    found: list[StoredMessage] = []
    queue, after = _selection(topic, subscriber, keys), None
    while len(found) < limit and queue["keys"] != []:
        reply = yield from request(
            channel, command, **queue, limit=min(limit - len(found), PAGE_MESSAGES), after=after
        )
        found += (StoredMessage(topic, fields) for fields in convert(reply["messages"], list[Fields]))
        if not (after := reply.get("next")):
            break
    return found


def change_messages(
    channel: Channel, command: str, topic: str, subscriber: str, keys: Iterable[Ack] | None, **fields: Any
) -> Steps[int]:
    queue = _selection(topic, subscriber, keys)
    if queue["keys"] == [] or fields.get("limit") == 0:
        return 0
    reply = yield from request(channel, command, **queue, **fields)
    return int(reply["count"])


def position(channel: Channel, topic: str) -> Steps[Position]:
    reply = yield from request(channel, "HISTORY", topic=topic, limit=0)
    return Position(reply["epoch"], reply["offset"])


def presence(channel: Channel, topic: str) -> Steps[list[Identity]]:
    reply = yield from request(channel, "PRESENCE", topic=topic)
    return convert(reply["clients"], list[Identity])


def queue_stats(stats: Reply, name: str) -> Reply:
    try:
        return dict(stats["topics"][name]["subscribers"][name])
    except KeyError:
        raise Refused(Code.UNKNOWN_TOPIC, f"queue {quoted(name)} was deleted") from None


def _as_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords as the config spells them, with durations as text."""
    spelled = {}
    for name, value in options.items():
        key = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
        if isinstance(value, Mapping):
            value = _as_config(value)
        elif key.lower() in _DURATION_OPTIONS:
            is_list = isinstance(value, list | tuple)
            value = list(map(duration_text, value)) if is_list else duration_text(value)
        if value is not None:
            spelled[key] = value
    return spelled


def _selection(topic: str, subscriber: str, keys: Iterable[Ack] | None) -> dict[str, Any]:
    named = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
    return {"topic": topic, "subscriber": subscriber, "keys": named}
