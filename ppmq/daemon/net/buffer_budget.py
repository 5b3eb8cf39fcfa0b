"""Shares out Limits.BufferedBytes, the bytes that all connections may buffer together.

A quarter is for output. Of the rest, room for one whole frame is kept for the connection that has been
reading a large frame longest, so that large frames never wait for each other in a circle. An eighth more
is lent to small frames, so that they never wait for large ones.

Another eighth is lent to prefetch: deliveries to workers that still hold earlier messages. Such a worker
may rightly read nothing for as long as its job takes, so its bytes must not be what others wait for.
"""

from typing import Protocol

from ppmq.daemon import memory
from ppmq.protocol.limits import KIB, Limits

ALLOWANCE_BYTES = 16 * KIB  # Any connection may hold this much input, however much the others hold.
_LITTLE_BYTES = 2 * KIB
_TIGHT_TICKS = 60
_WORKER_TICKS = 5  # A worker that stalls is closed only after this many seconds, since its jobs run again.


class Holder(Protocol):
    def wake(self) -> None:
        """Try again to read or write, since there may be room now."""

    def progress(self) -> object:
        """Return a value that changes whenever the client moves, or None if we are not waiting for it."""

    def holds_messages(self) -> bool:
        """Return whether it has messages in flight."""

    def evict(self) -> None:
        """Close, because it stalls while others wait for the bytes that it holds."""


class _Pool:
    """Counts the bytes of one kind by their holders, of which the oldest comes first."""

    def __init__(self) -> None:
        self.sizes: dict[Holder, int] = {}
        self.total_bytes = self.limit_bytes = 0
        self.waiting: dict[Holder, None] = {}

    def hold(self, holder: Holder, size_bytes: int) -> int:
        """Record the holder's size, and return the one that it had before."""
        earlier_bytes = self.sizes.get(holder, 0)
        if size_bytes:
            self.sizes[holder] = size_bytes
        elif earlier_bytes:
            del self.sizes[holder]
        self.total_bytes += size_bytes - earlier_bytes
        return earlier_bytes

    def wake_waiting(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for holder in waiting:
            holder.wake()


class BufferBudget:
    def __init__(self, limits: Limits) -> None:
        self._reading = _Pool()  # These hold more input than their allowance.
        self._deferred = _Pool()
        self._small = _Pool()  # These are in one of the two above too, with little.
        self._unfinished = _Pool()  # The engine is still at work on frames of these, which it has decoded.
        self._writing = _Pool()
        self._prefetched = _Pool()
        # This has the progress of each holder at the last tick, and for how many ticks it has not changed.
        self._stalls: dict[Holder, tuple[object, int]] = {}
        self._tight_ticks = 0
        self._last_granted: Holder | None = None  # This was the last to be told that it may be sent more.
        self._suspended: set[Holder] = set()  # There was no memory for their next deliveries.
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self._limits = limits
        self._limit_bytes = limit_bytes = limits.buffered_bytes
        self._writing.limit_bytes = limit_bytes // 4
        self._unfinished.limit_bytes = limit_bytes // 32  # A decoded frame takes many times its size.
        self._prefetched.limit_bytes = self._small.limit_bytes = limit_bytes // 8
        self._reading.limit_bytes = max(0, limit_bytes - limit_bytes // 4 - limits.frame_bytes)
        if memory_bytes := memory.limit_bytes():
            for pool, share in ((self._reading, 32), (self._writing, 16), (self._prefetched, 32)):
                pool.limit_bytes = min(pool.limit_bytes, memory_bytes // share)
        if self.is_tight():
            self._reading.limit_bytes = self._prefetched.limit_bytes = 0
            self._writing.limit_bytes = min(self._writing.limit_bytes, 32 * ALLOWANCE_BYTES)
        for pool in (self._reading, self._small, self._writing, self._prefetched):
            pool.wake_waiting()

    def tighten(self) -> None:
        """Let only one large frame be buffered each way for a minute, because memory has run out.

        If that has not helped, the client whose delivery was being built gets none until the minute is over.
        """
        if self.is_tight() and self._last_granted:
            self._suspended.add(self._last_granted)
        self._tight_ticks = _TIGHT_TICKS
        self.set_limits(self._limits)

    def is_tight(self) -> bool:
        return self._tight_ticks > 0

    def total_bytes(self) -> int:
        return sum(p.total_bytes for p in (self._reading, self._deferred, self._writing, self._prefetched))

    def holds_input(self) -> bool:
        """Say whether a large request is being read, or waits until more of it may be."""
        return self._reading.total_bytes > 0

    def hold_input(self, holder: Holder, size_bytes: int) -> None:
        if size_bytes >= ALLOWANCE_BYTES or holder in self._reading.sizes:
            self._hold_input(self._reading, holder, size_bytes if size_bytes >= ALLOWANCE_BYTES else 0)

    def hold_deferred(self, holder: Holder, size_bytes: int) -> None:
        """Record the size of the holder's input that waits for room in a queue or on the disk."""
        if size_bytes or holder in self._deferred.sizes:
            was_full = self.is_full_of_deferred()
            self._hold_input(self._deferred, holder, size_bytes)
            if was_full != self.is_full_of_deferred():
                self._reading.wake_waiting()
                self._small.wake_waiting()

    def hold_unfinished(self, holder: Holder, size_bytes: int) -> None:
        pool = self._unfinished
        if pool.hold(holder, size_bytes) > size_bytes and pool.total_bytes < pool.limit_bytes:
            pool.wake_waiting()

    def may_decode(self, holder: Holder, size_bytes: int) -> bool:
        """Return whether this much input may be handled now. After a no, the holder is woken later."""
        pool = self._unfinished
        if pool.total_bytes < pool.limit_bytes or size_bytes < _LITTLE_BYTES:
            return True
        pool.waiting[holder] = None
        return False

    def hold_output(self, holder: Holder, size_bytes: int, prefetch: bool = False) -> None:
        for pool in (self._writing, self._prefetched):
            own_bytes = size_bytes if prefetch == (pool is self._prefetched) else 0
            if pool.hold(holder, own_bytes) > own_bytes and pool.total_bytes < pool.limit_bytes:
                pool.wake_waiting()

    def has_shared_input(self) -> bool:
        return self._reading.total_bytes + self._deferred.total_bytes < self._reading.limit_bytes

    def is_full_of_deferred(self) -> bool:
        return self._deferred.total_bytes >= self._limit_bytes

    def has_spare_output(self, prefetch: bool) -> bool:
        """Return whether large replies and lagging watchers have room. They leave half to deliveries."""
        pool = self._prefetched if prefetch else self._writing
        return pool.total_bytes < pool.limit_bytes // 2

    def may_read(self, holder: Holder, acks: bool) -> bool:
        """Return whether the holder may read more.

        After a no, it is woken later. One that `acks` is favoured when deferred frames fill the budget, since
        they may be waiting for those acks.
        """
        reading, small = self._reading, self._small
        if holder not in reading.sizes or self.has_shared_input():
            return True
        is_small = holder in small.sizes
        if is_small and small.total_bytes < small.limit_bytes:
            return True
        if acks if self.is_full_of_deferred() else holder is next(iter(reading.sizes)):
            return True
        (small if is_small else reading).waiting[holder] = None
        return False

    def may_write(self, holder: Holder, prefetch: bool = False) -> bool:
        """Return whether the holder may be sent more. After a no, it is woken later."""
        pool = self._prefetched if prefetch else self._writing
        if self._tight_ticks and holder in self._suspended:
            return False
        if pool.total_bytes < pool.limit_bytes:
            self._last_granted = holder
            return True
        pool.waiting[holder] = None
        return False

    def may_use_spare_output(self, holder: Holder, prefetch: bool) -> bool:
        """Answer like `has_spare_output`. After a no, the holder is woken later."""
        if self.has_spare_output(prefetch):
            return True
        (self._prefetched if prefetch else self._writing).waiting[holder] = None
        return False

    def forget(self, holder: Holder) -> None:
        for pool in (self._reading, self._small, self._writing, self._prefetched):
            pool.waiting.pop(holder, None)
        self._suspended.discard(holder)
        self._unfinished.waiting.pop(holder, None)
        self.hold_unfinished(holder, 0)
        self.hold_input(holder, 0)
        self.hold_deferred(holder, 0)
        self.hold_output(holder, 0)

    def tick(self) -> None:
        """Evict those who stall while their bytes are needed. Call this once a second."""
        if self._tight_ticks:
            self._tight_ticks -= 1
            if not self._tight_ticks:
                self.set_limits(self._limits)
                while self._suspended:
                    self._suspended.pop().wake()
        # A worker's messages may have been settled on another connection, or have timed out.
        for holder in [holder for holder in self._prefetched.waiting if not holder.holds_messages()]:
            del self._prefetched.waiting[holder]
            holder.wake()
        suspects: list[Holder] = []
        if self._reading.waiting or self._small.waiting:
            suspects += self._reading.sizes
        # Small frames and confirms are sent without asking for room, so they can pass the limit.
        if self._writing.waiting or self._writing.total_bytes > self._limit_bytes:
            suspects += self._writing.sizes
        if self._prefetched.waiting:
            suspects += [holder for holder in self._prefetched.sizes if not holder.holds_messages()]
        earlier, self._stalls = self._stalls, {}
        for holder in dict.fromkeys(suspects):
            if (progress := holder.progress()) is None:
                continue
            last, ticks = earlier.get(holder, (None, 0))
            ticks = ticks + 1 if progress == last else 0
            self._stalls[holder] = (progress, ticks)
            if ticks >= (_WORKER_TICKS if holder.holds_messages() else 1):
                holder.evict()

    def _hold_input(self, pool: _Pool, holder: Holder, size_bytes: int) -> None:
        reading, small = self._reading, self._small
        has_shrunk = pool.hold(holder, size_bytes) > size_bytes
        if holder not in reading.sizes:  # It needs no room now, so nobody may be closed for its sake.
            reading.waiting.pop(holder, None)
            small.waiting.pop(holder, None)
        all_bytes = reading.sizes.get(holder, 0) + self._deferred.sizes.get(holder, 0)
        small.hold(holder, all_bytes if all_bytes < self._limit_bytes // 32 else 0)
        if small.waiting and (small.total_bytes < small.limit_bytes or self.has_shared_input()):
            small.wake_waiting()
        if not (has_shrunk and (reading.waiting or small.waiting)):
            return
        if self.has_shared_input():
            reading.wake_waiting()
        elif eldest := next(iter(reading.sizes), None):
            reading.waiting.pop(eldest, None)
            small.waiting.pop(eldest, None)
            eldest.wake()
