"""A Unix socket and its asyncio transport. Bytes arrive split anywhere, and either end may stall or go."""

import struct
from types import SimpleNamespace


class Transport:
    """It stands for its own socket and descriptor too."""

    def __init__(self, loop, random, protocol):
        self._loop, self._random, self._protocol = loop, random, protocol
        self._kernel_bytes = random.choice([100, 4000, 200_000])  # The socket takes this much of the output.
        self._unsent, self._arrived = bytearray(), bytearray()
        self._unread_bytes = 0
        self.client_sends = self.client_reads = True
        self.is_half_closed = self.is_cut = self.is_lost = False
        self._is_reading, self._is_blocked, self._is_closing, self._has_ended = True, False, False, False

    # The client calls these.

    def send(self, data):
        self._unsent += data

    def stall_sending(self):
        """Stop after any byte, so most often in the middle of a frame."""
        self._move(self._random.randint(0, len(self._unsent)))
        self.client_sends = False

    def cut(self):
        """The client dies. The daemon sees a reset, or else the end of the input and then a failing write."""
        self.stall_sending()
        self._unsent.clear()
        self.is_cut = self.is_half_closed = True
        if self._is_blocked or self._random.random() < 0.5:
            self._lose(ConnectionResetError())

    # The simulator calls this in each pass of the event loop.

    def poll(self):
        """Move some bytes each way, and return whether anything happened."""
        moved = False
        if self._unsent and self.client_sends:
            size, moved = len(self._unsent), True
            self._move(size if self._random.random() < 0.7 else self._random.randint(1, size))
        if self._unread_bytes and self.client_reads:
            size, moved = self._unread_bytes, True
            self._unread_bytes = 0 if self._random.random() < 0.7 else self._random.randrange(size)
            if self._is_blocked and not self.get_write_buffer_size():
                self._is_blocked = False
                self._protocol.resume_writing()
                if self._is_closing:
                    self._lose(None)
        if self._is_reading and not (self._is_closing or self._has_ended):
            if self._arrived:
                self._protocol.buffer_updated(self.read_into(self._protocol.get_buffer(-1)))
                return True
            if self.is_half_closed and not self._unsent:
                self._has_ended = True
                self._protocol.eof_received()
                return True
        return moved

    # The daemon calls these.

    def read_into(self, buffer):
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size):
        data = bytes(self._arrived[:size])
        del self._arrived[:size]
        return data

    def read_early(self, size):
        """Bytes also arrive while a turn is under way."""
        if self.client_sends and self._unsent:
            self._move(self._random.randint(0, len(self._unsent)))
        return self.read(size)

    def write(self, data):
        if self.is_cut:
            self._lose(BrokenPipeError())
            return
        self._unread_bytes += len(data)
        if self.get_write_buffer_size() and not self._is_blocked:
            self._is_blocked = True
            self._protocol.pause_writing()

    def get_write_buffer_size(self):
        return max(0, self._unread_bytes - self._kernel_bytes)

    def set_write_buffer_limits(self, high):
        assert high == 0

    def pause_reading(self):
        self._is_reading = False

    def resume_reading(self):
        self._is_reading = True

    def is_closing(self):
        return self._is_closing

    def close(self):
        self._is_closing = True
        if not self._is_blocked:
            self._lose(None)

    def abort(self):
        self._lose(None)

    def get_extra_info(self, name):
        return self

    def fileno(self):
        return self

    def getsockopt(self, *_):
        return struct.pack("iII", 1, 0, 0)

    def _move(self, size):
        self._arrived += self._unsent[:size]
        del self._unsent[:size]

    def _lose(self, error):
        if not self.is_lost:
            self.is_lost = self._is_closing = True
            self._unsent.clear()
            self._unread_bytes, self._is_blocked = 0, False
            self._loop.call_soon(self._protocol.connection_lost, error)


# The connections are given this in place of the module `os`.
SOCKET_CALLS = SimpleNamespace(read=Transport.read_early)
