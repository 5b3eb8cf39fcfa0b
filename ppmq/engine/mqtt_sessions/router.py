"""Carries messages from the topics to the sessions that subscribe to them.

A turn spends a bounded effort on that. What is left over is stored with the same commit, and later turns
route it. A new message may overtake those that wait only if it is for few sessions, and if none of them has
its topic name or its publisher.
"""

from itertools import groupby
from operator import attrgetter

from ppmq.config.settings import TopicSettings
from ppmq.engine.core import effort
from ppmq.engine.core.access import address
from ppmq.engine.core.bitmaps import PAGE
from ppmq.engine.core.trash import Trash
from ppmq.engine.log.batch import DELAY, EXPIRES, Batch, due_ns, expires_ns
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.dispatch import SessionDispatcher
from ppmq.engine.mqtt_sessions.queue import ReassignableMessage
from ppmq.engine.mqtt_sessions.routing_step import Distribution, DueTimes, FanOut, Run, Wanted
from ppmq.engine.mqtt_sessions.session import SessionMessage
from ppmq.engine.mqtt_sessions.session_log import SessionLog
from ppmq.engine.mqtt_sessions.subscription_index import NOBODY, SubscriptionIndex, eligible_members
from ppmq.engine.mqtt_sessions.unrouted import Unrouted
from ppmq.engine.topics.observer import TopicObserver
from ppmq.engine.topics.topic import TopicServices
from ppmq.protocol.frames import NEVER, Message

_TURN_EFFORT = effort.TURN
_FEW_SESSIONS = 4  # A message for at most this many sessions may use a second turn's worth of effort.
_CATCH_UP_BYTES = 1 << 20

_route_key_of = attrgetter("route_key")


class SessionRouter(TopicObserver):
    def __init__(self, services: TopicServices, trash: Trash, acl: AclCache) -> None:
        self._context, self._acl, self._now_ns = services.context, acl, services.context.wall.now_ns
        self.log = SessionLog(services.context, services.records, services.queues.on_drop)
        self._dispatcher = SessionDispatcher(services.context, trash, self.log, acl, self._reassign)
        self.queues, self.wake = self._dispatcher.queues, self._dispatcher.wake
        self.subscriptions = SubscriptionIndex(acl)
        self.unrouted = Unrouted(services.context.writes, self.log)
        self._half_done: Distribution | None = None
        self._was_behind = bool(self.unrouted)  # Messages were left unrouted before this turn.
        self._effort = 0  # This turn has spent this much on routing.

    def published(self, topic: TopicSettings, epoch: str, first: int, batch: Batch, lines: bytes) -> None:
        self.route(topic.name, batch, topic.expire)

    def route(self, topic: str, batch: Batch, expire: bool) -> None:
        """Give the sessions their messages, or store those that must wait for a later turn."""
        origin, unrouted = batch.options.mqtt, self.unrouted
        for start in range(0, len(batch.messages) if self.subscriptions else 0, PAGE):
            fan_out = FanOut()
            for route_key, group in groupby(batch.messages[start : start + PAGE], _route_key_of):
                name = address(topic, route_key)
                most_width, most_effort = self._allowance(fan_out)
                if unrouted and unrouted.precedes(name, origin.client_id if origin else topic):
                    most_width = 0
                recipients = self.subscriptions.recipients(name, most_width)
                if recipients is not NOBODY:
                    run = self._run(topic, name, list(group), batch, expire)
                    if rest := fan_out.take(run, recipients, most_effort) if recipients else run:
                        unrouted.append(rest)
            self._distribute(fan_out, self._allowance(fan_out)[1])

    def needs_queue(self, topic: str, batch: Batch) -> bool:
        """Say whether any session is away or takes a QoS above 0, and so would queue one of these."""
        qos = batch.options.mqtt.qos if batch.options.mqtt else 2
        for route_key in {message.route_key for message in batch.messages}:
            recipients = self.subscriptions.recipients(address(topic, route_key)) or NOBODY
            self._effort += recipients.width // 8
            if recipients.shares or (qos and any(recipients.qos.values())) or self._effort > _TURN_EFFORT:
                return True
            if not all(session.sink or not self._acl.queues_qos0(session) for session in recipients.qos):
                return True
        return False

    def route_unstored(self, topic: str, batch: Batch) -> None:
        """Give messages for which there is no room to those connections that take them at QoS 0 right now."""
        fan_out = FanOut()
        for route_key, group in groupby(batch.messages, _route_key_of):
            name, (most_width, most_effort) = address(topic, route_key), self._allowance(fan_out, True)
            if recipients := self.subscriptions.recipients(name, most_width):
                run = self._run(topic, name, list(group), batch, True)
                run.qos, run.dues = 0, {}
                fan_out.take(run, recipients, most_effort)
        self._effort += fan_out.effort
        for distribution in filter(None, (fan_out.to_subscribers(0), fan_out.to_shares(0))):
            self._effort += self._dispatcher.send_unstored(distribution)

    def before_commit(self) -> None:
        """Route more of what earlier turns have left, and give the connections their next packets."""
        if self._was_behind:
            self.subscriptions.effort = 0
            if self.unrouted.has_step():
                self._go_on()
            else:
                self._catch_up()
            self.unrouted.forget_if_empty()
        self._dispatcher.fill_connections()

    def flush(self) -> bool:
        """Send the packets, once the commit is done, and say whether another turn is needed."""
        self._effort = self.subscriptions.effort = 0
        self._was_behind = bool(self.unrouted)
        return self._dispatcher.flush() or self._was_behind

    def _allowance(self, fan_out: FanOut, passes_unrouted: bool = False) -> tuple[int, int]:
        """Return for how many sessions a message may still be routed in this turn, and the effort left."""
        left = _TURN_EFFORT - self._effort - self.subscriptions.effort
        if left > fan_out.effort and (passes_unrouted or not self.unrouted):
            return 1 << 62, left
        return _FEW_SESSIONS * (left + _TURN_EFFORT > fan_out.effort), left + _TURN_EFFORT

    def _run(self, topic: str, name: str, group: list[Message], batch: Batch, expire: bool) -> Run:
        messages = [SessionMessage(name, m.payload or "", m.encoding, m.retain, m.tags) for m in group]
        dues: DueTimes = {}
        origin = batch.options.mqtt
        for index, m in enumerate(group) if batch.fields & (DELAY | EXPIRES) else ():
            if m.delay or m.at or m.expires:
                if m.expires and m.expires != NEVER and (expire or origin):
                    messages[index].expires_ns, dues[index] = expires_ns(m.expires), 0
                if until_ns := due_ns(m, self._now_ns()):
                    dues[index] = until_ns
        return Run(messages, origin.qos if origin else 2, origin.client_id if origin else None, topic, dues)

    def _catch_up(self) -> None:
        """Route the oldest of the messages that earlier turns have left."""
        fan_out, unrouted, subscriptions, size_bytes = FanOut(), self.unrouted, self.subscriptions, 0
        subscriptions.effort = 0
        unrouted.prefetch()
        for _ in range(min(len(unrouted), PAGE)):
            run, run_bytes = unrouted.first()
            recipients = subscriptions.recipients(run.messages[0].name) or NOBODY
            left = _TURN_EFFORT - subscriptions.effort
            rest = None if recipients is NOBODY else fan_out.take(run, recipients, left)
            unrouted.replace_first(rest)
            size_bytes += run_bytes
            if (
                rest
                or fan_out.effort >= left
                or len(fan_out.messages) >= PAGE
                or size_bytes >= _CATCH_UP_BYTES
            ):
                break
        self._context.writes.freed_bytes += size_bytes
        self._distribute(fan_out, _TURN_EFFORT)

    def _distribute(self, fan_out: FanOut, most_effort: int) -> None:
        """Begin a step of routing. If another is half done, this one is for few sessions, and ends now."""
        if not fan_out.messages:
            return
        dispatcher, now_ns = self._dispatcher, self._now_ns()
        distribution = fan_out.to_subscribers(now_ns)
        dispatcher.replay_before(distribution)
        most_effort = 1 << 62 if self.unrouted.has_step() else most_effort
        self._effort += fan_out.effort + dispatcher.distribute(distribution, most_effort)
        if to_shares := fan_out.to_shares(now_ns):
            self._effort += dispatcher.distribute(to_shares)
        if distribution.sessions:
            self._half_done = distribution
            self.unrouted.begin_step(fan_out.runs, distribution.last_id)

    def _go_on(self) -> None:
        """Take the step that is half done to more of its sessions. The shared subscriptions have had it."""
        if self._half_done is None:
            fan_out, (runs, routed_to) = FanOut(), self.unrouted.step()
            for run in runs:
                fan_out.add(run, self.subscriptions.recipients(run.messages[0].name) or NOBODY)
            self._half_done = fan_out.to_subscribers(self._now_ns(), routed_to)
        self._dispatcher.distribute(self._half_done, _TURN_EFFORT)
        self._half_done = self._half_done if self._half_done.sessions else None
        self.unrouted.advance_step(self._half_done.last_id if self._half_done else "")

    def _reassign(self, left: list[ReassignableMessage]) -> list[ReassignableMessage]:
        """Give what a member of a shared subscription left behind to the others. Return what found one."""
        taken: list[ReassignableMessage] = []
        wanted: Wanted = {}
        dues: DueTimes = {}
        for (name, filter), run in groupby(left, lambda each: (each.message.name, each.message.for_filter)):
            for share, readers in (self.subscriptions.recipients(name) or NOBODY).shares:
                if share.filter != filter:
                    continue
                eligible = eligible_members(readers)
                for each in run:
                    session = share.round_robin(eligible)
                    qos = min(share.members[session].qos, each.qos)
                    wanted.setdefault(session, [0, 0, 0])[qos] |= 1 << len(taken)
                    if each.reference.due_ns or each.message.expires_ns:
                        dues[len(taken)] = each.reference.due_ns
                    taken.append(each)
        self._dispatcher.distribute(
            Distribution([each.message for each in taken], wanted, dues, self._now_ns())
        )
        return taken
