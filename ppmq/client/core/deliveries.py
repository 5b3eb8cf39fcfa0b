"""A subscription tracks the messages that have arrived, those that the program holds, and their acks."""

import math
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from time import monotonic
from typing import Any, Generic, TypeVar

from msgspec import Struct, json

from ppmq.client.core.channel import Channel, Reply, Steps, Wait
from ppmq.client.core.inbox import Delivery, Inbox, MessageRef, Origin
from ppmq.client.core.server_streams import ServerStream
from ppmq.client.errors import Closed
from ppmq.client.messages import Fields, StoredMessage
from ppmq.client.times import Duration, duration_text
from ppmq.protocol.errors import Code, Error, Refused, quoted
from ppmq.protocol.limits import ASSURED_ACKS

D = TypeVar("D")  # This is the type of the driver.

_ACK_LINGER_SECONDS = 0.002


class _Frame(Struct):
    topic: str = ""
    epoch: str = ""
    messages: list[Fields] = []


_decode = json.Decoder(_Frame).decode
_stream_of, _origin_of, _offset_of = map(attrgetter, ("_server_stream", "_origin", "_fields.offset"))


class Deliveries(ServerStream[Delivery]):
    def __init__(
        self, channel: Channel, topic: str | None, subscriber: str, max_in_flight: int | None
    ) -> None:
        super().__init__(channel)
        self.subscriber = subscriber
        self._topic = topic
        self._max_in_flight = max_in_flight
        self._connection = 0
        self._inbox = Inbox()
        # These messages were acked after their connection was lost, so the daemon will deliver them again.
        self._acked_while_lost: set[MessageRef] = set()
        self._acks: dict[tuple[str, str], list[int]] = {}
        self._acks_sent_at = 0.0
        self._unconfirmed: Reply | None = None  # This is the last frame of acks that was sent.
        # This is the number of the connection that brought the oldest message with an unconfirmed ack.
        self._unconfirmed_since = 0
        self._finishing = False

    def opening(self) -> Reply:
        return self._command("SUBSCRIBE", max_in_flight=self._max_in_flight, epochs=True)

    def buffer(self, line: bytes) -> None:
        frame = _decode(line)
        origin, messages = Origin(frame.topic, frame.epoch, self._connection), frame.messages
        if self._acked_while_lost:
            messages = [fields for fields in messages if not self._ack_again(origin, fields.offset)]
        self._inbox.add(origin, messages)

    def has_more(self) -> bool:
        return self._inbox.unread > 0

    def pop(self) -> Delivery:
        return self._inbox.pop()

    def get_many(self, limit: int, timeout: float | None) -> Steps[list[Delivery]]:
        if not isinstance(limit, int) or limit < 1:
            raise Refused(Code.INVALID, f"limit is {quoted(limit)}; give a whole number, from 1 up")
        if (first := (yield from self.get(timeout))) is None:
            return []
        return [first, *self._inbox.pop_many(limit - 1)]

    def ack(self, origin: Origin, offset: int) -> bool:
        """Record an ack, and return whether the driver has work. Acks in quick succession share a frame."""
        first = not self._acks
        self._record_acks(origin, (offset,))
        if self.channel.abandoned and not self._inbox.holds_any():
            self.finish()
        elif not self._inbox.unread or monotonic() - self._acks_sent_at > _ACK_LINGER_SECONDS:
            self._send_acks()
        elif first:
            self.channel.call_later(_ACK_LINGER_SECONDS, self._send_acks)
        else:
            return False
        return True

    def ack_many(self, messages: Sequence["DeliveredMessage[Any]"]) -> None:
        """Send a frame of acks for each delivery, which is small and is the cheapest for the daemon."""
        are_messages = all(issubclass(kind, DeliveredMessage) for kind in set(map(type, messages)))
        if not (are_messages and set(map(_stream_of, messages)) <= {self}):
            raise Refused(Code.INVALID, "ack_many takes messages of this subscription; none was acknowledged")
        for origin, run in groupby(messages, _origin_of):
            self._record_acks(origin, list(map(_offset_of, run)))
            self._send_acks()

    def nack(
        self, origin: Origin, offset: int, delay: Duration | None, reason: str | None, dead: bool
    ) -> Steps[None]:
        try:
            yield from self._request_on_message(
                origin, offset, "NACK", delay=duration_text(delay), reason=reason, dead=dead
            )
        finally:
            self._inbox.release(origin, (offset,))

    def postpone(self, origin: Origin, offset: int, delay: Duration) -> Steps[None]:
        """If this is refused, the program still holds the message, and may ack or nack it."""
        yield from self._request_on_message(
            origin, offset, "NACK2", delay=duration_text(delay), postpone=True
        )
        self._inbox.release(origin, (offset,))

    def extend(self, origin: Origin, offset: int, delay: Duration | None) -> Steps[float]:
        reply = yield from self._request_on_message(origin, offset, "EXTEND", delay=duration_text(delay))
        return float(reply.get("timeout") or math.inf) if reply.get("count") else 0.0

    def set_max_in_flight(self, count: int | None) -> Steps[None]:
        yield from self.start()
        self._check_open()
        before, self._max_in_flight = self._max_in_flight, count
        try:
            yield from self.channel.result(self.channel.submit(self.opening(), repeatable=True))
        except Error:
            self._max_in_flight = before
            raise

    def flush(self) -> Steps[bool]:
        self._send_acks()
        since = self._unconfirmed_since
        if frame := self._unconfirmed:
            # Acks may repeat, and a reply to this frame covers those before it.
            yield from self.channel.result(self.channel.submit(frame, repeatable=True))
            if self._unconfirmed is frame:
                self._unconfirmed = None
        return frame is None or since == self._connection

    def confirm_acks(self) -> Steps[None]:
        self.channel.tick()
        if self._finishing:
            yield Wait(lambda: self.channel.closed, self.channel.timeout)
        elif self.channel.ready:
            yield from self.flush()

    def finish(self, reader_error: BaseException | None = None) -> None:
        if self._finishing:
            return
        self._finishing, self._error = True, self._error or Closed("the subscription is closed")
        self._inbox.drop_all_unread()
        if not self.channel.ready:
            self.channel.close()
            return
        self._send_acks()
        # A message that crashes its program must lose an attempt, or it would be redelivered for ever.
        held = self._inbox.held() if isinstance(reader_error, Exception) else []
        if len(held) == 1:
            topic, epoch, offset = held[0]
            self.channel.send(
                self._command(
                    "NACK", topic=topic, epoch=epoch, keys=[offset], reason=type(reader_error).__name__
                )
            )
        # If several are held, any of them may be the cause. So confirm the acks, and disconnect as a killed
        # worker does. The daemon then retries each alone, whereas a NACK of all could make dead letters of
        # the harmless ones too.
        last = {} if len(held) > 1 else self._command("UNSUBSCRIBE")
        self.channel.submit(last, repeatable=False, on_done=lambda _: self.channel.close())

    def lost(self, error: Error | None) -> None:
        self._connection += 1
        self._inbox = Inbox()
        self._unread_bytes = 0
        super().lost(error)
        if self._finishing and not self.channel.closed:
            self.channel.close()

    def release(self) -> None:
        if not self._inbox.holds_any():
            self.finish()

    def _command(self, command: str, **fields: Any) -> Reply:
        return {"command": command, "topic": self._topic, "subscriber": self.subscriber, **fields}

    def _check_open(self) -> None:
        if self._error:
            raise self._error

    def _request_on_message(self, origin: Origin, offset: int, command: str, **fields: Any) -> Steps[Reply]:
        """Send a command about one message, unless its connection is lost and another worker may have it."""
        self._check_open()
        if origin.connection != self._connection:
            return {}
        self._send_acks()
        frame = self._command(command, topic=origin.topic, epoch=origin.epoch, keys=[offset], **fields)
        call = self.channel.submit(frame, repeatable=False)
        try:
            yield Wait(lambda: call.is_done() or origin.connection != self._connection, self.channel.timeout)
        finally:
            self.channel.withdraw(call)
        if call.reply is None and origin.connection == self._connection:
            raise call.error or self.channel.timeout_error(call.on_wire)
        return call.reply or {}

    def _ack_again(self, origin: Origin, offset: int) -> bool:
        """If the message was acked after its connection was lost, ack it again and return True."""
        if (ref := (origin.topic, origin.epoch, offset)) not in self._acked_while_lost:
            return False
        self._acked_while_lost.remove(ref)
        self._acks.setdefault((origin.topic, origin.epoch), []).append(offset)
        self.channel.call_later(0, self._send_acks)
        return True

    def _record_acks(self, origin: Origin, offsets: Sequence[int]) -> None:
        self._check_open()
        topic, epoch = origin.topic, origin.epoch
        redelivered = self._inbox.settle(origin, offsets)
        if origin.connection != self._connection:
            self._acked_while_lost.update(
                (topic, epoch, offset) for offset in offsets if offset not in redelivered
            )
        if not (self._acks or self._unconfirmed) or origin.connection < self._unconfirmed_since:
            self._unconfirmed_since = origin.connection
        self._acks.setdefault((topic, epoch), []).extend(offsets)

    def _send_acks(self) -> None:
        self.channel.timers.pop(self._send_acks, None)
        for (topic, epoch), offsets in self._acks.items():
            frame = {"topic": topic, "subscriber": self.subscriber, "epoch": epoch, "acks": offsets}
            while len(offsets) > ASSURED_ACKS:
                self.channel.send(frame | {"acks": offsets[:ASSURED_ACKS]})
                del offsets[:ASSURED_ACKS]
            self._unconfirmed = frame
            self.channel.send(frame)
            self._acks_sent_at = monotonic()
        self._acks.clear()


class DeliveredMessage(StoredMessage, Generic[D]):
    """This is the base of the blocking and the asyncio `Message`."""

    __slots__ = ("_driver", "_origin", "_server_stream")

    def __init__(self, driver: D, server_stream: Deliveries, delivery: Delivery) -> None:
        self._driver, self._server_stream = driver, server_stream
        self._origin, self._fields = delivery
        self.topic = self._origin.topic

    @property
    def subscriber(self) -> str:
        return self._server_stream.subscriber

    @property
    def epoch(self) -> str:
        return self._origin.epoch
