"""What the blocking client iterates: subscriptions with their messages, and watchers."""

import atexit
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from ppmq.client.core.deliveries import DeliveredMessage, Deliveries
from ppmq.client.core.server_streams import ServerStream, server_stream_of
from ppmq.client.errors import Closed
from ppmq.client.messages import Duration, wait_seconds
from ppmq.client.sync.driver import ThreadDriver

T = TypeVar("T")

# A link's thread keeps it here for as long as it is open, even if the program has dropped its stream.
_open_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for driver in list(_open_drivers):
        if server_stream := server_stream_of(driver.channel):
            driver.run(server_stream.close(getattr(sys, "last_value", None)))


class Stream(Generic[T]):
    """Iterating waits for each next item, through any restart of the daemon, and ends when this is closed."""

    def __init__(
        self, driver: ThreadDriver, server_stream: ServerStream[Any], wrap: Callable[[Any], T]
    ) -> None:
        self._driver = driver
        self._server_stream = server_stream
        self._wrap = wrap
        weakref.finalize(self, driver.abandon).atexit = False
        _open_drivers.add(driver)
        driver.run(server_stream.start())

    def get(self, timeout: Duration | None = None) -> T | None:
        """The next item, or None after `timeout`."""
        with self._driver.lock:
            item = self._server_stream.poll() or self._driver.run(
                self._server_stream.get(wait_seconds(timeout))
            )
        return None if item is None else self._wrap(item)

    def close(self) -> None:
        """Any thread may call this, and it may be repeated."""
        self._driver.run(self._server_stream.close())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            while (item := self.get()) is None:
                pass
        except Closed:
            raise StopIteration from None
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._driver.run(self._server_stream.close(error))


class Message(DeliveredMessage[ThreadDriver]):
    """A delivery. It comes again unless it is acknowledged. Any thread may settle it."""

    __slots__ = ()

    def ack(self) -> None:
        """Does not wait for the daemon. `Subscription.flush` does, and so does closing."""
        with self._driver.lock:
            if self._server_stream.ack(self._origin, self._fields.offset):
                self._driver.pump()

    def nack(self, *, delay: Duration | None = None, reason: str | None = None, dead: bool = False) -> None:
        """End this attempt. The next comes after `delay`, or the topic's RetryDelays; with `dead`, never."""
        self._driver.run(self._server_stream.nack(self._origin, self.offset, delay, reason, dead))

    def extend(self, delay: Duration | None = None) -> float:
        """Restart the ack timer. Returns the seconds left: infinite with no timer, 0 if it is too late."""
        return self._driver.run(self._server_stream.extend(self._origin, self.offset, delay))


class Subscription(Stream[Message]):
    """Closing hands back what is not acknowledged, at the cost of no attempt."""

    _server_stream: Deliveries

    def __init__(self, driver: ThreadDriver, server_stream: Deliveries) -> None:
        super().__init__(driver, server_stream, partial(Message, driver, server_stream))

    def get_many(self, limit: int = 100, *, timeout: Duration | None = None) -> list[Message]:
        """Wait for one message, and return it with the others that have arrived. Empty after `timeout`."""
        return list(
            map(self._wrap, self._driver.run(self._server_stream.get_many(limit, wait_seconds(timeout))))
        )

    def ack_many(self, messages: Iterable[Message]) -> None:
        """Like `ack` of each, in less time."""
        messages = list(messages)
        with self._driver.lock:
            self._server_stream.ack_many(messages)
            self._driver.pump()

    def set_max_in_flight(self, count: int | None) -> None:
        """How many unsettled messages of a topic may be here. 0 pauses, and keeps what has arrived."""
        self._driver.run(self._server_stream.set_max_in_flight(count))

    def flush(self) -> bool:
        """Wait until the acks so far are on disk. False if a lost connection may have taken some."""
        return self._driver.run(self._server_stream.flush())
