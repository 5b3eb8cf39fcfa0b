"""A connection as the engine sees it: who it is, what it has asked for, and where its frames go."""

import secrets
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct

from ppmq.engine.core.access import EVERYTHING, Access


class FrameSink(Protocol):
    def has_room(self) -> bool:
        """Say whether it takes another frame. After a no, `Engine.wake` is called once there is room."""

    def is_clear(self) -> bool:
        """Say whether it has taken all that it was sent. A small frame then costs next to nothing."""

    def keeps_up(self) -> bool:
        """This is `has_room` with some slack, because what a watcher is not sent now may be gone later."""

    def send(self, frame: bytes) -> None:
        """This never blocks, and never calls back into the engine."""


class SubscribeOptions(Struct, frozen=True):
    max_in_flight: int | None = None
    epochs: bool = False
    shares_window: bool = False  # Its window also counts what the client holds of the others with this set.
    keep: str | None = None  # Under this name it reclaims what it is running after a restart.
    # It begins its messages in the order of their delivery, this many at a time, and reads the rest ahead.
    concurrency: int | None = None


class WatchOptions(Struct, frozen=True):
    topic: str  # This is a filter on topic names.
    route: str = "#"
    retained: bool = False
    delta: bool = False
    presence: bool = False
    info: Any = None


class RoomCheck(Struct):
    """How far the check for room has got with a batch that is too costly to check in one turn."""

    digest: int = 0  # This is the batch's hash.
    growths: dict[int, int] = {}  # By its id, each queue that was looked at would gain this many messages.


class Client:
    """It outlives an engine that is thrown away, so that the next one can take up what it has asked for."""

    def __init__(self, sink: FrameSink, access: Access = EVERYTHING, pushed: bool = False) -> None:
        self.sink = sink
        self.access = access
        self.pushed = pushed  # The daemon dialled this client.
        self.peer = ""  # This is its pid or host, as operators are shown it.
        self.node = ""  # This names the follower that relays it, if one does.
        self.consumes = False  # It has subscribed or acked, so pausing it could deadlock.
        # The keys are a subscriber and a topic, where None stands for all of the subscriber's topics.
        self.subscriptions: dict[tuple[str, str | None], SubscribeOptions] = {}
        self.watches: dict[tuple[str, str], WatchOptions] = {}  # The keys are the topic and route filters.
        self.awaited_calls: dict[bytes, None] = {}  # These are the calls' keys in the store.
        self.system_topics: set[str] = set()
        self.producer_groups: set[str] = set()
        # This reserves room for a large reply, if there is any. Its argument says whether the command would
        # otherwise wait, in which case it is next run when there is room.
        self.reserve_reply: Callable[[bool], bool] = lambda wait: True
        # Under these rights it was last found to be allowed every address of this topic.
        self.publishes_all: tuple[Access, str] | None = None
        self.room_check: RoomCheck | None = RoomCheck()  # Without one, a check is never put off.
        self._id = ""

    def who(self) -> str:
        """Describe the client for an operator."""
        return " at ".join(filter(None, (self.access.user, self.peer)))

    def identity(self, info: object) -> dict[str, object]:
        """Describe the client for other clients."""
        self._id = self._id or secrets.token_hex(8)
        return {"client": self._id, "user": self.access.user, "info": info}

    def subscription(self, subscriber: str, topic: str) -> SubscribeOptions | None:
        return self.subscriptions.get((subscriber, topic)) or self.subscriptions.get((subscriber, None))
