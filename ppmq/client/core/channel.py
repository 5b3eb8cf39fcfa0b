"""A channel matches requests with replies, and outlasts its connections to the daemon.

It does no I/O: a driver gives it bytes and events, and takes bytes from it. Work that waits is written as a
generator of `Wait`s, so the blocking and the asyncio client run the same code.
"""

import functools
import logging
import os
from collections import deque
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any, Protocol, TypeVar

from msgspec import DecodeError, Struct, json

from ppmq.client.core.heartbeat import Heartbeat
from ppmq.client.endpoint import Endpoint, has_tls
from ppmq.client.errors import Closed, Unavailable
from ppmq.client.messages import encode
from ppmq.protocol.errors import Code, Error, Refused
from ppmq.protocol.frames import VERSIONED_COMMANDS

log = logging.getLogger("ppmq.client")

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.01, 0.5
DIAL_SECONDS, LISTED_DIAL_SECONDS = 10.0, 3.0  # The second applies where there are other addresses to try.
_REMEMBERED_WARNINGS = 1000

T = TypeVar("T")
Reply = dict[str, Any]


class Wait(Struct):
    """A generator yields this to be resumed once `until()` is true, or after `seconds`."""

    until: Callable[[], object]
    seconds: float | None
    # If the wait is for this call alone, a driver may set its `on_done` and need not poll `until`.
    call: "Call | None" = None


Steps = Generator[Wait, None, T]


class Listener(Protocol):
    """A listener takes the frames that the daemon sends without being asked."""

    def opened(self) -> None:
        """A connection is ready. Whatever the listener submits now goes out before any other call."""

    def pushed(self, line: bytes) -> None: ...

    def lost(self, error: Error | None) -> None:
        """The connection is gone.

        If there is an `error`, the channel will not reconnect for this listener.
        """

    def is_full(self) -> bool: ...

    def release(self) -> None:
        """Nobody will read any more, so close the channel as soon as that harms nothing."""


class Call:
    """A call is one request, with its reply or its error once that has come."""

    __slots__ = ("error", "id", "line", "on_done", "on_wire", "raw", "repeatable", "reply", "uncertain")

    def __init__(
        self, number: int, line: bytes, repeatable: bool, on_done: Callable[["Call"], None] | None
    ) -> None:
        self.id = number
        self.line = line
        self.repeatable = repeatable
        self.on_done = on_done
        self.raw = False  # If this is set, `reply` holds only the undecoded frame, under the key "raw".
        self.on_wire = False
        self.uncertain = False  # This is set if an earlier sending may have taken effect.
        self.reply: Reply | None = None
        self.error: Error | None = None

    def is_done(self) -> bool:
        return self.reply is not None or self.error is not None


class _ErrorBody(Struct):
    code: str
    message: str


class _Envelope(Struct):
    id: int | None = None
    # An error that names a topic belongs to a watch, and does not end the connection.
    topic: str | None = None
    error: _ErrorBody | None = None
    warning: str | None = None


_decode_envelope = json.Decoder(_Envelope).decode


class Channel:
    """A channel logs in on each new connection, and then resends the calls that are safe to repeat."""

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self.endpoints = deque(endpoint.each())  # The one in use comes first.
        self.endpoint = self.endpoints[0]
        self.dial_seconds = LISTED_DIAL_SECONDS if endpoint.nodes else DIAL_SECONDS
        self.hang_up: Callable[[], None] | None = None  # A driver sets this while it has a connection.
        self._heartbeat = Heartbeat(self) if endpoint.nodes else None
        self.timeout = timeout
        self.listener: Listener | None = None
        self.closed = False
        self.abandoned = False  # A finalizer sets this flag, because it must not take a lock.
        self._reset()

    def _reset(self) -> None:
        self.ready = False  # This is set while the channel is connected and logged in.
        self.timers: dict[Callable[[], None], float] = {}
        self._calls: dict[int, Call] = {}
        self._unsent: deque[Call | bytes] = deque()
        self._login: Call | None = None
        self._input = bytearray()
        self._last_id = 0
        self._unavailable_reason: str | None = None  # This says why the daemon is not answering.
        self._close_reason: str | None = None
        self._backoff_seconds = 0.0
        # This counts the addresses in a row that failed in a way that a retry cannot mend.
        self._permanent_failures = 0

    # Commands and server streams use the methods below.

    def submit(self, frame: Reply, repeatable: bool, on_done: Callable[[Call], None] | None = None) -> Call:
        if self.closed:
            raise Closed("the connection is closed")
        call = self._new_call(frame, repeatable, on_done)
        self._calls[call.id] = call
        if self.ready:
            self._unsent.append(call)
        return call

    def send(self, frame: Reply) -> None:
        """Send a frame that gets no reply, if there is a connection."""
        if self.ready:
            self._unsent.append(encode(frame) + b"\n")

    def withdraw(self, call: Call) -> None:
        """Forget the call. If it has not gone out yet, it never will."""
        if self._calls.pop(call.id, None) and call in self._unsent:
            self._unsent.remove(call)

    def result(self, call: Call) -> Steps[Reply]:
        try:
            yield Wait(call.is_done, self.timeout, call)
        finally:
            self.withdraw(call)
        if call.reply is None:
            raise self.failure_of(call)
        return call.reply

    def failure_of(self, call: Call) -> Error:
        """Return the error for a call that has no reply when its caller stops waiting."""
        return call.error or self.timeout_error(call.on_wire or call.uncertain)

    def timeout_error(self, uncertain: bool = False) -> Unavailable:
        cause = f": {self._unavailable_reason}" if self._unavailable_reason else f" within {self.timeout:g} s"
        addresses = " or ".join(sorted(endpoint.address for endpoint in self.endpoints))
        return Unavailable(f"no answer from the daemon at {addresses}{cause}", uncertain)

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        self.timers.setdefault(action, monotonic() + seconds)

    def close(self) -> None:
        self.closed = True
        self._disconnect(Closed("the connection is closed"))

    def can_fail_over(self) -> bool:
        """Return whether the channel is reading, and another connection could repeat every call under way."""
        return self.wants_input() and all(call.repeatable for call in self._calls.values() if call.on_wire)

    def fail_over(self, reason: str) -> None:
        self._close_reason = reason
        if self.hang_up:
            self.hang_up()

    # A driver uses the methods below.

    def wants_connection(self) -> bool:
        return not self.closed and bool(self._calls or self.listener or self.timers)

    def wants_input(self) -> bool:
        return bool(self._calls) or not (self.listener and self.listener.is_full())

    def expects_only(self, call: Call | None) -> bool:
        """Return whether the channel is ready, and awaits no bytes other than the reply to this call."""
        own = call is not None and call.id in self._calls
        return self.ready and len(self._calls) == own and not (self.listener or self._input)

    def has_output(self) -> bool:
        return bool(self._unsent)

    def next_backoff(self) -> float:
        """Return the seconds to wait before a retry. They grow until the daemon answers a call."""
        self._backoff_seconds = longer_backoff(self._backoff_seconds)
        return self._backoff_seconds

    def tick(self) -> float | None:
        """Run the timers that are due, and return when the next one is, by the monotonic clock."""
        if self.abandoned and not self.closed:
            if self.listener:
                self.listener.release()
            elif not self._calls:
                self.close()
        if not self.timers:
            return None
        now = monotonic()
        for action in [action for action, due in self.timers.items() if due <= now]:
            if self.timers.pop(action, None) is not None:
                action()
        return min(self.timers.values(), default=None)

    def opened(self) -> None:
        if self._heartbeat:
            self._heartbeat.start()
        if self.endpoint.user is None:
            self._begin()
            return
        frame = {"command": "AUTH", "user": self.endpoint.user, "password": self.endpoint.password}
        self._login = self._new_call(frame, False, None)
        self._unsent.append(self._login)

    def take_output(self) -> bytes:
        """Return the bytes to send next.

        Call this only once the last output is written, so that nothing piles up for a daemon that does not
        read.
        """
        lines = []
        while self._unsent:
            item = self._unsent.popleft()
            if isinstance(item, Call):
                item.on_wire, item = True, item.line
            lines.append(item)
        return b"".join(lines)

    def received(self, data: bytes) -> None:
        """Take bytes from the socket. If this raises, the driver must end the connection and call `lost`."""
        if self._heartbeat and data:
            self._heartbeat.heard()
            self._permanent_failures = 0
        *lines, rest = data.split(b"\n")
        if lines and self._input:
            lines[0] = bytes(self._input) + lines[0]
            self._input.clear()
        self._input += rest
        try:
            for line in lines:
                self._read(line)
        except DecodeError as error:
            raise Unavailable(f"what answers at {self.endpoint.address} is no ppmq daemon: {error}") from None

    def lost(self, cause: Exception | None) -> None:
        """Record that a connection ended, or could not be made."""
        self.hang_up = None
        if self._heartbeat:
            self._heartbeat.stop()
        if not self.closed:
            self._record_loss(cause)
            self.endpoints.rotate(-1)
            self.endpoint = self.endpoints[0]

    def reset_after_fork(self) -> None:
        """Forget all work in a forked child, and send nothing to the daemon about it."""
        self._reset()
        if self.listener:
            self.listener.lost(Closed("this belongs to the parent process; make a new one after a fork"))

    def _record_loss(self, cause: Exception | None) -> None:
        if isinstance(cause, Error):
            self._disconnect(cause)
            return
        reason = self._close_reason or _describe(cause)
        self._permanent_failures = self._permanent_failures + 1 if _is_permanent(cause, self.endpoint) else 0
        if self._permanent_failures >= len(self.endpoints):
            self._disconnect(Unavailable(f"cannot connect to {self.endpoint.address}: {reason}"))
            return
        if self._unavailable_reason is None and self.wants_connection():
            log.info("waiting for the daemon at %s: %s", self.endpoint.address, reason)
        self._unavailable_reason = reason if self.wants_connection() else None
        self._disconnect(None)

    def _new_call(self, frame: Reply, repeatable: bool, on_done: Callable[[Call], None] | None) -> Call:
        self._last_id += 1
        given = {name: value for name, value in frame.items() if value is not None}
        given["id"] = self._last_id
        return Call(self._last_id, encode(given) + b"\n", repeatable, on_done)

    def _begin(self) -> None:
        waiting, self.ready = list(self._calls.values()), True
        if self.listener:
            self.listener.opened()
        self._unsent.extend(waiting)

    def _read(self, line: bytes) -> None:
        envelope = _decode_envelope(line)
        if envelope.id is None:
            if envelope.error and envelope.topic is None:
                self._on_closing_error(envelope.error)
            elif self.listener:
                self.listener.pushed(line)
        elif self._login and envelope.id == self._login.id:
            if envelope.error and envelope.error.code == Code.UNAVAILABLE:
                raise ConnectionError(envelope.error.message)
            if envelope.error:
                raise Refused(envelope.error.code, envelope.error.message)
            self._login = None
            self._begin()
        elif call := self._calls.get(envelope.id):
            if envelope.warning:
                _warn_once(envelope.warning)
            self._answered(call, envelope.error, line)

    def _answered(self, call: Call, refusal: _ErrorBody | None, line: bytes) -> None:
        call.on_wire = False
        if refusal and refusal.code == Code.UNAVAILABLE and call.repeatable:
            call.uncertain, self._unavailable_reason = True, refusal.message
            self.call_later(self.next_backoff(), self._resend)
            return
        self._unavailable_reason, self._backoff_seconds = None, 0.0
        if refusal:
            call.error = _explained(refusal)
        else:
            call.reply = {"raw": line} if call.raw else json.decode(line)
        self._finish(call)

    def _resend(self) -> None:
        if self.ready:
            unsent = set(self._unsent)
            self._unsent += [call for call in self._calls.values() if not call.on_wire and call not in unsent]

    def _on_closing_error(self, refusal: _ErrorBody) -> None:
        """Record why the daemon is ending the connection.

        A frame that was too large fails now, because resending it would only end the next connection too.
        """
        self._close_reason = refusal.message
        sent = [call for call in self._calls.values() if call.on_wire]
        if refusal.code == Code.TOO_LARGE and sent:
            call = max(sent, key=lambda call: len(call.line))
            if not call.uncertain:
                self.ready, call.error = False, Refused(refusal.code, refusal.message)
                self._finish(call)

    def _disconnect(self, error: Error | None) -> None:
        self.ready, self._login, self._close_reason = False, None, None
        self._unsent.clear()
        self._input.clear()
        if self.listener:
            self.listener.lost(error)
        for call in list(self._calls.values()):
            call.uncertain, call.on_wire = call.uncertain or call.on_wire, False
            if call.uncertain and (error or not call.repeatable):
                call.error = Unavailable(
                    f"lost the daemon at {self.endpoint.address}: {error or self._unavailable_reason}", True
                )
            else:
                call.error = error
            if call.error and call.id in self._calls:
                self._finish(call)

    def _finish(self, call: Call) -> None:
        self._calls.pop(call.id, None)
        if call.on_done:
            call.on_done(call)


def longer_backoff(backoff_seconds: float) -> float:
    return min(max(2 * backoff_seconds, _FIRST_BACKOFF_SECONDS), _LONGEST_BACKOFF_SECONDS)


@functools.lru_cache(_REMEMBERED_WARNINGS)
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _explained(refusal: _ErrorBody) -> Refused:
    if refusal.code == Code.UNKNOWN_COMMAND and any(name in refusal.message for name in VERSIONED_COMMANDS):
        return Refused(refusal.code, "the daemon is too old for order_key, at and postponing; upgrade it")
    return Refused(refusal.code, refusal.message)


def _is_permanent(cause: Exception | None, endpoint: Endpoint) -> bool:
    """Return whether a retry would fail in the same way."""
    if not has_tls(endpoint):
        return isinstance(cause, PermissionError)
    import ssl

    cut_off = isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return isinstance(cause, PermissionError | ssl.SSLError) and not cut_off


def _describe(cause: Exception | None) -> str:
    if cause is None:
        return "it closed the connection"
    if isinstance(cause, FileNotFoundError):
        return "there is no such socket; is `ppmq serve` running?"
    if isinstance(cause, ConnectionError | PermissionError) and cause.errno:
        return os.strerror(cause.errno)
    return str(cause) or type(cause).__name__
