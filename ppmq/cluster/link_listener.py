"""Tells another node's link from a client on a Tcp listener, and is the leader's end of such a link."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Protocol, cast

from ppmq.cluster.handshake import (
    MAGIC,
    NONCE_BYTES,
    Answer,
    LinkAuthenticator,
    LinkFailed,
    Preamble,
    signed_bytes,
)
from ppmq.daemon.listening_clock import ClientDeadline
from ppmq.daemon.logs import log
from ppmq.daemon.net.connection_info import UnixCredentials
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.protocol.limits import KIB

_HANDSHAKE_BYTES = 4 * KIB
_READ = memoryview(bytearray(_HANDSHAKE_BYTES))
_HELLO_BYTES = len(MAGIC) + NONCE_BYTES


class LinkAcceptor(Protocol):
    secret: bytes

    def accept_link(self, preamble: Preamble) -> "RelayedConnection | Answer":
        """Take the client that a link carries, or else answer, after which the link ends."""


class LinkSniffer:
    def __init__(self, node: LinkAcceptor, client: Callable[[], Receiver], silence_s: float) -> None:
        """A node speaks at once, so whoever is silent for `silence_s` is served as a client."""
        self._node, self._client = node, client
        self._silence_s = silence_s
        self._input = bytearray()
        self._signer: LinkAuthenticator | None = None
        self._asked = False
        self._below: Layer | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._below = cast(Layer, transport)
        self._timer = ClientDeadline(self._below.info.slot.clock, self._silence_s, self._serve_as_client)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ

    def data_received(self, data: Data) -> None:
        assert self._below
        self._timer.cancel()
        if not self._input and data[:1] != MAGIC[:1]:
            self._serve_as_client()
            self._below.above.data_received(data)
        elif not (self._asked or self._below.is_closing()):
            self._input += data
            try:
                self._shake_hands(self._below)
            except LinkFailed as failure:
                log.warning("refused a link from %s: %s", self._below.info.slot.host, failure)
                self._below.close()

    def eof_received(self) -> bool:
        assert self._below
        self._below.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def pause_writing(self) -> None:
        """Do nothing, since this writes one answer and then closes or hands over."""

    resume_writing = pause_writing

    def _serve_as_client(self) -> None:
        if self._below and not self._below.is_closing():
            self._below.above = self._client()
            self._below.above.connection_made(self._below)

    def _shake_hands(self, below: Layer) -> None:
        hello, signed = bytes(self._input[:_HELLO_BYTES]), bytes(self._input[_HELLO_BYTES:])
        if not MAGIC.startswith(hello[: len(MAGIC)]) or len(signed) > _HANDSHAKE_BYTES:
            raise LinkFailed("it is no ppmq node, or one of another version")
        if self._signer is None and len(hello) == _HELLO_BYTES:
            nonce = secrets.token_bytes(NONCE_BYTES)
            self._signer = LinkAuthenticator(self._node.secret, hello[len(MAGIC) :] + nonce)
            below.write(nonce)
        if self._signer is None or len(signed) < signed_bytes(signed):
            return
        signer, self._asked = self._signer, True
        outcome = self._node.accept_link(signer.verify(signed, Preamble))
        if isinstance(outcome, Answer):
            below.write(signer.sign(outcome))
            below.close()
        else:
            below.write(signer.sign(Answer()))
            below.above = outcome
            outcome.connection_made(below)


class RelayedConnection(Layer):
    """Makes a link look like its client's own connection."""

    def __init__(self, above: Receiver, preamble: Preamble, relayed: "dict[RelayedConnection, None]") -> None:
        super().__init__(above)
        self.node = preamble.node
        self._preamble, self._relayed = preamble, relayed

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        info, preamble = cast(Layer, transport).info, self._preamble
        info.node, info.common_names = preamble.node, preamble.common_names
        info.credentials = UnixCredentials(*preamble.credentials) if preamble.credentials else None
        info.slot.leave()
        info.slot.host = preamble.host
        info.slot.wait()
        self._relayed[self] = None
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        del self._relayed[self]
        super().connection_lost(exc)
