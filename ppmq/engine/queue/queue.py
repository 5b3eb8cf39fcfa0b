"""A subscriber's queue on one topic: the rules by which messages enter it, are acked, and are retried."""

from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec import Struct

from ppmq.config.settings import SubscriberSettings, TopicSettings
from ppmq.engine.core.access import Access, address
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, lowest, mask_of, spans
from ppmq.engine.core.context import Context
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.log.batch import DELAY, EXPIRES, PRIORITY, Batch, delay_ns, expires_ns
from ppmq.engine.log.log import Log
from ppmq.engine.queue.dedupe import CountingBloomFilter
from ppmq.engine.queue.dispatch import QueueDispatcher
from ppmq.engine.queue.in_flight import Consumer, InFlightBatch, InFlightTable
from ppmq.engine.queue.queue_store import (
    DEAD,
    DELAYED,
    EXPIRED,
    QueueStore,
    Reference,
    fresh_lane,
    retry_lane,
)
from ppmq.protocol.addresses import matches
from ppmq.protocol.frames import NEVER, Ack, Message

_TIMEOUT_SLACK_NS = 10_000_000
_ORDERING_FIELDS = PRIORITY | DELAY | EXPIRES  # With one of these, a message needs a look of its own.

# It is told the topic, the subscriber, the reason and the offsets.
DropListener = Callable[[str, str, str, Sequence[int]], None]


class QueueServices(Struct, frozen=True):
    """What all subscribers' queues share."""

    context: Context
    key_filter: CountingBloomFilter
    dial: Callable[[SubscriberSettings], None]
    on_drop: DropListener


class Queue:
    def __init__(
        self,
        services: QueueServices,
        queue_id: int,
        log: Log,
        topic_settings: TopicSettings,
        subscriber: SubscriberSettings,
    ) -> None:
        self.services, self.context = services, services.context
        self.id = queue_id
        self.log = log
        self.topic_settings = topic_settings
        self.subscriber = subscriber
        self.routes: tuple[str, ...] = ()
        self.orphaned = False
        self.receiving_backlog = False  # It delivers nothing while the holding queue hands it messages.
        self.store = QueueStore(self.context, queue_id, log, self)
        self.in_flight = InFlightTable()
        self.dispatcher = QueueDispatcher(self)
        self._ack_timer = Timer(self.context.monotonic, self._time_out)

    def wants(self, route_key: str | None) -> bool:
        return "#" in self.routes or any(matches(route, route_key or "") for route in self.routes)

    def may_receive(self, access: Access, offset: int) -> bool:
        route_key = self.log.record(offset).header(offset).route_key
        return access.may_receive(address(self.topic_settings.name, route_key))

    @property
    def paused(self) -> bool:
        return self.store.state.paused

    def may_deliver(self) -> bool:
        return not (self.store.closed or self.store.state.paused or self.receiving_backlog)

    def pause(self, paused: bool) -> None:
        """A paused queue delivers nothing more. Publishes, acks and timers go on."""
        self.store.state.paused = paused
        self.store.mark_dirty()
        self.wake()

    def close(self) -> None:
        self.store.close()
        self._ack_timer.cancel()
        self.context.dispatchers.pop(self.dispatcher, None)

    # These are the methods of a QueueOwner.

    def wake(self) -> None:
        self.context.dispatchers[self.dispatcher] = None

    def dropped(self, offsets: Sequence[int], reason: str) -> None:
        if by_offset := self.in_flight.by_offset:
            for offset in by_offset.keys() & offsets:
                self._remove_in_flight(by_offset[offset], (offset,))
        self.services.on_drop(self.topic_settings.name, self.subscriber.name, reason, offsets)

    def is_in_flight(self, offset: int) -> bool:
        return offset in self.in_flight.by_offset

    # Messages enter the queue by these methods.

    def enqueue(self, batch: Batch, first: int) -> None:
        """Take what is routed here, of a batch that the log has just appended from this offset on."""
        settings, store, count = self.topic_settings, self.store, len(batch.messages)
        limit = settings.max_queued if settings.when_full == "drop" else None
        if limit and store.size() + count <= limit:
            limit = None
        one_by_one = limit or self.subscriber.delay_ns
        if "#" in self.routes and not (one_by_one or settings.dedupe or batch.fields & _ORDERING_FIELDS):
            for page, mask in spans(first, count):
                store.add_plain(fresh_lane(0), page, mask)
        else:
            now_ns = self.context.wall.now_ns()
            wanted = [(o, m) for o, m in enumerate(batch.messages, first) if self.wants(m.route_key)]
            if settings.dedupe:
                if store.is_empty():
                    store.index.use_filter(self.services.key_filter)
                store.index.prefetch(message.key for _, message in wanted if message.key)
            if not one_by_one:
                self._enqueue_by_page(wanted, now_ns)
            else:
                for offset, message in wanted:
                    before = store.size() if limit else 0
                    self._enqueue_one(offset, message, now_ns)
                    if limit and store.size() > max(limit, before):
                        self._make_room(max(limit, before), now_ns)
        self.context.dispatchers[self.dispatcher] = None

    def _enqueue_by_page(self, messages: list[tuple[int, Message]], now_ns: int) -> None:
        """Messages that need no metadata and replace nothing enter their lanes together."""
        add_key, dedupe, expire = self.store.index.add, self.topic_settings.dedupe, self.topic_settings.expire
        masks: dict[int, int] = {}  # The keys are priorities.
        base = -PAGE
        for offset, message in messages:
            priority = message.priority
            if offset - base >= PAGE:
                self._add_masks(base, masks)
                base = offset - offset % PAGE
            timed = message.delay or (expire and message.expires and message.expires != NEVER)
            if timed or (dedupe and not add_key(message.key or "", offset, priority)):
                self._add_masks(base, masks)
                self._enqueue_one(offset, message, now_ns)
            else:
                masks[priority] = masks.get(priority, 0) | 1 << offset - base
        self._add_masks(base, masks)

    def _add_masks(self, base: int, masks: dict[int, int]) -> None:
        while masks:
            priority, mask = masks.popitem()
            self.store.add_plain(fresh_lane(priority), base >> PAGE_BITS, mask)

    def _enqueue_one(self, offset: int, message: Message, now_ns: int) -> None:
        priority, store, key = message.priority, self.store, self.topic_settings.dedupe and message.key
        new = Reference(offset, offset, priority, fresh_lane(priority))
        if wait_ns := delay_ns(message.delay) if message.delay else self.subscriber.delay_ns:
            new.lane, new.due_ns = DELAYED, now_ns + wait_ns
        if self.topic_settings.expire and message.expires:
            new.expires_ns = expires_ns(message.expires)
        if key and not store.index.add(key, offset, priority):
            if old := store.by_key(key):
                self._replace(old, new, now_ns)
            store.index.update(key, new.position, new.priority)
        if 0 < new.expires_ns <= now_ns:
            if key:
                store.index.remove((key,))
            store.state.enqueued += 1
            store.count_drops((offset,), EXPIRED)
        else:
            store.add(new)

    def _replace(self, old: Reference, new: Reference, now_ns: int) -> None:
        """End the old version of a key, and give the new one what it inherits."""
        self.store.remove(old)
        if 0 < old.expires_ns <= now_ns:
            self.store.count_drops((old.offset,), EXPIRED)
            return
        self.store.state.replaced += 1
        if sent := self.in_flight.by_offset.get(old.offset):
            self.in_flight.superseded.add(old.offset)
            sent.mask = 0
            if old.expires_ns:  # Its timer is gone, but it must still free its slot when it expires.
                at_ns = self.context.monotonic.now_ns() + old.expires_ns - now_ns
                self.set_deadline(sent, min(at_ns, sent.deadline_ns or at_ns))
        elif old.lane != DEAD:
            if new.priority >= old.priority:
                new.position, new.priority = old.position, old.priority
            new.due_ns = min(old.due_ns, new.due_ns)
            if new.due_ns:
                new.lane = DELAYED
            elif new.position == old.position and old.lane != DELAYED:
                new.lane = old.lane
            else:
                new.lane = fresh_lane(new.priority)

    def _make_room(self, limit: int, now_ns: int) -> None:
        """Drop what has expired, or else the oldest waiting message of the least urgent priority."""
        store = self.store
        store.timers.fire_due(now_ns)
        if store.size() <= limit:
            return
        candidates = [reference for reference in [next(store.walk(DELAYED, DELAYED), None)] if reference]
        for number, lane in reversed(store.ready_lanes):
            if found := lane.next_waiting():
                candidates.append(store.reference(number, (found[0] << PAGE_BITS) + lowest(found[1])))
        if candidates:
            store.drop(max(candidates, key=lambda found: (found.priority, -found.position)), "queue_full")

    # Messages leave flight by these methods.

    def ack(self, acks: list[Ack], access: Access, consumer: Consumer | None) -> None:
        """Settle what the acks name, as far as a client with these rights may. Every ack comes this way.

        `consumer` is the client's own place in this queue, if it has subscribed to it.
        """
        store, rest = self.store, acks
        if consumer or access.receives_all(self.topic_settings.name):
            whole, rest = self.in_flight.remove_whole(acks, consumer)
            for sent in whole:
                if sent.deduped:
                    store.index.remove(sent.keys)
                store.ack_plain(sent.lane, sent.position >> PAGE_BITS, sent.mask)
                self.dispatcher.settled(sent.consumer, sent.keys)
        for sent, offsets in self.find_in_flight(rest, access).items() if rest else ():
            if consumer and sent.consumer is not consumer:
                # In another worker's batch only an Offset counts, because a Key may mean an older version.
                offsets.intersection_update(rest)
            if offsets:
                self._ack_part(sent, offsets)
        self.log.reclaim_if_behind()

    def find_in_flight(self, keys: list[Ack], access: Access) -> dict[InFlightBatch, set[int]]:
        """Find the messages with these keys that were sent to this user, or that could have been."""
        found = self.in_flight.find(keys)
        if access.receives_all(self.topic_settings.name):
            return found

        def is_allowed(sent: InFlightBatch, offset: int) -> bool:
            if sent.consumer.client.access.user == access.user:
                return True
            return offset not in self.in_flight.superseded and self.may_receive(access, offset)

        allowed = {sent: {o for o in offsets if is_allowed(sent, o)} for sent, offsets in found.items()}
        return {sent: offsets for sent, offsets in allowed.items() if offsets}

    def requeue(self, sent: InFlightBatch) -> None:
        """Make the messages ready again, at the cost of no attempt."""
        for reference in self._take_back(sent, list(sent.unsettled)):
            self.store.move(reference, lane=retry_lane(reference.priority))

    def fail(
        self,
        sent: InFlightBatch,
        offsets: Collection[int],
        reason: str,
        wait_ns: int | None = None,
        dead: bool = False,
    ) -> None:
        """End the attempt of messages that are known to have failed."""
        for reference in self._take_back(sent, offsets):
            last = reference.attempts + 1 >= (self.topic_settings.max_attempts or float("inf"))
            self._retry(reference, reason, wait_ns, dead or last, possible_poison=False)

    def fail_lost(self, sent: InFlightBatch, reason: str, alone: bool) -> None:
        """End the attempt of what a lost or silent worker held. Only a lone message can be to blame."""
        limit = self.topic_settings.max_attempts
        for reference in self._take_back(sent, list(sent.unsettled)):
            dead = alone and limit is not None and reference.attempts + 1 >= limit
            self._retry(reference, reason, None, dead, possible_poison=limit is not None)

    def set_deadline(self, sent: InFlightBatch, deadline_ns: int) -> None:
        sent.deadline_ns = deadline_ns
        if deadline_ns:
            self._ack_timer.fire_by(deadline_ns)

    def extend(self, sent: InFlightBatch, offsets: Collection[int], deadline_ns: int) -> None:
        if len(offsets) < len(sent.unsettled):
            part = sorted(offsets)
            keys, whole = self.in_flight.remove(sent, part), sent
            sent = InFlightBatch(whole.consumer, whole.lane, part[0], 0, part, keys, whole.deduped, False)
            sent.delivery, sent.sent_ns = whole.delivery, whole.sent_ns
            self.in_flight.add(sent)
        self.set_deadline(sent, deadline_ns)

    def detach(self, consumer: Consumer) -> None:
        """Remove a consumer. Whatever it still holds returns at the cost of no attempt."""
        for sent in list(consumer.in_flight):
            self.requeue(sent)
        self.dispatcher.remove(consumer)

    def redrive(self, reference: Reference) -> None:
        lane = fresh_lane(reference.priority)
        self.store.move(reference, lane=lane, due_ns=0, attempts=0, possible_poison=False, reason=None)

    def _ack_part(self, sent: InFlightBatch, offsets: set[int]) -> None:
        store, live = self.store, offsets - self.in_flight.superseded
        # On disk a superseded message counts as replaced already, which its ack now undoes.
        store.state.replaced -= len(offsets) - len(live)
        store.state.acked += len(offsets) - len(live)
        store.mark_dirty()
        if sent.deduped:
            store.index.remove(map(sent.unsettled.__getitem__, live))
        if live and sent.has_metadata:
            store.remove(store.metadata(sent.position))
            store.state.acked += 1
        elif live:
            store.ack_plain(sent.lane, sent.position >> PAGE_BITS, mask_of(live))
        self._remove_in_flight(sent, offsets)

    def _time_out(self) -> None:
        now_ns = self.context.monotonic.now_ns()
        for consumer in list(self.dispatcher.consumers):
            alone = consumer.worker.held == 1
            for sent in list(consumer.in_flight):
                if sent.deadline_ns > now_ns:
                    self._ack_timer.fire_by(max(sent.deadline_ns, now_ns + _TIMEOUT_SLACK_NS))
                elif sent.deadline_ns:
                    self.fail_lost(sent, "no ack in time", alone)

    def _retry(
        self, reference: Reference, reason: str, wait_ns: int | None, dead: bool, possible_poison: bool
    ) -> None:
        if dead:
            lane, wait_ns = DEAD, self.topic_settings.dead_ttl_ns
        else:
            delays = self.topic_settings.retry_delays_ns or (0,)
            wait_ns = delays[min(reference.attempts, len(delays) - 1)] if wait_ns is None else wait_ns
            lane = DELAYED if wait_ns else retry_lane(reference.priority)
        self.store.move(
            reference,
            lane=lane,
            due_ns=self.context.wall.now_ns() + wait_ns if wait_ns else 0,
            attempts=reference.attempts + 1,
            possible_poison=possible_poison,
            reason=reason,
        )

    def _take_back(self, sent: InFlightBatch, offsets: Collection[int]) -> list[Reference]:
        """Take messages out of flight, and return those that no newer version has replaced."""
        live = [offset for offset in offsets if offset not in self.in_flight.superseded]
        self._remove_in_flight(sent, offsets)
        return [self.store.reference(sent.lane, sent.position_of(offset)) for offset in live]

    def _remove_in_flight(self, sent: InFlightBatch, offsets: Iterable[int]) -> None:
        if self.in_flight.superseded:
            self.in_flight.superseded.difference_update(offsets)
        self.dispatcher.settled(sent.consumer, self.in_flight.remove(sent, offsets))
