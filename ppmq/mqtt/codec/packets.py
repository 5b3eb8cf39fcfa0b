"""Parses the packets that a client sends. Each function reads one body, or raises FatalProtocolError."""

from msgspec import Struct

from ppmq.mqtt.codec import properties
from ppmq.mqtt.codec.properties import Properties, Property
from ppmq.mqtt.codec.reasons import FatalProtocolError, Reason, malformed, protocol_error
from ppmq.mqtt.codec.wire import Reader

V3, V5 = 4, 5  # These are the protocol levels of MQTT 3.1.1 and 5.
_BRIDGE_BIT = 0x80  # Mosquitto's bridge sets this in its protocol level, to say that it is one.
MOST_FILTERS = 1024  # One packet may have this many filters.
_NO_PROPERTIES: Properties = {}


class Publish(Struct, gc=False):
    name: bytes  # The name is not yet checked, so that a run of publishes to one name needs only one check.
    payload: bytes
    qos: int
    retain: bool
    packet_id: int
    properties: Properties


class Connect(Struct):
    client_id: str
    clean: bool
    keep_alive_s: int
    properties: Properties
    will: Publish | None
    user: str | None
    password: bytes | None
    is_bridge: bool


class SubscriptionRequest(Struct):
    filter: str
    qos: int
    no_local: bool
    retain_as_published: bool
    retain_handling: int


def version_of(connect_body: bytes) -> int:
    reader = Reader(connect_body)
    name, level = reader.binary(), reader.u8() & ~_BRIDGE_BIT
    if name not in (b"MQTT", b"MQIsdp"):
        raise malformed("the protocol is not MQTT")
    if name != b"MQTT" or level not in (V3, V5):
        raise FatalProtocolError(
            Reason.UNSUPPORTED_PROTOCOL_VERSION, f"protocol level {level} is neither 3.1.1 nor 5"
        )
    return level


def connect(body: bytes, version: int) -> Connect:
    reader = Reader(body, 7)
    flags, keep_alive_s = reader.u8(), reader.u16()
    has_will, will_qos = flags & 0x04, flags >> 3 & 3
    if flags & 1 or will_qos == 3 or (flags & 0x38 and not has_will) or (version == V3 and flags >> 6 == 1):
        raise malformed(f"CONNECT may not have the flags {flags:#04x}")
    found = _properties(reader, version, properties.OF_CONNECT)
    if Property.AUTHENTICATION_DATA in found and Property.AUTHENTICATION_METHOD not in found:
        raise protocol_error("CONNECT has authentication data without a method")
    client_id, will = reader.text(), None
    if has_will:
        of_will = _properties(reader, version, properties.OF_WILL)
        will = Publish(reader.binary(), reader.binary(), will_qos, bool(flags & 0x20), 0, of_will)
    user = reader.text() if flags & 0x80 else None
    password = reader.binary() if flags & 0x40 else None
    reader.finish()
    is_bridge = bool(body[6] & _BRIDGE_BIT)
    return Connect(client_id, bool(flags & 0x02), keep_alive_s, found, will, user, password, is_bridge)


def publish(first_byte: int, body: bytes, version: int) -> Publish:
    """Parse a PUBLISH. This runs for each message, so it avoids the cost of a Reader."""
    qos, packet_id, found = first_byte >> 1 & 3, 0, _NO_PROPERTIES
    if qos == 3 or (first_byte & 8 and not qos):
        raise malformed(f"PUBLISH may not have the flags {first_byte & 15:#x}")
    try:
        stop = start = 2 + (body[0] << 8 | body[1])
        if qos:
            packet_id, start = body[stop] << 8 | body[stop + 1], stop + 2
            if not packet_id:
                raise protocol_error("a packet id may not be 0")
        if version == V5 and body[start]:
            reader = Reader(body, start)
            found, start = properties.read(reader, properties.OF_PUBLISH), reader.position
            if Property.SUBSCRIPTION_IDENTIFIER in found:
                raise protocol_error("a client's PUBLISH may not have a subscription identifier")
        elif version == V5:
            start += 1
        elif start > len(body):
            raise IndexError
    except IndexError:
        raise malformed("a packet ends in the middle of a field") from None
    return Publish(body[2:stop], body[start:], qos, first_byte & 1 == 1, packet_id, found)


def ack(body: bytes, version: int) -> tuple[int, int]:
    """Return the packet id and the reason of a PUBACK, PUBREC, PUBREL or PUBCOMP."""
    reader = Reader(body)
    packet_id = _packet_id(reader)
    return packet_id, _ending(reader, version, properties.OF_ACK)[0]


def subscribe(body: bytes, version: int) -> tuple[int, int, list[SubscriptionRequest]]:
    """Return the packet id, the subscription identifier or 0, and the filters with their options."""
    reader, requests = Reader(body), list[SubscriptionRequest]()
    packet_id, found = _packet_id(reader), _properties(reader, version, properties.OF_SUBSCRIBE)
    while reader.has_more() and len(requests) <= MOST_FILTERS:
        filter, options = reader.text(), reader.u8()
        if options & (0xC0 if version == V5 else 0xFC):
            raise malformed("SUBSCRIBE has reserved bits set")
        if options & 3 == 3 or options >> 4 == 3:
            raise protocol_error(f"SUBSCRIBE may not have the options {options:#04x}")
        requests.append(
            SubscriptionRequest(filter, options & 3, bool(options & 4), bool(options & 8), options >> 4)
        )
    _check_filters(len(requests))
    return packet_id, found.get(Property.SUBSCRIPTION_IDENTIFIER, 0), requests


def unsubscribe(body: bytes, version: int) -> tuple[int, list[str]]:
    reader, filters = Reader(body), list[str]()
    packet_id, _ = _packet_id(reader), _properties(reader, version, set())
    while reader.has_more() and len(filters) <= MOST_FILTERS:
        filters.append(reader.text())
    _check_filters(len(filters))
    return packet_id, filters


def disconnect(body: bytes, version: int) -> tuple[int, Properties]:
    return _ending(Reader(body), version, properties.OF_DISCONNECT)


def auth(body: bytes) -> tuple[int, Properties]:
    return _ending(Reader(body), V5, properties.OF_AUTH)


def _ending(reader: Reader, version: int, allowed: set[Property]) -> tuple[int, Properties]:
    """Read the reason and properties that end a packet. The properties, or both, may be left out."""
    reason = reader.u8() if version == V5 and reader.has_more() else 0
    found = _properties(reader, version, allowed) if reader.has_more() else {}
    reader.finish()
    return reason, found


def _properties(reader: Reader, version: int, allowed: set[Property]) -> Properties:
    return properties.read(reader, allowed) if version == V5 else {}


def _packet_id(reader: Reader) -> int:
    if not (packet_id := reader.u16()):
        raise protocol_error("a packet id may not be 0")
    return packet_id


def _check_filters(count: int) -> None:
    if not count:
        raise protocol_error("a packet has no filter")
    if count > MOST_FILTERS:
        raise FatalProtocolError(Reason.QUOTA_EXCEEDED, f"a packet has more than {MOST_FILTERS} filters")
