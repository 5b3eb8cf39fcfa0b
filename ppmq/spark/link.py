"""Spark's way to the daemon. It can be pickled, dials on first use, and waits out a restart."""

import socket
import ssl
import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BufferedRWPair
from pathlib import Path
from typing import Any, Self, cast

import msgspec

from ppmq.client.endpoint import Endpoint, has_tls
from ppmq.client.sync.client import Client
from ppmq.protocol.errors import Code, Error, Refused
from ppmq.spark.columns import Stored

PATIENCE_S = 60.0
_SHORT_PATIENCE_S = 3.0
_LISTED_PATIENCE_S = 10.0  # for a page, where there are other addresses to try
_ROOM_PAUSE_S = 0.25
_BUFFER_BYTES = 256 << 10


class Extent(msgspec.Struct):
    """What a log has: the offsets from `first` to `offset`."""

    epoch: str
    first: int
    offset: int


class Page(msgspec.Struct):
    messages: list[Stored]  # those that the user may read
    last: int  # the offset up to which it reaches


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


class Link:
    """Leaving a `with` block closes its connections. It may be used again after that."""

    def __init__(self, endpoint: Endpoint, patience_s: float = PATIENCE_S) -> None:
        is_bare = not isinstance(endpoint, _EndpointWithCa)
        if endpoint.ca and is_bare and any(each.tls_context() for each in endpoint.each()):
            ca_text = Path(endpoint.ca).read_text("ascii", errors="ignore")  # comments may be in any encoding
            endpoint = _EndpointWithCa(**vars(endpoint), ca_text=ca_text)
        self._endpoint = endpoint
        self._bulk_endpoints = deque(endpoint.each())  # the one in use comes first
        self._patience_s = patience_s
        self._client: Client | None = None
        self._bulk: BufferedRWPair | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self._endpoint, self._patience_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close_bulk()
        if self._client:
            self._client.close()
            self._client = None

    def impatient(self) -> "Link":
        return Link(self._endpoint, min(self._patience_s, _SHORT_PATIENCE_S))

    def ask(self, command: str, **fields: Any) -> dict[str, Any]:
        """Waits for the daemon, and for room in it, until patience runs out."""
        self._client = self._client or Client(self._endpoint, self._patience_s)
        deadline_s = time.monotonic() + self._patience_s
        while True:
            try:
                return self._client.request(command, **fields)
            except Refused as refusal:
                if refusal.code not in (Code.QUEUE_FULL, Code.DISK_FULL) or time.monotonic() > deadline_s:
                    raise
            time.sleep(_ROOM_PAUSE_S)

    def extent(self, topic: str) -> Extent:
        return msgspec.convert(self.ask("READ", topic=topic, limit=0), Extent)

    def cursor(self, topic: str, cursor: str) -> tuple[str, int]:
        """Make it if need be. Return the epoch, and the last offset that its owner has let go."""
        held = self.ask("DECLARE", topic=topic, cursor=cursor)
        return held["epoch"], held["offset"] - held.get("skipped", 0)

    def advance(self, topic: str, cursor: str, epoch: str, offset: int) -> None:
        self.ask("ADVANCE", topic=topic, cursor=cursor, epoch=epoch, offset=offset)

    def read(self, topic: str, epoch: str, after: int, limit: int) -> Page:
        """Decodes straight from a socket of its own. Trouble is left to the client, to mend or to name."""
        fields: dict[str, Any] = {"topic": topic, "since": {"epoch": epoch, "offset": after}, "limit": limit}
        try:
            self._bulk = self._bulk or self._dial()
            return _decode_page(_exchange(self._bulk, command="READ", **fields))
        except (OSError, Error, msgspec.DecodeError):
            self._close_bulk()
            self._bulk_endpoints.rotate(-1)
            return msgspec.convert(self.ask("READ", **fields), Page)

    def _dial(self) -> BufferedRWPair:
        endpoint = self._bulk_endpoints[0]
        patience_s = min(self._patience_s, _LISTED_PATIENCE_S) if self._endpoint.nodes else self._patience_s
        with ExitStack() as stack:  # the socket stays open for as long as the stream that is made from it
            if remote := endpoint.host_and_port():
                connection = stack.enter_context(socket.create_connection(remote, patience_s))
                if context := endpoint.tls_context():
                    connection = stack.enter_context(
                        context.wrap_socket(connection, server_hostname=remote[0])
                    )
            else:
                connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(patience_s)
                connection.connect(endpoint.address)
            stream = self._bulk = cast(BufferedRWPair, connection.makefile("rwb", _BUFFER_BYTES))
        if endpoint.user is not None:
            reply = _exchange(stream, command="AUTH", user=endpoint.user, password=endpoint.password)
            if not msgspec.json.decode(reply).get("ok"):
                raise ConnectionRefusedError
        return stream

    def _close_bulk(self) -> None:
        if self._bulk:
            with suppress(OSError):
                self._bulk.close()
            self._bulk = None


def _exchange(stream: BufferedRWPair, **frame: Any) -> bytes:
    stream.write(msgspec.json.encode({"id": 1, **frame}) + b"\n")
    stream.flush()
    return stream.readline()
