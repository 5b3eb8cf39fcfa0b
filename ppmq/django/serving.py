"""This is the application that `manage.py ppmq_worker` hands to ppmq's worker."""

import asyncio
import atexit
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import django
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django import db
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import autodiscover_modules
from msgspec import DecodeError

from ppmq.client.tasks.periodic import Schedules
from ppmq.client.tasks.serving import TaskApplication, current_job
from ppmq.client.tasks.task import Task
from ppmq.client.worker.application import Plan, WorkerConfig
from ppmq.client.worker.hooks import Hooks
from ppmq.client.worker.job import Job, Reject
from ppmq.django import connections, declarations
from ppmq.django.attempt import Attempt
from ppmq.django.backend import Backend, fault_of_queue_name
from ppmq.django.interface import backends, base
from ppmq.django.records import Invocation, Success, read_message
from ppmq.protocol.errors import quoted


class DjangoApplication(TaskApplication):
    def __init__(self, backend: Backend, config: WorkerConfig, worker_id: str) -> None:
        hooks = Hooks(on_start=partial(atexit.register, connections.close_all), on_failure=self._on_failure)
        config = dataclasses.replace(config, hooks=(hooks,))
        super().__init__(config, self._runner_of, Schedules(config.subscriber, {}))
        self._backend, self._worker_id = backend, worker_id
        self._runners: dict[str, Task[..., Any]] = {}
        self.endpoint = backend._options().tasks._endpoint()
        # If a worker that reads ahead is killed, a task that it had only just begun may lose no attempt.
        self.may_read_ahead = False

    def plan(self, job: Job) -> Plan:
        """The supervisor must import no task, since its later forks would share what that opens."""
        try:
            return read_message(job.payload)[1].plan(self._backend._options().retry)
        except (DecodeError, RecursionError):
            return Plan(is_async=False, max_attempts=1)

    def _runner_of(self, name: str) -> Task[..., Any] | None:
        """A child is either plain or async. Each kind can run any task, in case a deploy has changed one."""
        if name not in self._runners and (task := declarations.find(name)):

            def run(invocation: Invocation, is_stopped: Callable[[], object]) -> Success:
                if not ((job := current_job.get()) and job._call_id):
                    raise Reject("the message is not a call")
                with connections.as_in_a_request():
                    attempt = Attempt(self._backend, task, job, invocation)
                    return attempt.run(self._worker_id, is_stopped, partial(self._check_size, name))

            async def run_async(invocation: Invocation) -> Success:
                current = asyncio.current_task()
                assert current
                success: Success = await _in_own_thread(partial(run, invocation, current.cancelling))
                return success

            def run_plain(invocation: Invocation) -> Success:
                return run(invocation, lambda: False)  # The worker stops a plain task by killing its process.

            function: Callable[..., Any] = run_async if _has_running_loop() else run_plain
            self._runners[name] = Task(self._backend._options().tasks, function, name=name)
        return self._runners.get(name)

    def _check_size(self, name: str, success: Success) -> None:
        """Raise what the supervisor would say of this result, while `task_finished` can still say it too."""
        encode = self._runners[name]._signature.encode_result
        if self.result_limit_bytes and (refusal := self.refusal({name: encode(success)})):
            raise Reject(refusal)

    def _on_failure(self, job: Job, error: BaseException) -> object:
        if error.__traceback__ or not isinstance(error, TimeoutError | ChildProcessError):
            return None  # It was raised in this process, so the attempt has seen it.

        def report() -> None:
            name, invocation = read_message(job.payload)
            if task := declarations.find(name):
                with connections.as_in_a_request():
                    Attempt(self._backend, task, job, invocation).report_stop(error)

        return _in_own_thread(report) if _has_running_loop() else report()  # type: ignore[func-returns-value]


def load(
    alias: str, queue_names: Sequence[str], worker_id: str, settings: dict[str, Any]
) -> DjangoApplication:
    """Import the tasks. `settings` are fields of `WorkerConfig`. A new interpreter starts here too."""
    if not apps.ready:
        django.setup()
    backend = backends[alias]
    if not isinstance(backend, Backend):
        raise ImproperlyConfigured(f"TASKS[{alias!r}]['BACKEND'] is not \"ppmq.django.Backend\"")
    options = backend._options()
    autodiscover_modules("tasks")
    for module in options.imports:
        import_module(module)
    topics = tuple(backend._queue(name).name for name in _queues_to_serve(backend, queue_names))
    connections.close_all()
    return DjangoApplication(backend, WorkerConfig(topics, options.tasks.name, **settings), worker_id)


def _queues_to_serve(backend: Backend, chosen: Sequence[str]) -> list[str]:
    for name in chosen:
        if backend.queues and name not in backend.queues:
            known = ", ".join(sorted(backend.queues))
            raise ImproperlyConfigured(f"{quoted(name)} is not in the backend's QUEUES, which are {known}")
        if fault := fault_of_queue_name(name):
            raise ImproperlyConfigured(fault)
    in_use = {task.queue_name for task in declarations.declared.values() if task.backend == backend.alias}
    return sorted(set(chosen) or backend.queues or {base.DEFAULT_TASK_QUEUE_NAME, *in_use})


async def _in_own_thread(function: Callable[[], object]) -> Any:
    """As under ASGI, a task's coroutine runs on the shared loop, and its blocking calls in its own thread."""

    def run() -> object:
        try:
            return function()
        finally:
            db.connections.close_all()  # They belong to the thread, which ends with the task.

    async with ThreadSensitiveContext():
        return await sync_to_async(run)()


def _has_running_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False
