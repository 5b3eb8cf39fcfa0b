"""The engine: frames and the time go in, and writes and deliveries come out. One thread makes all calls.

A turn is any number of calls to `handle` and `resume`, and then one to `run_turn`. If any call raises
something other than Refused, the engine must be thrown away, and a new one loaded.
"""

from collections.abc import Callable
from functools import partial

from ppmq.config.settings import Settings
from ppmq.engine.commands import AFTER_FAN_OUT, COMMANDS, consume, publish, schedules
from ppmq.engine.commands.request import LongReply, Reply, Request, Step
from ppmq.engine.core import effort
from ppmq.engine.core.client import Client
from ppmq.engine.core.context import Context
from ppmq.engine.core.host import Host
from ppmq.engine.core.scheduler import Clock
from ppmq.engine.log.log import Log
from ppmq.engine.migration import prepare_store
from ppmq.engine.publish.capacity import QueuesBehind
from ppmq.engine.queue.dispatch import Delivery, QueueDispatcher
from ppmq.engine.state import State
from ppmq.engine.topics.epochs import refuse_half_restored, renew_epochs_if_needed
from ppmq.engine.topics.sliced_fan_out import wait_for_queues
from ppmq.engine.topics.topic import WrittenAhead
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import VERSIONED_COMMANDS, Frame
from ppmq.protocol.limits import SECOND_NS
from ppmq.storage.interface import Store

_LAZY_KEYS = 4096  # No more lazy writes than this wait, since all clients stand still while they are written.
_LAZY_BYTES = 4 << 20  # No more than this much of messages waits in memory for a commit.
_WALL_SLEEP_NS = 10 * SECOND_NS  # The engine sleeps no longer, because the wall clock may be set forward.
_LATE_NS_A_UNIT = 4000  # For each such time that a timer is late, timers may spend one more unit of effort.
# A cheap publish is written ahead only this soon after another commit. Otherwise the commit that stores its
# outcome would be one more for each message.
_BUSY_NS = SECOND_NS // 50
# After a commit that took this long, the next is whole. Lazy writes would otherwise wait out several syncs.
_SLOW_COMMIT_NS = SECOND_NS // 20
_REDO_READS = 20  # Redoing a publish decodes its messages, which costs as much as this many reads of them.
_DONE = object()
_SPELLINGS = {name: name for name in COMMANDS} | VERSIONED_COMMANDS  # Each leads to a command, or to none.


class Engine:
    def __init__(self, store: Store, settings: Settings, clock: Clock, host: Host) -> None:
        """Load the engine from the store, and commit whatever the settings change in it."""
        refuse_half_restored(store)
        prepare_store(store)
        renew_epochs_if_needed(store)
        self._context = Context(store, clock)
        self.writes = self._context.writes
        self.state = State(self._context, host, settings)
        self.state.schedules.start(partial(schedules.publish_tick, self.state))
        self._lazy_until_ns = 0  # This is on the monotonic clock, and 0 while no lazy write waits.
        self._busy_until_ns = 0  # This is on the monotonic clock too.
        self._has_confirms = False  # A reply to a publish waits for this turn's commit.
        self._was_commit_slow = False
        self._written_ahead: list[WrittenAhead] = []
        self._commits_seen = 0
        self._extendable_topics = self.state.publisher.extendable_topics
        self._early_delivery: Delivery | None = None  # This was built during the commit.
        self.commit()

    def connect(self, client: Client) -> None:
        """Take up what the client has asked for, which it may have done with an earlier engine."""
        state = self.state
        for subscriber, _ in client.subscriptions:
            state.workers.subscribed(client, subscriber, state.catalog.queues_of(subscriber))
        state.watchers.connect(client)
        state.system_topics.connect(client)
        state.calls.waiters.connect(client)
        state.transactions.groups.connect(client)

    def disconnect(self, client: Client, reason: str | None, deliveries_sent: int | None = None) -> None:
        """Forget a client, and take back what it holds.

        With a reason, the attempts of those messages end. If `deliveries_sent` is given, the later
        deliveries never reached the client, and return at the cost of no attempt.
        """
        state = self.state
        state.publisher.flush()
        state.workers.remove(client, reason, deliveries_sent)
        state.snapshots.end(client)
        state.watchers.disconnect(client)
        state.system_topics.disconnect(client)
        state.calls.disconnect(client)
        state.transactions.groups.disconnect(client)
        if state.sessions:
            state.sessions.bridges.disconnect(client)

    def wake(self, client: Client) -> None:
        """The client's sink has room again."""
        self.state.workers.wake(client)
        self.state.watchers.wake(client)
        self.state.calls.waiters.wake(client)

    def wake_subscriber(self, name: str) -> None:
        for queue in self.state.catalog.queues_of(name):
            queue.wake()

    def has_made_room(self) -> bool:
        """Say whether anything was stored or settled since the last call."""
        seen, self._commits_seen = self._commits_seen, self.writes.commits
        return seen != self.writes.commits or bool(self.writes.dirty)

    def handle(
        self, client: Client, frame: Frame, frame_bytes: int, has_waited: bool = False
    ) -> Reply | LongReply:
        """Apply a frame, or raise Refused and change nothing. Start a long reply at once, by `resume`.

        Its acks, messages and command are all checked, and only then carried out, in that order.
        """
        if frame.id is not None:
            self._has_confirms = True
            if client.consumes or frame.acks or not frame.messages:
                self.writes.needs_sync = True  # The reply vouches for the lazy writes too, such as its acks.
        topic = self._extendable_topics.get(frame.topic)
        if topic and (reply := publish.extend_staged(self.state, client, frame, frame_bytes, topic)):
            return reply
        request, messages = Request(self.state, client, frame, frame_bytes), frame.messages
        ack = step = None
        if command := frame.command:
            command = frame.command = _SPELLINGS.get(command.upper(), command)
            messages = None if command == "PREPARE" else messages  # That command stores them itself.
        if command:
            self.writes.needs_sync = True
        if command or frame.acks:
            if command or self.state.publisher.has_staged():
                self.state.publisher.flush()
            if command in AFTER_FAN_OUT and not has_waited and _may_wait(frame) and self._lagging_logs(frame):
                return self._handle_after_fan_out(client, frame, frame_bytes)
            ack = consume.ack(request) if frame.acks else None
        try:
            checked = publish.check(request) if messages else None
            if command:
                step = COMMANDS.get(command, _unknown)(request)
            elif checked is None and ack is None and frame.topic and messages is not None:
                step = publish.publish_nothing(request)
        except QueuesBehind:
            if has_waited or not _may_wait(frame):
                raise
            return self._handle_after_fan_out(client, frame, frame_bytes)
        if ack:
            ack()
        reply = {} if checked is None else publish.apply(request, checked)
        if step:
            self.state.publisher.flush()
            if isinstance(result := step(), dict):
                reply |= result
            elif result is not None:
                return _finish(request, reply, result)
        return _finish(request, reply, None) if request.is_unfinished else reply

    def _lagging_logs(self, frame: Frame) -> list[Log]:
        """Return the logs that the frame concerns, and whose queues have yet to get some messages."""
        self.state.publisher.flush()
        topics = self.state.catalog.topics
        concerned = topics.loaded.values() if frame.command == "RELOAD" else [topics.get(frame.topic or "")]
        return [topic.log for topic in concerned if topic and topic.log.state.fan_out]

    def _handle_after_fan_out(self, client: Client, frame: Frame, frame_bytes: int) -> LongReply:
        """The frame is checked only after the wait, since anything may change meanwhile."""
        while True:
            yield from wait_for_queues(self._lagging_logs(frame))
            try:
                reply = self.handle(client, frame, frame_bytes, has_waited=True)
            except QueuesBehind:
                yield
            else:
                return reply if isinstance(reply, dict) else (yield from reply)

    def resume(self, reply: LongReply) -> Reply | None:
        """Do one slice of a long command, and return its reply if that was the last. It may refuse."""
        self.state.publisher.flush()
        self.writes.sync_all()
        try:
            next(reply)
        except StopIteration as end:
            finished: Reply = end.value
            return finished
        return None

    def run_turn(self, after_commit: Callable[[], None]) -> bool:
        """End a turn, and say whether it made a commit.

        This does timed and background work, and commits if any write has asked for a sync. It then calls
        `after_commit`, in which the caller sends the turn's replies, and last sends deliveries.
        """
        self._advance()
        if committed := self.writes.needs_sync or bool(self._written_ahead):
            start_ns = self._context.wall.now_ns()  # The monotonic clock stands still during a stall.
            self._commit_turn()
            self._was_commit_slow = self._context.wall.now_ns() - start_ns > _SLOW_COMMIT_NS
        after_commit()
        if self._written_ahead:
            self._adopt()
        if committed:
            self._busy_until_ns = self._context.monotonic.now_ns() + _BUSY_NS
        self._dispatch()
        return committed

    def commit(self) -> None:
        """Make everything durable now, the lazy writes too."""
        self.state.publisher.flush()
        self.writes.commit(self._build_early_delivery if self._early_dispatcher() else None)
        self._after_whole_commit()
        self.state.system_topics.flush()

    def sleep_ns(self) -> int | None:
        """Return how long until the next turn is needed if no frame comes, or None for ever."""
        context = self._context
        if self.writes.needs_sync or self._has_confirms or context.dispatchers or context.background:
            return 0
        if self.state.watchers.index.catching_up:
            return 0
        monotonic, wall = context.monotonic, context.wall
        next_ns = monotonic.next_ns
        if self._lazy_until_ns and (next_ns is None or self._lazy_until_ns < next_ns):
            next_ns = self._lazy_until_ns
        sleep_ns = None if next_ns is None else max(0, next_ns - monotonic.now_ns())
        if wall.next_ns is None:
            return sleep_ns
        wall_sleep_ns = min(max(0, wall.next_ns - wall.now_ns()), _WALL_SLEEP_NS)
        return wall_sleep_ns if sleep_ns is None else min(sleep_ns, wall_sleep_ns)

    def _advance(self) -> None:
        """Append the staged publishes, and give timers and background work their shares of the turn."""
        context, now_ns = self._context, self._context.monotonic.now_ns()
        next_ns = context.monotonic.next_ns
        if context.background or (next_ns is not None and next_ns <= now_ns) or context.wall.late_ns() >= 0:
            self.state.publisher.flush()
            self._run_timers_and_background()
        else:
            least_effort = 0 if now_ns < self._busy_until_ns else effort.DURING_SYNC
            self._written_ahead = self.state.publisher.write_ahead(least_effort)
        if 0 < self._lazy_until_ns <= now_ns or (self._has_confirms and not self._written_ahead):
            self.writes.sync_all()
        self._has_confirms = False
        if self.state.sessions:
            self.state.sessions.before_commit()

    def _run_timers_and_background(self) -> None:
        context = self._context
        frames_effort = context.effort
        for scheduler in (context.monotonic, context.wall):
            if scheduler.next_ns is not None and (late_ns := scheduler.late_ns()) >= 0:
                # The share grows with the arrears, so that timers catch up with any publisher.
                self._allow(min(late_ns // _LATE_NS_A_UNIT + frames_effort, 2 * effort.TURN))
                while not context.is_spent() and scheduler.late_ns() >= 0:
                    scheduler.fire_first()
                    context.effort += effort.DELIVERY
        if context.background:
            self._allow(min(frames_effort + effort.QUEUE_PAGE * len(context.background), effort.TURN))
            while context.background and not context.is_spent():
                work, before = context.background.popleft(), context.effort
                if next(work, _DONE) is _DONE:
                    context.effort += effort.SLICE // 10
                else:
                    context.background.append(work)
                    context.effort = max(context.effort, before + effort.SLICE)

    def _allow(self, share: int) -> None:
        """Begin a phase of the turn, which may spend this much, and at least one slice."""
        self._context.effort_limit = self._context.effort + max(share, effort.SLICE)

    def _commit_turn(self) -> None:
        """Make the turn's commit. If nothing else is urgent, it has only the records that were written ahead.

        Their topics adopt them while the disk syncs if that is costly or a consumer waits for them, and
        otherwise after the replies.
        """
        writes, cost = self.writes, 0
        if not self._written_ahead:
            self.commit()
            return
        for ahead in self._written_ahead:
            cost += effort.DURING_SYNC if ahead.is_awaited else ahead.effort
        overlaps = cost >= effort.DURING_SYNC
        is_whole = writes.needs_sync or writes.must_be_whole or writes.redo_effort >= effort.REDO
        if is_whole or self._was_commit_slow or self.state.catalog.topics.has_too_many_loaded():
            writes.commit(self._work_during_whole_sync if overlaps else None)
            if self._written_ahead:  # Nothing was done during the sync.
                self._after_whole_commit()
            self.state.system_topics.flush()
        else:
            writes.commit_ahead(self._work_during_sync if overlaps else None)

    def _after_whole_commit(self) -> None:
        """Free memory, which is possible only while nothing waits to be saved."""
        self._lazy_until_ns = 0
        self._context.page_caches.trim()
        self.state.catalog.topics.evict_idle()

    def _work_during_whole_sync(self) -> None:
        self._after_whole_commit()
        self._work_during_sync()

    def _work_during_sync(self) -> None:
        self._adopt()
        self._build_early_delivery()

    def _adopt(self) -> None:
        written, self._written_ahead = self._written_ahead, []
        with self.writes.lazy:
            for ahead in written:
                ahead.topic.adopt(ahead.records, ahead.new)
                decoding = _REDO_READS * ahead.new.size_bytes // effort.BYTES_A_UNIT
                self.writes.redo_effort += ahead.effort + decoding

    def _early_dispatcher(self) -> QueueDispatcher | None:
        """Return the first queue with a consumer that may have room, unless a delivery is built already."""
        for dispatcher in () if self._early_delivery else self._context.dispatchers:
            if isinstance(dispatcher, QueueDispatcher):
                if dispatcher.available:
                    return dispatcher
            elif dispatcher is not self.state.sessions:
                break  # Its frames may be for the same worker, as the notice of a cancelled call is.
        return None

    def _build_early_delivery(self) -> None:
        """A sync leaves time to build about one delivery. Its queue then lets the others go first."""
        if dispatcher := self._early_dispatcher():
            del self._context.dispatchers[dispatcher]
            self._early_delivery = dispatcher.build_during_sync()

    def _send_built(self) -> None:
        """Send the deliveries that have waited for the last commit."""
        if unsent := self._context.unsent:
            for send in unsent:
                send()
            unsent.clear()
        if self._early_delivery:
            self._early_delivery.send()
            self._early_delivery = None

    def _dispatch(self) -> None:
        writes, context = self.writes, self._context
        assert not writes.needs_sync, "nothing is delivered before it is durable"
        self._send_built()
        with writes.lazy:  # Delivering may drop expired messages, which nobody waits for.
            self.state.watchers.dispatch()
            if context.dispatchers:
                self._allow(2 * effort.TURN)
                for dispatcher in list(context.dispatchers):
                    context.dispatchers.pop(dispatcher, None)
                    dispatcher.dispatch()
                    context.effort += 1
                    if context.is_spent():
                        break  # The others stay at the front for the next turn.
        if context.unsent:
            self.commit()
            with writes.lazy:
                self._send_built()
        context.effort, context.effort_limit = 0, effort.TURN
        if not writes.dirty:
            context.page_caches.trim()
        if len(writes.pending) >= _LAZY_KEYS or writes.added_bytes >= _LAZY_BYTES:
            writes.sync_all()
        elif not writes.is_empty():
            until_ns = context.monotonic.now_ns() + writes.wait_ns
            self._lazy_until_ns = min(self._lazy_until_ns or until_ns, until_ns)


def _may_wait(frame: Frame) -> bool:
    """A frame without an id that has messages cannot wait here, since only its caller can defer it."""
    return frame.id is not None or not frame.messages


def _unknown(request: Request) -> Step:
    raise Refused(Code.UNKNOWN_COMMAND, f"there is no command {quoted(request.frame.command)}")


def _finish(request: Request, reply: Reply, rest: LongReply | None) -> LongReply:
    if rest:
        reply = reply | (yield from rest)
    while request.is_unfinished and request.is_unfinished():
        yield
    return reply
