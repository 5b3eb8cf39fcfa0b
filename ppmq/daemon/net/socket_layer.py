"""Holds the lowest layer of every network connection, whichever protocol it carries."""

import asyncio
import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any, cast

from ppmq.daemon.listening_clock import ClientDeadline
from ppmq.daemon.logs import log
from ppmq.daemon.net.connection_info import ConnectionInfo
from ppmq.daemon.net.connection_limits import ConnectionLimits, ConnectionSlot
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

_LINGER_S = 2.0
_DISCARDED = memoryview(bytearray(64 * KIB))
_POSTPONED_BYTES = 8 * KIB
# With these settings, the kernel notices a dead host within two minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


def read_rest(transport: asyncio.BaseTransport, receiver: Receiver) -> None:
    """Read what a departed client left in the socket.

    A write to it can fail before its last frames are read.
    """
    with suppress(OSError, AttributeError):
        while data := os.read(transport.get_extra_info("socket").fileno(), len(_DISCARDED)):
            receiver.data_received(data)


class SocketLayer(Layer, asyncio.BufferedProtocol):
    """Holds the connection's slot, and closes gently.

    Input left unread would make the kernel reset the connection, and the client might never see the error
    that ended it.
    """

    def __init__(self, above: Receiver, connection_limits: ConnectionLimits) -> None:
        super().__init__(above)
        self._connection_limits = connection_limits
        self._buffer, self._has_time = _DISCARDED, True
        self._ended = self._closing = self._paused = False
        self._postponed = b""  # This was read when there was no time for it. No more is read until there is.
        self._timers: list[ClientDeadline] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.below = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option, value in _KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self._slot = ConnectionSlot(
            self._connection_limits, _host(transport.get_extra_info("peername")), self.abort
        )
        self._slot.wait()
        self._info = ConnectionInfo(self._slot)
        self.above.connection_made(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        self._buffer = _DISCARDED if self._closing else self.above.get_buffer(sizehint)
        self._has_time = self._connection_limits.reads.has_time()
        return self._buffer if self._has_time else self._buffer[:_POSTPONED_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._closing:
            return
        if self._has_time and not self._postponed:
            self.above.data_received(self._buffer[:nbytes])
        elif nbytes:
            self._postponed += self._buffer[:nbytes]
            self.below.pause_reading()
            self._connection_limits.reads.postpone(self)

    def backlog_bytes(self) -> int:
        return len(self._postponed)

    def pass_on_postponed(self) -> int:
        data, self._postponed = self._postponed, b""
        if data and not self._closing:
            try:
                self.above.data_received(data)
            except Exception:  # The event loop does the same for input that it hands over itself.
                log.exception("internal error; closing a connection")
                self.abort()
            if not self._paused:
                self.resume_reading()
        return len(data)

    def eof_received(self) -> bool:
        self.pass_on_postponed()
        self._ended = True
        if not self._closing:
            self.above.eof_received()
            return True
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._slot.is_waiting():
            self.pass_on_postponed()
        closing, self._closing = self._closing, True
        if exc and not closing and not self._slot.is_waiting():
            read_rest(self.below, self.above)
        for timer in self._timers:
            timer.cancel()
        self._slot.leave()
        self.above.connection_lost(exc)

    def write(self, data: Data | bytearray) -> None:
        if not self.is_closing():
            self.below.write(data)

    def close(self) -> None:
        if self.is_closing():
            return
        self._closing = True
        clock, limits = self._connection_limits.clock, self._connection_limits.limits
        self._timers.append(ClientDeadline(clock, limits.frame_time_ns / 1e9, self.abort))
        if self._ended:
            self.below.close()
        else:
            self._timers.append(ClientDeadline(clock, _LINGER_S, self.below.close))
            self.below.resume_reading()
            self.below.write_eof()

    def is_closing(self) -> bool:
        return self._closing or self.below.is_closing()

    def pause_reading(self) -> None:
        self._paused = True
        if not (self.is_closing() or self._ended):
            self.below.pause_reading()

    def resume_reading(self) -> None:
        self._paused = False
        if not (self.is_closing() or self._ended or self._postponed):
            self.below.resume_reading()

    @property
    def info(self) -> ConnectionInfo:
        return self._info


def _host(peer: tuple[Any, ...] | None) -> str:
    """Name the client's host. One IPv6 host may use any address of its /64, so that is its name."""
    if peer is None:
        return "a client that has left"
    address = ipaddress.ip_address(peer[0])
    if address.version == 4 or address.is_loopback:
        return str(address)
    return str(ipaddress.IPv6Network((int(address), 64), strict=False))
