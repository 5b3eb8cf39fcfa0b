"""`ppmq.Tasks` is a named queue, with the functions that may be called through it."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from ppmq.client.core.channel import Reply
from ppmq.client.endpoint import Endpoint, StrPath, find_endpoint
from ppmq.client.tasks.call import TaskCall
from ppmq.client.tasks.connection import Connection
from ppmq.client.tasks.encoding import Signature, to_json
from ppmq.client.tasks.periodic import Schedules, schedule_of
from ppmq.client.tasks.serving import TaskApplication, current_job
from ppmq.client.tasks.task import Task, TaskOptions
from ppmq.client.times import Duration, wait_seconds
from ppmq.client.worker.application import Servable, WorkerConfig, memory_bytes
from ppmq.client.worker.hooks import Hooks, all_hooks
from ppmq.client.worker.job import Job
from ppmq.client.worker.process import progress
from ppmq.client.worker.process.progress import PROGRESS_BYTES
from ppmq.protocol.addresses import check_name
from ppmq.protocol.errors import Code, Refused, quoted

P = ParamSpec("P")
R = TypeVar("R")


class Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Task[P, R]: ...


class Tasks(Servable):
    """The name is that of the topic and of its subscriber. It connects on first use, as `connect` does.

    `concurrency`, `hooks`, `max_jobs` and `max_memory` are for its workers, as they are in `Worker`.
    """

    def __init__(
        self,
        name: str,
        address: StrPath | Endpoint | None = None,
        *,
        config: StrPath | None = None,
        user: str | None = None,
        password: str | None = None,
        ca: StrPath | None = None,
        cert: StrPath | None = None,
        timeout: Duration | None = 30.0,
        concurrency: int = 1,
        hooks: Hooks | Sequence[Hooks] = (),
        max_jobs: int | None = None,
        max_memory: int | str | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise Refused(Code.INVALID, 'tasks need the name of their queue, as in ppmq.Tasks("shop")')
        try:
            check_name("topic", name)
        except ValueError as error:
            raise Refused(Code.INVALID, str(error)) from None
        self.name = name
        self._where: dict[str, Any] = {"address": address, "config": config, "user": user}
        self._where |= {"password": password, "ca": ca, "cert": cert}
        self._timeout_seconds = wait_seconds(timeout)
        self._config = WorkerConfig(
            (name,),
            name,
            concurrency,
            hooks=all_hooks(hooks),
            max_jobs=max_jobs,
            max_memory_bytes=memory_bytes(max_memory),
        )
        self._tasks: dict[str, Task[..., Any]] = {}
        self._schedules: dict[str, Reply] = {}  # These are the periodic tasks', by their names.
        self._connections: dict[tuple[int, str | None], Connection] = {}

    @overload
    def task(self, function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Decorator: ...
    def task(self, function: Callable[..., Any] | None = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Register a plain or async function, under its own name unless another is given.

        A call has `max_attempts` attempts of up to `timeout` each, and its result is kept for `result_ttl`.
        """
        if function is None:
            return lambda function: self.task(function, **options)
        task = Task(self, function, **options)
        if (known := self._tasks.get(task.name)) and _origin(known._function) != _origin(function):
            cause = f"there are two tasks named {quoted(task.name)}; give one another, as in task(name=...)"
            raise Refused(Code.CONFLICT, cause)
        self._tasks[task.name] = task
        return task

    def periodic(self, cron: str, *, tz: str = "UTC", **options: Unpack[TaskOptions]) -> Decorator:
        """Register a task that is also run at each tick of `cron`, once over all workers."""
        if not isinstance(cron, str):
            raise Refused(Code.INVALID, 'a periodic task needs its times, as in periodic("0 3 * * *")')

        def register(function: Callable[P, R]) -> Task[P, R]:
            task = self.task(function, **options)
            if task._signature.required:
                raise Refused(Code.INVALID, f"periodic task {quoted(task.name)} must need no arguments")
            self._schedules[task.name] = schedule_of(self.name, task.name, cron, tz)
            return task

        return register

    def call(self, id: str) -> TaskCall[Any]:
        """Return the call with this id, which any process may have enqueued."""
        if not (id and isinstance(id, str)):
            raise Refused(Code.INVALID, f"{quoted(id)} is not the id of a call")
        return TaskCall(self, id)

    def job(self) -> Job | None:
        """Inside a task, return its job, which has the call's `id` and the `attempt`."""
        return current_job.get()

    def report(self, value: object) -> None:
        """Inside a task, make this small value the `progress` of its call. Elsewhere it has no effect."""
        if len(text := bytes(to_json(value, "the progress"))) > PROGRESS_BYTES:
            raise Refused(
                Code.TOO_LARGE, f"the progress has {len(text)} bytes; the limit is {PROGRESS_BYTES}"
            )
        progress.report(text.decode())

    def run(self, *, concurrency: int | None = None, idle: Duration | None = None) -> None:
        """Be a worker until SIGTERM or SIGINT, or until there has been no call for `idle`."""
        from ppmq.client.worker.decorator import serve

        application = self._application()
        if concurrency is not None:
            application.config = dataclasses.replace(self._config, concurrency=concurrency)
        serve(application, self._endpoint(), idle)

    def _find(self, name: str) -> Task[..., Any] | None:
        return self._tasks.get(name)

    def _signature_of(self, task: str) -> Signature | None:
        return found._signature if (found := self._find(task)) else None

    def _application(self) -> TaskApplication:
        application = TaskApplication(self._config, self._find, Schedules(self.name, self._schedules))
        # If a worker that reads ahead is killed, a call that it had only just begun may lose no attempt.
        application.may_read_ahead = all(task._plan.max_attempts != 1 for task in self._tasks.values())
        application.endpoint = self._endpoint() if any(self._where.values()) else None
        return application

    def _endpoint(self) -> Endpoint:
        return find_endpoint(**self._where)

    def _connection(self) -> Connection:
        """Each process has its own. It follows PPMQ_SOCKET, which a test's fixture sets after the import."""
        key = os.getpid(), os.environ.get("PPMQ_SOCKET")
        if not (connection := self._connections.get(key)):
            new = Connection(self._endpoint(), self._timeout_seconds, self.name)
            connection = self._connections.setdefault(key, new)  # Another thread may have been quicker.
            for other in self._connections.copy().keys() - {key}:
                self._connections.pop(other, None)
        return connection


def _origin(function: Callable[..., object]) -> tuple[object, object]:
    """A module that is loaded twice, as by a reload or as `__main__`, registers the same functions again."""
    code = getattr(function, "__code__", None)
    is_named = code and code.co_name == getattr(function, "__name__", None) != "<lambda>"
    return (code.co_filename, code.co_qualname) if code and is_named else (None, function)
