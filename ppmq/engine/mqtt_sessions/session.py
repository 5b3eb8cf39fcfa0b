"""One session: whom it belongs to, what it subscribes to, and what it leaves behind."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.core.write_batch import WriteBatch
from ppmq.protocol.addresses import grants
from ppmq.protocol.filter_tree import FilterTree
from ppmq.protocol.frames import Message

FOREVER_S = 0xFFFF_FFFF
SHARE = "$share/"
BRIDGE_USER = "$bridge"  # The sessions of the config's bridges belong to this user.


class Subscription(Struct, array_like=True, frozen=True, gc=False):
    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    identifier: int = 0


class Will(Struct, array_like=True):
    name: str
    message: Message
    qos: int
    delay_s: int
    lifetime_s: int | None  # This runs from the moment when the will is published.


class SessionMessage(Struct, array_like=True, omit_defaults=True, gc=False):
    """A message on its way to sessions. One serves all of them, unless it has `for_filter`."""

    name: str
    payload: str
    encoding: str | None = None
    retain: bool = False
    tags: dict[str, str] | None = None
    expires_ns: int = 0
    # This is the shared subscription that chose the session, or the new one that it is replayed for.
    for_filter: str | None = None

    def is_replayed(self) -> bool:
        """Say whether it is a retained value that a new subscription is sent."""
        return self.for_filter is not None and not self.for_filter.startswith(SHARE)


def packet_bytes(messages: Sequence[SessionMessage]) -> int:
    """Estimate how many bytes the messages take as packets, with a surcharge for the work on each."""
    size_bytes = sum([len(message.payload) + len(message.name) for message in messages]) + 64 * len(messages)
    for message in [message for message in messages if message.tags or message.expires_ns]:
        if tags := message.tags:
            size_bytes += sum(map(len, tags)) + sum(map(len, tags.values())) + 128 * (len(tags) + 2)
        size_bytes += 1024 * bool(message.expires_ns)
    return size_bytes


class MqttSink(Protocol):
    """A session's connection. What it is given leaves at `flush`, which follows the turn's commit."""

    window: int  # This many messages may be in flight.

    def has_room(self) -> bool:
        """Say whether it takes more. After a no, `SessionDispatcher.wake` is called once there is room."""

    def deliver(
        self, messages: Sequence[SessionMessage], qos: int, packet_ids: Sequence[int], again: bool
    ) -> list[int]:
        """Take the messages, and return the indexes of those that are too large for the client."""

    def release(self, packet_id: int) -> None:
        """Send a PUBREL."""

    def flush(self) -> None: ...

    def dismiss(self, by_admin: bool) -> None:
        """Close, because an operator has ended the session, or else another connection has taken it over."""


class SessionEntry(Struct, array_like=True):
    user: str
    expiry_s: int
    will: Will | None = None
    left_ns: int = 0  # This is when its connection ended, or 0 while it has one.
    queue_id: int = 0  # This is 0 until a message has to wait or to be acknowledged.
    sent_direct: int = 0  # This many messages at QoS 0 went straight to the connection.
    received: set[int] = set()  # The client has yet to release its publishes at QoS 2 with these ids.
    # By filter, the retained values after this topic and route key are still to be sent. None means all.
    pending_replays: dict[str, tuple[str, str] | None] = {}
    subscribed_ns: dict[str, int] = {}  # By the same filters, a value after this time was sent live.
    queue_qos0: bool = True  # This is the QueueQos0 of the listener that it last used.


class Session:
    """It is on disk only if it outlasts its connection, or has a will or a queue."""

    __slots__ = (
        "_writes",
        "behind",
        "client_id",
        "entry",
        "is_ended",
        "queued",
        "resend",
        "sink",
        "stored",
        "subscriptions",
        "timer",
        "waiting",
        "wake_ns",
        "with_options",
    )

    def __init__(self, writes: WriteBatch, client_id: str, entry: SessionEntry, stored: bool) -> None:
        self._writes = writes
        self.client_id = client_id
        self.entry = entry
        self.stored = stored
        self.is_ended = False
        self.subscriptions: dict[str, Subscription] = {}
        # These unshared filters have an identifier or Retain As Published, and so change a message's packet.
        self.with_options: FilterTree[str] | None = None
        self.sink: MqttSink | None = None
        self.resend: dict[int, None] = {}  # These packet ids are in flight, but not yet on this connection.
        self.waiting = False  # Its queue may have something to send.
        self.behind = False  # Its queue could not send everything at the last try.
        self.timer: Timer | None = None
        # While its queue is not in memory, these are the queue's size and its next timer.
        self.queued = 0
        self.wake_ns = 0

    def mark_dirty(self) -> None:
        """Whoever changes `entry` calls this."""
        entry = self.entry
        if self.stored or entry.expiry_s or entry.will or entry.queue_id:
            self.stored = True
            self._writes.mark_dirty(self)

    def save(self) -> None:
        self._writes.put(keys.SESSIONS + self.client_id.encode(), msgpack.encode(self.entry))

    def end_replay(self, filter: str) -> None:
        del self.entry.pending_replays[filter]
        self.entry.subscribed_ns.pop(filter, None)
        self.mark_dirty()

    def options_for(self, name: str) -> list[Subscription]:
        """Return the subscriptions with options that match this topic name."""
        filters = self.with_options.match(name) if self.with_options else []
        return [self.subscriptions[filter] for filter in filters if grants(filter, name)]

    def load_subscription(self, filter: str, subscription: Subscription | None) -> None:
        if self.with_options and _has_options(filter, self.subscriptions.get(filter)):
            self.with_options.remove(filter)
        if subscription is None:
            del self.subscriptions[filter]
            return
        self.subscriptions[filter] = subscription
        if _has_options(filter, subscription):
            self.with_options = self.with_options or FilterTree()
            self.with_options.setdefault(filter, filter)

    def set_subscription(self, filter: str, subscription: Subscription | None) -> None:
        self.load_subscription(filter, subscription)
        if self.stored:
            key = b"%b%b\0%b" % (keys.SUBSCRIPTIONS, self.client_id.encode(), filter.encode())
            lasts = subscription and self.entry.expiry_s
            self._writes.put(key, msgpack.encode(subscription) if lasts else None)

    def erase(self) -> None:
        """Its subscriptions must be gone already."""
        self.is_ended = True
        if self.timer:
            self.timer.cancel()
        if self.stored:
            self._writes.unmark(self)
            self._writes.delete(keys.SESSIONS + self.client_id.encode())


def without_share(filter: str) -> str:
    """Cut the `$share/name/` from the filter of a shared subscription."""
    return filter.split("/", 2)[2] if filter.startswith(SHARE) else filter


def _has_options(filter: str, subscription: Subscription | None) -> bool:
    if subscription is None or filter.startswith(SHARE):
        return False
    return bool(subscription.identifier or subscription.retain_as_published)
