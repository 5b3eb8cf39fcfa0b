"""Keeps the latest part of a queue's dedupe index in memory alone, since the log can rebuild it.

Keys come in random order, which is what a sorted store handles worst, and most are acked soon. So an entry
is written only once it has waited behind many others. A start rebuilds the rest from the lanes and records.
"""

from collections import deque

from ppmq.engine.core import effort
from ppmq.engine.core.bitmaps import PAGE_BITS, members, spans
from ppmq.engine.core.context import Context
from ppmq.engine.log.batch import Appended
from ppmq.engine.log.record import keys_in
from ppmq.engine.queue.dedupe.index import CountingBloomFilter
from ppmq.engine.queue.dedupe.key_table import HAS_WIDE_HASHES, Place
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.engine.queue.reference import DEAD, Reference

# Messages weigh their count, or their size in these units if that is more. The weight of all that is buffered
# bounds both the memory, to about 10 MiB, and the reading that a start must do, to about 80 MiB.
_BYTES_A_WEIGHT = 256
_MOST_WEIGHT = 320_000
# Beside a heavier message its entry costs little, and reading it again would cost much.
_HEAVIEST_MESSAGE = 16
# A range takes memory for each position, so one of this length is shortened if few of them have an entry.
_SPARSE_FROM, _SPARSE_SHARE = 1 << 15, 8
_RUN_WEIGHT = 1 << 10  # A run of positions, which is written as one, grows no more once it weighs this much.


class IndexBudget:
    """What the dedupe indexes of all queues share."""

    def __init__(self) -> None:
        self.key_filter = CountingBloomFilter()
        self.weight = 0
        self.buffers: deque[IndexBuffer] = deque()  # These have runs, and take turns to write their oldest.

    def make_room(self, weight: int) -> None:
        while self.buffers and self.weight + weight > _MOST_WEIGHT:
            self.buffers.rotate(-1)
            self.buffers[-1].write_oldest()


class IndexBuffer:
    def __init__(self, context: Context, store: QueueStore, budget: IndexBudget) -> None:
        self._context, self._store, self._budget = context, store, budget
        self._runs: list[tuple[int, int]] = []  # Each has the position after its last, and its weight.
        if store.state.buffered:
            self._rebuild(range(*store.state.buffered))

    def expect(self, new: Appended, may_buffer: bool) -> None:
        """Decide where the keys of these messages go. The queue must not have taken any of them yet."""
        store, index, count = self._store, self._store.index, len(new.messages)
        table = index.table
        for _ in range(2):  # Two runs leave for the one that may come.
            if table.count and len(table.positions) > max(_SPARSE_FROM, _SPARSE_SHARE * table.count):
                self.write_oldest()
        if not table.count:
            self.clear()
            if store.is_empty():
                index.stored.use_filter(self._budget.key_filter)
        weight = _weight(count, new.size_bytes)
        may_buffer = may_buffer and HAS_WIDE_HASHES and weight <= _HEAVIEST_MESSAGE * count
        may_buffer = may_buffer and store.size() < _MOST_WEIGHT  # Behind more, each would be written anyway.
        may_buffer = may_buffer and table.can_reach(new.first + count)
        if may_buffer or self._runs:
            self._budget.make_room(weight)
        if may_buffer and (not self._runs or table.positions.stop == new.first):
            self._set_range(table.positions.start if self._runs else new.first, new.first + count)
            self._add_run(new.first + count, weight)
        elif self._runs:
            # These may replace buffered messages, so they weigh too. The range cannot have a gap, and is
            # written out before another begins.
            self._add_run(table.positions.stop, weight)
            self.write_oldest()

    def write_oldest(self) -> None:
        index, (stop, weight) = self._store.index, self._runs.pop(0)
        table, start = index.table, index.table.positions.start
        if sum([table.remove_at(page, mask) for page, mask in spans(start, stop - start)]):
            index.stored.add_new(self._read(start, stop)[0])
        self._set_range(stop, table.positions.stop)
        self._budget.weight -= weight
        if not self._runs:
            self._budget.buffers.remove(self)

    def clear(self) -> None:
        """Give the budget back, because no entry is left or the queue is closed."""
        if self._runs:
            self._budget.weight -= sum(weight for _, weight in self._runs)
            self._budget.buffers.remove(self)
            self._runs.clear()
            self._set_range(0, 0)

    def _add_run(self, stop: int, weight: int) -> None:
        self._budget.weight += weight
        if not self._runs:
            self._budget.buffers.append(self)
        elif self._runs[-1][1] < _RUN_WEIGHT or self._runs[-1][0] == stop:
            weight += self._runs.pop()[1]
        self._runs.append((stop, weight))

    def _set_range(self, start: int, stop: int) -> None:
        store = self._store
        store.index.table.cover(range(start, stop))
        store.replacements.forget_before(start if start < stop else None)
        store.state.buffered = (start, stop) if start < stop else None
        if not store.closed:
            store.mark_dirty()

    def _rebuild(self, positions: range) -> None:
        index, start = self._store.index, positions.start
        index.table.cover(positions)
        while start < positions.stop:
            stop = min(start + _RUN_WEIGHT, positions.stop)
            places, size_bytes = self._read(start, stop)
            index.table.refill(places)
            self._add_run(stop, _weight(stop - start, size_bytes))
            start = stop
        if index.table.count == self._store.size() + self._store.count(DEAD):
            index.stored.use_filter(self._budget.key_filter)

    def _read(self, start: int, stop: int) -> tuple[dict[str, Place], int]:
        """Return the entries of the positions in a range, and how many bytes were read for them."""
        store, places, size_bytes = self._store, dict[str, Place](), 0
        for page, span in spans(start, stop - start):
            base = page << PAGE_BITS
            lanes = {
                number: lane.page(page) & span for number, lane in store.plain_lanes() if lane.head <= page
            }
            stored = store.with_metadata.page(page) & span
            priorities: dict[int, int] = {}
            for number, mask in lanes.items():
                priorities |= dict.fromkeys(
                    members(mask & ~stored, base), Reference.plain(number, 0).priority
                )
            for record, inside in store.log.records_of(sorted(priorities)):
                size_bytes += len(record.stored)
                for key, position in zip(record.keys_of(inside), inside, strict=True):
                    places[key] = position, priorities[position]
            for reference in store.metadata_of(members(stored, base)):
                line = reference.line or store.log.record(reference.offset).line(reference.offset)
                places[keys_in(line)[0]] = reference.position, reference.priority
                size_bytes += len(line)
        self._context.effort += effort.KEYED_MESSAGE * len(places)
        return places, size_bytes


def _weight(count: int, size_bytes: int) -> int:
    return max(count, size_bytes // _BYTES_A_WEIGHT)
