"""Remembers which offset has taken a position, so that replacing that version too needs no read.

It covers only the positions whose dedupe entries are buffered, at four bytes each, and only in a backlog
long enough for the metadata to have left the journal.
"""

from array import array
from collections.abc import Iterable

from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS
from ppmq.engine.queue.reference import Reference

_LEAST_POSITIONS = 4 * PAGE


class ReplacementCache:
    def __init__(self) -> None:
        # By page, each position has how far its offset lies after it, or 0 if that is not known.
        self._pages: dict[int, array[int]] = {}
        self._first_page = 0

    def offset_at(self, position: int) -> int:
        """Return the offset at a position with metadata if it is known and never expires, or else 0."""
        distances = self._pages.get(position >> PAGE_BITS)
        distance = distances[position % PAGE] if distances else 0
        return distance and position + distance

    def note(self, references: Iterable[Reference], buffered: range) -> None:
        """Remember these references, which have just taken older positions. None of them may expire."""
        pages, covered = self._pages, buffered if len(buffered) >= _LEAST_POSITIONS else range(0)
        for reference in references:
            position = reference.position
            if (distances := pages.get(page := position >> PAGE_BITS)) is None:
                if position not in covered:
                    continue
                distances = pages[page] = array("I", bytes(4 * PAGE))
            distance = reference.offset - position
            distances[position % PAGE] = 0 if distance >> 32 else distance

    def forget(self, position: int) -> None:
        """Call this whenever a position gets its metadata in another way than by `note`."""
        if distances := self._pages.get(position >> PAGE_BITS):
            distances[position % PAGE] = 0

    def forget_before(self, position: int | None) -> None:
        """Drop the pages that end before this position, or with None all."""
        if position is None:
            self._pages.clear()
        elif self._pages and (first_page := position >> PAGE_BITS) != self._first_page:
            self._pages = {page: kept for page, kept in self._pages.items() if page >= first_page}
            self._first_page = first_page
