"""Carries a connection while it speaks HTTP.

That is one request, which may upgrade it to another protocol.
"""

from collections.abc import Callable
from typing import cast

from aiohttp import web

from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

_REQUEST_BYTES = 32 * KIB  # This is enough, since no path takes a body.
_READ = memoryview(bytearray(4 * KIB))


class HttpConnection(Layer):
    def __init__(self, handler: web.RequestHandler) -> None:
        super().__init__(cast(Receiver, handler))
        self._received_bytes = 0
        self._handed_over = False

    def hand_over(self, successor: Receiver) -> None:
        """Give the connection to another protocol, and tell aiohttp that it is lost."""
        below, self._handed_over = cast(Layer, self.below), True
        self.above.connection_lost(None)
        below.above = successor
        below.resume_reading()
        successor.connection_made(below)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ

    def data_received(self, data: Data) -> None:
        self._received_bytes += len(data)
        if self._received_bytes > _REQUEST_BYTES:
            self.close()
        else:
            self.above.data_received(bytes(data))

    def eof_received(self) -> bool:
        """A client that has sent its request still gets the response, after which aiohttp closes."""
        if not self._received_bytes:
            self.close()
        return True

    def write(self, data: Data | bytearray) -> None:
        if not self._handed_over:
            self.below.write(data)

    def close(self) -> None:
        if not self._handed_over:
            self.below.close()

    def is_closing(self) -> bool:
        return self._handed_over or self.below.is_closing()

    def pause_reading(self) -> None:
        """Do nothing, since _REQUEST_BYTES bounds what is read."""

    def resume_reading(self) -> None:
        """Do nothing, since reading is never paused."""


async def upgrade(
    request: web.Request, response: web.WebSocketResponse, successor: Callable[[], Receiver]
) -> web.WebSocketResponse:
    """Do the WebSocket handshake, and give the connection, with its slot, to another protocol."""
    await response.prepare(request)
    if isinstance(request.transport, HttpConnection) and not request.transport.is_closing():
        request.transport.hand_over(successor())
    return response
