"""This is the supervisor's side of one child process."""

import asyncio
import contextlib
import os
import signal
import socket

from ppmq.client.worker import runner
from ppmq.client.worker.outcomes import Outcome, Returned, describe_exit, failed
from ppmq.protocol.errors import Error

_CANCEL_SECONDS = 1.0  # An async handler gets this long to clean up after its timeout.
_EXIT_SECONDS = 1.0

# These are the writing ends of the children's liveness pipes. A child lives for as long as any process has
# its pipe's writing end open.
_liveness_fds: set[int] = set()


def _close_liveness_fds() -> None:
    while _liveness_fds:
        os.close(_liveness_fds.pop())


os.register_at_fork(after_in_child=_close_liveness_fds)


class Child:
    """A child leads a process group, which ends with it."""

    def __init__(self, function: runner.Function, is_async: bool) -> None:
        self._is_async = is_async
        self._calls: dict[int, asyncio.Future[Outcome | None]] = {}
        self._last_number = 0
        self._overdue: dict[int, Outcome] = {}  # These are the calls for which the child was killed.
        self.is_alive = True
        try:
            self._fork(function)
        except OSError as error:
            raise Error(f"cannot start a process for the handler: {error.strerror}") from None
        self._streams = asyncio.create_task(asyncio.open_unix_connection(sock=self._ipc_socket))
        self.ended = asyncio.create_task(self._watch())

    async def call(self, argument: object, timeout_seconds: float | None) -> Outcome | None:
        """Run one call. Return None if the process ended and another call may have been the cause."""
        number = self._last_number = self._last_number + 1
        answer: asyncio.Future[Outcome | None] = asyncio.get_running_loop().create_future()
        self._calls[number] = answer
        _, writer = await asyncio.shield(self._streams)
        writer.write(runner.packed(number, argument))
        await asyncio.wait([answer], timeout=timeout_seconds)
        if answer.done():
            return answer.result()
        timeout = failed(f"timed out after {timeout_seconds:g} s")
        if self._is_async:
            writer.write(runner.packed(number, runner.CANCEL))
            await asyncio.wait([answer], timeout=_CANCEL_SECONDS)
        if answer.done():
            outcome = answer.result()
            return outcome if outcome is None or isinstance(outcome, Returned) else timeout
        self._overdue[number] = timeout
        self._kill()
        return await asyncio.shield(answer)

    async def close(self) -> None:
        """End the child. An idle one first gets a moment to exit by itself."""
        if self.is_alive and not self._calls:
            self._ipc_socket.shutdown(socket.SHUT_WR)
            await asyncio.wait([self.ended], timeout=_EXIT_SECONDS)
        self._kill()
        await self.ended

    def _fork(self, function: runner.Function) -> None:
        self._ipc_socket, child_socket = socket.socketpair()
        child_liveness_fd, self._liveness_fd = os.pipe()
        _liveness_fds.add(self._liveness_fd)
        runner.flush_output()
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, runner.STOP_SIGNALS)
        try:
            self._pid = os.fork()
            if not self._pid:
                runner.serve(function, self._is_async, child_socket, child_liveness_fd)
            self._pidfd = os.pidfd_open(self._pid)
        except OSError:
            self._ipc_socket.close()
            self._close_liveness_fd()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            child_socket.close()
            os.close(child_liveness_fd)

    async def _watch(self) -> None:
        loop, exited = asyncio.get_running_loop(), asyncio.Event()
        reader, writer = await self._streams

        def on_exit() -> None:
            loop.remove_reader(self._pidfd)
            exited.set()
            if not writer.is_closing():
                # A process that the child forked may still hold the other end.
                self._ipc_socket.shutdown(socket.SHUT_RD)

        loop.add_reader(self._pidfd, on_exit)
        while answer := await runner.read_packed(reader):
            self._calls.pop(answer[0]).set_result(answer[1])
        self._kill()
        await exited.wait()
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        writer.transport.abort()
        os.close(self._pidfd)
        self._close_liveness_fd()
        crash = None if self._overdue else failed(f"the handler's process {describe_exit(status)}")
        for number, call in self._calls.items():
            call.set_result(self._overdue.get(number, crash) if len(self._calls) == 1 else None)

    def _kill(self) -> None:
        """Kill the child and its group. This happens before it is reaped, while its pid cannot be reused."""
        if self.is_alive:
            self.is_alive = False
            os.kill(self._pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError, PermissionError):  # It may have no group yet.
                os.killpg(self._pid, signal.SIGKILL)

    def _close_liveness_fd(self) -> None:
        _liveness_fds.remove(self._liveness_fd)
        os.close(self._liveness_fd)
