"""Carries a connection while it speaks HTTP.

That is one request, which may upgrade it to another protocol, or any number of publishes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from aiohttp import web

from ppmq.daemon.listening_clock import ClientDeadline
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

_UNASKED_BYTES = 32 * KIB  # No more than this is read of a request, unless its handler asks for a body.
_HANDLER_S = 1.0  # If no handler has begun this long after the last read, no whole head of a request is left.
_LARGE_READ = memoryview(bytearray(256 * KIB))
_SMALL_READ = _LARGE_READ[: 4 * KIB]


class HttpConnection(Layer):
    def __init__(self, handler: web.RequestHandler) -> None:
        super().__init__(cast(Receiver, handler))
        self._unasked_bytes = 0
        self._handed_over = self._publishing = self._body_wanted = self._handler_paused = False
        self.large_reads = False
        self.has_ended = self._has_published = False
        self._last_chance: ClientDeadline | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self.on_ended: Callable[[], object] | None = None  # This is called when the client closes its side.

    @staticmethod
    def of(request: web.BaseRequest) -> "HttpConnection":
        if request.transport is None:
            raise web.HTTPBadRequest(text="the connection is closed\n")
        return cast(HttpConnection, request.transport)

    @contextmanager
    def publishing(self) -> Iterator[None]:
        """Handle a request with a body. After it, the connection has Limits.FrameTime for the next one."""
        self._publishing = self._has_published = True
        if self._last_chance:
            self._last_chance.cancel()
        try:
            yield
        finally:
            self._publishing = False
            if not self.is_closing():
                self.info.slot.leave()
                self.info.slot.wait()
                if self.has_ended or self._unasked_bytes > _UNASKED_BYTES:
                    self._close_unless_published()

    def want_body(self, wanted: bool) -> None:
        """Start or stop reading beyond what any client may send unasked."""
        self._body_wanted, self._unasked_bytes = wanted, 0
        self._adjust_reading()

    def hand_over(self, successor: Receiver) -> None:
        """Give the connection to another protocol, and tell aiohttp that it is lost."""
        below, self._handed_over = cast(Layer, self.below), True
        self.above.connection_lost(None)
        below.above = successor
        below.resume_reading()
        successor.connection_made(below)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _LARGE_READ if self._body_wanted and self.large_reads else _SMALL_READ

    def data_received(self, data: Data) -> None:
        if not self._body_wanted:
            self._unasked_bytes += len(data)
            if self._unasked_bytes > _UNASKED_BYTES:
                self._adjust_reading()
                self._close_unless_published()
        self.above.data_received(bytes(data))

    def eof_received(self) -> bool:
        """A client that has sent its request still gets the response, after which aiohttp closes."""
        self.has_ended = True
        if self.on_ended:
            self.on_ended()
        if self._has_published:
            self._close_unless_published()
        elif not self._unasked_bytes:
            self.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_lost()
        self.above.connection_lost(exc)

    def write(self, data: Data | bytearray) -> None:
        if not self._handed_over:
            self.below.write(data)

    def close(self) -> None:
        if not self._handed_over:
            self.below.close()

    def is_closing(self) -> bool:
        return self._handed_over or self.below.is_closing()

    def pause_reading(self) -> None:
        self._handler_paused = True
        self._adjust_reading()

    def resume_reading(self) -> None:
        self._handler_paused = False
        self._adjust_reading()

    def _adjust_reading(self) -> None:
        if self._handed_over:
            return
        if self._handler_paused or self._unasked_bytes > _UNASKED_BYTES:
            self.below.pause_reading()
        else:
            self.below.resume_reading()

    def _close_unless_published(self) -> None:
        """Nothing more will be read, so close unless what has arrived leads to a publish."""
        if self._last_chance:
            self._last_chance.cancel()
        if not self._publishing:
            self._last_chance = ClientDeadline(self.info.slot.clock, _HANDLER_S, self.close)


async def upgrade(
    request: web.Request, response: web.WebSocketResponse, successor: Callable[[], Receiver]
) -> web.WebSocketResponse:
    """Do the WebSocket handshake, and give the connection, with its slot, to another protocol."""
    await response.prepare(request)
    if isinstance(request.transport, HttpConnection) and not request.transport.is_closing():
        request.transport.hand_over(successor())
    return response
