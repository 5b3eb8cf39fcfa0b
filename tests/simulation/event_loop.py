"""The little of asyncio and of threads that the daemon's core uses, on a clock that only the seed moves."""

from concurrent.futures import Future
from heapq import heappop, heappush
from itertools import count


class Handle:
    def __init__(self, callback, args):
        self.callback, self.args = callback, args

    def cancel(self):
        self.callback = None


class EventLoop:
    def __init__(self, clock):
        self._clock = clock
        self.ready = []
        self._timers, self._numbers = [], count()

    def time(self):
        return self._clock.monotonic_ns() / 1e9

    def call_soon(self, callback, *args):
        self.ready.append(handle := Handle(callback, args))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay_s, callback, *args):
        due_ns, handle = self._clock.monotonic_ns() + round(delay_s * 1e9), Handle(callback, args)
        heappush(self._timers, (due_ns, next(self._numbers), handle))
        return handle

    def idle_s(self):
        """Return how long the loop would sleep if no socket woke it. There must be a timer."""
        return 0 if self.ready else max(0, self._timers[0][0] - self._clock.monotonic_ns()) / 1e9

    def run_once(self):
        while self._timers and self._timers[0][0] <= self._clock.monotonic_ns():
            self.ready.append(heappop(self._timers)[2])
        ready, self.ready = self.ready, []
        for handle in ready:
            if handle.callback:
                handle.callback(*handle.args)


class InlineExecutor:
    def __init__(self, *_):
        pass

    def submit(self, work):
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self):
        pass
