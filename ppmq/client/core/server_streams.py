"""A server stream is a standing request, whose answers the daemon pushes.

Each one has a channel of its own, and repeats its request whenever that channel reconnects.
"""

from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Generic, TypeVar

from msgspec import Struct, json, structs

from ppmq.client.core.channel import Call, Channel, Reply, Steps, Wait
from ppmq.client.errors import Closed
from ppmq.protocol.errors import Error

T = TypeVar("T")

_UNREAD_BYTES = 16 << 20  # Past this much, the socket is not read until the program has caught up.
_CLOSING_SECONDS = 5.0


class ServerStream(ABC, Generic[T]):
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._opening: Call | None = None
        self._confirmed = False
        self._error: Error | None = None
        self._unread_bytes = 0

    @abstractmethod
    def opening(self) -> Reply:
        """Return the frame that starts the stream on each connection."""

    @abstractmethod
    def buffer(self, line: bytes) -> None: ...

    @abstractmethod
    def has_more(self) -> bool: ...

    @abstractmethod
    def pop(self) -> T: ...

    def accepted(self, reply: Reply) -> None:
        """The daemon has answered the opening frame."""

    def refused(self, error: Error) -> None:
        self._error = self._error or error
        self.channel.close()

    def is_opening(self) -> bool:
        return self._opening is not None and not self._opening.is_done()

    def finish(self, reader_error: BaseException | None = None) -> None:
        """Begin to close the channel. `reader_error` is the exception that ended the program's reading."""
        self.channel.close()

    def confirm_acks(self) -> Steps[None]:
        """Wait until the daemon has confirmed all acks that the program has made on this stream."""
        yield from ()

    def start(self) -> Steps[None]:
        if not self._confirmed and not self._error:
            self.channel.listener = self
            yield Wait(lambda: self._confirmed or self._error, self.channel.timeout)
        if not self._confirmed:
            error = self._error or self.channel.timeout_error()
            self.channel.close()
            raise error

    def poll(self) -> T | None:
        """Return the next item if it can be had without running the driver, and otherwise None."""
        return self.pop() if self.has_more() and not self._error and not self.is_full() else None

    def get(self, timeout: float | None) -> Steps[T | None]:
        yield from self.start()
        if not self.has_more():
            self._unread_bytes = 0
            yield Wait(lambda: self._error or self.has_more(), timeout)
        if self._error:
            raise self._error
        return self.pop() if self.has_more() else None

    def close(self, reader_error: BaseException | None = None) -> Steps[None]:
        try:
            if not self.channel.closed:
                self.finish(reader_error)
                yield Wait(lambda: self.channel.closed, min(self.channel.timeout or 1e9, _CLOSING_SECONDS))
        finally:
            self.channel.close()
            self._error = self._error or Closed("the connection is closed")

    # The channel calls the methods below on its listener.

    def opened(self) -> None:
        self._opening = self.channel.submit(self.opening(), repeatable=True, on_done=self._answered)

    def pushed(self, line: bytes) -> None:
        if not self._error:
            self._unread_bytes = len(line) + (self._unread_bytes if self.has_more() else 0)
            self.buffer(line)

    def lost(self, error: Error | None) -> None:
        if self._opening:
            self.channel.withdraw(self._opening)
        if error:
            self._error = self._error or error
            self.channel.closed = True

    def is_full(self) -> bool:
        return self._unread_bytes > _UNREAD_BYTES

    def release(self) -> None:
        self.finish()

    def _answered(self, call: Call) -> None:
        if call.error:
            self.refused(call.error)
        else:
            self._confirmed = True
            self.accepted(call.reply or {})


def server_stream_of(channel: Channel) -> ServerStream[Any] | None:
    return channel.listener if isinstance(channel.listener, ServerStream) else None


class QueuedServerStream(ServerStream[T]):
    """This stream keeps the items that have arrived, even when its connection is lost."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._items: deque[T] = deque()

    def has_more(self) -> bool:
        return bool(self._items)

    def pop(self) -> T:
        return self._items.popleft()


class Drop(Struct, frozen=True):
    """This event says that a queue gave up some messages."""

    topic: str
    subscriber: str
    reason: str
    offsets: list[int]
    missed: int = 0  # This counts the earlier events that the watcher was too slow to get.


class _DropsFrame(Struct):
    messages: list[dict[str, object]] = []
    missed: int = 0


class Drops(QueuedServerStream[Drop]):
    def opening(self) -> Reply:
        return {"command": "WATCH", "topic": "$drops"}

    def buffer(self, line: bytes) -> None:
        frame = json.decode(line, type=_DropsFrame)
        drops = [json.decode(str(message["Payload"]), type=Drop) for message in frame.messages]
        if drops:
            drops[0] = structs.replace(drops[0], missed=frame.missed)
        self._items += drops
