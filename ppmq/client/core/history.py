"""A topic's history is fetched in parts, as the program reads it."""

from msgspec import convert

from ppmq.client.core.channel import Channel, Reply, Steps, Wait
from ppmq.client.core.server_streams import QueuedServerStream
from ppmq.client.errors import Closed
from ppmq.client.events import LoggedMessage, Position, Since, position_of
from ppmq.client.messages import Fields
from ppmq.protocol.errors import Code, Error, Refused


class History(QueuedServerStream[LoggedMessage]):
    """This stream ends where the history ended at its start, however fast the topic grows."""

    def __init__(
        self, channel: Channel, topic: str, since: Since | None, limit: int | None, reverse: bool, route: str
    ) -> None:
        super().__init__(channel)
        self._topic, self._reverse, self._route = topic, reverse, route
        self._since = position_of(since)
        self._left = limit
        self._last_offset: int | None = None

    def opening(self) -> Reply:
        return {
            "command": "HISTORY",
            "topic": self._topic,
            "route": self._route,
            "since": self._since and self._since._asdict(),
            "limit": self._left,
            "reverse": self._reverse,
        }

    def accepted(self, reply: Reply) -> None:
        epoch, last_offset = (
            reply["epoch"],
            reply["offset"] if self._last_offset is None else self._last_offset,
        )
        fetched = [
            fields for fields in convert(reply["messages"], list[Fields]) if fields.offset <= last_offset
        ]
        self._items += (LoggedMessage(self._topic, epoch, fields) for fields in fetched)
        self._since, self._last_offset = Position(epoch, reply["last"]), last_offset
        if self._left is not None:
            self._left -= len(fetched)
        if not reply["more"] or self._left == 0 or (reply["last"] >= last_offset and not self._reverse):
            self.channel.close()

    def refused(self, error: Error) -> None:
        lost = isinstance(error, Refused) and error.code == Code.POSITION_LOST
        # In reverse, a lost position only means that the rest of the history was trimmed meanwhile.
        super().refused(
            Closed("the history has ended") if lost and self._reverse and self._last_offset else error
        )

    def buffer(self, line: bytes) -> None:
        """Do nothing, because the daemon pushes no frames for a history."""

    def get(self, timeout: float | None) -> Steps[LoggedMessage | None]:
        yield from self.start()
        while not self._items:
            if self._error:
                raise self._error
            if not (yield from self._fetch(self.channel.timeout if timeout is None else timeout)):
                if timeout is None:
                    raise self.channel.timeout_error()
                return None
        return self.pop()

    def poll(self) -> LoggedMessage | None:
        return self.pop() if self._items else None

    def close(self, reader_error: BaseException | None = None) -> Steps[None]:
        self._items.clear()
        return super().close(reader_error)

    def _fetch(self, timeout: float | None) -> Steps[bool]:
        """Ask for the next part, which may be empty, and return whether an answer came in time."""
        if self.channel.ready and not self.is_opening():
            self.opened()
        before = self._since
        yield Wait(lambda: self._error or self._since is not before, timeout)
        return bool(self._error) or self._since is not before
