"""Runs TLS as a layer of a connection.

The event loop's own would not do: its write buffer leaves out the socket's, it drops what it has yet to
decrypt when the client leaves, it cannot answer after a half-close, and it hides connections in a handshake.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any, cast

from ppmq.daemon.logs import log
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

# OpenSSL's memory buffer (a BIO) never shrinks, so it is given only this much at a time.
_RECORD_BYTES = 16 * KIB
_SMALL_READ = memoryview(bytearray(_RECORD_BYTES))


class Tls(Layer):
    def __init__(self, above: Receiver, context: ssl.SSLContext, server: str | None = None) -> None:
        """Act as the TLS client if the name of a `server` is given, and otherwise as the server."""
        super().__init__(above)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server is None, server)
        # This is set once the handshake is done, and the layer above knows of the connection.
        self._open = False
        self._ended = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.below = cast(asyncio.Transport, transport)
        if not self._tls.server_side:
            self._decrypt()
            self._flush()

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
        if self._open:
            self.above.connection_lost(exc)

    def pause_writing(self) -> None:
        if self._open:
            self.above.pause_writing()

    def resume_writing(self) -> None:
        if self._open:
            self.above.resume_writing()

    def write(self, data: Data | bytearray) -> None:
        if self.is_closing():
            return
        view, records = memoryview(data), []
        for start in range(0, len(view), _RECORD_BYTES):
            self._tls.write(view[start : start + _RECORD_BYTES])
            records.append(self._outgoing.read())
        self.below.write(b"".join(records))

    def close(self) -> None:
        if not self.is_closing():
            self._ended = True
            with suppress(ssl.SSLError):  # `unwrap` wants the client's close_notify, which need not come.
                self._tls.unwrap()
            self._flush()
            self.below.close()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._tls.context if name == "sslcontext" else super().get_extra_info(name, default)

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
