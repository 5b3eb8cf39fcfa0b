"""Gives each of a log's messages back to the queues that held it.

Three things say who holds a message: the queues' lanes, their counts, and the log's index of pages. Where
they disagree, some key was lost, and the message is queued again rather than dropped.
"""

import copy
from collections.abc import Callable
from itertools import zip_longest

from msgspec import Struct

from ppmq.backup.salvage.fan_out import FanOut
from ppmq.backup.salvage.queues import QueueRebuild
from ppmq.backup.salvage.records import Records, mask_from
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, mask_of
from ppmq.engine.log.page_index import PageIndex
from ppmq.engine.log.record import Record


class LostQueue(Struct):
    """What is known of a queue that the topic may have lost, with its entry."""

    holding_queue: Callable[[], QueueRebuild]  # This takes its messages. The first call may make it.
    is_found: bool  # The store has the keys of a queue that no entry names, though perhaps of another topic.
    is_possible: bool  # The store is damaged, and has an id of which nothing is left.


class Holders:
    def __init__(
        self,
        records: Records,
        queues: list[QueueRebuild],
        fan_out: FanOut,
        lost_queue: LostQueue | None,
        is_tail_held: bool,
    ) -> None:
        """`lost_queue` is None for the log of MQTT's sessions, to which nothing is given again."""
        self._records, self._queues, self._fan_out = records, queues, fan_out
        self._lost_queue, self._is_tail_held = lost_queue, is_tail_held
        self._damaged = [queue for queue in queues if not queue.is_whole]
        self.requeued = 0
        self.unclaimed = 0  # This counts the messages that were found, but whose queue could not be told.

    def run(self) -> None:
        """Offer the records from the last to the first, and keep those that any queue takes."""
        for page, sound in reversed(self._records.sound.items()):
            index, found, trusted = self._records.old_index(page), PageIndex(None), PageIndex(None)
            for queue in self._queues:
                found.hold(queue.held.get(page, 0))
                trusted.hold(queue.held.get(page, 0) if queue.is_whole else 0)
            # If the undamaged queues hold more than the index counts, the index is out of date, and every
            # message of the page is in doubt.
            doubted = -1 if _fewer(index, trusted) else _fewer(trusted, index)
            for offsets in reversed(sound):
                is_indexed = index.starts >> offsets.start % PAGE & 1
                self._offer(self._records.load(offsets), found, index if is_indexed else None, doubted)

    def _offer(self, record: Record, found: PageIndex, index: PageIndex | None, doubted: int) -> None:
        """Give a record to the queues that held its messages, and keep it if any takes one.

        `found` counts each message's holders that the salvage found, and `index` those that the store had
        recorded. The mask `doubted` has the messages that may have had a holder besides the undamaged queues.
        """
        page, present, held, requeued = record.first >> PAGE_BITS, mask_of(record.present()), 0, 0
        again = dict.fromkeys(self._queues, 0)
        if self._lost_queue:
            again |= self._to_requeue(
                self._lost_queue, record, found, index, present & doubted if index else present
            )
        elif index and self._damaged:
            self.unclaimed += (present & _fewer(found, index)).bit_count()
        for queue, mask in again.items():
            mask &= present & ~queue.held.get(page, 0) & ~self._fan_out.to_come(queue, record)
            kept = queue.take(record, present, mask)
            self._records.pages[page].hold(kept)
            held, requeued = held | kept, requeued | mask & kept
        self.requeued += requeued.bit_count()
        if held:
            self._records.keep(record)

    def _to_requeue(
        self, lost: LostQueue, record: Record, found: PageIndex, index: PageIndex | None, doubted: int
    ) -> dict[QueueRebuild, int]:
        """Return which of the record's messages each queue may have lost."""
        page, present, again = record.first >> PAGE_BITS, mask_of(record.present()), dict[QueueRebuild, int]()
        on_the_way = mask_from(page, self._fan_out.first)
        version, explained = self._records.version(record.first) or 0, copy.deepcopy(found)
        for queue in self._queues:
            # A queue's state is rewritten for each message, so a state that is older than the record may have
            # missed some of its messages.
            lacking = doubted if not queue.is_whole or queue.version < version else 0
            if lacking := (lacking | present & self._fan_out.missed(queue, page)) & ~queue.held.get(page, 0):
                again[queue] = queue.wanted(record, lacking)
                explained.hold(again[queue])
        # A queue may hold messages that its present routes do not match, if those routes have changed.
        if index:
            unexplained = present & _fewer(explained, index)
            for queue in () if lost.is_found else self._damaged:
                again[queue] = again.get(queue, 0) | unexplained
            unowned = doubted if lost.is_found else 0 if self._damaged else unexplained
        elif lost.is_found or not (self._queues or self._is_tail_held):
            unowned = present
        else:
            unowned = 0
            for queue in self._damaged:
                unowned |= present & ~on_the_way & ~again.get(queue, 0) & ~queue.held.get(page, 0)
        if lost.is_found or lost.is_possible:
            unowned |= present & on_the_way
        if unowned:
            holding = lost.holding_queue()
            again[holding] = again.get(holding, 0) | unowned
        return again


def _fewer(found: PageIndex, counted: PageIndex) -> int:
    """Return the messages with fewer holders than were counted."""
    fewer = 0
    for ours, theirs in zip_longest(found.holders, counted.holders, fillvalue=0):
        fewer = fewer & ~(ours ^ theirs) | theirs & ~ours
    return fewer
