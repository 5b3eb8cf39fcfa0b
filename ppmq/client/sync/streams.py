"""These are the blocking client's streams: subscriptions with their messages, watches and histories."""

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
from ppmq.client.sync.driver import ThreadDriver
from ppmq.client.times import Duration, wait_seconds

T = TypeVar("T")

# A driver's thread keeps the driver here for as long as it is open, even if the program has dropped its
# stream.
_open_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for driver in list(_open_drivers):
        if server_stream := server_stream_of(driver.channel):
            driver.run(server_stream.close(getattr(sys, "last_value", None)))


class Stream(Generic[T]):
    """Iterating waits for each item, through any restart of the daemon, until the stream is closed."""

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
        """Return the next item, or None after `timeout`."""
        with self._driver.lock:
            item = self._server_stream.poll() or self._driver.run(
                self._server_stream.get(wait_seconds(timeout))
            )
        return None if item is None else self._wrap(item)

    def close(self) -> None:
        """Close the stream. Any thread may do so, and more than once."""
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
    """A delivered message comes again unless it is acknowledged. Any thread may ack or nack it."""

    __slots__ = ()

    def ack(self) -> None:
        """Acknowledge it without waiting for the daemon. `Subscription.flush` waits, and so does closing."""
        with self._driver.lock:
            if self._server_stream.ack(self._origin, self._fields.offset):
                self._driver.pump()

    def nack(self, *, delay: Duration | None = None, reason: str | None = None, dead: bool = False) -> None:
        """Fail this attempt. The next comes after `delay` or the topic's RetryDelays, or never if `dead`."""
        self._driver.run(self._server_stream.nack(self._origin, self.offset, delay, reason, dead))

    def postpone(self, delay: Duration) -> None:
        """Have it come again after `delay`, at the cost of no attempt."""
        self._driver.run(self._server_stream.postpone(self._origin, self.offset, delay))

    def extend(self, delay: Duration | None = None) -> float:
        """Restart the ack timer, and return the seconds left: infinity with no timer, 0 if it is too late."""
        return self._driver.run(self._server_stream.extend(self._origin, self.offset, delay))


class Subscription(Stream[Message]):
    """Closing a subscription requeues its unacknowledged messages, and that does not count as an attempt."""

    _server_stream: Deliveries

    def __init__(self, driver: ThreadDriver, server_stream: Deliveries) -> None:
        super().__init__(driver, server_stream, partial(Message, driver, server_stream))

    def get_many(self, limit: int = 100, *, timeout: Duration | None = None) -> list[Message]:
        """Wait for a message, and return it with others that have arrived, or return [] after `timeout`."""
        return list(
            map(self._wrap, self._driver.run(self._server_stream.get_many(limit, wait_seconds(timeout))))
        )

    def ack_many(self, messages: Iterable[Message]) -> None:
        """Acknowledge these messages. It is quicker than calling `ack` on each."""
        messages = list(messages)
        with self._driver.lock:
            self._server_stream.ack_many(messages)
            self._driver.pump()

    def set_max_in_flight(self, count: int | None) -> None:
        """Limit the unsettled messages held for each topic. 0 pauses delivery, and keeps what has arrived."""
        self._driver.run(self._server_stream.set_max_in_flight(count))

    def flush(self) -> bool:
        """Wait until the acks so far are on disk. Return False if a lost connection may have dropped some."""
        return self._driver.run(self._server_stream.flush())
