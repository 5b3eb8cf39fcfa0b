"""Puts messages into sessions' queues, and sends them from there to their connections.

Packet ids are given out before the turn's commit, and the packets leave after it. So one sync covers both a
message and its packet id.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice

from ppmq.engine.core.bitmaps import members
from ppmq.engine.core.context import SLICE, Context
from ppmq.engine.core.effort import BYTES_A_UNIT, TIMED_MESSAGE
from ppmq.engine.core.trash import Trash
from ppmq.engine.mqtt_sessions import retained_replay
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.queue import ReassignableMessage, SessionQueue
from ppmq.engine.mqtt_sessions.queue_cache import QueueCache
from ppmq.engine.mqtt_sessions.routing_step import Distribution
from ppmq.engine.mqtt_sessions.session import MqttSink, Session, packet_bytes
from ppmq.engine.mqtt_sessions.session_log import SessionLog

_DIRECT_BYTES = 256 << 10  # This much QoS 0 may go to a connection at once without entering its queue.
_TURN_BYTES = 4 << 20  # All connections together are given about this much in a turn.
_TURN_SESSIONS = SLICE // 2
_REPLAYED_FILTERS = 16  # One step replays this many filters, unless one of them has many values.
_LOOK_UP_BYTES = 512  # Reading one stored message alone counts as sending this much.
# These are the efforts of giving a session its messages: directly, in its queue, and in a queue on disk.
_DIRECT_EFFORT, _QUEUE_EFFORT, _LOAD_EFFORT = 5, 15, 60


class SessionDispatcher:
    def __init__(
        self,
        context: Context,
        trash: Trash,
        log: SessionLog,
        acl: AclCache,
        reassign: Callable[[list[ReassignableMessage]], list[ReassignableMessage]],
    ) -> None:
        self._context, self._log, self._acl = context, log, acl
        self.queues = QueueCache(context, trash, log, self.wake, reassign)
        self._awake: dict[Session, None] = {}
        # A message for many sessions has woken these, so they are served last.
        self._awake_by_fanout: dict[Session, None] = {}
        self._served: dict[MqttSink, None] = {}
        self._turn_bytes = 0

    def wake(self, session: Session) -> None:
        """The session's queue may have more to send, or its connection may have room again."""
        session.waiting = True
        if session.sink:
            self._awake[session] = None

    def distribute(self, distribution: Distribution, most_effort: int = 1 << 62) -> int:
        """Give sessions their messages until all have them or this effort is spent. Return the effort."""
        sessions, effort = distribution.sessions, 0
        is_wide = distribution.width > _TURN_SESSIONS
        if distribution.first and not self._log.holds_all(distribution.first, len(distribution.messages)):
            distribution.first = 0  # Those that had them in an earlier turn may have let them go.
        if is_wide:
            next_ones = islice(reversed(sessions), most_effort // _LOAD_EFFORT + 1)
            self.queues.prefetch(s for s, masks in next_ones if masks[1] or masks[2] or not s.sink)
        while sessions and (effort < most_effort or not effort):
            session, masks = sessions.pop()
            distribution.last_id = session.client_id
            if masks[0] and not session.is_ended:
                effort += _DIRECT_EFFORT
                masks[0] = self._pass_qos0(session, masks, distribution)
            if any(masks) and not session.is_ended:
                effort += self._enqueue(session, masks, distribution, is_wide)
        return effort

    def send_unstored(self, distribution: Distribution) -> int:
        """Send QoS 0 to the connections that take it now, and drop the rest. Return the effort."""
        lost, most_bytes = 0, self._acl.settings.limits.buffered_bytes
        for session, (mask, _, _) in distribution.sessions:
            if session.sink or self._acl.queues_qos0(session):
                lost += self._send_direct(session, distribution, mask, most_bytes).bit_count()
        if lost:
            self._log.count_unqueued(lost, "no_room")
        return _DIRECT_EFFORT * distribution.width

    def replay_before(self, distribution: Distribution) -> None:
        """Those who have just subscribed get their first retained values before these newer messages."""
        for session, _ in distribution.sessions:
            replays = session.entry.pending_replays
            if replays and next(iter(replays.values())) is None and self._turn_bytes < _TURN_BYTES:
                self._replay_retained(session)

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

    def _pass_qos0(self, session: Session, masks: list[int], distribution: Distribution) -> int:
        """Send or leave out a session's messages at QoS 0, and return the mask of those for its queue."""
        if not session.sink:
            return masks[0] if self._acl.queues_qos0(session) else 0
        is_small = distribution.size_bytes <= _DIRECT_BYTES or len(distribution.messages) == 1
        if session.waiting or masks[1] or masks[2] or masks[0] & distribution.held or not is_small:
            return masks[0]
        return self._send_direct(session, distribution, masks[0], _TURN_BYTES)

    def _enqueue(self, session: Session, masks: list[int], distribution: Distribution, is_wide: bool) -> int:
        """Return the effort."""
        messages, timed, dues = distribution.messages, distribution.timed, distribution.dues
        first = distribution.first = distribution.first or self._log.append(messages)
        borrowed = self.queues.borrow(session) if is_wide else None
        queue, effort = borrowed or self.queues.of(session), _LOAD_EFFORT if borrowed else _QUEUE_EFFORT
        before_bytes = queue.size_bytes()
        for qos, mask in enumerate(masks):
            if mask & ~timed:
                queue.add(qos, first, mask & ~timed)
            for index in members(mask & timed, 0):
                queue.add_timed(qos, first + index, dues[index], messages[index].expires_ns)
                effort += TIMED_MESSAGE
        effort += self._bound(session, queue, first, sum(map(int.bit_count, masks)), before_bytes)
        if borrowed:
            self.queues.unload(session, borrowed)
        session.waiting = True
        if session.sink:
            (self._awake_by_fanout if is_wide else self._awake)[session] = None
        return effort

    def _bound(self, session: Session, queue: SessionQueue, first: int, added: int, before_bytes: int) -> int:
        """Drop from a queue that new messages have taken past its limits, and return the effort."""
        (most, most_bytes), size, size_bytes = (
            self._acl.queue_limits(session),
            queue.store.size(),
            queue.size_bytes(),
        )
        if size <= most and size_bytes <= most_bytes:
            return 0
        # A client that has taken everything so far gets what comes next, however large that is.
        if size_bytes > most_bytes and (before_bytes or not session.sink):
            queue.evict_bytes(most_bytes, first, size_bytes - before_bytes)
        if queue.store.size() > most:
            queue.evict(most, added)
        each = TIMED_MESSAGE if queue.store.next_timer_ns() else 0.25
        return int(
            2 * _LOAD_EFFORT
            + each * (size - queue.store.size())
            + (size_bytes - queue.size_bytes()) / BYTES_A_UNIT
        )

    def _send_direct(self, session: Session, distribution: Distribution, mask: int, most_bytes: int) -> int:
        """Give a connection its messages at once, unless the turn has sent `most_bytes`.

        Return the mask of the rest.
        """
        sink, messages, size_bytes = session.sink, distribution.messages, distribution.size_bytes
        if not sink or self._turn_bytes >= most_bytes or not sink.has_room():
            return mask
        indexes = members(mask, 0)
        if len(indexes) < len(messages):
            messages = [messages[index] for index in indexes]
            size_bytes = packet_bytes(messages)
        too_large = sink.deliver(messages, 0, indexes, False)
        count = len(indexes) - len(too_large)
        session.entry.sent_direct += count
        self._log.count(count, count)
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
            self._turn_bytes += queue.send_again(packet_id, sink, may_read) + _LOOK_UP_BYTES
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
            values, after, seen = retained_replay.next_values(self._context, entry, filter, *most, may_read)
            self._turn_bytes += _LOOK_UP_BYTES * (seen + 1)
            session.waiting = bool(session.resend or waiting)
            if values:
                masks = [0, 0, 0]
                for index, (_, qos) in enumerate(values):
                    masks[min(qos, session.subscriptions[filter].qos)] |= 1 << index
                messages = [message for message, _ in values]
                dues = {index: 0 for index, message in enumerate(messages) if message.expires_ns}
                self.distribute(Distribution(messages, {session: masks}, dues, self._context.wall.now_ns()))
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
