"""Shares a bounded stretch of the event loop among all who have work for it."""

from collections.abc import Callable, Collection
from typing import Generic, Protocol, TypeVar

from ppmq.protocol.limits import MIB

# A stretch has two halves, and each ends after this much time or this many bytes.
HALF_NS = 20_000_000
HALF_BYTES = MIB


class Backlogged(Protocol):
    def backlog_bytes(self) -> int:
        """Estimate how much work it has, by the size of its unhandled input."""


_Source = TypeVar("_Source", bound=Backlogged)


class FairShare(Generic[_Source]):
    """The first half serves those who have waited longest, so nobody starves.

    The second serves those with the least to do, so a small request does not queue behind a crowd.
    """

    def __init__(self, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self.until_ns = 0  # Whoever is being served should stop at this time.
        self._left_bytes = 0

    def serve(self, waiting: Collection[_Source], work: Callable[[_Source], int]) -> dict[_Source, None]:
        """Serve as many as fit, and return those. `work` returns how many bytes it handled."""
        served: dict[_Source, None] = {}
        self._half(waiting, work, served)
        if len(served) < len(waiting):
            rest = [source for source in waiting if source not in served]
            self._half(sorted(rest, key=lambda source: source.backlog_bytes()), work, served)
        return served

    def begin(self) -> None:
        self.until_ns, self._left_bytes = self._now_ns() + HALF_NS, HALF_BYTES

    def spend(self, size_bytes: int) -> bool:
        """Count work against the present half, and return whether more fits."""
        self._left_bytes -= size_bytes
        return self._left_bytes > 0 and self._now_ns() < self.until_ns

    def _half(
        self, sources: Collection[_Source], work: Callable[[_Source], int], served: dict[_Source, None]
    ) -> None:
        self.begin()
        for source in sources:
            served[source] = None
            if not self.spend(work(source)):
                return
