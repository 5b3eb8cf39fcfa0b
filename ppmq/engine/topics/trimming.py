"""Drops a topic's oldest records to keep it within MaxBytes, with `WhenFull: drop`."""

from collections.abc import Callable

from ppmq.engine.core import effort
from ppmq.engine.core.bitmaps import single
from ppmq.engine.core.context import Context, SlicedWork
from ppmq.engine.log.cursors import Cursors
from ppmq.engine.log.history import History
from ppmq.engine.log.log import Log
from ppmq.engine.queue.queue import Queue


class Trimmer:
    """A publish frees no more than about twice its own size, so a lowered limit acts gradually."""

    def __init__(
        self,
        context: Context,
        log: Log,
        cursors: Cursors,
        history: History,
        queues: Callable[[], list[Queue]],
    ) -> None:
        self._context, self._log, self._cursors, self._history = context, log, cursors, history
        self._queues = queues
        self._limit_bytes = 0
        self._allowed_bytes = 0  # The publishes so far allow this much more to be dropped.
        self.is_running = False

    def trim(self, limit_bytes: int, incoming_bytes: int) -> None:
        """Do what this turn has room for, and leave the rest to the background."""
        self._limit_bytes = limit_bytes
        self._allowed_bytes += 2 * incoming_bytes
        if not self.is_running:
            self.is_running = True
            work = self._run()
            for _ in work:
                self._context.background.append(work)
                break

    def _run(self) -> SlicedWork:
        log, context = self._log, self._context
        if log.state.size_bytes > self._limit_bytes:
            log.reclaim()
        while self._allowed_bytes > 0 and log.state.size_bytes > self._limit_bytes and not log.closed:
            record = log.oldest_record()
            if not record or (log.state.fan_out and record.offsets[-1] >= log.state.fan_out[0]):
                break  # The queues have yet to get this record, and trimming is called again once they have.
            for queue in self._queues():
                if context.is_spent():
                    yield
                if not (queue.store.closed or log.closed):
                    queue.store.drop_record(record, "max_bytes")
                    context.effort += 2 * effort.QUEUE_PAGE
            if log.closed:
                break
            self._cursors.overtake(record.offsets[-1])
            self._history.drop_to(record.offsets[-1])
            log.free_if_unheld(*single(record.first))
            log.reclaim()
            self._allowed_bytes -= len(record.stored)
            if context.is_spent() and log.state.size_bytes > self._limit_bytes:
                yield
        self._allowed_bytes, self.is_running = 0, False
