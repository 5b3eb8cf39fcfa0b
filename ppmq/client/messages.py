"""These are messages as a program writes and reads them, and their form on the wire."""

import binascii
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypedDict, cast

from msgspec import EncodeError, Struct, json

from ppmq.client.times import Duration, duration_text, instant_of, instant_text, seconds
from ppmq.protocol import frames
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.times import format_instant

Payload = str | bytes


def as_builtin(value: object) -> object:
    """Give the encoder the plain value of a subclass, such as SafeString. It takes exact types only."""
    if isinstance(value, str):
        return str.__str__(value)  # A subclass's own `__str__` may return itself, or another text.
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, bytes | bytearray):
        return memoryview(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it is of type {type(value).__name__}")


_encode = json.Encoder(enc_hook=as_builtin).encode


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeError:
        raise Refused(Code.INVALID, "a text is not valid Unicode; publish such a payload as bytes") from None
    except (TypeError, EncodeError, RecursionError) as error:
        raise Refused(Code.INVALID, f"a value cannot be sent: {error}") from None


class Options(TypedDict, total=False):
    """These are the keywords of `Outgoing`, which every way to publish takes."""

    key: str | None
    priority: int
    delay: Duration | None
    ttl: Duration | None
    expires: datetime | None
    route_key: str | None
    tags: dict[str, str] | None
    idempotency_key: str | None
    retain: bool
    order_key: str | None
    at: datetime | None


class ScheduleOptions(TypedDict, total=False):
    """A schedule's time zone, and the fields of the message that each tick publishes."""

    tz: str | None
    key: str | None
    priority: int
    route_key: str | None
    order_key: str | None
    tags: Mapping[str, str] | None


class FrameOptions(Options, total=False):
    """These add the keywords that apply to all messages of one call."""

    identify: bool
    info: object
    history_size: int | None
    history_ttl: Duration | None
    meta_ttl: Duration | None
    idempotency_ttl: Duration | None


_OF_FRAME = FrameOptions.__optional_keys__ - Options.__optional_keys__


def split_options(options: FrameOptions) -> tuple[Options, dict[str, Any]]:
    """Split the options into the keywords for each message and the fields for their frames."""
    if _OF_FRAME.isdisjoint(options):
        return options, {}
    history = {
        "size": options.get("history_size"),
        "ttl": duration_text(options.get("history_ttl")),
        "meta_ttl": duration_text(options.get("meta_ttl")),
    }
    fields = {
        "identify": options.get("identify", options.get("info") is not None),
        "info": options.get("info"),
        "history": {name: bound for name, bound in history.items() if bound is not None} or None,
        "idempotency_ttl": duration_text(options.get("idempotency_ttl")),
    }
    return cast(Options, {name: value for name, value in options.items() if name not in _OF_FRAME}), fields


class Versioned(bytes):
    """This is an encoded message with `OrderKey` or `At`, whose frame needs one of `VERSIONED_COMMANDS`."""


def is_versioned(message: object) -> bool:
    """Say whether a message, as a dict or a struct, has `OrderKey` or `At`."""
    if isinstance(message, dict):
        return any(value and str(name).lower() in ("orderkey", "at") for name, value in message.items())
    return isinstance(message, frames.Message) and bool(message.order_key or message.at)


class Outgoing:
    """This is a message with options of its own, for `publish_many`. Its `ttl` runs from its creation."""

    __slots__ = ("_encoded",)

    def __init__(
        self,
        payload: Payload,
        *,
        key: str | None = None,
        priority: int = 0,
        delay: Duration | None = None,
        ttl: Duration | None = None,
        expires: datetime | None = None,
        route_key: str | None = None,
        tags: dict[str, str] | None = None,
        idempotency_key: str | None = None,
        retain: bool = False,
        order_key: str | None = None,
        at: datetime | None = None,
    ) -> None:
        message = with_payload(payload)
        message.key, message.priority, message.route_key, message.tags = key, priority, route_key, tags
        message.idempotency_key, message.retain = idempotency_key, retain
        if delay is not None:
            message.delay = duration_text(delay)
        if ttl is not None or expires is not None:
            message.expires = _expiry(ttl, expires)
        if order_key is None and at is None:
            self._encoded = encode(message)
        else:
            message.order_key, message.at = order_key, None if at is None else instant_text("at", at)
            self._encoded = Versioned(encode(message))


def with_payload(payload: Payload) -> frames.Message:
    """Return a message that has only this payload. Bytes travel as base64."""
    if isinstance(payload, str):
        return frames.Message(payload=payload)
    if isinstance(payload, bytes | bytearray | memoryview):
        return frames.Message(payload=binascii.b2a_base64(payload, newline=False).decode(), encoding="base64")
    raise Refused(Code.INVALID, f"a payload is str or bytes, not {type(payload).__name__}; serialize it")


def _expiry(ttl: Duration | None, expires: datetime | None) -> str:
    if ttl is not None and expires is not None:
        raise Refused(Code.INVALID, "give ttl or expires, not both")
    if ttl is None:
        return instant_text("expires", expires)
    return format_instant(int(min((time.time() + seconds(ttl)) * 1e9, 1 << 63)))


class Published(NamedTuple):
    epoch: str
    offset: int
    duplicate: bool  # If this is set, its idempotency key was known, and `offset` is the first message's.


class Identity(Struct, frozen=True):
    """This describes a connection to other clients."""

    client: str  # This id is new for each connection.
    user: str
    info: Any = None


class Fields(Struct, rename="pascal", gc=False):
    """These are a message's fields as the daemon sends them."""

    offset: int = 0
    key: str = ""
    payload: str = ""
    expires: str = frames.NEVER
    priority: int = 0
    attempt: int = 1
    given_key: str | None = None
    encoding: str | None = None
    route_key: str | None = None
    tags: dict[str, str] | None = None
    idempotency_key: str | None = None
    retain: bool = False
    publisher: Identity | None = None
    time: str | None = None
    due: str | None = None
    reason: str | None = None
    detail: str | None = None
    order_key: str | None = None
    call: str | None = None


def payload_of(fields: Fields) -> Payload:
    return binascii.a2b_base64(fields.payload) if fields.encoding else fields.payload


class StoredMessage:
    """This is a message that the daemon holds."""

    __slots__ = ("_fields", "topic")

    def __init__(self, topic: str, fields: Fields) -> None:
        self.topic = topic
        self._fields = fields

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.offset} of {self.topic!r}>"

    @property
    def payload(self) -> Payload:
        """The payload is text or bytes, as it was published."""
        return payload_of(self._fields)

    @property
    def data(self) -> bytes:
        """This is the payload as bytes, with text encoded as UTF-8."""
        payload = self.payload
        return payload.encode() if isinstance(payload, str) else payload

    @property
    def key(self) -> str:
        """This is the publisher's key, or else the one that the daemon made."""
        return self._fields.given_key or self._fields.key

    @property
    def offset(self) -> int:
        return self._fields.offset

    @property
    def priority(self) -> int:
        return self._fields.priority

    @property
    def attempt(self) -> int:
        return self._fields.attempt

    @property
    def route_key(self) -> str | None:
        return self._fields.route_key

    @property
    def order_key(self) -> str | None:
        return self._fields.order_key

    @property
    def tags(self) -> dict[str, str]:
        return self._fields.tags or {}

    @property
    def idempotency_key(self) -> str | None:
        return self._fields.idempotency_key

    @property
    def retain(self) -> bool:
        return self._fields.retain

    @property
    def publisher(self) -> Identity | None:
        """This says who published the message, if they asked to be named."""
        return self._fields.publisher

    @property
    def expires(self) -> datetime | None:
        return instant_of(self._fields.expires)

    @property
    def time(self) -> datetime | None:
        """This is when the message was published. A delivery does not carry it."""
        return instant_of(self._fields.time)

    @property
    def due(self) -> datetime | None:
        """This is when a delayed message becomes ready."""
        return instant_of(self._fields.due)

    @property
    def reason(self) -> str | None:
        """This says why the message became a dead letter."""
        return self._fields.reason

    @property
    def detail(self) -> str | None:
        """This is the traceback that came with the reason."""
        return self._fields.detail
