"""Accepts connections, a bounded number at a time, while there are descriptors to spare.

The event loop's own server would take one connection in each of its passes, and the last descriptor too.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from msgspec import json

from ppmq.daemon.logs import log
from ppmq.daemon.net import descriptors
from ppmq.daemon.net.connection_limits import ConnectionLimits
from ppmq.protocol.errors import Code

_AT_A_TIME = 256
_PAUSE_S = 0.1
_CAUSE = "the daemon has no file descriptor to spare; raise its limit (ulimit -n, or LimitNOFILE)"


class Acceptor(asyncio.Server):
    """Owns its listening sockets. Of a server's methods, it has only `close`."""

    def __init__(
        self,
        listeners: list[socket.socket],
        protocol: Callable[[], asyncio.BaseProtocol],
        limits: ConnectionLimits,
        speaks_frames: bool = False,
    ) -> None:
        self.listeners = listeners
        # While this is true, new connections are left in the backlog for another thread.
        self.stands_back: Callable[[], bool] = lambda: False
        self._protocol, self._limits, self._speaks_frames = protocol, limits, speaks_frames
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        for listener in listeners:
            listener.setblocking(False)
            listener.listen(socket.SOMAXCONN)
            self._listen(listener)

    def close(self) -> None:
        while self.listeners:
            self._loop.remove_reader((listener := self.listeners.pop()).fileno())
            listener.close()

    def _listen(self, listener: socket.socket) -> None:
        if listener in self.listeners:
            self._loop.add_reader(listener.fileno(), self._accept, listener)

    def _pause(self, listener: socket.socket) -> None:
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(_PAUSE_S, self._listen, listener)

    def _accept(self, listener: socket.socket) -> None:
        if self.stands_back():
            self._pause(listener)
            return
        limits = self._limits
        for count in range(_AT_A_TIME):
            if self._opening and len(limits.known) + len(self._opening) >= limits.limits.connections:
                return  # Some of those may have left already, and must not cost the next one its slot.
            has_spare = descriptors.has_spare(limits.reserved_descriptors, listener.family == socket.AF_UNIX)
            if not has_spare and (limits.waiting_count or self._opening):
                # One that has not logged in makes way. Its descriptor is free by the loop's next pass.
                if limits.waiting_count and not count:
                    limits.evict_waiting()
                return
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                self._pause(listener)
                return
            if has_spare:
                self._opening.add(opening := self._loop.create_task(serve_socket(sock, self._protocol)))
                opening.add_done_callback(self._opening.discard)
            else:
                self._refuse(sock)

    def _refuse(self, sock: socket.socket) -> None:
        log.warning("turned a client away: %s", _CAUSE)
        with sock, suppress(OSError):
            if self._speaks_frames:
                refusal = {"ok": False, "error": {"code": Code.TOO_LARGE, "message": _CAUSE}}
                sock.send(json.encode(refusal) + b"\n", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


async def serve_socket(sock: socket.socket, protocol: Callable[[], asyncio.BaseProtocol]) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(protocol, sock)
    except OSError:  # The client has left already.
        sock.close()
