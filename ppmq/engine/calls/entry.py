"""What is stored of a call. It is a value in the TTL store."""

from typing import Literal

from msgspec import Struct, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.ttl_store import ttl_key

Outcome = Literal["done", "failed", "cancelled"]

# Entries are not stored under a topic's id, so that a call can still be read once its topic is deleted.
CALLS = ttl_key(keys.CALL, 0, "")


class CallEntry(Struct, array_like=True, gc=False):
    topic_id: int
    offset: int
    owner: str
    route_key: str | None
    ttl_ns: int  # The outcome is kept for this long.
    enqueued_ns: int
    # Without an outcome the call is open, and its message tells its state. If no queue has that message, the
    # call is cancelled. So replacing, purging or deleting a million calls writes nothing here.
    outcome: Outcome | None = None
    result: str | None = None
    progress: str | None = None
    attempts: int = 0
    reason: str | None = None  # This and `detail` are those of the last attempt that failed.
    detail: str | None = None
    started_ns: int = 0
    ended_ns: int = 0


decode_entry = msgpack.Decoder(tuple[int, CallEntry]).decode  # The number is when the entry expires.


def call_key(topic: str, call_id: str) -> bytes:
    return CALLS + f"{topic}\0{call_id}".encode()


def names_in(key: bytes) -> tuple[str, str]:
    """Return the topic and the id of the call with this key."""
    topic, _, call_id = key[len(CALLS) :].decode().partition("\0")
    return topic, call_id
