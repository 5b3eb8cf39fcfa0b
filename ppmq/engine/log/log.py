"""A topic's log. Each message is stored once, and its bytes go when no queue, cursor or history holds it."""

import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, msgpack

from ppmq.engine.core import effort, keys
from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, lowest, members, spans
from ppmq.engine.core.context import Context, SlicedWork
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.log.encoding import split
from ppmq.engine.log.page_index import PageIndex
from ppmq.engine.log.record import Record, RecordCache, decode_record
from ppmq.protocol.limits import SECOND_NS
from ppmq.storage.interface import SALVAGE, StoreUnusable

_UNRECLAIMED_MESSAGES = 2 * PAGE
_SPARSE_RECORDS = 4096  # At most this many records wait to be compacted.
_OVERSPENT = 2 * effort.TURN  # A turn that has spent this much leaves the freeing of records to later ones.
_COMPACT_FROM_BYTES = 1 << 10
_COMPACTION_PAUSE_NS = SECOND_NS // 20  # Its slices are this far apart.


class LogState(Struct, array_like=True):
    epoch: str
    last_offset: int = 0
    size_bytes: int = 0
    contiguous_from: int = 1  # No message from this offset on is gone.
    first_page: int = 0  # No record lies before this page.
    # These are the first and last page below the low watermark whose records are still to be freed.
    gc_pages: tuple[int, int] | None = None
    active_ns: int = 0  # This is when the log was made, or last published to with a history.
    history_from: int = 0  # With 0, the history is empty.
    history_ttl_ns: int = 0
    meta_ttl_ns: int = 0
    # While the queues lag behind the log, this is the first offset that some of them lack, and the id of the
    # last queue that has its record.
    fan_out: tuple[int, int] | None = None
    has_calls: bool = False  # Until a call is published here, nothing looks for one.


class Log:
    """Queues hold single messages. A cursor or the history holds all from an offset on, its watermark."""

    def __init__(self, context: Context, cache: RecordCache, log_id: int) -> None:
        self._context, self._writes, self._cache = context, context.writes, cache
        prefix = keys.owned(log_id)
        self._state_key, self._pages_key = prefix + keys.STATE, prefix + keys.PAGES
        self._records_key = prefix + keys.RECORDS
        if stored := self._writes.get(self._state_key):
            self.state = msgpack.decode(stored, type=LogState)
        else:
            self.state = LogState(epoch=secrets.token_hex(6), active_ns=context.wall.now_ns())
            self.mark_dirty()
        self._saved_to = self.state.last_offset + 1  # No page that begins at or after this offset is stored.
        self._watermarks: dict[object, int] = {}
        self._low_watermark: int | None = None
        self._pages: dict[int, PageIndex] = {}
        self._changed: dict[int, int] = {}  # By page, these messages may have lost their last holder.
        self._open: Record | None = None  # This record collects the messages of the coming commit.
        self._sparse: dict[int, None] = {}  # The records that begin at these offsets are mostly released.
        self._compaction_timer = Timer(context.monotonic, self._compact_all)
        self._released = 0  # This many messages were released since the last save.
        self.closed = False
        if self.state.gc_pages:
            context.background.append(self._collect_garbage())

    def append(self, whole: Record) -> None:
        """Store messages that have the next offsets. Whoever wants one must `hold` it before the commit."""
        state, writes = self.state, self._writes
        state.last_offset += whole.count
        state.size_bytes += len(whole.stored)
        writes.added_bytes += len(whole.stored)
        writes.must_be_whole = True
        writes.mark_dirty(self)
        for record in split(whole):
            if not (self._open and record.first % PAGE and self._open.absorb(record)):
                self._close_record()
                self._open = record

    def write_ahead(self, whole: Record) -> list[Record]:
        """Store messages that have the next offsets, and change nothing else. `adopt` takes the result."""
        records = split(whole)
        for record in records:
            self._writes.ahead[self._records_key + keys.u64(record.first)] = msgpack.encode(record)
        return records

    def adopt(self, record: Record) -> None:
        """Do the rest of what `append` does, for the next record that was written ahead."""
        self.state.last_offset += record.count
        self.state.size_bytes += len(record.stored)
        self._writes.mark_dirty(self)
        self._list(record)

    def next_ahead(self) -> Record | None:
        """Return the next record that was written ahead, if a stop came before its `adopt` was stored."""
        stored = self._writes.get(self._records_key + keys.u64(self.state.last_offset + 1))
        return decode_record(stored) if stored else None

    def hold(self, page: int, mask: int) -> None:
        """The messages must be new, or be held by someone else."""
        self._page(page).hold(mask)
        if page not in self._changed:
            self.free_if_unheld(page, 0)

    def release(self, page: int, mask: int) -> None:
        if not mask:  # The page may be gone, as it is for a position that a later version has inherited.
            return
        self._page(page).release(mask)
        self._released += mask.bit_count()
        self._changed[page] = self._changed.get(page, 0) | mask
        self._writes.mark_dirty(self)

    def release_all(self, offsets: Iterable[int]) -> None:
        """Release messages that may lie anywhere in the log."""
        pages, changed = self._pages, self._changed
        for offset in offsets:
            page, mask = offset >> PAGE_BITS, BITS[offset % PAGE]
            (pages.get(page) or self._page(page)).release(mask)
            changed[page] = changed.get(page, 0) | mask
        self._writes.mark_dirty(self)

    def free_if_unheld(self, page: int, mask: int) -> None:
        """Have the next save free the records of these messages, if nobody holds them."""
        self._changed[page] = self._changed.get(page, 0) | mask
        self._writes.mark_dirty(self)

    def record(self, offset: int) -> Record:
        """Return the record with this message, which must still be held."""
        if self._open:
            self._close_record()
        page, bit = divmod(offset, PAGE)
        return self._load(page * PAGE + self._page(page).start_of(bit))

    def records_of(self, offsets: Sequence[int]) -> Iterator[tuple[Record, Sequence[int]]]:
        """Yield the records of held messages, each with its share of the offsets. Those must be in order."""
        start = 0
        while start < len(offsets):
            record = self.record(offsets[start])
            stop = bisect_left(offsets, record.first + record.count, start)
            yield record, offsets[start:stop]
            start = stop

    def is_queued(self, offset: int) -> bool:
        """Say whether any queue holds this message."""
        page, bit = divmod(offset, PAGE)
        return 0 < offset <= self.state.last_offset and bool(self._page(page).held() >> bit & 1)

    def oldest_record(self) -> Record | None:
        self.reclaim()
        if starts := self._page(self.state.first_page).starts:
            return self._load(self.state.first_page * PAGE + lowest(starts))
        start = self._pages_key + keys.u64(self.state.first_page)
        for key, _ in self._writes.scan(start, keys.end(self._pages_key), 1):
            page = self.state.first_page = keys.number(key[-8:])
            return self._load(page * PAGE + lowest(self._page(page).starts))
        return None

    def published_ns(self, offset: int) -> int:
        return self.record(offset).published_ns

    def contiguous_from(self) -> int:
        self.reclaim()
        return self.state.contiguous_from

    def mark_dirty(self) -> None:
        """Whoever changes `state` directly calls this."""
        self._writes.mark_dirty(self)

    def mark_active(self) -> None:
        self.state.active_ns = self._context.wall.now_ns()
        self.mark_dirty()

    def set_watermark(self, holder: object, offset: int | None) -> None:
        """Let the holder hold every message from this offset on, or with None, nothing."""
        if offset is None:
            self._watermarks.pop(holder, None)
        else:
            self._watermarks[holder] = offset
        old, self._low_watermark = self._low_watermark, min(self._watermarks.values(), default=None)
        stop = self.state.last_offset + 1 if self._low_watermark is None else self._low_watermark
        if old is None or stop <= old:
            return
        if stop - old <= PAGE:
            for page, mask in spans(old, stop - old):
                self.free_if_unheld(page, mask)
            return
        self._collect_later(old >> PAGE_BITS, stop >> PAGE_BITS)

    def _collect_later(self, first: int, last: int) -> None:
        """Leave the freeing of these pages' records to the background."""
        if earlier := self.state.gc_pages:
            first, last = min(first, earlier[0]), max(last, earlier[1])
        else:
            self._context.background.append(self._collect_garbage())
        self.state.gc_pages = (first, last)
        self.mark_dirty()

    def close(self) -> None:
        """Write nothing more, because the topic is deleted or unloaded."""
        self.closed = True
        self._compaction_timer.cancel()
        self._writes.unmark(self)

    def reclaim(self) -> None:
        """Free now what the next commit would free, so that `state` is up to date."""
        if self._changed or self._open:
            with self._writes.lazy:  # Whatever caused these writes has asked for the sync that it needs.
                self.save()

    def reclaim_if_behind(self) -> None:
        """Free the records of a long run of acks while they are still cached. No publish may be under way."""
        if self._released > _UNRECLAIMED_MESSAGES:
            self.reclaim()

    def save(self) -> None:
        if self._open:
            self._close_record()
        pages, saved = self._pages, {}
        for number, mask in self._changed.items():
            page = pages.get(number) or self._page(number)
            if mask:
                self._free(number, page, mask)
            saved[self._pages_key + keys.u64(number)] = page.encode()
            if not page.starts:
                del pages[number]
        self._writes.update(saved)
        self._changed.clear()
        self._saved_to, self._released = self.state.last_offset + 1, 0
        while len(self._sparse) > _SPARSE_RECORDS:
            self._compact(next(iter(self._sparse)))
        self._writes.put(self._state_key, msgpack.encode(self.state))

    def _page(self, number: int) -> PageIndex:
        page = self._pages.get(number)
        if page is None:
            is_new = number << PAGE_BITS >= self._saved_to
            stored = None if is_new else self._writes.get(self._pages_key + keys.u64(number))
            page = self._pages[number] = PageIndex(stored)
            self._context.page_caches.grew(self._pages)
        return page

    def _load(self, first: int) -> Record:
        key = self._records_key + keys.u64(max(first, 0))
        record = self._cache.get(key)
        if record is None:
            stored = self._writes.get(key)
            if stored is None:
                raise StoreUnusable(
                    f"the store is damaged: epoch {self.state.epoch} lacks record {first}. {SALVAGE}"
                )
            record = decode_record(stored)
            self._context.effort += effort.KEYED_MESSAGE + len(stored) // effort.BYTES_A_UNIT
            self._cache.add(key, record)
        return record

    def _close_record(self) -> None:
        if record := self._open:
            self._open = None
            self._writes.put(self._list(record), msgpack.encode(record))

    def _list(self, record: Record) -> bytes:
        """Enter a new record in its page and in the cache, and return its key."""
        number, bit = divmod(record.first, PAGE)
        self._changed[number] = self._changed.get(number, 0) | (((1 << record.count) - 1) << bit)
        self._page(number).starts |= 1 << bit
        self._cache.add(key := self._records_key + keys.u64(record.first), record)
        return key

    def _held(self, number: int, page: PageIndex) -> int:
        held = page.held()
        if self._low_watermark is not None:
            start = max(self._low_watermark - number * PAGE, 0)
            stop = min(self.state.last_offset + 1 - number * PAGE, PAGE)
            if start < stop:
                held |= (1 << stop) - (1 << start)
        return held

    def _free(self, number: int, page: PageIndex, mask: int) -> None:
        """Delete the records that have a message in the mask, and no holder."""
        held, base = self._held(number, page), number * PAGE
        # A message between two held ones of its record does not free it, and seldom makes it sparse.
        between = held << 1 & held >> 1
        between ^= between & (page.starts | page.starts >> 1)
        mask ^= mask & (held | between)
        while mask:
            start, stop = page.bounds(mask.bit_length() - 1)
            if start < 0:
                return
            mask &= BITS[start] - 1
            count = min(stop, self.state.last_offset + 1 - base) - start
            if not (held_count := (held >> start & (1 << count) - 1).bit_count()):
                if self._context.effort >= self._context.effort_limit + _OVERSPENT:
                    self._collect_later(number, number)
                    return
                page.starts ^= 1 << start
                record = self._load(base + start)
                self._sparse.pop(record.first, None)
                self._rewrite(record, None, gone_to=record.first + record.count)
            elif 4 * held_count <= count and base + start not in self._sparse:
                # Compaction waits, because a subscriber that acks in order is about to release the rest.
                self._sparse[base + start] = None
                self._compaction_timer.fire_by(self._context.monotonic.now_ns() + SECOND_NS)

    def _compact_all(self) -> None:
        until = self._context.effort + effort.SLICE
        with self._writes.housekeeping():
            self.reclaim()
            while self._sparse and self._context.effort < until:
                self._compact(next(iter(self._sparse)))
                self._context.effort += effort.DELIVERY
            self.mark_dirty()
        if self._sparse:
            self._compaction_timer.fire_by(self._context.monotonic.now_ns() + _COMPACTION_PAUSE_NS)

    def _compact(self, first: int) -> None:
        """Rewrite a record without the messages that nobody holds, so that one does not pin the rest."""
        del self._sparse[first]
        record = self._load(first)
        if len(record.stored) < _COMPACT_FROM_BYTES:
            return
        number, start = divmod(first, PAGE)
        everything = (1 << record.count) - 1
        gone = members(everything & ~(self._held(number, self._page(number)) >> start), first)
        compacted = record.without(gone)
        if 3 * len(compacted.stored) <= 2 * len(record.stored):
            self._rewrite(record, compacted, gone_to=gone[-1] + 1)

    def _rewrite(self, old: Record, new: Record | None, gone_to: int) -> None:
        key = self._records_key + keys.u64(old.first)
        self._cache.forget(key)
        self._writes.count_freed(key, len(old.stored))
        self._writes.put(key, msgpack.encode(new) if new else None)
        self.state.size_bytes -= len(old.stored) - (len(new.stored) if new else 0)
        self.state.contiguous_from = max(self.state.contiguous_from, gone_to)

    def _collect_garbage(self) -> SlicedWork:
        """Free the records that the low watermark has left behind."""
        while not self.closed and (pages := self.state.gc_pages):
            first, last = pages
            starts = self._page(first).starts
            self.state.gc_pages = (first + 1, last) if first < last else None
            self.free_if_unheld(first, starts)
            if first >= last:
                return
            self._context.effort += effort.SLICE // 4 if starts else effort.KEYED_MESSAGE
            if self._context.is_spent():
                yield
