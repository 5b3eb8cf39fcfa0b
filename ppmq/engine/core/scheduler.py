"""Timers in memory. Deadlines that are stored use the wall clock, and all others the monotonic one."""

from collections.abc import Callable
from itertools import count
from typing import Protocol

from sortedcontainers import SortedList


class Clock(Protocol):
    """The `time` module is a Clock."""

    def time_ns(self) -> int: ...

    def monotonic_ns(self) -> int: ...


class Scheduler:
    """It keeps the timers that are set on one clock, in order of their time."""

    def __init__(self, now_ns: Callable[[], int]) -> None:
        self.now_ns = now_ns
        self.entries: SortedList[tuple[int, int, Timer]] = SortedList()
        self.serials = count()
        self.next_ns: int | None = None

    def late_ns(self) -> int:
        """Return for how long the first timer has been due, or -1 if none is due."""
        return -1 if self.next_ns is None else max(-1, self.now_ns() - self.next_ns)

    def fire_first(self) -> None:
        self.entries[0][2].fire()


class Timer:
    """One deadline of one owner. The owner looks for its next one when this fires, so early is harmless."""

    __slots__ = ("_action", "_scheduler", "entry")

    def __init__(self, scheduler: Scheduler, action: Callable[[], object]) -> None:
        self._scheduler = scheduler
        self._action = action
        self.entry: tuple[int, int, Timer] | None = None

    @property
    def due_ns(self) -> int:
        """The time for which it is set, or 0 if it is not set."""
        return self.entry[0] if self.entry else 0

    def fire_by(self, at_ns: int) -> None:
        """Set it for this time, unless it is set for an earlier one."""
        if self.entry is None or at_ns < self.entry[0]:
            self.cancel()
            scheduler = self._scheduler
            self.entry = (at_ns, next(scheduler.serials), self)
            scheduler.entries.add(self.entry)
            scheduler.next_ns = scheduler.entries[0][0]

    def fire(self) -> None:
        self.cancel()
        self._action()

    def cancel(self) -> None:
        if self.entry is not None:
            entries = self._scheduler.entries
            entries.remove(self.entry)
            self.entry = None
            self._scheduler.next_ns = entries[0][0] if entries else None
