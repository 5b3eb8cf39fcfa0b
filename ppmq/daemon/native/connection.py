"""Serves a client that speaks frames. It cuts the input into frames, and handles a bounded number a turn."""

import asyncio
import os
import re
from enum import IntEnum, auto
from typing import cast

from ppmq.daemon import memory
from ppmq.daemon.auth.login import Login
from ppmq.daemon.logs import log
from ppmq.daemon.native.request_stream import RequestStream
from ppmq.daemon.net.base_connection import ENDED, FAILED, READING, BaseConnection, Connections
from ppmq.daemon.net.buffer_budget import ALLOWANCE_BYTES
from ppmq.daemon.net.connection_info import unix_connection_info
from ppmq.daemon.net.layer import Data, Layer
from ppmq.daemon.net.socket_layer import read_rest
from ppmq.engine.commands.request import SMALL_REPLY_BYTES
from ppmq.engine.core.access import NOTHING
from ppmq.engine.core.client import Client
from ppmq.engine.engine import Engine
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.framer import BadFrame, Framer
from ppmq.protocol.limits import KIB

# One connection may have this much handled in a turn.
_TURN_FRAMES = 512
_TURN_BYTES = 256 * KIB
_STREAMING_BYTES = 8 * KIB  # By the time that this much is handled, more may have arrived.
_UNREAD_REPLY_BYTES = 256 * KIB
_UNREAD_ALLOWANCE_BYTES = 4 * KIB  # It may leave this much of its replies unread, however much others hold.
_LARGE_REPLY_BYTES = 1024 * KIB  # A large reply counts as this much while it is being built.
_LAG_BYTES = 1024 * KIB  # A watcher may fall this far behind the live messages.
_DEFERRED_OVERHEAD_BYTES = 4 * KIB
# This begins with a fixed byte, so that the search passes quickly over long payloads.
_ACKS = re.compile(rb'"(?<!\\")acks"\s*:\s*\[\s*["0-9]', re.IGNORECASE)

# The loop reads into these and hands them over at once, so all connections share them.
_LARGE_READ = memoryview(bytearray(_TURN_BYTES))
_SMALL_READ = _LARGE_READ[:ALLOWANCE_BYTES]


class Input(IntEnum):
    """Says what the framer holds. A client that sends one frame at a time is either IDLE or FRESH."""

    IDLE = auto()  # It is empty, the client is logged in, and nothing counts against the budget.
    EXHAUSTED = auto()  # Every whole frame is handled, though part of another may be there.
    FRESH = auto()  # It is as when IDLE, but a little has arrived, which the framer has not been fed.
    PENDING = auto()  # There may be frames to handle, or one is deferred or running.


IDLE, EXHAUSTED, FRESH, PENDING = Input


class NativeConnection(BaseConnection, asyncio.BufferedProtocol):
    __slots__ = (
        "_client",
        "_fd",
        "_framer",
        "_fresh",
        "_info",
        "_input",
        "_login",
        "_reply_reserved",
        "_requests",
        "_unfinished_bytes",
    )

    TURN_BYTES = _TURN_BYTES

    def __init__(self, shared: Connections) -> None:
        super().__init__(shared)
        self._framer = Framer(self._limits)
        self._client = Client(self, NOTHING)
        self._client.reserve_reply = self._reserve_reply
        self._reply_reserved = False  # The budget counts the replies that it has not been sent yet.
        self._login = Login(self._client, shared.authenticator, shared.connection_limits, self.wake)
        self._requests = RequestStream(self._client, self._login, shared.refusals)
        self._fd: int | None = None  # Only a Unix socket has no layers, and so may be read directly.
        self._input = PENDING
        self._fresh = b""  # This is the input while it is FRESH.
        self._unfinished_bytes = 0

    # The transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if isinstance(transport, Layer):
            self._info = transport.info
        else:
            self._info = unix_connection_info(
                cast(asyncio.Transport, transport), self._shared.connection_limits
            )
            self._fd = transport.get_extra_info("socket").fileno()
        self._shared.open[self] = None
        self._login.identify(self._info, self._fail)
        if not self._login.logged_in:
            self._framer.limit_bytes = min(self._limits.frame_bytes_before_auth, self._limits.frame_bytes)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _LARGE_READ if self._login.logged_in and self._budget.has_shared_input() else _SMALL_READ

    def buffer_updated(self, nbytes: int) -> None:
        if self._state < FAILED:
            self._feed(_LARGE_READ[:nbytes])
            self._engine_loop.activate(self)

    def data_received(self, data: Data) -> None:
        if self._state < FAILED:
            self._feed(data)
            self._engine_loop.activate(self)

    def connection_lost(self, exc: Exception | None) -> None:
        transport = self._transport
        super().connection_lost(exc)
        if exc and transport and self._state < FAILED and self._fd is not None:
            read_rest(transport, self)
        self._login.leave()
        self._shared.open.pop(self, None)

    # The engine calls these.

    def is_clear(self) -> bool:
        # Finding out whether a message is small means loading it, for which there may be no memory.
        return not self._blocked and self._state < ENDED and not self._budget.is_tight()

    def keeps_up(self) -> bool:
        # Watchers share their frames, so one that has taken all so far may have another beyond the budget.
        if self._state >= ENDED or not self._transport:
            return False
        if not self._blocked:
            self._prefetch = False
            return True
        may_lag = self._budget.may_use_spare_output(self, self._prefetch)
        return may_lag and self._transport.get_write_buffer_size() < _LAG_BYTES

    def holds_messages(self) -> bool:
        engine = self._engine_loop.engine
        return engine is not None and engine.state.workers.held_by(self._client) > 0

    def _reserve_reply(self, wait: bool) -> bool:
        self._prefetch = self._prefetch and self._blocked
        # What it has reserved in an earlier turn is for the command that is still running.
        has_room = self._budget.has_spare_output(self._prefetch) or (
            self._reply_reserved and not self._requests.held_bytes
        )
        self._reply_reserved |= has_room
        self._requests.needs_reply_room = wait and not has_room
        return has_room

    # The engine loop calls these.

    def client(self) -> Client:
        return self._client

    def backlog_bytes(self) -> int:
        return _TURN_BYTES if self._requests.is_running() else self._framer.buffered_bytes + len(self._fresh)

    def work(self, engine: Engine | None) -> int:
        requests, framer, taken_bytes = self._requests, self._framer, 0
        if self._woken and engine:
            self._woken = False
            engine.wake(self._client)
        try:
            if self._input is FRESH:
                # The usual turn brings one whole frame, which is handled without the cost of the loop.
                may_take = self._state is READING and not self._blocked
                if may_take and (frame := framer.decode_single(self._fresh)):
                    self._input, self._fresh = PENDING, b""
                    if requests.take(engine, frame, framer.frame_bytes):
                        self._input = IDLE
                    if self._reply_reserved:
                        self._count_replies()
                    return framer.frame_bytes + requests.held_bytes
                self._feed_fresh()
            if requests.deferred and not self._client.consumes:
                self._client.consumes = framer.holds(_ACKS)
            if self._input is PENDING and self._may_resume() and requests.resume(engine):
                self._count_unfinished()
                if self._state < FAILED and self._budget.may_decode(self, framer.buffered_bytes):
                    taken_bytes = self._take_frames(engine)
                    self._count_unfinished()
        except BadFrame as fault:
            self._fail(fault)
        if self._state is not READING and self._is_finished():
            if framer.buffered_bytes and self._state is ENDED:
                cut_short = Refused(Code.INVALID, "the connection ended in the middle of a frame")
                requests.refuse(None, cut_short, last=True)
                self._state = FAILED
            if engine:
                engine.disconnect(self._client, "the worker's connection closed")
        if self._reply_reserved:
            self._count_replies()
        return taken_bytes + requests.held_bytes

    def poll_socket(self, most_bytes: int = ALLOWANCE_BYTES) -> bool:
        transport = self._transport
        if self._state is not READING or self._fd is None or not transport or transport.is_closing():
            return False
        try:
            data = os.read(self._fd, most_bytes)
        except OSError:
            return False
        if data:
            self._feed(data)
            return True
        return False

    def after_commit(self) -> None:
        if replies := self._requests.replies():
            self.send(replies)
            if self._blocked:
                self._unread_bytes += len(replies)
        if self._reply_reserved:
            self._count_replies()
            self._reply_reserved = self._requests.is_building_reply()
        if self._input is not IDLE or self._state is not READING:
            self._adjust_flow()

    def recover(self) -> None:
        self._requests.recover()
        self._engine_loop.activate(self)

    # The daemon calls these.

    def drain_for_shutdown(self) -> None:
        """Let a frame that waits for room pass the limit, since it would otherwise be lost."""
        self._client.consumes = True
        self._engine_loop.activate(self)

    def close_not_leader(self, cause: str) -> None:
        """Close, because another node leads. A deferred frame is dropped, so it is not stored long after."""
        self._requests.drop_unconfirmable()
        self._fail(BadFrame(Code.UNAVAILABLE, cause))

    def _feed(self, data: Data) -> None:
        self._moves += 1
        if self._input is IDLE and len(data) < ALLOWANCE_BYTES:
            self._input, self._fresh = FRESH, bytes(data)
            return
        self._feed_fresh()
        if (size_bytes := self._framer.feed(data)) >= ALLOWANCE_BYTES:
            self._throttle_input(size_bytes, self._login.logged_in, self._client.consumes)

    def _feed_fresh(self) -> None:
        self._framer.feed(self._fresh)
        self._input, self._fresh = PENDING, b""

    def _take_frames(self, engine: Engine | None) -> int:
        """Handle its share of a turn, and return the size of those frames."""
        requests, framer, login = self._requests, self._framer, self._login
        now_ns, until_ns = self._engine_loop.clock.real_ns, self._engine_loop.share.until_ns
        reply_bytes = _TURN_BYTES if self._budget.has_spare_output(self._prefetch) else SMALL_REPLY_BYTES
        taken_bytes, frames_left = 0, _TURN_FRAMES
        while frames_left and taken_bytes < _TURN_BYTES and requests.held_bytes < reply_bytes:
            frames_left -= 1
            if (self._blocked and not self._may_reply()) or (taken_bytes and now_ns() > until_ns):
                break
            if login.logged_in:
                framer.limit_bytes = self._limits.frame_bytes
            elif requests.has_too_many_refusals():
                raise BadFrame(Code.DENIED, "too many frames were refused; log in first, with AUTH")
            try:
                frame = framer.pull()
            except BadFrame as fault:
                if fault.fatal:
                    raise
                requests.refuse(fault.id, fault)
                self._half_sent_s = None
                continue
            except MemoryError:
                self._on_no_memory(memory.no_memory_for(framer.buffered_bytes))
                break
            if frame is None:
                if taken_bytes >= _STREAMING_BYTES and self.poll_socket(len(self.get_buffer(0))):
                    if self._state < FAILED:
                        continue
                    break
                self._input = EXHAUSTED
                if framer.buffered_bytes and self._transport and self._info.at_message_end:
                    raise BadFrame(Code.INVALID, "the message ended in the middle of a frame")
                break
            self._half_sent_s = None
            taken_bytes += framer.frame_bytes
            if not requests.take(engine, frame, framer.frame_bytes):
                break
            if login.logged_in and not framer.buffered_bytes and taken_bytes < _STREAMING_BYTES:
                self._input = EXHAUSTED if self._held_bytes else IDLE
                break
        return taken_bytes

    def _may_resume(self) -> bool:
        """A command that waits for room for its reply is not tried again until there is some."""
        return not self._requests.needs_reply_room or self._reserve_reply(True)

    def _count_unfinished(self) -> None:
        if (size_bytes := self._requests.unfinished_bytes()) != self._unfinished_bytes:
            self._unfinished_bytes = size_bytes
            self._budget.hold_unfinished(self, size_bytes)

    def _count_replies(self) -> None:
        requests = self._requests
        self._hold_output(requests.held_bytes + (_LARGE_REPLY_BYTES if requests.is_building_reply() else 0))

    def _adjust_flow(self) -> None:
        """Decide whether to close, to read, or to ask for another turn, and tell the budget what is held."""
        requests, buffered_bytes = self._requests, self._framer.buffered_bytes
        self._count_unfinished()
        if self._is_finished():
            self._framer = Framer(self._limits)
            self._finish()
        elif requests.deferred:
            self._wait_for_room(requests.deferred[1] + buffered_bytes)
        else:
            self._engine_loop.stop_waiting(self)
            self._budget.hold_deferred(self, 0)
            if self._login.logged_in:
                self._hold_input(buffered_bytes)
            if self._login.is_checking():
                self._set_reading(False)
            elif self._input <= EXHAUSTED:
                self._set_reading(self._budget.may_read(self, self._client.consumes))
                if self._login.logged_in and not buffered_bytes:
                    self._input = IDLE
            elif requests.needs_reply_room:
                if self._budget.may_use_spare_output(self, self._prefetch):
                    self._engine_loop.activate(self)
            elif requests.is_running() or (
                self._may_reply() and self._budget.may_decode(self, buffered_bytes)
            ):
                self._engine_loop.activate(self)
        self._time_half_sent(self._input is EXHAUSTED and buffered_bytes > 0)

    def _may_reply(self) -> bool:
        """Stop its frames if too many replies are unread. Deliveries do not count: acks must get through."""
        if self._unread_bytes < _UNREAD_ALLOWANCE_BYTES:
            return True
        if self._unread_bytes < _UNREAD_REPLY_BYTES and self._budget.may_write(self, self._prefetch):
            return True
        self._set_reading(False)
        return False

    def _wait_for_room(self, size_bytes: int) -> None:
        """Wait with a deferred frame. A little more is read, to see whether the client acks or has left."""
        self._hold_input(0)
        self._set_reading(self._framer.buffered_bytes < ALLOWANCE_BYTES)
        if self._framer.holds(_ACKS) and not self._client.consumes:
            self._engine_loop.activate(self)
        if self._state >= ENDED and self._transport and not self._framer.buffered_bytes:
            # It needs its socket no more. Without one it escapes Limits.Connections, so the budget bounds it.
            self.close()
            if self._budget.is_full_of_deferred():
                self._requests.deferred = None
                self._fail(BadFrame(Code.QUEUE_FULL, "too many frames wait for room (Limits.BufferedBytes)"))
                return
        self._held_bytes = size_bytes + _DEFERRED_OVERHEAD_BYTES
        self._budget.hold_deferred(self, self._held_bytes)
        self._engine_loop.wait_for_room(self)

    def _on_half_sent_timeout(self) -> None:
        limit_s = self._limits.frame_time_ns / 1e9
        self._fail(BadFrame(Code.INVALID, f"a frame stayed half sent for {limit_s:g}s (Limits.FrameTime)"))

    def _on_no_memory(self, refusal: Refused) -> None:
        self._fail(BadFrame(refusal.code, refusal.message, self._framer.leading_id()))

    def _on_eviction(self) -> None:
        log.warning("closing a connection that stalls while others wait for its share of BufferedBytes")
        if self._half_sent_s is not None:
            self._end_input(FAILED)

    def _fail(self, fault: BadFrame) -> None:
        """Send the error that ends the connection, and ignore the rest of its input."""
        if self._state >= FAILED:
            return
        auth_id = self._requests.abandon_login()
        self._requests.refuse(fault.id if auth_id is None else auth_id, fault, last=True)
        self._set_reading(False)
        self._end_input(FAILED)

    def _is_finished(self) -> bool:
        if self._state < ENDED or self._requests.deferred or self._requests.is_running():
            return False
        return self._input <= EXHAUSTED or self._state >= FAILED
