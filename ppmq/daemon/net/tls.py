"""Runs TLS as a layer of a connection.

The event loop's own would not do: its write buffer leaves out the socket's, it drops what it has yet to
decrypt when the client leaves, it cannot answer after a half-close, and it hides connections in a handshake.
"""

import asyncio
import ssl
from collections import deque
from contextlib import suppress
from typing import Any, cast

from ppmq.daemon.logs import log
from ppmq.daemon.net.connection_info import ConnectionInfo
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

# OpenSSL's memory buffer (a BIO) never shrinks, so it is given only this much at a time.
_RECORD_BYTES = 16 * KIB
_WRITE_BYTES = 2 * _RECORD_BYTES
_SMALL_READ = memoryview(bytearray(_RECORD_BYTES))


class UserFromCertContext(ssl.SSLContext):
    """Under this context, a client's certificate says who its user is."""


class Tls(Layer):
    def __init__(self, above: Receiver, context: ssl.SSLContext, server: str | None = None) -> None:
        """Act as the TLS client if the name of a `server` is given, and otherwise as the server."""
        super().__init__(above)
        self._named: ConnectionInfo | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, server)
        # This is set once the handshake is done, and the layer above knows of the connection.
        self._open = False
        self._ended = self._blocked = self._closing = self._is_resuming = False
        # A server encrypts only as fast as its client reads, so a frame for many clients is in memory once.
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.below = cast(asyncio.Transport, transport)
        if self._open:  # Another thread has done the handshake.
            self.above.connection_made(self)
        elif not self._tls.server_side:
            self._decrypt()
            self._flush()

    @property
    def info(self) -> ConnectionInfo:
        """The names are filled in once, since a relayed client's own then take the place of its node's."""
        info = super().info
        if info is not self._named and self._open and isinstance(self._tls.context, UserFromCertContext):
            self._named, info.common_names = info, _common_names(self._tls.getpeercert() or {})
        return info

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.above.get_buffer(sizehint) if self._open else _SMALL_READ

    def data_received(self, data: Data) -> None:
        try:
            for start in range(0, len(data), _RECORD_BYTES):
                if not self._ended:
                    self._incoming.write(data[start : start + _RECORD_BYTES])
                    self._decrypt()
            self._flush()
        except ssl.SSLError as error:
            host = self.info.slot.host
            log.warning("TLS with %s failed: %s", host, getattr(error, "verify_message", error.reason))
            self._ended = True
            self._flush()  # This sends the alert, which tells the client why.
            self.below.close()
            if self._open:
                self.above.eof_received()

    def eof_received(self) -> bool:
        """Accept the end even without a close_notify, since a frame that was cut short shows by itself."""
        ended, self._ended = self._ended, True
        if not self._open:
            self.below.close()
        elif not ended:
            self.above.eof_received()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent.clear()
        self._unsent_bytes = 0
        if self._open:
            self.above.connection_lost(exc)

    def pause_writing(self) -> None:
        was_blocked, self._blocked = self._blocked, True
        if self._open and not (was_blocked or self._is_resuming):
            self.above.pause_writing()

    def resume_writing(self) -> None:
        self._blocked, self._is_resuming = False, True
        self._encrypt()
        self._is_resuming = False
        if self._closing:
            self.close()
        elif self._open and not self._blocked:
            self.above.resume_writing()

    def write(self, data: Data | bytearray) -> None:
        if data and not self.is_closing():
            view = memoryview(data)
            self._unsent.append(view if view.readonly else memoryview(bytes(view)))
            self._unsent_bytes += len(view)
            self._encrypt()

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes + self.below.get_write_buffer_size()

    def is_closing(self) -> bool:
        return self._closing or self.below.is_closing()

    def close(self) -> None:
        """Close once all is written. Whoever cannot wait for that aborts."""
        self._ended = self._closing = True
        if not (self._unsent or self.below.is_closing()):
            with suppress(ssl.SSLError):  # `unwrap` wants the client's close_notify, which need not come.
                self._tls.unwrap()
            self._flush()
            self.below.close()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tls.context if name == "sslcontext" else super().get_extra_info(name, default)

    def _encrypt(self) -> None:
        unsent = self._unsent
        while unsent and not (self._blocked and self._tls.server_side) and not self.below.is_closing():
            records, size_bytes = [], 0
            while unsent and size_bytes < _WRITE_BYTES:
                view = unsent.popleft()
                if len(view) > _RECORD_BYTES:
                    unsent.appendleft(view[_RECORD_BYTES:])
                size_bytes += self._tls.write(view[:_RECORD_BYTES])
                records.append(self._outgoing.read())
            self._unsent_bytes -= size_bytes
            self.below.write(b"".join(records))

    def _decrypt(self) -> None:
        with suppress(ssl.SSLWantReadError):
            if not self._open:
                self._tls.do_handshake()
                self._flush()
                self._open = True
                self.above.connection_made(self)
            while not self._ended and (self._incoming.pending or self._tls.pending()):
                if plain := self._tls.read(_RECORD_BYTES):
                    self.above.data_received(plain)
                else:
                    self.eof_received()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.below.write(self._outgoing.read())


def _common_names(certificate: dict[str, Any]) -> tuple[str, ...]:
    return tuple(
        value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"
    )
