"""Defines how a link from a follower to the leader's Tcp listener begins. The secret is never sent.

    follower: MAGIC, its nonce
    leader:   its nonce
    follower: a signed Preamble
    leader:   a signed Answer

A signed message is a length, an HMAC and a body. The HMAC covers the sender's role, both nonces and the body.
After the handshake, the link carries the client's own bytes.
"""

import hmac
from typing import Literal, TypeVar

from msgspec import DecodeError, Struct, field, msgpack

from ppmq.config.listeners import MqttSettings
from ppmq.daemon.server import ListenerKind
from ppmq.protocol.errors import Error

_T = TypeVar("_T", bound=Struct)

MAGIC = b"\xffppmq-link-1"  # No frame starts with that byte.
NONCE_BYTES = 16
HEAD_BYTES = 4 + 32


class LinkFailed(Error):
    pass


class Preamble(Struct, frozen=True):
    node: str
    leader: str  # The follower means to reach the node of this name.
    # With "health" the link only asks how the leader is. With "request" it carries one HTTP request's frame.
    kind: ListenerKind | Literal["health", "request"] = field(name="way")
    host: str = ""
    credentials: tuple[int, int, str] | None = None  # A Unix client has a pid, a uid and an account name.
    mqtt: MqttSettings | None = None
    # The address is signed too, so that whoever plants one in etcd cannot pass the proof on to the leader.
    dialled: str = ""
    common_names: tuple[str, ...] | None = None  # These name the client's user, under UserFromCert.


class Answer(Struct, frozen=True):
    refusal: str | None = None
    reply: bytes = b""
    confirmed: int = 0  # This is the store's count of commits.


class LinkAuthenticator:
    """Signs and verifies the handshake messages of one link."""

    def __init__(self, secret: bytes, nonces: bytes) -> None:
        self._key = hmac.digest(secret, MAGIC + nonces, "sha256")

    def sign(self, message: Preamble | Answer) -> bytes:
        body = msgpack.encode(message)
        return len(body).to_bytes(4) + self._proof(type(message), body) + body

    def verify(self, signed: bytes, kind: type[_T]) -> _T:
        body = signed[HEAD_BYTES:]
        if not hmac.compare_digest(signed[4:HEAD_BYTES], self._proof(kind, body)):
            raise LinkFailed("it has another Cluster.Secret")
        try:
            return msgpack.decode(body, type=kind)
        except DecodeError as error:
            raise LinkFailed(f"it runs a version of ppmq that we do not understand: {error}") from None

    def _proof(self, kind: type[Struct], body: bytes) -> bytes:
        return hmac.digest(self._key, (b"follower" if kind is Preamble else b"leader") + body, "sha256")


def signed_bytes(start: bytes | bytearray) -> int:
    """Return the size of the signed message that starts so.

    If its length is cut off, that exceeds the input.
    """
    return HEAD_BYTES + int.from_bytes(start[:4])
