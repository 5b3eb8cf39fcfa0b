"""This is what the worker needs to run tasks: a plan for each job, a handler, and the result for its ack."""

import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from msgspec import DecodeError

from ppmq.client.core.channel import Call, Channel, Reply
from ppmq.client.tasks import tracing
from ppmq.client.tasks.connection import TOO_OLD
from ppmq.client.tasks.encoding import Request, decode_request
from ppmq.client.tasks.periodic import Schedules
from ppmq.client.tasks.task import Task
from ppmq.client.worker.application import Application, Plan, WorkerConfig
from ppmq.client.worker.job import Job, Postpone, Reject
from ppmq.client.worker.logs import describe_job, log
from ppmq.protocol.errors import Code, Error, Refused, quoted
from ppmq.protocol.frames import CALL_TOPIC_OPTIONS
from ppmq.protocol.limits import Limits

# A job that this worker cannot run waits this long for a worker that can.
_STRANGE_CALL_SECONDS, _STRANGE_TICK_SECONDS = 24 * 3600, 600
_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0

_DEFAULT_RESULT_BYTES = Limits().result_bytes
_NO_TASK = Plan(is_async=False)

current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)


class TaskApplication(Application):
    def __init__(
        self, config: WorkerConfig, find: Callable[[str], Task[..., Any] | None], schedules: Schedules
    ) -> None:
        super().__init__(config, self._handle)
        self._find, self._schedules = find, schedules

    def connected(self, channel: Channel, fail: Callable[[Error], None]) -> None:
        """Any other refusal of OPEN is left to the SUBSCRIBE that follows it, which may still succeed."""

        def opened(call: Call) -> None:
            if isinstance(call.error, Refused) and call.error.code == Code.UNKNOWN_COMMAND:
                fail(Refused(call.error.code, TOO_OLD))
            elif call.reply:
                self.result_limit_bytes = call.reply["result_bytes"]

        for topic in self.config.topics:
            names = {"topic": topic, "subscriber": self.config.subscriber}
            channel.submit({"command": "OPEN", **names, "options": CALL_TOPIC_OPTIONS}, False, opened)
        self._schedules.connected(channel)

    def plan(self, job: Job) -> Plan:
        try:
            request = decode_request(job.payload)
        except (DecodeError, RecursionError):
            return _NO_TASK
        if request.is_tick:
            self._schedules.ticked(request.task)
        return task._plan if (task := self._find(request.task)) else _NO_TASK

    def result(self, value: object) -> object:
        return value

    def refusal(self, result: object) -> str | None:
        """A frame that is too large would end the connection, and with it the attempts of all other jobs."""
        limit_bytes = self.result_limit_bytes or _DEFAULT_RESULT_BYTES
        for text in result.values() if isinstance(result, dict) else ():
            if (size_bytes := len(text.encode())) > limit_bytes:
                limit = f"the limit is {limit_bytes} (Limits.ResultBytes, and half of FrameBytes)"
                return f"it ran, but its result has {size_bytes} bytes; {limit}"
        return None

    def ack_fields(self, result: object) -> Reply | None:
        return {"results": result} if result else None

    def _handle(self, job: Job) -> object:
        """Return the `results` for the job's ack, or an awaitable of them."""
        try:
            request = decode_request(job.payload)
        except (DecodeError, RecursionError) as error:
            raise Reject(f"the message is not a task's: {error}") from None
        task = self._find(request.task)
        if task is None or (request.is_tick and request.task not in self._schedules.by_task):
            return _leave_to_others(job, request, f"task {quoted(request.task)}")
        if strange := request.args.keys() - task._signature.parameters.keys():
            return _leave_to_others(job, request, f"argument {quoted(min(strange))} of {quoted(task.name)}")
        if request.is_tick and job.attempt > (task._plan.max_attempts or job.attempt):
            raise Reject("its worker was lost in its last attempt")
        try:
            args, kwargs = task._signature.decode_arguments(request.args)
        except Refused as refusal:
            _reject(refusal)
        span = tracing.span(task.name, job, request.trace)
        if task._plan.is_async:
            return _finish(task, job, span, partial(task._function, *args, **kwargs))
        token = current_job.set(job)
        try:
            with span:
                value = task._function(*args, **kwargs)
        finally:
            current_job.reset(token)
        if value is not None and inspect.isawaitable(value):  # A plain decorator hides an async function.
            return _finish(task, job, tracing.span(task.name, job, request.trace), lambda: value)
        return _results(task, job, value)


async def _finish(
    task: Task[..., Any], job: Job, span: AbstractContextManager[None], start: Callable[[], Awaitable[object]]
) -> dict[str, str]:
    token = current_job.set(job)
    try:
        with span:
            return _results(task, job, await start())
    finally:
        current_job.reset(token)


def _results(task: Task[..., Any], job: Job, value: object) -> dict[str, str]:
    """Return the `results` for the job's ack. A schedule's tick is no call, and so has none."""
    try:
        return {job._call_id: task._signature.encode_result(value)} if job._call_id else {}
    except Refused as refusal:
        _reject(refusal)


def _reject(refusal: Refused) -> NoReturn:
    """Make the job a dead letter at once, because another attempt would be refused too."""
    raise Reject(refusal.message) from None


def _leave_to_others(job: Job, request: Request, lacking: str) -> dict[str, str]:
    """In a rolling deploy another worker has what this one lacks. A call that none takes is made dead."""
    due = request.due
    if request.is_tick:
        with contextlib.suppress(KeyError, ValueError):
            due = int(datetime.fromisoformat(job.tags["scheduled"]).timestamp())
    waited_seconds = time.time() - due
    if waited_seconds < (_STRANGE_TICK_SECONDS if request.is_tick else _STRANGE_CALL_SECONDS):
        log.warning("%s is left to another worker, because this one has no %s", describe_job(job), lacking)
        raise Postpone(min(max(waited_seconds / 10, _LEAST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
    if not request.is_tick:
        raise Reject(f"the worker has no {lacking}")
    return {}
