"""Passes the frame of an HTTP request from a follower to the leader, over a link of its own.

The follower has checked the login, and the leader looks up that user's rights. After the handshake, the
follower sends a length and a Request, and the leader sends an Outcome and closes the link.
"""

import asyncio
from typing import cast

from msgspec import DecodeError, Struct, json, msgpack

from ppmq.cluster.handshake import LinkFailed, Preamble
from ppmq.cluster.leader_route import LeaderRoute
from ppmq.daemon.internal_request import Caller
from ppmq.daemon.net.layer import Data, Layer
from ppmq.daemon.server import Daemon
from ppmq.engine.core.access import Access
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.frames import Frame
from ppmq.protocol.limits import KIB

_LENGTH_BYTES = 8
_READ = memoryview(bytearray(256 * KIB))


class Request(Struct):
    user: str
    frame: Frame
    frame_bytes: int
    by_certificate: bool = False


class Outcome(Struct):
    reply: bytes = b""
    refusal: tuple[Code, str] | None = None


async def forward(route: LeaderRoute, node: str, frame: Frame, caller: Caller, frame_bytes: int) -> bytes:
    """Return the leader's reply to the frame, or raise Refused."""
    request = json.encode(Request(caller.access.user, frame, frame_bytes, caller.access.by_certificate))
    try:
        said = await route.ask(
            Preamble(node, "", "request", caller.peer), len(request).to_bytes(_LENGTH_BYTES) + request
        )
        outcome = msgpack.decode(said, type=Outcome)
    except LinkFailed as failure:
        raise Refused(Code.UNAVAILABLE, str(failure)) from None
    except DecodeError:
        raise Refused(Code.UNAVAILABLE, "the leader closed the link before it answered") from None
    if outcome.refusal:
        raise Refused(*outcome.refusal)
    return outcome.reply


class ForwardedRequest:
    """This is the leader's end. The link stays in the waiting class, so Limits.FrameTime bounds it."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._input = bytearray()
        self._answering: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._link = cast(Layer, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ

    def data_received(self, data: Data) -> None:
        self._input += data
        is_whole = len(self._input) >= _LENGTH_BYTES + int.from_bytes(self._input[:_LENGTH_BYTES])
        if is_whole and not self._answering:
            self._answering = asyncio.create_task(self._answer())

    def eof_received(self) -> bool:
        self._link.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        """Do nothing, since a frame that has arrived whole is handled in any case."""

    def pause_writing(self) -> None:
        """Do nothing, since this writes one answer and then closes."""

    resume_writing = pause_writing

    async def _answer(self) -> None:
        info = self._link.info
        try:
            request = json.decode(memoryview(self._input)[_LENGTH_BYTES:], type=Request)
            self._input = bytearray()
            nobody = Access(request.user, by_certificate=request.by_certificate)
            access = self._daemon.connections.authenticator.rights_now(nobody) or nobody
            caller = Caller(f"{info.slot.host} on {info.node}", access)
            outcome = Outcome(await self._daemon.ask(request.frame, caller, request.frame_bytes))
        except Refused as refusal:
            outcome = Outcome(refusal=(Code(refusal.code), refusal.message))
        except DecodeError:
            outcome = Outcome(refusal=(Code.UNAVAILABLE, "the leader runs another version of ppmq"))
        self._link.write(msgpack.encode(outcome))
        self._link.close()
