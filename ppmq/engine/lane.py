"""A lane: an ordered set of places, on disk as a bitmap for each page."""

from collections.abc import Hashable

from ppmq.engine import keys
from ppmq.engine.bitmaps import PAGE_BITS, lowest, to_bytes
from ppmq.engine.changes import Changes

_CACHED_PAGES = 8
_NOWHERE = 1 << 62


class Lane:
    """On disk a place in flight is still in its lane, so delivering writes nothing and a restart resends."""

    def __init__(self, changes: Changes, prefix: bytes, count: int = 0, head: int = _NOWHERE) -> None:
        self._changes = changes
        self._prefix = prefix
        self.count = count
        self.head = head  # no place lies before this page; a scan from there meets few tombstones
        self._last = _NOWHERE  # nor any after this one. It is known once the lane has been empty
        self.out_count = 0
        self._out: dict[int, int] = {}  # by page: places that are in flight, or wait for one that is
        self._pages: dict[int, int] = {}
        self._changed: set[int] = set()
        self._positions: dict[Hashable, int] = {}  # by reader: nothing before this place is there for it

    def page(self, number: int) -> int:
        mask = self._pages.get(number)
        if mask is None:
            if not self.count or number > self._last:
                return 0
            if len(self._pages) > _CACHED_PAGES and not self._changed:
                self._pages.clear()
            stored = self._changes.get(self._prefix + keys.u64(number))
            mask = self._pages[number] = int.from_bytes(stored or b"")
        return mask

    def add(self, page: int, mask: int) -> None:
        self._pages[page] = self.page(page) | mask
        self._changed.add(page)
        if page < self.head or not self.count:
            self.head = page
        if page > self._last or not self.count:
            self._last = page
        self.count += mask.bit_count()
        self._rewind(page, mask)

    def remove(self, page: int, mask: int) -> None:
        left = self._pages[page] = self.page(page) ^ mask
        assert not left & mask, "a place left a lane that it was not in"
        self._changed.add(page)
        self.count -= mask.bit_count()
        self._clear_out(page, mask)
        if not left and page == self.head:
            self.head += 1

    def take_out(self, page: int, mask: int) -> None:
        self._out[page] = self._out.get(page, 0) | mask
        self.out_count += mask.bit_count()

    def put_back(self, page: int, mask: int) -> None:
        self._clear_out(page, mask)
        self._rewind(page, mask)

    def waiting(self, page: int) -> int:
        return self.page(page) & ~self._out.get(page, 0)

    def next_waiting(self, reader: Hashable = None) -> tuple[int, int] | None:
        """The first page with places that are not out and that this reader has not passed over, and those."""
        if self.count == self.out_count:
            return None
        place = self._positions.get(reader, 0)
        while found := self.next_from(place):
            page, mask = found
            if mask := mask & ~self._out.get(page, 0):
                self._positions[reader] = (page << PAGE_BITS) + lowest(mask)
                return page, mask
            place = (page + 1) << PAGE_BITS
        self._positions[reader] = _NOWHERE
        return None

    def next_from(self, place: int) -> tuple[int, int] | None:
        """The first page with places from this one on, and those."""
        if not self.count or place >= _NOWHERE:
            return None
        page, bit = divmod(max(place, self.head << PAGE_BITS), 1 << PAGE_BITS)
        if mask := self.page(page) >> bit << bit:
            return page, mask
        if page >= self._last:
            return None
        if mask := self.page(page + 1):
            return page + 1, mask
        self.save()
        from_head = page == self.head and not bit
        for key, stored in self._changes.scan(self._prefix + keys.u64(page + 2), keys.end(self._prefix), 1):
            page = keys.number(key[-8:])
            if from_head:
                self.head = page
            return page, int.from_bytes(stored)
        return None

    def pass_over(self, reader: Hashable, place: int) -> None:
        self._positions[reader] = place + 1

    def forget(self, reader: Hashable) -> None:
        self._positions.pop(reader, None)

    def save(self) -> None:
        for page in self._changed:
            self._changes.writes[self._prefix + keys.u64(page)] = to_bytes(self._pages[page]) or None
        self._changed.clear()
        if len(self._pages) > _CACHED_PAGES:
            self._pages.clear()

    def _clear_out(self, page: int, mask: int) -> None:
        if mask := mask & self._out.get(page, 0):
            self.out_count -= mask.bit_count()
            self._out[page] ^= mask
            if not self._out[page]:
                del self._out[page]

    def _rewind(self, page: int, mask: int) -> None:
        start = page << PAGE_BITS
        for reader, position in self._positions.items():
            if position > start:
                self._positions[reader] = min(position, start + lowest(mask))
