"""Carries messages from the topics into sessions' queues, and from there to their connections.

Packet ids are given out before the turn's commit, and the packets leave after it. So one sync covers both a
message and its packet id. A message enters all its queues in one commit, but is sent to a few of them a turn.
Once a turn has spent its effort on routing, further messages are stored, and routed in later turns.
"""

from functools import partial
from itertools import groupby, islice
from operator import attrgetter

from ppmq.config.settings import TopicSettings
from ppmq.engine.core.access import address
from ppmq.engine.core.bitmaps import PAGE, members
from ppmq.engine.core.context import SLICE
from ppmq.engine.core.trash import Trash
from ppmq.engine.log.batch import Batch, MqttOrigin, delay_ns, expires_ns
from ppmq.engine.mqtt_sessions import retained_replay
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.fan_out import DueTimes, FanOut, Run, Wanted
from ppmq.engine.mqtt_sessions.queue import ReassignableMessage
from ppmq.engine.mqtt_sessions.queue_cache import QueueCache
from ppmq.engine.mqtt_sessions.session import MqttSink, Session, SessionMessage, packet_bytes
from ppmq.engine.mqtt_sessions.session_log import SessionLog
from ppmq.engine.mqtt_sessions.subscription_index import NOBODY, SubscriptionIndex, eligible_members
from ppmq.engine.mqtt_sessions.unrouted import Unrouted
from ppmq.engine.topics.observer import TopicObserver
from ppmq.engine.topics.topic import TopicServices
from ppmq.protocol.frames import NEVER, Message

_DIRECT_BYTES = 256 << 10  # This much QoS 0 may go to a connection at once without entering its queue.
_TURN_BYTES = 4 << 20  # All connections together are given about this much in a turn.
_TURN_SESSIONS = SLICE // 2
_REPLAYED_FILTERS = 16  # One step replays this many filters, unless one of them has many values.

_TURN_EFFORT = 40_000
_FEW_SESSIONS = 4  # A message for so few may use as much effort again, and so pass those that are for many.
_CATCH_UP_BYTES = 1 << 20
# These are the efforts of giving a session its messages: directly, in its queue, and in a queue on disk.
_DIRECT_EFFORT, _QUEUE_EFFORT, _LOAD_EFFORT = 5, 15, 50

_route_key_of = attrgetter("route_key")


class SessionRouter(TopicObserver):
    def __init__(self, services: TopicServices, trash: Trash, acl: AclCache) -> None:
        self._context, self._acl = services.context, acl
        self.log = SessionLog(services.context, services.records, services.queues.on_drop)
        self.queues = QueueCache(services.context, trash, self.log, self.wake, self._reassign)
        self.subscriptions = SubscriptionIndex(acl)
        self.unrouted = Unrouted(services.context.writes, self.log)
        self._was_behind = bool(self.unrouted)  # Messages were left unrouted before this turn.
        self._awake: dict[Session, None] = {}
        self._awake_by_fanout: dict[Session, None] = {}  # A message for many woke these, so they go last.
        self._served: dict[MqttSink, None] = {}
        self._turn_bytes = 0
        self._effort = 0  # This turn has spent this much on routing, in the units of FanOut.

    def wake(self, session: Session) -> None:
        """The session's queue may have more to send, or its connection may have room again."""
        session.waiting = True
        if session.sink:
            self._awake[session] = None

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
                    run = self._run(topic, name, list(group), origin, expire)
                    if rest := fan_out.take(run, recipients, most_effort) if recipients else run:
                        unrouted.append(rest)
            self._fan_out(fan_out)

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
                run = self._run(topic, name, list(group), batch.options.mqtt, True)
                run.qos, run.dues = 0, {}
                fan_out.take(run, recipients, most_effort)
        wanted, messages = fan_out.assign(), fan_out.messages
        size_bytes, lost, most_bytes = packet_bytes(messages), 0, self._acl.settings.limits.buffered_bytes
        self._effort += fan_out.effort + _DIRECT_EFFORT * len(wanted)
        for session, (mask, _, _) in wanted.items():
            if session.sink or self._acl.queues_qos0(session):
                lost += self._send_qos0_direct(session, messages, mask, size_bytes, most_bytes).bit_count()
        if lost:
            self.log.count_unqueued(lost, "no_room")

    def fill_connections(self) -> None:
        """Give the connections their next packets, which leave at `flush`."""
        if self._was_behind:
            self._catch_up()
        for awake in (self._awake, self._awake_by_fanout):
            for session in list(islice(awake, _TURN_SESSIONS)):
                del awake[session]
                if sink := session.sink:
                    self._serve(session, sink)
                if self._turn_bytes >= _TURN_BYTES:
                    break

    def flush(self) -> bool:
        """Send the packets, once the commit is done, and say whether there is more to send."""
        served, self._served, self._turn_bytes = self._served, {}, 0
        for sink in served:
            sink.flush()
        self._effort = self.subscriptions.effort = 0
        self._was_behind = bool(self.unrouted)
        return bool(self._awake or self._awake_by_fanout or self._was_behind)

    def _allowance(self, fan_out: FanOut, passes_unrouted: bool = False) -> tuple[int, int]:
        """Return for how many sessions a message may still be routed in this turn, and the effort left."""
        left = _TURN_EFFORT - self._effort - self.subscriptions.effort
        if left > fan_out.effort and (passes_unrouted or not self.unrouted):
            return 1 << 62, left
        return _FEW_SESSIONS * (left + _TURN_EFFORT > fan_out.effort), left + _TURN_EFFORT

    def _run(
        self, topic: str, name: str, group: list[Message], origin: MqttOrigin | None, expire: bool
    ) -> Run:
        messages = [SessionMessage(name, m.payload or "", m.encoding, m.retain, m.tags) for m in group]
        dues: DueTimes = {}
        for index, m in enumerate(group):
            if m.delay or m.expires:
                if m.expires and m.expires != NEVER and (expire or origin):
                    messages[index].expires_ns, dues[index] = expires_ns(m.expires), 0
                if m.delay and (wait_ns := delay_ns(m.delay)):
                    dues[index] = self._context.wall.now_ns() + wait_ns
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
        self._fan_out(fan_out)

    def _fan_out(self, fan_out: FanOut) -> None:
        if fan_out.messages:
            self._effort += fan_out.effort
            wanted = fan_out.assign()
            for session in wanted:
                replays = session.entry.pending_replays
                if replays and next(iter(replays.values())) is None and self._turn_bytes < _TURN_BYTES:
                    self._replay_retained(session)  # It has just subscribed, and old values must come first.
            self._distribute(fan_out.messages, wanted, fan_out.dues)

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
        self._distribute([each.message for each in taken], wanted, dues)
        return taken

    def _distribute(self, messages: list[SessionMessage], wanted: Wanted, dues: DueTimes) -> None:
        timed, first, size_bytes = sum(1 << index for index in dues), 0, packet_bytes(messages)
        now_ns = self._context.wall.now_ns() if dues else 0
        # These must pass through a queue, which holds them back or counts them as expired.
        delayed = sum(1 << at for at, due_ns in dues.items() if due_ns or messages[at].expires_ns <= now_ns)
        may_go_direct = size_bytes <= _DIRECT_BYTES or len(messages) == 1
        if large_fanout := len(wanted) > _TURN_SESSIONS:
            self.queues.prefetch(s for s, masks in wanted.items() if masks[1] or masks[2] or not s.sink)
        for session, masks in wanted.items():
            if masks[0]:
                self._effort += _DIRECT_EFFORT
                if not (session.sink or self._acl.queues_qos0(session)):
                    masks[0] = 0
                elif may_go_direct and not (masks[1] or masks[2] or masks[0] & delayed or session.waiting):
                    masks[0] = self._send_qos0_direct(session, messages, masks[0], size_bytes, _TURN_BYTES)
                if not any(masks):
                    continue
            first = first or self.log.append(messages)
            borrowed = self.queues.borrow(session) if large_fanout and not timed else None
            queue = borrowed or self.queues.of(session)
            self._effort += _LOAD_EFFORT if large_fanout else _QUEUE_EFFORT
            before_bytes = queue.size_bytes()
            for qos, mask in enumerate(masks):
                if mask & ~timed:
                    queue.add(qos, first, mask & ~timed)
                for index in members(mask & timed, 0):
                    queue.add_timed(qos, first + index, dues[index], messages[index].expires_ns)
            most, most_bytes = self._acl.queue_limits(session)
            # A client that has taken everything so far gets what comes next, however large that is.
            if queue.size_bytes() > most_bytes and (before_bytes or not session.sink):
                queue.evict_bytes(most_bytes, first, queue.size_bytes() - before_bytes)
                self._effort += _LOAD_EFFORT
            if queue.store.size() > most:
                queue.evict(most, sum(mask.bit_count() for mask in masks))
                self._effort += _LOAD_EFFORT
            if borrowed:
                self.queues.unload(session, borrowed)
            session.waiting = True
            if session.sink:
                (self._awake_by_fanout if large_fanout else self._awake)[session] = None

    def _send_qos0_direct(
        self, session: Session, messages: list[SessionMessage], mask: int, size_bytes: int, most_bytes: int
    ) -> int:
        """Give a connection its messages at once, unless the turn has sent `most_bytes`.

        Return the mask of the rest.
        """
        sink = session.sink
        if not sink or self._turn_bytes >= most_bytes or not sink.has_room():
            return mask
        indexes = members(mask, 0)
        if len(indexes) < len(messages):
            messages = [messages[index] for index in indexes]
            size_bytes = packet_bytes(messages)
        too_large = sink.deliver(messages, 0, indexes, False)
        count = len(indexes) - len(too_large)
        session.entry.sent_direct += count
        self.log.count(count, count)
        self._served[sink] = None
        self._turn_bytes += size_bytes
        return sum(1 << indexes[index] for index in too_large)

    def _serve(self, session: Session, sink: MqttSink) -> None:
        if session.entry.pending_replays:
            with self._context.writes.lazy:  # After a crash, the replay only repeats these values.
                self._replay_retained(session)
        if not session.entry.queue_id:
            session.waiting = False
            return
        queue, may_read = self.queues.of(session), partial(self._acl.may_read, self._acl.of(session))
        persistent = session.entry.expiry_s > 0
        self._served[sink] = None
        for packet_id in list(session.resend):
            is_full = len(queue.window.in_flight) - len(session.resend) >= sink.window
            if is_full and not queue.is_released(packet_id):  # A Receive Maximum holds back no PUBREL.
                continue
            if not sink.has_room():
                break
            del session.resend[packet_id]
            self._turn_bytes += queue.send_again(packet_id, sink, may_read)
        while not session.resend and sink.has_room():
            if (size_bytes := queue.send_next(sink, may_read, persistent)) is None:
                break
            self._turn_bytes += size_bytes or 1 << 14
            if self._turn_bytes >= _TURN_BYTES:
                self._awake[session] = None
                break
        session.waiting = session.behind = bool(session.resend or queue.waiting())
        if session.entry.pending_replays and not session.waiting and self._room(session) > 0:
            self._awake[session] = None

    def _room(self, session: Session) -> int:
        """Return how many retained values may be queued now. A slice of them must not pass SessionBytes."""
        most, most_bytes = self._acl.queue_limits(session)
        if not session.entry.queue_id:
            return most
        queue = self.queues.of(session)
        return 0 if queue.size_bytes() > most_bytes // 2 else most - queue.store.size()

    def _replay_retained(self, session: Session) -> None:
        """Queue the next few retained values, no faster than the client takes them."""
        entry, may_read = session.entry, partial(self._acl.may_read, self._acl.of(session))
        for filter in list(islice(entry.pending_replays, _REPLAYED_FILTERS)):
            room, waiting = self._room(session), self.queues.of(session).waiting() if entry.queue_id else 0
            if room <= 0 or waiting >= SLICE:
                return
            most = room, self._acl.queue_limits(session)[1] // 4
            values, after = retained_replay.next_values(self._context, entry, filter, *most, may_read)
            session.waiting = bool(session.resend or waiting)
            if values:
                masks = [0, 0, 0]
                for index, (_, qos) in enumerate(values):
                    masks[min(qos, session.subscriptions[filter].qos)] |= 1 << index
                messages = [message for message, _ in values]
                dues = {index: 0 for index, message in enumerate(messages) if message.expires_ns}
                self._distribute(messages, {session: masks}, dues)
                self._turn_bytes += packet_bytes(messages)  # They count even if they cannot be sent yet.
            if after:
                entry.pending_replays[filter] = after
                session.mark_dirty()
                break
            session.end_replay(filter)
            if self._turn_bytes >= _TURN_BYTES:
                break
        if entry.pending_replays:
            self._awake[session] = None
