"""Ends the handshake: a client whose user is known gets its session and its CONNACK."""

import secrets

from ppmq.config.listeners import MqttSettings
from ppmq.engine.core.access import ANONYMOUS
from ppmq.engine.mqtt_sessions.registry import Sessions
from ppmq.engine.mqtt_sessions.session import FOREVER_S, SessionEntry, Will
from ppmq.mqtt.codec import messages, properties, wire
from ppmq.mqtt.codec.packets import V3, Connect, Publish
from ppmq.mqtt.codec.properties import Property
from ppmq.mqtt.codec.reasons import FatalProtocolError, Reason
from ppmq.mqtt.encoder import ALIASES, PacketEncoder
from ppmq.mqtt.interface import ClientConnection
from ppmq.mqtt.publishing import WHEN_DENIED_HINT, bridge_state_name
from ppmq.mqtt.scram import METHOD
from ppmq.protocol.addresses import check_name
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import SECOND_NS, Limits


def packet_limit_bytes(limits: Limits) -> int:
    return min(limits.frame_bytes, wire.LARGEST_PACKET_BYTES)


def apply_client_limits(connect: Connect, listener: MqttSettings, encoder: PacketEncoder) -> None:
    """Give the encoder the limits that a CONNECT states, and check its client id.

    This runs before the login, and may raise FatalProtocolError.
    """
    found = connect.properties
    encoder.window = min(found.get(Property.RECEIVE_MAXIMUM, 0xFFFF), listener.max_in_flight)
    encoder.limit_bytes = min(
        found.get(Property.MAXIMUM_PACKET_SIZE, encoder.limit_bytes), encoder.limit_bytes
    )
    encoder.alias_maximum = min(found.get(Property.TOPIC_ALIAS_MAXIMUM, 0), ALIASES)
    encoder.explains = found.get(Property.REQUEST_PROBLEM_INFORMATION, 1) == 1
    encoder.is_bridge = connect.is_bridge
    try:
        if connect.client_id or (encoder.version == V3 and not connect.clean):
            check_name("client", connect.client_id)
    except ValueError as error:
        raise FatalProtocolError(Reason.CLIENT_IDENTIFIER_NOT_VALID, str(error)) from None


def keep_alive_s(connect: Connect, listener: MqttSettings, version: int) -> int:
    """Return the keep-alive, capped by the listener.

    A client of 3.1.1 keeps its own, since it cannot be told.
    """
    most_s = listener.max_keep_alive_ns // SECOND_NS if version != V3 else 0
    return min(connect.keep_alive_s or most_s, most_s) if most_s else connect.keep_alive_s


def accept(
    sessions: Sessions,
    connect: Connect,
    user: str,
    proof: bytes | None,
    listener: MqttSettings,
    encoder: PacketEncoder,
    connection: ClientConnection,
) -> None:
    """Attach the client's session and send CONNACK, or raise FatalProtocolError.

    `proof` is the server's final message of SCRAM, if that was used.
    """
    acl, version = sessions.acl, encoder.version
    limits = acl.settings.limits
    client_id = connect.client_id or f"ppmq{secrets.token_hex(9)}"
    if (access := acl.access(user, client_id)) is None:
        cause = "log in with a user and password" if user == ANONYMOUS else "the config no longer lets it in"
        raise FatalProtocolError(Reason.NOT_AUTHORIZED, cause)
    will = _will(connect.will, limits) if connect.will else None
    if will and not access.may_publish(will.name):
        if will.name != bridge_state_name(client_id):
            _refuse_will(sessions, will, version, listener, connection)
        will = None
    if not connection.take_slot(user == ANONYMOUS):
        raise FatalProtocolError(
            Reason.SERVER_BUSY, f"{limits.connections} connections are open (Limits.Connections)"
        )
    requested_s = connect.properties.get(
        Property.SESSION_EXPIRY, FOREVER_S * (version == V3 and not connect.clean)
    )
    expiry_s, alive_s = capped_expiry_s(requested_s, listener), keep_alive_s(connect, listener, version)
    told = [
        (Property.RECEIVE_MAXIMUM, listener.receive_maximum),
        (Property.MAXIMUM_PACKET_SIZE, packet_limit_bytes(limits)),
        (Property.TOPIC_ALIAS_MAXIMUM, ALIASES),
        (Property.ASSIGNED_CLIENT_IDENTIFIER, None if connect.client_id else client_id),
        (Property.SERVER_KEEP_ALIVE, None if alive_s == connect.keep_alive_s else alive_s),
        (Property.SESSION_EXPIRY, None if expiry_s == requested_s else expiry_s),
        (Property.AUTHENTICATION_METHOD, METHOD if proof else None),
        (Property.AUTHENTICATION_DATA, proof),
    ]
    encoded = b"" if version == V3 else properties.framed(properties.encode(told))
    if (size_bytes := len(wire.packet(wire.CONNACK, bytes(2) + encoded))) > encoder.limit_bytes:
        cause = f"its Maximum Packet Size is below the {size_bytes} bytes of its CONNACK"
        raise FatalProtocolError(Reason.IMPLEMENTATION_SPECIFIC_ERROR, cause)
    try:
        asked = SessionEntry(user, expiry_s, will, queue_qos0=listener.queue_qos0)
        session, resumed = sessions.attach(client_id, asked, connect.clean, encoder)
    except Refused as refusal:
        reason = Reason.NOT_AUTHORIZED if refusal.code == Code.DENIED else Reason.QUOTA_EXCEEDED
        raise FatalProtocolError(reason, refusal.message) from None
    encoder.send(wire.CONNACK, bytes([resumed, Reason.SUCCESS]) + encoded)
    encoder.session = session
    protocol = f"MQTT {'3.1.1' if version == V3 else '5'}{' as a bridge' if connect.is_bridge else ''}"
    connection.log_connect(f"{protocol}, keep-alive {alive_s}s, {'resumed' if resumed else 'new'} session")


def capped_expiry_s(requested_s: int, listener: MqttSettings) -> int:
    return min(requested_s, listener.max_session_expiry_ns // SECOND_NS or requested_s)


def _refuse_will(
    sessions: Sessions, will: Will, version: int, listener: MqttSettings, connection: ClientConnection
) -> None:
    """Raise FatalProtocolError, unless WhenDenied lets the client in without its will."""
    cause = f"it may not publish its will to {quoted(will.name)}"
    if version != V3 or listener.when_denied == "close":
        raise FatalProtocolError(Reason.NOT_AUTHORIZED, cause + WHEN_DENIED_HINT * (version == V3))
    sessions.refusals[Reason.NOT_AUTHORIZED.name.lower()] += 1
    connection.warn(f"a will is dropped (WhenDenied: drop): {cause}")


def _will(publish: Publish, limits: Limits) -> Will:
    found = publish.properties
    return Will(
        messages.read_name(publish.name, limits),
        messages.to_message(publish, limits),
        publish.qos,
        found.get(Property.WILL_DELAY, 0),
        found.get(Property.MESSAGE_EXPIRY),
    )
