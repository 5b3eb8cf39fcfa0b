"""A pool holds child processes. Each starts when it is first needed."""

import asyncio
from collections.abc import Callable

from ppmq.client.worker.outcomes import Failed, Outcome
from ppmq.client.worker.process.child import Child, ChildCall, Process
from ppmq.protocol.errors import Error


class Pool:
    """Each plain call under way has a process of its own. Async calls share one."""

    def __init__(
        self, launch: Callable[[bool], Process], on_failed_trial: Callable[[], None], max_calls: int | None
    ) -> None:
        """`launch` is told whether the child is for async calls."""
        self._launch, self._on_failed_trial, self._max_calls = launch, on_failed_trial, max_calls
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._shared: Child | None = None
        self._solo_retry_lock = asyncio.Lock()

    async def run(self, call: ChildCall, is_async: bool = False) -> Outcome:
        """Make the call. Raise an Error if no child can be started, which is no fault of the call's."""
        if not is_async:
            child = await self._idle_child()
            outcome = call.cancellation or await child.run(call)
            self._idle.append(child)
        elif not (outcome := await self._run_shared(call)):
            # One of several calls has crashed or blocked the process. Each is run alone, to find which.
            async with self._solo_retry_lock:
                child = await self._started_child(is_async=True)
                outcome = call.cancellation or await child.run(call)
                child.close()
        assert outcome is not None
        return outcome

    async def close(self) -> None:
        for child in self._children:
            child.close()
        await asyncio.gather(*(child.ended for child in self._children))

    async def _run_shared(self, call: ChildCall) -> Outcome | None:
        while True:
            if not (self._shared and self._shared.takes_calls):
                self._shared = self._start(is_async=True)
            if await self._is_ready(child := self._shared):
                return call.cancellation or await child.run(call)

    async def _idle_child(self) -> Child:
        while self._idle:
            if (child := self._idle.pop()).takes_calls:
                return child
        return await self._started_child(is_async=False)

    async def _started_child(self, is_async: bool) -> Child:
        while not await self._is_ready(child := self._start(is_async)):
            pass
        return child

    async def _is_ready(self, child: Child) -> bool:
        """Wait for the child's start, and return False if another is needed."""
        started = child.started.result() if child.started.done() else await asyncio.shield(child.started)
        if isinstance(started, Failed):
            child.close()
            raise Error(started.summary)
        if started is None and not child.process.trial_seconds:
            raise Error(f"a process for the handler {child.ended.result()} as it started")
        if started is None:
            self._on_failed_trial()
        return child.takes_calls

    def _start(self, is_async: bool) -> Child:
        try:
            child = Child(self._launch(is_async), is_async, self._max_calls)
        except OSError as error:
            raise Error(f"cannot start a process for the handler: {error.strerror}") from None
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.remove(child))
        return child
