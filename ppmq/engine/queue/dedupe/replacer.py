"""How the newer version of a key replaces the older one in a queue."""

from itertools import chain

from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS
from ppmq.engine.core.context import Context
from ppmq.engine.queue.groups import Groups
from ppmq.engine.queue.in_flight import InFlightTable
from ppmq.engine.queue.kept_jobs import KeptJobs
from ppmq.engine.queue.queue_state import EXPIRED
from ppmq.engine.queue.queue_store import Promotion, QueueStore
from ppmq.engine.queue.reference import DEAD, DELAYED, Reference, fresh_lane
from ppmq.engine.queue.retries import Retries
from ppmq.protocol.frames import Message

# A version that takes an older position lies far from its neighbours' records. Up to this size its metadata
# has a copy of it, so that delivering it need not read a whole record.
_COPIED_BYTES = 1 << 10


class Replacer:
    def __init__(
        self,
        context: Context,
        store: QueueStore,
        in_flight: InFlightTable,
        retries: Retries,
        groups: Groups,
        kept: KeptJobs,
    ) -> None:
        self._groups, self._kept = groups, kept
        self._context, self._store, self._in_flight, self._retries = context, store, in_flight, retries

    def replace_all(
        self, repeats: list[tuple[int, Message, tuple[int, int]]], now_ns: int, copy_lines: bool
    ) -> None:
        """Enqueue what `DedupeIndex.add_all` has returned for one page.

        None of it may wait or expire, and neither it nor the queue may have groups.
        """
        store, moved = self._store, dict[str, tuple[int, int]]()
        lanes, with_metadata = store.lanes, store.with_metadata.page
        cached_offset = store.replacements.offset_at
        in_place, promoted = list[Reference](), list[Promotion]()
        olds: dict[int, int] = {}  # Each old version's offset is under its new version's position.
        for offset, message, entry in repeats:
            key, priority = message.key or "", message.priority
            position, old_priority = moved.get(key, entry)
            if position in olds:  # The key has come before in this batch.
                self._replace_waiting(in_place, promoted, olds, copy_lines)
            page, bit, number = position >> PAGE_BITS, BITS[position % PAGE], 2 * old_priority + 1
            if (lane := lanes.get(number)) and lane.waiting(page) & bit:
                old_offset = position
                if with_metadata(page) & bit:
                    old_offset = cached_offset(position) or self._offset_without_timer(position)
                # This is the usual case, in which the older version has neither been sent nor has a timer.
                if old_offset and priority >= old_priority:
                    olds[position] = old_offset
                    in_place.append(Reference(position, offset, old_priority, number))
                    continue
                if old_offset:
                    olds[offset], moved[key] = old_offset, (offset, priority)
                    promoted.append((position, number, old_offset != position, offset, 2 * priority + 1))
                    continue
            new = Reference(offset, offset, priority, fresh_lane(priority))
            if old := store.at(position, old_priority):
                self.replace(old, new, now_ns, copy_lines)
            store.add(new)
            moved[key], lanes = (new.position, new.priority), store.lanes
        self._replace_waiting(in_place, promoted, olds, copy_lines)
        store.index.update(moved)

    def replace(
        self, old: Reference, new: Reference, now_ns: int, copy_line: bool, group: bytes = b""
    ) -> bool:
        """End the old version of a key, and give the new one what it inherits.

        Say whether that includes a place in `group`, which is the new one's.
        """
        store = self._store
        is_reserved = not store.lanes[old.lane].waiting(old.position >> PAGE_BITS) & BITS[old.position % PAGE]
        if 0 < old.expires_ns <= now_ns:
            store.remove(old)
            store.count_drops((old.offset,), EXPIRED)
            return False
        sent = self._in_flight.by_offset.get(old.offset) if is_reserved else None
        old_group = self._groups.group_at(old.position)
        in_place = bool(group) and group == old_group and not (sent or 0 < new.expires_ns <= now_ns)
        store.remove(old, keep_link=in_place or bool(sent))
        store.state.replaced += 1
        if sent:
            self._in_flight.superseded.add(old.offset)
            if old_group:
                self._groups.supersede(old.position, sent.unsettled[old.offset])
            sent.mask = 0
            self._kept.superseded(sent)
            if old.expires_ns:  # Its timer is gone, but it must still free its slot when it expires.
                at_ns = self._context.monotonic.now_ns() + old.expires_ns - self._context.wall.now_ns()
                self._retries.set_deadline(sent, min(at_ns, sent.deadline_ns or at_ns))
        elif old.lane != DEAD:
            if in_place or (new.priority >= old.priority and not (group or old_group)):
                new.position, new.priority = old.position, min(old.priority, new.priority)
                new.behind = old.behind
                self._copy_lines([new] if copy_line else [])
            new.due_ns = 0 if old.throttled else min(old.due_ns, new.due_ns)
            if new.due_ns or new.behind:
                new.lane = DELAYED
            elif (new.position, new.priority) == (old.position, old.priority) and old.lane != DELAYED:
                new.lane = old.lane
            else:
                new.lane = fresh_lane(new.priority)
        return in_place

    def _offset_without_timer(self, position: int) -> int:
        """Return the offset of the message that has metadata at this position, or 0 if it expires."""
        old = self._store.metadata(position)
        return 0 if old.expires_ns else old.offset

    def _replace_waiting(
        self, in_place: list[Reference], promoted: list[Promotion], olds: dict[int, int], copy_lines: bool
    ) -> None:
        """Carry out the replacements that were gathered, and empty their lists."""
        if copy_lines:
            self._copy_lines(in_place)
        if olds:
            self._store.replace_waiting(in_place, promoted, list(olds.values()))
            for gathered in (in_place, promoted, olds):
                gathered.clear()

    def _copy_lines(self, references: list[Reference]) -> None:
        """The references must be in the order of their offsets."""
        records = self._store.log.records_of([reference.offset for reference in references])
        lines = chain.from_iterable(record.lines(inside) for record, inside in records)
        for reference, line in zip(references, lines, strict=True):
            reference.line = line if len(line) <= _COPIED_BYTES else None
