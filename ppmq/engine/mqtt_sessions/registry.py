"""All sessions, from their first connection to their end."""

from collections import Counter
from contextlib import nullcontext

from msgspec import msgpack

from ppmq.config.bridges import BRIDGE_PREFIX
from ppmq.config.settings import Settings
from ppmq.engine.core import effort, keys
from ppmq.engine.core.access import ANONYMOUS
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.core.trash import Trash
from ppmq.engine.log.batch import MqttOrigin, PublishOptions, make_batch
from ppmq.engine.mqtt_sessions.acl import AclCache
from ppmq.engine.mqtt_sessions.bridges import BridgeStates, bridge_trouble
from ppmq.engine.mqtt_sessions.ingress import MqttIngress
from ppmq.engine.mqtt_sessions.queue import SessionQueue
from ppmq.engine.mqtt_sessions.router import SessionRouter
from ppmq.engine.mqtt_sessions.session import (
    BRIDGE_USER,
    FOREVER_S,
    MqttSink,
    Session,
    SessionEntry,
    Subscription,
)
from ppmq.engine.mqtt_sessions.stats import describe_session, session_stats
from ppmq.engine.publish.publisher import Publisher
from ppmq.engine.topics.catalog import Catalog
from ppmq.engine.topics.topic import TopicServices
from ppmq.protocol.addresses import BUILT_IN_TOPIC
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import SECOND_NS
from ppmq.protocol.times import format_instant

_DUE_EFFORT = 100  # A deadline may load a queue, publish a will or end the session.
_BRIDGED = Subscription(1, no_local=True, retain_as_published=True)


class Sessions:
    def __init__(
        self,
        services: TopicServices,
        trash: Trash,
        catalog: Catalog,
        publisher: Publisher,
        settings: Settings,
    ) -> None:
        self._context, self._writes = services.context, services.context.writes
        self.now_ns = services.context.wall.now_ns
        self.acl = AclCache(settings)
        self.router = SessionRouter(services, trash, self.acl)
        self.ingress = MqttIngress(services, catalog, publisher, self.router, self.acl)
        self.by_id: dict[str, Session] = {}
        self.bridges = BridgeStates(self.by_id, self.acl)
        self.refusals: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()  # This counts the sessions of each user.
        if settings.mqtt or settings.bridges:
            catalog.declare_topic(BUILT_IN_TOPIC, None)
        self._load()
        self._set_up_bridges()

    # The engine calls these methods.

    def configure(self, settings: Settings) -> None:
        self.acl.configure(settings)
        self.router.subscriptions.clear_cache()
        self._set_up_bridges()

    def before_commit(self) -> None:
        """Give out packet ids, so that the turn's commit covers them."""
        if self.by_id or self.router.unrouted:
            self.router.before_commit()
            for session in self.router.queues.evict_idle():
                self._set_timer(session)
            self._context.dispatchers[self] = None

    def dispatch(self) -> None:
        if self.router.flush():
            self._context.dispatchers[self] = None

    # Commands call these methods.

    def stats(self, search: str | None, count: int | None) -> tuple[dict[str, object], dict[str, str]]:
        """Return MQTT's part of the reply to STATS, and its troubles by their code."""
        if not (self.by_id or self.acl.settings.mqtt):
            return {}, {}
        bridges = {
            session.client_id.removeprefix(BRIDGE_PREFIX): self.describe(session)
            | self.bridges.describe(session)
            for session in self.bridges.sessions()
        }
        trouble = "; ".join(filter(None, (bridge_trouble(*each) for each in bridges.items())))
        mqtt = session_stats(self.by_id, self.router, search, count) | {
            "refused": dict(self.refusals),
            "bridges": bridges,
        }
        return {"mqtt": mqtt}, {"bridges": trouble} if trouble else {}

    def describe(self, session: Session) -> dict[str, object]:
        return describe_session(session, self.router, self.now_ns())

    def end(self, session: Session) -> int:
        """End a session for an operator, and return how many messages it held. A bridge's begins anew."""
        count = self.router.queues.size(session)
        if self.by_id.get(session.client_id) is session:
            self._dismiss_and_end(session)
            self._set_up_bridges()
        return count

    # Connections call these methods.

    def attach(
        self, client_id: str, asked: SessionEntry, clean: bool, sink: MqttSink
    ) -> tuple[Session, bool]:
        """Return the client's session and whether it was there before, or raise Refused."""
        user = asked.user
        if (session := self.by_id.get(client_id)) and not session.sink:
            self._fire_due(session)
        session = self.by_id.get(client_id)
        if user == BRIDGE_USER:
            clean, asked.expiry_s = False, FOREVER_S
        elif not (session and session.entry.user == user):
            self._check_new_owner(client_id, session, user, clean)
        if session and session.sink:
            session.sink.dismiss(by_admin=False)
            self.detach(session)
        if (session := self.by_id.get(client_id)) and clean:
            self._end(session)
        resumed = self.by_id.get(client_id)
        session = resumed or self._add(Session(self._writes, client_id, asked, stored=False))
        if (entry := session.entry).user != user:
            self._change_user(session, user)
        entry.expiry_s, entry.will, entry.left_ns, session.sink = asked.expiry_s, asked.will, 0, sink
        entry.queue_qos0 = asked.queue_qos0
        session.mark_dirty()
        if entry.queue_id:
            session.resend = dict.fromkeys(self.router.queues.of(session).window.in_flight)
        if resumed:
            self.router.wake(session)
        return session, resumed is not None

    def detach(self, session: Session) -> None:
        """The session's connection has ended. To keep its will from being published, remove that first."""
        session.sink, session.resend = None, {}
        session.entry.left_ns = self.now_ns()
        session.mark_dirty()
        self._fire_due(session)

    def subscribe(self, session: Session, filter: str, subscription: Subscription, replay: bool) -> None:
        """Add a subscription, or raise Refused. With `replay`, it is sent the retained values."""
        user, limit = session.entry.user, self.acl.settings.limits.subscriptions
        is_full = user != BRIDGE_USER and self.router.subscriptions.counts[user] >= limit
        if is_full and filter not in session.subscriptions:
            raise Refused(
                Code.TOO_LARGE, f"user {quoted(user)} has {limit} subscriptions (Limits.Subscriptions)"
            )
        session.set_subscription(filter, subscription)
        self.router.subscriptions.add(session, filter, subscription)
        if replay:
            session.entry.pending_replays[filter] = None
            session.entry.subscribed_ns[filter] = self.now_ns()
            session.mark_dirty()
            self.router.wake(session)

    def unsubscribe(self, session: Session, filter: str) -> bool:
        """Say whether the session had this subscription. What is queued for it stays."""
        if filter not in session.subscriptions:
            return False
        session.set_subscription(filter, None)
        self.router.subscriptions.remove(session, filter)
        if filter in session.entry.pending_replays:
            session.end_replay(filter)
        return True

    def acknowledge(self, session: Session, packet_ids: list[int], qos: int, refused: bool) -> None:
        """Take a PUBACK, or a PUBREC that refuses. If a crash loses that, the message only comes again."""
        if queue := self._answered(session):
            with self._writes.lazy:
                ended = queue.acknowledge(packet_ids, qos, refused)
            for packet_id in ended if session.resend else ():
                session.resend.pop(packet_id, None)

    def receive(self, session: Session, packet_id: int) -> bool:
        """Take a PUBREC, and say whether its id is in flight. After PUBREL the message is never resent."""
        queue = self._answered(session)
        with nullcontext() if session.entry.expiry_s else self._writes.lazy:
            if not (queue and queue.receive(packet_id)):
                return False
        session.resend.pop(packet_id, None)
        return True

    def complete(self, session: Session, packet_id: int) -> None:
        """Take a PUBCOMP. If a crash loses that, the PUBREL only comes again."""
        with self._writes.lazy:
            if (queue := self._answered(session)) and queue.complete(packet_id):
                session.resend.pop(packet_id, None)

    def _answered(self, session: Session) -> SessionQueue | None:
        """Return the queue of a session whose client has answered a packet, which may make room for more."""
        if not session.entry.queue_id:
            return None
        if session.waiting or session.entry.pending_replays:
            self.router.wake(session)
        return self.router.queues.of(session)

    def _check_new_owner(self, client_id: str, session: Session | None, user: str, clean: bool) -> None:
        """Raise Refused unless the user may have this client id, which is free or another user's.

        Anybody could have made an anonymous session, so whoever logs in may take one over.
        """
        if session and session.entry.user != ANONYMOUS:
            access = self.acl.access(user, client_id)
            if session.entry.user == BRIDGE_USER or not (clean and access and access.admin):
                cause = f"the session of client {quoted(client_id)} is another user's"
                raise Refused(Code.DENIED, f"{cause}; `ppmq sessions end` frees that id")
        if self._counts[user] >= (limit := self.acl.settings.limits.sessions):
            raise Refused(Code.TOO_LARGE, f"user {quoted(user)} has {limit} sessions (Limits.Sessions)")

    def _change_user(self, session: Session, user: str) -> None:
        index, entry = self.router.subscriptions, session.entry
        for counts, count in ((self._counts, 1), (index.counts, len(session.subscriptions))):
            counts[entry.user] -= count
            counts[user] += count
        entry.user = user
        self.acl.forget(session)
        index.clear_cache()

    def _set_up_bridges(self) -> None:
        """Give each bridge its session and subscriptions. One that has left the config keeps its backlog."""
        for client_id in self.acl.bridges:
            if (session := self.by_id.get(client_id)) and session.entry.user != BRIDGE_USER:
                self._dismiss_and_end(session)
            if client_id not in self.by_id:
                entry = SessionEntry(BRIDGE_USER, FOREVER_S, left_ns=self.now_ns())
                self._add(Session(self._writes, client_id, entry, stored=False)).mark_dirty()
        for session in self.bridges.sessions():
            bridge = self.acl.bridges.get(session.client_id)
            filters = bridge.outward if bridge else ()
            if session.sink and not bridge:
                session.sink.dismiss(by_admin=True)
                self.detach(session)
            for filter in session.subscriptions.keys() - filters:
                self.unsubscribe(session, filter)
            for filter in filters:
                if filter not in session.subscriptions:
                    self.subscribe(session, filter, _BRIDGED, replay=True)

    def _dismiss_and_end(self, session: Session) -> None:
        if session.sink:
            session.sink.dismiss(by_admin=True)
            session.sink, session.resend = None, {}
        self._end(session)

    def _load(self) -> None:
        queues = self.router.queues
        for key, stored in self._writes.items(keys.SESSIONS):
            entry = msgpack.decode(stored, type=SessionEntry)
            session = self._add(Session(self._writes, key.decode(), entry, stored=True))
            if entry.queue_id and (queue := queues.borrow(session)):
                queues.unload(session, queue)
            if not entry.left_ns:  # Its connection ended with the last engine.
                entry.left_ns = self.now_ns()
                session.mark_dirty()
            self._set_timer(session)
        for key, stored in self._writes.items(keys.SUBSCRIPTIONS):
            client_id, _, filter = key.decode().partition("\0")
            session, subscription = self.by_id[client_id], msgpack.decode(stored, type=Subscription)
            session.load_subscription(filter, subscription)
            self.router.subscriptions.add(session, filter, subscription)

    def _add(self, session: Session) -> Session:
        self.by_id[session.client_id] = session
        self._counts[session.entry.user] += 1
        return session

    def _end(self, session: Session) -> None:
        self._context.effort += effort.KEYED_MESSAGE * len(session.subscriptions)
        for filter in list(session.subscriptions):
            self.unsubscribe(session, filter)
        self._publish_will(session)
        self.router.queues.delete(session)
        session.erase()
        self.acl.forget(session)
        del self.by_id[session.client_id]
        self._counts[session.entry.user] -= 1

    def _fire_due(self, session: Session) -> None:
        now_ns, (will_ns, end_ns) = self.now_ns(), _deadlines_ns(session)
        self._context.effort += _DUE_EFFORT
        if 0 < end_ns <= now_ns:
            self._end(session)
            return
        if 0 < will_ns <= now_ns:
            self._publish_will(session)
        if 0 < session.wake_ns <= now_ns:
            self.router.queues.of(session).store.timers.fire_due(now_ns)
        self._set_timer(session)

    def _set_timer(self, session: Session) -> None:
        if self.by_id.get(session.client_id) is not session:
            return
        if at_ns := min(filter(None, (*_deadlines_ns(session), session.wake_ns)), default=0):
            session.timer = session.timer or Timer(self._context.wall, lambda: self._fire_due(session))
            session.timer.fire_by(at_ns)

    def _publish_will(self, session: Session) -> None:
        """A will was accepted with its connection, so it is not refused for room."""
        will = session.entry.will
        if will is None:
            return
        session.entry.will, user, message = None, session.entry.user, will.message
        session.mark_dirty()
        if self.acl.of(session).may_publish(will.name):
            topic, message.route_key = self.ingress.resolve(will.name)
            message.retain = message.retain and self.ingress.may_retain(topic, message, user)
            if will.lifetime_s is not None:
                message.expires = format_instant(self.now_ns() + will.lifetime_s * SECOND_NS)
            options = PublishOptions(mqtt=MqttOrigin(user, session.client_id, will.qos))
            self.ingress.publish(topic, make_batch([message], options))


def _deadlines_ns(session: Session) -> tuple[int, int]:
    """Return when the session's will is due, and when the session ends. 0 is never."""
    entry = session.entry
    if not entry.left_ns:
        return 0, 0
    return (
        entry.left_ns + entry.will.delay_s * SECOND_NS if entry.will else 0,
        entry.left_ns + entry.expiry_s * SECOND_NS if entry.expiry_s != FOREVER_S else 0,
    )
