"""Keeps the end of a log, of which its cursors, its history and an unfinished fan-out need every message."""

from collections.abc import Iterator

from msgspec import structs

from ppmq.backup.salvage.rebuild import Rebuild
from ppmq.backup.salvage.records import Records, mask_from
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS
from ppmq.engine.log.cursors import Cursor
from ppmq.engine.log.log import LogState
from ppmq.engine.log.record import Record
from ppmq.protocol.errors import quoted

SALVAGED = "salvaged"  # A cursor of this name holds the messages whose cursor or history was lost.


class Tail:
    def __init__(self, rebuild: Rebuild, name: str, records: Records, state: LogState) -> None:
        self._rebuild, self._name, self._records, self._state = rebuild, name, records, state
        self._cursors = rebuild.load(records.prefix + keys.CURSORS, dict[str, Cursor]) or {}

    def start(self) -> int | None:
        """Return the offset from which all of the log is held, if it is."""
        state = self._state
        starts = [cursor.offset + 1 for cursor in self._cursors.values()]
        starts += filter(None, (state.history_from, state.fan_out and state.fan_out[0]))
        return min(starts, default=None)

    def adopt_strays(self) -> None:
        """Make a cursor for the records that the daemon had not freed, but whose holder is lost."""
        state, start = self._state, self.start() or self._state.last_offset + 1
        first_gc, last_gc = state.gc_pages or (0, -1)
        strays = [
            offsets.start
            for offsets in self._records.not_kept()
            if state.contiguous_from <= offsets.start and offsets.stop <= start
            if not first_gc <= offsets.start >> PAGE_BITS <= last_gc
        ]
        if strays:
            self._cursors[SALVAGED] = Cursor(min(strays) - 1, "")
            self._rebuild.note(
                f"topic {quoted(self._name)} has messages whose holder is unknown. The cursor {SALVAGED!r} "
                "keeps them until you delete it"
            )

    def keep(self) -> None:
        """Keep the end of the log. A cursor cannot pass a gap, so if there is one, copy it to new offsets."""
        records, state, stop = self._records, self._state, self._state.last_offset + 1
        start = min(self.start() or stop, stop)
        self._rebuild.report.messages += sum(
            (present & (records.pages[page].held() | mask_from(page, start))).bit_count()
            for page, present in records.present.items()
        )
        if records.count_present(start, stop) == stop - start:
            for offsets in records.not_kept():
                if offsets.stop > start:
                    records.keep(records.load(offsets))
        else:
            self._copy(start, stop)
            start = stop
        state.contiguous_from = min(start, self._whole_from(start))
        if self._cursors:
            self._rebuild.put(records.prefix + keys.CURSORS, self._cursors)

    def _whole_from(self, stop: int) -> int:
        """Return the offset from which the kept records have every message before `stop`."""
        kept_from = max([1, *(offsets.stop for offsets in self._records.not_kept())])
        while stop > kept_from:
            page, count = (stop - 1) >> PAGE_BITS, (stop - 1) % PAGE + 1
            if missing := ~self._records.present.get(page, 0) & (1 << count) - 1:
                return max(kept_from, page * PAGE + missing.bit_length())
            stop = page * PAGE
        return kept_from

    def _copy(self, start: int, stop: int) -> None:
        records, state = self._records, self._state

        def moved(offset: int) -> int:
            return stop + records.count_present(start, min(offset, stop))

        unqueued, queue_id = state.fan_out or (0, 0)
        for offsets in (each for sound in records.sound.values() for each in sound if each.stop > start):
            for copy in _copies(records.load(offsets), start, state.last_offset + 1):
                records.keep(copy, is_new=True)
                state.last_offset += copy.count
                # Some queues have all of this record, but the state can say that only of its first part.
                if queue_id and unqueued in offsets and copy.first > moved(unqueued):
                    self._rebuild.report.requeued[self._name] += copy.count
        for cursor in self._cursors.values():
            lost = max(0, stop - cursor.offset - 1) - records.count_present(cursor.offset + 1, stop)
            cursor.offset, cursor.lost, cursor.skipped = moved(cursor.offset + 1) - 1, cursor.lost + lost, 0
        if state.history_from:
            state.history_from = moved(state.history_from) % (state.last_offset + 1)
        if state.fan_out:
            offset, is_found = moved(unqueued), records.count_present(unqueued, unqueued + 1)
            state.fan_out = (offset, queue_id if is_found else 0) if offset <= state.last_offset else None
        self._rebuild.note(
            f"cursors and history of topic {quoted(self._name)} go on at new offsets, from {stop}"
        )


def _copies(record: Record, start: int, first: int) -> Iterator[Record]:
    """Yield records with its messages from `start` on, under the offsets from `first` on."""
    offsets = [offset for offset in record.present() if offset >= start]
    while offsets:
        part, offsets = offsets[: PAGE - first % PAGE], offsets[PAGE - first % PAGE :]
        lines = b"".join(
            record.line(old).replace(b',"Offset":%d' % old, b',"Offset":%d' % new, 1) + b"\n"
            for new, old in enumerate(part, first)
        )
        names = list(map(record.key, part))
        yield structs.replace(
            record, first=first, count=len(part), keys=names, stored=lines, payloads_only=False
        )
        first += len(part)
