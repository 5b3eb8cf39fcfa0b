"""A client that dialled in: its bytes in and out, and when to stop reading them."""

import asyncio
import os
import re
from collections import Counter
from typing import cast

from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.auth.login import Login
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.logs import log
from ppmq.daemon.native.request_stream import RequestStream
from ppmq.daemon.net.buffer_budget import ALLOWANCE_BYTES, BufferBudget
from ppmq.daemon.net.connection_limits import ConnectionLimits
from ppmq.daemon.net.layer import Data
from ppmq.daemon.net.listeners import read_rest
from ppmq.engine.access import NOTHING
from ppmq.engine.client import Client
from ppmq.engine.engine import Engine
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.framer import BadFrame, Framer
from ppmq.protocol.limits import KIB

# One connection's share of a turn
_TURN_FRAMES = 512
_TURN_BYTES = 256 * KIB
_STREAMING_BYTES = 8 * KIB  # by the time that this much is handled, more may have come
_UNREAD_REPLY_BYTES = 256 * KIB
_LAG_BYTES = 1024 * KIB  # by which a watcher may fall behind the live flow
_DEFERRED_OVERHEAD_BYTES = 4 * KIB
_ACKS = re.compile(rb'[{,]\s*"acks"\s*:\s*\[\s*["0-9]', re.IGNORECASE)

# The loop reads into these and hands them over at once, so all connections share them.
_LARGE_READ = memoryview(bytearray(_TURN_BYTES))
_SMALL_READ = _LARGE_READ[:ALLOWANCE_BYTES]


class Connections:
    """What all connections share."""

    def __init__(self, engine_loop: EngineLoop, budget: BufferBudget, authenticator: Authenticator) -> None:
        self.engine_loop = engine_loop
        self.authenticator = authenticator
        self.connection_limits = ConnectionLimits(engine_loop.settings.limits)
        self.budget = budget
        self.open: dict[NativeConnection, None] = {}
        self.refusals: Counter[str] = Counter()


class NativeConnection(asyncio.BufferedProtocol):
    def __init__(self, shared: Connections) -> None:
        self._shared, self._engine_loop, self._budget = shared, shared.engine_loop, shared.budget
        self._limits = shared.engine_loop.settings.limits
        self._framer = Framer(self._limits)
        self._client = Client(self, NOTHING)
        self._login = Login(self._client, shared.authenticator, shared.connection_limits, self.wake)
        self._requests = RequestStream(self._client, self._login, shared.refusals)
        self._transport: asyncio.Transport | None = None
        self._fd: int | None = None  # of a Unix socket, where no layer lies between it and us
        self._reading = True
        self._starving = False  # it has no whole frame left
        self._ended = False  # no more input will come
        self._broken = False  # what is left of the input is ignored
        self._blocked = False  # the client does not take our bytes as fast as we write them
        self._unread_reply_bytes = 0  # written while it was blocked
        self._woken = False
        # Two short cuts for the usual turn, in which it sends a few whole frames and nothing else happens.
        self._unburdened = False  # logged in and being read; the last turn left no frame or part of one
        self._at_rest = False  # this turn has left it so
        self._half_sent_s: float | None = None  # since when we wait for the rest of a frame
        self._half_sent_timer: asyncio.TimerHandle | None = None
        self._progress: tuple[int, int] | None = None

    # The socket's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=0)
        if not transport.get_extra_info("seat"):
            self._fd = transport.get_extra_info("socket").fileno()
        self._engine_loop.sources[self] = None
        self._shared.open[self] = None
        self._login.identify(self._transport, self._fail)
        if not self._login.logged_in:
            self._framer.limit_bytes = min(self._limits.frame_bytes_before_auth, self._limits.frame_bytes)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _LARGE_READ if self._login.logged_in and self._budget.has_shared_input() else _SMALL_READ

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_LARGE_READ[:nbytes])

    def data_received(self, data: Data) -> None:
        if not self._broken:
            self._take_in(data)
            self._engine_loop.activate(self)

    def eof_received(self) -> bool:
        self._ended = True
        self._engine_loop.activate(self)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        transport, self._transport = self._transport, None
        if exc and transport and not self._broken and self._fd is not None:
            read_rest(transport, self)
        self._login.leave()
        self._ended, self._blocked, self._unread_reply_bytes = True, False, 0
        self._shared.open.pop(self, None)
        self._budget.hold_output(self, 0)
        if self in self._engine_loop.sources:
            self._engine_loop.activate(self)

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked, self._unread_reply_bytes, self._progress = False, 0, None
        self._budget.hold_output(self, 0)
        self.wake()

    # The engine's side

    def has_room(self) -> bool:
        return self.is_clear() and self._budget.may_write(self)

    def is_clear(self) -> bool:
        return not (self._blocked or self._ended)

    def keeps_up(self) -> bool:
        # Watchers share their frames, so one that has taken all so far may have another beyond the budget.
        if self._ended or not self._transport:
            return False
        if not self._blocked:
            return True
        return self._budget.may_lag(self) and self._transport.get_write_buffer_size() < _LAG_BYTES

    def send(self, frame: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame)
            if self._blocked:
                self._budget.hold_output(self, self._transport.get_write_buffer_size())

    # The turn's side

    def client(self) -> Client:
        return self._client

    def work(self, engine: Engine | None) -> None:
        requests, framer = self._requests, self._framer
        if self._woken and engine:
            self._woken = False
            engine.wake(self._client)
        if requests.deferred and not self._client.consumes:
            self._client.consumes = framer.holds(_ACKS)
        try:
            if self._unburdened and not (self._blocked or self._ended) and (frame := framer.pull_lone()):
                self._at_rest = self._starving = requests.take(engine, frame, framer.frame_bytes)
                if self._at_rest:
                    return
            elif requests.resume(engine) and not self._broken:
                self._take_frames(engine)
        except BadFrame as fault:
            self._fail(fault)
        self._at_rest = self._unburdened and self._starving and not (self._ended or framer.buffered_bytes)
        if not self._at_rest and self._is_finished():
            if framer.buffered_bytes and not self._broken:
                requests.refuse(
                    None, Refused(Code.INVALID, "the connection ended in the middle of a frame"), True
                )
                self._broken = True
            if engine:
                engine.disconnect(self._client, "the worker's connection closed")

    def poll_socket(self) -> bool:
        return self._read_now(_SMALL_READ)

    def after_commit(self) -> None:
        requests = self._requests
        if replies := requests.replies():
            self.send(replies)
            if self._blocked:
                self._unread_reply_bytes += len(replies)
        if self._at_rest:
            return
        if self._is_finished():
            self._finish()
        elif requests.deferred:
            self._wait_for_room(requests.deferred[1] + self._framer.buffered_bytes)
        else:
            self._engine_loop.stop_waiting(self)
            if self._budget.deferred_bytes:
                self._budget.hold_deferred(self, 0)
            if self._login.logged_in:
                self._budget.hold_input(self, self._framer.buffered_bytes)
            if self._login.is_checking():
                self._read(False)
            elif self._starving:
                self._read(self._budget.may_read(self, self._client.consumes))
            elif requests.is_running() or self._may_reply():
                self._engine_loop.activate(self)
        self._time_half_sent()
        self._unburdened = (
            self._starving and self._reading and self._login.logged_in and not self._framer.buffered_bytes
        )

    def recover(self) -> None:
        self._unburdened = False
        self._requests.recover()
        self._engine_loop.activate(self)

    def wake(self) -> None:
        if self in self._engine_loop.sources:
            self._woken = True
            self._engine_loop.activate(self)

    def evict_if_stuck(self) -> None:
        if self._transport and (self._blocked or self._half_sent_s):
            progress = (self._framer.buffered_bytes, self._transport.get_write_buffer_size())
            if progress == self._progress:
                log.warning(
                    "closing a connection that stalls while others wait for its share of BufferedBytes"
                )
                self._broken = self._half_sent_s is not None
                self._transport.abort()
            self._progress = progress

    def drain_for_shutdown(self) -> None:
        """The daemon stops: a frame that waits for room passes the limit rather than be lost."""
        self._client.consumes = True
        self._engine_loop.activate(self)

    def close_not_leader(self, cause: str) -> None:
        """The lead has moved. A frame that waits for room is given up, lest it be stored long after."""
        self._requests.deferred = None
        self._fail(BadFrame(Code.UNAVAILABLE, cause))

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def _read_now(self, into: memoryview) -> bool:
        """Without waiting for the loop to look. The caller then has it `work`."""
        transport = self._transport
        if not (self._reading and transport) or self._fd is None or self._ended or transport.is_closing():
            return False
        try:
            size_bytes = os.readv(self._fd, (into,))
        except OSError:
            return False
        if size_bytes:
            self._take_in(into[:size_bytes])
        return size_bytes > 0

    def _take_in(self, data: Data) -> None:
        buffered_bytes = self._framer.feed(data)
        self._starving, self._progress = False, None
        if buffered_bytes >= ALLOWANCE_BYTES:
            self._unburdened = False
            if not self._login.logged_in:
                self._read(False)
                return
            self._budget.hold_input(self, buffered_bytes)
            if buffered_bytes >= _TURN_BYTES or not self._budget.may_read(self, self._client.consumes):
                self._read(False)

    def _take_frames(self, engine: Engine | None) -> None:
        requests, framer, taken_bytes = self._requests, self._framer, 0
        for _ in range(_TURN_FRAMES):
            if (self._blocked and not self._may_reply()) or taken_bytes + len(requests.held) >= _TURN_BYTES:
                return
            if self._login.logged_in:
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
            if frame is None:
                if taken_bytes >= _STREAMING_BYTES and self._read_now(self.get_buffer(0)):
                    continue
                self._starving = True
                if framer.buffered_bytes and self._transport and self._transport.get_extra_info("whole"):
                    raise BadFrame(Code.INVALID, "the message ended in the middle of a frame")
                return
            self._half_sent_s = None
            taken_bytes += framer.frame_bytes
            if not requests.take(engine, frame, framer.frame_bytes):
                return
            if self._login.logged_in and not framer.buffered_bytes and taken_bytes < _STREAMING_BYTES:
                self._starving = True
                return

    def _may_reply(self) -> bool:
        """Only unread replies stop its frames. Unread deliveries must not, as its acks may be among them."""
        if not self._unread_reply_bytes:
            return True
        if self._unread_reply_bytes < _UNREAD_REPLY_BYTES and self._budget.may_write(self):
            return True
        self._read(False)
        return False

    def _wait_for_room(self, size_bytes: int) -> None:
        """Read on a little, to see whether it also acks, or has left."""
        self._budget.hold_input(self, 0)
        self._read(self._framer.buffered_bytes < ALLOWANCE_BYTES)
        if self._framer.holds(_ACKS) and not self._client.consumes:
            self._engine_loop.activate(self)
        if self._ended and self._transport and not self._framer.buffered_bytes:
            # It needs no socket any more, and so it is not Limits.Connections that bounds it.
            self.close()
            if self._budget.is_full_of_deferred():
                self._requests.deferred = None
                self._fail(BadFrame(Code.QUEUE_FULL, "too many frames wait for room (Limits.BufferedBytes)"))
                return
        self._budget.hold_deferred(self, size_bytes + _DEFERRED_OVERHEAD_BYTES)
        self._engine_loop.wait_for_room(self)

    def _read(self, wanted: bool) -> None:
        self._unburdened &= wanted
        if wanted != self._reading and self._transport and not self._ended:
            self._reading = wanted
            if wanted:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def _time_half_sent(self) -> None:
        """Time for which we do not read is not the client's."""
        if not (self._starving and self._framer.buffered_bytes and self._reading and not self._ended):
            self._half_sent_s = None
        elif self._half_sent_s is None:
            self._half_sent_s = self._engine_loop.loop.time()
            if self._half_sent_timer is None:
                self._check_half_sent()

    def _check_half_sent(self) -> None:
        self._half_sent_timer, limit_s = None, self._limits.frame_time_ns / 1e9
        if self._half_sent_s is None or not limit_s:
            return
        left_s = self._half_sent_s + limit_s - self._engine_loop.loop.time()
        if left_s > 0:
            self._half_sent_timer = self._engine_loop.loop.call_later(left_s + 0.001, self._check_half_sent)
        else:
            self._fail(
                BadFrame(Code.INVALID, f"a frame stayed half sent for {limit_s:g}s (Limits.FrameTime)")
            )

    def _fail(self, fault: BadFrame) -> None:
        if self._broken or self not in self._engine_loop.sources:
            return
        auth_id = self._requests.abandon_login()
        self._requests.refuse(fault.id if auth_id is None else auth_id, fault, last=True)
        self._read(False)
        self._broken = self._ended = True
        self._engine_loop.activate(self)

    def _is_finished(self) -> bool:
        if not self._ended or self._requests.deferred or self._requests.is_running():
            return False
        return self._starving or self._broken

    def _finish(self) -> None:
        self._engine_loop.sources.pop(self, None)
        self._engine_loop.stop_waiting(self)
        self._budget.forget(self)
        self._framer = Framer(self._limits)
        if self._half_sent_timer:
            self._half_sent_timer.cancel()
        if transport := self._transport:
            transport.close()
            if self._blocked:  # its last replies get as long as a frame would
                self._engine_loop.loop.call_later(self._limits.frame_time_ns / 1e9, transport.abort)
                self._budget.hold_output(self, transport.get_write_buffer_size())
