"""This is what the daemon keeps of a task: in its message, in its progress, and in its result."""

import json
from datetime import datetime
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from ppmq.client.tasks.call import Status
from ppmq.client.tasks.encoding import decode_request
from ppmq.client.tasks.task import DEFAULT_ATTEMPTS
from ppmq.client.worker.application import Plan, RetryFunction
from ppmq.client.worker.outcomes import TIMED_OUT
from ppmq.client.worker.process.progress import PROGRESS_BYTES
from ppmq.django.interface import normalize_json
from ppmq.protocol.limits import DETAIL_CHARACTERS

_KEPT_ARGUMENT_BYTES = 256 << 10  # Larger arguments would crowd the value out of the result.


class Invocation(Struct, omit_defaults=True):
    """This is the one argument of the call. It has all that the supervisor needs, which imports no task."""

    enqueued_at: datetime
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    priority: int = 0
    run_after: datetime | None = None
    is_async: bool = False
    timeout_seconds: float | None = None
    max_attempts: int | None = None

    def plan(self, retry: RetryFunction | None) -> Plan:
        """As on Django's own backends, a failure is final unless the project has asked for retries."""
        if retry is None and self.max_attempts is None:
            retry = _give_up
        return Plan(self.is_async, self.timeout_seconds, retry, self.max_attempts or DEFAULT_ATTEMPTS)

    def for_result(self) -> Self:
        is_small = len(msgspec.json.encode(self)) <= _KEPT_ARGUMENT_BYTES
        return self if is_small else structs.replace(self, args=[], kwargs={})


class AttemptRecord(Struct, array_like=True):
    """Of an attempt whose worker could not report, only the number is known."""

    number: int
    worker_id: str = ""
    started_at: datetime | None = None
    exception_class_path: str = ""
    traceback: str = ""

    def describe_failure(self, reason: str, detail: str | None) -> None:
        self.traceback = f"{detail or reason}\n"
        if not self.exception_class_path and reason.startswith(TIMED_OUT):
            self.exception_class_path = "builtins.TimeoutError"


class History(Struct):
    """This is the call's progress. The daemon keeps only the last failure, so each attempt adds it here."""

    task: str
    attempts: list[AttemptRecord] = []

    @classmethod
    def of(cls, task: str, status: Status) -> Self:
        """Return a record of each attempt that the daemon has counted."""
        reported = decode_history(status.progress).attempts if status.progress else []
        by_number = {each.number: each for each in reported}
        attempts = [by_number.get(n) or AttemptRecord(n) for n in range(1, status.attempts + 1)]
        failures = attempts[:-1] if status.state == "running" else attempts
        if failures and not failures[-1].traceback:
            failures[-1].describe_failure(status.reason or "", status.detail)
        if attempts and not attempts[-1].started_at:
            attempts[-1].started_at = status.started
        return cls(task, attempts)

    def as_progress(self) -> str:
        """To fit, the tracebacks lose their beginnings, and then the attempts after the first go."""
        attempts = [each for each in self.attempts if each.worker_id or each.traceback]
        characters = DETAIL_CHARACTERS
        while len(text := msgspec.json.encode(History(self.task, attempts))) > PROGRESS_BYTES:
            if characters:
                characters = characters * 3 // 4
                attempts = [
                    structs.replace(each, traceback=each.traceback[-characters:] if characters else "")
                    for each in attempts
                ]
            elif len(attempts) > 2:
                del attempts[1 : 1 + max(1, len(attempts) // 4)]
            else:
                break
        return text.decode()


class Success(Struct):
    """This is the call's result. The message is gone by then, so it repeats the invocation."""

    invocation: Invocation
    history: History
    value: Any


decode_history = msgspec.json.Decoder(History).decode


def read_message(payload: str | bytes) -> tuple[str, Invocation]:
    """Return the task's name and its invocation. Raise msgspec.DecodeError for any other message."""
    request = decode_request(payload)
    return request.task, msgspec.json.decode(request.args.get("invocation", b"null"), type=Invocation)


def as_json(value: object) -> Any:
    """Make the round trip that Django's reference describes. NaN is refused, as JSON has no such number."""
    return json.loads(json.dumps(normalize_json(value), allow_nan=False, ensure_ascii=False).encode())


def _give_up(attempt: int) -> None:
    return None
