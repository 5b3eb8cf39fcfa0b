"""A handler's progress goes from its process to the supervisor, which holds the call and tells the daemon."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from ppmq.protocol.limits import Limits

PROGRESS_BYTES = Limits().key_bytes  # The daemon takes a report of up to this size by default.

Send = Callable[[str], object]


# Async jobs share a process, so each has its own sender. A plain job's sender serves all threads.
send_for_task: ContextVar[Send | None] = ContextVar("send_for_task", default=None)
_send_for_process: Send | None = None


class Progress(NamedTuple):
    """A child sends this in place of an outcome, and the call goes on."""

    text: str


def send_for_process(send: Send | None) -> None:
    global _send_for_process
    _send_for_process = send


def report(text: str) -> None:
    if send := send_for_task.get() or _send_for_process:
        send(text)


def _after_fork() -> None:
    """A process that a handler forks must not write to the handler's link."""
    send_for_process(None)
    send_for_task.set(None)


os.register_at_fork(after_in_child=_after_fork)
