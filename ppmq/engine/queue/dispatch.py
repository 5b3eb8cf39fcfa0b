"""Turns a queue's ready messages into deliveries, for its consumers in turn."""

from typing import TYPE_CHECKING

from msgspec import json

from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, lowest, members, single
from ppmq.engine.core.context import SLICE
from ppmq.engine.log.record import with_fields
from ppmq.engine.queue.in_flight import Consumer, InFlightBatch
from ppmq.engine.queue.lane import Lane
from ppmq.engine.queue.queue_store import EXPIRED

if TYPE_CHECKING:
    from ppmq.engine.queue.queue import Queue

DELIVERY_BYTES = 1 << 20
# While others hold the shared buffer budget, a connection that has taken everything still gets this much.
_SMALL_DELIVERY_BYTES = 64 << 10
_DELIVERIES_A_TURN = 16


class Delivery:
    """One frame in the making."""

    __slots__ = (
        "batches",
        "consumer",
        "during_sync",
        "frame",
        "items",
        "queue",
        "room",
        "size_bytes",
        "skipped",
        "small",
    )

    def __init__(self, queue: "Queue", consumer: Consumer, room: int, small: bool, during_sync: bool) -> None:
        self.queue, self.consumer = queue, consumer
        self.room = room
        self.small = small
        self.during_sync = during_sync  # A commit is under way, so nothing that is stored may change.
        self.batches: list[InFlightBatch] = []
        self.items: list[bytes] = []
        self.frame = b""
        self.size_bytes = 0
        self.skipped = 0  # This many messages were looked at and left out.

    def add(self, sent: InFlightBatch, items: bytes) -> None:
        self.queue.store.lanes[sent.lane].reserve(sent.position >> PAGE_BITS, sent.mask)
        self.queue.in_flight.add(sent)
        self.batches.append(sent)
        self.items.append(items)
        self.room -= len(sent.keys)
        self.size_bytes += len(items)

    def send(self) -> None:
        """The time for an ack runs from this call, however long the commit took."""
        queue = self.queue
        self.consumer.client.sink.send(self.frame)
        now_ns, retry_ns = queue.context.monotonic.now_ns(), queue.topic_settings.ack_retry_ns
        for sent in self.batches:
            sent.sent_ns = now_ns
            if retry_ns:
                queue.set_deadline(sent, now_ns + retry_ns)


class QueueDispatcher:
    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.consumers: dict[Consumer, None] = {}  # The one that was served longest ago comes first.
        # By key, these newer versions wait until the older one is settled.
        self._held_back: dict[str, tuple[Lane, int]] = {}

    def add(self, consumer: Consumer) -> None:
        self.consumers[consumer] = None
        consumer.worker.consumers[self._queue] = consumer
        self._queue.wake()

    def remove(self, consumer: Consumer) -> None:
        del self.consumers[consumer], consumer.worker.consumers[self._queue]
        for lane in self._queue.store.lanes.values():
            lane.forget(consumer)

    def settled(self, consumer: Consumer, keys: list[str]) -> None:
        """The messages with these keys have left flight, so more may be sent."""
        if self._held_back:
            for key in self._held_back.keys() & keys:
                lane, position = self._held_back.pop(key)
                lane.unreserve(*single(position))
        worker = consumer.worker
        if worker.solo_retry_queue and not worker.held:
            first, worker.solo_retry_queue = worker.solo_retry_queue, None
            for queue in (first, *worker.consumers):
                queue.wake()
        self._queue.wake()

    def dispatch(self) -> None:
        """Send deliveries. Every message in the queue must be durable."""
        queue, count = self._queue, 0
        progress = queue.may_deliver()
        while progress and self._has_waiting():
            if queue.subscriber.socket:
                queue.services.dial(queue.subscriber)
            progress = False
            for consumer in list(self.consumers):
                if delivery := self._build(consumer):
                    delivery.send()
                    progress, count = True, count + 1
                    if not self._has_waiting():
                        return
            # A worker with several queues gets one delivery from each in turn.
            if progress and (
                count >= _DELIVERIES_A_TURN or any(len(c.worker.consumers) > 1 for c in self.consumers)
            ):
                queue.wake()
                return

    def build_during_sync(self) -> Delivery | None:
        """Build the next delivery while a commit is under way. The caller sends it once that has ended."""
        queue, delivery = self._queue, None
        if queue.may_deliver():
            for consumer in self.consumers:
                if delivery := self._build(consumer, during_sync=True):
                    break
        if self._has_waiting():
            queue.wake()
        return delivery

    def _has_waiting(self) -> bool:
        for _, lane in self._queue.store.ready_lanes:  # noqa: SIM110  # A loop is quicker than any().
            if lane.count > lane.reserved_count:
                return True
        return False

    def _room(self, consumer: Consumer) -> int:
        subscriber = self._queue.subscriber
        window, asked = subscriber.max_in_flight, consumer.options.max_in_flight
        if asked is not None:
            window = min(asked, window or asked)
        if window is None:
            return 0 if consumer.held else subscriber.batch_size
        return min(subscriber.batch_size, window - consumer.held)

    def _build(self, consumer: Consumer, during_sync: bool = False) -> Delivery | None:
        """Put messages in flight. The caller sends them."""
        queue, sink, room = self._queue, consumer.client.sink, self._room(consumer)
        if room <= 0 or consumer.worker.solo_retry_queue:
            return None
        if (small := not sink.has_room()) and not sink.is_clear():
            return None
        delivery = Delivery(queue, consumer, room, small, during_sync)
        reader = consumer if consumer.restricted else None
        for number, lane in queue.store.ready_lanes:
            while delivery.room and (found := lane.next_waiting(reader)):
                self._fill(delivery, number, lane, *found)
                if delivery.size_bytes >= DELIVERY_BYTES:
                    delivery.room = 0
                elif delivery.skipped >= SLICE:
                    delivery.room = 0
                    queue.wake()
        if not delivery.items:
            return None
        head = {"topic": queue.topic_settings.name, "subscriber": queue.subscriber.name}
        if consumer.options.epochs:
            head["epoch"] = queue.log.state.epoch
        consumer.worker.deliveries += 1
        self.consumers[consumer] = self.consumers.pop(consumer)
        delivery.frame = b'%b,"messages":[%b]}\n' % (json.encode(head)[:-1], b",".join(delivery.items))
        return delivery

    def _fill(self, delivery: Delivery, number: int, lane: Lane, page: int, waiting: int) -> None:
        """Add the lane's next messages: all that are plain and in one record, or else a single one."""
        queue, consumer, first_bit = self._queue, delivery.consumer, waiting & -waiting
        base = page << PAGE_BITS
        if with_metadata := queue.store.with_metadata.page(page) & waiting:
            waiting &= (with_metadata & -with_metadata) - 1
        if not waiting or consumer.restricted or delivery.small:
            self._fill_one(delivery, number, lane, base + lowest(first_bit))
            return
        record = queue.log.record(base + lowest(waiting))
        waiting &= (1 << (record.first + record.count - base)) - 1
        offsets = members(waiting, base)[: delivery.room]
        keys = record.keys_of(offsets)
        if queue.in_flight.has_key_conflict(keys, record.deduped):
            while keys[-1] not in queue.in_flight.by_key:
                keys.pop()
            for offset in offsets[: len(keys)]:
                self._fill_one(delivery, number, lane, offset)
            return
        waiting &= (2 << offsets[-1] % PAGE) - 1
        sent = InFlightBatch(consumer, number, offsets[0], waiting, offsets, keys, record.deduped, False)
        delivery.add(sent, record.json_items(offsets))

    def _fill_one(self, delivery: Delivery, number: int, lane: Lane, position: int) -> None:
        queue, consumer = self._queue, delivery.consumer
        worker, reference = consumer.worker, queue.store.reference(number, position)
        offset, record = reference.offset, queue.log.record(reference.offset)
        key = record.key(offset)
        if reference.expires_ns and delivery.during_sync:  # It might expire before the commit ends.
            delivery.room = 0
        elif 0 < reference.expires_ns <= queue.context.wall.now_ns():
            queue.store.drop(reference, EXPIRED)
        elif consumer.restricted and not queue.may_receive(consumer.client.access, offset):
            lane.skip_for(consumer, position)
        elif key in queue.in_flight.by_key:
            if earlier := self._held_back.get(key):
                earlier[0].unreserve(*single(earlier[1]))
            lane.reserve(*single(position))
            self._held_back[key] = (lane, position)
        elif delivery.small and delivery.size_bytes + len(record.line(offset)) > _SMALL_DELIVERY_BYTES:
            delivery.room = 0
        elif reference.possible_poison and worker.held:
            worker.solo_retry_queue, delivery.room = queue, 0
        else:
            line = record.line(offset)
            if reference.attempts:
                line = with_fields(line, Attempt=reference.attempts + 1)
            mask, stored = single(position)[1], reference.has_metadata()
            sent = InFlightBatch(consumer, number, position, mask, [offset], [key], record.deduped, stored)
            delivery.add(sent, line)
            if reference.possible_poison:
                worker.solo_retry_queue, delivery.room = queue, 0
            return
        delivery.skipped += 1
