"""Enforces Limits.Connections on each of three classes separately, so that none can crowd out another.

Known clients are those of the Unix socket and those who logged in. Anonymous ones were let in without.
All others wait: they shake hands, make an HTTP request, or have yet to log in.
"""

from collections.abc import Callable

from ppmq.daemon.listening_clock import ClientDeadline, ListeningClock
from ppmq.daemon.net.read_queue import ReadQueue
from ppmq.protocol.limits import Limits


class ConnectionLimits:
    def __init__(self, limits: Limits, clock: ListeningClock) -> None:
        self.limits, self.clock = limits, clock
        self.reserved_descriptors = 0  # Connections leave this many to the rest of the daemon.
        self.reads = ReadQueue(clock)
        self.known: set[ConnectionSlot] = set()
        self.anonymous: set[ConnectionSlot] = set()
        # These are grouped by host, with the oldest first.
        self.waiting: dict[str, dict[ConnectionSlot, None]] = {}
        self.waiting_count = 0
        # The hosts are grouped by how many of theirs wait, so that the one with the most is found at once.
        self._hosts_by_count: dict[int, dict[str, None]] = {}

    def evict_waiting(self) -> None:
        """Close the oldest waiting connection of the host that has the most. One must be waiting."""
        host = next(iter(self._hosts_by_count[max(self._hosts_by_count)]))
        eldest = next(iter(self.waiting[host]))
        eldest.leave()
        eldest.evict()

    def set_waiting(self, slot: "ConnectionSlot", is_waiting: bool) -> None:
        of_host, by_count = self.waiting.setdefault(slot.host, {}), self._hosts_by_count
        if of_host:
            del by_count[len(of_host)][slot.host]
            if not by_count[len(of_host)]:
                del by_count[len(of_host)]
        if is_waiting:
            of_host[slot] = None
        else:
            del of_host[slot]
        self.waiting_count += 1 if is_waiting else -1
        if of_host:
            by_count.setdefault(len(of_host), {})[slot.host] = None
        else:
            del self.waiting[slot.host]


class ConnectionSlot:
    def __init__(self, connection_limits: ConnectionLimits, host: str, evict: Callable[[], None]) -> None:
        self.host, self.clock = host, connection_limits.clock
        self.evict = evict
        # This runs when the wait is over. A protocol that can tell its client why replaces it.
        self.expire = evict
        self._connection_limits = connection_limits
        self._deadline: ClientDeadline | None = None

    def wait(self) -> None:
        """Join the waiting class, for Limits.FrameTime at most.

        If it is full, the host with the most waiting connections loses its oldest.
        """
        connection_limits = self._connection_limits
        if connection_limits.waiting_count >= connection_limits.limits.connections:
            connection_limits.evict_waiting()
        connection_limits.set_waiting(self, True)
        limit_s = connection_limits.limits.frame_time_ns / 1e9
        self._deadline = ClientDeadline(connection_limits.clock, limit_s, lambda: self.expire())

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
            connection_limits.set_waiting(self, False)
