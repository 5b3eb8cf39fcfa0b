"""Handles a client's publishes. Those in a row with one topic and QoS enter the engine as one batch."""

from contextlib import suppress

from ppmq.config.listeners import MqttSettings
from ppmq.engine.core import effort
from ppmq.engine.log.batch import Batch, MqttOrigin, PublishOptions, make_batch
from ppmq.engine.mqtt_sessions.registry import Sessions
from ppmq.engine.mqtt_sessions.session import Session
from ppmq.mqtt.codec import messages, wire
from ppmq.mqtt.codec.packets import V3, V5, Publish
from ppmq.mqtt.codec.properties import Property
from ppmq.mqtt.codec.reasons import FatalProtocolError, PacketRejected, Reason, protocol_error
from ppmq.mqtt.encoder import ALIASES, PacketEncoder
from ppmq.mqtt.interface import ClientConnection
from ppmq.protocol.errors import Refused, quoted
from ppmq.protocol.frames import Message
from ppmq.protocol.limits import SECOND_NS
from ppmq.protocol.times import format_instant

WHEN_DENIED_HINT = "; with `WhenDenied: drop`, a client of 3.1.1 would not be cut off for this"


def bridge_state_name(client_id: str) -> str:
    """Return the name under which Mosquitto's bridge says whether it is up. It does so unasked."""
    return f"$SYS/broker/connection/{client_id}/state"


class InboundState:
    """Holds the state of a connection's publishes that lasts from turn to turn."""

    __slots__ = ("aliases", "drops_denied", "last_topic", "receive_maximum", "unreleased")

    def __init__(self, listener: MqttSettings) -> None:
        self.receive_maximum, self.drops_denied = listener.receive_maximum, listener.when_denied == "drop"
        self.last_topic = ""  # Its last message went to this topic.
        self.aliases: dict[int, bytes] = {}
        # These packet ids at QoS 2 still count against the Receive Maximum.
        self.unreleased: set[int] = set()


class Publishing:
    """Batches one connection's publishes during one turn, which must end with `flush`."""

    def __init__(
        self,
        sessions: Sessions,
        session: Session,
        inbound: InboundState,
        encoder: PacketEncoder,
        connection: ClientConnection,
    ) -> None:
        self._sessions, self._session, self._inbound = sessions, session, inbound
        self._encoder, self._connection = encoder, connection
        self._acl = sessions.acl
        self._limits = self._acl.settings.limits
        # No answer leaves before the turn ends, so the client has had none for what comes in it.
        self._quota = inbound.receive_maximum - len(inbound.unreleased) if encoder.version == V5 else 1 << 30
        self._name: bytes | None = None
        self._route_key: str | None = None
        self._topic, self._qos = "", 0
        self._messages: list[Message] = []
        self._packet_ids: list[int] = []
        self._batch_limit = 0  # A batch for its present topic may have this many messages.
        self._effort_limit = sessions.ingress.spent_effort() + effort.TURN
        # Its batches have cost a turn's effort or have left work for later, so further packets should wait.
        self.is_spent = False

    def take(self, publish: Publish) -> None:
        """Add a publish to the batch, or reject it. This may raise FatalProtocolError."""
        qos = publish.qos
        if publish.properties and Property.TOPIC_ALIAS in publish.properties:
            self._follow_alias(publish)
        if qos == 2 and self._is_repeat(publish.packet_id):
            return
        if qos:
            self._quota -= 1
            if self._quota < 0:
                cause = f"more than {self._inbound.receive_maximum} publishes are unanswered (ReceiveMaximum)"
                raise FatalProtocolError(Reason.RECEIVE_MAXIMUM_EXCEEDED, cause)
        try:
            if publish.name != self._name:
                self._resolve_name(publish.name)
            message = messages.to_message(publish, self._limits)
        except PacketRejected as rejection:
            self.flush()
            if publish.name == bridge_state_name(self._session.client_id).encode():
                self._acknowledge(qos, [publish.packet_id])
            else:
                self._reject(qos, publish.packet_id, rejection)
            return
        message.route_key = self._route_key
        if publish.properties and (lifetime_s := publish.properties.get(Property.MESSAGE_EXPIRY)) is not None:
            message.expires = format_instant(self._sessions.now_ns() + lifetime_s * SECOND_NS)
        if qos != self._qos or publish.retain:
            self.flush()
            self._qos = qos
        self._messages.append(message)
        self._packet_ids.append(publish.packet_id)
        if publish.retain or len(self._messages) >= self._batch_limit:
            self.flush()

    def take_alike(self, taken: list[wire.Packet], start: int) -> int:
        """Add the packets from this index on that go with the last publish. Return the index of the next.

        They have its name and QoS, a text payload, and no flags or properties, so few checks are left to do.
        """
        qos, name, messages_so_far = self._qos, self._name, self._messages
        if not (messages_so_far and name) or qos == 2:
            return start
        usual, head, is_v5 = wire.PUBLISH | qos << 1, wire.binary(name), self._encoder.version == V5
        id_at, route_key, packet_ids = len(head), self._route_key, self._packet_ids
        payload_at = id_at + 2 * qos + is_v5
        most_bytes, index = payload_at + self._limits.payload_bytes, start
        stop = min(len(taken), start + self._batch_limit - len(messages_so_far))
        stop = min(stop, start + self._quota) if qos else stop
        with suppress(UnicodeDecodeError):
            while index < stop:
                first_byte, body = taken[index]
                if first_byte != usual or not (
                    body.startswith(head) and payload_at <= len(body) <= most_bytes
                ):
                    break
                packet_id = body[id_at] << 8 | body[id_at + 1] if qos else 0
                if (qos and not packet_id) or (is_v5 and body[payload_at - 1]):
                    break
                messages_so_far.append(Message(None, body[payload_at:].decode(), route_key=route_key))
                packet_ids.append(packet_id)
                index += 1
        self._quota -= qos * (index - start)
        return index

    def release(self, packet_id: int) -> None:
        self.flush()
        received = self._session.entry.received
        self._inbound.unreleased.discard(packet_id)
        reason = Reason.SUCCESS if packet_id in received else Reason.PACKET_IDENTIFIER_NOT_FOUND
        if reason == Reason.SUCCESS:
            received.remove(packet_id)
            self._keep_received()
        self._encoder.answer(wire.PUBCOMP, packet_id, reason)

    def flush(self) -> None:
        """Store the batch so far. This may raise FatalProtocolError."""
        if self._messages:
            taken, packet_ids = self._messages, self._packet_ids
            self._messages, self._packet_ids = [], []
            self._store(taken, packet_ids)
            ingress = self._sessions.ingress
            is_behind = ingress.must_wait(self._session.client_id, self._topic)
            self.is_spent = is_behind or ingress.spent_effort() > self._effort_limit

    def _store(self, taken: list[Message], packet_ids: list[int]) -> None:
        ingress, session, qos = self._sessions.ingress, self._session, self._qos
        batch = make_batch(taken, PublishOptions(mqtt=MqttOrigin(session.entry.user, session.client_id, qos)))
        try:
            ingress.check_room(self._topic, batch)
        except Refused as refusal:
            self._handle_no_room(batch, packet_ids, refusal)
            return
        self._acknowledge(qos, packet_ids)
        ingress.publish(self._topic, batch)
        self._inbound.last_topic = self._topic

    def _handle_no_room(self, batch: Batch, packet_ids: list[int], refusal: Refused) -> None:
        """Store as much of a batch as fits. What needs no room still goes to the connected subscribers."""
        ingress, qos = self._sessions.ingress, self._qos
        if not ingress.needs_disk(self._topic, batch):
            self._acknowledge(qos, packet_ids)
            ingress.publish_unstored(self._topic, batch)
        elif len(packet_ids) > 1:
            for message, packet_id in zip(batch.messages, packet_ids, strict=True):
                self._store([message], [packet_id])
        else:
            rejection = PacketRejected(Reason.QUOTA_EXCEEDED, refusal.message, refusal.code)
            self._reject(qos, packet_ids[0], rejection)
            if not qos:
                ingress.publish_unstored(self._topic, batch)

    def _acknowledge(self, qos: int, packet_ids: list[int]) -> None:
        """The acknowledgement leaves only after the commit."""
        if qos:
            self._encoder.acknowledge(wire.PUBACK if qos == 1 else wire.PUBREC, packet_ids)
        if qos == 2:
            self._session.entry.received.update(packet_ids)
            self._inbound.unreleased.update(packet_ids)
            self._keep_received()

    def _keep_received(self) -> None:
        if self._session.entry.expiry_s:
            self._session.mark_dirty()

    def _is_repeat(self, packet_id: int) -> bool:
        if packet_id not in self._session.entry.received and packet_id not in self._packet_ids:
            return False
        self.flush()
        if packet_id not in self._session.entry.received:
            return False
        self._encoder.acknowledge(wire.PUBREC, [packet_id])
        return True

    def _resolve_name(self, raw: bytes) -> None:
        name = messages.read_name(raw, self._limits)
        if not self._acl.may_publish(self._acl.of(self._session), name):
            raise PacketRejected(Reason.NOT_AUTHORIZED, f"it may not publish to {quoted(name)}")
        topic, route_key = self._sessions.ingress.resolve(name)
        if topic != self._topic and self._messages:
            self.flush()  # This may create a topic, so the name is resolved again.
            topic, route_key = self._sessions.ingress.resolve(name)
        if topic != self._topic:
            self._batch_limit = self._sessions.ingress.batch_limit(topic)
        self._name, self._topic, self._route_key = raw, topic, route_key

    def _follow_alias(self, publish: Publish) -> None:
        alias, aliases = publish.properties[Property.TOPIC_ALIAS], self._inbound.aliases
        if not 0 < alias <= ALIASES:
            raise FatalProtocolError(
                Reason.TOPIC_ALIAS_INVALID, f"topic alias {alias} is not from 1 to {ALIASES}"
            )
        if len(publish.name) > self._limits.key_bytes:
            raise FatalProtocolError(Reason.TOPIC_NAME_INVALID, "a topic name is longer than Limits.KeyBytes")
        if publish.name:
            aliases[alias] = publish.name
        elif alias in aliases:
            publish.name = aliases[alias]
        else:
            raise protocol_error(f"topic alias {alias} has no name on this connection")

    def _reject(self, qos: int, packet_id: int, rejection: PacketRejected) -> None:
        """Refuse a publish.

        MQTT 3.1.1 has no refusal, and an ack would say that it is stored, so that connection ends.
        Only WhenDenied lets a forbidden publish be acknowledged and dropped.
        """
        outcome = "refused"
        if qos and self._encoder.version == V3:
            is_denied = rejection.reason == Reason.NOT_AUTHORIZED
            if not (is_denied and self._inbound.drops_denied):
                # This is no PacketRejected, or `take` would blame it on a later publish.
                raise FatalProtocolError(rejection.reason, rejection.cause + WHEN_DENIED_HINT * is_denied)
            outcome = "acknowledged and dropped (WhenDenied: drop)"
        self._sessions.refusals[rejection.reason.name.lower()] += 1
        self._connection.warn(f"a publish is {outcome}: {rejection.cause}")
        if qos:
            first_byte = wire.PUBACK if qos == 1 else wire.PUBREC
            self._encoder.answer(first_byte, packet_id, rejection.reason, rejection.cause, rejection.code)
