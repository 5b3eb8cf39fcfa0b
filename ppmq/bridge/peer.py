"""One MQTT connection of a bridge, to the daemon or to the other broker.

It is never reconnected. Both brokers resend what was not acknowledged, so paho must not do so as well.
"""

import select
import ssl
import time
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from typing import Any

import paho.mqtt.properties
from paho.mqtt.client import Client, MQTTMessage, error_string
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, readUTF
from paho.mqtt.reasoncodes import ReasonCode

from ppmq.client.sockets import keep_alive
from ppmq.config.bridges import BridgeSettings, BridgeTls, BrokerUrl
from ppmq.protocol.errors import Error, quoted

_CONNECT_S = 10
_KEEP_ALIVE_S = 30
_FOREVER_S = 0xFFFF_FFFF
_WINDOW = 100  # This many messages may be on their way in each direction.
_MARK_BYTES = 64  # A message may grow by this much on its way.
_READS = 100  # One round reads this many packets before it writes.

new_properties: Callable[[int], Properties] = Properties  # paho has no annotations for this call.
_read_strictly: Callable[[bytes, int], tuple[str, int]] = readUTF


class LinkDown(Error):
    """A connection could not be made, or has ended. The text holds no secret."""


class Peer:
    def __init__(self, name: str, client: Client) -> None:
        self.name, self.client = name, client
        self.is_v5 = client.protocol == MQTTProtocolVersion.MQTTv5
        self.told: Properties | None = None  # These came with its CONNACK.
        self.on_message: Callable[[MQTTMessage], None] = lambda _: None
        self.on_puback: Callable[[int, ReasonCode, Properties], None] = lambda *_: None
        self._ending: str | None = None
        self._writing = False
        client.max_inflight_messages_set(0)  # The other side's Receive Maximum bounds what it is given.
        client.connect_timeout = _CONNECT_S
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_message = lambda _, __, message: self.on_message(message)
        client.on_publish = self._on_publish
        client.on_socket_register_write = lambda *_: None  # With this, paho writes only when it is told to.

    def limit(self, name: str, default: int) -> int:
        """Return a property of its CONNACK."""
        return int(getattr(self.told, name, default))

    def connect(self, host: str, port: int, keep_alive_s: int, **options: Any) -> None:
        try:
            self.client.connect(host, port, keep_alive_s, **options)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "verify_message", None) or getattr(error, "strerror", None) or error
            raise LinkDown(f"cannot connect to {self.name}: {cause}") from None
        deadline_s = time.monotonic() + _CONNECT_S
        while self.told is None:
            if time.monotonic() > deadline_s:
                raise LinkDown(f"{self.name} did not answer within {_CONNECT_S}s")
            exchange([self], [self], reads=1)  # What follows the CONNACK is left for later.

    def close(self) -> None:
        if sock := self.client.socket():
            self.client.disconnect()
            self._flush()
            sock.close()

    def has_unread(self) -> bool:
        """Say whether TLS holds input that `select` cannot see."""
        sock = self.client.socket()
        return isinstance(sock, ssl.SSLSocket) and sock.pending() > 0

    def read(self) -> None:
        try:
            self._check(self.client.loop_read())
        except LinkDown:
            raise
        except Exception as error:  # paho has no one class for a packet that it cannot parse.
            raise LinkDown(f"a packet of {self.name} cannot be handled: {type(error).__name__}") from None

    def write(self) -> None:
        self._check(self._flush() or self.client.loop_misc())

    def _flush(self) -> int:
        """Every write goes through here, so that `_on_publish` can tell it from a PUBACK."""
        self._writing = True
        code = self.client.loop_write()
        self._writing = False
        return code

    def _check(self, code: int) -> None:
        if self._ending or code:
            raise LinkDown(self._ending or f"lost {self.name}: {error_string(code)}")

    def _on_connect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, told: Properties | None) -> None:
        if reason.is_failure:
            self._ending = f"{self.name} refuses the bridge: {explained(reason, told)}"
            if self.is_v5 and reason == "Unsupported protocol version":
                self._ending += "; set `Protocol: 3.1.1`"
        else:
            self.told = told

    def _on_disconnect(
        self, _: Client, __: Any, flags: Any, reason: ReasonCode, told: Properties | None
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self._ending = f"{self.name} has hung up: {explained(reason, told)}"

    def _on_publish(self, _: Client, __: Any, packet_id: int, reason: ReasonCode, told: Properties) -> None:
        if not self._writing:  # paho also calls this when it has written a message at QoS 0.
            self.on_puback(packet_id, reason, told)


def explained(reason: ReasonCode, properties: Properties | None) -> str:
    text = getattr(properties, "ReasonString", "")[:200]
    return f"{reason} ({text if text.isprintable() else quoted(text)})" if text else str(reason)


def exchange(peers: Sequence[Peer], readable: Sequence[Peer], reads: int = _READS) -> None:
    """Wait briefly for one of the connections, read from some of them, and write to all. Raise LinkDown."""
    writers = [peer.client.socket() for peer in peers if peer.client.want_write()]
    timeout_s = 0.25
    for _ in range(reads):
        sockets = {peer.client.socket(): peer for peer in readable}
        unread = [peer for peer in readable if peer.has_unread()]
        ready, _, _ = select.select(sockets, writers, [], 0 if unread else timeout_s)  # type: ignore[type-var]
        if not (due := {*unread, *(sockets[sock] for sock in ready)}):
            break
        for peer in due:
            peer.read()
        timeout_s = 0
    for peer in peers:
        peer.write()


def dial_broker(peer: Peer, bridge: BridgeSettings, url: BrokerUrl, limit_bytes: int) -> None:
    """Connect to the other broker. It keeps a session for the bridge only if that has to hold messages."""
    if url.user:
        peer.client.username_pw_set(url.user, url.password)
    if url.tls:
        peer.client.tls_set_context(tls_context(bridge.tls or BridgeTls()))
    options: dict[str, Any] = {}
    if peer.is_v5:
        properties = _connect_properties(_FOREVER_S if bridge.inward else 0, _WINDOW, limit_bytes)
        options = {"clean_start": not bridge.inward, "properties": properties}
    peer.connect(url.host, url.port, _KEEP_ALIVE_S, **options)
    keep_alive(peer.client.socket())  # type: ignore[arg-type]


def dial_daemon(peer: Peer, path: str, broker: Peer) -> None:
    """Resume the bridge's session in the daemon, which then sends only what the other broker can take."""
    window = min(_WINDOW, broker.limit("ReceiveMaximum", _WINDOW))
    properties = _connect_properties(_FOREVER_S, window, broker.limit("MaximumPacketSize", 1 << 28))
    peer.connect(path, 1, 0, clean_start=False, properties=properties)


def broker_peer(bridge: BridgeSettings, url: BrokerUrl, client_id: str) -> Peer:
    is_v5 = bridge.protocol == "5"
    client = Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        clean_session=None if is_v5 else not bridge.inward,
        protocol=MQTTProtocolVersion.MQTTv5 if is_v5 else MQTTProtocolVersion.MQTTv311,
        reconnect_on_failure=False,
        manual_ack=True,
    )
    return Peer(repr(url), client)


def daemon_peer(bridge: BridgeSettings) -> Peer:
    version, protocol = CallbackAPIVersion.VERSION2, MQTTProtocolVersion.MQTTv5
    client = Client(version, bridge.session_id(), protocol=protocol, transport="unix", manual_ack=True)
    return Peer("the daemon", client)


def allow_byte_order_marks() -> None:
    """Let paho read U+FEFF in a property, in this whole process.

    MQTT allows it, but paho hangs up on it, and the other broker would send that message again for ever.
    """

    def read(buffer: bytes, maxlen: int) -> tuple[str, int]:
        field = buffer[: 2 + int.from_bytes(buffer[:2])]
        _, size_bytes = _read_strictly(field[:2] + field[2:].replace(BOM_UTF8, b"   "), maxlen)
        return field[2:].decode(), size_bytes

    paho.mqtt.properties.readUTF = read


def tls_context(tls: BridgeTls) -> ssl.SSLContext:
    """Read the files anew for each connection, so that renewed certificates need no restart."""
    reading = f"Tls.Ca from {tls.ca}"
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            reading = f"a certificate from {tls.cert}, and its unencrypted key from {tls.key or 'there too'}"
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise LinkDown(f"cannot load {reading}: {error.strerror}") from None
    return context


def _connect_properties(expiry_s: int, window: int, limit_bytes: int) -> Properties:
    properties = new_properties(PacketTypes.CONNECT)
    properties.SessionExpiryInterval = expiry_s
    properties.ReceiveMaximum = window
    properties.MaximumPacketSize = max(2 * _MARK_BYTES, min(limit_bytes, 1 << 28) - _MARK_BYTES)
    return properties
