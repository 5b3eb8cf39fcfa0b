"""An application is what a worker serves: what it consumes, its handler, and how jobs are run and retried."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ppmq.client.core.channel import Channel, Reply
from ppmq.client.endpoint import Endpoint
from ppmq.client.times import Duration, duration_text
from ppmq.client.worker.claims import Idempotent
from ppmq.client.worker.hooks import Hooks
from ppmq.client.worker.job import Job, sendable_seconds
from ppmq.client.worker.logs import describe_job, log
from ppmq.client.worker.outcomes import Failed
from ppmq.config.scalars import size_bytes
from ppmq.protocol.errors import Code, Error, Refused, quoted

RetryFunction = Callable[[int], Duration | None]

_LONGEST_DEFAULT_DELAY_SECONDS = 60


@dataclass(frozen=True)
class WorkerConfig:
    topics: tuple[str, ...]  # With none, the worker serves all of the subscriber's.
    subscriber: str
    concurrency: int = 1
    timeout_seconds: float | None = None
    retry: RetryFunction | None = None
    idempotent: Idempotent | None = None
    hooks: tuple[Hooks, ...] = ()
    max_jobs: int | None = None  # A child is replaced after so many jobs.
    max_memory_bytes: int | None = None  # So is one that is larger than this after a job.

    def __post_init__(self) -> None:
        counts = {
            "concurrency": self.concurrency,
            "max_jobs": self.max_jobs,
            "max_memory": self.max_memory_bytes,
        }
        for name, count in counts.items():
            if (count is not None or name == "concurrency") and (not isinstance(count, int) or count < 1):
                raise Refused(Code.INVALID, f"{name} is {quoted(count)}; it must be a whole number from 1 up")


def check_retry(retry: RetryFunction | None) -> None:
    if retry is not None and not callable(retry):
        raise Refused(
            Code.INVALID, "retry must be a function of the attempt, such as lambda attempt: 2**attempt"
        )


def memory_bytes(size: int | str | None) -> int | None:
    """Read a number of bytes, or a text such as "500MiB"."""
    try:
        return size_bytes(size) if isinstance(size, str) else size
    except ValueError as error:
        raise Refused(Code.INVALID, str(error)) from None


class Plan(NamedTuple):
    """A plan says how one job is run and retried."""

    is_async: bool
    timeout_seconds: float | None = None
    retry: RetryFunction | None = None
    max_attempts: int | None = None

    def after_failure(self, job: Job, failure: Failed) -> Reply:
        """Return the fields of the NACK that say when to retry, or to give up."""
        is_last = self.max_attempts is not None and job.attempt >= self.max_attempts
        if failure.dead or (is_last and not failure.is_postponed):
            return {"dead": True}
        if failure.delay_seconds is not None:
            return {"delay": duration_text(failure.delay_seconds)}
        if self.retry:
            try:
                if (delay := self.retry(job.attempt)) is not None:
                    return {"delay": duration_text(sendable_seconds(delay))}
                log.warning("%s is given up in attempt %d", describe_job(job), job.attempt)
                return {"dead": True}
            except Exception:
                log.exception("the retry function failed, so %s gets the topic's delay", describe_job(job))
        doubled_seconds = 1 << min(job.attempt - 1, _LONGEST_DEFAULT_DELAY_SECONDS.bit_length())
        return {"default_delay": duration_text(min(doubled_seconds, _LONGEST_DEFAULT_DELAY_SECONDS))}


class Application:
    """This serves one function. A subclass may serve many, each with a plan and a result of its own."""

    def __init__(self, config: WorkerConfig, handler: Callable[[Job], object]) -> None:
        self.config = config
        self.handler = handler
        self.may_read_ahead = True
        self.endpoint: Endpoint | None = None  # This is set if the code itself names its daemon.
        # The supervisor sets this once the daemon has told it, and passes it to a child with each job.
        self.result_limit_bytes: int | None = None
        self._plan = Plan(inspect.iscoroutinefunction(handler), config.timeout_seconds, config.retry)

    def connected(self, channel: Channel, fail: Callable[[Error], None]) -> None:
        """What this submits goes first on each of the supervisor's connections. `fail` stops the worker."""

    def plan(self, job: Job) -> Plan:
        """The supervisor calls this once for each attempt."""
        return self._plan

    def result(self, value: object) -> object:
        """The child calls this with what the handler returned. The answer is pickled for `ack_fields`."""
        return None

    def refusal(self, result: object) -> str | None:
        """Say why the result cannot go with the ack, if it cannot. The job is then made dead."""
        return None

    def ack_fields(self, result: object) -> Reply | None:
        """The supervisor adds these fields to the frame that acks the job. Each must be a mapping."""
        return None


class Servable(ABC):
    """`ppmq worker` runs an object of this kind."""

    _stands_for_module = True  # If this is set, the command needs only the module's name to find it.

    @abstractmethod
    def _application(self) -> Application: ...
