"""Checks a whole store or backup against the engine's invariants, in bounded memory."""

import sqlite3
from collections import Counter
from contextlib import closing
from typing import Any

from msgspec import DecodeError, Struct, json, msgpack

from ppmq.backup.audit import Audit, Unreadable, decoded, named
from ppmq.backup.file import Advance
from ppmq.backup.log_checks import LogCheck, check_retained
from ppmq.backup.queue_checks import check_index, check_queue
from ppmq.backup.session_checks import check_sessions
from ppmq.engine.calls.entry import CallEntry
from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import TimerState
from ppmq.engine.log.record import decode_messages
from ppmq.engine.publish.idempotency import Producer
from ppmq.engine.publish.receipts import StoredReceipt
from ppmq.engine.publish.transactions import Part, Transaction
from ppmq.engine.schedules.schedule import ScheduleEntry, scheduled_message
from ppmq.engine.topics.catalog import QueueEntry
from ppmq.engine.topics.epochs import refuse_half_restored
from ppmq.engine.topics.registry import TopicEntry, TopicsState
from ppmq.protocol.errors import Error, quoted
from ppmq.storage.chunks import END
from ppmq.storage.interface import Reader, StoreUnusable
from ppmq.storage.scratch import Scratch

_QUEUES = b"\0queue"  # In the scratch file, a topic, a NUL and an id follow this, and give the subscriber.


class Report(Struct):
    topics: int = 0
    queues: int = 0
    messages: int = 0
    faults: int = 0
    findings: list[str] = []  # These are the first few faults of each place.


def verify(reader: Reader, advance: Advance = lambda _: None) -> Report:
    refuse_half_restored(reader)
    try:
        with closing(Scratch()) as scratch:
            return _Verification(Audit(reader, scratch, advance)).run()
    except sqlite3.Error as fault:
        raise Error(f"cannot keep notes in the temporary folder: {fault}") from None


class _Verification:
    def __init__(self, audit: Audit) -> None:
        self._audit, self._report = audit, Report()
        self._retainers = Counter[str]()

    def run(self) -> Report:
        audit = self._audit
        if audit.reader.chunk(b"", END):
            checks = self._format, self._catalog, self._topics, self._transactions, self._ttl_values
            for check in (*checks, self._schedules):
                with audit.within("the store"):
                    check()
            with audit.within("the MQTT sessions"):
                check_sessions(audit)
            with audit.within("the store"):
                self._owners()
        self._report.faults, self._report.findings = audit.fault_count, audit.findings
        return self._report

    def _format(self) -> None:
        self._audit.last_id = self._audit.load(keys.LAST_ID, int, "the last id", 0)
        if (version := self._audit.load(keys.FORMAT, int, "the format version")) > keys.FORMAT_VERSION:
            raise StoreUnusable(f"the store has format {version}, which only a newer ppmq can check")

    def _catalog(self) -> None:
        audit = self._audit
        for key, stored in audit.items(keys.QUEUES):
            with audit.within(f"queue {keys.number(key)}"):
                entry = decoded(stored, QueueEntry, "its entry")
                audit.check(
                    audit.reader.get(keys.TOPICS + entry.topic.encode()),
                    f"its topic {quoted(entry.topic)} is missing",
                )
                audit.expect(_QUEUES + entry.topic.encode() + b"\0" + key, entry.subscriber.encode())
            audit.own(keys.number(key))
        for name, options in audit.items(keys.SUBSCRIBERS):
            with audit.within(f"subscriber {named(name)}"):
                _check_options(options)
        for name, stored in audit.items(keys.PRODUCERS):
            with audit.within(f"producer {named(name)}"):
                decoded(stored, Producer, "its sequence")

    def _topics(self) -> None:
        audit = self._audit
        for name, stored in audit.items(keys.TOPICS):
            self._report.topics += 1
            with audit.within(f"topic {named(name)}"):
                self._topic(name, decoded(stored, TopicEntry, "its entry"))
        state = audit.load(keys.TOPICS_STATE, TopicsState, "the count of topics", TopicsState(TimerState()))
        audit.count("topics", state.count, self._report.topics)
        audit.timers(keys.TOPIC_TIMERS, state.timers, lambda name: f"topic {named(name)}")
        audit.compare(keys.RETAINING, "the listing of retained messages of topic", named)
        for user, count in self._retainers.items():
            audit.expect(keys.RETAINED_COUNTS + user.encode(), msgpack.encode(count))
        audit.compare(keys.RETAINED_COUNTS, "the count of retained messages of user", named)

    def _topic(self, name: bytes, entry: TopicEntry) -> None:
        audit, listed = self._audit, _QUEUES + name + b"\0"
        queues = {
            keys.number(key[-8:]): f"topic {named(name)}, subscriber {named(subscriber)}"
            for key, subscriber in audit.scratch.items(listed, keys.end(listed))
        }
        audit.own(entry.id)
        if entry.holding_queue_id:
            audit.own(entry.holding_queue_id)
            queues[entry.holding_queue_id] = f"topic {named(name)}, its holding queue"
        if entry.wake_ns:
            audit.expect(keys.TOPIC_TIMERS + keys.u64(entry.wake_ns) + name)
        self._report.queues += len(queues)
        for queue_id, place in queues.items():
            with audit.within(place):
                check_queue(audit, entry.id, queue_id)
        log = LogCheck(audit, entry.id)
        self._retainers += check_retained(audit, entry.id, name, log.state.epoch)
        log.run(has_queues=bool(queues))
        self._report.messages += log.messages
        for queue_id, place in queues.items():
            with audit.within(place):
                check_index(audit, queue_id)
        _check_options(entry.options or b"{}")

    def _transactions(self) -> None:
        for name, stored in self._audit.items(keys.TRANSACTIONS):
            with self._audit.within(f"transaction {named(name)}"):
                self._transaction(decoded(stored, Transaction, "its entry"))

    def _transaction(self, transaction: Transaction) -> None:
        audit, prefix, waiting = self._audit, keys.owned(transaction.id), Counter[str]()
        audit.own(transaction.id)
        order = audit.load(prefix + keys.ORDER, list[int], "its order", []) or range(transaction.parts)
        entered = set(order[: transaction.applied_parts])
        for number in (number for number in range(transaction.parts) if number not in entered):
            part = audit.load(prefix + keys.PARTS + keys.u64(number), Part, f"part {number}")
            try:
                messages = decode_messages(audit.reader.get(prefix + keys.BODIES + keys.u64(number)) or b"[]")
            except (DecodeError, UnicodeDecodeError):
                raise Unreadable(f"the messages of part {number} cannot be decoded") from None
            audit.count(f"messages in part {number}", part.count, len(messages))
            waiting[part.topic] += part.count
        for topic in waiting.keys() | transaction.reserved.keys():
            audit.check(
                audit.reader.get(keys.TOPICS + topic.encode()), f"its topic {quoted(topic)} is missing"
            )
            audit.count(
                f"messages for {quoted(topic)}", transaction.reserved.get(topic, (0, 0))[0], waiting[topic]
            )

    def _ttl_values(self) -> None:
        audit = self._audit
        with audit.within("the receipts, idempotency keys, decisions, claims and calls"):
            for key, stored in audit.items(keys.RECEIPTS):
                decoded(stored, StoredReceipt, named(key[8:]))
            for key, stored in audit.items(keys.TTL_VALUES):
                kind = tuple[int, CallEntry] if key.startswith(keys.CALL) else tuple[int, Any]
                expires_ns, _ = decoded(stored, kind, named(key[9:]))
                audit.expect(keys.TTL_TIMERS + keys.u64(expires_ns) + keys.TTL_VALUES + key)
            state = audit.load(keys.TTL_STATE, TimerState, "their count", TimerState())
            audit.timers(keys.TTL_TIMERS, state, lambda key: named(key[10:]))

    def _schedules(self) -> None:
        audit = self._audit
        for name, stored in audit.items(keys.SCHEDULES):
            with audit.within(f"schedule {named(name)}"):
                decoded(stored, ScheduleEntry, "its entry")
                audit.check(audit.reader.get(keys.SCHEDULED_MESSAGES + name), "its message is missing")
        for name, stored in audit.items(keys.SCHEDULED_MESSAGES):
            with audit.within(f"schedule {named(name)}"):
                audit.check(audit.reader.get(keys.SCHEDULES + name), "its entry is missing")
                audit.check(scheduled_message(stored), "its message cannot be decoded")

    def _owners(self) -> None:
        audit, start = self._audit, keys.owned(0)
        for key, _ in audit.items(keys.TRASH):
            audit.own(keys.number(key))
        while page := audit.reader.chunk(start, keys.end(start[:1])):
            for owner in dict.fromkeys(key[: len(keys.owned(0))] for key, _ in page):
                owner_id = keys.number(owner[1:])
                audit.check(audit.is_owned(owner_id), f"the keys of id {owner_id} belong to nothing")
            start = keys.end(owner) + b"\0"


def _check_options(options: bytes) -> None:
    try:
        json.decode(options, type=dict)
    except (DecodeError, UnicodeDecodeError):
        raise Unreadable("its options cannot be decoded") from None
