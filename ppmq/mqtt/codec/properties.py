"""Lists MQTT 5's properties, with their types and the packets in which a client may send each."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

from ppmq.mqtt.codec import wire
from ppmq.mqtt.codec.reasons import malformed, protocol_error
from ppmq.mqtt.codec.wire import Reader

_MOST_USER_PROPERTIES = 4096  # This limit for one packet bounds the work of reading it.


class Property(IntEnum):
    PAYLOAD_FORMAT = 0x01
    MESSAGE_EXPIRY = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_IDENTIFIER = 0x0B
    SESSION_EXPIRY = 0x11
    ASSIGNED_CLIENT_IDENTIFIER = 0x12
    SERVER_KEEP_ALIVE = 0x13
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    SERVER_REFERENCE = 0x1C
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER_PROPERTY = 0x26
    MAXIMUM_PACKET_SIZE = 0x27


Properties = dict[int, Any]  # The value of USER_PROPERTY is a list of pairs.
_Type = tuple[Callable[[Reader], object], Callable[[Any], bytes]]
_P = Property


def _text(value: str) -> bytes:
    """Paho's Python client also hangs up on a byte order mark, though only in a property."""
    return wire.text(value.replace("\ufeff", "\ufffd"))


_FLAG: _Type = (Reader.u8, lambda number: number.to_bytes(1))
_U16: _Type = (Reader.u16, lambda number: number.to_bytes(2))
_U32: _Type = (Reader.u32, lambda number: number.to_bytes(4))
_TEXT: _Type = (Reader.text, _text)
_BINARY: _Type = (Reader.binary, wire.binary)
_TYPES: dict[int, _Type] = {
    **dict.fromkeys(
        (_P.PAYLOAD_FORMAT, _P.REQUEST_PROBLEM_INFORMATION, _P.REQUEST_RESPONSE_INFORMATION), _FLAG
    ),
    **dict.fromkeys((_P.SERVER_KEEP_ALIVE, _P.RECEIVE_MAXIMUM, _P.TOPIC_ALIAS_MAXIMUM, _P.TOPIC_ALIAS), _U16),
    **dict.fromkeys((_P.MESSAGE_EXPIRY, _P.SESSION_EXPIRY, _P.WILL_DELAY, _P.MAXIMUM_PACKET_SIZE), _U32),
    **dict.fromkeys((_P.CONTENT_TYPE, _P.RESPONSE_TOPIC, _P.ASSIGNED_CLIENT_IDENTIFIER), _TEXT),
    **dict.fromkeys((_P.AUTHENTICATION_METHOD, _P.SERVER_REFERENCE, _P.REASON_STRING), _TEXT),
    **dict.fromkeys((_P.CORRELATION_DATA, _P.AUTHENTICATION_DATA), _BINARY),
    _P.SUBSCRIPTION_IDENTIFIER: (Reader.varint, wire.varint),
    _P.USER_PROPERTY: (Reader.pair, lambda pair: _text(pair[0]) + _text(pair[1])),
}
_NEVER_ZERO = {_P.RECEIVE_MAXIMUM, _P.MAXIMUM_PACKET_SIZE, _P.SUBSCRIPTION_IDENTIFIER}

# A user property may stand anywhere.
_OF_MESSAGE = {_P.PAYLOAD_FORMAT, _P.MESSAGE_EXPIRY, _P.CONTENT_TYPE, _P.RESPONSE_TOPIC, _P.CORRELATION_DATA}
OF_PUBLISH = _OF_MESSAGE | {_P.TOPIC_ALIAS, _P.SUBSCRIPTION_IDENTIFIER}
OF_WILL = _OF_MESSAGE | {_P.WILL_DELAY}
OF_ACK = {_P.REASON_STRING}
OF_SUBSCRIBE = {_P.SUBSCRIPTION_IDENTIFIER}
OF_DISCONNECT = {_P.SESSION_EXPIRY, _P.REASON_STRING, _P.SERVER_REFERENCE}
OF_AUTH = {_P.AUTHENTICATION_METHOD, _P.AUTHENTICATION_DATA, _P.REASON_STRING}
OF_CONNECT = {
    _P.SESSION_EXPIRY,
    _P.RECEIVE_MAXIMUM,
    _P.MAXIMUM_PACKET_SIZE,
    _P.TOPIC_ALIAS_MAXIMUM,
    _P.REQUEST_RESPONSE_INFORMATION,
    _P.REQUEST_PROBLEM_INFORMATION,
    _P.AUTHENTICATION_METHOD,
    _P.AUTHENTICATION_DATA,
}


def read(outer: Reader, allowed: set[Property]) -> Properties:
    reader, found = Reader(outer.take(outer.varint())), Properties()
    while reader.has_more():
        code = reader.varint()
        if code == _P.USER_PROPERTY:
            found.setdefault(code, []).append(reader.pair())
            if len(found[code]) > _MOST_USER_PROPERTIES:
                raise protocol_error(f"a packet has more than {_MOST_USER_PROPERTIES} user properties")
            continue
        if code not in allowed:
            raise malformed(f"property {code} does not belong in this packet")
        if code in found:
            raise protocol_error(f"property {_P(code).name} is given twice")
        value = found[code] = _TYPES[code][0](reader)
        if (_TYPES[code] is _FLAG and value not in (0, 1)) or (code in _NEVER_ZERO and not value):
            raise protocol_error(f"property {_P(code).name} may not be {value}")
    return found


def encode(items: Iterable[tuple[int, object]]) -> bytes:
    """Encode properties, without the length that precedes them. A value of None is left out."""
    return b"".join([b"%c%b" % (code, _TYPES[code][1](value)) for code, value in items if value is not None])


def framed(encoded: bytes) -> bytes:
    return wire.varint(len(encoded)) + encoded
