"""Finds how far the daemon had got in handing a log's messages to its queues, so that it can go on there.

The log's state records that, unless it is lost or out of date. In that case the queues show the least that
was done, and all later messages are handed to them again.
"""

from ppmq.backup.salvage.queues import QueueRebuild
from ppmq.backup.salvage.records import Records, mask_from
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS
from ppmq.engine.log.record import Record


class FanOut:
    def __init__(
        self, records: Records, queues: list[QueueRebuild], stated: tuple[int, int], is_current: bool
    ) -> None:
        """`stated` is `LogState.fan_out`, or if that is None, has the offset after the log's end."""
        self._records = records
        self.offset, self._queue_id = stated  # The daemon goes on from here.
        self.first = self.offset  # Every queue has been offered the messages before this one.
        # A queue's count of enqueued messages also shows the last offset that it was offered, unless an
        # earlier salvage raised that count.
        reached = {q: max(q.last_held(), 0 if is_current else q.state.enqueued) for q in queues}
        held = (
            page * PAGE + index.held().bit_length() - 1
            for page, index in records.old_indexes()
            if index.held()
        )
        last = max([0, *reached.values(), *held, 0 if is_current else self._last_freed()])
        # This has the last offset that each queue got. They differ only within the last record.
        self._reached: dict[QueueRebuild, int] = {}
        self.is_guessed = not is_current
        if last < self.offset:
            return
        is_in_first = self._queue_id and last in self._record_at(self.offset)
        if is_in_first and all(q.id <= self._queue_id for q in queues if reached[q] >= self.offset):
            return
        self.first = max(self.offset, self._record_at(last).start)
        self.offset, self._queue_id, self.is_guessed, passed = last + 1, 0, True, 0
        for queue in sorted(queues, key=lambda queue: -queue.id):  # A record goes to them in order of id.
            self._reached[queue] = passed = max(passed, reached[queue])

    def remaining(self, last_offset: int) -> tuple[int, int] | None:
        """Return the new `LogState.fan_out`."""
        return (self.offset, self._queue_id) if self.offset <= last_offset else None

    def to_come(self, queue: QueueRebuild, record: Record) -> int:
        """Return the mask of the messages that the daemon will offer to the queue."""
        has_record = self.offset in record.offsets and queue.id <= self._queue_id
        return 0 if has_record or not queue.routes else mask_from(record.first >> PAGE_BITS, self.offset)

    def missed(self, queue: QueueRebuild, page: int) -> int:
        """Return the mask of the messages that the queue may lack, and that the daemon will not offer."""
        start = max(self.first, self._reached.get(queue, self.offset) + 1)
        return mask_from(page, start) & ~mask_from(page, self.offset)

    def _record_at(self, offset: int) -> range:
        """Return the offsets of the sound record with this message, or else just its own."""
        found = (each for each in self._records.sound.get(offset >> PAGE_BITS, ()) if offset in each)
        return next(found, range(offset, offset + 1))

    def _last_freed(self) -> int:
        """Return the last offset that the daemon has freed, which shows that every queue was offered it."""
        records, stop, last = self._records, 1, 0
        for page, sound in records.sound.items():
            for offsets in sound:
                if stop < offsets.start and self._was_freed(stop):
                    last = stop
                stop = offsets.stop
                absent = mask_from(page, offsets.start) & ~mask_from(page, stop) & ~records.present[page]
                last = page * PAGE + absent.bit_length() - 1 if absent else last
        return last

    def _was_freed(self, first: int) -> bool:
        """Say whether the record that began here was deleted, and not lost."""
        page = first >> PAGE_BITS
        if starts := self._records.old_index(page).starts:
            return not starts >> first % PAGE & 1
        return self._records.version(first) is not None
