"""Rebuilds the catalog of topics and queues, and each topic in it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

from msgspec import DecodeError, json

from ppmq.backup.salvage.holders import LostQueue
from ppmq.backup.salvage.logs import rebuild_log
from ppmq.backup.salvage.queues import QueueRebuild
from ppmq.backup.salvage.rebuild import Rebuild
from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import TimerState
from ppmq.engine.queue.queue_state import QueueState
from ppmq.engine.topics.catalog import QueueEntry
from ppmq.engine.topics.registry import TopicEntry, TopicsState
from ppmq.engine.topics.retained import RetainedEntry, RetainedState
from ppmq.protocol.addresses import check_name
from ppmq.protocol.errors import quoted


class TopicsRebuild:
    def __init__(self, rebuild: Rebuild, taken_ids: set[int]) -> None:
        """`taken_ids` are those of the sessions, the transactions and the trash."""
        self._rebuild, self._taken = rebuild, taken_ids
        self._state, self._retainers = TopicsState(TimerState()), Counter[str]()
        self._topics: dict[str, TopicEntry] = {}
        self._queues: dict[str, dict[int, QueueEntry]] = defaultdict(dict)  # The first key is the topic.
        self._has_nameless_queue = self._may_lack_queue = False

    def run(self) -> None:
        rebuild = self._rebuild
        self._read_catalog()
        self._name_the_nameless()
        for name, entry in self._topics.items():
            self._topic(name, entry)
        rebuild.report.topics = self._state.count = len(self._topics)
        rebuild.put(keys.TOPICS_STATE, self._state)
        for user, count in self._retainers.items():
            rebuild.put(keys.RETAINED_COUNTS + user.encode(), count)
        for subscriber, options in rebuild.items(keys.SUBSCRIBERS):
            if _is_name(subscriber) and _are_options(options):
                rebuild.keep(keys.SUBSCRIBERS + subscriber)

    def _read_catalog(self) -> None:
        """Read the catalog. A damaged entry is used too, if no other entry claims the id that it names."""
        rebuild, taken = self._rebuild, self._taken
        for name, entry in rebuild.values(keys.TOPICS, TopicEntry):
            if _is_name(name) and entry.id not in taken:
                self._add_topic(name.decode(), entry)
        # An id that damage has changed must not become the last one.
        rebuild.last_id = max(rebuild.last_id, max(owners(rebuild), default=0), *taken, 0)
        for name, entry in rebuild.unverified(keys.TOPICS, TopicEntry):
            if _is_name(name) and entry.id not in taken and 0 < entry.id <= rebuild.last_id:
                entry.options, entry.wake_ns = None, 0
                self._add_topic(name.decode(), entry)
                rebuild.note(
                    f"topic {quoted(name.decode())} was read from damaged bytes, without its options"
                )
        for key, queue in rebuild.values(keys.QUEUES, QueueEntry):
            rebuild.last_id = max(rebuild.last_id, keys.number(key) if len(key) == 8 else 0)
            self._add_queue(keys.number(key), queue)
        for key, queue in rebuild.unverified(keys.QUEUES, QueueEntry):
            if queue.topic in self._topics and _is_name(queue.subscriber.encode()):
                self._add_queue(keys.number(key), queue)
                rebuild.note(
                    f"the queue of subscriber {quoted(queue.subscriber)} was read from damaged bytes"
                )

    def _add_topic(self, name: str, entry: TopicEntry) -> None:
        if entry.holding_queue_id in self._taken or entry.holding_queue_id == entry.id:
            entry.holding_queue_id = 0
        self._topics[name] = entry
        self._taken |= {entry.id, entry.holding_queue_id} - {0}

    def _add_queue(self, queue_id: int, entry: QueueEntry) -> None:
        if queue_id not in self._taken and 0 < queue_id <= self._rebuild.last_id:
            self._taken.add(queue_id)
            others = self._queues[entry.topic].values()
            # A queue that is being deleted is simply left out.
            if not (entry.deleted or any(other.subscriber == entry.subscriber for other in others)):
                self._queues[entry.topic][queue_id] = entry

    def _name_the_nameless(self) -> None:
        """Give a topic to each log that has lost its entry."""
        rebuild, logs = self._rebuild, []
        for owner in owners(rebuild):
            prefix = keys.owned(owner)
            if owner in self._taken:
                continue
            if any(_has(rebuild, prefix + kind) for kind in (keys.RECORDS, keys.RETAINED)):
                logs.append(owner)
            elif _is_queue(rebuild, prefix):
                self._has_nameless_queue = True
            elif _has(rebuild, prefix + keys.BODIES):
                rebuild.note("a transaction has lost its entry, and is left out")
        known = len(self._taken | set(owners(rebuild)))
        self._may_lack_queue = bool(rebuild.found.damage) and known < rebuild.last_id
        names = [name for name, queues in self._queues.items() if queues and name not in self._topics]
        if len(names) == len(logs) == 1:  # Its queues still name it.
            self._topics[names[0]] = TopicEntry(logs.pop(), "use")
        for owner in logs:
            self._topics[name := f"salvaged-{owner}"] = TopicEntry(owner, "use")
            rebuild.note(f"a topic has lost its name, and is now called {name!r}")

    def _topic(self, name: str, entry: TopicEntry) -> None:
        rebuild, queues, names = self._rebuild, [], {entry.holding_queue_id: "its holding queue"}
        for queue_id, queue in self._queues.get(name, {}).items():
            rebuild.put(keys.QUEUES + keys.u64(queue_id), queue)
            names[queue_id] = f"subscriber {quoted(queue.subscriber)}"
            queues.append(QueueRebuild(rebuild, queue_id, [*queue.file_routes, *(queue.routes or ())]))
        holding_routes = [] if queues else ["#"]
        if entry.holding_queue_id:
            queues.append(QueueRebuild(rebuild, entry.holding_queue_id, holding_routes))
        if damaged := [names[queue.id] for queue in queues if not queue.is_whole]:
            rebuild.note(_damaged_queues(name, damaged))
        added: list[QueueRebuild] = []

        @cache
        def holding_queue() -> QueueRebuild:
            """The subscriber that is next bound takes its messages from the holding queue."""
            rebuild.note(f"messages of topic {quoted(name)} whose queue is unknown wait in its holding queue")
            if entry.holding_queue_id:
                return queues[-1]
            entry.holding_queue_id = rebuild.new_id()
            added.append(QueueRebuild(rebuild, entry.holding_queue_id, holding_routes))
            return added[0]

        lost_queue = LostQueue(holding_queue, self._has_nameless_queue, self._may_lack_queue)
        state = rebuild_log(rebuild, entry.id, name, queues, lost_queue)
        for queue_rebuild in queues + added:
            queue_rebuild.finish()
        if self._retained(name, keys.owned(entry.id)):
            rebuild.put(keys.RETAINING + name.encode(), (entry.id, state.epoch))
        if entry.wake_ns:
            rebuild.add_timer(keys.TOPIC_TIMERS, self._state.timers, entry.wake_ns, name.encode())
        entry.options = entry.options if _are_options(entry.options or b"") else None
        rebuild.put(keys.TOPICS + name.encode(), entry)

    def _retained(self, name: str, prefix: bytes) -> bool:
        """Keep the retained values that are whole, and say whether there are any."""
        rebuild, state, users = self._rebuild, RetainedState(TimerState()), Counter[str]()
        for route_key, entry in rebuild.values(prefix + keys.RETAINED, RetainedEntry):
            line_key = prefix + keys.RETAINED_LINES + route_key
            if len(entry.line or rebuild.found.get(line_key) or b"") != entry.size_bytes:
                continue
            rebuild.keep(prefix + keys.RETAINED + route_key)
            if entry.line is None:
                rebuild.keep(line_key)
            if entry.expires_ns:
                rebuild.add_timer(prefix + keys.TIMERS, state.timers, entry.expires_ns, route_key)
            state.count += 1
            users.update([] if entry.owner is None else [entry.owner])
        if (
            counted := rebuild.load(prefix + keys.RETAINED_STATE, RetainedState)
        ) and counted.count > state.count:
            rebuild.note(f"topic {quoted(name)} has lost {counted.count - state.count} retained values")
        if state.count:
            state.owners = dict(users)
            self._retainers += users
            rebuild.put(prefix + keys.RETAINED_STATE, state)
        return state.count > 0


def _damaged_queues(topic: str, holders: list[str]) -> str:
    if len(holders) == 1:
        return f"in topic {quoted(topic)}, {holders[0]} has lost keys, and its messages are queued again"
    return (
        f"in topic {quoted(topic)}, {' and '.join(holders)} have lost keys; "
        "a message that one had from an earlier route may now be in another of them"
    )


def owners(rebuild: Rebuild) -> Iterator[int]:
    """Yield each id that has any key."""
    start, stop = keys.owned(0), keys.owned(1 << 48)
    while key := next(rebuild.found.keys(start, stop), None):
        owner = keys.number(key[1:9].ljust(8, b"\0"))
        yield owner
        start = keys.owned(owner + 1)


def _has(rebuild: Rebuild, prefix: bytes) -> bool:
    return next(rebuild.found.keys(prefix, keys.end(prefix)), None) is not None


def _is_queue(rebuild: Rebuild, prefix: bytes) -> bool:
    """Even an empty queue has a state, and the key that ends its lanes."""
    has_lanes = (
        _has(rebuild, prefix + keys.LANES) or rebuild.found.get(keys.end(prefix + keys.LANES)) is not None
    )
    return has_lanes or rebuild.load(prefix + keys.STATE, QueueState) is not None


def _is_name(name: bytes) -> bool:
    try:
        if not name.startswith(b"$"):  # Only the daemon's own names begin with $.
            check_name("name", name.decode())
        return name.decode().isprintable() or not name.startswith(b"$")
    except ValueError:
        return False


def _are_options(options: bytes) -> bool:
    try:
        json.decode(options, type=dict)
    except (DecodeError, UnicodeDecodeError):
        return False
    return True
