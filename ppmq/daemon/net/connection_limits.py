"""Limits.Connections. It bounds each of three classes on its own, so that none can crowd out another.

Known clients are those of the Unix socket and those who logged in. Anonymous ones were let in without.
All others wait: they shake hands, make an HTTP request, or have yet to log in.
"""

import asyncio
from collections.abc import Callable

from ppmq.protocol.limits import Limits


class ConnectionLimits:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.known: set[ConnectionSlot] = set()
        self.anonymous: set[ConnectionSlot] = set()
        self.waiting: dict[str, dict[ConnectionSlot, None]] = {}  # by host, eldest first
        self.waiting_count = 0


class ConnectionSlot:
    def __init__(self, connection_limits: ConnectionLimits, host: str, evict: Callable[[], None]) -> None:
        self.host = host
        self.evict = evict
        self.expire = evict  # a protocol that can say why puts its own here
        self._connection_limits = connection_limits
        self._deadline: asyncio.TimerHandle | None = None

    def wait(self) -> None:
        """For Limits.FrameTime at most. If too many do, the host with the most loses its eldest."""
        connection_limits = self._connection_limits
        if connection_limits.waiting_count >= connection_limits.limits.connections:
            crowd = max(connection_limits.waiting.values(), key=len)
            eldest = next(iter(crowd))
            eldest.leave()
            eldest.evict()
        connection_limits.waiting.setdefault(self.host, {})[self] = None
        connection_limits.waiting_count += 1
        limit_s = connection_limits.limits.frame_time_ns / 1e9
        self._deadline = asyncio.get_running_loop().call_later(limit_s, lambda: self.expire())

    def is_waiting(self) -> bool:
        return self._deadline is not None

    def take(self, *, anonymous: bool) -> bool:
        """Join a class, if it has room. Otherwise nothing changes."""
        taken = self._connection_limits.anonymous if anonymous else self._connection_limits.known
        if self not in taken and len(taken) >= self._connection_limits.limits.connections:
            return False
        self.leave()
        taken.add(self)
        return True

    def leave(self) -> None:
        connection_limits = self._connection_limits
        connection_limits.known.discard(self)
        connection_limits.anonymous.discard(self)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
            connection_limits.waiting_count -= 1
            del connection_limits.waiting[self.host][self]
            if not connection_limits.waiting[self.host]:
                del connection_limits.waiting[self.host]
