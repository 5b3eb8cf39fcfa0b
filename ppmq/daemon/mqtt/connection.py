"""An MQTT client's connection: its bytes in and out, its clocks, and when to stop reading."""

import asyncio
from typing import cast

from ppmq.config.listeners import MqttSettings
from ppmq.daemon.logs import log
from ppmq.daemon.native.connection import Connections
from ppmq.daemon.net.buffer_budget import ALLOWANCE_BYTES
from ppmq.daemon.net.connection_limits import ConnectionSlot
from ppmq.daemon.net.layer import Data
from ppmq.engine.access import Access
from ppmq.engine.engine import Engine
from ppmq.mqtt.codec.reasons import FatalProtocolError, Reason
from ppmq.mqtt.state_machine import MqttStateMachine, Stage
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import KIB

_TURN_BYTES = 128 * KIB
_UNREAD_ANSWERED_BYTES = 1024 * KIB  # of its packets, while it reads none of our answers

# The loop reads into these and hands them over at once, so all connections share them.
_LARGE_READ = memoryview(bytearray(_TURN_BYTES))
_SMALL_READ = _LARGE_READ[: 4 * KIB]


class MqttConnection:
    """Feeds the bytes of a socket to an MqttStateMachine, and writes what that answers."""

    __slots__ = (
        "_blocked",
        "_checking",
        "_ended",
        "_fault",
        "_half_sent_s",
        "_heard_s",
        "_machine",
        "_progress",
        "_reading",
        "_shared",
        "_slot",
        "_timer",
        "_timer_s",
        "_transport",
        "_unread_bytes",
        "_welcomed",
        "_woken",
    )

    def __init__(self, shared: Connections, listener: MqttSettings) -> None:
        self._shared = shared
        self._machine = MqttStateMachine(self, listener)
        self._transport: asyncio.Transport | None = None
        self._checking: asyncio.Task[FatalProtocolError | None] | None = None
        self._fault: FatalProtocolError | None = None  # found between two turns
        self._reading = True
        self._ended = False  # no more input will come
        self._blocked = False  # the client does not take our bytes as fast as we write them
        self._unread_bytes = 0
        self._woken = False
        self._welcomed = False  # its CONNACK has left
        self._heard_s = 0.0  # when its last whole packet came
        self._half_sent_s = 0.0  # since when we wait for the rest of one
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = 0.0
        self._progress: tuple[int, int] | None = None

    # The socket's side

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=0)
        self._slot: ConnectionSlot = transport.get_extra_info("seat")
        self._shared.engine_loop.sources[self] = None

    def get_buffer(self, sizehint: int) -> memoryview:
        is_open = self._machine.stage is Stage.OPEN
        return _LARGE_READ if is_open and self._shared.budget.has_shared_input() else _SMALL_READ

    def data_received(self, data: Data) -> None:
        machine, budget = self._machine, self._shared.budget
        if machine.stage is Stage.OVER:
            return
        machine.framer.feed(data)
        self._progress = None
        self._shared.engine_loop.activate(self)
        if (size_bytes := len(machine.framer)) >= ALLOWANCE_BYTES:
            if machine.stage is Stage.OPEN:
                budget.hold_input(self, size_bytes)
            if (
                machine.stage is not Stage.OPEN
                or size_bytes >= _TURN_BYTES
                or not budget.may_read(self, True)
            ):
                self._read(False)

    def eof_received(self) -> bool:
        self._ended = True
        self.wake()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._ended, self._blocked = None, True, False
        self._shared.budget.hold_output(self, 0)
        if self._checking:
            self._checking.cancel()
        self.wake()

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked, self._unread_bytes, self._progress = False, 0, None
        self._shared.budget.hold_output(self, 0)
        self.wake()

    # The conversation's side

    def take_slot(self, anonymous: bool) -> bool:
        if self._transport and not self._slot.take(anonymous=anonymous):
            return False
        self._shared.authenticator.authenticated[self] = None
        return True

    def check_password(self, user: str, password: str) -> None:
        self._checking = asyncio.create_task(self._check(user, password))
        self._checking.add_done_callback(lambda _: self.wake())

    def has_room(self) -> bool:
        return not (self._blocked or self._ended) and self._shared.budget.may_write(self)

    def flush(self) -> None:
        data, transport = self._machine.encoder.take(), self._transport
        if data and transport and not transport.is_closing():
            transport.write(data)
            if self._blocked:
                self._shared.budget.hold_output(self, transport.get_write_buffer_size())

    def wake(self) -> None:
        if self in self._shared.engine_loop.sources:
            self._woken = True
            self._shared.engine_loop.activate(self)

    def warn(self, cause: str) -> None:
        session = self._machine.session
        who = f" {quoted(session.client_id)} of user {quoted(session.entry.user)}" if session else ""
        log.warning("MQTT client%s at %s: %s", who, self._slot.host, cause)

    # The turn's side

    def client(self) -> None:
        """The next engine knows its session from the store."""

    def work(self, engine: Engine | None) -> None:
        machine, engine_loop = self._machine, self._shared.engine_loop
        sessions = engine.runtime.sessions if engine else None
        if self._fault:
            machine.fail(sessions, self._fault)
        if self._checking and self._checking.done():
            checked, self._checking = self._checking, None
            if checked.cancelled():
                machine.end(sessions)
            else:
                machine.checked(sessions, checked.result())
                self._heard_s = engine_loop.loop.time()
        before_bytes = len(machine.framer)
        if machine.work(sessions, engine_loop.settings.limits):
            self._heard_s, self._half_sent_s = engine_loop.loop.time(), 0.0
            self._unread_bytes += before_bytes - len(machine.framer) if self._blocked else 0
        if self._ended and not (machine.has_work() or machine.stage is Stage.CHECKING):
            machine.end(sessions)
        if self._woken and sessions:
            self._woken = False
            machine.wake(sessions)

    def poll_socket(self) -> bool:
        return False

    def after_commit(self) -> None:
        machine, budget = self._machine, self._shared.budget
        self.flush()
        if machine.stage is Stage.OVER:
            self._finish()
            return
        if machine.stage is Stage.OPEN:
            self._welcomed = True
            budget.hold_input(self, len(machine.framer))
        if machine.has_work():
            self._shared.engine_loop.activate(self)
        elif machine.stage is Stage.CHECKING or self._unread_bytes >= _UNREAD_ANSWERED_BYTES:
            self._read(False)
        else:
            self._read(budget.may_read(self, True))
            if machine.framer and self._reading and not self._half_sent_s:
                self._half_sent_s = self._shared.engine_loop.loop.time()
        self._set_timer()

    def recover(self) -> None:
        """Only a new connection tells the client that it must send again what was not acknowledged."""
        if self._machine.stage in (Stage.OPEN, Stage.OVER):
            self._machine.encoder.take()
            self.dismiss(Reason.UNSPECIFIED_ERROR, "the store failed or moved; connect again")

    def dismiss(self, reason: Reason, cause: str) -> None:
        """Between two turns. The next engine takes the session's connection for lost."""
        machine = self._machine
        if machine.session:
            machine.session.outlet = None
            if self._welcomed:
                machine.send_disconnect(reason, cause)
        machine.end(None)
        self.flush()
        self._finish()

    def review_rights(self) -> None:
        session, authenticator = self._machine.session, self._shared.authenticator
        if session and authenticator.rights_now(Access(session.entry.user)) is None:
            self._fail(FatalProtocolError(Reason.NOT_AUTHORIZED, "its user has left the config"))

    def evict_if_stuck(self) -> None:
        if self._transport and (self._blocked or self._half_sent_s):
            progress = (len(self._machine.framer), self._transport.get_write_buffer_size())
            if progress == self._progress:
                self.warn("closing: it stalls while others wait for its share of BufferedBytes")
                self._transport.abort()
            self._progress = progress

    async def _check(self, user: str, password: str) -> FatalProtocolError | None:
        try:
            await self._shared.authenticator.log_in(user, password, self._slot.host)
        except Refused as refusal:
            busy = refusal.code == Code.UNAVAILABLE
            return FatalProtocolError(
                Reason.SERVER_BUSY if busy else Reason.BAD_USER_NAME_OR_PASSWORD, refusal.message
            )
        return None

    def _read(self, wanted: bool) -> None:
        if wanted != self._reading and self._transport and not self._ended:
            self._reading = wanted
            if wanted:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def _deadline(self) -> tuple[float, bool] | None:
        """When it has been silent for too long, and whether that is by its keep-alive."""
        deadlines = []
        if keep_alive_s := self._machine.keep_alive_s:
            deadlines.append((self._heard_s + 1.5 * keep_alive_s, True))
        if self._half_sent_s and self._machine.stage is Stage.OPEN:
            deadlines.append(
                (self._half_sent_s + self._shared.engine_loop.settings.limits.frame_time_ns / 1e9, False)
            )
        return min(deadlines, default=None)

    def _set_timer(self) -> None:
        if (self._timer is None or self._half_sent_s) and (deadline := self._deadline()):
            if self._timer and self._timer_s <= deadline[0]:
                return
            if self._timer:
                self._timer.cancel()
            loop, self._timer_s = self._shared.engine_loop.loop, deadline[0]
            self._timer = loop.call_later(deadline[0] - loop.time() + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, now_s = None, self._shared.engine_loop.loop.time()
        if self._machine.has_work() or not (self._reading or self._blocked):
            # Time for which we do not read is not the client's.
            self._heard_s, self._half_sent_s = now_s, 0.0
        if (deadline := self._deadline()) is None or deadline[0] > now_s:
            self._set_timer()
        elif deadline[1]:
            self._fail(
                FatalProtocolError(Reason.KEEP_ALIVE_TIMEOUT, "it was silent for 1.5 times its keep-alive")
            )
        else:
            self._fail(
                FatalProtocolError(Reason.UNSPECIFIED_ERROR, "a packet stayed half sent (Limits.FrameTime)")
            )

    def _fail(self, fault: FatalProtocolError) -> None:
        self._fault = fault
        self.wake()

    def _finish(self) -> None:
        shared = self._shared
        shared.engine_loop.sources.pop(self, None)
        shared.authenticator.authenticated.pop(self, None)
        shared.budget.forget(self)
        if self._timer:
            self._timer.cancel()
        if self._checking:
            self._checking.cancel()
        if transport := self._transport:
            transport.close()
            if self._blocked:
                shared.budget.hold_output(self, transport.get_write_buffer_size())
