"""This is one attempt at a task in a worker's child. It keeps the history, and sends Django's signals."""

import asyncio
import sys
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ppmq.client.tasks.call import State
from ppmq.client.worker.job import Job, Postpone, Reject, Retry
from ppmq.client.worker.outcomes import unwrapped
from ppmq.client.worker.process import progress
from ppmq.django import results
from ppmq.django.backend import Backend
from ppmq.django.interface import base, signals
from ppmq.django.records import AttemptRecord, History, Invocation, Success, as_json


class Attempt:
    def __init__(self, backend: Backend, task: Any, job: Job, invocation: Invocation) -> None:
        self._backend, self._job, self._invocation = backend, job, invocation
        self._id = results.ResultId(job.id, job.topic.removeprefix(backend._options().prefix))
        self._task = results.as_enqueued(task, backend.alias, self._id, invocation)
        self._history = History(task.module_path)

    def run(
        self, worker_id: str, is_stopped: Callable[[], object], check_size: Callable[[Success], None]
    ) -> Success:
        """`is_stopped` says whether the worker has cancelled the task, which it then reports itself.

        `check_size` raises Reject if the daemon would not keep the result.
        """
        if self._job.attempt > 1:
            self._load_history()
        self._history.attempts[self._job.attempt - 1 :] = [
            AttemptRecord(self._job.attempt, worker_id, datetime.now(UTC))
        ]
        progress.report(self._history.as_progress())
        result, has_returned = self._result("running"), False
        try:
            signals.task_started.send(type(self._backend), task_result=result)
            context = [base.TaskContext(task_result=result)] if self._task.takes_context else []
            value = self._task.call(*context, *result.args, **result.kwargs)
            has_returned = True
            success = Success(self._invocation.for_result(), self._history, as_json(value))
            check_size(success)
        except BaseException as raised:
            error = unwrapped(raised)
            if isinstance(error, Postpone) or (isinstance(error, asyncio.CancelledError) and is_stopped()):
                raise
            self._note(error)
            if has_returned or self._is_final(error):
                self._finish("failed")
            # Another attempt would repeat the work, and fare no better.
            if has_returned and not isinstance(error, Reject):
                raise Reject(f"its return value is not JSON: {error}") from error
            raise
        self._finish("done", success.value)
        return success

    def report_stop(self, error: BaseException) -> None:
        """Send `task_finished` for an attempt whose own process could not, as after a timeout or a crash."""
        if self._is_final(error):
            self._load_history()
            is_timeout = isinstance(error, TimeoutError)
            for record in self._history.attempts[-1:]:
                record.exception_class_path = _path_of(error) if is_timeout else ""
                record.traceback = f"{error}\n"
            self._finish("failed")

    def _load_history(self) -> None:
        with self._backend._asking(self._id) as call:
            self._history = History.of(self._history.task, call._status())

    def _note(self, error: BaseException) -> None:
        """The traceback is not reported, because the daemon gets it with the failure."""
        record = self._history.attempts[-1]
        record.exception_class_path = _path_of(error)
        progress.report(self._history.as_progress())
        record.traceback = "".join(traceback.format_exception(error))

    def _is_final(self, error: BaseException) -> bool:
        plan, number = self._invocation.plan(self._backend._options().retry), self._job.attempt
        if isinstance(error, Reject) or number >= (plan.max_attempts or number):
            return True
        if isinstance(error, Retry) and error.delay is not None:
            return False
        return plan.retry is not None and plan.retry(number) is None

    def _finish(self, state: State, value: object = None) -> None:
        """Django logs a receiver's exception, which must not change the outcome of work that is done."""
        result = self._result(state, datetime.now(UTC), value)
        signals.task_finished.send_robust(type(self._backend), task_result=result)

    def _result(self, state: State, finished_at: datetime | None = None, value: object = None) -> Any:
        return results.build(self._task, self._id, self._invocation, self._history, state, finished_at, value)


def _path_of(error: BaseException) -> str:
    """Django imports the class by this path, so one that its module lacks gives way to its nearest base."""
    kind = next(
        each
        for each in type(error).__mro__
        if getattr(sys.modules.get(each.__module__), each.__qualname__, None) is each
    )
    return f"{kind.__module__}.{kind.__qualname__}"
