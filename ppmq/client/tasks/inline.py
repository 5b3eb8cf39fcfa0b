"""Runs queued tasks in this process, for tests. Mocks then work, and a task's exception reaches the test."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from ppmq.client.core import commands
from ppmq.client.core.channel import Channel, Reply
from ppmq.client.core.deliveries import Deliveries
from ppmq.client.messages import StoredMessage
from ppmq.client.sync.driver import ThreadDriver
from ppmq.client.tasks.registry import Tasks
from ppmq.client.times import duration_text
from ppmq.client.worker.calls import Calls
from ppmq.client.worker.hooks import Hooks
from ppmq.client.worker.job import Job
from ppmq.client.worker.outcomes import Failed
from ppmq.client.worker.process import progress
from ppmq.client.worker.runner import finished
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.frames import CALL_TOPIC_OPTIONS


def run_queued(tasks: Tasks) -> int:
    """Run the calls that are ready, and those that they enqueue, and return how many have ended.

    A task's exception fails its call with no retry, and is raised here.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise Refused(Code.INVALID, "in async code, use `await ppmq.testing.arun_queued(tasks)`")
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return _InlineWorker(tasks, lambda awaitable: runner.run(_awaited(awaitable))).run()


async def arun_queued(tasks: Tasks) -> int:
    """This is `run_queued` for async tests. Async tasks run on the test's loop, and others in a thread."""
    loop = asyncio.get_running_loop()
    worker = _InlineWorker(
        tasks, lambda each: asyncio.run_coroutine_threadsafe(_awaited(each), loop).result()
    )
    return await asyncio.to_thread(worker.run)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


class _InlineWorker:
    def __init__(self, tasks: Tasks, run_awaitable: Callable[[Awaitable[Any]], Any]) -> None:
        self._name, self._application = tasks.name, tasks._application()
        self._errors: list[BaseException] = []
        config, catch = (
            self._application.config,
            Hooks(on_failure=lambda _, error: self._errors.append(error)),
        )
        self._application.config = dataclasses.replace(config, hooks=(*config.hooks, catch))
        self._calls = Calls(self._application, run_awaitable)
        self._channel = Channel(tasks._endpoint(), tasks._timeout_seconds)
        self._driver = ThreadDriver(self._channel)

    def run(self) -> int:
        deliveries, count = Deliveries(self._channel, self._name, self._name, 1), 0
        try:
            self._ask("OPEN", options=CALL_TOPIC_OPTIONS)
            with self._driver.lock:
                deliveries.opened()  # The channel is connected already, so it will not call this.
                self._driver.run(deliveries.start())
            while not self._errors:
                self._ask(None)  # What the last frame has made ready comes before the reply to this one.
                if not (delivery := self._driver.run(deliveries.get(0))):
                    return count
                count += self._run(
                    Job._of(StoredMessage(self._name, delivery[1]), self._name, delivery[0].epoch)
                )
            raise self._errors[0]
        finally:
            self._driver.run(deliveries.close())

    def _run(self, job: Job) -> bool:
        """Return whether the job has ended."""
        progress.send_for_process(lambda text: self._ask("PROGRESS", call=job.id, payload=text))
        try:
            outcome = finished(self._calls.run(job))
        finally:
            progress.send_for_process(None)
        if not isinstance(outcome, Failed):
            self._ask(None, acks=[job.offset], **self._application.ack_fields(outcome.value) or {})
        elif outcome.is_postponed:
            self._ask("NACK", keys=[job.offset], postpone=True, delay=duration_text(outcome.delay_seconds))
            return False
        else:
            self._ask("NACK", keys=[job.offset], dead=True, reason=outcome.reason, detail=outcome.detail)
        return True

    def _ask(self, command: str | None, **fields: Any) -> Reply:
        steps = commands.request(self._channel, command, topic=self._name, subscriber=self._name, **fields)
        return self._driver.run(steps)
