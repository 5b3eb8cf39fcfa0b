"""A session's queue. It has a lane for each QoS, served as one in publish order, and one for those in flight.

It has the same QueueStore as a subscriber's queue. Unlike that, it also stores what is in flight, so that a
message keeps its packet id over a restart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import compress, groupby
from operator import attrgetter

from msgspec import Struct, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import (
    PAGE,
    PAGE_BITS,
    lowest,
    lowest_bits,
    mask_of,
    members,
    paged,
    single,
    spans,
)
from ppmq.engine.core.context import SLICE, Context
from ppmq.engine.mqtt_sessions.session import MqttSink, SessionMessage, packet_bytes
from ppmq.engine.mqtt_sessions.session_log import SessionLog
from ppmq.engine.queue.queue_state import EXPIRED
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.engine.queue.reference import DELAYED, Reference, fresh_lane, retry_lane

IN_FLIGHT_LANE = retry_lane(0)
_LANES = tuple(fresh_lane(2 - qos) for qos in range(3))  # The index is the QoS.
_LAST_PACKET_ID = 0xFFFF
_RELEASED = 2  # This entry of a window has QoS 2 and no message, and stands for a PUBREL.

_name_of, _expires_ns_of = attrgetter("name"), attrgetter("expires_ns")

MayRead = Callable[[str], bool]


class Window(Struct, array_like=True):
    # This maps each packet id to 4 * offset + QoS, in the order of sending. The offset is 0 once the message
    # is released.
    in_flight: dict[int, int] = {}
    expiring: dict[int, int] = {}  # By packet id, this has expires_ns. At QoS 2 nothing expires once sent.
    last_id: int = 0


class ReassignableMessage(Struct):
    """A message that another member of its shared subscription may have instead."""

    message: SessionMessage
    qos: int
    reference: Reference


class SessionQueue:
    def __init__(
        self, context: Context, queue_id: int, log: SessionLog, client_id: str, wake: Callable[[], None]
    ) -> None:
        self._writes, self._now_ns = context.writes, context.wall.now_ns
        self._log, self._client_id, self._wake = log, client_id, wake
        self._window_key = keys.owned(queue_id) + keys.WINDOW
        self.store = QueueStore(context, queue_id, log.log, self)

    @cached_property
    def window(self) -> Window:
        stored = self._writes.get(self._window_key)
        return msgpack.decode(stored, type=Window) if stored else Window()

    def in_flight(self) -> int:
        return self.store.count(IN_FLIGHT_LANE)

    def waiting(self) -> int:
        return sum(map(self.store.count, _LANES))

    def size_bytes(self) -> int:
        return self.store.state.size_bytes

    def is_released(self, packet_id: int) -> bool:
        return self.window.in_flight[packet_id] == _RELEASED

    def save(self) -> None:
        self._writes.put(self._window_key, msgpack.encode(self.window))

    def unload(self) -> None:
        with self._writes.lazy:  # Whatever made the parts dirty has asked for the sync that it needs.
            for part in (self, self.store):
                if part in self._writes.dirty:
                    part.save()
        self.close()

    def close(self) -> None:
        self.store.close()
        self._writes.unmark(self)
        # The store refers back to its owner. A wide fan-out closes thousands of queues before the garbage
        # collector runs, so that cycle is broken here.
        del self.store

    # These are the methods of a QueueOwner.

    def wake(self) -> None:
        self._wake()

    def dropped(self, offsets: Sequence[int], reason: str) -> None:
        self._uncount(offsets)
        self._log.count_drops(self._client_id, offsets, reason)

    def is_in_flight(self, offset: int) -> bool:
        """The store knows what is in flight by its lane, so a scan need not leave anything out."""
        return False

    # Messages enter the queue by these methods.

    def add(self, qos: int, first: int, mask: int) -> None:
        """Take messages that were just appended, and neither wait nor expire. Bit 0 is the offset `first`."""
        self._log.count(enqueued=mask.bit_count())
        for page, part in paged(first, mask):
            self.store.add_plain(_LANES[qos], page, part)
            self.store.state.size_bytes += sum(self._log.sizes(members(part, page << PAGE_BITS)))

    def add_timed(self, qos: int, offset: int, due_ns: int, expires_ns: int) -> None:
        self._log.count(enqueued=1)
        lane = DELAYED if due_ns else _LANES[qos]
        self.store.add(Reference(offset, offset, 2 - qos, lane, due_ns, expires_ns))
        self.store.state.size_bytes += self._log.sizes((offset,))[0]

    def evict(self, limit: int, most: int) -> None:
        """Drop at most this many messages to come down to the limit, in the order of `WhenFull: drop`."""
        now_ns, store = self._now_ns(), self.store
        limit = max(limit, store.size() - most)
        for packet_id, expires_ns in list(self.window.expiring.items()):
            if expires_ns <= now_ns and store.size() > limit:
                self._release([packet_id], EXPIRED)
        store.timers.fire_due(now_ns)
        while (excess := store.size() - limit) > 0:
            if run := self._next_run((0,)) or self._next_run((1, 2)):
                qos, page, mask = run
                self._end(_LANES[qos], page, self._make_plain(page, lowest_bits(mask, excess)), "queue_full")
            elif reference := next(store.walk(DELAYED, DELAYED), None):
                store.drop(reference, "queue_full")
            else:
                return

    def evict_bytes(self, limit_bytes: int, first: int, added_bytes: int) -> None:
        """Come down to the limit, now that this many bytes were added from the offset `first` on.

        A message that is too large for an empty queue goes alone. Otherwise the order is that of `evict`.
        Each step frees about twice what it added at most, so a lowered limit acts gradually.
        """
        store, log = self.store, self._log
        target_bytes = max(limit_bytes, self.size_bytes() - 2 * added_bytes)
        for lane in (*_LANES, DELAYED) if added_bytes > limit_bytes else ():
            position = first
            while found := store.lane(lane).next_from(position):
                offsets = members(found[1], found[0] << PAGE_BITS)
                for offset in compress(offsets, [size > limit_bytes for size in log.sizes(offsets)]):
                    store.drop(store.reference(lane, offset), "queue_full")
                position = offsets[-1] + 1
        store.timers.fire_due(self._now_ns())
        start = log.state.sized_from  # What was queued before bytes were counted is never dropped for them.
        while (excess_bytes := self.size_bytes() - target_bytes) > 0:
            if run := self._next_run((0,), start) or self._next_run((1, 2), start):
                qos, page, mask = run
                mask = lowest_bits(mask, log.count_to_free(members(mask, page << PAGE_BITS), excess_bytes))
                self._end(_LANES[qos], page, self._make_plain(page, mask), "queue_full")
            elif reference := next(store.walk(DELAYED, DELAYED, start), None):
                store.drop(reference, "queue_full")
            else:
                return

    # Messages are sent by these methods.

    def send_again(self, packet_id: int, sink: MqttSink, may_read: MayRead) -> int:
        """Resend what is in flight under this id. Return the size of the message, if one went."""
        in_flight = self.window.in_flight
        offset, qos = divmod(in_flight[packet_id], 4)
        if offset:
            messages = self._log.read([offset])
            if not may_read(messages[0].name):
                self._release([packet_id], "denied")
            elif sink.deliver(messages, qos, [packet_id], True):
                self._release([packet_id], "too_large")
            else:
                return packet_bytes(messages)
        if qos == 2:
            sink.release(packet_id)
        else:
            del in_flight[packet_id]
            self._writes.mark_dirty(self)
        return 0

    def send_next(self, sink: MqttSink, may_read: MayRead, persistent: bool) -> int | None:
        """Send the oldest messages, from one record. Return their size, or None if none may go."""
        run = self._next_run((0, 1, 2))
        if run is None or (room := sink.window - len(self.window.in_flight) if run[0] else PAGE) <= 0:
            return None
        qos, page, mask = run
        # A kill must not undo the sending if the session outlasts the kill, or if the message could then go
        # to another member of its shared subscription at QoS 2.
        lazy = self._writes.lazy if qos else self._writes.deferred
        with nullcontext() if persistent or qos == 2 else lazy:
            return self._send(sink, may_read, qos, page, lowest_bits(mask, room))

    def _send(self, sink: MqttSink, may_read: MayRead, qos: int, page: int, mask: int) -> int:
        offsets = members(mask, page << PAGE_BITS)
        messages = self._log.read(offsets)
        offsets, lane = offsets[: len(messages)], _LANES[qos]
        mask &= (2 << offsets[-1] % PAGE) - 1
        if (timed := self.store.with_metadata.page(page) & mask) and self._make_plain(page, timed) != timed:
            return 0
        if denied := {name for name in set(map(_name_of, messages)) if not may_read(name)}:
            lost = (offset for offset, m in zip(offsets, messages, strict=True) if m.name in denied)
            self._end(lane, page, mask_of(lost), "denied")
            return 0
        packet_ids = self._new_ids(len(messages)) if qos else range(len(messages))
        if too_large := set(sink.deliver(messages, qos, packet_ids, False)):
            lost_mask = mask_of(offsets[index] for index in too_large)
            self._end(lane, page, lost_mask, "too_large")
            mask ^= lost_mask
        if mask and qos:
            in_flight, expiring = self.window.in_flight, self.window.expiring
            in_flight.update(zip(packet_ids, [4 * offset + qos for offset in offsets], strict=True))
            if qos == 1 and any(map(_expires_ns_of, messages)):
                expiring |= {
                    id: m.expires_ns for id, m in zip(packet_ids, messages, strict=True) if m.expires_ns
                }
            for index in too_large:
                del in_flight[packet_ids[index]]
                expiring.pop(packet_ids[index], None)
            self._writes.mark_dirty(self)
            self.store.move_plain(lane, IN_FLIGHT_LANE, page, mask)
        else:
            self._end(lane, page, mask, None)
        return packet_bytes(messages)

    # Messages leave flight by these methods.

    def acknowledge(self, packet_ids: Iterable[int], qos: int, refused: bool) -> list[int]:
        """Settle these packets, by PUBACK or by a PUBREC that refuses. Return those that were in flight."""
        in_flight = self.window.in_flight
        known = [packet_id for packet_id in set(packet_ids) if in_flight.get(packet_id, 0) & 3 == qos]
        self._release(known, "refused" if refused else None)
        for packet_id in known:
            del in_flight[packet_id]
        return known

    def receive(self, packet_id: int) -> bool:
        """The client has the message, so only its PUBREL remains. Say whether the id is in use."""
        in_flight = self.window.in_flight
        if in_flight.get(packet_id, 0) & 3 != 2:
            return False
        self._release([packet_id], None)
        in_flight[packet_id] = in_flight.pop(packet_id)  # PUBRELs keep the order of their PUBRECs.
        return True

    def complete(self, packet_id: int) -> bool:
        if self.window.in_flight.get(packet_id) != _RELEASED:
            return False
        del self.window.in_flight[packet_id]
        self._writes.mark_dirty(self)
        return True

    def reassignable(self) -> Iterator[list[ReassignableMessage]]:
        """Yield what other members of shared subscriptions may have instead, from one record at a time.

        That is nothing at QoS 0, and nothing that was sent at QoS 2, because the client may have that.
        """
        store = self.store
        begun = {entry >> 2 for entry in self.window.in_flight.values() if entry & 3 == 2}
        for lane in (DELAYED, IN_FLIGHT_LANE, _LANES[1], _LANES[2]):
            position = 0
            while found := store.lane(lane).next_from(position):
                offsets = members(found[1], found[0] << PAGE_BITS)[:SLICE]
                some = []
                for offset, message in zip(offsets, self._log.read(offsets), strict=False):
                    position = offset + 1
                    if message.for_filter and not message.is_replayed() and offset not in begun:
                        reference = store.reference(lane, offset)
                        if qos := 1 if lane == IN_FLIGHT_LANE else 2 - reference.priority:
                            some.append(ReassignableMessage(message, qos, reference))
                yield some

    def _release(self, packet_ids: list[int], reason: str | None) -> None:
        """End the messages that are in flight under these ids. The ids stay taken."""
        in_flight, expiring = self.window.in_flight, self.window.expiring
        entries = [in_flight[packet_id] for packet_id in packet_ids]
        in_flight.update(zip(packet_ids, [entry & 3 for entry in entries], strict=True))
        offsets = sorted([entry >> 2 for entry in entries if entry > 3])
        for packet_id in expiring.keys() & packet_ids if expiring else ():
            del expiring[packet_id]
        is_run = offsets and offsets[-1] - offsets[0] == len(offsets) - 1
        pages = groupby(offsets, lambda offset: offset >> PAGE_BITS)
        for page, mask in spans(offsets[0], len(offsets)) if is_run else ((n, mask_of(o)) for n, o in pages):
            self._end(IN_FLIGHT_LANE, page, mask, reason)
        self._writes.mark_dirty(self)

    def _end(self, lane: int, page: int, mask: int, reason: str | None) -> None:
        """Drop plain messages for a reason, or without one, count them as acknowledged."""
        if mask and reason:
            self.store.drop_plain(lane, page, mask, reason)
        elif mask:
            self.store.ack(lane, page, mask)
            self._uncount(members(mask, page << PAGE_BITS))
            self._log.count(acked=mask.bit_count())

    def _uncount(self, offsets: Sequence[int]) -> None:
        """These messages have just left the queue."""
        state = self.store.state
        state.size_bytes = state.size_bytes - self._log.counted_bytes(offsets) if self.store.size() else 0

    def _next_run(self, levels: tuple[int, ...], start: int = 0) -> tuple[int, int, int] | None:
        """Find the oldest waiting message at these QoS levels, and those that follow it at the same one.

        Return their QoS, page and mask. Those before the offset `start` are passed over.
        """
        lanes = self.store.lanes
        heads = sorted(
            ((found[0] << PAGE_BITS) + lowest(found[1]), qos, *found)
            for qos in levels
            if (lane := lanes.get(_LANES[qos])) is not None
            and (found := lane.next_from(start) if start > 1 else lane.next_waiting())
        )
        if not heads:
            return None
        _, qos, page, mask = heads[0]
        if len(heads) > 1 and heads[1][2] == page:
            mask &= (1 << heads[1][0] % PAGE) - 1
        return qos, page, mask

    def _make_plain(self, page: int, mask: int) -> int:
        """Take the timers off waiting messages. Return their mask, less those that had expired."""
        store, now_ns = self.store, self._now_ns()
        for offset in members(store.with_metadata.page(page) & mask, page << PAGE_BITS):
            reference = store.metadata(offset)
            if reference.expires_ns <= now_ns:
                store.drop(reference, EXPIRED)
                mask ^= single(offset)[1]
            else:
                store.move(reference, expires_ns=0)
        return mask

    def _new_ids(self, count: int) -> Sequence[int]:
        window = self.window
        run = range(window.last_id + 1, window.last_id + 1 + count)
        if run[-1] <= _LAST_PACKET_ID and window.in_flight.keys().isdisjoint(run):
            window.last_id = run[-1]
            return run
        found: list[int] = []
        while len(found) < count:
            window.last_id = window.last_id % _LAST_PACKET_ID + 1
            if window.last_id not in window.in_flight:
                found.append(window.last_id)
        return found
