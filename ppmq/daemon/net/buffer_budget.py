"""Shares out Limits.BufferedBytes, the bytes that all connections may buffer together.

A quarter is for output. Of the rest, room for one whole frame is kept for the connection that has been
reading a large frame longest, so that large frames never wait for each other in a circle. An eighth more
is lent to small frames, so that they never wait for large ones.
"""

from typing import Protocol

from ppmq.protocol.limits import KIB, Limits

ALLOWANCE_BYTES = 16 * KIB  # Any connection may hold this much input, however much the others hold.


class Holder(Protocol):
    def wake(self) -> None:
        """Try again to read or write, since there may be room now."""

    def evict_if_stuck(self) -> None:
        """Close if nothing has moved since the last call.

        This is called once a second while others wait for room.
        """


class BufferBudget:
    def __init__(self, limits: Limits) -> None:
        # These hold more input than their allowance. The oldest comes first.
        self._reading: dict[Holder, int] = {}
        self._deferred: dict[Holder, int] = {}
        self._writing: dict[Holder, int] = {}
        self._waiting: dict[Holder, None] = {}
        self.reading_bytes = self.deferred_bytes = self.writing_bytes = 0
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self._limit_bytes = limits.buffered_bytes
        self._output_limit_bytes = limits.buffered_bytes // 4
        self._shared_input_bytes = max(
            0, limits.buffered_bytes - self._output_limit_bytes - limits.frame_bytes
        )
        self._wake_waiting()

    def hold_input(self, holder: Holder, size_bytes: int) -> None:
        if size_bytes >= ALLOWANCE_BYTES or holder in self._reading:
            self.reading_bytes += self._hold(
                self._reading, holder, size_bytes if size_bytes >= ALLOWANCE_BYTES else 0
            )

    def hold_deferred(self, holder: Holder, size_bytes: int) -> None:
        """Record the size of the holder's input that waits for room in a queue or on the disk."""
        self.deferred_bytes += self._hold(self._deferred, holder, size_bytes)

    def hold_output(self, holder: Holder, size_bytes: int) -> None:
        self.writing_bytes += self._hold(self._writing, holder, size_bytes)

    def has_shared_input(self) -> bool:
        return self.reading_bytes + self.deferred_bytes < self._shared_input_bytes

    def is_full_of_deferred(self) -> bool:
        return self.deferred_bytes >= self._limit_bytes

    def may_read(self, holder: Holder, acks: bool) -> bool:
        """Return whether the holder may read more.

        After a no, it is woken later. One that `acks` is favoured when deferred frames fill the budget, since
        they may be waiting for those acks.
        """
        if holder not in self._reading or self.has_shared_input():
            return True
        small_bytes = self._limit_bytes // 32
        if self._reading[holder] < small_bytes:
            sizes = (*self._reading.values(), *self._deferred.values())
            if sum(size for size in sizes if size < small_bytes) < self._limit_bytes // 8:
                return True
        if acks if self.is_full_of_deferred() else holder is next(iter(self._reading)):
            return True
        self._waiting[holder] = None
        return False

    def may_write(self, holder: Holder) -> bool:
        """Return whether the holder may be sent more. After a no, it is woken later."""
        if self.writing_bytes < self._output_limit_bytes:
            return True
        self._waiting[holder] = None
        return False

    def may_lag(self, holder: Holder) -> bool:
        """Answer like `may_write`, for a blocked watcher.

        Such watchers leave half to deliveries and replies.
        """
        if self.writing_bytes < self._output_limit_bytes // 2:
            return True
        self._waiting[holder] = None
        return False

    def forget(self, holder: Holder) -> None:
        self._waiting.pop(holder, None)
        self.hold_input(holder, 0)
        self.hold_deferred(holder, 0)
        self.hold_output(holder, 0)

    def tick(self) -> None:
        if self._waiting:
            for holder in {**self._reading, **self._writing}:
                holder.evict_if_stuck()

    def _hold(self, sizes: dict[Holder, int], holder: Holder, size_bytes: int) -> int:
        growth = size_bytes - sizes.get(holder, 0)
        if size_bytes:
            sizes[holder] = size_bytes
        else:
            sizes.pop(holder, None)
        if growth < 0 and self._waiting:
            self._wake_waiting()
        return growth

    def _wake_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for holder in waiting:
            holder.wake()
