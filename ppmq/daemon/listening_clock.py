"""Keeps the time against which clients' deadlines run. It leaves out time in which the daemon was deaf."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from ppmq.engine.core.scheduler import Clock
from ppmq.protocol.limits import SECOND_NS

# However long it takes to hear every client once, no more than this counts towards their deadlines.
_COUNTED_NS = SECOND_NS // 10
_LATELY_NS = 10 * SECOND_NS
_NEVER_NS = 1 << 63


class ListeningClock:
    """This is the engine's Clock. Its monotonic time stands still during a stall, such as a slow sync."""

    def __init__(self, real: Clock = time) -> None:
        self.time_ns, self.real_ns = real.time_ns, real.monotonic_ns
        self._lost_ns = 0
        self._counts_until_ns = _NEVER_NS  # This and the next are in real time.
        self._stalled_ns: int | None = None
        self._postponed: set[object] = set()  # These have work for which there was no time yet.
        self._unheard: set[object] = set()  # These have been postponed since before the clock last ran.

    def monotonic_ns(self) -> int:
        now_ns = self.real_ns()
        return (now_ns if now_ns < self._counts_until_ns else self._counts_until_ns) - self._lost_ns

    def now_s(self) -> float:
        return self.monotonic_ns() / SECOND_NS

    def stop_listening(self, counted_ns: int = _COUNTED_NS) -> int:
        """Note that clients go unheard until `resume_listening`, which must follow, and return the real time.

        The first `counted_ns` still count. Under a crowd, that is once in each round that serves them all.
        """
        now_ns = self.real_ns()
        if not self._unheard:
            self._counts_until_ns = now_ns + counted_ns
            if self._postponed:
                self._unheard = self._postponed.copy()
        return now_ns

    def resume_listening(self) -> None:
        """Let the clock run on from where it stands, unless some of a crowd are still unheard."""
        if (now_ns := self.real_ns()) > self._counts_until_ns:
            if now_ns - self._counts_until_ns > _COUNTED_NS:
                self._stalled_ns = now_ns
            self._lost_ns += now_ns - self._counts_until_ns
            self._counts_until_ns = now_ns
        if not self._unheard:
            self._counts_until_ns = _NEVER_NS

    def note_served(self, served: Iterable[object], postponed: Iterable[object]) -> None:
        self._postponed.difference_update(served)
        self._unheard.difference_update(served)
        self._postponed.update(postponed)

    def has_stalled_lately(self) -> bool:
        return self._stalled_ns is not None and self.real_ns() - self._stalled_ns < _LATELY_NS


class ClientDeadline:
    """Calls an action once a client has had this much of the daemon's attention, unless it is cancelled."""

    __slots__ = ("_action", "_at_s", "_clock", "_timer")

    def __init__(self, clock: ListeningClock, delay_s: float, action: Callable[[], object]) -> None:
        self._clock, self._action, self._at_s = clock, action, clock.now_s() + delay_s
        self._wait(delay_s)

    def cancel(self) -> None:
        self._timer.cancel()

    def _wait(self, delay_s: float) -> None:
        # The loop's clock counts whole milliseconds.
        self._timer = asyncio.get_running_loop().call_later(delay_s + 0.001, self._check)

    def _check(self) -> None:
        if (left_s := self._at_s - self._clock.now_s()) > 0:
            self._wait(left_s)
        else:
            self._action()


@asynccontextmanager
async def client_timeout(clock: ListeningClock, delay_s: float) -> AsyncIterator[None]:
    """This is `asyncio.timeout`, on the listening clock."""
    async with asyncio.timeout(None) as timeout:
        deadline = ClientDeadline(clock, delay_s, lambda: timeout.reschedule(0))
        try:
            yield
        finally:
            deadline.cancel()
