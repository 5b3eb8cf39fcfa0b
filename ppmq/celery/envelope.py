"""A kombu message as a ppmq message. The payload is a line of JSON with the headers, and then the body."""

import time
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import amqp
import kombu
from kombu.utils import json
from msgspec import Struct

from ppmq.client.messages import Fields, payload_of, with_payload
from ppmq.protocol import frames
from ppmq.protocol.times import format_instant

# While this is set, a task that was sent under the same value before is not stored again.
idempotency_scope: ContextVar[str | None] = ContextVar("idempotency_scope", default=None)

_encode = json.JSONEncoder(separators=(",", ":")).encode
_AMQP_PROPERTIES = frozenset(name for name, _ in amqp.Message.PROPERTIES)
_EARLIEST_ZONE_SECONDS = 14 * 3600
_LAST_INSTANT_SECONDS = 9e9  # The daemon's times end in 2262.


class Envelope(Struct):
    body: str | bytes
    content_type: str | None
    content_encoding: str | None
    headers: dict[str, Any]
    properties: dict[str, Any]
    priority: int

    def packed(self, exchange: str, routing_key: str, eta_lead_seconds: float) -> frames.Message:
        """Return the message without what depends on its queue."""
        properties = {**self.properties, "priority": self.priority}
        head = {
            "headers": self.headers,
            "properties": properties,
            "content_type": self.content_type,
            "content_encoding": self.content_encoding,
            "exchange": exchange,
            "routing_key": routing_key,
        }
        try:
            line = _encode(head) + "\n"
        except TypeError:
            # Any stray keyword of `publish` is a property. Redis carries those, and RabbitMQ drops them.
            head["properties"] = {
                name: given for name, given in properties.items() if name in _AMQP_PROPERTIES
            }
            line = _encode(head) + "\n"
        message = with_payload(line + self.body if isinstance(self.body, str) else line.encode() + self.body)
        if "task" in self.headers and (task_id := self.headers.get("id")):
            # A task gets no Expires, since only a worker can record that it was revoked.
            message.key = str(task_id)
            if self.headers.get("eta") and (due := self._due() - eta_lead_seconds) > time.time():
                message.at = instant(due)
            if scope := idempotency_scope.get():
                message.idempotency_key = f"{scope}/{task_id}"
        elif milliseconds := self.properties.get("expiration"):
            message.expires = instant(time.time() + int(milliseconds) / 1000)
        return message

    def _due(self) -> float:
        """Return when a worker must have the task: to run it, or sooner to find that it has expired."""
        return min(_earliest(self.headers[name]) for name in ("eta", "expires") if self.headers.get(name))


def unpacked(fields: Fields, **of_delivery: Any) -> kombu.Message:
    """Raise ValueError unless kombu sent this message. The keywords are those of kombu's Message."""
    payload = payload_of(fields)
    line, _, body = payload.partition("\n") if isinstance(payload, str) else payload.partition(b"\n")
    try:
        head = json.loads(line)
        where = {"exchange": head["exchange"], "routing_key": head["routing_key"]}
        return kombu.Message(
            body,
            content_type=head["content_type"],
            content_encoding=head["content_encoding"],
            headers=head["headers"],
            properties=head["properties"],
            delivery_info={**where, "redelivered": fields.attempt > 1},
            **of_delivery,
        )
    except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(type(error).__name__) from None


def instant(seconds: float) -> str:
    return format_instant(int(min(seconds, _LAST_INSTANT_SECONDS) * 1e9))


def _earliest(text: object) -> float:
    """Return the earliest instant that a time can mean. Only the worker knows a missing zone."""
    try:
        moment = datetime.fromisoformat(str(text))
    except ValueError:
        return 0  # The worker gets the task at once, and says what is wrong with it.
    if moment.tzinfo:
        return moment.timestamp()
    return moment.replace(tzinfo=UTC).timestamp() - _EARLIEST_ZONE_SECONDS
