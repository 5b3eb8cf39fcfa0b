"""`ppmq.aio.connect` returns the asyncio client. `ppmq.Client` describes each of its methods."""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable
from datetime import datetime
from types import TracebackType
from typing import Any, Self, Unpack

from ppmq.client.aio.driver import AsyncioDriver
from ppmq.client.aio.streams import Stream, Subscription
from ppmq.client.core import commands
from ppmq.client.core.batches import Batches, Source
from ppmq.client.core.channel import Channel, log
from ppmq.client.core.deliveries import Deliveries
from ppmq.client.core.history import History
from ppmq.client.core.server_streams import Drop, Drops, server_stream_of
from ppmq.client.core.transactions import Prepared, TransactionChecks, decide, group_of
from ppmq.client.core.watching import Watching, WatchOptions
from ppmq.client.endpoint import Endpoint, StrPath, find_endpoint
from ppmq.client.errors import Closed
from ppmq.client.events import Event, LoggedMessage, Position, Since
from ppmq.client.messages import (
    FrameOptions,
    Identity,
    Options,
    Outgoing,
    Payload,
    Published,
    ScheduleOptions,
    StoredMessage,
    split_options,
)
from ppmq.client.times import Duration, wait_seconds
from ppmq.protocol.errors import Error

Check = Callable[[str], Awaitable[bool | None] | bool | None]
Messages = Iterable[Payload | Outgoing] | AsyncIterable[Payload | Outgoing]


def connect(
    address: StrPath | Endpoint | None = None,
    *,
    config: StrPath | None = None,
    user: str | None = None,
    password: str | None = None,
    ca: StrPath | None = None,
    cert: StrPath | None = None,
    timeout: Duration | None = 30.0,
) -> "Client":
    """Return a client. Await it, or use it in `async with`."""
    return Client(
        find_endpoint(address, config=config, user=user, password=password, ca=ca, cert=cert), timeout
    )


class Client:
    """The tasks of one event loop may share a client."""

    def __init__(self, endpoint: Endpoint, timeout: Duration | None) -> None:
        self.endpoint = endpoint
        self._channel = Channel(endpoint, wait_seconds(timeout))
        self._driver = AsyncioDriver(self._channel)
        self._stream_drivers: weakref.WeakSet[AsyncioDriver] = weakref.WeakSet()
        self._groups: dict[str, tuple[TransactionChecks[Check], asyncio.Task[None]]] = {}
        self._running: set[str] = set()
        weakref.finalize(self, self._driver.abandon).atexit = False

    async def publish(self, topic: str, payload: Payload, **options: Unpack[FrameOptions]) -> Published:
        return await self._driver.run(commands.publish(self._channel, topic, payload, options))

    async def publish_many(
        self, topic: str, messages: Messages, *, wait_for_room: bool = False, **options: Unpack[FrameOptions]
    ) -> int:
        of_messages, fields = split_options(options)
        driver, batches = self._driver, Batches(self._channel, topic, fields, wait_for_room)
        source = Source(messages, of_messages)
        try:
            async for run in source:
                if batches.add(run):
                    await driver.run(batches.make_room())
            await driver.run(batches.finish())
        except Error as error:
            raise batches.incomplete(error) from error
        finally:
            batches.stop()
        return source.result(batches.stored)

    def subscribe(
        self, topic: str | None, subscriber: str, *, max_in_flight: int | None = None
    ) -> Subscription:
        driver = self._new_driver()
        return Subscription(
            driver, Deliveries(driver.channel, topic, subscriber, max_in_flight), self._before_start
        )

    def watch(
        self,
        topic: str,
        *,
        route: str = "#",
        since: Since | None = None,
        retained: bool = False,
        delta: bool = False,
        presence: bool = False,
        info: object = None,
    ) -> Stream[Event]:
        driver = self._new_driver()
        server_stream = Watching(
            driver.channel, WatchOptions(topic, route, retained, delta, presence, info), since
        )
        return Stream(driver, server_stream, lambda event: event, self._before_start)

    def history(
        self,
        topic: str,
        *,
        route: str = "#",
        since: Since | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> Stream[LoggedMessage]:
        driver = self._new_driver()
        server_stream = History(driver.channel, topic, since, limit, reverse, route)
        return Stream(driver, server_stream, lambda message: message, self._before_start)

    async def position(self, topic: str) -> Position:
        return await self._driver.run(commands.position(self._channel, topic))

    async def forget(self, topic: str) -> None:
        await self.request("FORGET", topic=topic)

    async def presence(self, topic: str) -> list[Identity]:
        return await self._driver.run(commands.presence(self._channel, topic))

    async def control(self, payload: str, *, node: str | None = None) -> None:
        await self.request("CONTROL", payload=payload, node=node)

    def watch_drops(self) -> Stream[Drop]:
        driver = self._new_driver()
        return Stream(driver, Drops(driver.channel), lambda drop: drop, self._before_start)

    async def queue(self, name: str, **options: Any) -> "Queue":
        await self.declare(name, name, **options)
        return Queue(self, name)

    def transaction(
        self, *, check: Check | None = None, group: str | None = None, timeout: Duration | None = None
    ) -> "Transaction":
        group = group or (group_of(check) if check else None)
        return Transaction(self, Prepared(self._channel, self._running, group, timeout), check, group)

    async def answer_checks(self, check: Check, *, group: str | None = None) -> None:
        """`check` runs on the event loop, and may be a coroutine function."""
        group = group or group_of(check)
        if (known := self._groups.get(group)) and not known[1].done() and not known[0].channel.closed:
            known[0].check = check
            return
        driver = self._new_driver()
        checks = TransactionChecks(driver.channel, group, self._running, check)
        undecided = Stream(driver, checks, str, self._before_start)
        self._groups[group] = (
            checks,
            asyncio.create_task(self._answer(undecided, checks), name="ppmq-check"),
        )
        await undecided

    async def stats(self) -> dict[str, Any]:
        await self._confirm_acks()
        return await self.request("STATS")

    async def declare(self, topic: str | None = None, subscriber: str | None = None, **options: Any) -> None:
        await self._driver.run(commands.declare(self._channel, topic, subscriber, options))

    async def delete(self, topic: str | None = None, subscriber: str | None = None) -> None:
        await self.request("DELETE", topic=topic, subscriber=subscriber)

    async def schedule(
        self, name: str, cron: str, topic: str, payload: str = "", **options: Unpack[ScheduleOptions]
    ) -> datetime:
        return await self._driver.run(commands.schedule(self._channel, name, cron, topic, payload, options))

    async def unschedule(self, name: str) -> None:
        await self.request("DELETE", schedule=name)

    async def bind(self, topic: str, subscriber: str, route: str = "#") -> None:
        await self.request("BIND", topic=topic, subscriber=subscriber, route=route)

    async def unbind(self, topic: str, subscriber: str, route: str | None = None) -> None:
        await self.request("UNBIND", topic=topic, subscriber=subscriber, route=route)

    async def peek(
        self, topic: str, subscriber: str, *, keys: Iterable[str | int] | None = None, limit: int = 100
    ) -> list[StoredMessage]:
        await self._confirm_acks()
        return await self._driver.run(commands.listing(self._channel, "PEEK", topic, subscriber, keys, limit))

    async def dead(
        self, topic: str, subscriber: str, *, keys: Iterable[str | int] | None = None, limit: int = 100
    ) -> list[StoredMessage]:
        return await self._driver.run(commands.listing(self._channel, "DEAD", topic, subscriber, keys, limit))

    async def redrive(
        self,
        topic: str,
        subscriber: str,
        *,
        keys: Iterable[str | int] | None = None,
        limit: int | None = None,
    ) -> int:
        return await self._driver.run(
            commands.change_messages(self._channel, "REDRIVE", topic, subscriber, keys, limit=limit)
        )

    async def purge(
        self,
        topic: str,
        subscriber: str,
        *,
        keys: Iterable[str | int] | None = None,
        limit: int | None = None,
        dead: bool = False,
    ) -> int:
        await self._confirm_acks()
        steps = commands.change_messages(
            self._channel, "PURGE", topic, subscriber, keys, limit=limit, dead=dead
        )
        return await self._driver.run(steps)

    async def request(self, command: str | None, /, **fields: Any) -> dict[str, Any]:
        return await self._driver.run(commands.request(self._channel, command, **fields))

    async def close(self) -> None:
        await self.__aexit__(None, None, None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            for driver in list(self._stream_drivers):
                if server_stream := server_stream_of(driver.channel):
                    await driver.run(server_stream.close(error))
        finally:
            self._channel.close()
            self._driver.pump()

    def _new_driver(self) -> AsyncioDriver:
        driver = AsyncioDriver(Channel(self.endpoint, self._channel.timeout))
        self._stream_drivers.add(driver)
        return driver

    async def _before_start(self) -> None:
        if self._channel.closed:
            raise Closed("the client is closed")
        await self._confirm_acks()

    async def _confirm_acks(self) -> None:
        for driver in list(self._stream_drivers):
            if server_stream := server_stream_of(driver.channel):
                with contextlib.suppress(Error):
                    await driver.run(server_stream.confirm_acks())

    async def _answer(self, undecided: Stream[str], checks: TransactionChecks[Check]) -> None:
        try:
            async for transaction in undecided:
                try:
                    answer = checks.check(transaction)
                    verdict = await answer if inspect.isawaitable(answer) else answer
                except Exception:
                    log.exception("the check of transaction %r failed", transaction)
                else:
                    await self._driver.run(decide(self._channel, transaction, verdict))
        except Error as error:
            log.warning("no longer answering checks: %s", error)


class Transaction:
    def __init__(self, client: Client, prepared: Prepared, check: Check | None, group: str | None) -> None:
        self.id = prepared.id
        self._client = client
        self._prepared = prepared
        self._check = check
        self._group = group

    async def publish(self, topic: str, payload: Payload, **options: Unpack[Options]) -> None:
        await self._client._driver.run(self._prepared.publish(topic, Outgoing(payload, **options)))

    async def __aenter__(self) -> Self:
        if self._check:
            await self._client.answer_checks(self._check, group=self._group)
        self._prepared.begin()
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._client._driver.run(self._prepared.end(went_well=error is None))


class Queue:
    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client

    async def publish(self, payload: Payload, **options: Unpack[FrameOptions]) -> Published:
        return await self._client.publish(self.name, payload, **options)

    async def publish_many(
        self, messages: Messages, *, wait_for_room: bool = False, **options: Unpack[FrameOptions]
    ) -> int:
        return await self._client.publish_many(self.name, messages, wait_for_room=wait_for_room, **options)

    def subscribe(self, *, max_in_flight: int | None = None) -> Subscription:
        return self._client.subscribe(self.name, self.name, max_in_flight=max_in_flight)

    async def stats(self) -> dict[str, Any]:
        return commands.queue_stats(await self._client.stats(), self.name)
