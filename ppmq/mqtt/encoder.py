"""Encodes the packets that go to one client. They wait here until the turn's commit is done."""

from binascii import a2b_base64
from collections.abc import Callable, Iterable, Sequence
from struct import Struct as Packing

from ppmq.engine.mqtt_sessions.session import Session, SessionMessage, Subscription
from ppmq.mqtt.codec import properties, wire
from ppmq.mqtt.codec.messages import from_tags
from ppmq.mqtt.codec.packets import V3, V5
from ppmq.mqtt.codec.properties import Property
from ppmq.mqtt.codec.reasons import Reason
from ppmq.mqtt.interface import ClientConnection
from ppmq.protocol.errors import MQTT_CODE_PROPERTY
from ppmq.protocol.limits import KIB, SECOND_NS

ALIASES = 64  # A connection may have this many topic aliases in each direction.
_ALIASED_NAME_BYTES = 512
_BRIDGE_SLASHES = 200  # Mosquitto hangs up on a topic name with more.
_TURN_BYTES = 256 * KIB
_SHORT_ACK = Packing(">BBH").pack
_PACKET_ID = Packing(">H").pack
_ALIKE_FROM = 8  # From this many messages on, it pays to see whether they can be encoded at once.
_LENGTHS = [wire.varint(length) for length in range(1024)]


class PacketEncoder:
    """The engine delivers a session's messages to this, while the client is connected."""

    __slots__ = (
        "_aliases",
        "_connection",
        "_dismiss",
        "_packets",
        "_size_bytes",
        "alias_maximum",
        "explains",
        "is_bridge",
        "limit_bytes",
        "now_ns",
        "session",
        "version",
        "window",
    )

    def __init__(
        self, connection: ClientConnection, now_ns: Callable[[], int], dismiss: Callable[[bool], None]
    ) -> None:
        self._connection, self.now_ns, self._dismiss = connection, now_ns, dismiss
        self._packets: list[bytes] = []
        self._size_bytes = 0
        self._aliases: dict[str, int] = {}
        self.session: Session | None = None
        # The client's CONNECT sets these.
        self.version = V3
        self.window = self.alias_maximum = 0
        self.limit_bytes = wire.LARGEST_PACKET_BYTES
        self.explains = True
        self.is_bridge = False

    def take(self) -> bytes:
        data, self._packets, self._size_bytes = b"".join(self._packets), [], 0
        return data

    def send(self, first_byte: int, body: bytes) -> None:
        if len(packet := wire.packet(first_byte, body)) <= self.limit_bytes:
            self._packets.append(packet)

    def send_explained(
        self, first_byte: int, head: bytes, cause: str | None, tail: bytes = b"", code: str | None = None
    ) -> None:
        """Send a packet of MQTT 5, with its cause and code if the client wants them and has room for them."""
        if cause and (self.explains or first_byte in (wire.CONNACK, wire.DISCONNECT)):
            items: list[tuple[int, object]] = [(Property.REASON_STRING, cause)]
            if code:
                items.append((Property.USER_PROPERTY, (MQTT_CODE_PROPERTY, code)))
            body = head + properties.framed(properties.encode(items)) + tail
            if len(wire.packet(first_byte, body)) <= self.limit_bytes:
                self.send(first_byte, body)
                return
        self.send(first_byte, head + b"\0" + tail)

    def acknowledge(self, first_byte: int, packet_ids: Iterable[int]) -> None:
        self._packets += [_SHORT_ACK(first_byte, 2, packet_id) for packet_id in packet_ids]

    def answer(
        self,
        first_byte: int,
        packet_id: int,
        reason: Reason,
        cause: str | None = None,
        code: str | None = None,
    ) -> None:
        """Send an acknowledgement with a reason.

        A client of 3.1.1 gets it without, since it cannot be told.
        """
        if reason and self.version == V5:
            self.send_explained(first_byte, packet_id.to_bytes(2) + bytes([reason]), cause, code=code)
        else:
            self.acknowledge(first_byte, [packet_id])

    # The engine calls these.

    def has_room(self) -> bool:
        if self._size_bytes >= _TURN_BYTES:
            self._connection.wake()
            return False
        return self._connection.has_room()

    def deliver(
        self, messages: Sequence[SessionMessage], qos: int, packet_ids: Sequence[int], again: bool
    ) -> list[int]:
        if len(messages) >= _ALIKE_FROM and self._deliver_alike(messages, qos, packet_ids, again):
            return []
        packets, large, size_bytes = self._packets, [], 0
        usual, is_v5 = wire.PUBLISH | again << 3 | qos << 1, self.version == V5
        name, via, has_options, no_properties = None, None, False, b"\0" if is_v5 else b""
        for index, message in enumerate(messages):
            try:
                if message.name != name or message.for_filter != via:
                    topic = wire.text(message.name)
                    if self.is_bridge and message.name.count("/") > _BRIDGE_SLASHES:
                        raise OverflowError
                    name, via = message.name, message.for_filter
                    identifiers, keeps_retain = self._options(message)
                    has_options = bool(identifiers or self.alias_maximum)
                head, encoded, alias = topic, no_properties, 0
                if is_v5 and (has_options or message.tags or message.expires_ns):
                    alias = self._alias(message.name)
                    head = b"\0\0" if message.name in self._aliases else topic
                    encoded = self._properties(message, alias, identifiers)
            except OverflowError:
                large.append(index)
                continue
            payload = a2b_base64(message.payload) if message.encoding else message.payload.encode()
            packet_id = packet_ids[index].to_bytes(2) if qos else b""
            length = len(head) + len(packet_id) + len(encoded) + len(payload)
            packet = b"%c%b%b%b%b%b" % (
                usual | (message.retain and keeps_retain),
                _LENGTHS[length] if length < 1024 else wire.varint(length),
                head,
                packet_id,
                encoded,
                payload,
            )
            if len(packet) > self.limit_bytes:
                large.append(index)
                continue
            if alias:
                self._aliases[message.name] = alias
            packets.append(packet)
            size_bytes += length
        self._size_bytes += size_bytes
        return large

    def release(self, packet_id: int) -> None:
        self.acknowledge(wire.PUBREL, [packet_id])

    def flush(self) -> None:
        self._connection.flush()

    def dismiss(self, by_admin: bool) -> None:
        self._dismiss(by_admin)

    def _deliver_alike(
        self, messages: Sequence[SessionMessage], qos: int, packet_ids: Sequence[int], again: bool
    ) -> bool:
        """Encode messages at once if they are texts with one name and no properties, and say whether so."""
        assert self.session
        name = messages[0].name
        if (
            self.alias_maximum
            or self.session.with_options
            or self.is_bridge
            or len(name) > _ALIASED_NAME_BYTES
        ):
            return False
        payloads = [
            m.payload.encode()
            for m in messages
            if m.name == name and not (m.encoding or m.tags or m.expires_ns or m.for_filter)
        ]
        topic, no_properties = wire.text(name), b"\0" * (self.version == V5)
        fixed_bytes, sizes = len(topic) + 2 * bool(qos) + len(no_properties), list(map(len, payloads))
        if len(payloads) < len(messages) or fixed_bytes + max(sizes) + 5 > self.limit_bytes:
            return False
        first_byte = wire.PUBLISH | again << 3 | qos << 1
        heads = {
            size: b"%c%b%b" % (first_byte, wire.varint(fixed_bytes + size), topic) for size in set(sizes)
        }
        pieces = [no_properties] * (4 * len(payloads))
        pieces[0::4], pieces[3::4] = map(heads.__getitem__, sizes), payloads
        pieces[1::4] = map(_PACKET_ID, packet_ids) if qos else [b""] * len(payloads)
        self._packets.append(data := b"".join(pieces))
        self._size_bytes += len(data)
        return True

    def _options(self, message: SessionMessage) -> tuple[list[int], bool]:
        """Return the identifiers of a message's subscriptions, and whether it keeps its retain flag."""
        assert self.session
        if not (message.for_filter or self.session.with_options):
            return [], False
        matching: list[Subscription] = []
        if message.for_filter:
            matching += filter(None, [self.session.subscriptions.get(message.for_filter)])
        else:
            matching += self.session.options_for(message.name)
        identifiers = [each.identifier for each in matching if each.identifier]
        return identifiers, message.is_replayed() or any(each.retain_as_published for each in matching)

    def _alias(self, name: str) -> int:
        """Return the topic alias for a name, or 0 for none.

        The first names keep theirs for the whole connection.
        """
        aliases = self._aliases
        if name not in aliases and len(aliases) < self.alias_maximum and len(name) <= _ALIASED_NAME_BYTES:
            return len(aliases) + 1
        return aliases.get(name, 0)

    def _properties(self, message: SessionMessage, alias: int, identifiers: list[int]) -> bytes:
        items: list[tuple[int, object]] = [(Property.SUBSCRIPTION_IDENTIFIER, each) for each in identifiers]
        if alias:
            items.append((Property.TOPIC_ALIAS, alias))
        if message.expires_ns:
            left_s = -((self.now_ns() - message.expires_ns) // SECOND_NS)
            items.append((Property.MESSAGE_EXPIRY, min(max(left_s, 1), 0xFFFF_FFFF)))
        of_tags = from_tags(message.tags, not message.encoding) if message.tags else b""
        return properties.framed(properties.encode(items) + of_tags)
