"""Shares a bounded stretch of the event loop among all who have work for it."""

from collections.abc import Callable, Collection, Iterable
from typing import Generic, Protocol, TypeVar

from ppmq.daemon.listening_clock import ListeningClock
from ppmq.protocol.limits import KIB, MIB

# A stretch has two halves, and each ends after this much time or this many bytes.
HALF_NS = 20_000_000
HALF_BYTES = MIB
_LITTLE_BYTES = 16 * KIB


class Backlogged(Protocol):
    def backlog_bytes(self) -> int:
        """Estimate how much work it has, by the size of its unhandled input."""


_Source = TypeVar("_Source", bound=Backlogged)


class FairShare(Generic[_Source]):
    """The first half serves those who have waited longest, so nobody starves.

    The second serves those with the least to do, so a small request does not queue behind a crowd.
    """

    def __init__(self, clock: ListeningClock) -> None:
        self._clock, self._now_ns = clock, clock.real_ns
        self.is_crowded = False  # The last stretch left some unserved.
        self.until_ns = 0  # Whoever is being served should stop at this time.
        self._left_bytes = 0
        # One large frame took the time of both halves, so the next stretch is for those with little to do.
        self._has_overrun = False

    def serve(
        self, waiting: Collection[_Source], work: Callable[[_Source], int]
    ) -> tuple[dict[_Source, None], dict[_Source, None]]:
        """Serve as many as fit. Return those, and the rest, which must be among the waiting next time.

        `work` returns how many bytes it handled.
        """
        served: dict[_Source, None] = {}
        if self._has_overrun:
            self._has_overrun = False
            little = [source for source in waiting if source.backlog_bytes() < _LITTLE_BYTES]
            self._half(_smallest_first(little), work, served)
        if not served:
            self._half(waiting, work, served)
            if len(served) < len(waiting):
                self._has_overrun = self._now_ns() > self.until_ns + HALF_NS
                if not self._has_overrun:
                    self._half(_smallest_first(s for s in waiting if s not in served), work, served)
        rest = {s: None for s in waiting if s not in served} if len(served) < len(waiting) else {}
        if rest or self.is_crowded:
            self._clock.note_served(served, rest)
            self.is_crowded = bool(rest)
        return served, rest

    def begin(self, now_ns: int) -> None:
        self.until_ns, self._left_bytes = now_ns + HALF_NS, HALF_BYTES

    def spend(self, size_bytes: int) -> bool:
        """Count work against the present half, and return whether more fits."""
        self._left_bytes -= size_bytes
        return self._left_bytes > 0 and self._now_ns() < self.until_ns

    def _half(
        self, sources: Collection[_Source], work: Callable[[_Source], int], served: dict[_Source, None]
    ) -> None:
        self.begin(self._now_ns())
        now_ns, until_ns = self._now_ns, self.until_ns
        for source in sources:
            served[source] = None
            self._left_bytes -= work(source)
            if self._left_bytes <= 0 or now_ns() >= until_ns:
                return


def _smallest_first(sources: Iterable[_Source]) -> list[_Source]:
    return sorted(sources, key=lambda source: source.backlog_bytes())
