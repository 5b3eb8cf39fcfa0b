"""These are the calls into the application that a child makes for the supervisor."""

import asyncio
import contextlib
import inspect
import os
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from ppmq.client.worker.application import Application
from ppmq.client.worker.job import Job
from ppmq.client.worker.logs import describe_job, log, log_failure
from ppmq.client.worker.outcomes import Failed, HandlerError, Outcome, Returned, raised, unwrapped
from ppmq.client.worker.process import output


class Calls:
    """Each method returns an outcome, and raises nothing.

    A plain handler must run outside any event loop, as Django's ORM and `asyncio.run` demand. Its child gives
    `run_awaitable`. These coroutines then never suspend, and need no loop themselves.
    """

    def __init__(
        self, application: Application, run_awaitable: Callable[[Awaitable[Any]], Any] | None = None
    ) -> None:
        self._application = application
        self._hooks, self._idempotent = application.config.hooks, application.config.idempotent
        self._arounds = [hooks.around for hooks in self._hooks if hooks.around]
        self._run_awaitable = run_awaitable
        self._pid = os.getpid()

    async def start(self) -> Outcome:
        try:
            for hooks in self._hooks:
                if hooks.on_start:
                    await self._resolved(hooks.on_start())
        except BaseException as error:
            log.exception("the hook on_start failed")
            return Failed(f"the hook on_start raised {type(error).__name__}", "")
        return Returned(None)

    async def run(self, job: Job, result_limit_bytes: int | None = None) -> Outcome:
        self._application.result_limit_bytes = result_limit_bytes
        output.discard_if_broken()
        try:
            value = await (self._handle_inside_hooks(job) if self._arounds else self._handle(job))
            self._end_if_forked(SystemExit())
            return Returned(self._application.result(value))
        except BaseException as error:
            self._end_if_forked(error)
            failure = raised(error)
            if output.discard_if_broken():  # A program that the handler ran may have died of SIGPIPE.
                return failure._replace(not_an_attempt_reason="lost output")
            if failure.is_postponed or failure.not_an_attempt_reason or self._is_cancelled(error):
                return failure
            await self._report(job, failure, unwrapped(error))
            return failure._replace(is_reported=True)

    async def report(self, job: Job, failure: Failed) -> Outcome:
        """Report a timeout or a crash, which the job's own process could not."""
        await self._report(job, failure, failure.as_error())
        return Returned(None)

    async def use_store(self, method: str, *arguments: object) -> Outcome:
        try:
            answer = await self._resolved(
                getattr(self._idempotent and self._idempotent.store, method)(*arguments)
            )
        except BaseException as error:
            log.warning("the store's %s failed: %s", method, type(error).__name__, exc_info=error)
            return raised(error)
        return Returned(answer if isinstance(answer, str) else None)

    async def _handle(self, job: Job) -> object:
        is_done = self._idempotent and self._idempotent.is_done
        if is_done and await self._resolved(is_done(job)):
            return None
        return await self._resolved(self._application.handler(job))

    async def _handle_inside_hooks(self, job: Job) -> object:
        async with contextlib.AsyncExitStack() as stack:
            for around in self._arounds:
                context = around(job)
                if isinstance(context, contextlib.AbstractContextManager):
                    stack.enter_context(context)
                else:
                    await self._resolved(context.__aenter__())
                    stack.push_async_exit(self._resolving(context.__aexit__))
            return await self._handle(job)
        return None  # A hook has suppressed the exception.

    async def _report(self, job: Job, failure: Failed, error: BaseException) -> None:
        error = failure.as_error() if isinstance(error, HandlerError) else error
        log_failure(job, failure, error)
        for hooks in self._hooks:
            try:
                if hooks.on_failure:
                    await self._resolved(hooks.on_failure(job, error))
            except BaseException:
                log.exception("the hook on_failure failed for %s", describe_job(job))

    async def _resolved(self, result: object) -> Any:
        """Await the result if it needs that. A plain decorator may hide an async function."""
        if result is None or not inspect.isawaitable(result):
            return result
        return self._run_awaitable(result) if self._run_awaitable else await result

    def _resolving(self, function: Callable[..., object]) -> Callable[..., Awaitable[Any]]:
        return lambda *arguments: self._resolved(function(*arguments))

    def _is_cancelled(self, error: BaseException) -> bool:
        """Say whether the supervisor has stopped the job. It then knows the cause, and has it reported."""
        task = None if self._run_awaitable else asyncio.current_task()
        return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())

    def _end_if_forked(self, ending: BaseException) -> None:
        """Exit if the handler forked this process, which must not answer for the job or take the next."""
        if os.getpid() != self._pid:
            status = ending.code if isinstance(ending, SystemExit) else 1
            if not isinstance(ending, SystemExit):
                traceback.print_tb(ending.__traceback__)
            output.flush()
            os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))
