"""Hands a log's messages to its queues over several turns, where one turn could not afford that.

The log then has the messages, durably, and its state says how far the queues have got. So the work resumes
after a crash. Later messages wait behind them, which keeps the order.
"""

from collections.abc import Callable, Generator, Iterable
from operator import attrgetter

from ppmq.engine.core import effort
from ppmq.engine.core.context import Context, SlicedWork
from ppmq.engine.log.batch import Appended
from ppmq.engine.log.log import Log
from ppmq.engine.queue.queue import Queue, content_effort

_SLICE_EFFORT = 4 * effort.SLICE  # Publishers wait for this work, so it takes larger slices than other work.


def wait_for_queues(logs: Iterable[Log]) -> Generator[None, None, None]:
    """Yield until the queues have what these logs have now. Later messages do not lengthen the wait."""
    for log, last_offset in [(log, log.state.last_offset) for log in logs if log.state.fan_out]:
        while not log.closed and log.state.fan_out and log.state.fan_out[0] <= last_offset:
            yield


class SlicedFanOut:
    def __init__(
        self, context: Context, log: Log, queues: Iterable[Queue], on_enqueued: Callable[[int], None]
    ) -> None:
        """`queues` is a live view of the topic's queues. `on_enqueued` is told each record's size."""
        self._context, self._log, self._queues, self._on_enqueued = context, log, queues, on_enqueued
        # `finish` uses up this same generator, so that none is left in the background beside a later one.
        self._work: SlicedWork = iter(())
        if log.state.fan_out:
            self._run_from(*log.state.fan_out)

    def start(self, first: int) -> None:
        """Take over every message from this offset on, until the queues have caught up with the log."""
        if not self._log.state.fan_out:
            self._run_from(first, 0)

    def finish(self) -> None:
        """Do all that is left at once. Each turn's worth is committed, so that memory stays bounded."""
        context = self._context
        for _ in self._work:
            context.writes.commit()
            context.page_caches.trim()
            context.effort = 0

    def _run_from(self, offset: int, queue_id: int) -> None:
        self._advance(offset, queue_id)
        self._work = self._run()
        self._context.background.append(self._work)

    def _advance(self, offset: int, queue_id: int) -> None:
        """The record with this offset has reached the queues up to this id, and all before it every queue."""
        log = self._log
        log.state.fan_out = (offset, queue_id) if offset <= log.state.last_offset else None
        log.set_watermark(self, offset if log.state.fan_out else None)
        log.mark_dirty()
        self._context.writes.must_be_whole = True  # A start redoes nothing behind an unfinished fan-out.

    def _run(self) -> SlicedWork:
        log, context = self._log, self._context
        while log.state.fan_out and not log.closed:
            (first, done_id), until = log.state.fan_out, context.effort + _SLICE_EFFORT
            record = log.record(first)
            bound = [queue for queue in self._queues if queue.routes]
            queues = sorted((queue for queue in bound if queue.id > done_id), key=attrgetter("id"))
            new = Appended.of_record(record, first, len(bound))
            context.effort += len(new.messages) + len(queues) // 4 + len(record.stored) // effort.BYTES_A_UNIT
            added = content_effort(new.messages, new.fields, new.deduped)
            for queue in queues:
                context.effort += added + queue.enqueue_effort(len(new.messages), new.fields, new.deduped)
                queue.enqueue(new)
                if context.effort >= until and queue is not queues[-1]:
                    self._advance(first, queue.id)
                    break
            else:
                self._advance(record.first + record.count, 0)
                self._on_enqueued(len(record.stored))
            if log.state.fan_out and context.is_spent():
                yield
