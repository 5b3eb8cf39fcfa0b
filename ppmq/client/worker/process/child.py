"""This is the supervisor's side of one child process."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple

from ppmq.client.worker.outcomes import CANCEL, TIMED_OUT, Failed, Outcome, Returned, describe_exit, failed
from ppmq.client.worker.process import output
from ppmq.client.worker.process.link import Link
from ppmq.client.worker.process.progress import Progress, Send

_CANCEL_SECONDS = 1.0  # An async handler gets this long to clean up once it is stopped.
# If a stopped job's work may go on, the other jobs in its process that have no timeout get this long to end.
_BYSTANDER_SECONDS = 60.0
_EXIT_SECONDS = 5.0
# A child's exit is polled for, because not every Python has pidfd_open and only the main thread has signals.
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.5

_children: dict[int, "Child"] = {}  # These are not yet reaped. The keys are their pids.
os.register_at_fork(after_in_child=_children.clear)


class Process(NamedTuple):
    pid: int
    connection: socket.socket
    release: Callable[[], None]  # This closes the supervisor's descriptors, which kills the process group.
    # With this, the child is on trial: if it ends or has not started by then, another kind is tried.
    trial_seconds: float | None


class ChildCall:
    """A call names a method of `Calls` for a child to run."""

    __slots__ = (
        "answer",
        "arguments",
        "cancellation",
        "child",
        "method",
        "number",
        "on_progress",
        "stopped",
        "timeout_seconds",
    )
    answer: asyncio.Future[Outcome | None]

    def __init__(
        self,
        method: str,
        arguments: tuple[object, ...],
        timeout_seconds: float | None,
        on_progress: Send | None = None,
    ) -> None:
        self.on_progress = on_progress
        self.method, self.arguments, self.timeout_seconds = method, arguments, timeout_seconds
        self.child: Child | None = None
        self.number = 0
        self.stopped: Failed | None = None  # This says why the child was told to stop the call.
        self.cancellation: Failed | None = None

    def cancel(self, outcome: Failed) -> None:
        """Stop the call as a timeout does. Unless it returns first, it ends with this outcome."""
        self.cancellation = outcome
        if self.child:
            self.child.stop(self, outcome)


class Child:
    """A child leads a process group, which ends with it."""

    def __init__(self, process: Process, is_async: bool, max_calls: int | None) -> None:
        self.process, self._is_async, self._max_calls = process, is_async, max_calls
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, ChildCall] = {}
        self._lingering: list[
            ChildCall
        ] = []  # These were cancelled, and their work may go on until the kill.
        self._last_number = 0
        self.takes_calls = True
        self._is_killed = self._is_exiting = False
        self._poll_timer: asyncio.TimerHandle | None = None
        self.started: asyncio.Future[Outcome | None] = self._loop.create_future()  # None is for no answer.
        self.ended: asyncio.Future[str] = self._loop.create_future()  # This says how it ended.
        self._link = Link(process.connection, self._on_answer, self._on_link_end)
        _children[process.pid] = self
        self._poll_in(_LONGEST_POLL_SECONDS)
        if process.trial_seconds:
            self._loop.call_later(process.trial_seconds, self._kill_unless, self.started)

    async def run(self, call: ChildCall) -> Outcome | None:
        """Make a call. Return None if the process ended and something else may have been the cause."""
        self._last_number += 1
        call.child, call.number, call.stopped = self, self._last_number, None
        call.answer = self._loop.create_future()
        self._calls[call.number] = call
        self._link.send((call.number, call.method, call.arguments))
        if call.number == self._max_calls:
            self.takes_calls = False
        if self._poll_timer is None:
            self._poll_in(_LONGEST_POLL_SECONDS)
        if call.timeout_seconds is None:
            return await call.answer
        timer = self._loop.call_later(call.timeout_seconds, self._time_out, call)
        try:
            return await call.answer
        finally:
            timer.cancel()

    def stop(self, call: ChildCall, outcome: Failed) -> None:
        if call.stopped or self._calls.get(call.number) is not call:
            return
        call.stopped = outcome
        if self._is_async:
            self._link.send((call.number, CANCEL, ()))
            self._loop.call_later(_CANCEL_SECONDS, self._kill_if_running, call.number)
        else:
            self._kill()

    def close(self) -> None:
        """End the child. An idle one first gets some time to exit by itself."""
        self.takes_calls = False
        if self._calls or self._lingering or not self.started.done():
            self._kill()
        elif not (self._is_killed or self._is_exiting):
            self._is_exiting = True
            self.process.connection.shutdown(socket.SHUT_WR)
            self._loop.call_later(_EXIT_SECONDS, self._kill)

    def reap(self) -> None:
        """Take note that the process has exited."""
        self._kill()  # This ends its group too. It comes first, while the pid cannot be reused.
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(self.process.pid, 0)[1])
        except ChildProcessError:  # The application's code in the supervisor has waited for it.
            status = None
        del _children[self.process.pid]
        self._link.close()
        self.process.release()
        self.ended.set_result("ended" if status is None else describe_exit(status))
        if not self.started.done():
            self.started.set_result(None)
        for call in self._lingering:
            _answer(call, call.stopped)
        for call in self._calls.values():
            _answer(call, call.cancellation or self._blame(call, status))
        self._calls.clear()

    def _blame(self, call: ChildCall, status: int | None) -> Failed | None:
        if len(self._calls) > 1 or self._lingering:
            return None
        crash = call.stopped or failed(f"the handler's process {self.ended.result()}")
        if status == -signal.SIGPIPE and output.discard_if_broken():
            return crash._replace(not_an_attempt_reason="lost output")
        return crash._replace(not_an_attempt_reason="terminated") if status == -signal.SIGTERM else crash

    def _time_out(self, call: ChildCall) -> None:
        self.stop(call, failed(f"{TIMED_OUT} {call.timeout_seconds:g} s")._replace(is_timeout=True))

    def _on_answer(self, answer: tuple[int, Outcome | Progress, bool]) -> None:
        number, outcome, is_too_large = answer
        if isinstance(outcome, Progress):
            if (running := self._calls.get(number)) and running.on_progress:
                running.on_progress(outcome.text)
            return
        if not number:
            self.started.set_result(outcome)
            return
        call = self._calls.pop(number)
        if call.stopped is None or isinstance(outcome, Returned):
            _answer(call, outcome)
        else:
            is_reported = outcome.is_reported or call.stopped.is_reported
            call.stopped = call.stopped._replace(detail=outcome.detail, is_reported=is_reported)
            if outcome.may_go_on:
                self._linger(call)
            else:
                _answer(call, call.stopped)
        if is_too_large:
            self.takes_calls = False
        if not (self.takes_calls or self._calls):
            self.close()

    def _linger(self, call: ChildCall) -> None:
        """Keep the call's outcome back until the process is dead, so that its retry runs alone."""
        self.takes_calls = False
        self._lingering.append(call)
        if self._calls:
            seconds = max(other.timeout_seconds or _BYSTANDER_SECONDS for other in self._calls.values())
            self._loop.call_later(seconds + _CANCEL_SECONDS, self._kill)

    def _on_link_end(self) -> None:
        self.takes_calls = False
        self._poll_in(_FIRST_POLL_SECONDS)
        self._loop.call_later(_CANCEL_SECONDS, self._kill)  # It may only have closed its descriptors.

    def _kill_unless(self, event: asyncio.Future[Outcome | None]) -> None:
        if not event.done():
            self._kill()

    def _kill_if_running(self, number: int) -> None:
        if number in self._calls:
            self._kill()

    def _kill(self) -> None:
        if not self._is_killed:
            self._is_killed, self.takes_calls = True, False
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):  # It may have no group yet.
                    kill(self.process.pid, signal.SIGKILL)
            self._poll_in(_FIRST_POLL_SECONDS)

    def _poll_in(self, seconds: float) -> None:
        if self._poll_timer:
            self._poll_timer.cancel()
        self._poll_timer = self._loop.call_later(seconds, self._poll, seconds)

    def _poll(self, waited_seconds: float) -> None:
        self._poll_timer = None
        if self.ended.done():
            return
        with contextlib.suppress(ChildProcessError):
            if not os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if self._calls or not (self.takes_calls and self.started.done()):
                    self._poll_in(min(2 * waited_seconds, _LONGEST_POLL_SECONDS))
                return
        self.reap()


def reap_all() -> None:
    """Reap each process that has exited. A container's first process is the parent of every orphan."""
    with contextlib.suppress(ChildProcessError):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child := _children.get(exited.si_pid):
                child.reap()
            else:
                os.waitpid(exited.si_pid, 0)


def _answer(call: ChildCall, outcome: Outcome | None) -> None:
    call.child = None
    if not call.answer.done():  # It is cancelled if the worker is being killed.
        call.answer.set_result(outcome)
