"""Answers /healthz. While slow syncs hold up the event loop, a thread does so in its stead.

That thread takes the connections that the loop leaves in the listener's backlog, and reads the head of each
request. It hands any other request to the loop, with what it has read.
"""

import asyncio
import re
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from ppmq.daemon.net import descriptors
from ppmq.daemon.net.acceptor import Acceptor, serve_socket
from ppmq.daemon.net.connection_info import ConnectionInfo
from ppmq.daemon.net.connection_limits import ConnectionSlot
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.daemon.net.socket_layer import SocketLayer
from ppmq.daemon.net.tls import Tls
from ppmq.daemon.server import Daemon
from ppmq.protocol.limits import KIB

_HUNG_S = 30  # An event loop that has stood still for this long is not healthy, whatever it waits for.
_HEAD_START_S = 0.05  # The loop has this long to accept a connection itself.
_HEAD_S = 1.0
_HEAD_BYTES = 8 * KIB
_CONNECTIONS = 256
_REQUEST = re.compile(rb"(GET|HEAD) /healthz(?:\?\S*)? HTTP/1\.[01]\r\n")


def health(daemon: Daemon) -> tuple[HTTPStatus, str]:
    """Return the status and the body of the response. Any thread may call this."""
    reason = daemon.unavailable_reason()
    if (still_s := daemon.still_s()) > _HUNG_S:
        reason = f"the daemon has stood still for {still_s:.0f}s; check its disk or store"
    return (HTTPStatus.SERVICE_UNAVAILABLE, f"{reason}\n") if reason else (HTTPStatus.OK, "ok\n")


class HealthThread(asyncio.Server):
    """Stands by for one listener. Of a server's methods it has only `close`, which closes both."""

    def __init__(
        self,
        daemon: Daemon,
        acceptor: Acceptor,
        context: Callable[[], ssl.SSLContext | None],
        protocol: Callable[[], Receiver],
    ) -> None:
        self._daemon, self._acceptor, self._context, self._protocol = daemon, acceptor, context, protocol
        self._limits = daemon.connections.connection_limits
        # The loop may accept a probe just before its next slow sync. So after a stall, this thread accepts
        # all connections for a while.
        acceptor.stands_back = daemon.engine_loop.clock.has_stalled_lately
        self._own_loop = asyncio.SelectorEventLoop()
        self._stopping = asyncio.Event()
        self._serving: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="ppmq-health", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._own_loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        self._acceptor.close()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._own_loop) as runner:
            for listener in self._acceptor.listeners:
                self._own_loop.add_reader(listener, self._on_readable, listener)
            runner.run(self._stopping.wait())

    def _on_readable(self, listener: socket.socket) -> None:
        self._own_loop.remove_reader(listener)
        self._own_loop.call_later(_HEAD_START_S, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while len(self._serving) < _CONNECTIONS and descriptors.has_spare(
                self._limits.reserved_descriptors
            ):
                sock, (host, *_) = listener.accept()
                self._serving.add(serving := self._own_loop.create_task(self._serve(sock, host)))
                serving.add_done_callback(self._serving.discard)
        self._own_loop.add_reader(listener, self._on_readable, listener)

    async def _serve(self, sock: socket.socket, host: str) -> None:
        with sock, suppress(OSError):
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            head, wire = _Head(), _Wire(sock, ConnectionSlot(self._limits, host, sock.close))
            bottom: Layer = Tls(head, context) if (context := self._context()) else head
            bottom.connection_made(wire)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEAD_S):
                    while not (head.is_whole() or wire.is_closing()):
                        if not (data := await self._own_loop.sock_recv(sock, _HEAD_BYTES)):
                            return
                        bottom.data_received(data)
            if head.is_whole() and (request := _REQUEST.match(head.received)):
                head.write(_response(*health(self._daemon), with_body=request[1] == b"GET"))
                head.close()
            elif not wire.is_closing():
                moved = socket.socket(fileno=sock.detach())
                opening = serve_socket(moved, partial(self._resume, head, bottom))
                await asyncio.wrap_future(
                    asyncio.run_coroutine_threadsafe(opening, self._daemon.engine_loop.loop)
                )

    def _resume(self, head: "_Head", bottom: Layer) -> SocketLayer:
        """The daemon's own loop calls this."""
        head.above, head.is_resumed = self._protocol(), True
        return SocketLayer(bottom, self._limits)


class _Head(Layer):
    """Gathers the start of a request, and passes it on once it has a protocol above it."""

    def __init__(self) -> None:
        self.received = b""
        self.is_resumed = False

    def is_whole(self) -> bool:
        return b"\r\n\r\n" in self.received or len(self.received) >= _HEAD_BYTES

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.below = transport
        if self.is_resumed:
            self.above.connection_made(self)
            if self.received:
                self.above.data_received(self.received)

    def data_received(self, data: Data) -> None:
        if self.is_resumed:
            self.above.data_received(data)
        else:
            self.received += data

    def eof_received(self) -> bool:
        return self.above.eof_received() if self.is_resumed else True


class _Wire(asyncio.Transport):
    """Writes straight to the socket, whose buffer takes a handshake and a short response."""

    def __init__(self, sock: socket.socket, slot: ConnectionSlot) -> None:
        self.info = ConnectionInfo(slot)
        self._sock, self._closing = sock, False

    def write(self, data: Data | bytearray) -> None:
        self._sock.sendall(data, socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._closing = True

    def is_closing(self) -> bool:
        return self._closing


def _response(status: HTTPStatus, text: str, with_body: bool) -> bytes:
    body = text.encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (body if with_body else b"")
