"""Converts between a PUBLISH and a message.

User properties become tags, and other properties tags with a `$`.
"""

from binascii import a2b_base64, b2a_base64
from contextlib import suppress

from msgspec import DecodeError, json

from ppmq.mqtt.codec import properties
from ppmq.mqtt.codec.packets import Publish
from ppmq.mqtt.codec.properties import Properties, Property
from ppmq.mqtt.codec.reasons import FatalProtocolError, PacketRejected, Reason, protocol_error
from ppmq.mqtt.codec.wire import UNFIT, read_text
from ppmq.protocol.addresses import is_literal
from ppmq.protocol.errors import Code, quoted
from ppmq.protocol.frames import Message
from ppmq.protocol.limits import Limits

_FORMAT, _CONTENT_TYPE, _RESPONSE_TOPIC = "$payload-format", "$content-type", "$response-topic"
_CORRELATION, _PAIRS = "$correlation-data", "$user-properties"
_RESERVED = {_FORMAT, _CONTENT_TYPE, _RESPONSE_TOPIC, _CORRELATION, _PAIRS}
_decode_pairs = json.Decoder(list[tuple[str, str]]).decode


def read_name(raw: bytes, limits: Limits) -> str:
    name = read_text(raw)
    if not name:
        raise protocol_error("a topic name is empty")
    if not is_literal(name):
        raise FatalProtocolError(Reason.TOPIC_NAME_INVALID, f"topic name {quoted(name)} has a wildcard")
    if len(raw) > limits.key_bytes:
        cause = f"a topic name has {len(raw)} bytes; the limit is {limits.key_bytes} (Limits.KeyBytes)"
        raise PacketRejected(Reason.TOPIC_NAME_INVALID, cause)
    if not name.isprintable() and UNFIT.search(name):
        raise PacketRejected(Reason.TOPIC_NAME_INVALID, f"topic name {quoted(name)} has a control character")
    return name


def to_message(publish: Publish, limits: Limits) -> Message:
    """Convert a PUBLISH, all but its route key and expiry. A bad one raises FatalProtocolError."""
    payload = publish.payload
    if len(payload) > limits.payload_bytes:
        cause = (
            f"a payload has {len(payload)} bytes; the limit is {limits.payload_bytes} (Limits.PayloadBytes)"
        )
        raise PacketRejected(Reason.QUOTA_EXCEEDED, cause, Code.TOO_LARGE)
    try:
        message = Message(None, payload.decode())
    except UnicodeDecodeError:
        if publish.properties.get(Property.PAYLOAD_FORMAT):
            raise PacketRejected(
                Reason.PAYLOAD_FORMAT_INVALID, "a payload is said to be UTF-8, and is not"
            ) from None
        message = Message(None, _base64(payload), encoding="base64")
    message.retain = publish.retain
    if publish.properties:
        message.tags = _to_tags(publish.properties, limits) or None
    return message


def from_tags(tags: dict[str, str], is_text: bool) -> bytes:
    """Encode tags as properties, without their length.

    A `$` tag that does not fit its property stays a user property. So does one that calls a payload UTF-8
    which is not known to be, since a client may hang up on that.
    """
    rest, items = dict(tags), list[tuple[int, object]]()
    if rest.get(_FORMAT) == "0" or (rest.get(_FORMAT) == "1" and is_text):
        items.append((Property.PAYLOAD_FORMAT, int(rest.pop(_FORMAT))))
    items.append((Property.CONTENT_TYPE, rest.pop(_CONTENT_TYPE, None)))
    if rest.get(_RESPONSE_TOPIC) and is_literal(rest[_RESPONSE_TOPIC]):
        items.append((Property.RESPONSE_TOPIC, rest.pop(_RESPONSE_TOPIC)))
    if _CORRELATION in rest:
        with suppress(ValueError):
            items.append((Property.CORRELATION_DATA, a2b_base64(rest[_CORRELATION], strict_mode=True)))
            del rest[_CORRELATION]
    pairs = list(rest.items())
    if _PAIRS in rest:
        with suppress(DecodeError):
            pairs = _decode_pairs(rest[_PAIRS])
    return properties.encode(items + [(Property.USER_PROPERTY, pair) for pair in pairs])


def _to_tags(found: Properties, limits: Limits) -> dict[str, str]:
    pairs: list[tuple[str, str]] = found.get(Property.USER_PROPERTY, [])
    tags = {name: value for name, value in pairs if name not in _RESERVED}
    if len(tags) < len(pairs):  # A name is repeated or reserved, so the pairs are kept whole in one more tag.
        tags[_PAIRS] = json.encode(pairs).decode()
    if Property.PAYLOAD_FORMAT in found:
        tags[_FORMAT] = str(found[Property.PAYLOAD_FORMAT])
    if Property.CONTENT_TYPE in found:
        tags[_CONTENT_TYPE] = found[Property.CONTENT_TYPE]
    if (response_topic := found.get(Property.RESPONSE_TOPIC)) is not None:
        if not response_topic or not is_literal(response_topic):
            raise protocol_error(f"response topic {quoted(response_topic)} is not a topic name")
        tags[_RESPONSE_TOPIC] = response_topic
    if Property.CORRELATION_DATA in found:
        tags[_CORRELATION] = _base64(found[Property.CORRELATION_DATA])
    if (size_bytes := len("".join([*tags, *tags.values()]).encode())) > limits.key_bytes:
        cause = f"the properties take {size_bytes} bytes as tags; Limits.KeyBytes is {limits.key_bytes}"
        raise PacketRejected(Reason.QUOTA_EXCEEDED, cause, Code.TOO_LARGE)
    return tags


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()
