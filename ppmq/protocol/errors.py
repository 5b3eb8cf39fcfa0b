"""The error codes of the protocol."""

from enum import StrEnum

MQTT_CODE_PROPERTY = "ppmq-code"  # This user property carries a `Code` in the refusal of an MQTT publish.


class Code(StrEnum):
    INVALID = "invalid"
    TOO_LARGE = "too_large"
    UNKNOWN_TOPIC = "unknown_topic"
    UNKNOWN_SUBSCRIBER = "unknown_subscriber"
    UNKNOWN_COMMAND = "unknown_command"
    UNKNOWN_TRANSACTION = "unknown_transaction"
    UNKNOWN_CALL = "unknown_call"
    UNKNOWN_SCHEDULE = "unknown_schedule"
    CONFLICT = "conflict"
    DENIED = "denied"
    QUEUE_FULL = "queue_full"
    DISK_FULL = "disk_full"
    POSITION_LOST = "position_lost"
    UNAVAILABLE = "unavailable"  # Only after this one may the frame have been stored.


class Error(Exception):
    """The base of every error that ppmq raises."""


class Refused(Error):
    """The daemon turned a frame down. The message names the cause, and never quotes a payload."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


def quoted(text: object) -> str:
    """Make someone's text safe and short enough for an error message or a line of the log."""
    shown = repr(text)
    return shown if len(shown) <= 80 else f"{shown[:76]}...{shown[-1]}"
