"""Prepared publishes: stored unseen, with room reserved, until one decision publishes or discards them."""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct, json, msgpack
from sortedcontainers import SortedDict

from ppmq.config.settings import TransactionSettings
from ppmq.engine.core import keys
from ppmq.engine.core.context import SLICE, Context, SlicedWork
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.core.trash import Trash
from ppmq.engine.core.ttl_store import TtlStore, ttl_key
from ppmq.engine.log.batch import KEY, Batch, HistoryRetention, PublishOptions, make_batch
from ppmq.engine.log.record import decode_messages
from ppmq.engine.publish.idempotency import Idempotency
from ppmq.engine.publish.producer_groups import ProducerGroups
from ppmq.engine.publish.publisher import Publisher
from ppmq.engine.topics.registry import TopicRegistry
from ppmq.engine.topics.topic import Topic

_SLICE_BYTES = 1 << 20


class Part(Struct, array_like=True):
    topic: str
    count: int
    size_bytes: int
    key_and_payload_only: bool  # Nothing reads this, but stored parts have it in this place.
    # These three are the fields of PublishOptions.
    publisher: bytes | None
    retention: HistoryRetention | None
    idempotency_ttl_ns: int | None


class Transaction(Struct, array_like=True):
    id: int
    name: str
    owner: str
    since_ns: int
    group: str | None = None
    producer: str | None = None
    due_ns: int = 0  # Its producer is next asked at this time. It is 0 once it is parked or committed.
    checks: int = 0
    parts: int = 0
    reserved: dict[str, tuple[int, int]] = {}  # By topic, it holds room for this many messages and bytes.
    commit_seq: int = 0  # Once it is committed, this orders it among those that are still being applied.
    applied_parts: int = 0

    def state(self) -> str:
        return "parked" if not self.due_ns else "checking" if self.checks else "open"


class Decision(Struct, array_like=True):
    owner: str
    committed: bool


class Transactions:
    def __init__(
        self,
        context: Context,
        settings: TransactionSettings,
        topics: TopicRegistry,
        publisher: Publisher,
        idempotency: Idempotency,
        ttl_store: TtlStore,
        trash: Trash,
    ) -> None:
        self._context, self._writes, self.settings = context, context.writes, settings
        self._topics, self._publisher, self._idempotency = topics, publisher, idempotency
        self._ttl_store, self._trash = ttl_store, trash
        self.groups = ProducerGroups()
        self.open: SortedDict[str, Transaction] = SortedDict()
        self._applying: deque[tuple[Transaction, Sequence[int]]] = deque()  # Each has its parts' numbers.
        self._timers: dict[str, Timer] = {}
        self._to_check: dict[str, None] = {}
        stored = [
            msgpack.decode(value, type=Transaction) for _, value in self._writes.items(keys.TRANSACTIONS)
        ]
        for transaction in sorted(stored, key=lambda transaction: transaction.commit_seq):
            for name, (count, size_bytes) in transaction.reserved.items():
                topics[name].reserved += count
                topics[name].reserved_bytes += size_bytes
            if transaction.commit_seq:
                order = self._writes.get(keys.owned(transaction.id) + keys.ORDER)
                numbers = msgpack.decode(order) if order else range(transaction.parts)
                self._applying.append((transaction, numbers))
            else:
                self.open[transaction.name] = transaction
                self._set_timer(transaction)
        if self._applying:
            context.background.append(self.apply(self._applying[-1][0]))

    def decision(self, name: str) -> Decision | None:
        for transaction, _ in self._applying:
            if transaction.name == name:
                return Decision(transaction.owner, committed=True)
        stored = self._ttl_store.get(ttl_key(keys.DECISION, 0, name))
        return Decision(*stored) if stored else None

    def begin(self, name: str, owner: str) -> Transaction:
        self.open[name] = Transaction(self._context.new_id(), name, owner, self._context.wall.now_ns())
        return self.open[name]

    def part_number(self, transaction: Transaction, name: str) -> int | None:
        stored = self._writes.get(keys.owned(transaction.id) + keys.PART_NAMES + name.encode())
        return None if stored is None else keys.number(stored)

    def part(self, transaction: Transaction, number: int) -> Part:
        stored = self._writes.get(_part_key(transaction, keys.PARTS, number))
        return msgpack.decode(stored or b"", type=Part)

    def prepare(self, transaction: Transaction, name: str | None, topic: Topic, batch: Batch) -> None:
        """Add a part, or replace the one of this name. The caller then calls `restart_timeout`."""
        writes, options = self._writes, batch.options
        number = self.part_number(transaction, name) if name else None
        if number is None:
            number, transaction.parts = transaction.parts, transaction.parts + 1
            if name:
                writes.put(keys.owned(transaction.id) + keys.PART_NAMES + name.encode(), keys.u64(number))
        else:
            old = self.part(transaction, number)
            self._reserve(transaction, old.topic, -old.count, -old.size_bytes)
            writes.freed_bytes += old.size_bytes
        part = Part(
            topic.name,
            len(batch.messages),
            batch.size_bytes,
            not batch.fields & ~KEY,
            options.publisher,
            options.retention,
            options.idempotency_ttl_ns,
        )
        writes.put(_part_key(transaction, keys.PARTS, number), msgpack.encode(part))
        writes.put(_part_key(transaction, keys.BODIES, number), json.encode(batch.messages))
        writes.added_bytes += batch.size_bytes
        self._reserve(transaction, topic.name, part.count, part.size_bytes)

    def restart_timeout(self, transaction: Transaction, timeout_ns: int | None) -> None:
        transaction.checks = 0
        transaction.due_ns = self._context.wall.now_ns() + (timeout_ns or self.settings.timeout_ns)
        self._set_timer(transaction)
        self._store(transaction)

    def commit(self, transaction: Transaction, order: list[int] | None) -> None:
        """Store the decision. `apply` then publishes the parts."""
        self._decide(transaction, committed=True)
        transaction.commit_seq = self._applying[-1][0].commit_seq + 1 if self._applying else 1
        if order is not None:
            self._writes.put(keys.owned(transaction.id) + keys.ORDER, msgpack.encode(order))
        self._applying.append((transaction, range(transaction.parts) if order is None else order))
        self._store(transaction)

    def discard(self, transaction: Transaction, committed: bool = False) -> None:
        """Roll back, or count as committed a repeat of what another transaction has published."""
        self._decide(transaction, committed)
        self._end(transaction)

    def apply(self, last: Transaction) -> SlicedWork:
        """Publish committed parts in the order of the decisions, until this transaction's are published."""
        count = size_bytes = 0
        while last.commit_seq:
            transaction, order = self._applying[0]
            if transaction.applied_parts == len(order):
                self._applying.popleft()
                self._end(transaction)
            elif count >= 4 * SLICE or size_bytes >= _SLICE_BYTES or (count and self._context.is_spent()):
                count = size_bytes = 0
                yield
            else:
                part = self._apply_part(transaction, order[transaction.applied_parts])
                count, size_bytes = count + part.count + 10, size_bytes + part.size_bytes

    def check_again(self, group: str) -> None:
        """A producer has joined the group. It may know what became of the transactions that timed out."""
        for transaction in self.open.values():
            if transaction.group == group and transaction.state() != "open":
                self._check(transaction)

    def dispatch(self) -> None:
        for transaction in filter(None, map(self.open.get, self._to_check)):
            if transaction.group:
                self.groups.send_check(transaction.group, transaction.owner, transaction.name)
        self._to_check.clear()

    def _apply_part(self, transaction: Transaction, number: int) -> Part:
        """The part got its room when it was prepared, so it is not checked for room again."""
        part, key = self.part(transaction, number), _part_key(transaction, keys.BODIES, number)
        topic = self._topics[part.topic]
        options = PublishOptions(part.publisher, part.retention, part.idempotency_ttl_ns)
        batch = make_batch(decode_messages(self._writes.get(key) or b""), options)
        if split := self._idempotency.split_duplicates(topic.name, topic, batch):
            batch = split.fresh
        if batch.messages:
            self._publisher.publish(topic, batch, transaction.owner)
            self._publisher.flush()  # The room that the part had reserved is given up below.
        self._writes.delete(key)
        self._writes.freed_bytes += part.size_bytes
        self._reserve(transaction, part.topic, -part.count, -part.size_bytes)
        transaction.applied_parts += 1
        self._store(transaction)
        return part

    def _reserve(self, transaction: Transaction, name: str, count: int, size_bytes: int) -> None:
        topic = self._topics[name]
        topic.reserved += count
        topic.reserved_bytes += size_bytes
        had, had_bytes = transaction.reserved.pop(name, (0, 0))
        if had + count:
            transaction.reserved[name] = (had + count, had_bytes + size_bytes)

    def _decide(self, transaction: Transaction, committed: bool) -> None:
        del self.open[transaction.name]
        transaction.due_ns = 0
        self._set_timer(transaction)
        key = ttl_key(keys.DECISION, 0, transaction.name)
        self._ttl_store.put(key, Decision(transaction.owner, committed), self.settings.remember_ns)

    def _end(self, transaction: Transaction) -> None:
        for name, (count, size_bytes) in list(transaction.reserved.items()):
            self._reserve(transaction, name, -count, -size_bytes)
        transaction.commit_seq = 0
        self._writes.delete(keys.TRANSACTIONS + transaction.name.encode())
        self._trash.add(transaction.id)

    def _store(self, transaction: Transaction) -> None:
        self._writes.put(keys.TRANSACTIONS + transaction.name.encode(), msgpack.encode(transaction))

    def _set_timer(self, transaction: Transaction) -> None:
        if old := self._timers.pop(transaction.name, None):
            old.cancel()
        if transaction.due_ns:
            timer = Timer(self._context.wall, lambda: self._time_out(transaction))
            self._timers[transaction.name] = timer
            timer.fire_by(transaction.due_ns)

    def _time_out(self, transaction: Transaction) -> None:
        delays = self.settings.check_delays_ns
        waits = transaction.group and transaction.checks < len(delays)
        transaction.due_ns = self._context.wall.now_ns() + delays[transaction.checks] if waits else 0
        transaction.checks += 1
        self._check(transaction)
        self._set_timer(transaction)
        self._store(transaction)

    def _check(self, transaction: Transaction) -> None:
        self._to_check[transaction.name] = None
        self._context.dispatchers[self] = None


def _part_key(transaction: Transaction, kind: bytes, number: int) -> bytes:
    return keys.owned(transaction.id) + kind + keys.u64(number)
