"""A frame's `messages`."""

from collections.abc import Callable

from msgspec import json

from ppmq.config.options import topic_options
from ppmq.config.settings import TopicSettings
from ppmq.engine.commands import consume
from ppmq.engine.commands.request import Reply, Request, Step
from ppmq.engine.core.access import EVERYTHING, address
from ppmq.engine.core.client import Client
from ppmq.engine.log.batch import (
    CALL,
    EXPIRES,
    IDEMPOTENCY_KEY,
    NO_OPTIONS,
    Batch,
    HistoryRetention,
    PublishOptions,
    make_batch,
)
from ppmq.engine.publish.capacity import NoRoom, Overflow
from ppmq.engine.publish.idempotency import Producer, SplitBatch
from ppmq.engine.publish.receipts import receipt_key
from ppmq.engine.publish.validate import check_messages
from ppmq.engine.state import State
from ppmq.engine.topics.topic import Topic
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.fast_frame import FAST_KEY_BYTES, are_fast
from ppmq.protocol.frames import CALL_TOPIC_OPTIONS, Frame

# A frame that also acks may use this much of a full disk, because its acks may be what makes room.
_ACK_RESERVE_BYTES = 512 << 10


# This is what `check` hands to `apply`: the topic unless it is yet to be made, the messages that are new, the
# receipt's key, how duplicates were split off, and the producer as it will be.
_Checked = tuple[Topic | None, Batch, bytes | None, SplitBatch | None, Producer | None]


def extend_staged(state: State, client: Client, frame: Frame, frame_bytes: int, topic: Topic) -> Reply | None:
    """Publish a small, usual frame to a topic to which others have just been published.

    Their checks of the topic hold for this one too, and its messages are measured with theirs. If anything
    about the frame needs a closer look, this changes nothing and returns None, and `check` decides.
    """
    messages, access, limits = frame.messages, client.access, state.settings.limits
    if (
        not messages
        or not are_fast(messages)
        or frame.command
        or frame.acks
        or frame.producer
        or frame.sequence
        or frame.identify
        or frame.history
        or frame.idempotency_ttl
        or frame_bytes > limits.payload_bytes
        or limits.key_bytes < FAST_KEY_BYTES
        or (access is not EVERYTHING and client.publishes_all != (access, frame.topic))
    ):
        return None
    settings, count, key = topic.settings, len(messages), None
    for message in messages:
        if message.priority >= settings.priorities:
            return None
    if receipt := frame.receipt:
        key = receipt_key(topic, access.user, receipt)
        if len(key) > FAST_KEY_BYTES or state.receipts.find_or_expect(key):
            return None
    if not (first := state.publisher.extend(topic, messages, frame_bytes)):
        return None
    if key:
        state.receipts.remember(key, ((first, count),), settings.idempotency_ttl_ns)
    return {
        "epoch": topic.log.state.epoch,
        "offsets": [first] if count == 1 else [*range(first, first + count)],
    }


def check(request: Request) -> _Checked:
    """Raise Refused unless the frame's messages can be published."""
    frame, state = request.frame, request.state
    topic, batch = checked_batch(request)
    stored_in = topic or request.catalog.topics.get(request.text("topic"))  # It may be an orphan.
    key = producer = split = None
    if receipt := frame.receipt:
        if 4 * len(receipt) > state.settings.limits.key_bytes:
            request.optional("receipt")  # This measures it.
        key = receipt_key(stored_in, request.access.user, receipt) if stored_in else None
        if key and (offsets := state.receipts.offsets(key)):
            if len(offsets) != len(batch.messages):
                cause = f"receipt {quoted(receipt)} was given to {len(offsets)} other messages"
                raise Refused(Code.CONFLICT, cause)
            split = SplitBatch(make_batch([]), dict(enumerate(offsets)), {})
            return topic, split.fresh, b"", split, None
    if frame.producer or frame.sequence or batch.fields & (IDEMPOTENCY_KEY | CALL):
        producer, known = _sequenced(request) if frame.producer or frame.sequence else (None, 0)
        if split := state.idempotency.split_duplicates(frame.topic or "", stored_in, batch, known):
            batch = split.fresh
    if batch.messages:
        check_room(request, topic, batch)
    return topic, batch, key, split, producer


def apply(request: Request, checked: _Checked) -> Reply:
    """Publish what `check` has accepted. A receipt's key is empty if that receipt is stored already."""
    (topic, batch, key, split, producer), state = checked, request.state
    if topic is None:
        topic = make_topic(request)
    if key is None and request.frame.receipt:
        key = receipt_key(topic, request.access.user, request.frame.receipt)
        state.receipts.find_or_expect(key)  # `check` could not, since the topic was yet to be made.
    count, log = len(batch.messages), topic.log.state
    first = state.publisher.publish(topic, batch, request.access.user) if count else 0
    if split:
        offsets = split.offsets(first)
        reply: Reply = {"epoch": log.epoch, "offsets": offsets, "duplicates": split.duplicates()}
    else:
        reply = {"epoch": log.epoch, "offsets": [first] if count == 1 else [*range(first, first + count)]}
    if batch.fields & EXPIRES and not topic.settings.expire:
        reply["warning"] = expiry_warning(topic)
    if key:
        runs = [(offset, 1) for offset in offsets] if split else [(first, count)]
        state.receipts.remember(key, runs, topic.settings.idempotency_ttl_ns)
    if producer:
        state.idempotency.set_producer(request.text("producer"), producer)
    if log.fan_out or topic.trimmer:
        request.is_unfinished = _until_queued(topic, first + count) if topic.is_behind() else None
    return reply


def expiry_warning(topic: Topic) -> str:
    return (
        f"topic {quoted(topic.name)} has no Expire, so its queues ignore a message's ttl or expires; "
        "give the topic `Expire: true`"
    )


def _until_queued(topic: Topic, stop: int) -> Callable[[], bool]:
    """The publisher waits for its own messages, which keeps it from outrunning the topic's queues."""
    state = topic.log.state
    return lambda: not topic.log.closed and (state.fan_out[0] < stop if state.fan_out else topic.is_behind())


def publish_nothing(request: Request) -> Step:
    """An empty list of messages is checked like any other, but makes no topic."""
    topic, _ = checked_batch(request)
    return lambda: {"epoch": topic.log.state.epoch, "offsets": []} if topic else {"offsets": []}


def checked_batch(request: Request) -> tuple[Topic | None, Batch]:
    """Return the frame's topic, or None if that is yet to be made, and its messages, checked."""
    frame, access, messages = request.frame, request.access, request.frame.messages or []
    name = frame.topic or request.text("topic")
    if access is not EVERYTHING and request.client.publishes_all != (access, name):
        _check_rights(request, name)
    topic = request.catalog.topics.get(name)
    if topic is None or topic.orphaned:
        topic = request.live_topic()
    settings = topic.settings if topic else _new_topic_settings(request, name)
    has_options = frame.identify or frame.history or frame.idempotency_ttl
    batch = make_batch(messages, _options(request, settings) if has_options else NO_OPTIONS)
    check_messages(batch, settings, request.state.settings.limits)
    return topic, batch


def make_topic(request: Request) -> Topic:
    """Make the topic of a frame for which `checked_batch` has found none."""
    name = request.text("topic")
    if options := _options_for_calls(request, name):
        request.catalog.declare_topic(name, options)
    return request.catalog.auto_create(name)


def _new_topic_settings(request: Request, name: str) -> TopicSettings:
    options = _options_for_calls(request, name)
    return topic_options(name, options) if options else request.catalog.topics.auto_create_settings(name)


def _options_for_calls(request: Request, name: str) -> dict[str, int] | None:
    """Those who publish calls need keys and priorities, and may lack the Admin that DECLARE needs."""
    if request.catalog.topics.pattern(name) or not any(m.call for m in request.frame.messages or ()):
        return None
    priorities = min(CALL_TOPIC_OPTIONS["Priorities"], request.state.settings.limits.priorities)
    return CALL_TOPIC_OPTIONS | {"Priorities": priorities}


def _check_rights(request: Request, name: str) -> None:
    access = request.access
    if access.publishes_all(name):
        request.client.publishes_all = (access, name)
        return
    for route_key in {message.route_key for message in request.frame.messages or ()} or {None}:
        where = address(name, route_key)
        access.require(access.may_publish(where), f"publish to {quoted(where)}")


def check_room(request: Request, topic: Topic | None, batch: Batch) -> None:
    """A frame without an id cannot be told of a refusal, so it is given more leeway."""
    frame, publisher, progress = request.frame, request.state.publisher, request.client.room_check
    if frame.id is not None:
        publisher.check_room(topic, batch, progress)
        return
    overflow = Overflow.ALWAYS if request.client.consumes else Overflow.WHEN_EMPTY
    try:
        publisher.check_room(topic, batch, progress, overflow, _ACK_RESERVE_BYTES if frame.acks else 0)
    except NoRoom:
        if frame.acks:
            consume.resend_later(request)
        raise


def _options(request: Request, settings: TopicSettings) -> PublishOptions:
    frame, publisher, retention = request.frame, None, None
    if frame.identify:
        publisher = json.encode(request.client.identity(request.info()))
        if len(publisher) * len(frame.messages or ()) > request.state.settings.limits.frame_bytes:
            raise Refused(Code.TOO_LARGE, "with info on each message, the frame passes Limits.FrameBytes")
    if (idempotency_ttl_ns := request.duration_ns("idempotency_ttl")) is not None:
        _within("idempotency_ttl", idempotency_ttl_ns, settings.idempotency_ttl_ns or -1)
    if asked := frame.history:
        if settings.history is None:
            raise Refused(Code.INVALID, f"history: topic {quoted(settings.name)} has no History")
        most = HistoryRetention.of(settings.history)
        ttl_ns, meta_ttl_ns = (
            request.duration_ns("history", text) if text else None for text in (asked.ttl, asked.meta_ttl)
        )
        retention = HistoryRetention(
            _within("history.size", asked.size, most.size),
            _within("history.ttl", ttl_ns, most.ttl_ns),
            _within("history.meta_ttl", meta_ttl_ns, most.meta_ttl_ns),
        )
    return PublishOptions(publisher, retention, idempotency_ttl_ns)


def _within(field: str, asked: int | None, most: int) -> int:
    """Return what was asked for, or else the topic's own setting. A setting of 0 is no bound."""
    if asked is not None and not 0 < asked <= (most or asked):
        raise Refused(Code.INVALID, f"{field} must be more than 0, and no more than the topic's own setting")
    return asked or most


def _sequenced(request: Request) -> tuple[Producer | None, int]:
    """Return the producer as it will be, if it changes, and how many of the messages it has stored before."""
    producer, sequence = request.producer(), request.number("sequence", 1)
    if sequence is None:
        raise Refused(Code.INVALID, "sequence is missing")
    count = len(request.frame.messages or ())
    stored = min(count, max(0, producer.sequence - sequence + 1))
    return Producer(producer.owner, sequence + count - 1) if stored < count else None, stored
