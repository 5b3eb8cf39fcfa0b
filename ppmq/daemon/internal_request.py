"""Runs the commands that the daemon gives itself, for SIGHUP, /metrics and the status page."""

import asyncio

from ppmq.daemon.engine_loop import EngineLoop
from ppmq.engine.commands.request import LongReply, Reply
from ppmq.engine.core.client import Client
from ppmq.engine.engine import Engine
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.frames import Frame


class InternalRequest:
    """Passes one frame, with all rights, through the engine's turns. Awaiting `reply` may raise Refused."""

    def __init__(self, engine_loop: EngineLoop, frame: Frame, cause: str = "") -> None:
        self.reply: asyncio.Future[Reply] = engine_loop.loop.create_future()
        self._engine_loop, self._frame, self._cause = engine_loop, frame, cause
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
        if engine is None:
            self.recover()
        elif self._running:
            self._outcome = engine.resume(self._running)
        else:
            client = Client(self)
            client.peer = self._cause
            try:
                reply = engine.handle(client, self._frame, 0)
            except Refused as refusal:
                self._outcome = refusal
                return 0
            if not isinstance(reply, dict):
                self._running = reply
            self._outcome = reply if isinstance(reply, dict) else engine.resume(reply)
        return 0

    def backlog_bytes(self) -> int:
        return 0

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
