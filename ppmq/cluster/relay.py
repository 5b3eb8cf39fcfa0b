"""Relays the clients of a follower. Each waits for a leader, and then its bytes are passed on unparsed."""

import asyncio
import pwd
import re
from collections.abc import Callable
from typing import cast

from msgspec import json, structs

from ppmq.cluster.handshake import LinkFailed, Preamble
from ppmq.cluster.leader_link import LeaderLink
from ppmq.cluster.leader_route import LeaderRoute
from ppmq.daemon.logs import log
from ppmq.daemon.net import descriptors
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.connection_info import unix_connection_info
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.daemon.net.socket_layer import read_rest
from ppmq.protocol.errors import Code
from ppmq.protocol.limits import KIB

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.5
_SLOT_CLASSES = 3  # The leader has this many classes of connection, each bounded by Limits.Connections.
_WANTS_REPLY = re.compile(rb'[{,]\s*"id"\s*:', re.IGNORECASE)

# What is read is written at once, so all relays share these.
_LARGE_READ = memoryview(bytearray(256 * KIB))
_SMALL_READ = _LARGE_READ[: 4 * KIB]


class Relays:
    """Holds what all relays share."""

    def __init__(self, route: LeaderRoute, shared: Connections) -> None:
        self.route, self.shared = route, shared
        self.open: dict[Relay, None] = {}
        # The clients of these relays do not read what they are sent. The oldest comes first.
        self.blocked: dict[Relay, None] = {}
        self.held_bytes = 0  # This counts the bytes that one side has sent and the other has not yet taken.

    def reroute(self) -> None:
        """Tell every relay that the leader has changed."""
        for relay in list(self.open):
            relay.reroute()

    def block(self, relay: "Relay") -> None:
        """Note that a relay's client does not read.

        Its link is then not read either, so we would not see the leader end it. Only the limit here bounds
        how many such relays stay.
        """
        self.blocked[relay] = None
        if len(self.blocked) > _SLOT_CLASSES * self.shared.connection_limits.limits.connections:
            log.warning("too many clients do not read (Limits.Connections); dropping the one stuck longest")
            next(iter(self.blocked)).close()

    def buffer(self) -> memoryview:
        """Return the buffer for the next read.

        A side is not read again until the other has taken all, so a relay holds one read each way.
        """
        has_room = self.held_bytes < self.shared.connection_limits.limits.buffered_bytes // 2
        return _LARGE_READ if has_room else _SMALL_READ


class _Side(asyncio.BufferedProtocol):
    """A relay has two of these connections. Each is read for as long as the other takes what it is sent."""

    other: "_Side"

    def __init__(self, relays: Relays) -> None:
        self._relays = relays
        self.transport: asyncio.Transport | None = None
        self.ended = False
        self._held_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(high=0)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._relays.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_LARGE_READ[:nbytes])

    def data_received(self, data: Data) -> None:
        self.other.send(bytes(data))

    def pause_writing(self) -> None:
        self.other.read(False)

    def resume_writing(self) -> None:
        self._hold(0)
        self.other.read(True)

    def send(self, data: bytes) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.write(data)
            self._hold(self.transport.get_write_buffer_size())

    def read(self, wanted: bool) -> None:
        if self.transport and not (self.ended or self.transport.is_closing()):
            (self.transport.resume_reading if wanted else self.transport.pause_reading)()

    def _hold(self, size_bytes: int) -> None:
        self._relays.held_bytes += size_bytes - self._held_bytes
        self._held_bytes = size_bytes


class _LeaderSide(_Side):
    other: "Relay"

    def eof_received(self) -> bool:
        self.other.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._hold(0)
        self.other.close()


class Relay(_Side):
    """This is the client's side of a relay. It serves one leader, and closes when that leader goes."""

    def __init__(self, relays: Relays, preamble: Preamble, local: Callable[[], Receiver]) -> None:
        super().__init__(relays)
        self.other = _LeaderSide(relays)
        self.other.other = self
        self._preamble, self._local = preamble, local
        self._loop = asyncio.get_running_loop()
        self._early = b""  # This holds what the client sent before there was a link.
        self._link: LeaderLink | None = None
        self._finding: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if isinstance(transport, Layer):
            info = transport.info
        else:
            limits = self._relays.shared.connection_limits
            info = unix_connection_info(cast(asyncio.Transport, transport), limits)
        self._slot = info.slot
        self._relays.open[self] = None
        if info.credentials is None:
            self._preamble = structs.replace(
                self._preamble, host=info.slot.host, common_names=info.common_names
            )
        elif self._slot.take(anonymous=False):
            pid, uid, _ = info.credentials
            self._preamble = structs.replace(self._preamble, credentials=(pid, uid, _account(uid)))
        else:
            self._refuse("too many clients wait for a leader (Limits.Connections)")
            return
        self._timer = self._loop.call_later(self._relays.route.timeout_s, self._on_timeout)
        self.reroute()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._relays.buffer() if self._link else _SMALL_READ

    def data_received(self, data: Data) -> None:
        if self._link:
            self.other.send(bytes(data))
        elif self._finding:
            self._early += data
            self.read(False)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self in self._relays.open:
            self._relays.block(self)

    def resume_writing(self) -> None:
        self._relays.blocked.pop(self, None)
        super().resume_writing()

    def eof_received(self) -> bool:
        self.ended = True
        if self._link:
            self._link.write_eof()
        elif not self._early:
            self.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        """Close only our half of the link. The leader ends it once it has taken the client's last frames."""
        transport, self.transport = self.transport, None
        if exc and transport and self._preamble.credentials:
            read_rest(transport, self)
        self._hold(0)
        if self._link and self in self._relays.open:
            self._link.write_eof()
            self.other.read(True)
        else:
            self.close()
        if self._timer:
            self._timer.cancel()

    def reroute(self) -> None:
        if self._link:
            self.close()
            return
        if self._finding:
            self._finding.cancel()
        self._finding = asyncio.create_task(self._find_leader())

    def close(self) -> None:
        if self not in self._relays.open:
            return
        self._retire()
        self._slot.leave()
        if self._link:
            self._link.abort()
        if transport := self.transport:
            transport.close()
            frame_time_s = self._relays.shared.connection_limits.limits.frame_time_ns / 1e9
            self._timer = self._loop.call_later(frame_time_s, transport.abort)

    def _retire(self) -> None:
        del self._relays.open[self]
        self._relays.blocked.pop(self, None)
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._finding and self._finding is not asyncio.current_task():
            self._finding.cancel()
        self._timer = self._finding = None

    async def _find_leader(self) -> None:
        route, pause_s = self._relays.route, _FIRST_PAUSE_S
        while not route.is_local():
            if not descriptors.has_spare(self._relays.shared.connection_limits.reserved_descriptors, True):
                self._refuse("this node has no file descriptor to spare; raise its limit (ulimit -n)")
                return
            link = LeaderLink(self._relays.shared.connection_limits.limits)
            try:
                await route.dial(link, self._preamble)
                self._join(link)
                return
            except LinkFailed:
                pass  # The route's own probe logs the cause.
            finally:
                if link is not self._link:
                    link.abort()
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
        self._hand_over(self._local())

    def _join(self, link: LeaderLink) -> None:
        self._stop_waiting()
        self._slot.leave()  # From now on the leader counts the client, and times its login.
        self._link, early, self._early = link, self._early, b""
        self.read(True)
        link.hand_over(cast(Receiver, self.other))
        if early:
            self.other.send(early)
        if self.ended:
            link.write_eof()

    def _hand_over(self, successor: Receiver) -> None:
        """Give the client to our own engine, since this node has become the leader."""
        transport = self.transport
        if transport is None or transport.is_closing():
            return
        self._retire()
        self.read(True)
        if isinstance(transport, Layer):
            transport.above = successor
        else:
            self._slot.leave()
            transport.set_protocol(cast(asyncio.BaseProtocol, successor))
        successor.connection_made(transport)
        if self._early:
            successor.data_received(self._early)
        if self.ended:
            successor.eof_received()

    def _on_timeout(self) -> None:
        """Refuse a client that has waited too long.

        A local producer that asks for no reply could not be told, and so it waits on.
        """
        route = self._relays.route
        if self._preamble.credentials and not _WANTS_REPLY.search(self._early):
            self._timer = self._loop.call_later(route.timeout_s, self._on_timeout)
        else:
            self._refuse(route.unavailable_reason() or "the leader does not answer")

    def _refuse(self, cause: str) -> None:
        log.warning("turned a client away: %s", cause)
        if self._preamble.kind in ("unix", "tcp"):
            error = {"code": Code.UNAVAILABLE, "message": cause}
            self.send(json.encode({"ok": False, "error": error}) + b"\n")
        self.close()


def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name.encode(errors="replace").decode()
    except KeyError:
        return ""
