"""Runs WebSocket as a layer. A text message carries one frame, and binary messages carry a stream of MQTT.

aiohttp does the handshake, but its reader gathers a whole message before it hands any of it over. wsproto
hands over each piece, so the limits on frames, the byte budget and back-pressure work as on any socket.
"""

import asyncio
import struct

from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, ParseFailed

from ppmq.daemon.logs import log
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

_READ_BYTES = 16 * KIB
_TURN_MESSAGES = 128  # After a read with more messages than this, other connections get their turn.
_LARGE_BYTES = 64 * KIB  # From this size on, the header of a message has eight bytes for its length.
_LARGE_HEADER = struct.Struct(">BBQ")
_PINGS = 4  # A client that leaves this many pings unanswered counts as dead.


class WebSocket(Layer):
    def __init__(self, above: Receiver, timeout_s: float, binary: bool = False) -> None:
        """A client that shows no sign of life for about `timeout_s` is dropped."""
        super().__init__(above)
        self._binary = binary
        self._loop = asyncio.get_running_loop()
        self._codec = FrameProtocol(client=False, extensions=[])
        self._ping_s = timeout_s / _PINGS
        self._silences = 0
        self._pong: bytes | None = None  # Only the last ping needs an answer.
        self._ended = self._paused = self._blocked = False
        self._timer = self._loop.call_later(self._ping_s, self._ping)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.above.get_buffer(sizehint)[:_READ_BYTES]

    def data_received(self, data: Data) -> None:
        if self._ended:
            return
        self._silences, pieces = 0, list[bytes]()
        self._codec.receive_bytes(bytes(data))
        try:
            closed = self._parse(pieces)
        except ParseFailed as error:
            log.warning("closing a WebSocket of %s: %s", self.info.slot.host, error.code.name)
            self._close(error.code)
            closed = True
        if text := b"".join(pieces):
            self.above.data_received(text)
        self._answer_ping()
        if closed:
            self.eof_received()

    def eof_received(self) -> bool:
        if not self._ended:
            self._ended = True
            self.above.eof_received()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.above.connection_lost(exc)

    def pause_writing(self) -> None:
        self._blocked = True
        self.above.pause_writing()

    def resume_writing(self) -> None:
        self._blocked, self._silences = False, 0
        self.above.resume_writing()
        self._answer_ping()

    def write(self, data: Data | bytearray) -> None:
        """Send the data as one binary message, or else each of its whole lines as a text message."""
        data, small, start = bytes(data), list[bytes | bytearray](), 0
        while start < len(data):
            stop = len(data) if self._binary else data.index(b"\n", start)
            if stop - start < _LARGE_BYTES:
                message = data[start:stop]
                small.append(self._codec.send_data(message if self._binary else message.decode()))
            else:
                # wsproto would copy the message for each of its clients.
                opcode = Opcode.BINARY if self._binary else Opcode.TEXT
                self.below.write(b"".join([*small, _LARGE_HEADER.pack(0x80 | opcode, 127, stop - start)]))
                self.below.write(memoryview(data)[start:stop])
                small.clear()
            start = stop + 1
        if small:
            self.below.write(b"".join(small))

    def close(self) -> None:
        self._close(CloseReason.NORMAL_CLOSURE)

    def pause_reading(self) -> None:
        self._paused = True
        self.below.pause_reading()

    def resume_reading(self) -> None:
        self._paused = False
        self.below.resume_reading()

    def _parse(self, pieces: list[bytes]) -> bool:
        """Collect the text that has arrived, and return whether the client has closed."""
        info = self.info
        for count, frame in enumerate(self._codec.received_frames()):
            payload = frame.payload
            if isinstance(payload, tuple):
                return True
            piece = payload.encode() if isinstance(payload, str) else bytes(payload)
            if frame.opcode is Opcode.PING:
                self._pong = piece
            elif self._binary and frame.opcode is Opcode.TEXT:
                raise ParseFailed("MQTT takes binary messages", CloseReason.UNSUPPORTED_DATA)
            elif self._binary and frame.opcode is Opcode.BINARY:
                pieces.append(piece)
            elif frame.opcode is not Opcode.PONG:
                info.at_message_end = frame.message_finished
                pieces += (piece, b"\n") if info.at_message_end else (piece,)
            if count == _TURN_MESSAGES:
                self.below.pause_reading()
                self._loop.call_soon(self._read_on)
        return False

    def _read_on(self) -> None:
        if not self._paused:
            self.below.resume_reading()

    def _answer_ping(self) -> None:
        if self._pong is not None and not self._blocked:
            pong, self._pong = self._pong, None
            self.below.write(self._codec.pong(pong))

    def _ping(self) -> None:
        """Ping a silent client, or drop it after too many pings.

        Time in which we do not read does not count.
        """
        self._silences = 0 if self._paused or self._ended else self._silences + 1
        if self._silences > _PINGS:
            log.warning("closing a WebSocket of %s, which answers no ping", self.info.slot.host)
            self.below.abort()
            return
        if self._silences and not self._blocked:
            self.below.write(self._codec.ping())
        self._timer = self._loop.call_later(self._ping_s, self._ping)

    def _close(self, reason: CloseReason) -> None:
        if not self.is_closing():
            self.below.write(self._codec.close(reason))
            self.below.close()
