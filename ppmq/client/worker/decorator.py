"""`ppmq.Worker` decorates a function, and turns it into a `Handler`."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, TypeVar

from ppmq.client.endpoint import Endpoint, StrPath, find_endpoint
from ppmq.client.times import Duration, seconds
from ppmq.client.worker.application import (
    Application,
    RetryFunction,
    Servable,
    WorkerConfig,
    check_retry,
    memory_bytes,
)
from ppmq.client.worker.claims import Idempotent
from ppmq.client.worker.hooks import Hooks, all_hooks
from ppmq.client.worker.job import Job
from ppmq.client.worker.launch import Launcher
from ppmq.client.worker.supervisor import Supervisor
from ppmq.protocol.errors import Code, Refused

P = ParamSpec("P")
R = TypeVar("R")


class Worker:
    """This decorates a plain or async function of a `Job`. Returning acks the job, and raising retries it.

    With topic None it serves all of the subscriber's topics. The subscriber's name defaults to the topic's.
    `retry(attempt)` returns the delay after that attempt has failed, or None to give up.
    A child process is replaced after `max_jobs` jobs, or once it is larger than `max_memory` after one.
    """

    def __init__(
        self,
        topic: str | None,
        subscriber: str | None = None,
        *,
        concurrency: int = 1,
        timeout: Duration | None = None,
        retry: RetryFunction | None = None,
        idempotent: bool | Idempotent = False,
        hooks: Hooks | Sequence[Hooks] = (),
        max_jobs: int | None = None,
        max_memory: int | str | None = None,
    ) -> None:
        subscriber = topic if subscriber is None else subscriber
        if (
            topic == ""
            or not isinstance(topic, str | None)
            or not (subscriber and isinstance(subscriber, str))
        ):
            raise _invalid('a worker needs names, as in @ppmq.Worker("topic", "subscriber")')
        if timeout is not None and not seconds(timeout):
            raise _invalid("a timeout of 0 would stop every handler; for no limit, leave it out")
        check_retry(retry)
        if not isinstance(idempotent, bool | Idempotent):
            raise _invalid("idempotent must be True, False or a ppmq.Idempotent")
        self._config = WorkerConfig(
            () if topic is None else (topic,),
            subscriber,
            concurrency,
            None if timeout is None else seconds(timeout),
            retry,
            Idempotent() if idempotent is True else idempotent or None,
            all_hooks(hooks),
            max_jobs,
            memory_bytes(max_memory),
        )

    def __call__(self, function: Callable[P, R]) -> "Handler[P, R]":
        return Handler(self._config, function)


class Handler(Servable, Generic[P, R]):
    """This is a decorated function. Calling it calls the function and does nothing else."""

    _stands_for_module = False

    def __init__(self, config: WorkerConfig, function: Callable[P, R]) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise _invalid("a handler must not yield: calling it would do none of its work")
        try:
            inspect.signature(function, follow_wrapped=False).bind(Job(""))
        except TypeError:
            raise _invalid("a handler must be a function that takes one argument, the job") from None
        functools.update_wrapper(self, function)
        self._config = config
        self._function: Callable[..., R] = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def run(self, address: StrPath | Endpoint | None = None, *, idle: Duration | None = None) -> None:
        """Handle messages until SIGTERM or SIGINT, or until there has been none for `idle`."""
        serve(self._application(), find_endpoint(address), idle)

    def _application(self) -> Application:
        return Application(self._config, self._function)


def serve(application: Application, endpoint: Endpoint, idle: Duration | None) -> None:
    with contextlib.suppress(RuntimeError):  # It is raised if no loop is running.
        asyncio.get_running_loop()
        raise _invalid("run() blocks and has an event loop of its own; call it outside async code")
    Supervisor(Launcher(application), endpoint, None if idle is None else seconds(idle)).run()


def _invalid(message: str) -> Refused:
    return Refused(Code.INVALID, message)
