"""A consumer that subscribes with `keep` can reclaim what it was running once the daemon has restarted.

Delivering writes nothing, so the store knows only the names of such consumers and the messages that they have
extended or that were replaced while they held them. After a start those stay in flight for RECLAIM_NS. Which
others they had just begun is unknown, so the whole queue waits for them too, for the much shorter RETURN_NS.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from msgspec import Struct, msgpack

from ppmq.engine.core import effort, keys
from ppmq.engine.core.bitmaps import single
from ppmq.engine.core.client import Client, SubscribeOptions
from ppmq.engine.core.context import Context
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.queue.groups import Groups
from ppmq.engine.queue.in_flight import Consumer, InFlightBatch, InFlightTable, Worker
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.engine.queue.reference import DELAYED, Reference
from ppmq.engine.queue.retries import Retries
from ppmq.protocol.limits import SECOND_NS

RETURN_NS = SECOND_NS
RECLAIM_NS = 10 * SECOND_NS
_MOST_STORED = 1000  # No more of a queue's messages than this are stored.


class Superseded(Struct, array_like=True):
    """A job that a newer version has replaced, so that neither the queue nor the log has it any more."""

    offset: int
    key: str
    head_position: int  # At this position it holds a group. With 0 it holds none.


# By each consumer's name, these are its superseded jobs and the offsets that it has extended.
StoredKeepers = dict[str, list[int | Superseded]]


class _NoConnection:
    """This is the sink of a consumer that has yet to return."""

    def has_room(self) -> bool:
        return False

    is_clear = keeps_up = has_room

    def send(self, frame: bytes) -> None:
        """It gets no delivery. A notice that its call is cancelled is dropped, and it cannot reclaim that."""


class KeptJobs:
    def __init__(
        self,
        context: Context,
        queue_id: int,
        store: QueueStore,
        in_flight: InFlightTable,
        retries: Retries,
        groups: Groups,
    ) -> None:
        self._context, self._store, self._in_flight, self._retries = context, store, in_flight, retries
        self._groups = groups
        self._key = keys.owned(queue_id) + keys.KEEPERS
        self._present: dict[Consumer, str] = {}
        # By name, these stand in for the consumers that have not returned since the start.
        self._awaited: dict[str, Consumer] = {}
        self._timer: Timer | None = None
        self.holds_queue = False
        self.superseded_keys: set[str] = set()  # The stored list has these, and changes when one is settled.

    def load(self) -> None:
        """Call this once the whole queue is loaded."""
        if not (stored := self._store.state.has_keepers and self._context.writes.get(self._key)):
            return
        for name, jobs in msgpack.decode(stored, type=StoredKeepers).items():
            client = Client(_NoConnection())
            client.peer = "a worker that has yet to reconnect"
            stand_in = self._awaited[name] = Consumer(Worker(client), SubscribeOptions(), restricted=False)
            for job in jobs:
                if isinstance(job, Superseded):
                    self._restore_superseded(stand_in, job)
                elif (found := self._store.by_offset(job)) and (sent := self._put_in_flight(stand_in, found)):
                    sent.extended_ns = sent.sent_ns
        self.holds_queue = True
        self._timer = Timer(self._context.monotonic, self._on_timer)
        self._timer.fire_by(self._context.monotonic.now_ns() + RETURN_NS)

    def update(self, consumer: Consumer, name: str | None) -> None:
        """The consumer keeps its jobs under this name from now on. With None it does not, or has gone."""
        if self._present.get(consumer) != name:
            if name:
                self._present[consumer] = name
            else:
                del self._present[consumer]
            self.mark_dirty()

    def has_keepers(self) -> bool:
        """Say whether any consumer keeps its jobs. The stored state learns that only at the next commit."""
        return bool(self._present or self._awaited)

    def superseded(self, sent: InFlightBatch) -> None:
        """A newer version has replaced a message of this batch."""
        if sent.consumer in self._present or self._awaited:
            self.mark_dirty()

    def settled(self, message_keys: list[str]) -> None:
        """The messages with these keys have left flight."""
        if not self.superseded_keys.isdisjoint(message_keys):
            self.mark_dirty()

    def reclaim(
        self, consumer: Consumer, offsets: list[int], may_receive: Callable[[int], bool]
    ) -> list[int]:
        """Give an awaited consumer those of these messages that no other has, and return their offsets."""
        if not (stand_in := self._awaited.pop(consumer.options.keep or "", None)):
            return []
        reclaimed = []
        for offset in offsets:
            self._context.effort += effort.TIMED_MESSAGE
            if offset not in self._in_flight.superseded and not (
                (reference := self._store.by_offset(offset)) and may_receive(offset)
            ):
                continue
            if sent := self._in_flight.by_offset.get(offset):
                if sent.consumer is stand_in:
                    self._in_flight.hand_over(sent, consumer)
                    reclaimed.append(offset)
            elif reference and self._put_in_flight(consumer, reference):
                reclaimed.append(offset)
        self._release(stand_in)
        return reclaimed

    def mark_dirty(self) -> None:
        """Call this when a consumer that keeps its jobs has extended one for the first time."""
        self._context.writes.mark_dirty(self)

    def save(self) -> None:
        if self._store.closed:
            return
        stored: StoredKeepers = {}
        room, self.superseded_keys = _MOST_STORED, set()
        for consumer, name in (*self._present.items(), *((c, name) for name, c in self._awaited.items())):
            jobs = list(islice(self._jobs(consumer), room))
            stored.setdefault(name, []).extend(jobs)
            self.superseded_keys.update(job.key for job in jobs if isinstance(job, Superseded))
            room -= len(jobs)
            self._context.effort += 1 + len(consumer.in_flight)
        self._context.writes.put(self._key, msgpack.encode(stored) if stored else None)
        if self._store.state.has_keepers != bool(stored):
            self._store.state.has_keepers = bool(stored)
            self._store.mark_dirty()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _jobs(self, consumer: Consumer) -> Iterator[int | Superseded]:
        """Yield what is to be stored of the messages that the consumer holds."""
        superseded = self._in_flight.superseded
        for sent in consumer.in_flight:
            if sent.extended_ns or (superseded and not sent.mask):
                for offset, key in sent.unsettled.items():
                    if offset in superseded:
                        yield Superseded(offset, key, self._groups.superseded.get(key, 0))
                    elif sent.extended_ns:
                        yield offset

    def _restore_superseded(self, stand_in: Consumer, job: Superseded) -> None:
        sent = InFlightBatch(stand_in, 0, 0, 0, [job.offset], [job.key], True, {})  # It lies in no lane.
        sent.sent_ns = sent.extended_ns = self._context.monotonic.now_ns()
        self._in_flight.add(sent)
        self._in_flight.superseded.add(job.offset)
        self.superseded_keys.add(job.key)
        if job.head_position:
            self._groups.superseded[job.key] = job.head_position

    def _put_in_flight(self, consumer: Consumer, reference: Reference) -> InFlightBatch | None:
        """Do what a delivery does, without sending the message. Do nothing unless it is ready."""
        offset, (page, mask) = reference.offset, single(reference.position)
        record, lane = self._store.log.record(offset), self._store.lanes[reference.lane]
        key = record.key(offset)
        if reference.lane >= DELAYED or not lane.waiting(page) & mask or key in self._in_flight.by_key:
            return None
        references = {offset: reference} if reference.has_metadata() else {}
        sent = InFlightBatch(
            consumer, reference.lane, page, mask, [offset], [key], record.deduped, references
        )
        sent.sent_ns = self._context.monotonic.now_ns()
        lane.reserve(page, mask)
        self._in_flight.add(sent)
        return sent

    def _release(self, stand_in: Consumer) -> None:
        for sent in list(stand_in.in_flight):
            self._retries.take_back(sent, None)
        if not self._awaited:
            self.holds_queue = False
            self.close()
            self._store.owner.wake()
        self.mark_dirty()

    def _on_timer(self) -> None:
        if self.holds_queue and self._timer:
            self.holds_queue = False
            self._store.owner.wake()
            self._timer.fire_by(self._context.monotonic.now_ns() + RECLAIM_NS - RETURN_NS)
            return
        stand_ins, self._awaited = self._awaited.values(), {}
        for stand_in in stand_ins:
            self._release(stand_in)
