"""Follows one connection from its CONNECT to its end, and turns its packets into calls of the engine."""

import time
from enum import Enum, auto

from ppmq.config.listeners import MqttSettings
from ppmq.engine.core.access import ANONYMOUS
from ppmq.engine.mqtt_sessions.registry import Sessions
from ppmq.engine.mqtt_sessions.session import Session
from ppmq.mqtt import connecting, subscribing
from ppmq.mqtt.codec import packets, properties, wire
from ppmq.mqtt.codec.packets import V3, V5, Connect
from ppmq.mqtt.codec.properties import Property
from ppmq.mqtt.codec.reasons import RETURN_CODES, FatalProtocolError, Reason, malformed, protocol_error
from ppmq.mqtt.codec.wire import PacketFramer
from ppmq.mqtt.encoder import PacketEncoder
from ppmq.mqtt.interface import ClientConnection
from ppmq.mqtt.publishing import InboundState, Publishing
from ppmq.mqtt.scram import METHOD, Scram
from ppmq.protocol.errors import quoted
from ppmq.protocol.limits import Limits

_TURN_PACKETS = 2048
_OUT_OF_PLACE = {wire.CONNECT, wire.CONNACK, wire.SUBACK, wire.UNSUBACK, wire.PINGRESP}


class Stage(Enum):
    NEW = auto()
    CHECKING = auto()  # The client's password is being checked.
    PROVING = auto()  # A SCRAM exchange is under way.
    OPEN = auto()
    OVER = auto()


class MqttStateMachine:
    __slots__ = (
        "_connect",
        "_connection",
        "_inbound",
        "_listener",
        "_scram",
        "_uses_scram",
        "encoder",
        "framer",
        "keep_alive_s",
        "stage",
    )

    def __init__(self, connection: ClientConnection, listener: MqttSettings) -> None:
        self._connection, self._listener = connection, listener
        self.stage = Stage.NEW
        self.framer = PacketFramer()
        self.encoder = PacketEncoder(connection, time.time_ns, self._dismiss)
        self.keep_alive_s = 0
        self._connect: Connect | None = None  # The CONNECT is kept until it is answered.
        self._inbound: InboundState | None = None
        self._scram: Scram | None = None
        self._uses_scram = False

    @property
    def session(self) -> Session | None:
        return self.encoder.session

    @property
    def client_id(self) -> str:
        """This is its session's id, or before that the one that it asks for. It may be empty."""
        known = self.session or self._connect
        return known.client_id if known else ""

    def has_work(self) -> bool:
        return self.stage not in (Stage.CHECKING, Stage.OVER) and self.framer.may_have_packet()

    def work(self, sessions: Sessions | None, limits: Limits) -> bool:
        """Handle a bounded number of packets, and return whether there were any.

        `sessions` is None while the engine is down.
        """
        taken: list[wire.Packet] = []
        try:
            if sessions and (session := self.session):
                if self._inbound and sessions.ingress.must_wait(session.client_id, self._inbound.last_topic):
                    return False
                taken = self.framer.take(_TURN_PACKETS, connecting.packet_limit_bytes(limits))
                self._handle_packets(sessions, session, taken)
            elif self.stage is Stage.NEW and self.framer and self.framer.first_byte() != wire.CONNECT:
                raise protocol_error("its first packet is not CONNECT")
            elif self.has_work() and (taken := self.framer.take(1, limits.frame_bytes_before_auth)):
                self._shake_hands(sessions, *taken[0])
        except FatalProtocolError as fault:
            self.fail(sessions, fault)
        return bool(taken)

    def checked(self, sessions: Sessions | None, fault: FatalProtocolError | None) -> None:
        """Take the outcome of `ClientConnection.check_password`."""
        if self.stage is Stage.CHECKING and self._connect:
            try:
                if fault:
                    raise fault
                self._accept(_running(sessions), self._connect, self._connect.user or "", None)
            except FatalProtocolError as refusal:
                self.fail(sessions, refusal)

    def wake(self, sessions: Sessions) -> None:
        if (session := self.session) and (session.waiting or session.entry.pending_replays):
            sessions.router.wake(session)

    def fail(self, sessions: Sessions | None, fault: FatalProtocolError) -> None:
        if self.stage is not Stage.OVER:
            if sessions:
                sessions.refusals[fault.reason.name.lower()] += 1
            self._connection.warn(f"closing: {fault.cause}")
            self.send_disconnect(fault.reason, fault.cause)
            self.end(sessions, None)

    def send_disconnect(self, reason: Reason, cause: str) -> None:
        encoder = self.encoder
        if self.stage is Stage.OPEN and encoder.version == V5:
            encoder.send_explained(wire.DISCONNECT, bytes([reason]), cause)
        elif self.stage is not Stage.OPEN and encoder.version == V5:
            encoder.send_explained(wire.CONNACK, bytes([0, reason]), cause)
        elif self.stage is not Stage.OPEN and reason in RETURN_CODES:
            encoder.send(wire.CONNACK, bytes([0, RETURN_CODES[reason]]))

    def end(self, sessions: Sessions | None, cause: str | None) -> None:
        """End the connection, and log the cause if there is one.

        Without `sessions` the session is left as it is, for another connection or engine.
        """
        if cause and self.session:
            self._connection.log_disconnect(cause)
        session, self.encoder.session, self.stage = self.session, None, Stage.OVER
        self.framer = PacketFramer()
        if session and sessions:
            sessions.detach(session)

    def _dismiss(self, by_admin: bool) -> None:
        cause = "an operator has ended its session" if by_admin else "another connection has this client id"
        self.send_disconnect(Reason.ADMINISTRATIVE_ACTION if by_admin else Reason.SESSION_TAKEN_OVER, cause)
        self.end(None, cause)
        self._connection.wake()

    def _shake_hands(self, sessions: Sessions | None, first_byte: int, body: bytes) -> None:
        if self._connect is None:
            self.encoder.version = packets.version_of(body)
            self._connect = packets.connect(body, self.encoder.version)
            connecting.apply_client_limits(self._connect, self._listener, self.encoder)
            self._log_in(_running(sessions), self._connect)
        elif first_byte == wire.AUTH:
            if proof := self._authenticate(_running(sessions), body):
                self._accept(_running(sessions), self._connect, *proof)
        elif first_byte == wire.DISCONNECT:
            self.end(sessions, None)
        else:
            raise protocol_error("only AUTH may come before CONNACK")

    def _log_in(self, sessions: Sessions, connect: Connect) -> None:
        proven = self._connection.proven_user()
        if (method := connect.properties.get(Property.AUTHENTICATION_METHOD)) is not None:
            if method != METHOD:
                raise FatalProtocolError(
                    Reason.BAD_AUTHENTICATION_METHOD, f"method {quoted(method)} is not {METHOD}"
                )
            self.stage, self._uses_scram = Stage.PROVING, True
            self._scram = Scram(sessions.acl.users)
            data = connect.properties.get(Property.AUTHENTICATION_DATA)
            self._send_auth(Reason.CONTINUE_AUTHENTICATION, self._scram.step(data) if data else None)
        elif proven:
            self._accept(sessions, connect, proven, None)
        # Where nobody has a password, the login that a device has from its factory counts as none.
        elif (connect.user or connect.password) and self._connection.takes_passwords():
            try:
                password = (connect.password or b"").decode()
            except UnicodeDecodeError:
                raise FatalProtocolError(
                    Reason.BAD_USER_NAME_OR_PASSWORD, "the password is not UTF-8"
                ) from None
            self.stage = Stage.CHECKING
            self._connection.check_password(connect.user or "", password)
        else:
            self._accept(sessions, connect, ANONYMOUS, None)

    def _authenticate(self, sessions: Sessions, body: bytes) -> tuple[str, bytes] | None:
        """Handle an AUTH. If that ends the exchange, return the user and the server's final message."""
        reason, found = packets.auth(body)
        if not self._uses_scram or found.get(Property.AUTHENTICATION_METHOD) != METHOD:
            raise protocol_error("AUTH does not have the authentication method of CONNECT")
        if reason != (Reason.CONTINUE_AUTHENTICATION if self._scram else Reason.REAUTHENTICATE):
            raise protocol_error(f"AUTH may not have the reason {reason:#04x} now")
        users = sessions.acl.users
        scram = self._scram = self._scram or Scram(users)
        answer = scram.step(found.get(Property.AUTHENTICATION_DATA, b""))
        if not scram.proven:
            self._send_auth(Reason.CONTINUE_AUTHENTICATION, answer)
            return None
        self._scram, user = None, scram.proven_user(users)
        if self._connection.proven_user() not in (None, user):
            raise FatalProtocolError(Reason.NOT_AUTHORIZED, "its certificate names another user")
        return user, answer

    def _send_auth(self, reason: Reason, data: bytes | None) -> None:
        told = [(Property.AUTHENTICATION_METHOD, METHOD), (Property.AUTHENTICATION_DATA, data)]
        self.encoder.send(wire.AUTH, bytes([reason]) + properties.framed(properties.encode(told)))

    def _accept(self, sessions: Sessions, connect: Connect, user: str, proof: bytes | None) -> None:
        listener, encoder = self._listener, self.encoder
        connecting.accept(sessions, connect, user, proof, listener, encoder, self._connection)
        self.keep_alive_s = connecting.keep_alive_s(connect, listener, encoder.version)
        self.stage, self._connect = Stage.OPEN, None

    def _handle_packets(self, sessions: Sessions, session: Session, taken: list[wire.Packet]) -> None:
        publishing: Publishing | None = None
        acked: list[int] = []
        version, index, count = self.encoder.version, 0, len(taken)
        goodbye: int | None = None  # This has the reason of its DISCONNECT.
        fault: FatalProtocolError | None = None
        try:
            while index < count:
                first_byte, body = taken[index]
                index += 1
                if first_byte >> 4 == 3:
                    publishing = publishing or self._publishing(sessions, session)
                    publishing.take(publish := packets.publish(first_byte, body, version))
                    if index < count and taken[index][1].startswith(publish.name, 2):
                        index = publishing.take_alike(taken, index)
                    if publishing.is_spent:
                        self.framer.put_back(taken[index:])
                        break
                elif first_byte == wire.PUBACK and len(body) == 2 and body != b"\0\0":
                    acked.append(body[0] << 8 | body[1])
                elif first_byte == wire.PUBREL:
                    publishing = publishing or self._publishing(sessions, session)
                    publishing.release(packets.ack(body, version)[0])
                elif first_byte == wire.DISCONNECT:
                    goodbye = self._disconnect(session, body)
                    break
                else:
                    if publishing:
                        publishing.flush()
                    self._handle(sessions, session, first_byte, body)
        except FatalProtocolError as found:
            fault = found  # The packets before the bad one still take effect.
        try:
            if acked:
                sessions.acknowledge(session, acked, 1, refused=False)
            if publishing:
                publishing.flush()
            if fault:
                raise fault
        finally:
            del fault  # Its traceback refers to this frame, and that cycle would keep the packets.
        if goodbye is not None:
            self.end(sessions, f"it sent DISCONNECT{f' with reason {goodbye:#04x}' if goodbye else ''}")

    def _publishing(self, sessions: Sessions, session: Session) -> Publishing:
        self._inbound = self._inbound or InboundState(self._listener)
        return Publishing(sessions, session, self._inbound, self.encoder, self._connection)

    def _handle(self, sessions: Sessions, session: Session, first_byte: int, body: bytes) -> None:
        encoder = self.encoder
        if first_byte in (wire.PUBACK, wire.PUBREC, wire.PUBCOMP):
            packet_id, reason = packets.ack(body, encoder.version)
            refused = reason >= Reason.UNSPECIFIED_ERROR
            if first_byte == wire.PUBCOMP:
                sessions.complete(session, packet_id)
            elif first_byte == wire.PUBACK or refused:
                sessions.acknowledge(session, [packet_id], 1 if first_byte == wire.PUBACK else 2, refused)
            elif sessions.receive(session, packet_id):
                encoder.release(packet_id)
            else:
                encoder.answer(wire.PUBREL, packet_id, Reason.PACKET_IDENTIFIER_NOT_FOUND)
        elif first_byte == wire.PINGREQ and not body:
            encoder.send(wire.PINGRESP, b"")
        elif first_byte == wire.SUBSCRIBE:
            subscribing.subscribe(sessions, session, encoder, self._connection, body)
        elif first_byte == wire.UNSUBSCRIBE:
            subscribing.unsubscribe(sessions, session, encoder, body)
        elif first_byte == wire.AUTH and encoder.version != V3:
            if proof := self._authenticate(sessions, body):
                if proof[0] != session.entry.user:
                    raise FatalProtocolError(Reason.NOT_AUTHORIZED, "a connection cannot change its user")
                self._send_auth(Reason.SUCCESS, proof[1])
        elif first_byte in _OUT_OF_PLACE:
            raise protocol_error(f"a packet of type {first_byte >> 4} is out of place")
        else:
            raise malformed(f"no packet starts with {first_byte:#04x} and has {len(body)} more bytes")

    def _disconnect(self, session: Session, body: bytes) -> int:
        """Handle a DISCONNECT, and return its reason."""
        reason, found = packets.disconnect(body, self.encoder.version)
        entry = session.entry
        expiry_s = found.get(Property.SESSION_EXPIRY, entry.expiry_s)
        if expiry_s and not entry.expiry_s:
            raise protocol_error("a session that was to end with its connection cannot be made to last")
        entry.expiry_s = connecting.capped_expiry_s(expiry_s, self._listener)
        if reason == Reason.SUCCESS:
            entry.will = None
        return reason


def _running(sessions: Sessions | None) -> Sessions:
    if sessions is None:
        raise FatalProtocolError(Reason.SERVER_UNAVAILABLE, "the store is not open; try again")
    return sessions
