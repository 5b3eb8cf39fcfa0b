"""Moves messages out of a topic's holding queue, to the subscribers whose routes match them."""

from collections.abc import Callable
from itertools import chain

from ppmq.engine.core import keys
from ppmq.engine.core.context import Context, SlicedWork
from ppmq.engine.queue import scans
from ppmq.engine.queue.queue import Queue
from ppmq.engine.queue.queue_store import DELAYED, QueueStore, Reference
from ppmq.engine.topics.topic import HOLDING, Topic


class BacklogTransfers:
    """A message goes to the first queue that is bound for it. What no route matches stays behind.

    A queue delivers nothing while it receives its backlog, so that newer messages do not pass older ones.
    A key in the store marks it meanwhile, and the transfer starts over after a crash.
    """

    def __init__(self, context: Context, on_emptied: Callable[[Topic], None]) -> None:
        self._context, self._on_emptied = context, on_emptied
        self._waiting: dict[Topic, dict[Queue, None]] = {}  # A topic is in here while its transfer runs.

    def is_running(self, topic: Topic) -> bool:
        return topic in self._waiting

    def resume(self, topic: Topic, queue: Queue) -> None:
        """Go on with a transfer that an earlier engine left unfinished, if there is one."""
        if HOLDING in topic.queues and self._context.writes.get(_marker(queue)) is not None:
            self.start(topic, queue)

    def start(self, topic: Topic, queue: Queue) -> None:
        """The queue has a new route. Give it what matches, if the topic has a holding queue."""
        if HOLDING not in topic.queues:
            return
        if topic not in self._waiting:
            self._context.background.append(self._run(topic))
        self._waiting.setdefault(topic, {})[queue] = None
        queue.receiving_backlog = True
        self._context.writes.put(_marker(queue), b"")

    def _run(self, topic: Topic) -> SlicedWork:
        source, waiting = topic.queues[HOLDING].store, self._waiting[topic]
        while targets := list(waiting):
            waiting.clear()
            # The delayed ones come first, because one that becomes ready meanwhile moves to a ready lane.
            lanes = scans.Selection(DELAYED, DELAYED), scans.Selection(0, DELAYED - 1)
            for reference in chain.from_iterable(
                scans.select(source, some) for some in lanes if not source.closed
            ):
                if reference is None:
                    yield
                else:
                    _transfer(source, reference, targets)
            for queue in targets:
                if queue not in waiting and not queue.store.closed:
                    queue.receiving_backlog = False
                    self._context.writes.delete(_marker(queue))
                    queue.wake()
        del self._waiting[topic]
        if not source.closed and source.is_empty():
            self._on_emptied(topic)


def _transfer(source: QueueStore, reference: Reference, targets: list[Queue]) -> None:
    record = source.log.record(reference.offset)
    header = record.header(reference.offset)
    target = next((queue.store for queue in targets if queue.wants(header.route_key)), None)
    if target is None:
        return
    source.remove(reference)
    source.state.enqueued -= 1  # From now on the target accounts for it.
    if record.deduped:
        source.index.remove((header.key,))
    if record.deduped and not target.index.add(header.key, reference.position, reference.priority):
        # A newer version of its key has reached the target meanwhile.
        target.state.enqueued += 1
        target.state.replaced += 1
        target.mark_dirty()
    else:
        target.add(reference)


def _marker(queue: Queue) -> bytes:
    return keys.owned(queue.id) + keys.RECEIVING_BACKLOG
