"""These are the asyncio client's streams. `ppmq.client.sync.streams` describes each of their methods."""

import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from ppmq.client.aio.driver import AsyncioDriver
from ppmq.client.core.deliveries import DeliveredMessage, Deliveries
from ppmq.client.core.server_streams import ServerStream
from ppmq.client.errors import Closed
from ppmq.client.times import Duration, wait_seconds

T = TypeVar("T")
BeforeStart = Callable[[], Coroutine[None, None, None]]


class Stream(Generic[T]):
    """A stream starts when it is awaited, entered or first read."""

    def __init__(
        self,
        driver: AsyncioDriver,
        server_stream: ServerStream[Any],
        wrap: Callable[[Any], T],
        before_start: BeforeStart,
    ) -> None:
        self._driver = driver
        self._server_stream = server_stream
        self._wrap = wrap
        self._before_start: BeforeStart | None = before_start
        weakref.finalize(self, driver.abandon).atexit = False

    async def get(self, timeout: Duration | None = None) -> T | None:
        if self._before_start:
            await self
        item = self._server_stream.poll() or await self._driver.run(
            self._server_stream.get(wait_seconds(timeout))
        )
        return None if item is None else self._wrap(item)

    async def close(self) -> None:
        await self._driver.run(self._server_stream.close())

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            while (item := await self.get()) is None:
                pass
        except Closed:
            raise StopAsyncIteration from None
        return item

    async def __aenter__(self) -> Self:
        if before_start := self._before_start:
            await before_start()
            self._before_start = None
        await self._driver.run(self._server_stream.start())
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._driver.run(self._server_stream.close(error))


class Message(DeliveredMessage[AsyncioDriver]):
    __slots__ = ()

    async def ack(self) -> None:
        if self._server_stream.ack(self._origin, self._fields.offset):
            self._driver.pump()

    async def nack(
        self, *, delay: Duration | None = None, reason: str | None = None, dead: bool = False
    ) -> None:
        await self._driver.run(self._server_stream.nack(self._origin, self.offset, delay, reason, dead))

    async def postpone(self, delay: Duration) -> None:
        await self._driver.run(self._server_stream.postpone(self._origin, self.offset, delay))

    async def extend(self, delay: Duration | None = None) -> float:
        return await self._driver.run(self._server_stream.extend(self._origin, self.offset, delay))


class Subscription(Stream[Message]):
    _server_stream: Deliveries

    def __init__(self, driver: AsyncioDriver, server_stream: Deliveries, before_start: BeforeStart) -> None:
        super().__init__(driver, server_stream, partial(Message, driver, server_stream), before_start)

    async def get_many(self, limit: int = 100, *, timeout: Duration | None = None) -> list[Message]:
        if self._before_start:
            await self
        return list(
            map(
                self._wrap, await self._driver.run(self._server_stream.get_many(limit, wait_seconds(timeout)))
            )
        )

    async def ack_many(self, messages: Iterable[Message]) -> None:
        self._server_stream.ack_many(list(messages))
        self._driver.pump()

    async def set_max_in_flight(self, count: int | None) -> None:
        await self._driver.run(self._server_stream.set_max_in_flight(count))

    async def flush(self) -> bool:
        return await self._driver.run(self._server_stream.flush())
