"""This is the worker's log. It prints no exception's text, which may quote a payload."""

import contextlib
import logging
import traceback
from typing import Any

from ppmq.client.worker.job import Job, Retry
from ppmq.client.worker.outcomes import Failed, application_frames
from ppmq.protocol.errors import quoted

_LOGGERS = [logging.getLogger(name) for name in ("ppmq.worker", "ppmq.client")]
_MOST_CAUSES = 20


class _SturdyLog(logging.LoggerAdapter[logging.Logger]):
    """This outlasts `dictConfig`, which disables each logger that it does not name, and broken handlers."""

    def log(self, level: int, msg: object, *args: object, **keywords: Any) -> None:
        enable()
        with contextlib.suppress(Exception):
            self.logger.log(level, msg, *args, stacklevel=2, **keywords)


log = _SturdyLog(_LOGGERS[0])


def enable() -> None:
    for logger in _LOGGERS:
        logger.disabled = False


def print_by_default() -> None:
    """Print records on stderr while the application has no handlers. Its `basicConfig` still works."""
    if not logging.root.handlers:
        logging.lastResort = logging.StreamHandler()
        logging.lastResort.setFormatter(logging.Formatter("ppmq: %(message)s"))
        logging.root.setLevel(logging.INFO)


def describe_job(job: Job) -> str:
    """Name a job for the log. Its key is left out, because that is often the payload."""
    call = f" (call {quoted(job._call_id)})" if job._call_id else ""
    return f"message {job.offset} of {job.topic!r}{call}"


def log_failure(job: Job, failure: Failed, error: BaseException) -> None:
    """Log a failed attempt as error trackers expect it. A retry that was asked for is only a warning."""
    verdict = "is given up in" if failure.dead else "failed in"
    key = "" if job.key.encode() in job.data else f" (key {quoted(job.key)})"
    fields = ("topic", "subscriber", "offset", "attempt", "key", "id")
    log.log(
        logging.WARNING if isinstance(error, Retry) else logging.ERROR,
        "%s %s attempt %d: %s%s",
        *(describe_job(job), verdict, job.attempt, failure.summary, key),
        exc_info=error,
        extra={f"job_{name}": getattr(job, name) for name in fields},
    )


def types_and_frames(error: BaseException) -> str:
    """Format an exception with its causes, and with the members of a group, as a traceback without texts."""
    parts: list[str] = []
    waiting, seen = [(error, "")], set()
    while waiting and len(parts) < _MOST_CAUSES:
        error, relation = waiting.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        frames = "".join(traceback.format_list(application_frames(error)))
        heading = "Traceback (most recent call last):\n" if frames else ""
        parts.append(f"{relation}{heading}{frames}{type(error).__name__}")
        if cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
            waiting.append((cause, "It came from:\n"))
        if isinstance(error, BaseExceptionGroup):
            waiting += [(member, "The group has:\n") for member in reversed(error.exceptions)]
    return "\n".join(parts)


def _hide_exception_text(record: logging.LogRecord) -> bool:
    """A formatter prints `exc_text` where it is set. An error tracker reads `exc_info`, which stays whole."""
    if record.exc_info and record.exc_info[1] is not None:
        record.exc_text = types_and_frames(record.exc_info[1])
    return True


log.logger.addFilter(_hide_exception_text)
