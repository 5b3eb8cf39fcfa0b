"""A handler is given a `Job`, and may raise `Retry`, `Postpone` or `Reject`."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Self

from ppmq.client.messages import Payload, StoredMessage
from ppmq.client.times import Duration, duration_text, seconds
from ppmq.protocol.errors import Error


@dataclass(frozen=True)
class Job:
    """A job is a message as plain data. A test may make one from a payload alone."""

    payload: Payload = field(repr=False)
    _: KW_ONLY
    topic: str = ""
    subscriber: str = ""
    epoch: str = ""
    offset: int = 0
    attempt: int = 1
    key: str = field(default="", repr=False)
    priority: int = 0
    expires: datetime | None = None
    route_key: str | None = None
    tags: dict[str, str] = field(default_factory=dict, repr=False)
    idempotency_key: str | None = field(default=None, repr=False)
    order_key: str | None = field(default=None, repr=False)
    _call_id: str | None = field(default=None, repr=False)  # This is set if the job is a task's call.

    @classmethod
    def _of(cls, message: StoredMessage, subscriber: str, epoch: str) -> Self:
        return cls(
            message.payload,
            topic=message.topic,
            subscriber=subscriber,
            epoch=epoch,
            offset=message.offset,
            attempt=message.attempt,
            key=message.key,
            priority=message.priority,
            expires=message.expires,
            route_key=message.route_key,
            tags=message.tags,
            idempotency_key=message.idempotency_key,
            order_key=message.order_key,
            _call_id=message._fields.call,
        )

    @property
    def data(self) -> bytes:
        """This is the payload as bytes, with text encoded as UTF-8."""
        return self.payload.encode() if isinstance(self.payload, str) else self.payload

    @property
    def id(self) -> str:
        """The id is the same in each attempt: the call's, the idempotency key, or topic, epoch and offset."""
        return self._call_id or self.idempotency_key or f"{self.topic}:{self.epoch}:{self.offset}"


def sendable_seconds(duration: Duration) -> float:
    """Return the seconds, or refuse a duration that would fail a NACK and leave the message in flight."""
    return seconds(str(duration_text(duration)))


class Retry(Error):
    """Raise this to fail the attempt, and retry after `delay` or else after the usual delay."""

    def __init__(self, delay: Duration | None = None) -> None:
        self.delay = None if delay is None else sendable_seconds(delay)
        super().__init__(self.delay)


class Postpone(Error):
    """Raise this to get the message again after `delay`, at the cost of no attempt."""

    def __init__(self, delay: Duration) -> None:
        self.delay = sendable_seconds(delay)
        super().__init__(self.delay)


class Reject(Error):
    """Raise this to make the message a dead letter at once."""

    def __init__(self, reason: str = "rejected") -> None:
        super().__init__(reason)
        self.reason = reason
