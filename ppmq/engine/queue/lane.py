"""A lane: an ordered set of positions, stored as one bitmap for each page."""

from collections.abc import Hashable, Iterable

from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, lowest, to_bytes
from ppmq.engine.core.context import Context

_NOWHERE = 1 << 62
# A round ends early once this many positions wait for the next, which starts again from the oldest. Longer
# rounds would read a large backlog's records once for each message of a group.
_ROUND_POSITIONS = 1000


class Lane:
    """A position that is in flight is only reserved in memory, and stays in its lane on disk.

    So delivering writes nothing, and a restart resends.
    """

    def __init__(self, context: Context, prefix: bytes, count: int = 0, head: int = _NOWHERE) -> None:
        self._writes, self._caches = context.writes, context.page_caches
        self._prefix = prefix
        self.count = count
        self.head = head  # No position lies before this page, so a scan from here meets few tombstones.
        self._tail = _NOWHERE  # No position lies after this page. It is known once the lane has been empty.
        self.reserved_count = 0
        self._reserved: dict[int, int] = {}  # By page, these are in flight or wait for a message that is.
        self._deferred: dict[int, int] = {}  # By page, these wait for the next round.
        self._deferred_count = 0
        self._round_end = 0  # The round ends once nothing else waits up to this position.
        self._pages: dict[int, int] = {}
        self._changed: set[int] = set()
        self._read_from: dict[Hashable, int] = {}  # By reader, nothing before this position is there for it.

    def page(self, number: int) -> int:
        mask = self._pages.get(number)
        if mask is None:
            if not self.count or number > self._tail:
                return 0
            stored = self._writes.get(self._prefix + keys.u64(number))
            mask = self._pages[number] = int.from_bytes(stored or b"")
            self._caches.grew(self._pages)
        return mask

    def add(self, page: int, mask: int) -> None:
        if (old := self._pages.get(page)) is None:
            old = self.page(page)
            self._caches.grew(self._pages)
        self._pages[page] = old | mask
        self._changed.add(page)
        if page < self.head or not self.count:
            self.head = page
        if page > self._tail or not self.count:
            self._tail = page
        self.count += mask.bit_count()
        if self._read_from:
            self._rewind(page, mask)

    def include(self, positions: Iterable[int]) -> None:
        """Add those of these positions that are not there yet. They may lie anywhere."""
        pages = self._pages
        for position in positions:
            page, bit = position >> PAGE_BITS, BITS[position % PAGE]
            if not (old := pages.get(page)) or self._read_from:
                if not self.page(page) & bit:
                    self.add(page, bit)
            elif not old & bit:  # A page that has positions lies between the head and the tail already.
                pages[page] = old | bit
                self._changed.add(page)
                self.count += 1

    def remove(self, page: int, mask: int) -> None:
        left = self._pages[page] = self.page(page) ^ mask
        assert not left & mask, "a position left a lane that it was not in"
        self._changed.add(page)
        self.count -= mask.bit_count()
        if page in self._reserved:
            self._clear_reserved(page, mask)
        if not left and page == self.head:
            self.head += 1

    def reserve(self, page: int, mask: int) -> None:
        self._reserved[page] = self._reserved.get(page, 0) | mask
        self.reserved_count += mask.bit_count()

    def unreserve(self, page: int, mask: int) -> None:
        self._clear_reserved(page, mask)
        self._rewind(page, mask)

    def defer(self, page: int, mask: int, last_position: int) -> None:
        """Have positions that are about to be added wait until those now in the lane have had their turn."""
        if self._deferred_count >= _ROUND_POSITIONS:
            self.end_round()
        if not self._deferred:
            self._round_end = last_position
        self._deferred[page] = self._deferred.get(page, 0) | mask
        self._deferred_count += mask.bit_count()

    def end_round(self) -> None:
        if deferred := self._deferred:
            self._deferred, self._deferred_count, first = {}, 0, min(deferred)
            self._rewind(first, deferred[first])

    def waiting(self, page: int) -> int:
        """Return the positions of this page that are not reserved."""
        return self.page(page) & ~self._reserved[page] if page in self._reserved else self.page(page)

    def next_waiting(self, reader: Hashable = None) -> tuple[int, int] | None:
        """Return the first page with positions that are not reserved, deferred or skipped for this reader."""
        if self.count == self.reserved_count:
            return None
        position = self._read_from.get(reader, 0)
        while found := self.next_from(position):
            page, mask = found
            if page in self._deferred:
                mask &= ~self._deferred[page]
            if mask := mask & ~self._reserved.get(page, 0):
                position = self._read_from[reader] = (page << PAGE_BITS) + lowest(mask)
                if not self._deferred or position <= self._round_end:
                    return page, mask
                break
            position = (page + 1) << PAGE_BITS
        else:
            self._read_from[reader] = _NOWHERE
        if not self._deferred:
            return None
        self.end_round()
        return self.next_waiting(reader)

    def next_from(self, position: int) -> tuple[int, int] | None:
        """Return the first page that has positions from this one on, and the mask of those."""
        if not self.count or position >= _NOWHERE:
            return None
        page, bit = divmod(max(position, self.head << PAGE_BITS), 1 << PAGE_BITS)
        if mask := self.page(page) >> bit << bit:
            return page, mask
        if page >= self._tail:
            return None
        if mask := self.page(page + 1):
            return page + 1, mask
        with self._writes.lazy:  # The scan must see the pages that have changed.
            self.save()
        from_head = page == self.head and not bit
        for key, stored in self._writes.scan(self._prefix + keys.u64(page + 2), keys.end(self._prefix), 1):
            page = keys.number(key[-8:])
            if from_head:
                self.head = page
            return page, int.from_bytes(stored)
        return None

    def skip_for(self, reader: Hashable, position: int) -> None:
        self._read_from[reader] = position + 1

    def forget(self, reader: Hashable) -> None:
        self._read_from.pop(reader, None)

    def save(self) -> None:
        if not self._changed:
            return
        pages, prefix, u64 = self._pages, self._prefix, keys.u64
        saved: dict[bytes, bytes | None] = {}
        for page in self._changed:
            if mask := pages[page]:
                saved[prefix + u64(page)] = to_bytes(mask)
            else:
                saved[prefix + u64(page)] = None
                del pages[page]
        self._writes.update(saved)
        self._changed.clear()

    def _clear_reserved(self, page: int, mask: int) -> None:
        if mask := mask & self._reserved.get(page, 0):
            self.reserved_count -= mask.bit_count()
            self._reserved[page] ^= mask
            if not self._reserved[page]:
                del self._reserved[page]

    def _rewind(self, page: int, mask: int) -> None:
        if page in self._deferred and not (mask := mask & ~self._deferred[page]):
            return
        start = page << PAGE_BITS
        for reader, position in self._read_from.items():
            if position > start:
                self._read_from[reader] = min(position, start + lowest(mask))
