"""Builds the frames that set, clear and read retained values, in which bindings and results are kept."""

import time
from collections.abc import Iterator

from msgspec import convert

from ppmq.celery.envelope import instant
from ppmq.celery.link import Link
from ppmq.client.core.channel import Reply
from ppmq.client.messages import Fields, with_payload
from ppmq.protocol.frames import Message


def value(route_key: str, payload: str | bytes, ttl_seconds: float | None = None) -> Message:
    """Return a message that sets a value, or that clears it if the payload is empty."""
    message = with_payload(payload)
    message.route_key, message.retain = route_key, True
    message.expires = instant(time.time() + ttl_seconds) if ttl_seconds else None
    return message


def read(link: Link, topic: str, selection: Reply, patient: bool) -> Iterator[Fields]:
    """Yield the values that have the selection's `keys` or `route`, from all pages."""
    after = None
    while True:
        reply = link.call({"command": "RETAINED", "topic": topic, "after": after, **selection}, patient)
        yield from convert(reply["messages"], list[Fields])
        if (after := reply.get("next")) is None:
            return
