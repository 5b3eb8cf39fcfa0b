"""A child process's side: it calls one function with what it is sent, and answers how that ended."""

import asyncio
import contextlib
import fcntl
import inspect
import os
import pickle
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ppmq.client.worker.outcomes import Outcome, Returned, raised

Function = Callable[[Any], object]

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
CANCEL = None  # in place of an argument
_LENGTH = struct.Struct("Q")


def packed(number: int, value: object) -> bytes:
    body = pickle.dumps((number, value))
    return _LENGTH.pack(len(body)) + body


async def read_packed(reader: asyncio.StreamReader) -> tuple[int, Any] | None:
    try:
        (size_bytes,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        number, value = pickle.loads(await reader.readexactly(size_bytes))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
    return number, value


class Continuation(NamedTuple):
    """A function's way to go on with `step(result)`, after awaiting the result if it needs that.

    So a plain handler runs outside any event loop, as Django's ORM and `asyncio.run` demand.
    """

    result: object
    step: Callable[[object], object]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # absent, broken or closed
            stream.flush()


def serve(function: Function, is_async: bool, ipc_socket: socket.socket, liveness_fd: int) -> NoReturn:
    """Call this straight after the fork, with the stop signals blocked."""
    status = 1
    try:
        _leave_signals_to_supervisor()
        _die_with_supervisor(liveness_fd)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        if is_async:
            asyncio.run(_serve_concurrently(function, ipc_socket))
        else:
            _serve_sequentially(function, ipc_socket)
        status = 0
    except BaseException as error:
        traceback.print_tb(error.__traceback__)
    finally:
        flush_output()
        os._exit(status)


def _leave_signals_to_supervisor() -> None:
    """systemd signals all of a service's processes. SIG_IGN would pass on to the handler's own children."""

    def set_all(action: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, action)

    signal.set_wakeup_fd(-1)
    set_all(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: set_all(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _die_with_supervisor(liveness_fd: int) -> None:
    """When the pipe's other end closes, the kernel kills this group, with all that the handler started."""
    os.setsid()
    fcntl.fcntl(liveness_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(liveness_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(liveness_fd, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(liveness_fd)
    if closed.poll(0):
        os._exit(1)


def _serve_sequentially(function: Function, ipc_socket: socket.socket) -> None:
    requests, loop, pid = ipc_socket.makefile("rb"), asyncio.Runner(), os.getpid()
    while requests.read(_LENGTH.size):
        number, argument = pickle.load(requests)
        outcome: Outcome
        try:
            outcome = Returned(_finished(function(argument), loop))
        except BaseException as error:
            _end_if_forked(pid, error)
            outcome = raised(error)
        _end_if_forked(pid, SystemExit())
        flush_output()
        ipc_socket.sendall(packed(number, outcome))


async def _serve_concurrently(function: Function, ipc_socket: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=ipc_socket)
    tasks: dict[int, asyncio.Task[None]] = {}
    pid = os.getpid()

    async def call(number: int, argument: object) -> None:
        outcome: Outcome
        try:
            outcome = Returned(await _awaited(function(argument)))
        except BaseException as error:
            _end_if_forked(pid, error)
            outcome = raised(error)
        _end_if_forked(pid, SystemExit())
        del tasks[number]
        flush_output()
        writer.write(packed(number, outcome))

    while request := await read_packed(reader):
        number, argument = request
        if argument is not CANCEL:
            tasks[number] = asyncio.create_task(call(number, argument))
        elif task := tasks.get(number):
            asyncio.get_running_loop().call_soon(task.cancel)  # after its first step, so that it answers


def _end_if_forked(pid: int, ending: BaseException) -> None:
    """A process that the handler forked must not answer for the job, nor take the next one."""
    if os.getpid() != pid:
        status = ending.code if isinstance(ending, SystemExit) else 1
        if not isinstance(ending, SystemExit):
            traceback.print_tb(ending.__traceback__)
        flush_output()
        os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))


def _finished(result: object, loop: asyncio.Runner) -> object:
    """A plain decorator may hide an async function, whose work must not be acknowledged undone."""
    while isinstance(result, Continuation):
        result = result.step(_finished(result.result, loop))
    return loop.run(_awaited(result)) if inspect.isawaitable(result) else result


async def _awaited(result: object) -> object:
    while isinstance(result, Continuation):
        result = result.step(await _awaited(result.result))
    return await result if inspect.isawaitable(result) else result
