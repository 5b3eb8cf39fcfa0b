"""Turns a queue's ready messages into deliveries, for its consumers in turn."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import json

from ppmq.engine.core import effort
from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, lowest, members, single
from ppmq.engine.core.context import SLICE
from ppmq.engine.log.record import RECORD_BYTES, Record, by_record, items_with, keys_in, with_fields
from ppmq.engine.queue.in_flight import Consumer, InFlightBatch, Worker
from ppmq.engine.queue.lane import Lane
from ppmq.engine.queue.queue_state import EXPIRED
from ppmq.engine.queue.reference import Reference

if TYPE_CHECKING:
    from ppmq.engine.queue.queue import Queue

DELIVERY_BYTES = 1 << 20
# While others hold the shared buffer budget, a connection that has taken everything still gets this much.
_SMALL_DELIVERY_BYTES = 64 << 10
# A batch in flight takes no further record once it has read this much.
_BATCH_RECORDS_BYTES = 3 * RECORD_BYTES
_DELIVERIES_A_TURN = 16
_UNSENT_BYTES_A_UNIT = 50  # No buffer's budget sees what waits for a commit, so the turn's effort bounds it.


def _offer_to_blocked(worker: "Worker[Queue]") -> None:
    """The queue that has waited longest for the worker goes first."""
    blocked, worker.blocked = worker.blocked, {}
    for queue, waiting in blocked.items():
        queue.dispatcher.offer(waiting)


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
        self.queue.store.lanes[sent.lane].reserve(sent.page, sent.mask)
        self.queue.in_flight.add(sent)
        self.queue.context.effort += effort.KEYED_MESSAGE * (1 + len(sent.references)) + len(sent.keys)
        self.batches.append(sent)
        self.items.append(items)
        self.room -= len(sent.keys)
        self.size_bytes += len(items)

    def send_after_commit(self) -> None:
        """Count it against the queue's rates. It leaves once that count is durable."""
        context = self.queue.context
        self.queue.rates.count(self.batches)
        context.unsent.append(self.send)
        context.effort += effort.DELIVERY + self.size_bytes // _UNSENT_BYTES_A_UNIT

    def send(self) -> None:
        """The time for an ack runs from this call, however long the commit took."""
        queue = self.queue
        self.consumer.client.sink.send(self.frame)
        queue.context.effort += effort.DELIVERY + self.size_bytes // effort.BYTES_A_UNIT
        if queue.rates.are_set:
            queue.rates.sent()
        now_ns, retry_ns = queue.context.monotonic.now_ns(), queue.topic_settings.ack_retry_ns
        for sent in self.batches:
            sent.sent_ns = now_ns
            if retry_ns:
                queue.retries.set_deadline(sent, now_ns + retry_ns)


class QueueDispatcher:
    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.consumers: dict[Consumer, None] = {}
        # These may have room, and the one that was served longest ago comes first. A consumer without room
        # is left out until it settles something or its connection is woken, so that it costs nothing.
        self.available: OrderedDict[Consumer, None] = OrderedDict()
        # By key, these newer versions wait until the older one is settled.
        self._held_back: dict[str, tuple[Lane, int]] = {}
        self._large_offset = 0  # This message fits in no small delivery, so it is not loaded again for one.

    def add(self, consumer: Consumer) -> None:
        self.consumers[consumer] = None
        consumer.worker.consumers[self._queue] = consumer
        self.offer(consumer)

    def offer(self, consumer: Consumer) -> None:
        """The consumer may have room again."""
        if consumer in self.consumers:
            self.available[consumer] = None
        self._queue.wake()

    def remove(self, consumer: Consumer) -> None:
        del self.consumers[consumer], consumer.worker.consumers[self._queue]
        self.available.pop(consumer, None)
        consumer.worker.blocked.pop(self._queue, None)
        if consumer.timer:
            consumer.timer.cancel()
        for lane in self._queue.store.lanes.values():
            lane.forget(consumer)

    def settled(self, consumer: Consumer, keys: list[str]) -> None:
        """The messages with these keys have left flight, so more may be sent."""
        if self._held_back:
            for key in self._held_back.keys() & keys:
                lane, position = self._held_back.pop(key)
                lane.unreserve(*single(position))
        if self._queue.groups.superseded:
            self._queue.groups.settled(keys)
        if self._queue.kept.superseded_keys:
            self._queue.kept.settled(keys)
        worker = consumer.worker
        if worker.solo_retry_queue and not worker.held:
            first, worker.solo_retry_queue = worker.solo_retry_queue, None
            first.wake()
            _offer_to_blocked(worker)
        elif worker.blocked and consumer.options.shares_window:
            _offer_to_blocked(worker)
        self.offer(consumer)

    def dispatch(self) -> None:
        """Send deliveries. Every message in the queue must be durable."""
        queue, count, is_rated = self._queue, 0, self._queue.rates.are_set
        progress = queue.may_deliver()
        while progress and self._has_waiting():
            if queue.subscriber.socket:
                queue.services.dial(queue.subscriber)
            progress = has_other_queues = False
            for _ in range(len(self.available)):
                if is_rated and not queue.rates.room(1):
                    return
                consumer = next(iter(self.available))
                if delivery := self._build(consumer):
                    delivery.send_after_commit() if is_rated else delivery.send()
                    progress, count = True, count + 1
                    has_other_queues |= len(consumer.worker.consumers) > 1
                    if not self._has_waiting():
                        return
                if queue.context.is_spent():
                    queue.wake()
                    return
            # A worker with several queues gets one delivery from each in turn.
            if progress and (count >= _DELIVERIES_A_TURN or has_other_queues):
                queue.wake()
                return

    def build_during_sync(self) -> Delivery | None:
        """Build the next delivery while a commit is under way. The caller sends it once that has ended."""
        queue, delivery = self._queue, None
        if self.available and queue.may_deliver() and not queue.rates.are_set and self._has_waiting():
            delivery = self._build(next(iter(self.available)), during_sync=True)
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
            if self._queue.rates.are_set:  # Jobs that were read ahead could begin in a burst.
                asked = min(asked, consumer.options.concurrency or asked)
            if consumer.options.shares_window:
                others = (each for each in consumer.worker.consumers.values() if each is not consumer)
                asked = max(0, asked - sum(each.held for each in others if each.options.shares_window))
            window = min(asked, window or asked)
        if window is None:
            return 0 if consumer.held else subscriber.batch_size
        return min(subscriber.batch_size, window - consumer.held)

    def _build(self, consumer: Consumer, during_sync: bool = False) -> Delivery | None:
        """Put messages in flight, and send the consumer to the back of the line. The caller sends them."""
        queue, sink, room = self._queue, consumer.client.sink, self._room(consumer)
        if room <= 0:
            del self.available[consumer]
            if consumer.options.shares_window:
                consumer.worker.blocked[queue] = consumer
            return None
        if consumer.worker.solo_retry_queue or ((small := not sink.has_room()) and not sink.is_clear()):
            del self.available[consumer]
            consumer.worker.blocked[queue] = consumer
            return None
        self.available.move_to_end(consumer)
        if small:
            consumer.worker.blocked[queue] = consumer
        room = queue.rates.room(room) if queue.rates.are_set else room
        delivery = Delivery(queue, consumer, room, small, during_sync)
        reader = consumer if consumer.restricted else None
        for number, lane in queue.store.ready_lanes:
            while delivery.room and (found := lane.next_waiting(reader)):
                self._fill(delivery, number, lane, *found)
                if delivery.size_bytes >= DELIVERY_BYTES:
                    delivery.room = 0
                elif delivery.skipped >= SLICE or (delivery.skipped and queue.context.is_spent()):
                    delivery.room = 0
                    queue.wake()
        if not delivery.items:
            return None
        head = {"topic": queue.topic_settings.name, "subscriber": queue.subscriber.name}
        if consumer.options.epochs:
            head["epoch"] = queue.log.state.epoch
        consumer.worker.deliveries += 1
        delivery.frame = b'%b,"messages":[%b]}\n' % (json.encode(head)[:-1], b",".join(delivery.items))
        return delivery

    def _fill(self, delivery: Delivery, number: int, lane: Lane, page: int, waiting: int) -> None:
        """Add the lane's next messages of this page, as far as a few records hold the plain ones."""
        queue, consumer, base = self._queue, delivery.consumer, page << PAGE_BITS
        if consumer.restricted or delivery.small:
            self._fill_one(delivery, number, lane, base + lowest(waiting))
            return
        stored = queue.store.with_metadata.page(page) & waiting
        if records := self._next_records(base, waiting, waiting ^ stored, delivery.room):
            waiting &= (1 << records[-1].first + records[-1].count - base) - 1
        positions = members(waiting, base)[: delivery.room]
        waiting &= (2 << positions[-1] % PAGE) - 1
        if queue.rates.key_rate and (throttled := queue.rates.throttle(number, page, waiting)):
            delivery.skipped += throttled.bit_count()
            if not (waiting := waiting ^ throttled):
                return
            positions = members(waiting, base)
        if not (stored := stored & waiting):
            keys: list[str] = []
            pieces = []
            for record, inside in by_record(records, positions):
                keys += record.keys_of(inside)
                pieces.append(record.json_items(inside))
            sent = InFlightBatch(consumer, number, page, waiting, positions, keys, records[0].deduped, {})
            items = b",".join(pieces)
        elif mixed := self._with_metadata(delivery, number, waiting, positions, stored, records):
            sent, items = mixed
        else:
            self._fill_one(delivery, number, lane, positions[0])
            return
        if not queue.in_flight.has_key_conflict(sent.keys, sent.deduped):
            delivery.add(sent, items)
            return
        while sent.keys[-1] not in queue.in_flight.by_key:
            sent.keys.pop()
        for position in positions[: len(sent.keys)]:
            self._fill_one(delivery, number, lane, position)

    def _next_records(self, base: int, waiting: int, plain: int, room: int) -> list[Record]:
        """Load the records that the next `room` waiting messages need, while they are alike and small."""
        records: list[Record] = []
        size_bytes, log = 0, self._queue.log
        while plain and size_bytes < _BATCH_RECORDS_BYTES:
            before = BITS[bit := lowest(plain)] - 1
            if records and (waiting & before).bit_count() >= room:
                break
            record = log.record(base + bit)
            if records and record.deduped != records[0].deduped:
                break
            records.append(record)
            size_bytes, stop = size_bytes + len(record.stored), record.first + record.count - base
            plain = plain >> stop << stop
        if len(records) > 1:  # Even a cached record takes work, and each may have a single message.
            self._queue.context.effort += effort.KEYED_MESSAGE * (len(records) - 1)
        return records

    def _with_metadata(
        self,
        delivery: Delivery,
        number: int,
        mask: int,
        positions: Sequence[int],
        stored: int,
        records: list[Record],
    ) -> tuple[InFlightBatch, bytes] | None:
        """Gather the messages of the mask that precede the first one that needs a look of its own."""
        store, page, size_bytes = self._queue.store, positions[0] >> PAGE_BITS, delivery.size_bytes
        deduped, now_ns = records[0].deduped if records else None, self._queue.context.wall.now_ns()
        offsets = list(positions)
        lines: dict[int, bytes] = {}  # The keys are indexes of `positions`.
        references: dict[int, Reference] = {}
        for reference in store.metadata_of(members(stored, page << PAGE_BITS)):
            line, is_deduped = self._line(reference)
            may_expire = reference.expires_ns and (delivery.during_sync or reference.expires_ns <= now_ns)
            is_alike = deduped is None or deduped == is_deduped
            index = bisect_left(positions, position := reference.position)
            if reference.possible_poison or may_expire or not is_alike or size_bytes >= DELIVERY_BYTES:
                mask &= BITS[position % PAGE] - 1
                positions, offsets = positions[:index], offsets[:index]
                break
            lines[index], offsets[index], references[reference.offset] = line, reference.offset, reference
            deduped, size_bytes = is_deduped, size_bytes + len(line)
        if not mask:
            return None
        items, consumer = items_with(records, positions, lines), delivery.consumer
        keys = keys_in(items)
        return InFlightBatch(consumer, number, page, mask, offsets, keys, bool(deduped), references), items

    def _line(self, reference: Reference) -> tuple[bytes, bool]:
        """Return the message as it is delivered, and whether its key is in the dedupe index."""
        line, deduped = reference.line, True
        if line is None:
            record = self._queue.log.record(reference.offset)
            line, deduped = record.line(reference.offset), record.deduped
        return with_fields(line, Attempt=reference.attempts + 1) if reference.attempts else line, deduped

    def _fill_one(self, delivery: Delivery, number: int, lane: Lane, position: int) -> None:
        queue, consumer = self._queue, delivery.consumer
        worker, reference = consumer.worker, queue.store.reference(number, position)
        if delivery.small and reference.offset == self._large_offset:
            delivery.room = 0
            return
        offset, record = reference.offset, queue.log.record(reference.offset)
        key, (page, mask) = record.key(offset), single(position)
        queue.context.effort += effort.KEYED_MESSAGE
        if reference.expires_ns and delivery.during_sync:  # It might expire before the commit ends.
            delivery.room = 0
        elif 0 < reference.expires_ns <= queue.context.wall.now_ns():
            queue.store.drop(reference, EXPIRED)
        elif consumer.restricted and not queue.may_receive(consumer.client.access, offset):
            lane.skip_for(consumer, position)
        elif key in queue.in_flight.by_key:
            if earlier := self._held_back.get(key):
                earlier[0].unreserve(*single(earlier[1]))
            lane.reserve(page, mask)
            self._held_back[key] = (lane, position)
        elif delivery.small and record.count == 1 and len(record.stored) > _SMALL_DELIVERY_BYTES:
            self._large_offset, delivery.room = offset, 0
        elif delivery.small and delivery.size_bytes + len(record.line(offset)) > _SMALL_DELIVERY_BYTES:
            delivery.room = 0
        elif queue.rates.key_rate and queue.rates.throttle(number, page, mask):
            pass
        elif reference.possible_poison and worker.held:
            worker.solo_retry_queue, delivery.room = queue, 0
        else:
            references = {offset: reference} if reference.has_metadata() else {}
            sent = InFlightBatch(consumer, number, page, mask, [offset], [key], record.deduped, references)
            delivery.add(sent, self._line(reference)[0])
            if reference.possible_poison:
                worker.solo_retry_queue, delivery.room = queue, 0
            return
        delivery.skipped += 1
