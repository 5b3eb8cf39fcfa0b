"""Checks the messages of a frame against the limits and their topic, before anything changes."""

import binascii

from ppmq.config.settings import TopicSettings
from ppmq.engine.log.batch import CALL, PRIORITY, Batch, delay_ns, expires_ns, priority_of
from ppmq.protocol.addresses import check_route_key
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.fast_frame import FAST_KEY_BYTES, are_fast
from ppmq.protocol.frames import Message
from ppmq.protocol.limits import CALL_BYTES, FRAME_CALLS, Limits


def check_messages(batch: Batch, topic: TopicSettings, limits: Limits) -> None:
    """Raise Refused for the first message that may not be published."""
    messages = batch.messages
    is_small = len(batch.encoded) <= limits.payload_bytes and limits.key_bytes >= FAST_KEY_BYTES
    is_checked = is_small and messages and are_fast(messages)  # The decoder has checked those.
    if is_checked and (not batch.fields & PRIORITY or max(map(priority_of, messages)) < topic.priorities):
        return
    # A character takes at most four bytes, so shorter texts need no measuring.
    long_key, long_payload, priorities = limits.key_bytes // 4, limits.payload_bytes // 4, topic.priorities
    for index, m in enumerate(messages):
        if (
            not 0 <= m.priority < priorities
            or m.expires
            or m.encoding
            or m.route_key
            or m.tags
            or m.delay
            or m.at
            or m.idempotency_key
            or (m.payload and len(m.payload) > long_payload)
            or (m.key and len(m.key) > long_key)
            or (m.order_key and len(m.order_key) > long_key)
        ):
            _check(m, index, topic, limits)
    if batch.fields & CALL:
        _check_calls(messages)


def _check_calls(messages: list[Message]) -> None:
    if len(messages) > FRAME_CALLS and sum(bool(m.call) for m in messages) > FRAME_CALLS:
        raise Refused(Code.TOO_LARGE, f"a frame may have {FRAME_CALLS} calls")
    for index, m in enumerate(messages):
        if m.call and 4 * len(m.call) <= CALL_BYTES and m.max_attempts >= 0 and not m.result_ttl:
            continue
        field = "Call"
        try:
            _check_text(m.call, CALL_BYTES)
            if not m.call and (m.max_attempts or m.result_ttl):
                raise ValueError("it is missing; only a call has MaxAttempts or ResultTTL")
            field = "MaxAttempts"
            if m.max_attempts < 0:
                raise ValueError("it must be 1 or more")
            field = "ResultTTL"
            if m.result_ttl and not delay_ns(m.result_ttl):
                raise ValueError("it must be more than 0")
        except OverflowError as error:
            raise Refused(Code.TOO_LARGE, f"messages[{index}].{field} {error}") from None
        except ValueError as error:
            raise Refused(Code.INVALID, f"messages[{index}].{field}: {error}") from None


def _check(message: Message, index: int, topic: TopicSettings, limits: Limits) -> None:
    if not 0 <= message.priority < topic.priorities:
        raise Refused(
            Code.INVALID,
            f"messages[{index}].Priority is {quoted(message.priority)}; "
            f"topic {quoted(topic.name)} has 0 to {topic.priorities - 1}",
        )
    field = "Payload"
    try:
        if message.encoding:
            field = "Encoding"
            if message.encoding != "base64":
                raise ValueError(f'{quoted(message.encoding)} is unknown; only "base64" is')
            field = "Payload"
            _check_size(
                len(binascii.a2b_base64(message.payload or "", strict_mode=True)), limits.payload_bytes
            )
        else:
            _check_text(message.payload, limits.payload_bytes)
        field = "Key"
        _check_text(message.key, limits.key_bytes)
        if message.expires:
            field = "Expires"
            expires_ns(message.expires)
        if message.delay:
            field = "Delay"
            delay_ns(message.delay)
        if message.at:
            field = "At"
            expires_ns(message.at)
        field = "OrderKey"
        _check_text(message.order_key, limits.key_bytes)
        if message.route_key:
            field = "RouteKey"
            _check_text(message.route_key, limits.key_bytes)
            check_route_key(message.route_key)
        if message.idempotency_key:
            field = "IdempotencyKey"
            _check_text(message.idempotency_key, limits.key_bytes)
        if message.tags:
            field = "Tags"
            _check_text("".join(name + text for name, text in message.tags.items()), limits.key_bytes)
    except OverflowError as error:
        raise Refused(Code.TOO_LARGE, f"messages[{index}].{field} {error}") from None
    except ValueError as error:
        raise Refused(Code.INVALID, f"messages[{index}].{field}: {error}") from None


def _check_text(text: str | None, limit_bytes: int) -> None:
    if text and 4 * len(text) > limit_bytes:
        _check_size(len(text.encode()), limit_bytes)


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise OverflowError(f"has {size_bytes} bytes; the limit is {limit_bytes}")
