"""Rebuilds a queue from its lanes and metadata, with only the messages that its log still has."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import json, msgpack

from ppmq.backup.salvage.groups import GroupRebuild
from ppmq.backup.salvage.rebuild import Rebuild
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, lowest, members, single, to_bytes
from ppmq.engine.core.durable_timers import TimerState
from ppmq.engine.log.batch import due_ns
from ppmq.engine.log.record import Record
from ppmq.engine.queue.groups import group_id
from ppmq.engine.queue.queue_state import QueueState
from ppmq.engine.queue.reference import DEAD, DELAYED, GROUPED, WITH_METADATA, Reference, fresh_lane
from ppmq.protocol.addresses import matches
from ppmq.protocol.frames import Message

LOST = "lost"  # This is the reason under which a queue counts what the damage has cost it.


class QueueRebuild:
    """This rebuilds one queue. It gets the records from last to first, so a key's newest version wins."""

    def __init__(self, rebuild: Rebuild, queue_id: int, routes: Sequence[str]) -> None:
        self._rebuild, self.id, self.routes, self.prefix = rebuild, queue_id, routes, keys.owned(queue_id)
        state = rebuild.load(self.prefix + keys.STATE, QueueState)
        self.state, self._timers = state or QueueState(), TimerState()
        self.version = rebuild.found.version(self.prefix + keys.STATE) or 0
        # By page and lane, these are the masks of the plain messages that were found.
        self._plain: dict[int, dict[int, int]] = defaultdict(dict)
        self.held: dict[int, int] = defaultdict(int)  # By page, it was found to hold these offsets.
        # By lane and page, these are the masks that go into the backup.
        self.lanes: dict[tuple[int, int], int] = defaultdict(int)
        self._groups = GroupRebuild(rebuild, self.prefix)
        counts = self._read()
        # A queue whose lanes disagree with its counts has lost some of its keys.
        self.is_whole = state is not None and counts == {
            lane: count for lane, count, _ in state.lanes if lane < GROUPED
        }

    def take(self, record: Record, present: int, requeued: int) -> int:
        """Keep what it holds of a record, and add `requeued`. Return the mask of what it then holds."""
        page, kept = record.first >> PAGE_BITS, 0
        if not (self.held.get(page, 0) & present or requeued):
            return 0
        plain = self._plain.get(page, {})
        references = [*self._references(record), *self._requeued(record, requeued)]
        may_have_groups = b'"OrderKey":' in record.stored
        for lane, mask in plain.items():
            if record.deduped or may_have_groups:
                offsets = members(mask & present, page << PAGE_BITS)
                references += (Reference.plain(lane, offset) for offset in offsets)
            else:
                self.lanes[lane, page] |= mask & present
                kept |= mask & present
        for reference in sorted(references, key=lambda reference: -reference.offset):
            bit = single(reference.offset)[1]
            if bit & present & ~kept and self._add(reference, record):
                kept |= bit
        return kept

    def last_held(self) -> int:
        """Return the highest offset that it was found to hold, or 0."""
        return max(
            (page * PAGE + mask.bit_length() - 1 for page, mask in self.held.items() if mask), default=0
        )

    def wanted(self, record: Record, mask: int) -> int:
        """Return those of a record's messages that its routes match."""
        if "#" in self.routes or not self.routes:
            return mask if self.routes else 0
        offsets = members(mask, record.first - record.first % PAGE)
        return sum(
            single(offset)[1]
            for offset in offsets
            if any(matches(route, record.header(offset).route_key) for route in self.routes)
        )

    def finish(self) -> int:
        """Write the lanes and the counts, and return how many messages it has."""
        rebuild, state, lanes = self._rebuild, self.state, dict[int, tuple[int, int, int]]()
        for reference in self._groups.finish():
            self._place(reference)
        for (lane, page), mask in sorted(self.lanes.items()):
            if mask:
                rebuild.put_raw(self.prefix + keys.LANES + keys.u16(lane) + keys.u64(page), to_bytes(mask))
                _, count, head = lanes.get(lane, (lane, 0, page))
                lanes[lane] = lane, count + mask.bit_count(), head
        size = sum(count for lane, count, _ in lanes.values() if lane < WITH_METADATA)
        known = size + state.acked + state.replaced + state.expired + sum(state.drops.values())
        if state.enqueued > known:
            state.drops[LOST] = state.drops.get(LOST, 0) + state.enqueued - known
        state.enqueued = max(state.enqueued, known)
        state.lanes, state.timers, state.buffered = list(lanes.values()), self._timers, None
        # The restored store must not wait for workers to reclaim what they were running.
        state.has_keepers = False
        rebuild.put(self.prefix + keys.STATE, state)
        rebuild.put_raw(keys.end(self.prefix + keys.LANES))
        rebuild.keep(self.prefix + keys.RECEIVING_BACKLOG)
        return size

    def _lane_for(self, lane: int, offset: int) -> int:
        """Return the lane in which to keep a message that was found in this one."""
        return lane

    def _read(self) -> dict[int, int]:
        """Find what it holds, and return how many messages that is in each lane."""
        rebuild, counts, taken = self._rebuild, Counter[int](), defaultdict[int, int](int)
        for _, reference in rebuild.values(self.prefix + keys.METADATA, Reference):
            counts.update((reference.lane, WITH_METADATA))
            reference.lane = self._lane_for(reference.lane, reference.offset)
            name = self.prefix + keys.u64(reference.offset) + keys.u64(reference.position)
            rebuild.scratch.add([(name, msgpack.encode(reference))])
            for masks, number in ((taken, reference.position), (self.held, reference.offset)):
                masks[number >> PAGE_BITS] |= single(number)[1]
        for key, stored in rebuild.items(self.prefix + keys.LANES + keys.u16(WITH_METADATA)):
            taken[keys.number(key)] |= int.from_bytes(stored)
        for key, stored in rebuild.items(self.prefix + keys.LANES):
            lane, page = keys.number(key[:2]), keys.number(key[2:])
            if lane <= DELAYED and len(key) == 10 and len(stored) <= PAGE // 8:
                mask = int.from_bytes(stored) & ~taken[page] & ~self.held[page]
                # Only a group's follower is delayed without metadata. Any other has lost that, and is
                # requeued.
                if lane == DELAYED:
                    grouped = self.prefix + keys.LANES + keys.u16(GROUPED) + key[2:]
                    mask &= int.from_bytes(rebuild.found.get(grouped) or b"")
                counts[lane] += mask.bit_count()
                self.held[page] |= mask
                self._add_plain(lane, page, mask)
        return +counts

    def _add_plain(self, lane: int, page: int, mask: int) -> None:
        self._plain[page][lane] = self._plain[page].get(lane, 0) | mask

    def _references(self, record: Record) -> Iterator[Reference]:
        start, stop = (self.prefix + keys.u64(offset) for offset in (record.first, record.offsets.stop))
        return (
            msgpack.decode(stored, type=Reference) for _, stored in self._rebuild.scratch.items(start, stop)
        )

    def _requeued(self, record: Record, mask: int) -> Iterator[Reference]:
        """Make the messages' references anew, from their own priority and delay."""
        base = record.first - record.first % PAGE
        while mask:
            offset, mask = base + lowest(mask), mask & mask - 1
            fields = json.decode(record.line(offset))
            priority, timing = (
                fields.get("Priority", 0),
                Message(delay=fields.get("Delay"), at=fields.get("At")),
            )
            reference = Reference(offset, offset, priority, fresh_lane(priority))
            if until_ns := due_ns(timing, record.published_ns):
                reference.lane, reference.due_ns = DELAYED, until_ns
            yield reference

    def _add(self, reference: Reference, record: Record) -> bool:
        """Add a message, unless a newer one has its key or its position."""
        rebuild, position = self._rebuild, keys.u64(reference.position)
        page, bit = single(reference.position)
        if (self.lanes.get((WITH_METADATA, page), 0) | self.lanes.get((GROUPED, page), 0)) & bit:
            return False
        # Without an order key it follows nothing, so its position was another message's.
        if reference.behind and not record.order_key(reference.offset):
            return False
        if record.deduped:
            if rebuild.has(entry := self.prefix + keys.DEDUPE + record.key(reference.offset).encode()):
                return False
            rebuild.put_raw(entry, position + keys.u16(reference.priority))
        if reference.lane != DEAD and (group := group_id(record.order_key(reference.offset))):
            self.lanes[GROUPED, page] |= bit
            self._groups.add(reference, group)
        else:
            self._place(reference)
        return True

    def _place(self, reference: Reference) -> None:
        rebuild, position = self._rebuild, keys.u64(reference.position)
        page, bit = single(reference.position)
        self.lanes[reference.lane, page] |= bit
        if reference.has_metadata():
            self.lanes[WITH_METADATA, page] |= bit
            rebuild.put(self.prefix + keys.METADATA + position, reference)
            if at_ns := reference.timer_ns():
                rebuild.add_timer(self.prefix + keys.TIMERS, self._timers, at_ns, position)
