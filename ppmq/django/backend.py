"""Django enqueues tasks and reads their results through the `Backend`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from django.apps import apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils import timezone

from ppmq.client.core.channel import Reply
from ppmq.client.tasks.call import TaskCall
from ppmq.client.tasks.connection import Connection
from ppmq.client.tasks.registry import Tasks
from ppmq.client.tasks.task import DEFAULT_ATTEMPTS, Task, check_options
from ppmq.client.times import Duration, seconds
from ppmq.django import declarations, results
from ppmq.django.interface import BaseTaskBackend, InvalidTask, base, signals
from ppmq.django.options import Options
from ppmq.django.records import History, Invocation, as_json
from ppmq.django.results import QUEUE_NAME_CHARACTERS, ResultId
from ppmq.protocol.addresses import check_name
from ppmq.protocol.errors import Code, Refused, quoted

# Django makes a backend for each thread and each async request. Those of an alias share their options, and so
# their connection, for as long as they are made from the same settings.
_shared: dict[str, tuple[object, Options]] = {}


@dataclasses.dataclass(unsafe_hash=True)
class Queue:
    """This is the topic of one of Django's queues, as a task and its calls need it."""

    name: str
    tasks: Tasks

    def _connection(self) -> Connection:
        return self.tasks._connection()

    def _signature_of(self, task: str) -> None:
        return None


class Backend(BaseTaskBackend):
    task_class = declarations.Task
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        """Wrong options raise nothing here, so that the system check can report them."""
        super().__init__(alias, params)
        self._params = params

    def validate_task(self, task: Any) -> None:
        if isinstance(task.run_after, timedelta):  # Django's reference allows that, but its check does not.
            dataclasses.replace(task, run_after=None, backend=self.alias)
            return
        if not isinstance(task.run_after, datetime | None):
            raise InvalidTask("run_after must be a datetime or a timedelta.")
        super().validate_task(task)
        if task.func.__name__ == "<lambda>":
            raise InvalidTask("Task function must have a name, by which a worker finds it.")
        if fault := fault_of_queue_name(task.queue_name):
            raise InvalidTask(fault)
        if isinstance(task, declarations.Task):
            try:
                attempts = 1 if task.max_attempts is None else task.max_attempts
                check_options(attempts, task.timeout, None, task.result_ttl)
            except Refused as refusal:
                raise InvalidTask(refusal.message) from None
        declarations.remember(task)

    def enqueue(self, task: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        result, frame = self._new_call(task, args, kwargs)
        self._options().tasks._connection().request(frame)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(self, task: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        result, frame = self._new_call(task, args, kwargs)
        await self._options().tasks._connection().arequest(frame)
        await signals.task_enqueued.asend(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        parsed = ResultId.parse(result_id)
        with self._asking(parsed) as call:
            status = call._status(peek=True)
        return results.from_status(self.alias, parsed, status)

    async def aget_result(self, result_id: str) -> Any:
        parsed = ResultId.parse(result_id)
        with self._asking(parsed) as call:
            status = await call._astatus(peek=True)
        return results.from_status(self.alias, parsed, status)

    def check(self, **kwargs: object) -> Iterator[Any]:
        """This does not reach the daemon, since the checks also run where an image is built."""
        try:
            self._options()
        except ImproperlyConfigured as error:
            yield checks.Error(str(error), id="ppmq.E001")
        where = f"TASKS[{self.alias!r}]['QUEUES']"
        if isinstance(self._params.get("QUEUES"), str):
            yield checks.Error(f"{where} must be a list of names", id="ppmq.E002")
        for fault in sorted(filter(None, map(fault_of_queue_name, self.queues))):
            yield checks.Error(f"{where}: {fault}", id="ppmq.E002")
        if not apps.is_installed("ppmq.django"):
            hint = 'Add "ppmq.django" to INSTALLED_APPS.'
            yield checks.Warning("manage.py has no command ppmq_worker.", hint=hint, id="ppmq.W001")

    def _options(self) -> Options:
        params, options = _shared.get(self.alias, (None, None))
        if options is None or params is not self._params:
            options = Options.read(self.alias, self.options)
            _shared[self.alias] = self._params, options
        return options

    def _queue(self, queue_name: str) -> Queue:
        options = self._options()
        return Queue(options.prefix + queue_name, options.tasks)

    def _new_call(self, task: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, Reply]:
        self.validate_task(task)
        now, timeout = datetime.now(UTC), self._option_of(task, "timeout")
        invocation = Invocation(
            now,
            as_json(args),
            as_json(kwargs),
            int(task.priority),
            _instant(task.run_after, now),
            inspect.iscoroutinefunction(task.func),
            None if timeout is None else seconds(timeout),
            self._option_of(task, "max_attempts"),
        )
        queue, result_ttl = self._queue(task.queue_name), self._option_of(task, "result_ttl")
        sender = _sender(queue, task.module_path, invocation.max_attempts or DEFAULT_ATTEMPTS, result_ttl)
        # In Django the highest priority goes first, and in ppmq the lowest.
        sender = sender.using(at=invocation.run_after, priority=base.TASK_MAX_PRIORITY - invocation.priority)
        call, frame = sender._new_call((invocation,), {})
        result_id = ResultId(call.id, task.queue_name)
        frame["messages"][0]["Key"] = str(result_id)  # So `ppmq why` and `ppmq purge` take the result's id.
        return results.build(task, result_id, invocation, History(task.module_path), "queued"), frame

    def _option_of(self, task: Any, name: str) -> Any:
        return getattr(self._options(), name) if (own := getattr(task, name, None)) is None else own

    @contextlib.contextmanager
    def _asking(self, result_id: ResultId) -> Iterator[TaskCall[Any]]:
        name = result_id.queue_name
        if fault_of_queue_name(name) or (self.queues and name not in self.queues):
            raise result_id.missing("The backend has no such queue.")
        try:
            yield TaskCall(self._queue(name), result_id.call_id)
        except Refused as refusal:
            if refusal.code != Code.UNKNOWN_CALL:
                raise
            raise result_id.missing("It may have expired; see the option result_ttl.") from None


@lru_cache(maxsize=1024)
def _sender(queue: Queue, name: str, max_attempts: int, result_ttl: Duration | None) -> Task[..., Any]:
    def signature(invocation: Invocation) -> None:
        """This stands in for the task's function, since enqueuing needs only its signature."""

    return Task(queue, signature, name=name, max_attempts=max_attempts, result_ttl=result_ttl)


def _instant(run_after: datetime | timedelta | None, now: datetime) -> datetime | None:
    if isinstance(run_after, timedelta):
        return now + run_after
    if run_after is None or timezone.is_aware(run_after):
        return run_after
    return run_after.replace(tzinfo=timezone.get_default_timezone())


def fault_of_queue_name(name: object) -> str | None:
    if not isinstance(name, str) or len(name) > QUEUE_NAME_CHARACTERS:
        return f"the queue name {quoted(name)} must be text of at most {QUEUE_NAME_CHARACTERS} characters"
    try:
        check_name("topic", name)
    except ValueError as error:
        return f"a queue is a topic, and {error}"
    return None
