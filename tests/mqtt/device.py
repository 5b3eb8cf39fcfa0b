"""This MQTT client sends exactly what a test says. It uses paho's properties, to check our codec."""

from collections import namedtuple
from contextlib import suppress

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers

from tests.network_rig import dial

OPEN = {"Publish": ["#"], "Subscribe": ["#"]}
PUBACK, PUBREC, PUBREL, PUBCOMP, DISCONNECT, AUTH = 0x40, 0x50, 0x62, 0x70, 0xE0, 0xF0
Received = namedtuple("Received", "name payload qos retain dup id properties")


def text(value):
    data = _bytes(value)
    return len(data).to_bytes(2) + data


def packet(first_byte, body=b""):
    return bytes([first_byte]) + VariableByteIntegers.encode(len(body)) + body


def packed(kind, **values):
    properties = Properties(kind)
    for name, value in values.items():
        setattr(properties, name, value)
    return bytes(properties.pack())


def unpacked(kind, data):
    """Return the properties as a dict, and what follows them."""
    properties, length = Properties(kind).unpack(data)
    names = [name.replace(" ", "") for name in properties.names]
    return {name: getattr(properties, name) for name in names if hasattr(properties, name)}, data[length:]


def connect_packet(client_id, version=5, clean=True, keep_alive=0, will=None, login=(), **values):
    flags, tail = clean << 1 | 0xC0 * bool(login), b"".join(map(text, login))
    if will:
        name, payload, of_will = will
        flags |= 0x0C
        properties = packed(PacketTypes.WILLMESSAGE, **of_will) if version == 5 else b""
        tail = properties + text(name) + text(payload) + tail
    head = text("MQTT") + bytes([version, flags]) + keep_alive.to_bytes(2)
    return packet(0x10, head + (packed(1, **values) if version == 5 else b"") + text(client_id) + tail)


def publish_packet(name, payload, qos=1, id=1, retain=False, version=5, **values):
    body = text(name) + (id.to_bytes(2) if qos else b"") + (packed(3, **values) if version == 5 else b"")
    return packet(0x30 | qos << 1 | retain, body + _bytes(payload))


def _bytes(payload):
    return payload if isinstance(payload, bytes) else payload.encode()


class Device:
    def __init__(self, port, context=None):
        self.sock = dial(port, context)
        self._stream = self.sock.makefile("rb")
        self.send = self.sock.sendall
        self.version = 5

    def close(self):
        self._stream.close()
        self.sock.close()

    def read(self):
        """Return a packet's first byte and body, or None once the daemon has closed."""
        with suppress(ConnectionResetError):
            if head := self._stream.read(2):
                while head[-1] & 128:
                    head += self._stream.read(1)
                return head[0], self._stream.read(VariableByteIntegers.decode(head[1:])[0])
        return None

    def expect(self, first_byte):
        found = self.read()
        assert found
        assert found[0] == first_byte, found
        return found[1]

    def connect(self, client_id, version=5, **options):
        self.version = version
        self.send(connect_packet(client_id, version, **options))
        return self.hear_connack()

    def hear_connack(self):
        body = self.expect(0x20)
        self.resumed, self.reason = body[:2]
        self.told = unpacked(2, body[2:])[0] if self.version == 5 else {}
        return self

    def subscribe(self, filter, options=1, **values):
        self.send(packet(0x82, b"\0\1" + self._packed(8, **values) + text(filter) + bytes([options])))
        return self.expect(0x90)[-1]

    def unsubscribe(self, filter):
        self.send(packet(0xA2, b"\0\1" + self._packed(10) + text(filter)))
        return self.expect(0xB0)[-1]

    def publish(self, name, payload, qos=1, **options):
        """Returns the reason of its PUBACK or PUBREC."""
        self.send(publish_packet(name, payload, qos, version=self.version, **options))
        return (self.expect(PUBACK if qos == 1 else PUBREC) + b"\0")[2] if qos else self.ping()

    def answer(self, first_byte, id):
        self.send(packet(first_byte, id.to_bytes(2)))

    def ping(self):
        """Fail if any other packet was on its way, which would arrive before the next turn's answer."""
        for _ in range(2):
            self.send(packet(0xC0))
            self.expect(0xD0)

    def take(self):
        first_byte, body = self.read()
        assert first_byte >> 4 == 3, (first_byte, body)
        qos, stop = first_byte >> 1 & 3, 2 + int.from_bytes(body[:2])
        id, rest = (int.from_bytes(body[stop : stop + 2]), body[stop + 2 :]) if qos else (0, body[stop:])
        properties, payload = unpacked(3, rest) if self.version == 5 else ({}, rest)
        return Received(
            body[2:stop].decode(), payload, qos, first_byte & 1, first_byte >> 3 & 1, id, properties
        )

    def drain(self, count):
        """Take and ack exactly that many payloads."""
        payloads = []
        for _ in range(count):
            payloads.append((message := self.take()).payload.decode())
            if message.qos:
                self.answer(PUBACK, message.id)
        self.ping()
        return payloads

    def leave(self):
        self.send(packet(DISCONNECT))
        assert self.read() is None

    def dismissal(self):
        reason = self.expect(DISCONNECT)[0]
        assert self.read() is None
        return reason

    def _packed(self, kind, **values):
        return packed(kind, **values) if self.version == 5 else b""
