"""A history or a watch yields these: messages with their positions in a log, and events between them."""

from typing import NamedTuple

from msgspec import Struct

from ppmq.client.messages import Fields, Identity, Published, StoredMessage
from ppmq.protocol.errors import Code, Refused, quoted


class Position(NamedTuple):
    """This is a position in a topic's log. An empty epoch stands for whichever epoch the topic has."""

    epoch: str
    offset: int


class LoggedMessage(StoredMessage):
    """This is a message as it was published. It needs no ack."""

    __slots__ = ("epoch",)

    def __init__(self, topic: str, epoch: str, fields: Fields) -> None:
        self.topic = topic
        self.epoch = epoch
        self._fields = fields

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.offset)


class Lost(Struct, frozen=True):
    """The watch may have missed something of this topic or filter, and cannot fetch it. It goes on."""

    topic: str


class Listed(Struct, frozen=True):
    """All current retained values have arrived."""

    topic: str


class Removed(Struct, frozen=True):
    """An address has no retained value any more."""

    topic: str
    route_key: str | None
    reason: str  # This is "expired" or "cleared".


class Joined(Struct, frozen=True):
    topic: str
    who: Identity


class Left(Struct, frozen=True):
    topic: str
    who: Identity


Event = LoggedMessage | Lost | Listed | Removed | Joined | Left
Since = Position | Published | tuple[str, int] | int


def position_of(since: Since | None) -> Position | None:
    match since:
        case None:
            return None
        case int(offset):
            return Position("", offset)
        case [str(epoch), int(offset), *_]:
            return Position(epoch, offset)
    raise Refused(Code.INVALID, f"since is {quoted(since)}; give a message's position, or an offset")
