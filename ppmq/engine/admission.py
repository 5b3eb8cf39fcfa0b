"""Checks the messages of a frame, before anything changes."""

import binascii
from enum import IntEnum
from functools import lru_cache

from msgspec import Struct

from ppmq.config.settings import HistorySettings, TopicSettings
from ppmq.protocol.addresses import check_route_key
from ppmq.protocol.brief import PLAIN_KEY_BYTES, PlainMessage
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import NEVER, Message
from ppmq.protocol.limits import Limits
from ppmq.protocol.times import parse_duration_ns, parse_instant_ns

STAMP_BYTES = 72  # what the log adds to a message: Key, Expires and Offset

# Messages of one publisher mostly repeat these, and each queue asks again.
delay_ns = lru_cache(256)(parse_duration_ns)
expires_ns = lru_cache(256)(parse_instant_ns)


class NoRoom(Refused):
    """The same frame may be accepted later."""


class Overflow(IntEnum):
    """How far a publish may pass MaxQueued and MaxBytes. Only one that cannot be told of a refusal may."""

    NEVER = 0
    WHEN_EMPTY = 1  # a frame that is larger than the limit would wait for ever
    ALWAYS = 2


class Keeping(Struct, frozen=True):
    """How much history a publish leaves, and for how long. 0 is no bound, but with neither there is none."""

    size: int = 0
    ttl_ns: int = 0
    meta_ttl_ns: int = 0

    @classmethod
    def of(cls, settings: HistorySettings) -> "Keeping":
        return cls(settings.size or 0, settings.ttl_ns, settings.meta_ttl_ns)


class Origin(Struct, frozen=True, gc=False):
    """Of messages that came by MQTT."""

    user: str
    client_id: str
    qos: int


class Batch(Struct, gc=False):
    messages: list[Message]
    size_bytes: int  # about what they will take in the log
    plain: bool  # none has more than a key and a text payload
    publisher: bytes | None = None  # JSON, if it asked to be named
    # Where the frame asks for less than the topic's own
    keeping: Keeping | None = None
    idempotency_ttl_ns: int | None = None
    origin: Origin | None = None
    bare: bool = False  # none has Expires or Retain, or a field that is the daemon's to fill


def proven_bytes(limits: Limits) -> int:
    """In a Brief of up to this size, every message is within the limits."""
    return limits.payload_bytes if limits.key_bytes >= PLAIN_KEY_BYTES else 0


def admit(messages: list[Message], frame_bytes: int, topic: TopicSettings, limits: Limits) -> Batch:
    size_bytes = frame_bytes + STAMP_BYTES * len(messages)
    if messages and type(messages[0]) is PlainMessage and frame_bytes <= proven_bytes(limits):
        return Batch(messages, size_bytes, True, bare=True)
    plain = bare = True
    # A character takes at most four bytes, so shorter texts need no measuring.
    long_key, long_payload = limits.key_bytes // 4, limits.payload_bytes // 4
    priorities = topic.priorities
    for m in messages:
        if m.payload is None:
            m.payload = ""
        if m.key == "":  # Go sends these two for what it has not set
            m.key = None
        if m.expires is not None and m.expires in ("", NEVER):
            m.expires = None
        if (
            m.expires
            or m.offset
            or m.given_key is not None
            or m.encoding
            or m.route_key
            or m.tags
            or m.delay
            or m.idempotency_key
            or m.retain
            or len(m.payload) > long_payload
            or (m.key and len(m.key) > long_key)
        ):
            _check(m, messages, topic, limits)
            plain = False
            bare = bare and not (m.expires or m.retain or m.offset or m.given_key is not None)
        elif m.priority:
            plain = False
            if not 0 < m.priority < priorities:
                _check(m, messages, topic, limits)
    return Batch(messages, size_bytes, plain, bare=bare)


def _check(message: Message, among: list[Message], topic: TopicSettings, limits: Limits) -> None:
    if not 0 <= message.priority < topic.priorities:
        raise Refused(
            Code.INVALID,
            f"messages[{among.index(message)}].Priority is {quoted(message.priority)}; "
            f"topic {quoted(topic.name)} has 0 to {topic.priorities - 1}",
        )
    field = "Payload"
    try:
        if message.encoding:
            field = "Encoding"
            if message.encoding != "base64":
                raise ValueError(f'{quoted(message.encoding)} is unknown; only "base64" is')
            field = "Payload"
            _check_size(
                len(binascii.a2b_base64(message.payload or "", strict_mode=True)), limits.payload_bytes
            )
        else:
            _check_text(message.payload, limits.payload_bytes)
        field = "Key"
        _check_text(message.key, limits.key_bytes)
        if message.expires:
            field = "Expires"
            expires_ns(message.expires)
        if message.delay:
            field = "Delay"
            delay_ns(message.delay)
        if message.route_key:
            field = "RouteKey"
            _check_text(message.route_key, limits.key_bytes)
            check_route_key(message.route_key)
        if message.idempotency_key:
            field = "IdempotencyKey"
            _check_text(message.idempotency_key, limits.key_bytes)
        if message.tags:
            field = "Tags"
            _check_text("".join(name + text for name, text in message.tags.items()), limits.key_bytes)
    except OverflowError as error:
        raise Refused(Code.TOO_LARGE, f"messages[{among.index(message)}].{field} {error}") from None
    except ValueError as error:
        raise Refused(Code.INVALID, f"messages[{among.index(message)}].{field}: {error}") from None


def _check_text(text: str | None, limit_bytes: int) -> None:
    if text and 4 * len(text) > limit_bytes:
        _check_size(len(text.encode()), limit_bytes)


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise OverflowError(f"has {size_bytes} bytes; the limit is {limit_bytes}")
