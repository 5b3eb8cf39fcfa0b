"""A worker's config says what it consumes, and how it runs and retries its jobs."""

from collections.abc import Callable
from dataclasses import dataclass

from ppmq.client.core.channel import Reply
from ppmq.client.messages import Duration, duration_text
from ppmq.client.worker.claims import Idempotent
from ppmq.client.worker.daemon_connection import describe_job, log
from ppmq.client.worker.job import Job, sendable_seconds
from ppmq.client.worker.outcomes import Failed

RetryFunction = Callable[[int], Duration | None]

_LONGEST_DEFAULT_DELAY_SECONDS = 60


@dataclass(frozen=True)
class WorkerConfig:
    topic: str | None
    subscriber: str
    concurrency: int = 1
    timeout_seconds: float | None = None
    retry: RetryFunction | None = None
    idempotent: Idempotent | None = None

    def after_failure(self, job: Job, failure: Failed) -> Reply:
        """Return the fields of the NACK that say when to retry, or to give up."""
        if failure.dead:
            return {"dead": True}
        if failure.delay_seconds is not None:
            return {"delay": duration_text(failure.delay_seconds)}
        if self.retry:
            try:
                delay = self.retry(job.attempt)
                return {"dead": True} if delay is None else {"delay": duration_text(sendable_seconds(delay))}
            except Exception:
                log.exception("the retry function failed, so %s gets the topic's delay", describe_job(job))
        doubled_seconds = 1 << min(job.attempt - 1, _LONGEST_DEFAULT_DELAY_SECONDS.bit_length())
        return {"default_delay": duration_text(min(doubled_seconds, _LONGEST_DEFAULT_DELAY_SECONDS))}
