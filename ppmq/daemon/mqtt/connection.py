"""Serves an MQTT client. It feeds the input to the state machine, and enforces the keep-alive."""

import asyncio
from typing import cast

from ppmq.config.listeners import MqttSettings
from ppmq.daemon.logs import log
from ppmq.daemon.net.base_connection import ENDED, READING, BaseConnection, Connections
from ppmq.daemon.net.buffer_budget import ALLOWANCE_BYTES
from ppmq.daemon.net.connection_info import unix_connection_info
from ppmq.daemon.net.layer import Data, Layer
from ppmq.engine.core.access import Access
from ppmq.engine.engine import Engine
from ppmq.engine.mqtt_sessions.session import BRIDGE_USER
from ppmq.mqtt.codec.reasons import FatalProtocolError, Reason
from ppmq.mqtt.state_machine import MqttStateMachine, Stage
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import KIB

_TURN_BYTES = 128 * KIB
_LARGE_BYTES = 64 * KIB
_UNREAD_ANSWERED_BYTES = 1024 * KIB  # We handle this much input from a client that reads none of our answers.

# The loop reads into these and hands them over at once, so all connections share them.
_LARGE_READ = memoryview(bytearray(_TURN_BYTES))
_SMALL_READ = _LARGE_READ[: 4 * KIB]


class MqttConnection(BaseConnection, asyncio.BufferedProtocol):
    __slots__ = ("_checking", "_connack_sent", "_fault", "_heard_s", "_info", "_keep_alive_timer", "_machine")

    TURN_BYTES = _TURN_BYTES

    def __init__(self, shared: Connections, listener: MqttSettings) -> None:
        super().__init__(shared)
        self._machine = MqttStateMachine(self, listener)
        self._checking: asyncio.Task[FatalProtocolError | None] | None = None
        self._fault: FatalProtocolError | None = None  # An error found between turns waits here for the next.
        self._connack_sent = self._gets_large = False
        self._heard_s = 0.0  # Its last whole packet came at this time.
        self._keep_alive_timer: asyncio.TimerHandle | None = None

    # The transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if isinstance(transport, Layer):
            self._info = transport.info
        else:
            limits = self._shared.connection_limits
            self._info = unix_connection_info(cast(asyncio.Transport, transport), limits)

    def get_buffer(self, sizehint: int) -> memoryview:
        is_open = self._machine.stage is Stage.OPEN
        return _LARGE_READ if is_open and self._budget.has_shared_input() else _SMALL_READ

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_LARGE_READ[:nbytes])

    def data_received(self, data: Data) -> None:
        machine = self._machine
        if machine.stage is Stage.OVER:
            return
        machine.framer.feed(data)
        self._moves += 1
        self._engine_loop.activate(self)
        if (size_bytes := len(machine.framer)) >= ALLOWANCE_BYTES:
            self._throttle_input(size_bytes, machine.stage is Stage.OPEN, may_ack=True)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._info.slot.leave()
        if self._checking:
            self._checking.cancel()

    # The state machine calls these.

    def take_slot(self, anonymous: bool) -> bool:
        if self._transport and not self._info.slot.take(anonymous=anonymous):
            return False
        self._shared.authenticator.authenticated[self] = None
        return True

    def proven_user(self) -> str | None:
        info, authenticator = self._info, self._shared.authenticator
        if local := info.credentials:
            if not authenticator.of_uid(local.uid, local.account).admin:
                raise FatalProtocolError(Reason.NOT_AUTHORIZED, "running a bridge needs Admin")
            return BRIDGE_USER
        try:
            return None if info.common_names is None else authenticator.of_certificate(info.common_names).user
        except Refused as refusal:
            raise FatalProtocolError(Reason.NOT_AUTHORIZED, refusal.message) from None

    def takes_passwords(self) -> bool:
        return self._shared.authenticator.takes_passwords

    def check_password(self, user: str, password: str) -> None:
        self._checking = asyncio.create_task(self._check(user, password))
        self._checking.add_done_callback(lambda _: self.wake())

    def flush(self) -> None:
        if data := self._machine.encoder.take():
            self._gets_large = len(data) >= _LARGE_BYTES or (self._gets_large and self.holds_messages())
            self.send(data)

    def warn(self, cause: str) -> None:
        log.warning("%s: %s", self._who(), cause)

    # Repeats are held back by the place that logs, so neither of these can hide the other, or a warning.

    def log_connect(self, details: str) -> None:
        log.info("%s connected: %s", self._who(), details)

    def log_disconnect(self, cause: str) -> None:
        log.info("%s disconnected: %s", self._who(), cause)

    # The engine loop calls these.

    def client(self) -> None:
        """Return nothing, since a new engine loads the session from the store."""

    def work(self, engine: Engine | None) -> int:
        machine, engine_loop = self._machine, self._engine_loop
        sessions = engine.state.sessions if engine else None
        self._limits = engine_loop.settings.limits  # A reload applies to open MQTT connections too.
        if self._fault:
            machine.fail(sessions, self._fault)
        if self._checking and self._checking.done():
            checked, self._checking = self._checking, None
            if checked.cancelled():
                machine.end(sessions, None)
            else:
                machine.checked(sessions, checked.result())
                self._heard_s = engine_loop.clock.now_s()
        before_bytes = len(machine.framer)
        if machine.work(sessions, self._limits):
            self._heard_s, self._half_sent_s = engine_loop.clock.now_s(), None
            self._unread_bytes += before_bytes - len(machine.framer) if self._blocked else 0
        if self._state >= ENDED and not (machine.has_work() or machine.stage is Stage.CHECKING):
            machine.end(sessions, "its connection ended without a DISCONNECT")
        if self._woken and sessions:
            self._woken = False
            machine.wake(sessions)
        return before_bytes - len(machine.framer)

    def backlog_bytes(self) -> int:
        return len(self._machine.framer)

    def holds_messages(self) -> bool:
        session, engine = self._machine.session, self._engine_loop.engine
        sessions = engine and engine.state.sessions
        return bool(session and sessions and sessions.router.queues.has_in_flight(session))

    def poll_socket(self) -> bool:
        return False

    def after_commit(self) -> None:
        machine = self._machine
        self.flush()
        if machine.stage is Stage.OVER:
            self._finish()
            return
        is_open, has_work, size_bytes = machine.stage is Stage.OPEN, machine.has_work(), len(machine.framer)
        if is_open:
            self._connack_sent = True
            self._hold_input(size_bytes)
        if has_work:
            self._engine_loop.activate(self)
        elif machine.stage is Stage.CHECKING or self._unread_bytes >= _UNREAD_ANSWERED_BYTES:
            self._set_reading(False)
        else:
            self._set_reading(self._budget.may_read(self, True))
        self._time_half_sent(is_open and size_bytes > 0 and not has_work)
        if machine.keep_alive_s and self._keep_alive_timer is None:
            self._check_keep_alive()

    def recover(self) -> None:
        """Disconnect, since only a new connection makes the client send again what was not acknowledged."""
        if self._machine.stage in (Stage.OPEN, Stage.OVER):
            self._machine.encoder.take()
            self.disconnect(Reason.UNSPECIFIED_ERROR, "the store failed or moved; connect again")

    # The daemon calls these.

    def disconnect(self, reason: Reason, cause: str) -> None:
        """Close between two turns. The next engine treats the session's connection as lost."""
        machine = self._machine
        if machine.session:
            machine.session.sink = None
            if self._connack_sent:
                machine.send_disconnect(reason, cause)
        machine.end(None, cause)
        self.flush()
        self._finish()

    def review_rights(self) -> None:
        session, authenticator, info = self._machine.session, self._shared.authenticator, self._info
        if local := info.credentials:
            is_admitted = authenticator.of_uid(local.uid, local.account).admin
        else:
            access = session and Access(session.entry.user, by_certificate=info.common_names is not None)
            is_admitted = not access or authenticator.rights_now(access) is not None
        if not is_admitted:
            self._fail(Reason.NOT_AUTHORIZED, "its user has left the config")

    def _who(self) -> str:
        who = f" {quoted(client_id)}" if (client_id := self._machine.client_id) else ""
        if session := self._machine.session:
            who += f" of user {quoted(session.entry.user)}"
        return f"MQTT client{who} at {self._info.slot.host or 'the Unix socket'}"

    async def _check(self, user: str, password: str) -> FatalProtocolError | None:
        try:
            await self._shared.authenticator.log_in(user, password, self._info.slot.host)
        except Refused as refusal:
            busy = refusal.code == Code.UNAVAILABLE
            reason = Reason.SERVER_BUSY if busy else Reason.BAD_USER_NAME_OR_PASSWORD
            return FatalProtocolError(reason, refusal.message)
        return None

    def _check_keep_alive(self) -> None:
        loop, now_s = self._engine_loop.loop, self._engine_loop.clock.now_s()
        if self._machine.has_work() or not (self._state is READING or self._blocked):
            self._heard_s = now_s  # The client is not to blame for time in which we do not read.
        if (left_s := self._heard_s + 1.5 * self._machine.keep_alive_s - now_s) > 0:
            self._keep_alive_timer = loop.call_later(left_s + 0.001, self._check_keep_alive)
        else:
            self._fail(Reason.KEEP_ALIVE_TIMEOUT, "it was silent for 1.5 times its keep-alive")

    def _on_half_sent_timeout(self) -> None:
        if not self._machine.has_work():
            self._fail(Reason.UNSPECIFIED_ERROR, "a packet stayed half sent (Limits.FrameTime)")

    def _on_no_memory(self, refusal: Refused) -> None:
        self._set_reading(False)
        self._fail(
            Reason.PACKET_TOO_LARGE if refusal.code == Code.TOO_LARGE else Reason.SERVER_BUSY, refusal.message
        )

    def _on_eviction(self) -> None:
        self.warn("closing: it stalls while others wait for its share of BufferedBytes")

    def _fail(self, reason: Reason, cause: str) -> None:
        self._fault = FatalProtocolError(reason, cause)
        self.wake()

    def _finish(self) -> None:
        self._shared.authenticator.authenticated.pop(self, None)
        if self._keep_alive_timer:
            self._keep_alive_timer.cancel()
        if self._checking:
            self._checking.cancel()
        super()._finish()
