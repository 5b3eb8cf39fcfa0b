"""A log's records: those that are sound, what its index of pages says of them, and those that are kept."""

from collections import defaultdict
from collections.abc import Iterator

from ppmq.backup.salvage.rebuild import Rebuild, decoded
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, mask_of, members, spans
from ppmq.engine.log.page_index import PageIndex
from ppmq.engine.log.record import Record


class Records:
    def __init__(self, rebuild: Rebuild, log_id: int) -> None:
        self._rebuild, self.prefix = rebuild, keys.owned(log_id)
        self.sound: dict[int, list[range]] = {}  # By page, these are the offsets of each record, in order.
        self.present: dict[int, int] = {}  # By page, these messages were found.
        self.last_offset = 0
        self.pages: dict[int, PageIndex] = defaultdict(lambda: PageIndex(None))  # This is the new index.
        self.size_bytes = 0  # The records that are kept have this size.
        start = self.prefix + keys.RECORDS
        # A record is written once, so an old copy is as good as the one that was lost.
        for key, copy in rebuild.found.outdated.items(start, keys.end(start)):
            rebuild.found.add(key, -1, copy)
        for key, record in rebuild.values(start, Record):
            if key == keys.u64(max(0, record.first)) and _is_whole(record):
                page = record.first >> PAGE_BITS
                self.sound.setdefault(page, []).append(record.offsets)
                self.present[page] = self.present.get(page, 0) | mask_of(record.present())
                self.last_offset = record.offsets[-1]

    def load(self, offsets: range) -> Record:
        """Return one of the sound records."""
        record = self._rebuild.load(self._key(offsets.start), Record)
        assert record
        return record

    def version(self, first: int) -> int | None:
        """Return the version of a record's last write or deletion, or None if neither was found."""
        return self._rebuild.found.version(self._key(first))

    def old_index(self, page: int) -> PageIndex:
        stored = self._rebuild.found.get(self.prefix + keys.PAGES + keys.u64(page))
        return PageIndex(stored if decoded(stored, list[bytes]) else None)

    def old_indexes(self) -> Iterator[tuple[int, PageIndex]]:
        pages = (keys.number(key) for key, _ in self._rebuild.items(self.prefix + keys.PAGES))
        return ((page, self.old_index(page)) for page in pages)

    def deleted(self, page: int, index: PageIndex) -> int:
        """Return the messages that this index has as held, but whose records the daemon has deleted."""
        base, found = page * PAGE, self._rebuild.found
        return index.held() & sum(
            index.extent(start)
            for start in members(index.starts, 0)
            if self.version(base + start) is not None and found.get(self._key(base + start)) is None
        )

    def count_present(self, start: int, stop: int) -> int:
        pages = spans(start, stop - start) if start < stop else ()
        return sum((mask & self.present.get(page, 0)).bit_count() for page, mask in pages)

    def keep(self, record: Record, is_new: bool = False) -> None:
        key = self._key(record.first)
        self._rebuild.put(key, record) if is_new else self._rebuild.keep(key)
        self.pages[record.first >> PAGE_BITS].starts |= 1 << record.first % PAGE
        self.size_bytes += len(record.stored)

    def is_kept(self, first: int) -> bool:
        return bool(self.pages[first >> PAGE_BITS].starts >> first % PAGE & 1)

    def not_kept(self) -> list[range]:
        return [
            offsets for each in self.sound.values() for offsets in each if not self.is_kept(offsets.start)
        ]

    def write_index(self) -> None:
        for page, index in self.pages.items():
            if stored := index.encode():
                self._rebuild.put_raw(self.prefix + keys.PAGES + keys.u64(page), stored)

    def _key(self, first: int) -> bytes:
        return self.prefix + keys.RECORDS + keys.u64(first)


def mask_from(page: int, offset: int) -> int:
    """Return the mask of the page's offsets from this one on."""
    return ((1 << PAGE) - 1) & -1 << min(PAGE, max(0, offset - page * PAGE))


def _is_whole(record: Record) -> bool:
    fits = record.first > 0 and record.first % PAGE + record.count <= PAGE
    return fits and 0 < record.count == record.stored.count(b"\n")
