"""A pool holds the child processes that run one function. Each starts when it is first needed."""

import asyncio

from ppmq.client.worker.child import Child
from ppmq.client.worker.outcomes import Outcome
from ppmq.client.worker.runner import Function


class Pool:
    """A plain function has a process for each call under way. The calls of an async one share a process."""

    def __init__(self, function: Function, is_async: bool, timeout_seconds: float | None) -> None:
        self._function = function
        self._is_async = is_async
        self._timeout_seconds = timeout_seconds
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._shared: Child | None = None
        self._solo_retry_lock = asyncio.Lock()

    async def call(self, argument: object) -> Outcome:
        if not self._is_async:
            return await self._call_alone(argument)
        if not (self._shared and self._shared.is_alive):
            self._shared = self._start()
        if outcome := await self._shared.call(argument, self._timeout_seconds):
            return outcome
        # One of several calls has crashed or blocked the process. Each is retried alone, to find out which.
        async with self._solo_retry_lock:
            return await self._call_alone(argument)

    async def close(self) -> None:
        await asyncio.gather(*(child.close() for child in self._children))

    async def _call_alone(self, argument: object) -> Outcome:
        self._idle = [child for child in self._idle if child.is_alive]
        child = self._idle.pop() if self._idle else self._start()
        outcome = await child.call(argument, self._timeout_seconds)
        assert outcome is not None
        self._idle.append(child)
        return outcome

    def _start(self) -> Child:
        child = Child(self._function, self._is_async)
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.remove(child))
        return child
