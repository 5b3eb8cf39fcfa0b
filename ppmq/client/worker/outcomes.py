"""An outcome says how a call in a child process ended."""

import signal
import traceback
from typing import Literal, NamedTuple

from ppmq.client.worker.job import Reject, Retry
from ppmq.protocol.limits import DETAIL_CHARACTERS

_REASON_CHARACTERS = 1000


class Returned(NamedTuple):
    value: object


class Failed(NamedTuple):
    summary: str  # This goes to the log, so it quotes nothing of the message.
    reason: str  # This goes to the dead letter, which holds the payload anyway.
    delay_seconds: float | None = None
    dead: bool = False
    not_an_attempt_reason: Literal["cannot start", "terminated"] | None = (
        None  # This is set if the message may not be the cause of the failure.
    )
    detail: str | None = None  # This traceback goes with the reason.


Outcome = Returned | Failed


class HandlerError(Exception):
    """One of ppmq's own handlers raises this to say exactly how it failed."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(failed)
        self.failed = failed


def failed(cause: str) -> Failed:
    return Failed(cause, cause)


def raised(error: BaseException) -> Failed:
    """Describe an exception. The log gets only its type and traceback, as its text often quotes input."""
    # A TaskGroup wraps a single exception like this.
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return raised(error.exceptions[0])
    if isinstance(error, HandlerError):
        return error.failed
    if isinstance(error, Retry):
        return failed("the handler asked for a retry")._replace(delay_seconds=error.delay)
    if isinstance(error, Reject):
        return Failed("the handler rejected it", _sendable(str(error.reason)), dead=True)
    frames = traceback.extract_tb(error.__traceback__)
    while frames and frames[0].filename.startswith(__file__.removesuffix("outcomes.py")):
        del frames[0]
    summary = f"{type(error).__name__} was raised\n{''.join(frames.format())}".rstrip()
    reason = "".join(traceback.format_exception_only(error)).strip()
    whole = traceback.TracebackException.from_exception(error)
    whole.stack = frames
    detail = "".join(whole.format()).rstrip()[-DETAIL_CHARACTERS:]
    return Failed(summary, _sendable(reason), detail=_sendable(detail, DETAIL_CHARACTERS))


def describe_exit(status: int) -> str:
    """Describe how a process ended. A negative status is the number of a signal."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _sendable(text: str, characters: int = _REASON_CHARACTERS) -> str:
    return text[:characters].encode(errors="backslashreplace").decode()
