"""Carries messages from the topics into sessions' queues, and from there to their connections.

Packet ids are given out before the turn's commit, and the packets leave after it. So one sync covers both a
message and its packet id. A message enters all its queues in one commit, but is sent to a few of them a turn.
"""

from contextlib import nullcontext
from functools import partial
from itertools import groupby, islice

from msgspec import structs

from ppmq.config.settings import TopicSettings
from ppmq.engine.core.access import address
from ppmq.engine.core.bitmaps import PAGE, members
from ppmq.engine.core.context import SLICE
from ppmq.engine.core.trash import Trash
from ppmq.engine.log.batch import Batch, MqttOrigin, delay_ns, expires_ns
from ppmq.engine.mqtt_sessions import retained_replay
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.queue import ReassignableMessage
from ppmq.engine.mqtt_sessions.queue_cache import QueueCache
from ppmq.engine.mqtt_sessions.session import MqttSink, Session, SessionMessage, packet_bytes
from ppmq.engine.mqtt_sessions.session_log import SessionLog
from ppmq.engine.mqtt_sessions.subscription_index import (
    NOBODY,
    Recipients,
    SubscriptionIndex,
    eligible_members,
)
from ppmq.engine.topics.observer import TopicObserver
from ppmq.engine.topics.topic import TopicServices
from ppmq.protocol.addresses import BUILT_IN_TOPIC
from ppmq.protocol.frames import NEVER, Message

_DIRECT_BYTES = 256 << 10  # This much QoS 0 may go to a connection at once without entering its queue.
_TURN_BYTES = 4 << 20  # All connections together are given about this much in a turn.
_TURN_SESSIONS = SLICE // 2
_REPLAYED_FILTERS = 16  # One step replays this many filters, unless one of them has many values.

Wanted = dict[Session, list[int]]  # For each QoS, a session has a mask of the messages' indexes.
DueTimes = dict[int, int]  # By index, a message that waits or expires has its due_ns, which may be 0.


class SessionRouter(TopicObserver):
    def __init__(self, services: TopicServices, trash: Trash, acl: AclCache) -> None:
        self._context, self._acl = services.context, acl
        self.log = SessionLog(services.context, services.records, services.queues.on_drop)
        self.queues = QueueCache(services.context, trash, self.log, self.wake, self._reassign)
        self.subscriptions = SubscriptionIndex(acl)
        self._awake: dict[Session, None] = {}
        self._awake_by_fanout: dict[Session, None] = {}  # A message for many woke these, so they go last.
        self._served: dict[MqttSink, None] = {}
        self._turn_bytes = 0

    def wake(self, session: Session) -> None:
        """The session's queue may have more to send, or its connection may have room again."""
        session.waiting = True
        if session.sink:
            self._awake[session] = None

    def published(self, topic: TopicSettings, epoch: str, first: int, batch: Batch, lines: bytes) -> None:
        if self.subscriptions:
            self._route_batch(topic.name, batch, topic.expire)

    def route_without_topic(self, batch: Batch) -> None:
        """Route messages of the built-in topic that only sessions want. At QoS 0 nobody awaits their sync."""
        if self.subscriptions:
            origin = batch.options.mqtt
            with nullcontext() if origin and origin.qos else self._context.writes.lazy:
                self._route_batch(BUILT_IN_TOPIC, batch, True)

    def fill_connections(self) -> None:
        """Give the connections their next packets, which leave at `flush`."""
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
        return bool(self._awake or self._awake_by_fanout)

    def _route_batch(self, topic: str, batch: Batch, expire: bool) -> None:
        origin = batch.options.mqtt
        for start in range(0, len(batch.messages), PAGE):
            self._route(topic, batch.messages[start : start + PAGE], origin, expire or origin is not None)

    def _route(self, topic: str, published: list[Message], origin: MqttOrigin | None, expire: bool) -> None:
        messages: list[SessionMessage] = []
        runs: list[tuple[int, Recipients]] = []  # From each of these indexes on, messages go to these.
        dues: DueTimes = {}
        route_key: str | None = "+"
        name, recipients = "", NOBODY
        for m in published:
            if m.route_key != route_key:
                route_key = m.route_key
                name = address(topic, route_key)
                recipients = self.subscriptions.recipients(name)
                if recipients is not NOBODY:
                    runs.append((len(messages), recipients))
            if recipients is NOBODY:
                continue
            message = SessionMessage(name, m.payload or "", m.encoding, m.retain, m.tags)
            if m.delay or (m.expires and m.expires != NEVER and expire):
                message.expires_ns = expires_ns(m.expires) if m.expires and expire else 0
                wait_ns = delay_ns(m.delay) if m.delay else 0
                dues[len(messages)] = self._context.wall.now_ns() + wait_ns if wait_ns else 0
            messages.append(message)
        if messages:
            wanted = self._assign(messages, runs, dues, origin)
            for session in wanted:
                replays = session.entry.pending_replays
                if replays and next(iter(replays.values())) is None and self._turn_bytes < _TURN_BYTES:
                    self._replay_retained(session)  # It has just subscribed, and old values must come first.
            self._distribute(messages, wanted, dues)

    def _assign(
        self,
        messages: list[SessionMessage],
        runs: list[tuple[int, Recipients]],
        dues: DueTimes,
        origin: MqttOrigin | None,
    ) -> Wanted:
        """Say who gets which message. Each shared subscription gets copies of its own, added here."""
        masks: dict[Recipients, int] = {}
        for (start, recipients), (stop, _) in zip(runs, [*runs[1:], (len(messages), NOBODY)], strict=True):
            masks[recipients] = masks.get(recipients, 0) | (1 << stop) - (1 << start)
        wanted: Wanted = {}
        highest, publisher = (origin.qos, origin.client_id) if origin else (2, None)
        for recipients, mask in masks.items():
            for session, qos in recipients.qos.items():
                if session.client_id == publisher and (qos := recipients.own_qos.get(session, qos)) < 0:
                    continue
                wanted.setdefault(session, [0, 0, 0])[min(qos, highest)] |= mask
        for recipients, mask in masks.items():
            for share, readers in recipients.shares:
                eligible = eligible_members(readers)
                for index in members(mask, 0):
                    session = share.round_robin(eligible)
                    qos = min(share.members[session].qos, highest)
                    wanted.setdefault(session, [0, 0, 0])[qos] |= 1 << len(messages)
                    if index in dues:
                        dues[len(messages)] = dues[index]
                    messages.append(structs.replace(messages[index], for_filter=share.filter))
        return wanted

    def _reassign(self, left: list[ReassignableMessage]) -> list[ReassignableMessage]:
        """Give what a member of a shared subscription left behind to the others. Return what found one."""
        taken: list[ReassignableMessage] = []
        wanted: Wanted = {}
        dues: DueTimes = {}
        for (name, filter), run in groupby(left, lambda each: (each.message.name, each.message.for_filter)):
            for share, readers in self.subscriptions.recipients(name).shares:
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
        limit, large_fanout = self._acl.settings.limits.session_messages, len(wanted) > _TURN_SESSIONS
        if large_fanout:
            self.queues.prefetch(s for s, masks in wanted.items() if masks[1] or masks[2] or not s.sink)
        for session, masks in wanted.items():
            if not (masks[1] or masks[2] or masks[0] & timed) and size_bytes <= _DIRECT_BYTES:
                masks = [self._send_qos0_direct(session, messages, masks[0], size_bytes), 0, 0]
                if not masks[0]:
                    continue
            first = first or self.log.append(messages)
            borrowed = self.queues.borrow(session) if large_fanout and not timed else None
            queue = borrowed or self.queues.of(session)
            for qos, mask in enumerate(masks):
                if mask & ~timed:
                    queue.add(qos, first, mask & ~timed)
                for index in members(mask & timed, 0):
                    queue.add_timed(qos, first + index, dues[index], messages[index].expires_ns)
            if queue.store.size() > limit:
                queue.evict(limit, sum(mask.bit_count() for mask in masks))
            if borrowed:
                self.queues.unload(session, borrowed)
            session.waiting = True
            if session.sink:
                (self._awake_by_fanout if large_fanout else self._awake)[session] = None

    def _send_qos0_direct(
        self, session: Session, messages: list[SessionMessage], mask: int, size_bytes: int
    ) -> int:
        """Give a connection its messages at once, if none wait before them. Return the mask of the rest."""
        sink = session.sink
        if not sink or session.waiting or self._turn_bytes >= _TURN_BYTES or not sink.has_room():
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
        queue, may_read = self.queues.of(session), partial(self._acl.may_read, session.entry.user)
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
        return self._acl.settings.limits.session_messages - self.queues.size(session)

    def _replay_retained(self, session: Session) -> None:
        """Queue the next few retained values, no faster than the client takes them."""
        entry, may_read = session.entry, partial(self._acl.may_read, session.entry.user)
        for filter in list(islice(entry.pending_replays, _REPLAYED_FILTERS)):
            room, waiting = self._room(session), self.queues.of(session).waiting() if entry.queue_id else 0
            if room <= 0 or waiting >= SLICE:
                return
            values, after = retained_replay.next_values(self._context, entry, filter, room, may_read)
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
