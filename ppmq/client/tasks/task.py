"""A `Task` is a registered function, which can be enqueued."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Coroutine
from datetime import datetime
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, overload

from ppmq.client.core.channel import Reply
from ppmq.client.tasks import tracing
from ppmq.client.tasks.call import TaskCall, TaskQueue
from ppmq.client.tasks.encoding import Request, Signature, encode
from ppmq.client.times import Duration, duration_text, instant_text, seconds
from ppmq.client.worker.application import Plan, RetryFunction, check_retry
from ppmq.protocol.errors import Code, Refused, quoted

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

DEFAULT_ATTEMPTS = 3


class TaskOptions(TypedDict, total=False):
    name: str
    max_attempts: int
    timeout: Duration | None
    retry: RetryFunction | None
    result_ttl: Duration | None


class Task(Generic[P, R]):
    """This is a decorated function. Calling it calls the function and does nothing else."""

    def __init__(
        self,
        queue: TaskQueue,
        function: Callable[P, R],
        *,
        name: str | None = None,
        max_attempts: int = DEFAULT_ATTEMPTS,
        timeout: Duration | None = None,
        retry: RetryFunction | None = None,
        result_ttl: Duration | None = None,
    ) -> None:
        name = getattr(function, "__name__", None) if name is None else name
        if not callable(function) or not (name and isinstance(name, str)):
            raise _invalid("a task is a function with a name; give options by keyword, as in task(name=...)")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise _invalid("a task must not yield: calling it would do none of its work")
        check_options(max_attempts, timeout, retry, result_ttl)
        functools.update_wrapper(self, function)
        self.name, self._queue, self._function = name, queue, function
        self._signature = Signature(name, function)
        timeout_seconds = None if timeout is None else seconds(timeout)
        self._plan = Plan(inspect.iscoroutinefunction(function), timeout_seconds, retry, max_attempts)
        self._fields: Reply = _given(MaxAttempts=max_attempts, ResultTTL=duration_text(result_ttl))
        self._delay_seconds = self._at_seconds = 0.0

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name!r} of {self._queue.name!r}>"

    def __reduce__(self) -> str:
        """It is pickled by name, as its function was, so that multiprocessing can call it."""
        return str(vars(self).get("__qualname__", self.name))

    def using(
        self,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int | None = None,
        key: str | None = None,
        order_key: str | None = None,
    ) -> Self:
        """Return a copy whose calls have these options. They mean what they do for `publish`."""
        task = object.__new__(type(self))
        vars(task).update(vars(self))
        task._fields = self._fields | _given(
            Delay=duration_text(delay),
            At=None if at is None else instant_text("at", at),
            Priority=priority,
            Key=key and f"{self.name}:{key}",  # A call replaces only calls of its own task.
            OrderKey=order_key,
        )
        if not all(isinstance(text, str | None) for text in (key, order_key)):
            raise _invalid("key and order_key must be text, such as str(customer_id)")
        task._delay_seconds = self._delay_seconds if delay is None else seconds(delay)
        task._at_seconds = self._at_seconds if at is None else at.timestamp()
        return task

    @overload
    def enqueue(
        self: "Task[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskCall[T]: ...
    @overload
    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskCall[R]: ...
    def enqueue(self, /, *args: Any, **kwargs: Any) -> TaskCall[Any]:
        """Have a worker call the function, and return once that request is on disk."""
        call, frame = self._new_call(args, kwargs)
        self._queue._connection().request(frame)
        return call

    @overload
    async def aenqueue(
        self: "Task[P, Coroutine[Any, Any, T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskCall[T]: ...
    @overload
    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskCall[R]: ...
    async def aenqueue(self, /, *args: Any, **kwargs: Any) -> TaskCall[Any]:
        call, frame = self._new_call(args, kwargs)
        await self._queue._connection().arequest(frame)
        return call

    def _new_call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[TaskCall[Any], Reply]:
        """Return a call and its frame. Its id begins with the time, so new calls are stored together."""
        now = time.time()
        call_id = f"{int(now * 1000):012x}{os.urandom(10).hex()}"
        due = int(max(now + self._delay_seconds, self._at_seconds))
        request = Request(
            self.name, self._signature.encode_arguments(args, kwargs), due, tracing.current_context()
        )
        message = {"Payload": encode(request).decode(), "Call": call_id, **self._fields}
        frame = {"command": "PUBLISH2", "topic": self._queue.name, "messages": [message]}
        return TaskCall(self._queue, call_id), frame


def check_options(
    max_attempts: int, timeout: Duration | None, retry: RetryFunction | None, result_ttl: Duration | None
) -> None:
    if not isinstance(max_attempts, int) or max_attempts < 1:
        raise _invalid(f"max_attempts is {quoted(max_attempts)}; it must be a whole number from 1 up")
    if any(span is not None and not seconds(span) for span in (timeout, result_ttl)):
        raise _invalid("timeout and result_ttl must be more than 0, or be left out")
    check_retry(retry)


def _given(**fields: object) -> Reply:
    return {name: value for name, value in fields.items() if value is not None}


def _invalid(message: str) -> Refused:
    return Refused(Code.INVALID, message)
