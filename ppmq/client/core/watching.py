"""A watch follows topics live. After a break it asks for what it missed, or reports that as lost."""

import binascii
from collections import deque

from msgspec import Struct, convert, json

from ppmq.client.core.channel import Channel, Reply
from ppmq.client.core.server_streams import QueuedServerStream
from ppmq.client.events import (
    Event,
    Joined,
    Left,
    Listed,
    LoggedMessage,
    Lost,
    Position,
    Removed,
    Since,
    position_of,
)
from ppmq.client.messages import Fields, Identity
from ppmq.protocol import deltas
from ppmq.protocol.errors import Code, Error, Refused


class WatchOptions(Struct, frozen=True):
    topic: str
    route: str
    retained: bool
    delta: bool
    presence: bool
    info: object


class _Fields(Fields, rename="pascal", gc=False):
    delta: bytes | None = None
    base: int = 0


class _Removal(Struct, rename="pascal"):
    route_key: str
    reason: str


class _Frame(Struct):
    topic: str
    epoch: str = ""
    messages: list[_Fields] = []
    retained: bool = False
    end: bool = False
    missed: int = 0
    removed: list[_Removal] = []
    join: Identity | None = None
    leave: Identity | None = None
    error: object = None


_decode = json.Decoder(_Frame).decode


class Watching(QueuedServerStream[Event]):
    def __init__(self, channel: Channel, options: WatchOptions, since: Since | None) -> None:
        super().__init__(channel)
        if options.retained and since is not None:
            raise Refused(Code.INVALID, "give retained or since, not both: no log has the removals")
        self._options = options
        # This is the position of the last message, or None if the watch cannot resume from a position.
        self._position = position_of(since)
        self._has_begun = False
        self._bases: deltas.Bases[int] = deltas.Bases()
        # These are the unread live messages, whose payloads may still be deltas.
        self._unrestored: deque[tuple[LoggedMessage, _Fields]] = deque()
        # These are the topic's watchers by client id, or None if the daemon does not list them.
        self._present: dict[str, Identity] | None = None

    def opening(self) -> Reply:
        fields = {name: getattr(self._options, name) for name in WatchOptions.__struct_fields__}
        return {"command": "WATCH", **fields, "since": self._position and self._position._asdict()}

    def accepted(self, reply: Reply) -> None:
        # Without an epoch, a topic may have come and gone unseen.
        if self._has_begun and not (self._position and self._position.epoch):
            self._items.append(Lost(self._options.topic))
        self._has_begun = True
        if "epoch" in reply and not self._options.retained:
            offset = self._position.offset if self._position else reply["offset"]
            self._position = Position(reply["epoch"], offset)
        if "clients" in reply:
            self._sync_presence(convert(reply["clients"], list[Identity]))

    def refused(self, error: Error) -> None:
        if isinstance(error, Refused) and error.code == Code.POSITION_LOST and self._position:
            self._position, self._has_begun = None, True
            self.opened()
        else:
            super().refused(error)

    def buffer(self, line: bytes) -> None:
        if self.is_opening():
            return  # The frame belongs to the watch that is being replaced.
        frame = _decode(line)
        if frame.error and (self._position or self._options.retained):
            # The history may still have every message, if only presence or the store's state was lost.
            self.opened()
        elif frame.error or frame.missed:
            self._items.append(Lost(frame.topic))
        if frame.messages:
            self._keep_messages(frame)
        elif frame.end:
            self._items.append(Listed(frame.topic))
        elif frame.removed:
            self._items += (Removed(frame.topic, r.route_key or None, r.reason) for r in frame.removed)
        elif frame.join:
            self._join(frame.topic, frame.join)
        elif frame.leave:
            self._leave(frame.topic, frame.leave)

    def pop(self) -> Event:
        """Return the next event, and restore its payload if that is a delta.

        Restoring on arrival could make the unread messages take thousands of times the memory.
        """
        event = super().pop()
        if self._unrestored and self._unrestored[0][0] is event:
            message, fields = self._unrestored.popleft()
            if not self._restore(message.topic, fields):
                if self.channel.ready and not self.is_opening():
                    self.opened()  # A new watch starts with whole payloads.
                return Lost(message.topic)
        return event

    def _keep_messages(self, frame: _Frame) -> None:
        epoch = frame.epoch
        messages = [LoggedMessage(frame.topic, epoch, fields) for fields in frame.messages]
        self._items += messages
        if self._options.delta and not frame.retained:
            self._unrestored += zip(messages, frame.messages, strict=True)
        if self._position:
            self._position = Position(epoch, frame.messages[-1].offset)

    def _restore(self, topic: str, fields: _Fields) -> bool:
        """Restore the payload, and keep it as the next delta's base. Return False if its base is missing."""
        where = (topic, fields.route_key or "")
        base = self._bases.take(where)
        if fields.delta is None:
            payload = deltas.payload_bytes(fields.payload, fields.encoding)
        elif base and base[0] == fields.base:
            payload = deltas.restore(base[1], fields.delta)
            fields.payload = (
                binascii.b2a_base64(payload, newline=False) if fields.encoding else payload
            ).decode()
        else:
            return False
        self._bases.keep(where, fields.offset, payload)
        return True

    def _sync_presence(self, clients: list[Identity]) -> None:
        """Report the watchers that joined or left while this watch was disconnected."""
        self._present, there = self._present or {}, {who.client for who in clients}
        for who in [who for who in self._present.values() if who.client not in there]:
            self._leave(self._options.topic, who)
        for who in clients:
            self._join(self._options.topic, who)

    def _join(self, topic: str, who: Identity) -> None:
        if self._present is None:
            self._items.append(Joined(topic, who))
        elif who.client not in self._present:
            self._present[who.client] = who
            self._items.append(Joined(self._options.topic, who))

    def _leave(self, topic: str, who: Identity) -> None:
        if self._present is None:
            self._items.append(Left(topic, who))
        elif self._present.pop(who.client, None):
            self._items.append(Left(self._options.topic, who))
