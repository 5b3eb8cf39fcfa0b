"""This driver runs a channel with an asyncio transport."""

import asyncio
import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from time import monotonic
from typing import TypeVar, cast

from ppmq.client.core.channel import Channel, Steps, Wait
from ppmq.client.core.forks import after_fork, notice_fork
from ppmq.client.sockets import keep_alive
from ppmq.protocol.errors import Error

T = TypeVar("T")


class AsyncioDriver:
    """A driver belongs to one event loop. Once that loop has closed, the next one gets a new connection."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._reset()
        _drivers.add(self)

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[None] | None = None
        self._transport: asyncio.Transport | None = None
        self._may_write = True
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    async def run(self, steps: Steps[T]) -> T:
        self._adopt_loop()
        try:
            while True:
                await self._wait(next(steps))
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            steps.close()
            self.pump()

    def pump(self) -> None:
        """Act on what was just done to the channel."""
        channel, loop = self.channel, self._loop
        if loop is None or loop.is_closed():
            return
        due = channel.tick()
        if due is not None and (self._timer is None or due < self._timer_due):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = loop.call_later(due - monotonic(), self._on_timer), due
        if channel.closed:
            if self._task:
                self._task.cancel()
        elif self._task is None:
            if channel.wants_connection():
                self._task = loop.create_task(self._serve(), name="ppmq")
        elif (transport := self._transport) and not transport.is_closing():
            if self._may_write and (output := channel.take_output()):
                transport.write(output)
            if channel.wants_input() != transport.is_reading():
                (transport.pause_reading if transport.is_reading() else transport.resume_reading)()
        for waiter, until in self._waiters.items():
            if until():
                _wake(waiter)

    def abandon(self) -> None:
        """Have the channel closed soon. A finalizer may call this on any thread."""
        self.channel.abandoned = True
        if self._loop:
            with contextlib.suppress(RuntimeError):  # It is raised if the loop has closed.
                self._loop.call_soon_threadsafe(self.pump)

    def _adopt_loop(self) -> None:
        notice_fork()
        loop = asyncio.get_running_loop()
        if self._loop is not loop:
            if self._loop and not self._loop.is_closed():
                raise Error("this client belongs to another event loop; connect once in each")
            self._reset()
            self._loop = loop

    def _on_timer(self) -> None:
        self._timer = None
        self.pump()

    async def _wait(self, wait: Wait) -> None:
        self.pump()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait.seconds):
                while not wait.until():  # Another task may have taken what this one was woken for.
                    waiter = asyncio.get_running_loop().create_future()
                    if wait.call:  # Thousands of calls may be waiting, which is too many to poll.
                        wait.call.on_done = functools.partial(_wake, waiter)
                    else:
                        self._waiters[waiter] = wait.until
                    try:
                        await waiter
                    finally:
                        self._waiters.pop(waiter, None)

    async def _serve(self) -> None:
        channel = self.channel
        try:
            while channel.wants_connection():
                channel.lost(await self._run_connection())
                self.pump()
                await asyncio.sleep(channel.next_backoff())
        except asyncio.CancelledError:
            channel.lost(None)  # The channel was closed, or the loop is shutting down.
            raise
        finally:
            self._task = None

    async def _run_connection(self) -> Exception | None:
        loop, endpoint = asyncio.get_running_loop(), self.channel.endpoint
        ended: asyncio.Future[Exception | None] = loop.create_future()
        protocol = _Connection(self, ended)
        try:
            async with asyncio.timeout(self.channel.dial_seconds):
                if remote := endpoint.host_and_port():
                    transport, _ = await loop.create_connection(
                        lambda: protocol, *remote, ssl=endpoint.tls_context()
                    )
                    keep_alive(transport.get_extra_info("socket"))
                else:
                    await loop.create_unix_connection(lambda: protocol, endpoint.address)
            return await ended
        except (OSError, Error) as error:
            return error
        finally:
            if self._transport:
                self._transport.abort()
            self._transport = None

    def reset_after_fork(self) -> None:
        """Drop the parent's socket. Closing the transport would take it out of the parent's epoll too."""
        if self._transport and not self._transport.is_closing():
            with open(os.devnull) as nothing:
                os.dup2(
                    nothing.fileno(), self._transport.get_extra_info("socket").fileno(), inheritable=False
                )
        _inherited.append((self._task, self._transport))
        self._reset()
        self.channel.reset_after_fork()


def _wake(waiter: asyncio.Future[None], _: object = None) -> None:
    if not waiter.done():
        waiter.set_result(None)


class _Connection(asyncio.Protocol):
    """Each connection gets its own, so that late events of an old one cannot reach its successor."""

    def __init__(self, driver: AsyncioDriver, ended: asyncio.Future[Exception | None]) -> None:
        self._driver = driver
        self._ended = ended

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._driver._transport, self._driver._may_write = cast(asyncio.Transport, transport), True
        self._driver.channel.hang_up = self._driver._transport.abort
        self._driver.channel.opened()
        self._driver.pump()

    def data_received(self, data: bytes) -> None:
        if self._ended.done():
            return
        try:
            self._driver.channel.received(data)
        except (OSError, Error) as error:
            self._ended.set_result(error)
        self._driver.pump()

    def pause_writing(self) -> None:
        self._driver._may_write = False

    def resume_writing(self) -> None:
        self._driver._may_write = True
        self._driver.pump()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(exc)


_drivers: weakref.WeakSet[AsyncioDriver] = weakref.WeakSet()
# A forked child keeps its parent's tasks and transports here, so that their finalizers never run.
_inherited: list[object] = []


def _after_fork() -> None:
    for driver in _drivers:
        driver.reset_after_fork()


after_fork(_after_fork)
