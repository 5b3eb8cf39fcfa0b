"""Keeps each call's entry in step with its message, from the publish to the end of its time to live."""

from collections.abc import Iterable

from msgspec import Struct, json, structs

from ppmq.engine.calls.entry import CALLS, CallEntry, Outcome, call_key, decode_entry, names_in
from ppmq.engine.calls.waiters import Waiters
from ppmq.engine.core import effort
from ppmq.engine.core.access import Access, address
from ppmq.engine.core.client import Client
from ppmq.engine.core.context import Context
from ppmq.engine.core.ttl_store import TtlStore
from ppmq.engine.log.batch import Batch, delay_ns
from ppmq.engine.log.log import Log
from ppmq.engine.queue.in_flight import InFlightBatch
from ppmq.engine.queue.observer import QueueObserver
from ppmq.engine.queue.queue import Queue
from ppmq.engine.queue.reference import Reference
from ppmq.engine.topics.registry import TopicRegistry
from ppmq.engine.topics.topic import Topic
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import SECOND_NS
from ppmq.protocol.times import format_instant

_DAY_NS = 24 * 3600 * SECOND_NS
_ENTRY_BYTES = 160  # An entry and its timer take about this much, besides the names.
_CANCELLED = "cancelled"
_VANISHED = "it was replaced, expired, purged or dropped, or its queue was deleted"


class Call(Struct, gc=False):
    """An entry that has been loaded."""

    key: bytes
    expires_ns: int
    entry: CallEntry


class _Header(Struct, rename="pascal", gc=False):
    call: str | None = None
    max_attempts: int = 0


_decode_header = json.Decoder(_Header).decode


class Calls(QueueObserver):
    def __init__(self, context: Context, ttl_store: TtlStore) -> None:
        self._context, self._writes, self._now_ns = context, context.writes, context.wall.now_ns
        self._ttl_store = ttl_store
        self.topics: TopicRegistry  # This is set later, because the queues are given their observer first.
        self.waiters = Waiters(context, self._notice)
        self._for_holders: list[tuple[Client, bytes]] = []  # These frames wait for the commit.
        ttl_store.expire_by(CALLS, self._expire)

    # These methods only read.

    def load(self, key: bytes) -> Call | None:
        if not (stored := self._writes.get(key)):
            return None
        self._context.effort += effort.KEYED_MESSAGE + len(stored) // effort.BYTES_A_UNIT
        return Call(key, *decode_entry(stored))

    def at(self, topic: str, log: Log, offset: int) -> Call | None:
        """Return the call whose message this is, if it is one. The log must still have the message."""
        call_id = self._header(log, offset).call
        call = self.load(call_key(topic, call_id)) if call_id else None
        return call if call and call.entry.offset == offset else None

    def readable(self, key: bytes, access: Access) -> Call:
        """Raise Refused unless the call exists, and this is its enqueuer, a subscriber of it or an admin."""
        (name, call_id), call = names_in(key), self.load(key)
        if call is None:
            cause = f"topic {quoted(name)} has no call {quoted(call_id)}; its result may have expired"
            raise Refused(Code.UNKNOWN_CALL, cause)
        if not access.owns(call.entry.owner):
            topic, route_key = self.topic_of(call), call.entry.route_key
            queues = topic.queues.items() if topic else ()
            serves = any(each and access.acts_as(each) and queue.wants(route_key) for each, queue in queues)
            access.require(serves and access.may_receive(address(name, route_key)), "use another's call")
        return call

    def topic_of(self, call: Call) -> Topic | None:
        """Return the call's topic, or None if it is deleted or a salvage has reused the call's offset."""
        (name, call_id), offset = names_in(call.key), call.entry.offset
        if not (topic := self.topics.get(name)) or topic.id != call.entry.topic_id:
            return None
        return (
            None if topic.log.is_queued(offset) and self._header(topic.log, offset).call != call_id else topic
        )

    def status(self, call: Call) -> dict[str, object]:
        """Describe the call as a reply does."""
        entry, state = call.entry, str(call.entry.outcome)
        if entry.outcome is None:
            state, entry = self._open_state(call)
        times = {"enqueued": entry.enqueued_ns, "started": entry.started_ns, "ended": entry.ended_ns}
        texts = {name: getattr(entry, name) for name in ("result", "progress", "reason", "detail")}
        return {
            "state": state,
            "attempts": entry.attempts,
            **{name: format_instant(at_ns) for name, at_ns in times.items() if at_ns},
            **{name: text for name, text in texts.items() if text is not None},
        }

    # These methods change calls.

    def open(self, topic: Topic, batch: Batch, first: int, owner: str) -> None:
        """Make entries for the calls among messages that get the offsets from `first` on."""
        if not topic.log.state.has_calls:
            topic.log.state.has_calls = True
            topic.log.mark_dirty()
        now_ns = self._now_ns()
        for offset, message in enumerate(batch.messages, first):
            if message.call:
                key = call_key(topic.name, message.call)
                ttl_ns = delay_ns(message.result_ttl) if message.result_ttl else _DAY_NS
                entry = CallEntry(topic.id, offset, owner, message.route_key, ttl_ns, now_ns)
                self._store(Call(key, 0, entry))
                self._writes.added_bytes += _ENTRY_BYTES + 2 * len(key)

    def finish(self, call: Call, queue: Queue, sent: InFlightBatch, result: str | None) -> None:
        """The call's message, which was in flight in this batch, has been acked."""
        call.entry = self._with_attempts(call.entry, sent.reference(call.entry.offset), sent)
        call.entry.result = result
        self._writes.added_bytes += len(result or "")
        self._end(call, queue.log, "done")

    def discard_result(self, call: Call, queue: Queue, sent: InFlightBatch, reason: str) -> None:
        """The call's message has been acked, with a result that cannot be kept."""
        call.entry = self._with_attempts(call.entry, sent.reference(call.entry.offset), sent)
        call.entry.reason, call.entry.detail = reason, None
        self._end(call, queue.log, "failed")

    def set_progress(self, call: Call, progress: str | None) -> None:
        call.entry.progress = progress
        self._store(call)

    def cancel(self, call: Call) -> None:
        """End the call if it is queued or running, and tell whoever holds it."""
        topic, offset = self.topic_of(call), call.entry.offset
        state, entry = self._open_state(call)
        if call.entry.outcome or topic is None or state == _CANCELLED:
            return
        for queue in topic.queues.values():
            if sent := queue.in_flight.by_offset.get(offset):
                where = {"topic": topic.name, "subscriber": queue.subscriber.name, "messages": []}
                notice = json.encode({**where, "epoch": topic.log.state.epoch, "cancelled": [offset]})
                self._for_holders.append((sent.consumer.client, notice + b"\n"))
                self._context.dispatchers[self] = None
            if reference := queue.store.by_offset(offset):
                queue.store.drop(reference, _CANCELLED)
            elif sent:  # A newer version has replaced it, so it is only in flight.
                queue.in_flight.remove(sent, (offset,))
        call.entry = structs.replace(entry, reason="it was cancelled", detail=None)
        self._end(call, topic.log, "cancelled")

    def dispatch(self) -> None:
        """Tell workers of their cancelled calls.

        These frames are sent without a check for room, since each stands for a message that the worker was
        sent.
        """
        for client, frame in self._for_holders:
            if not client.pushed:
                client.sink.send(frame)
        self._for_holders.clear()

    def disconnect(self, client: Client) -> None:
        self.waiters.disconnect(client)
        self._for_holders = [pair for pair in self._for_holders if pair[0] is not client]

    # These are the methods of a QueueObserver.

    def attempt_limit(self, log: Log, offset: int) -> int | None:
        return self._header(log, offset).max_attempts or None

    def died(self, topic: str, log: Log, offset: int, attempts: int, reason: str, detail: str | None) -> None:
        if (call := self.at(topic, log, offset)) and not call.entry.outcome:
            call.entry = structs.replace(call.entry, attempts=attempts, reason=reason, detail=detail)
            self._end(call, log, "failed")

    def redriven(self, topic: str, log: Log, offset: int) -> None:
        if (call := self.at(topic, log, offset)) and call.entry.outcome == "failed":
            call.entry = CallEntry(*structs.astuple(call.entry)[:6])
            self._store(call)

    def left(self, log: Log, offsets: Iterable[int] | None) -> None:
        self.waiters.look_again(log.state.epoch, offsets)

    def _header(self, log: Log, offset: int) -> _Header:
        line = log.record(offset).line(offset)
        self._context.effort += effort.KEYED_MESSAGE + len(line) // effort.BYTES_A_UNIT
        return _decode_header(line)

    def _open_state(self, call: Call) -> tuple[str, CallEntry]:
        """Return the state of a call that has no outcome, and its entry with what its queue knows."""
        topic, entry = self.topic_of(call), call.entry
        queues = topic.queues.values() if topic else ()
        self._context.effort += effort.KEYED_MESSAGE * len(queues)
        for queue in queues:
            if sent := queue.in_flight.by_offset.get(entry.offset):
                worker = sent.consumer.worker
                self._context.effort += worker.held if sent.consumer.options.concurrency else 0
                if entry.offset in worker.read_ahead().get(sent, ()):
                    return "queued", self._with_attempts(entry, sent.reference(entry.offset), None)
                return "running", self._with_attempts(entry, sent.reference(entry.offset), sent)
        for queue in queues:
            if reference := queue.store.by_offset(entry.offset):
                return "queued", self._with_attempts(entry, reference, None)
        if topic and _is_on_its_way(topic.log, entry.offset):
            return "queued", entry
        return _CANCELLED, structs.replace(entry, reason=_VANISHED)

    def _with_attempts(self, entry: CallEntry, reference: Reference, sent: InFlightBatch | None) -> CallEntry:
        return structs.replace(
            entry,
            attempts=reference.attempts + bool(sent),
            reason=reference.reason,
            detail=reference.detail,
            started_ns=self._now_ns() - self._context.monotonic.now_ns() + sent.sent_ns if sent else 0,
        )

    def _end(self, call: Call, log: Log, outcome: Outcome) -> None:
        call.entry.outcome, call.entry.ended_ns = outcome, self._now_ns()
        self._store(call)
        self.left(log, (call.entry.offset,))

    def _store(self, call: Call, least_ns: int = 0) -> None:
        """Write the entry and its timer. An open call's timer is a day at least, so that it seldom fires."""
        ttl_ns = max(call.entry.ttl_ns, least_ns if call.entry.outcome else _DAY_NS)
        self._context.effort += effort.TIMED_MESSAGE
        call.expires_ns = self._ttl_store.replace(call.key, call.expires_ns, call.entry, ttl_ns)

    def _expire(self, key: bytes) -> None:
        """The entry stays for as long as its message does, even as a dead letter, which may be redriven."""
        call = self.load(key)
        assert call, "a timer outlived its call"
        topic, entry = self.topic_of(call), call.entry
        if not entry.outcome:
            if self._open_state(call)[0] == _CANCELLED:
                entry.outcome, entry.reason = "cancelled", _VANISHED
            self._store(call)
        elif entry.outcome == "failed" and topic and topic.log.is_queued(entry.offset):
            self._store(call, _DAY_NS)
        else:
            self._ttl_store.delete(key)

    def _notice(self, key: bytes, access: Access) -> tuple[str, int] | bytes:
        """Return the frame for a call's waiter, or the epoch and offset of the call if it has not ended."""
        topic, call_id = names_in(key)
        try:
            call = self.readable(key, access)
        except Refused as refusal:
            status: dict[str, object] = {"error": {"code": refusal.code, "message": refusal.message}}
        else:
            if (status := self.status(call))["state"] in ("queued", "running"):
                return self.topics[topic].log.state.epoch, call.entry.offset
        return json.encode({"topic": topic, "call": call_id, **status}) + b"\n"


def _is_on_its_way(log: Log, offset: int) -> bool:
    """Say whether the message has yet to reach some of the log's queues."""
    return log.state.fan_out is not None and offset >= log.state.fan_out[0]
