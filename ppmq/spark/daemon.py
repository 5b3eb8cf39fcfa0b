"""Spark's way to the daemon. It can be pickled, dials on first use, and waits out a restart."""

import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from ppmq.client.endpoint import Endpoint, has_tls
from ppmq.client.events import Position
from ppmq.client.sync.client import Client, read_raw
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.times import parse_instant_ns
from ppmq.spark.columns import Run, Runs, Stored

PATIENCE_S = 60.0
_SHORT_PATIENCE_S = 3.0
_ROOM_PAUSE_S = 0.25


class Extent(msgspec.Struct):
    """A log has the offsets from `first` to `offset`."""

    epoch: str
    first: int
    offset: int


class Page(msgspec.Struct):
    messages: list[Stored]  # These are the ones that the user may read.
    last: int  # The page covers the offsets up to this one.
    runs: list[Run] = []

    def readable(self) -> Sequence[Stored]:
        return Runs(self.runs) if self.runs else self.messages


_decode_page = msgspec.json.Decoder(Page).decode


@dataclass(frozen=True)
class _EndpointWithCa(Endpoint):
    """Brings the CA along, so that executors need no copy of the file."""

    ca_text: str = ""

    def tls_context(self) -> ssl.SSLContext | None:
        if not has_tls(self):
            return None
        context = ssl.create_default_context(cadata=self.ca_text)
        if self.cert:
            context.load_cert_chain(self.cert, password="")
        return context


class DaemonClient:
    """Leaving a `with` block closes its connection. It may be used again after that."""

    def __init__(self, endpoint: Endpoint, patience_s: float = PATIENCE_S) -> None:
        is_bare = not isinstance(endpoint, _EndpointWithCa)
        if endpoint.ca and is_bare and any(each.tls_context() for each in endpoint.each()):
            # The file's comments may be in any encoding.
            ca_text = Path(endpoint.ca).read_text("ascii", errors="ignore")
            endpoint = _EndpointWithCa(**vars(endpoint), ca_text=ca_text)
        self._endpoint = endpoint
        self._patience_s = patience_s
        self._client: Client | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DaemonClient, (self._endpoint, self._patience_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def another(self) -> "DaemonClient":
        """Return one with a connection of its own, for another thread."""
        return DaemonClient(self._endpoint, self._patience_s)

    def impatient(self) -> "DaemonClient":
        return DaemonClient(self._endpoint, min(self._patience_s, _SHORT_PATIENCE_S))

    def ask(self, command: str, **fields: Any) -> dict[str, Any]:
        """Wait for the daemon, and for room in it, until patience runs out."""
        deadline_s = time.monotonic() + self._patience_s
        while True:
            try:
                return self._connected().request(command, **fields)
            except Refused as refusal:
                if refusal.code not in (Code.QUEUE_FULL, Code.DISK_FULL) or time.monotonic() > deadline_s:
                    raise
            time.sleep(_ROOM_PAUSE_S)

    def extent(self, topic: str) -> Extent:
        return msgspec.convert(self.ask("READ", topic=topic, limit=0), Extent)

    def has_topic(self, topic: str) -> bool:
        try:
            self.extent(topic)
        except Refused as refusal:
            if refusal.code != Code.UNKNOWN_TOPIC:
                raise
            return False
        return True

    def cursor(self, topic: str, cursor: str) -> tuple[str, int]:
        """Make the cursor if need be. Return the epoch, and the last offset that its owner has let go."""
        held = self.ask("DECLARE", topic=topic, cursor=cursor)
        return held["epoch"], held["offset"] - held.get("skipped", 0)

    def advance(self, topic: str, cursor: str, epoch: str, offset: int) -> None:
        self.ask("ADVANCE", topic=topic, cursor=cursor, epoch=epoch, offset=offset)

    def read(self, topic: str, epoch: str, after: int, limit: int) -> Page:
        """Decode the reply straight into structs, which is much quicker than going by way of dicts."""
        return _decode_page(read_raw(self._connected(), topic, Position(epoch, after), limit, runs=True))

    def max_queued(self, topic: str) -> int | None:
        """Return the topic's MaxQueued as it now is, whether the config, a pattern or a DECLARE set it."""
        try:
            limit: int | None = self.ask("LIMITS", topic=topic)["max_queued"]
        except Refused as refusal:  # A daemon of an older release does not tell.
            if refusal.code != Code.UNKNOWN_COMMAND:
                raise
            return None
        return limit

    def first_readable(self, topic: str, epoch: str, after: int, last: int) -> Stored | None:
        """Return the first message of this range that the user may read."""
        limit = 1
        while after < last:
            page = self.read(topic, epoch, after, min(limit, last - after))
            if page.readable() or page.last == after:
                return next(iter(page.readable()), None)
            after, limit = page.last, limit * 16
        return None

    def offset_at(self, topic: str, extent: Extent, time_ns: int) -> int:
        """Return the first offset published at this time or later, which may be the one past the extent."""
        low, high = extent.first, extent.offset + 1
        while low < high:
            middle = (low + high) // 2
            try:
                message = self.first_readable(topic, extent.epoch, middle - 1, high - 1)
            except Refused as refusal:  # The log may have let go of its start meanwhile.
                now = self.extent(topic)
                if refusal.code != Code.POSITION_LOST or now.epoch != extent.epoch or now.first <= middle:
                    raise
                low = min(now.first, high)
                continue
            if message and parse_instant_ns(message.time) < time_ns:
                low = message.offset + 1
            else:
                high = middle
        return low

    def _connected(self) -> Client:
        self._client = self._client or Client(self._endpoint, self._patience_s)
        return self._client
