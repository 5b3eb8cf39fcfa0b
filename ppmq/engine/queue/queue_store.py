"""What a queue stores: its lanes, metadata, timers, dedupe index and counters.

A subscriber's queue and an MQTT session's each have a QueueStore, and nothing else writes those keys.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Protocol

from msgspec import msgpack, structs

from ppmq.engine.core import effort, keys
from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, lowest, mask_of, members, single
from ppmq.engine.core.context import Context
from ppmq.engine.core.durable_timers import DurableTimers, TimerState
from ppmq.engine.log.log import Log
from ppmq.engine.log.record import Record
from ppmq.engine.queue.dedupe.index import DedupeIndex
from ppmq.engine.queue.dedupe.replacement_cache import ReplacementCache
from ppmq.engine.queue.lane import Lane
from ppmq.engine.queue.observer import UNOBSERVED, QueueObserver
from ppmq.engine.queue.queue_state import EXPIRED, QueueState, count_drops
from ppmq.engine.queue.reference import (
    DEAD,
    DELAYED,
    GROUPED,
    WITH_METADATA,
    Reference,
    fresh_lane,
    retry_lane,
)

_TIMER_SLACK_NS = 2_000_000
_READ_AHEAD = 128  # A walk prefetches the metadata of this many positions.

# An old version's position, its lane and whether it has metadata, and then the new version's offset and lane.
Promotion = tuple[int, int, bool, int, int]


class QueueOwner(Protocol):
    """The queue that a QueueStore belongs to."""

    def wake(self) -> None:
        """A message may have become ready."""

    def dropped(self, offsets: Sequence[int], reason: str) -> None:
        """These messages have left the queue without an ack, as expired or for another reason."""

    def is_in_flight(self, offset: int) -> bool: ...


_decode_state = msgpack.Decoder(QueueState).decode
_encode = msgpack.Encoder().encode
_decode_reference = msgpack.Decoder(Reference).decode


class QueueStore:
    """It holds each of its messages in the log, and counts how each one enters and leaves."""

    def __init__(
        self,
        context: Context,
        queue_id: int,
        log: Log,
        owner: QueueOwner,
        observer: QueueObserver = UNOBSERVED,
    ) -> None:
        self._observer = observer
        self._context, self._writes, self.log, self.owner = context, context.writes, log, owner
        self._prefix = prefix = keys.owned(queue_id)
        self._metadata_key = prefix + keys.METADATA
        self.closed = False
        # Once the queue has had groups, this is told the page and mask of messages that have ended or died,
        # and whether they were followers.
        self.on_exit: Callable[[int, int, bool], None] = lambda page, mask, behind: None
        if stored := self._writes.get(prefix + keys.STATE):
            self.state = _decode_state(stored)
        else:
            self.state = QueueState()
            self._writes.put(keys.end(prefix + keys.LANES), b"")
            self.mark_dirty()
        self._timer_state = self.state.timers = self.state.timers or TimerState()
        self.lanes: dict[int, Lane] = {}  # They are kept in order of their numbers.
        for number, count, head in self.state.lanes:
            self.lanes[number] = Lane(context, prefix + keys.LANES + keys.u16(number), count, head)
        self.ready_lanes = [(number, lane) for number, lane in self.lanes.items() if number < DELAYED]
        self._read_ahead = -1
        if self._timer_state.count:
            self.timers.start()

    @staticmethod
    def state_key(queue_id: int) -> bytes:
        """Return the one key that opening a queue reads."""
        return keys.owned(queue_id) + keys.STATE

    @property
    def observer(self) -> QueueObserver:
        return self._observer if self.log.state.has_calls else UNOBSERVED

    # These four are made on first use, because a wide fan-out opens thousands of queues for a moment.

    @cached_property
    def with_metadata(self) -> Lane:
        """This lane lists the positions whose Reference is stored. Each of them is in another lane too."""
        return self.lane(WITH_METADATA)

    @cached_property
    def index(self) -> DedupeIndex:
        return DedupeIndex(self._writes, self._prefix + keys.DEDUPE)

    @cached_property
    def replacements(self) -> ReplacementCache:
        return ReplacementCache()

    @cached_property
    def timers(self) -> DurableTimers:
        prefix, state = self._prefix + keys.TIMERS, self._timer_state
        return DurableTimers(self._context, prefix, state, self._on_due, _TIMER_SLACK_NS, self._metadata_key)

    # These methods only read.

    def lane(self, number: int) -> Lane:
        lane = self.lanes.get(number)
        if lane is None:
            lane = Lane(self._context, self._prefix + keys.LANES + keys.u16(number))
            self.lanes = dict(sorted({**self.lanes, number: lane}.items()))
            self.ready_lanes = [(number, lane) for number, lane in self.lanes.items() if number < DELAYED]
        return lane

    def plain_lanes(self) -> list[tuple[int, Lane]]:
        """Return the lanes that may have plain messages. Followers come first, lest one become a head."""
        followers = [(DELAYED, self.lane(DELAYED))] if self.count(GROUPED) else []
        return followers + self.ready_lanes

    def count(self, number: int) -> int:
        return self.lanes[number].count if number in self.lanes else 0

    def ready_count(self) -> int:
        """Count the messages that are ready or in flight."""
        return sum([lane.count for _, lane in self.ready_lanes])

    def size(self) -> int:
        """Count the messages that MaxQueued bounds, which are all but the dead letters."""
        return self.ready_count() + self.count(DELAYED)

    def is_empty(self) -> bool:
        return not any(lane.count for lane in self.lanes.values())

    def next_timer_ns(self) -> int:
        """Return when a message is next due or expires, or 0 if none will."""
        return self.timers.timer.due_ns if self._timer_state.count else 0

    def metadata(self, position: int) -> Reference:
        return _decode_reference(self._writes.get(self._metadata_key + keys.u64(position)) or b"")

    def metadata_of(self, positions: Sequence[int]) -> Iterator[Reference]:
        stored_keys = [self._metadata_key + keys.u64(position) for position in positions]
        return map(_decode_reference, self._writes.get_many(stored_keys))  # type: ignore[arg-type]

    def reference(self, lane: int, position: int) -> Reference:
        """Return the reference at a position of a lane, and prefetch those that a walk will need next."""
        page, mask = single(position)
        if not (stored := self.with_metadata.page(page)) & mask:
            return Reference.plain(lane, position)
        if (start := position - position % _READ_AHEAD) != self._read_ahead:
            self._read_ahead, near = start, range(start, start + _READ_AHEAD)
            self._writes.prefetch(self._metadata_key + keys.u64(at) for at in near if stored & single(at)[1])
        return self.metadata(position)

    def at(self, position: int, priority: int | None = None) -> Reference | None:
        """Return the reference at this position, if any. Giving its priority saves a look in every lane."""
        page, mask = single(position)
        if self.with_metadata.page(page) & mask:
            return self.metadata(position)
        for number in (
            self.lanes if priority is None else (fresh_lane(priority), retry_lane(priority), DELAYED)
        ):
            if number <= DELAYED and number in self.lanes and self.lanes[number].page(page) & mask:
                return Reference.plain(number, position)
        return None

    def by_key(self, key: str) -> Reference | None:
        entry = self.index.get(key)
        return self.at(*entry) if entry else None

    def by_offset(self, offset: int) -> Reference | None:
        if not self.log.is_queued(offset):
            return None
        record = self.log.record(offset)
        reference = self.by_key(record.key(offset)) if record.deduped else self.at(offset)
        return reference if reference and reference.offset == offset else None

    def walk(self, first_lane: int, last_lane: int, position: int = 0) -> Iterator[Reference]:
        """Yield the references of these lanes, from a position in the first. They may change meanwhile."""
        for number in [number for number in self.lanes if first_lane <= number <= last_lane]:
            position = position if number == first_lane else 0
            while found := self.lanes[number].next_from(position):
                position = (found[0] << PAGE_BITS) + lowest(found[1])
                yield self.reference(number, position)
                position += 1

    # These methods change plain messages, a page at a time.

    def add_plain(self, lane: int, page: int, mask: int) -> None:
        self.lane(lane).add(page, mask)
        self.log.hold(page, mask)
        self.state.enqueued += mask.bit_count()
        self._writes.mark_dirty(self)

    def move_plain(self, lane: int, to_lane: int, page: int, mask: int) -> None:
        self.lanes[lane].remove(page, mask)
        self.lane(to_lane).add(page, mask)
        self._writes.mark_dirty(self)

    def replace_waiting(self, in_place: list[Reference], promoted: list[Promotion], olds: list[int]) -> None:
        """Replace the versions with the offsets `olds`, which wait in fresh lanes and have no timer.

        A new version either takes the old one's position, or is plain in a more urgent lane. The new ones
        share a page. The caller updates the dedupe index.
        """
        prefix, with_metadata, u64 = self._metadata_key, self.with_metadata, keys.u64
        writes: dict[bytes, bytes | None] = {prefix + u64(new.position): _encode(new) for new in in_place}
        with_metadata.include([new.position for new in in_place])
        self.replacements.note(in_place, self.index.table.positions)
        entering: dict[int, int] = defaultdict(int)  # The keys are lanes.
        for position, lane, has_metadata, offset, new_lane in promoted:
            page, bit = position >> PAGE_BITS, BITS[position % PAGE]
            self.lanes[lane].remove(page, bit)
            entering[new_lane] |= BITS[offset % PAGE]
            if has_metadata:
                writes[prefix + u64(position)] = None
                with_metadata.remove(page, bit)
        page = (in_place[0].offset if in_place else promoted[0][3]) >> PAGE_BITS
        for lane, mask in entering.items():
            self.lane(lane).add(page, mask)
        self.log.hold(page, mask_of([new.offset for new in in_place]) + sum(entering.values()))
        self.log.release_all(olds)
        self.observer.left(self.log, olds)
        self.state.enqueued += len(olds)
        self.state.replaced += len(olds)
        self._writes.update(writes)
        self._writes.mark_dirty(self)

    def ack(self, lane: int, page: int, mask: int, references: Collection[Reference] = ()) -> None:
        """End the messages at these positions, of which `references` are those that have metadata.

        The caller removes the keys of deduped messages from the index.
        """
        self.lanes[lane].remove(page, mask)
        self.state.acked += mask.bit_count()
        self._exited(page, mask, False)
        if references:
            stored = mask_of([reference.position for reference in references])
            self.with_metadata.remove(page, stored)
            self._writes.update({self._metadata_key + keys.u64(each.position): None for each in references})
            self.log.release_all([reference.offset for reference in references])
            for reference in references:
                if reference.expires_ns:
                    self.timers.remove(reference.timer_ns(), keys.u64(reference.position))
            mask ^= stored
        self.log.release(page, mask)
        self._writes.mark_dirty(self)

    def drop_plain(self, lane: int, page: int, mask: int, reason: str) -> None:
        offsets = members(mask, page << PAGE_BITS)
        for record, inside in self.log.records_of(offsets):
            if record.deduped:
                self.index.remove(record.keys_of(inside))
                self._context.effort += effort.KEYED_MESSAGE * len(inside)
        self.lanes[lane].remove(page, mask)
        self.log.release(page, mask)
        self._exited(page, mask, lane == DELAYED)
        self.count_drops(offsets, reason)

    def drop_record(self, record: Record, reason: str) -> None:
        """Give up every message of a record, in whatever state it is."""
        page, bit = divmod(record.first, PAGE)
        mask = (1 << record.count) - 1 << bit
        stored = self.with_metadata.page(page) & mask
        for number, lane in self.plain_lanes():
            if plain := lane.page(page) & mask & ~stored:
                self.drop_plain(number, page, plain, reason)
        # Under dedupe a message of the record may have the position of an older one, anywhere in the log.
        others = (
            record.offsets if record.deduped and self.with_metadata.count else members(stored, page * PAGE)
        )
        self._context.effort += effort.KEYED_MESSAGE * len(others)
        for reference in filter(None, map(self.by_offset, others)):
            self.drop(reference, reason)

    # These methods change one message, whether it is plain or not.

    def add(self, reference: Reference) -> None:
        self._insert(reference)
        self.log.hold(*single(reference.offset))
        self.state.enqueued += 1

    def move(self, reference: Reference, **changed: object) -> None:
        self._delete(reference)
        self._insert(moved := structs.replace(reference, **changed))
        if moved.lane == DEAD:
            self._exited(*single(reference.position), reference.behind)
        self.owner.wake()

    def end_delay(self, reference: Reference) -> None:
        lane = (retry_lane if reference.attempts else fresh_lane)(reference.priority)
        self.move(reference, lane=DELAYED if reference.behind else lane, due_ns=0, throttled=False)

    def remove(self, reference: Reference, keep_link: bool = False) -> None:
        """The caller counts how the message ended, and sees to its key in the index and to a kept link."""
        self._delete(reference)
        self.log.release(*single(reference.offset))
        self.observer.left(self.log, (reference.offset,))
        if not keep_link:
            self._exited(*single(reference.position), reference.behind)

    def drop(self, reference: Reference, reason: str) -> None:
        """Give a message up, in whatever state it is."""
        record = self.log.record(reference.offset)
        if record.deduped:
            self.index.remove((record.key(reference.offset),))
        self.remove(reference)
        self.count_drops((reference.offset,), reason)

    def count_drops(self, offsets: Sequence[int], reason: str) -> None:
        count_drops(self.state, len(offsets), reason)
        self._writes.mark_dirty(self)
        self.owner.dropped(offsets, reason)

    def mark_dirty(self) -> None:
        """Whoever changes `state` directly calls this."""
        self._writes.mark_dirty(self)

    def save(self) -> None:
        self.state.lanes.clear()
        for number, lane in self.lanes.items():
            lane.save()
            if lane.count:
                self.state.lanes.append((number, lane.count, lane.head))
        self._writes.put(self._prefix + keys.STATE, _encode(self.state))

    def close(self) -> None:
        """Write nothing more, because the queue is deleted or unloaded."""
        self.closed = True
        if timers := vars(self).pop("timers", None):
            timers.timer.cancel()
        self._writes.unmark(self)

    def _exited(self, page: int, mask: int, behind: bool) -> None:
        if GROUPED in self.lanes:
            self.on_exit(page, mask, behind)

    def _insert(self, reference: Reference) -> None:
        page, mask = single(reference.position)
        self.lane(reference.lane).add(page, mask)
        if reference.has_metadata():
            position = keys.u64(reference.position)
            self.with_metadata.add(page, mask)
            self.replacements.forget(reference.position)
            self._writes.put(self._metadata_key + position, _encode(reference))
            if at_ns := reference.timer_ns():
                self.timers.add(at_ns, position)
        self._writes.mark_dirty(self)

    def _delete(self, reference: Reference) -> None:
        page, mask = single(reference.position)
        self.lanes[reference.lane].remove(page, mask)
        if reference.has_metadata():
            position = keys.u64(reference.position)
            self.with_metadata.remove(page, mask)
            self._writes.put(self._metadata_key + position, None)
            if at_ns := reference.timer_ns():
                self.timers.remove(at_ns, position)
        self._writes.mark_dirty(self)

    def _on_due(self, position: bytes) -> None:
        reference = self.metadata(keys.number(position))
        if 0 < reference.expires_ns <= self._context.wall.now_ns():
            self.drop(reference, EXPIRED)
        elif reference.lane == DEAD:
            self.drop(reference, "dead_ttl")
        else:
            self.end_delay(reference)
