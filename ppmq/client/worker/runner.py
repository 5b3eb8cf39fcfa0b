"""This is a child process's side. It calls one function with what it is sent, and reports each outcome."""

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
CANCEL = None  # This is sent in place of an argument to cancel a call.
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
    """A function returns this to go on with `step(result)`, once the result is awaited if it needs that.

    This lets a plain handler run outside any event loop, as Django's ORM and `asyncio.run` demand.
    """

    result: object
    step: Callable[[object], object]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The stream may be absent, broken or closed.
        with contextlib.suppress(AttributeError, OSError, ValueError):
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
    """Ignore the stop signals, which systemd sends to all of a service's processes.

    An empty handler does that, because the handler's own children would inherit SIG_IGN.
    """

    def set_all(action: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, action)

    signal.set_wakeup_fd(-1)
    set_all(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: set_all(signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _die_with_supervisor(liveness_fd: int) -> None:
    """Have the kernel kill this whole process group when the pipe's other end closes."""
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
            # The task is cancelled only after its first step, so that it still sends an outcome.
            asyncio.get_running_loop().call_soon(task.cancel)


def _end_if_forked(pid: int, ending: BaseException) -> None:
    """Exit if the handler forked this process, which must neither answer for the job nor take the next."""
    if os.getpid() != pid:
        status = ending.code if isinstance(ending, SystemExit) else 1
        if not isinstance(ending, SystemExit):
            traceback.print_tb(ending.__traceback__)
        flush_output()
        os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))


def _finished(result: object, loop: asyncio.Runner) -> object:
    """Run the result to its end. A plain decorator may hide an async function, whose work is not done yet."""
    while isinstance(result, Continuation):
        result = result.step(_finished(result.result, loop))
    return loop.run(_awaited(result)) if inspect.isawaitable(result) else result


async def _awaited(result: object) -> object:
    while isinstance(result, Continuation):
        result = result.step(await _awaited(result.result))
    return await result if inspect.isawaitable(result) else result
