"""Passes one client's frames to the engine in order, and holds their replies. It knows nothing of sockets."""

from collections import Counter
from time import monotonic

from msgspec import json

from ppmq.daemon.auth.login import Login
from ppmq.daemon.logs import log
from ppmq.engine.commands.request import LongReply, NoReplyRoom, Reply
from ppmq.engine.core.client import Client
from ppmq.engine.engine import Engine
from ppmq.engine.publish.capacity import CheckUnfinished, NoRoom
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.framer import BadFrame
from ppmq.protocol.frames import Frame, FrameId

_encode_lines = json.Encoder().encode_lines
_RETRY_PAUSE = 20  # A deferred frame pauses this many times as long as its last try took.
_REFUSALS_BEFORE_LOGIN = 100  # This is so few that a socket takes all the replies, read or not.
_UNKNOWN_OUTCOME = Refused(Code.UNAVAILABLE, "the store failed; this frame may or may not have been stored")


class RequestStream:
    def __init__(self, client: Client, login: Login, refusals: Counter[str]) -> None:
        self.client = client
        self._login = login
        self._auth: Frame | None = None  # This is the AUTH frame whose outcome is awaited.
        self._refused_before_login = 0
        self._refusals = refusals
        # A frame without an id cannot be told that there is no room. It waits here, with its size.
        self.deferred: tuple[Frame, int] | None = None
        # The deferred frame is not tried before this time, since each try checks all of its messages again.
        self._retry_s = 0.0
        self._tried_s = 0.0  # The present try has taken this long, in all of its turns.
        self._running: tuple[FrameId | None, LongReply] | None = None
        self._running_bytes = 0
        # This is set while a command, whether postponed or running, waits for room for a large reply.
        self.needs_reply_room = False
        self._postponed: tuple[Frame, int] | None = None
        self._held: list[bytes] = []  # These replies wait for the commit.
        self.held_bytes = 0
        self._held_ids: list[FrameId | None] = []

    def is_running(self) -> bool:
        """Return whether a long or postponed command, or a login, is under way. Later frames wait for it."""
        return bool(self._running or self._auth or self._postponed)

    def is_building_reply(self) -> bool:
        """Return whether a long command is at work. One that waits for room must hold none meanwhile."""
        return self._running is not None and not self.needs_reply_room

    def unfinished_bytes(self) -> int:
        """Return the size of the frame that is running or postponed, or 0."""
        return self._running_bytes if self._running else self._postponed[1] if self._postponed else 0

    def take(self, engine: Engine | None, frame: Frame, frame_bytes: int) -> bool:
        """Handle a frame, and return whether the next may follow.

        If not, this one is deferred or running. Like `resume`, this raises a BadFrame that must end the
        connection.
        """
        if frame.command or not self._login.logged_in:
            try:
                if self._login.begin(frame, frame_bytes):
                    self._auth = frame
            except Refused as refusal:
                self._refuse_login(frame.id, refusal)
                return True
            if self._auth:
                return self.resume(engine)
        try:
            if engine is None:
                raise NoRoom(Code.UNAVAILABLE, "the store failed, and is not open again yet")
            # This comes first, so that a failure in the engine is answered too.
            self._held_ids.append(frame.id)
            reply = engine.handle(self.client, frame, frame_bytes)
        except Refused as refusal:
            if engine:
                self._held_ids.pop()
            if isinstance(refusal, NoReplyRoom | CheckUnfinished):
                self._postponed = (frame, frame_bytes)
                return False
            if isinstance(refusal, NoRoom) and frame.id is None and not (engine and self.client.consumes):
                log.warning("a publisher waits: %s", refusal)
                self.deferred = (frame, frame_bytes)
                return False
            self.refuse(frame.id, refusal)
            return True
        if isinstance(reply, dict):
            if frame.id is not None:
                self._hold({"id": frame.id, "ok": True, **reply})
            return True
        self._running, self._running_bytes = (self._held_ids.pop(), reply), frame_bytes
        return self.resume(engine)

    def resume(self, engine: Engine | None) -> bool:
        """Go on with the frame that is deferred or running, and return whether the next may follow."""
        if self._auth:
            return not self._login.is_checking() and self._finish_login(self._auth.id)
        if waiting := self._postponed or self.deferred:
            if (start_s := monotonic()) < self._retry_s and self.deferred and not self.client.consumes:
                return False
            self._postponed = self.deferred = None
            taken, end_s = self.take(engine, *waiting), monotonic()
            tried_s = self._tried_s + end_s - start_s
            self._tried_s = tried_s if self._postponed else 0
            self._retry_s = end_s + _RETRY_PAUSE * tried_s if self.deferred else 0
            return taken
        if self._running and engine:
            frame_id, running = self._running
            try:
                if (reply := engine.resume(running)) is None:
                    return False
            except Refused as refusal:
                self.refuse(frame_id, refusal)
            else:
                self.answer(frame_id, reply)
            self._running = None
        return True

    def answer(self, frame_id: FrameId | None, reply: Reply) -> None:
        if frame_id is not None:
            self._held_ids.append(frame_id)
            self._hold({"id": frame_id, "ok": True, **reply})

    def refuse(self, frame_id: FrameId | None, refusal: Refused, last: bool = False) -> None:
        """Hold an error reply. Without an id it is only logged, unless it is the `last` of the connection."""
        self._refusals[refusal.code] += 1
        self._refused_before_login += not self._login.logged_in
        reply: Reply = {"ok": False, "error": {"code": refusal.code, "message": refusal.message}}
        if frame_id is not None:
            self._held_ids.append(frame_id)
            self._hold({"id": frame_id, **reply})
        else:
            log.warning("refused a frame: %s", refusal)
            if last:
                self._hold(reply)

    def drop_unconfirmable(self) -> None:
        """Drop a frame without an id that waits for room, or for the end of the check for it."""
        self.deferred = None
        if self._postponed and self._postponed[0].id is None:
            self._postponed = None

    def abandon_login(self) -> FrameId | None:
        """Forget the AUTH that is under way, if any, and return its id."""
        auth, self._auth = self._auth, None
        return auth.id if auth else None

    def has_too_many_refusals(self) -> bool:
        return not self._login.logged_in and self._refused_before_login >= _REFUSALS_BEFORE_LOGIN

    def replies(self) -> bytes:
        """Take the held replies. Call this once the commit is done."""
        held = b"".join(self._held)
        self._held, self._held_ids, self.held_bytes = [], [], 0
        return held

    def recover(self) -> None:
        """Replace the held replies by errors, since the outcome of their frames is unknown."""
        ids = [*self._held_ids, self._running[0]] if self._running else list(self._held_ids)
        self._running, self.needs_reply_room = None, False
        self.replies()
        for frame_id in ids:
            self.refuse(frame_id, _UNKNOWN_OUTCOME)

    def _finish_login(self, frame_id: FrameId | None) -> bool:
        self._auth = None
        try:
            self._login.finish()
        except Refused as refusal:
            self._refuse_login(frame_id, refusal)
        else:
            self.answer(frame_id, {})
        return True

    def _refuse_login(self, frame_id: FrameId | None, refusal: Refused) -> None:
        if isinstance(refusal, BadFrame) and refusal.fatal:
            raise BadFrame(refusal.code, refusal.message, frame_id, fatal=True)
        self.refuse(frame_id, refusal)

    def _hold(self, reply: Reply) -> None:
        self._held.append(line := _encode_lines([reply]))
        self.held_bytes += len(line)
