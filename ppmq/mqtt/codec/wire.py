"""Reads and writes MQTT's data types, and cuts a stream into packets."""

import re

from ppmq.mqtt.codec.reasons import FatalProtocolError, Reason, malformed

CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = 0x10, 0x20, 0x30, 0x40, 0x50, 0x62, 0x70
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK = 0x82, 0x90, 0xA2, 0xB0
PINGREQ, PINGRESP, DISCONNECT, AUTH = 0xC0, 0xD0, 0xE0, 0xF0
LARGEST_PACKET_BYTES = (1 << 28) - 1

_PLANE_ENDS = "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
# Some clients hang up on a string with one of these, and a session would send it to them again for ever.
UNFIT = re.compile(f"[\x00-\x1f\x7f-\x9f\ufdd0-\ufdef{_PLANE_ENDS}]")

Packet = tuple[int, bytes]  # A packet is its first byte, and the body that follows its length.


class PacketFramer:
    __slots__ = ("_buffer", "_needed_bytes")

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._needed_bytes = 2

    def __len__(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def first_byte(self) -> int:
        return self._buffer[0]

    def may_have_packet(self) -> bool:
        return len(self._buffer) >= self._needed_bytes

    def take(self, most: int, limit_bytes: int) -> list[Packet]:
        """Return whole packets. A bad length raises as soon as all packets before it have been taken."""
        packets: list[Packet] = []
        if not self.may_have_packet():
            return packets
        data, start, self._needed_bytes = bytes(self._buffer), 0, 2
        end = len(data)
        try:
            while start + 2 <= end and len(packets) < most:
                length, body = data[start + 1], start + 2
                if length > 127:
                    if (found := _read_varint(data, start + 1)) is None:
                        self._needed_bytes = end - start + 1
                        break
                    length, body = found
                stop = body + length
                if stop - start > limit_bytes:
                    cause = f"a packet has {stop - start} bytes; the limit is {limit_bytes}"
                    raise FatalProtocolError(Reason.PACKET_TOO_LARGE, cause)
                if stop > end:
                    self._needed_bytes = stop - start
                    break
                packets.append((data[start], data[body:stop]))
                start = stop
        except FatalProtocolError:
            if not packets:
                raise
        self._buffer = bytearray(data[start:])
        return packets

    def put_back(self, packets: list[Packet]) -> None:
        """Have `take` return these packets again, before any others."""
        self._buffer[:0] = b"".join(packet(first_byte, body) for first_byte, body in packets)
        self._needed_bytes = 2


class Reader:
    """Reads the fields of one packet in order. A malformed field raises FatalProtocolError."""

    __slots__ = ("data", "position")

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def has_more(self) -> bool:
        return self.position < len(self.data)

    def finish(self) -> None:
        if self.has_more():
            raise malformed("a packet is longer than its fields")

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise malformed("a packet ends in the middle of a field")
        return self.data[start : self.position]

    def u8(self) -> int:
        return self.take(1)[0]

    def u16(self) -> int:
        return int.from_bytes(self.take(2))

    def u32(self) -> int:
        return int.from_bytes(self.take(4))

    def varint(self) -> int:
        if (found := _read_varint(self.data, self.position)) is None:
            raise malformed("a packet ends in the middle of a field")
        number, self.position = found
        return number

    def binary(self) -> bytes:
        return self.take(self.u16())

    def text(self) -> str:
        return read_text(self.binary())

    def pair(self) -> tuple[str, str]:
        return self.text(), self.text()


def read_text(data: bytes) -> str:
    try:
        decoded = data.decode()
    except UnicodeDecodeError:
        raise malformed("a string is not UTF-8") from None
    if "\0" in decoded:
        raise malformed("a string has a NUL character")
    return decoded


def varint(number: int) -> bytes:
    return bytes((number,)) if number < 128 else bytes((number & 127 | 128,)) + varint(number >> 7)


def binary(data: bytes) -> bytes:
    """Put the length before the data. More than 65,535 bytes raise OverflowError."""
    return len(data).to_bytes(2) + data


def text(value: str) -> bytes:
    """Encode a string, with U+FFFD in place of each character on which a client may hang up."""
    return binary((value if value.isprintable() else UNFIT.sub("\ufffd", value)).encode())


def packet(first_byte: int, body: bytes) -> bytes:
    return b"%c%b%b" % (first_byte, varint(len(body)), body)


def _read_varint(data: bytes, position: int) -> tuple[int, int] | None:
    """Return the number and the position after it, or None if it is not all there."""
    number = shift = 0
    for byte in data[position : position + 4]:
        number |= (byte & 127) << shift
        position += 1
        if byte < 128:
            if shift and not byte:
                raise malformed("a variable byte integer is longer than it need be")
            return number, position
        shift += 7
    if shift == 28:
        raise malformed("a variable byte integer has more than four bytes")
    return None
