"""The engine: frames and the time go in, and writes and deliveries come out. One thread makes all calls.

A turn is any number of `handle` calls, `advance` and `commit`, and only then the replies and `dispatch`.
If any call raises something other than Refused, the engine must be thrown away, and a new one loaded.
"""

from ppmq.config.settings import Settings
from ppmq.engine import catch_up
from ppmq.engine.agenda import Clock
from ppmq.engine.client import Client
from ppmq.engine.commands import COMMANDS, consuming, publishing
from ppmq.engine.commands.request import LongReply, Reply, Request, Step
from ppmq.engine.dispatch import Delivery, Dispatch
from ppmq.engine.express import Express
from ppmq.engine.runtime import Host, Runtime
from ppmq.engine.state import State
from ppmq.protocol.brief import AnyFrame, Brief, in_full
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import SECOND_NS
from ppmq.storage.interface import Store

ACK_COMMIT_NS = SECOND_NS // 4  # how long an unconfirmed ack waits for a commit to share
_ACK_COMMIT_KEYS = 4096  # or until this many wait, since all clients stand still while they are written
_WALL_SLEEP_NS = 10 * SECOND_NS  # the wall clock may be set forward meanwhile
_DONE = object()


class Engine:
    def __init__(self, store: Store, settings: Settings, clock: Clock, host: Host) -> None:
        self.runtime = Runtime(store, clock, host)
        self.state = State(self.runtime, settings)
        self._changes = self.runtime.changes
        self._express = Express(self.state)
        self._commit_ns = 0  # on the steady clock, while acks wait for a commit
        self._commits_seen = 0
        self._prepared: Delivery | None = None  # built during the commit
        self.urgent = True  # something in this turn must be durable before anyone hears of it

    def connect(self, client: Client) -> None:
        """Take up what the client has subscribed to, also with an engine that was thrown away."""
        clients = self.state.clients
        client.reset()
        for subscriber, _ in client.subscriptions:
            clients.subscribed[client] = None
            clients.match(client, self.state.catalog.queues_of(subscriber))
        clients.restore(client)

    def disconnect(self, client: Client, reason: str | None, sent: int | None = None) -> None:
        """With a reason, the attempts of what the client holds end: of its first `sent` deliveries, if given.

        All else returns for free.
        """
        self.urgent |= client.held > 0
        self.state.clients.remove(client, reason, client.deliveries if sent is None else sent)

    def wake(self, client: Client) -> None:
        """The client's outlet has room again."""
        for queue in client.consumers:
            queue.wake()
        self.runtime.watchers.owed |= {watch: None for watch in client.watches.values() if watch.is_owed()}

    def wake_subscriber(self, name: str) -> None:
        for queue in self.state.catalog.queues_of(name):
            queue.wake()

    def has_made_room(self) -> bool:
        """Whether anything was stored or settled since the last call."""
        seen, self._commits_seen = self._commits_seen, self._changes.commits
        return seen != self._changes.commits or bool(self._changes.dirty)

    def handle(self, client: Client, frame: AnyFrame, frame_bytes: int) -> Reply | LongReply:
        """Apply a frame, or raise Refused and change nothing. Start a long reply at once, by `resume`."""
        express = self._express
        if frame.messages and (staged := express.publish(client, frame, frame_bytes)):
            self.urgent = True
            return staged
        if express.topics:
            express.flush()
        if type(frame) is Brief and not frame.messages and express.ack(client, frame, frame_bytes):
            self.urgent |= frame.id is not None
            return {}
        return self._take_steps(Request(self.state, client, in_full(frame), frame_bytes))

    def resume(self, reply: LongReply) -> Reply | None:
        """Do one slice of a long command, and return its reply if that was the last."""
        self.urgent = True
        self._express.flush()
        try:
            next(reply)
        except StopIteration as end:
            finished: Reply = end.value
            return finished
        return None

    def advance(self) -> None:
        """Ring alarms that are due, and do one slice of background work."""
        runtime = self.runtime
        if self._express.topics:
            self._express.flush()
        if runtime.steady.ring() | runtime.wall.ring() or 0 < self._commit_ns <= runtime.steady.now_ns():
            self.urgent = True
        if runtime.jobs:
            job = runtime.jobs.popleft()
            if next(job, _DONE) is not _DONE:
                runtime.jobs.append(job)
            self.urgent = True
        if runtime.sessions and runtime.sessions.advance():
            self.urgent = True

    def commit(self) -> None:
        """Make the turn's changes durable, unless they are only acks that nobody waits for."""
        if self.urgent:
            assert not self._express.topics, "a commit follows `advance`"
            first = next(iter(self.runtime.awake), None)
            can_prepare = isinstance(first, Dispatch) and first.consumers and not self._prepared
            self._changes.commit(self._prepare if can_prepare else None)
            self._commit_ns, self.urgent = 0, False
            self.state.catalog.topics.trim()
            self.runtime.notices.tell()

    def dispatch(self) -> None:
        assert not self.urgent, "nothing is delivered before it is durable"
        if self._prepared:
            self._prepared.send()
            self._prepared = None
        watchers = self.runtime.watchers
        if watchers.count or watchers.has_news():
            catch_up.list_values(self.runtime)
            watchers.tell()
            self.state.clients.presence.tell()
            catch_up.catch_up(self.runtime, self.state.catalog.topics)
        if awake := self.runtime.awake:
            dispatchers = list(awake)
            awake.clear()
            for dispatcher in dispatchers:
                dispatcher.dispatch()
        if len(self._changes.writes) >= _ACK_COMMIT_KEYS:
            self.urgent = True
        elif not self._commit_ns and (self._changes.dirty or self._changes.writes):
            self._commit_ns = self.runtime.steady.now_ns() + ACK_COMMIT_NS

    def sleep_ns(self) -> int | None:
        """How long until the next turn is needed, if no frame comes. None is for ever."""
        runtime = self.runtime
        if self.urgent or runtime.awake or runtime.jobs or runtime.watchers.owed:
            return 0
        steady, wall = runtime.steady, runtime.wall
        next_ns = steady.next_ns
        if self._commit_ns and (next_ns is None or self._commit_ns < next_ns):
            next_ns = self._commit_ns
        sleep_ns = None if next_ns is None else max(0, next_ns - steady.now_ns())
        if wall.next_ns is None:
            return sleep_ns
        return min(
            max(0, wall.next_ns - wall.now_ns()),
            _WALL_SLEEP_NS if sleep_ns is None else sleep_ns,
            _WALL_SLEEP_NS,
        )

    def _take_steps(self, request: Request) -> Reply | LongReply:
        frame = request.frame
        command = frame.command.upper() if frame.command else None
        steps: list[Step] = []
        if frame.acks:
            request.client.consumes = True
            steps.append(consuming.ack(request))
        if frame.messages and command != "PREPARE":
            steps.append(publishing.publish(request))
        if command:
            if command not in COMMANDS:
                raise Refused(Code.UNKNOWN_COMMAND, f"there is no command {quoted(frame.command)}")
            steps.append(COMMANDS[command](request))
        if command or frame.messages or frame.id is not None:
            self.urgent = True
        if not steps and frame.topic and frame.messages is not None:
            return self._publish_nothing(request)
        reply: Reply = {}
        for step in steps:
            result = step()
            if isinstance(result, dict):
                reply = reply | result if reply else result
            elif result is not None:
                return _after(reply, result)
        return reply

    def _prepare(self) -> None:
        """A sync leaves time for about one delivery. Its queue then lets the others go first."""
        awake = self.runtime.awake
        if isinstance(first := next(iter(awake)), Dispatch):
            del awake[first]
            self._prepared = first.prepare()

    def _publish_nothing(self, request: Request) -> Reply:
        topic, _ = publishing.admitted(request)
        return {"epoch": topic.log.state.epoch, "offsets": []} if topic else {"offsets": []}


def _after(earlier: Reply, rest: LongReply) -> LongReply:
    return earlier | (yield from rest)
