"""`ppmq.connect` returns the blocking client."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from types import TracebackType
from typing import Any, Self, Unpack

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
from ppmq.client.sync.driver import ThreadDriver
from ppmq.client.sync.streams import Stream, Subscription
from ppmq.client.times import Duration, wait_seconds
from ppmq.protocol.errors import Code, Error, Refused

Check = Callable[[str], bool | None]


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
    """Return a client, which connects on first use.

    Calls wait `timeout` for the daemon, or for ever if None.
    """
    return Client(
        find_endpoint(address, config=config, user=user, password=password, ca=ca, cert=cert), timeout
    )


class Client:
    """Threads may share a client. A forked child may go on using it, and gets a connection of its own."""

    def __init__(self, endpoint: Endpoint, timeout: Duration | None) -> None:
        self.endpoint = endpoint
        self._channel = Channel(endpoint, wait_seconds(timeout))
        self._driver = ThreadDriver(self._channel)
        self._stream_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()
        self._groups: dict[str, TransactionChecks[Check]] = {}
        self._running: set[str] = set()
        weakref.finalize(self, self._driver.abandon).atexit = False

    def publish(self, topic: str, payload: Payload, **options: Unpack[FrameOptions]) -> Published:
        """Publish a message, and return once it is on disk."""
        return commands.published(self._driver.call(commands.publish_frame(topic, payload, options)))

    def publish_many(
        self,
        topic: str,
        messages: Iterable[Payload | Outgoing],
        *,
        wait_for_room: bool = False,
        **options: Unpack[FrameOptions],
    ) -> int:
        """Publish in order, and return the count once all are on disk. `options` apply to bare payloads.

        A failure raises `Incomplete`, which says how many were stored. If the iterable raises, all messages
        before that are stored first.
        """
        of_messages, fields = split_options(options)
        driver, batches = self._driver, Batches(self._channel, topic, fields, wait_for_room)
        source = Source(messages, of_messages)
        try:
            for run in source:
                with driver.lock:
                    if batches.add(run):
                        driver.run(batches.make_room())
            driver.run(batches.finish())
        except Error as error:
            raise batches.incomplete(error) from error
        finally:
            with driver.lock:
                batches.stop()
        return source.result(batches.stored)

    def subscribe(
        self, topic: str | None, subscriber: str, *, max_in_flight: int | None = None
    ) -> Subscription:
        """Receive a subscriber's messages on a new connection.

        With topic None, they come from all its topics.
        """
        self._confirm_acks()
        driver = self._new_driver()
        return Subscription(driver, Deliveries(driver.channel, topic, subscriber, max_in_flight))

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
        """Follow a topic or a filter live. What is missed in a break is fetched, or reported by a `Lost`."""
        driver = self._new_driver()
        server_stream = Watching(
            driver.channel, WatchOptions(topic, route, retained, delta, presence, info), since
        )
        return Stream(driver, server_stream, lambda event: event)

    def history(
        self,
        topic: str,
        *,
        route: str = "#",
        since: Since | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> Stream[LoggedMessage]:
        """Iterate over the topic's history, from the oldest message or from the one after `since`.

        With `reverse` it runs backwards, from the newest message or from the one before `since`.
        """
        driver = self._new_driver()
        server_stream = History(driver.channel, topic, since, limit, reverse, route)
        return Stream(driver, server_stream, lambda message: message)

    def position(self, topic: str) -> Position:
        """Return the position at which the topic's log ends now."""
        return self._driver.run(commands.position(self._channel, topic))

    def forget(self, topic: str) -> None:
        """Remove the topic's history."""
        self.request("FORGET", topic=topic)

    def presence(self, topic: str) -> list[Identity]:
        """Return the clients that watch the topic."""
        return self._driver.run(commands.presence(self._channel, topic))

    def control(self, payload: str, *, node: str | None = None) -> None:
        """Send a text to those who watch `$control` now."""
        self.request("CONTROL", payload=payload, node=node)

    def watch_drops(self) -> Stream[Drop]:
        """Follow the messages that any queue gives up from now on."""
        driver = self._new_driver()
        return Stream(driver, Drops(driver.channel), lambda drop: drop)

    def queue(self, name: str, **options: Any) -> "Queue":
        """Declare a topic and a subscriber that share one name, and return their queue."""
        self.declare(name, name, **options)
        return Queue(self, name)

    def transaction(
        self, *, check: Check | None = None, group: str | None = None, timeout: Duration | None = None
    ) -> "Transaction":
        """Return a transaction for a `with` block.

        If it is still undecided after `timeout`, the daemon asks the group's `check`.
        """
        if check:
            group = group or group_of(check)
            self.answer_checks(check, group=group)
        return Transaction(self._driver, Prepared(self._channel, self._running, group, timeout))

    def answer_checks(self, check: Check, *, group: str | None = None) -> None:
        """Let `check(id)` say whether an undecided transaction went through, or None if it cannot tell yet.

        It runs on a thread of its own. Call this at start-up, to decide what a crashed run left behind.
        """
        if inspect.iscoroutinefunction(check):
            raise Refused(Code.INVALID, "this client cannot await a check; use ppmq.aio, or a plain function")
        group = group or group_of(check)
        if (known := self._groups.get(group)) and not known.channel.closed:
            known.check = check
            return
        driver = self._new_driver()
        checks = self._groups[group] = TransactionChecks(driver.channel, group, self._running, check)
        undecided = Stream(driver, checks, str)
        threading.Thread(
            target=self._answer, args=(undecided, checks), name="ppmq-check", daemon=True
        ).start()

    def stats(self) -> dict[str, Any]:
        self._confirm_acks()
        return self.request("STATS")

    def declare(self, topic: str | None = None, subscriber: str | None = None, **options: Any) -> None:
        """Make a topic, a subscriber, or both with a binding.

        `options` are config keys, as `max_attempts=5`.
        """
        self._driver.run(commands.declare(self._channel, topic, subscriber, options))

    def delete(self, topic: str | None = None, subscriber: str | None = None) -> None:
        """Remove a topic, a subscriber, or with both names one queue, with all that it holds."""
        self.request("DELETE", topic=topic, subscriber=subscriber)

    def schedule(
        self, name: str, cron: str, topic: str, payload: str = "", **options: Unpack[ScheduleOptions]
    ) -> datetime:
        """Have the daemon publish at each tick of a cron expression, and return the time of the next tick.

        The schedule lasts over restarts. Making the same one again neither repeats nor skips a tick.
        """
        return self._driver.run(commands.schedule(self._channel, name, cron, topic, payload, options))

    def unschedule(self, name: str) -> None:
        self.request("DELETE", schedule=name)

    def bind(self, topic: str, subscriber: str, route: str = "#") -> None:
        self.request("BIND", topic=topic, subscriber=subscriber, route=route)

    def unbind(self, topic: str, subscriber: str, route: str | None = None) -> None:
        """Remove one route, or all. The backlog stays."""
        self.request("UNBIND", topic=topic, subscriber=subscriber, route=route)

    def peek(
        self, topic: str, subscriber: str, *, keys: Iterable[str | int] | None = None, limit: int = 100
    ) -> list[StoredMessage]:
        """List a queue's waiting and delayed messages. `keys` selects them by key or by offset."""
        self._confirm_acks()
        return self._driver.run(commands.listing(self._channel, "PEEK", topic, subscriber, keys, limit))

    def dead(
        self, topic: str, subscriber: str, *, keys: Iterable[str | int] | None = None, limit: int = 100
    ) -> list[StoredMessage]:
        return self._driver.run(commands.listing(self._channel, "DEAD", topic, subscriber, keys, limit))

    def redrive(
        self,
        topic: str,
        subscriber: str,
        *,
        keys: Iterable[str | int] | None = None,
        limit: int | None = None,
    ) -> int:
        """Requeue dead messages, and return how many."""
        return self._driver.run(
            commands.change_messages(self._channel, "REDRIVE", topic, subscriber, keys, limit=limit)
        )

    def purge(
        self,
        topic: str,
        subscriber: str,
        *,
        keys: Iterable[str | int] | None = None,
        limit: int | None = None,
        dead: bool = False,
    ) -> int:
        """Drop waiting and delayed messages, or dead ones, and return how many."""
        self._confirm_acks()
        return self._driver.run(
            commands.change_messages(self._channel, "PURGE", topic, subscriber, keys, limit=limit, dead=dead)
        )

    def request(self, command: str | None, /, **fields: Any) -> dict[str, Any]:
        """Send any frame of the protocol, and return its reply. It is resent only if that can do no harm."""
        return self._driver.run(commands.request(self._channel, command, **fields))

    def close(self) -> None:
        """Close the client, with its subscriptions and watchers."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        for driver in self._drivers():
            if server_stream := server_stream_of(driver.channel):
                driver.run(server_stream.close(error))
        with self._driver.lock:
            self._channel.close()
            self._driver.pump()

    def _new_driver(self) -> ThreadDriver:
        with self._driver.lock:
            if self._channel.closed:
                raise Closed("the client is closed")
            driver = ThreadDriver(Channel(self.endpoint, self._channel.timeout))
            self._stream_drivers.add(driver)
            return driver

    def _drivers(self) -> list[ThreadDriver]:
        with self._driver.lock:
            return list(self._stream_drivers)

    def _confirm_acks(self) -> None:
        """Wait for this client's acks, which travel on other connections, so that the next call sees them."""
        for driver in self._drivers():
            if server_stream := server_stream_of(driver.channel):
                with contextlib.suppress(Error):
                    driver.run(server_stream.confirm_acks())

    def _answer(self, undecided: Iterator[str], checks: TransactionChecks[Check]) -> None:
        try:
            for transaction in undecided:
                try:
                    verdict = checks.check(transaction)
                except Exception:
                    log.exception("the check of transaction %r failed", transaction)
                else:
                    self._driver.run(decide(self._channel, transaction, verdict))
        except Error as error:
            log.warning("no longer answering checks: %s", error)


def read_raw(client: Client, topic: str, since: Position, limit: int, *, runs: bool = False) -> bytes:
    """Return the reply to a READ undecoded, for a bulk reader with a decoder of its own. It is not public."""
    return client._driver.run(commands.read_raw(client._channel, topic, since, limit, runs))


class Transaction:
    """A transaction's messages appear together when its block ends normally, and never if it raises."""

    def __init__(self, driver: ThreadDriver, prepared: Prepared) -> None:
        self.id = prepared.id
        self._driver = driver
        self._prepared = prepared

    def publish(self, topic: str, payload: Payload, **options: Unpack[Options]) -> None:
        """Prepare a message, and return once it is on disk with its room reserved. Nobody sees it yet."""
        self._driver.run(self._prepared.publish(topic, Outgoing(payload, **options)))

    def __enter__(self) -> Self:
        self._prepared.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._driver.run(self._prepared.end(went_well=error is None))


class Queue:
    """A named queue is a topic and a subscriber that share one name."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client

    def publish(self, payload: Payload, **options: Unpack[FrameOptions]) -> Published:
        return self._client.publish(self.name, payload, **options)

    def publish_many(
        self,
        messages: Iterable[Payload | Outgoing],
        *,
        wait_for_room: bool = False,
        **options: Unpack[FrameOptions],
    ) -> int:
        return self._client.publish_many(self.name, messages, wait_for_room=wait_for_room, **options)

    def subscribe(self, *, max_in_flight: int | None = None) -> Subscription:
        return self._client.subscribe(self.name, self.name, max_in_flight=max_in_flight)

    def stats(self) -> dict[str, Any]:
        """Return this queue's counters."""
        return commands.queue_stats(self._client.stats(), self.name)
