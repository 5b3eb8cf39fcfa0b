"""Runs the commands that come by no connection of frames: those of SIGHUP and of HTTP requests."""

import asyncio

from msgspec import Struct

from ppmq.daemon.engine_loop import EngineLoop
from ppmq.engine.commands.request import LongReply, Reply
from ppmq.engine.core.access import EVERYTHING, Access
from ppmq.engine.core.client import Client
from ppmq.engine.engine import Engine
from ppmq.engine.publish.capacity import NeverFits
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.frames import Frame


class Caller(Struct, frozen=True):
    peer: str = ""  # This is the client's host, or whatever else an operator should be shown as the cause.
    access: Access = EVERYTHING


class InternalRequest:
    """Passes one frame through the engine's turns. Awaiting `reply` may raise Refused."""

    def __init__(self, engine_loop: EngineLoop, frame: Frame, caller: Caller, frame_bytes: int = 0) -> None:
        self.reply: asyncio.Future[Reply] = engine_loop.loop.create_future()
        self._engine_loop, self._caller = engine_loop, caller
        self._frame, self._frame_bytes = frame, frame_bytes
        self._running: LongReply | None = None
        self._outcome: Reply | Refused | None = None
        engine_loop.sources[self] = None
        engine_loop.activate(self)

    # The engine loop calls these.

    def client(self) -> None:
        """Return nothing, since a request does not outlive its engine."""

    def work(self, engine: Engine | None) -> int:
        if self._outcome is not None:
            return 0
        taken_bytes = self.backlog_bytes()
        if engine is None:
            self.recover()
            return taken_bytes
        try:
            if self._running is None:
                client = Client(self, self._caller.access)
                client.peer = self._caller.peer
                reply = engine.handle(client, self._frame, self._frame_bytes)
                if isinstance(reply, dict):
                    self._outcome = reply
                    return taken_bytes
                self._running = reply
            self._outcome = engine.resume(self._running)
        except Refused as refusal:
            # HTTP clients retry `queue_full` for ever.
            code = Code.TOO_LARGE if isinstance(refusal, NeverFits) else refusal.code
            # The refusal's traceback refers to this request, so keeping it would keep the frame in a cycle.
            self._outcome = Refused(code, refusal.message)
        return taken_bytes

    def backlog_bytes(self) -> int:
        return self._frame_bytes if self._outcome is None and self._running is None else 0

    def poll_socket(self) -> bool:
        return False

    def after_commit(self) -> None:
        if self._outcome is None:
            self._engine_loop.activate(self)
            return
        self._engine_loop.sources.pop(self, None)
        if self.reply.done():
            return
        if isinstance(self._outcome, Refused):
            self.reply.set_exception(self._outcome)
        else:
            self.reply.set_result(self._outcome)

    def recover(self) -> None:
        self._outcome = Refused(Code.UNAVAILABLE, "the store failed, and is not open again yet")
        self._engine_loop.activate(self)

    # The engine calls these.

    def has_room(self) -> bool:
        return False

    keeps_up = is_clear = has_room

    def send(self, frame: bytes) -> None:
        """Do nothing, since a request subscribes to nothing."""
