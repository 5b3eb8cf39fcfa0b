"""A batch: messages on their way into one topic's log, with the one measure of their size."""

from functools import lru_cache
from operator import attrgetter

from msgspec import Struct, json

from ppmq.config.settings import HistorySettings
from ppmq.engine.log.record import Record, encode_lines
from ppmq.protocol.fast_frame import are_fast
from ppmq.protocol.frames import NEVER, Message
from ppmq.protocol.times import parse_duration_ns, parse_instant_ns

STAMP_BYTES = 72  # The log adds at most about this much to a message: its Key, Expires and Offset.

_AROUND_PAYLOAD_BYTES = len(b'{"Payload":}')
_FEW_QUEUES = 4

# These are the bits of `Batch.fields`. Each says that at least one of the messages has such a field.
# DELAY stands for At too.
PRIORITY, DELAY, EXPIRES, RETAIN, IDEMPOTENCY_KEY, ORDER_KEY, OTHER_FIELD = (1 << bit for bit in range(7))
CALL, KEY = OTHER_FIELD << 1, OTHER_FIELD << 2

# The messages of one publisher mostly repeat these values, and each queue asks for them again.
delay_ns = lru_cache(256)(parse_duration_ns)
expires_ns = lru_cache(256)(parse_instant_ns)

key_of, priority_of = attrgetter("key"), attrgetter("priority")


class HistoryRetention(Struct, frozen=True):
    """How much history a publish leaves, and for how long. 0 is no bound, but with neither there is none."""

    size: int = 0
    ttl_ns: int = 0
    meta_ttl_ns: int = 0

    @classmethod
    def of(cls, settings: HistorySettings) -> "HistoryRetention":
        return cls(settings.size or 0, settings.ttl_ns, settings.meta_ttl_ns)


class MqttOrigin(Struct, frozen=True, gc=False):
    """Who published a batch by MQTT, and at which QoS."""

    user: str
    client_id: str
    qos: int


class PublishOptions(Struct, frozen=True, gc=False):
    """What a publisher may ask for all the messages of one batch."""

    publisher: bytes | None = None  # This is the JSON that names the publisher on each message.
    # These two are set where the publisher asks for less than the topic's own settings.
    retention: HistoryRetention | None = None
    idempotency_ttl_ns: int | None = None
    mqtt: MqttOrigin | None = None


NO_OPTIONS = PublishOptions()


class Batch(Struct, gc=False):
    messages: list[Message]
    # These are the messages as they were published, a line of JSON each. If `fields` is 0, a line has just
    # the payload's string.
    encoded: bytes
    fields: int  # These bits say what the messages have besides a text Payload.
    options: PublishOptions
    size_bytes: int  # The messages take no more than about this much in a log.


class _StoredMessage(Message, forbid_unknown_fields=False):
    """A message that is read back from a log, where it may have a Publisher too."""


_decode_stored = json.Decoder(list[_StoredMessage]).decode


class Appended(Struct, gc=False):
    """Messages that a log has appended, on their way into its queues."""

    first: int
    messages: list[Message]
    fields: int
    deduped: bool
    published_ns: int
    size_bytes: int
    queue_count: int  # This many queues take them.

    @property
    def few_queues(self) -> bool:
        """Say whether each queue can afford copies of small messages, and a buffer for its dedupe index."""
        return self.queue_count <= _FEW_QUEUES

    @classmethod
    def of_batch(cls, batch: Batch, whole: Record, queue_count: int) -> "Appended":
        """`whole` is the record that was made of the batch."""
        messages, size_bytes = batch.messages, len(batch.encoded)
        return cls(
            whole.first, messages, batch.fields, whole.deduped, whole.published_ns, size_bytes, queue_count
        )

    @classmethod
    def of_record(cls, record: Record, first: int, queue_count: int) -> "Appended":
        """Read a record's messages back, from this offset on."""
        items = record.json_items(range(first, record.first + record.count))
        messages: list[Message] = list(_decode_stored(b"[%b]" % items))
        fields = _normalise(messages)
        return cls(first, messages, fields, record.deduped, record.published_ns, len(items), queue_count)


def due_ns(message: Message, published_ns: int, default_delay_ns: int = 0) -> int:
    """Return until when its Delay and At hold a message back, or 0 if they do not."""
    if message.delay or message.at:
        delayed_ns = published_ns + delay_ns(message.delay or "0")
        until_ns = max(delayed_ns, expires_ns(message.at)) if message.at else delayed_ns
    else:
        until_ns = published_ns + default_delay_ns
    return until_ns if until_ns > published_ns else 0


def make_batch(messages: list[Message], options: PublishOptions = NO_OPTIONS) -> Batch:
    """Measure the messages. Every limit on bytes in a topic or on the disk goes by this measure."""
    count, payloads = len(messages), None
    if not (count and are_fast(messages)):
        fields = _normalise(messages)
    elif messages[0].key:
        fields = KEY | PRIORITY if any(map(priority_of, messages)) else KEY
    elif len(payloads := [m.payload for m in messages if not (m.key or m.priority)]) == count:
        fields = 0
    else:
        fields = KEY * any(map(key_of, messages)) | PRIORITY * any(map(priority_of, messages))
    encoded = encode_lines(messages if fields else payloads or [message.payload for message in messages])
    size_bytes = len(encoded) + (STAMP_BYTES if fields else STAMP_BYTES + _AROUND_PAYLOAD_BYTES) * count
    if options.publisher:
        size_bytes += len(options.publisher) * count
    return Batch(messages, encoded, fields, options, size_bytes)


def join_batches(batches: list[Batch]) -> Batch:
    """Join batches that have the same options."""
    if len(batches) == 1:
        return batches[0]
    messages: list[Message] = []
    fields = size_bytes = 0
    for batch in batches:
        messages += batch.messages
        fields |= batch.fields
        size_bytes += batch.size_bytes
    pieces = [each.encoded if each.fields or not fields else encode_lines(each.messages) for each in batches]
    return Batch(messages, b"".join(pieces), fields, batches[0].options, size_bytes)


def _normalise(messages: list[Message]) -> int:
    """Clear what Go sends for unset fields and what is the daemon's to fill. Return `Batch.fields`."""
    fields = 0
    for message in messages:
        if message.payload is None:
            message.payload = ""
        if message.key:
            fields |= KEY
        elif message.key is not None:
            message.key = None
        if message.offset or message.given_key is not None:
            message.offset, message.given_key = 0, None
        if message.expires is not None:
            if message.expires in ("", NEVER):
                message.expires = None
            else:
                fields |= EXPIRES
        if message.priority:
            fields |= PRIORITY
        if message.retain:
            fields |= RETAIN
        if message.delay is not None:
            fields |= DELAY
        if message.at is not None:
            if message.at in ("", NEVER):
                message.at = None
            else:
                fields |= DELAY
        if message.order_key is not None:
            if message.order_key:
                fields |= ORDER_KEY
            else:
                message.order_key = None
        if message.call is not None or message.max_attempts or message.result_ttl is not None:
            fields |= CALL
        if message.idempotency_key is not None:
            fields |= IDEMPOTENCY_KEY
        if message.route_key is not None or message.tags is not None or message.encoding is not None:
            fields |= OTHER_FIELD
    return fields
