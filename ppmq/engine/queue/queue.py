"""A subscriber's queue on one topic: how messages enter it, and how acks end them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from ppmq.config.settings import SubscriberSettings, TopicSettings
from ppmq.engine.core import effort
from ppmq.engine.core.access import Access, address
from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, mask_of, masks_by_value, members, spans
from ppmq.engine.core.context import Context
from ppmq.engine.core.ttl_store import TtlStore
from ppmq.engine.log.batch import (
    DELAY,
    EXPIRES,
    ORDER_KEY,
    PRIORITY,
    Appended,
    due_ns,
    expires_ns,
    key_of,
    priority_of,
)
from ppmq.engine.log.log import Log
from ppmq.engine.queue.dedupe.index_buffer import IndexBudget, IndexBuffer
from ppmq.engine.queue.dedupe.key_table import Repeat
from ppmq.engine.queue.dedupe.replacer import Replacer
from ppmq.engine.queue.dispatch import QueueDispatcher
from ppmq.engine.queue.groups import Groups, group_id
from ppmq.engine.queue.in_flight import Consumer, InFlightBatch, InFlightTable
from ppmq.engine.queue.kept_jobs import KeptJobs
from ppmq.engine.queue.observer import QueueObserver
from ppmq.engine.queue.overflow import drop_excess
from ppmq.engine.queue.queue_state import EXPIRED
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.engine.queue.rates import Rates
from ppmq.engine.queue.recent_losses import RecentLosses
from ppmq.engine.queue.reference import DELAYED, Reference, fresh_lane
from ppmq.engine.queue.retries import Retries
from ppmq.protocol.addresses import matches
from ppmq.protocol.frames import Ack, Message

# It is told the topic, the subscriber, the reason and the offsets.
DropListener = Callable[[str, str, str, Sequence[int]], None]


class QueueServices(Struct, frozen=True):
    """What all subscribers' queues share."""

    context: Context
    index_budget: IndexBudget
    ttl_store: TtlStore
    dial: Callable[[SubscriberSettings], None]
    on_drop: DropListener
    observer: QueueObserver


def content_effort(messages: list[Message], fields: int, deduped: bool) -> int:
    """Estimate what many priorities and long keys add to the `enqueue_effort` of each queue."""
    cost = 0
    if fields & PRIORITY:  # Each priority has a lane, with pages of its own.
        cost = effort.QUEUE_PAGE * (len(set(map(priority_of, messages))) - 1)
    if deduped:
        key_bytes = len("".join(filter(None, map(key_of, messages))).encode())
        cost += max(0, key_bytes - effort.USUAL_KEY_BYTES * len(messages)) // effort.KEY_BYTES_A_UNIT
    return cost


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
        self.on_drop: Callable[[], None] | None = None
        self.store = QueueStore(self.context, queue_id, log, self, services.observer)
        self._index_buffer = IndexBuffer(self.context, self.store, services.index_budget)
        self.dispatcher = QueueDispatcher(self)
        self.in_flight = InFlightTable(self.dispatcher.settled)
        self.losses = RecentLosses(self.context, self.store.state)
        self.retries = Retries(self.context, self.store, self.in_flight, self.losses, self._current_settings)
        self.groups = Groups(self.context, queue_id, self.store)
        self.rates = Rates(self.context, services.ttl_store, queue_id, self.store, self.groups)
        self.kept = KeptJobs(self.context, queue_id, self.store, self.in_flight, self.retries, self.groups)
        self.kept.load()
        self.groups.end_unkept()

    def wants(self, route_key: str | None) -> bool:
        return "#" in self.routes or any(matches(route, route_key or "") for route in self.routes)

    def may_receive(self, access: Access, offset: int) -> bool:
        route_key = self.log.record(offset).header(offset).route_key
        return access.may_receive(address(self.topic_settings.name, route_key))

    @property
    def paused(self) -> bool:
        return self.store.state.paused

    def may_deliver(self) -> bool:
        store = self.store
        return not (store.closed or store.state.paused or self.receiving_backlog or self.kept.holds_queue)

    def pause(self, paused: bool) -> None:
        """A paused queue delivers nothing more. Publishes, acks and timers go on."""
        self.store.state.paused = paused
        self.store.mark_dirty()
        self.wake()

    def detach(self, consumer: Consumer) -> None:
        """Remove a consumer. Whatever it still holds returns at the cost of no attempt."""
        for sent in list(consumer.in_flight):
            self.retries.take_back(sent, None)
        self.dispatcher.remove(consumer)
        self.kept.update(consumer, None)

    def redrive(self, reference: Reference) -> None:
        self.store.observer.redriven(self.topic_settings.name, self.log, reference.offset)
        new = structs.replace(reference, lane=fresh_lane(reference.priority))
        if order_key := self.log.record(reference.offset).order_key(reference.offset):
            self.groups.join(new, group_id(order_key))
        afresh = {"due_ns": 0, "attempts": 0, "possible_poison": False, "reason": None, "detail": None}
        self.store.move(reference, lane=new.lane, behind=new.behind, **afresh)

    def close(self) -> None:
        self.store.observer.left(self.log, None)
        self.store.close()
        self._index_buffer.clear()
        self.rates.timer.cancel()
        self.kept.close()
        self.context.dispatchers.pop(self.dispatcher, None)

    def _current_settings(self) -> TopicSettings:
        return self.topic_settings

    # These are the methods of a QueueOwner.

    def wake(self) -> None:
        self.context.dispatchers[self.dispatcher] = None

    def dropped(self, offsets: Sequence[int], reason: str) -> None:
        if by_offset := self.in_flight.by_offset:
            for offset in by_offset.keys() & offsets:
                self.in_flight.remove(by_offset[offset], (offset,))
        self.store.observer.left(self.log, offsets)
        self.losses.note_drops(len(offsets), reason)
        self.services.on_drop(self.topic_settings.name, self.subscriber.name, reason, offsets)
        if self.on_drop:
            self.on_drop()

    def is_in_flight(self, offset: int) -> bool:
        return offset in self.in_flight.by_offset

    # Messages enter the queue by these methods.

    def enqueue_effort(self, count: int, fields: int, deduped: bool) -> int:
        """Estimate what it costs to enqueue this many messages, which have these fields."""
        limit = self._drop_limit(count) if self.topic_settings.max_queued else 0
        if self._needs_one_by_one(fields, deduped, limit):
            each = effort.TIMED_MESSAGE
        elif deduped:
            each = effort.KEYED_MESSAGE
        else:
            each = effort.ORDERED_MESSAGE * bool(fields & PRIORITY)
        if fields & ORDER_KEY or (deduped and self.groups.exist()):
            each += effort.GROUPED_MESSAGE + effort.KEYED_MESSAGE * bool(fields & PRIORITY)
        if "#" not in self.routes:
            each += effort.ORDERED_MESSAGE * (1 + len(self.routes))
        pages = (1 + count // PAGE) * (4 if limit else 1)
        return effort.QUEUE_PAGE * pages + each * count

    def is_enqueue_repeatable(self, fields: int, deduped: bool) -> bool:
        """Say whether a restart would enqueue messages with these fields as `enqueue` does now.

        It knows only their record's time, from which a delay would count. It does not know since when a queue
        is an orphan or has Expire, or what was in flight. So it would forget that a worker keeps a replaced
        job, and give the new version the old one's place in its group.
        """
        if self.orphaned or fields & DELAY or self.subscriber.delay_ns:
            return False
        if fields & EXPIRES and not self.topic_settings.expire:
            return False
        if not deduped:
            return True
        has_in_flight = any(lane.reserved_count for _, lane in self.store.ready_lanes)
        return not (self.kept.has_keepers() or (has_in_flight and fields & ORDER_KEY))

    def enqueue(self, new: Appended) -> None:
        """Take what is routed here, of messages that the log has appended."""
        store, count = self.store, len(new.messages)
        limit = self._drop_limit(count) if self.topic_settings.max_queued else 0
        if new.deduped:  # A holding queue, which has no name, is loaded in the midst of a turn.
            self._index_buffer.expect(new, may_buffer=new.few_queues and bool(self.subscriber.name))
        if self._needs_one_by_one(new.fields, new.deduped, limit):
            for offset, message in zip(*self._wanted(new.first, new.messages, new.deduped), strict=True):
                allowed = limit and max(limit, store.size())
                self._enqueue_one(offset, message, new)
                if allowed:
                    drop_excess(store, allowed, new.published_ns)
        else:
            allowed = limit and max(limit, store.size())  # A limit that was lowered acts gradually.
            for page, mask in spans(new.first, count):
                may_differ = new.fields & ORDER_KEY or (new.fields & PRIORITY and count > 1)
                if new.deduped or may_differ or "#" not in self.routes:
                    self._enqueue_page(page, new)
                else:
                    store.add_plain(fresh_lane(new.messages[0].priority), page, mask)
            if allowed:
                drop_excess(store, allowed, new.published_ns)
        self.context.dispatchers[self.dispatcher] = None

    def _drop_limit(self, count: int) -> int:
        """Return MaxQueued if this many more messages would pass it and cause drops, or else 0."""
        limit = self.topic_settings.max_queued
        is_near = limit and self.topic_settings.when_full == "drop" and self.store.size() + count > limit
        return limit if limit and is_near else 0

    def _needs_one_by_one(self, fields: int, deduped: bool, drop_limit: int) -> bool:
        """Say whether the messages need metadata, or whether what is dropped depends on their order."""
        if fields & DELAY or self.subscriber.delay_ns or (fields & EXPIRES and self.topic_settings.expire):
            return True
        if not drop_limit:
            return False
        return bool(
            deduped or fields & ORDER_KEY or self.store.with_metadata.count or self.store.count(DELAYED)
        )

    def _wanted(
        self, first: int, messages: list[Message], deduped: bool
    ) -> tuple[Sequence[int], list[Message]]:
        """Return the offsets of the messages that are routed here, and those messages."""
        offsets: Sequence[int] = range(first, first + len(messages))
        if "#" not in self.routes:
            routed = set(filter(self.wants, {message.route_key for message in messages}))
            offsets = [offset for offset, m in enumerate(messages, first) if m.route_key in routed]
            messages = [messages[offset - first] for offset in offsets]
        if deduped:
            self.store.index.prefetch(messages)
        return offsets, messages

    def _enqueue_page(self, page: int, new: Appended) -> None:
        """Messages that replace nothing enter their lanes together."""
        base, store = page << PAGE_BITS, self.store
        first = max(base, new.first)
        inside = new.messages[first - new.first : base + PAGE - new.first]
        offsets, messages = self._wanted(first, inside, new.deduped)
        repeats = store.index.add_all(offsets, messages) if new.deduped else []
        if not (repeats and (new.fields & ORDER_KEY or self.groups.exist())):
            self._add_new(page, offsets, messages, new.fields, repeats)
            if repeats:
                self._replacer().replace_all(repeats, new.published_ns, new.few_queues)
            return
        start = 0
        self.context.effort += effort.TIMED_MESSAGE * len(repeats)
        for offset, message, _ in repeats:  # It may join a group, so those before it must have joined.
            if start < (stop := bisect_left(offsets, offset)):
                self._add_new(page, offsets[start:stop], messages[start:stop], new.fields)
            self._enqueue_one(offset, message, new)
            start = stop + 1
        self._add_new(page, offsets[start:], messages[start:], new.fields)

    def _add_new(
        self,
        page: int,
        offsets: Sequence[int],
        messages: list[Message],
        fields: int,
        but: Sequence[Repeat] = (),
    ) -> None:
        """Add messages of one page to their lanes and groups, but for some repeats that have no group."""
        base, masks = page << PAGE_BITS, defaultdict[int, int](int)  # The keys are priorities.
        priorities = [message.priority for message in messages]
        if isinstance(offsets, range) and len(offsets) > 8 * (1 + max(priorities, default=0)):
            masks.update(masks_by_value(bytes(priorities), offsets[0]))  # With so few, this is quicker.
        else:
            for offset, priority in zip(offsets, priorities, strict=True):
                masks[priority] |= BITS[offset - base]
        for offset, message, _ in but:
            masks[message.priority] ^= BITS[offset - base]
        followers = self.groups.join_all(offsets, messages) if fields & ORDER_KEY else 0
        for priority, mask in masks.items():
            if behind := mask & followers:
                self._add_followers(priority, page, behind)
            if mask := mask ^ behind:
                self.store.add_plain(fresh_lane(priority), page, mask)

    def _add_followers(self, priority: int, page: int, mask: int) -> None:
        if not priority:
            self.store.add_plain(DELAYED, page, mask)
            return
        for offset in members(mask, page << PAGE_BITS):
            self.store.add(Reference(offset, offset, priority, DELAYED, behind=True))

    def _enqueue_one(self, offset: int, message: Message, new: Appended) -> None:
        store, key, now_ns = self.store, new.deduped and message.key, new.published_ns
        reference = Reference(offset, offset, message.priority, fresh_lane(message.priority))
        if until_ns := due_ns(message, now_ns, self.subscriber.delay_ns):
            reference.lane, reference.due_ns = DELAYED, until_ns
        if self.topic_settings.expire and message.expires:
            reference.expires_ns = expires_ns(message.expires)
        group = group_id(message.order_key) if message.order_key else b""
        if key and (repeats := store.index.add_all((offset,), (message,))):
            old = store.at(*repeats[0][2])
            if old and self._replacer().replace(old, reference, now_ns, new.few_queues, group):
                group = b""  # It has the old one's place in its group.
            store.index.update({key: (reference.position, reference.priority)})
        if 0 < reference.expires_ns <= now_ns:
            if key:
                store.index.remove((key,))
            store.state.enqueued += 1
            store.count_drops((offset,), EXPIRED)
        else:
            if group:
                self.groups.join(reference, group)
            store.add(reference)

    def _replacer(self) -> Replacer:
        return Replacer(self.context, self.store, self.in_flight, self.retries, self.groups, self.kept)

    # Acks end messages by these methods.

    def ack(self, acks: list[Ack], access: Access, consumer: Consumer | None) -> None:
        """Settle what the acks name, as far as a client with these rights may. Every ack comes this way.

        `consumer` is the client's own place in this queue, if it has subscribed to it.
        """
        store, rest = self.store, acks
        if consumer or access.receives_all(self.topic_settings.name):
            whole, rest = self.in_flight.remove_whole(acks, consumer)
            for sent in whole:
                if sent.deduped:
                    store.index.remove_at(sent.page, sent.mask, sent.keys)
                store.ack(sent.lane, sent.page, sent.mask, sent.references.values())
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

    def _ack_part(self, sent: InFlightBatch, offsets: set[int]) -> None:
        store, live = self.store, offsets - self.in_flight.superseded
        # On disk a superseded message counts as replaced already, which its ack now undoes.
        store.state.replaced -= len(offsets) - len(live)
        store.state.acked += len(offsets) - len(live)
        store.mark_dirty()
        if live:
            references = [sent.references[offset] for offset in live if offset in sent.references]
            mask = mask_of([*(live - sent.references.keys()), *(each.position for each in references)])
            if sent.deduped:
                store.index.remove_at(sent.page, mask, map(sent.unsettled.__getitem__, live))
            store.ack(sent.lane, sent.page, mask, references)
        self.in_flight.remove(sent, offsets)
