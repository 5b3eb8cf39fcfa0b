"""Lists the reason codes of MQTT 5 that the daemon sends or reads."""

from enum import IntEnum


class Reason(IntEnum):
    SUCCESS = 0x00
    NO_SUBSCRIPTION_EXISTED = 0x11
    CONTINUE_AUTHENTICATION = 0x18
    REAUTHENTICATE = 0x19
    UNSPECIFIED_ERROR = 0x80
    MALFORMED_PACKET = 0x81
    PROTOCOL_ERROR = 0x82
    IMPLEMENTATION_SPECIFIC_ERROR = 0x83
    UNSUPPORTED_PROTOCOL_VERSION = 0x84
    CLIENT_IDENTIFIER_NOT_VALID = 0x85
    BAD_USER_NAME_OR_PASSWORD = 0x86
    NOT_AUTHORIZED = 0x87
    SERVER_UNAVAILABLE = 0x88
    SERVER_BUSY = 0x89
    SERVER_SHUTTING_DOWN = 0x8B
    BAD_AUTHENTICATION_METHOD = 0x8C
    KEEP_ALIVE_TIMEOUT = 0x8D
    SESSION_TAKEN_OVER = 0x8E
    TOPIC_FILTER_INVALID = 0x8F
    TOPIC_NAME_INVALID = 0x90
    PACKET_IDENTIFIER_NOT_FOUND = 0x92
    RECEIVE_MAXIMUM_EXCEEDED = 0x93
    TOPIC_ALIAS_INVALID = 0x94
    PACKET_TOO_LARGE = 0x95
    QUOTA_EXCEEDED = 0x97
    ADMINISTRATIVE_ACTION = 0x98
    PAYLOAD_FORMAT_INVALID = 0x99


# A CONNACK of 3.1.1 has a code only for these reasons. For any other, the connection just closes.
RETURN_CODES = {
    Reason.SUCCESS: 0,
    Reason.UNSUPPORTED_PROTOCOL_VERSION: 1,
    Reason.CLIENT_IDENTIFIER_NOT_VALID: 2,
    Reason.SERVER_UNAVAILABLE: 3,
    Reason.SERVER_BUSY: 3,
    Reason.QUOTA_EXCEEDED: 3,
    Reason.BAD_USER_NAME_OR_PASSWORD: 4,
    Reason.NOT_AUTHORIZED: 5,
}


class FatalProtocolError(Exception):
    """This error ends the connection. Its cause never quotes a payload."""

    def __init__(self, reason: Reason, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason
        self.cause = cause


class PacketRejected(FatalProtocolError):
    """One well-formed publish or subscription is refused.

    The connection goes on, if the client can be told. QUOTA_EXCEEDED stands both for a lack of room and for
    a message that is past a limit, so it comes with the `code` that a frame's refusal would have.
    """

    def __init__(self, reason: Reason, cause: str, code: str | None = None) -> None:
        super().__init__(reason, cause)
        self.code = code


def malformed(cause: str) -> FatalProtocolError:
    return FatalProtocolError(Reason.MALFORMED_PACKET, cause)


def protocol_error(cause: str) -> FatalProtocolError:
    return FatalProtocolError(Reason.PROTOCOL_ERROR, cause)
