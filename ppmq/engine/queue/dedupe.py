"""How the newer version of a key replaces the older one in a queue."""

from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS
from ppmq.engine.core.context import Context
from ppmq.engine.queue.in_flight import InFlightTable
from ppmq.engine.queue.queue_store import DEAD, DELAYED, EXPIRED, QueueStore, Reference, fresh_lane
from ppmq.engine.queue.retries import Retries
from ppmq.protocol.frames import Message

# A version that takes an older position lies far from its neighbours' records. Up to this size its metadata
# has a copy of it, so that delivering it need not read a whole record.
_COPIED_BYTES = 1 << 10


class Replacer:
    def __init__(
        self, context: Context, store: QueueStore, in_flight: InFlightTable, retries: Retries
    ) -> None:
        self._context, self._store, self._in_flight, self._retries = context, store, in_flight, retries

    def replace_all(
        self, repeats: list[tuple[int, Message, tuple[int, int]]], now_ns: int, copy_lines: bool
    ) -> None:
        """Enqueue what `DedupeIndex.add_all` has returned for one page. None of it may wait or expire."""
        store, moved = self._store, dict[str, tuple[int, int]]()
        in_place: dict[int, Reference] = {}  # The keys are positions.
        for offset, message, entry in repeats:
            key, priority = message.key or "", message.priority
            position, old_priority = moved.get(key, entry)
            if position in in_place:
                store.replace_in_place(self._with_lines(in_place, copy_lines))
                in_place.clear()
            lane = store.lanes.get(fresh_lane(old_priority))
            page, bit = position >> PAGE_BITS, BITS[position % PAGE]
            if lane and lane.waiting(page) & bit and not store.with_metadata.page(page) & bit:
                # This is the usual case, in which the older version is plain and waits.
                if priority >= old_priority:
                    in_place[position] = Reference(position, offset, old_priority, fresh_lane(old_priority))
                    continue
                store.replace_plain(fresh_lane(old_priority), page, bit)
                store.add_plain(fresh_lane(priority), offset >> PAGE_BITS, BITS[offset % PAGE])
                moved[key] = offset, priority
            else:
                new = Reference(offset, offset, priority, fresh_lane(priority))
                if old := store.at(position, old_priority):
                    self.replace(old, new, now_ns, copy_lines)
                store.add(new)
                moved[key] = new.position, new.priority
        store.replace_in_place(self._with_lines(in_place, copy_lines))
        for key, entry in moved.items():
            store.index.update(key, *entry)

    def replace(self, old: Reference, new: Reference, now_ns: int, copy_line: bool) -> None:
        """End the old version of a key, and give the new one what it inherits."""
        store = self._store
        is_reserved = not store.lanes[old.lane].waiting(old.position >> PAGE_BITS) & BITS[old.position % PAGE]
        store.remove(old)
        if 0 < old.expires_ns <= now_ns:
            store.count_drops((old.offset,), EXPIRED)
            return
        store.state.replaced += 1
        if is_reserved and (sent := self._in_flight.by_offset.get(old.offset)):
            self._in_flight.superseded.add(old.offset)
            sent.mask = 0
            if old.expires_ns:  # Its timer is gone, but it must still free its slot when it expires.
                at_ns = self._context.monotonic.now_ns() + old.expires_ns - self._context.wall.now_ns()
                self._retries.set_deadline(sent, min(at_ns, sent.deadline_ns or at_ns))
        elif old.lane != DEAD:
            if new.priority >= old.priority:
                new.position, new.priority = old.position, old.priority
                self._with_lines({new.position: new}, copy_line)
            new.due_ns = min(old.due_ns, new.due_ns)
            if new.due_ns:
                new.lane = DELAYED
            elif new.position == old.position and old.lane != DELAYED:
                new.lane = old.lane
            else:
                new.lane = fresh_lane(new.priority)

    def _with_lines(self, references: dict[int, Reference], copy_lines: bool) -> list[Reference]:
        """The references must be in the order of their offsets."""
        record, end = None, 0
        for reference in references.values() if copy_lines else ():
            if record is None or reference.offset >= end:
                record = self._store.log.record(reference.offset)
                end = record.first + record.count
            if len(line := record.line(reference.offset)) <= _COPIED_BYTES:
                reference.line = line
        return list(references.values())
