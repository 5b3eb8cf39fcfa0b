"""Enforces Limits.Connections on each of three classes separately, so that none can crowd out another.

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
        # These are grouped by host, with the oldest first.
        self.waiting: dict[str, dict[ConnectionSlot, None]] = {}
        self.waiting_count = 0


class ConnectionSlot:
    def __init__(self, connection_limits: ConnectionLimits, host: str, evict: Callable[[], None]) -> None:
        self.host = host
        self.evict = evict
        # This runs when the wait is over. A protocol that can tell its client why replaces it.
        self.expire = evict
        self._connection_limits = connection_limits
        self._deadline: asyncio.TimerHandle | None = None

    def wait(self) -> None:
        """Join the waiting class, for Limits.FrameTime at most.

        If it is full, the host with the most waiting connections loses its oldest.
        """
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
        """Join the known or the anonymous class, and return whether it had room. If not, nothing changes."""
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
