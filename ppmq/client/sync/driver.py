"""This driver runs a channel with a socket and a thread, which acks and reconnects in the background.

Waking the thread for a reply, only for it to wake the caller, would take much of a short call's time. So a
call that has the channel to itself, a *lone* call, polls the socket and reads its own reply, and the thread
watches only for the connection's end. In every other case the thread reads, and the callers wait for it.
"""

import contextlib
import functools
import select
import socket
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import NoReturn, TypeVar

from ppmq.client.core.channel import Call, Channel, Reply, Steps, Wait
from ppmq.client.core.forks import after_fork, notice_fork
from ppmq.client.endpoint import has_tls
from ppmq.client.sockets import dial, would_block_errors
from ppmq.protocol.errors import Error

T = TypeVar("T")

_CHUNK_BYTES = 256 << 10
_LONGEST_WAIT_SECONDS = 1e9
_CALLER_BYTES = 16 << 10  # A longer reply is left to the thread.
_CALLER_SECONDS = 0.1  # So is a slower one.
# Callers begin to read after this many lone calls in a row, because each change of reader wakes the thread.
_LONE_CALLS = 3


class ThreadDriver:
    """The driver's `lock` guards the channel and every use of the socket, which never blocks."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._would_block = would_block_errors(channel.endpoints)
        self._has_tls = any(map(has_tls, channel.endpoints))
        self._reset()
        _drivers.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._socket: socket.socket | None = None
        self._caller_poller = select.poll()
        # This socket pair exists while the thread runs. The thread polls one end, and a caller the other.
        self._wakeup: tuple[socket.socket, socket.socket] | None = None
        self._output: bytes | memoryview = b""
        self._written: list[int] = []  # These add up to the bytes of `_output` that are sent.
        # The thread is waiting for these socket events, and until this time.
        self._polling: tuple[int, float | None] = (0, None)

        self._unparsed: list[bytes] = []  # This is what a caller has read and left for the thread.
        self._lone_calls = 0  # This counts the latest calls in a row that had the channel to themselves.
        self._polled_call: Call | None = None  # The caller of this one is polling for its reply.
        self._caller_was_woken = False

    @property
    def lock(self) -> threading.RLock:
        notice_fork()
        return self._lock

    def call(self, frame: Reply) -> Call:
        """Send a frame that is safe to repeat, and return its call once that has a reply.

        This does what `run` does with `Channel.result`, in the fewest steps, for publishing and enqueuing.
        """
        notice_fork()
        channel, call = self.channel, None
        try:
            with self._lock:
                call = channel.submit(frame, True)
            self._await_reply(call, channel.timeout)
            if call.reply is None:
                raise channel.failure_of(call)
            return call
        except BaseException:
            with self._lock:
                if call:
                    channel.withdraw(call)
                self.pump()
            raise

    def run(self, steps: Steps[T]) -> T:
        """Run the steps and return their result. The caller may read the reply that they first wait for."""
        notice_fork()
        try:
            with self._lock:
                wait = next(steps)
                if not wait.call:
                    self._run_to_end(wait, steps)
            self._await_reply(wait.call, wait.seconds)
            with self._lock:
                self._run_to_end(next(steps), steps)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            with self._lock:
                steps.close()
                self.pump()

    def pump(self) -> None:
        """Act on what was just done to the channel. The caller holds the lock."""
        due = self.channel.tick()
        if self.channel.closed:
            self._changed.notify_all()
            self._wake_thread()
        elif self._wakeup is None:
            if self.channel.wants_connection():
                self._wakeup = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                threading.Thread(target=self._serve, args=self._wakeup, name="ppmq", daemon=True).start()
        elif self._socket:
            self._write(self._socket)
            events, wakes_at = self._polling
            is_due_sooner = due is not None and (wakes_at is None or due < wakes_at)
            if is_due_sooner or self._unparsed or self._events() & ~events:
                self._wake_thread()

    def abandon(self) -> None:
        """Have the channel closed soon. This takes no lock, because a finalizer may call it at any point."""
        self.channel.abandoned = True
        self._wake_thread()

    def _run_to_end(self, wait: Wait, steps: Steps[T]) -> NoReturn:
        """Run the steps while the thread reads, until they raise StopIteration."""
        while True:
            self._await_thread(wait.until, wait.seconds)
            wait = next(steps)

    def _await_thread(self, until: Callable[[], object], seconds: float | None) -> None:
        self.pump()
        self._changed.wait_for(until, None if seconds is None else min(seconds, _LONGEST_WAIT_SECONDS))

    def _await_reply(self, call: Call, seconds: float | None) -> None:
        """Send the call, and wait until it is done or the time is up.

        A caller never reads TLS, whose `recv` is Python code that Ctrl-C could interrupt with bytes in hand.
        """
        channel = self.channel
        try:
            with self._lock:
                connection, poller = self._socket, self._caller_poller
                is_lone = not (self._has_tls or self._polled_call) and channel.expects_only(call)
                self._lone_calls = self._lone_calls + 1 if is_lone else 0
                if self._lone_calls < _LONE_CALLS or call.is_done() or not connection:
                    self._await_thread(call.is_done, seconds)
                    return
                self._polled_call = call
                self._write(connection)
                # Usually the thread waits only for the connection's end, and there is nothing to tell it.
                if self._output or self._unparsed or channel.timers or self._polling[0] != select.POLLRDHUP:
                    self.pump()
            began = monotonic()
            poller.poll(
                1000 * (_CALLER_SECONDS if seconds is None else min(max(seconds, 0), _CALLER_SECONDS))
            )
            with self._lock:
                if connection is self._socket and channel.expects_only(call):
                    self._read_as_caller(connection)
                self._end_caller_poll(call)
                if call.reply is None or self._unparsed or channel.abandoned:
                    self._await_thread(call.is_done, seconds and seconds - (monotonic() - began))
        except BaseException:
            with self._lock:
                self._end_caller_poll(call)
            raise

    def _read_as_caller(self, connection: socket.socket) -> None:
        """Read whole frames. Leave anything else to the thread, such as half a frame, the end or an error."""
        try:
            if not (unparsed := self._unparsed):
                # One call reads and keeps the bytes, so that Ctrl-C cannot come between the two.
                unparsed += map(connection.recv, (_CALLER_BYTES,))
                if unparsed and unparsed[0][-1:] == b"\n":
                    self.channel.received(unparsed[0])
                    unparsed.clear()
        except (OSError, Error):
            pass

    def _end_caller_poll(self, call: Call) -> None:
        if call is self._polled_call:
            self._polled_call = None
            if call.reply is None and call.error is None:
                self._lone_calls = 0  # The thread must read the reply, even if the call is given up.
            if self._caller_was_woken and self._wakeup:
                with contextlib.suppress(BlockingIOError):
                    self._wakeup[1].recv(4096)
            self._caller_was_woken = False

    def _wake_caller(self, wakeup: socket.socket) -> None:
        """Wake a caller that is polling, because its reply will not come from the socket any more."""
        if self._polled_call and not self._caller_was_woken:
            self._caller_was_woken = True
            wakeup.send(b"!")

    def _wake_thread(self) -> None:
        if wakeup := self._wakeup:
            with contextlib.suppress(OSError):
                wakeup[1].send(b"!")

    def _serve(self, wakeup: socket.socket, caller_wakeup: socket.socket) -> None:
        channel = self.channel
        while True:
            cause: Exception | None = None
            try:
                with dial(channel.endpoint, channel.dial_seconds) as connection:
                    self._run_connection(connection, wakeup, caller_wakeup)
            except (OSError, Error) as error:
                cause = error
            with self._lock:
                channel.lost(cause)
                self._changed.notify_all()
                until = monotonic() + channel.next_backoff()
                while channel.wants_connection() and monotonic() < until:
                    self._changed.wait(until - monotonic())
                    channel.tick()
                if not channel.wants_connection():
                    self._close_wakeup()
                    return

    def _run_connection(
        self, connection: socket.socket, wakeup: socket.socket, caller_wakeup: socket.socket
    ) -> None:
        channel, poller = self.channel, select.poll()
        poller.register(wakeup, select.POLLIN)
        with self._lock:
            self._socket, self._output, self._written = connection, b"", []
            self._caller_poller = select.poll()
            self._caller_poller.register(connection, select.POLLIN)
            self._caller_poller.register(caller_wakeup, select.POLLIN)
            channel.hang_up = functools.partial(_hang_up, connection)
            channel.opened()
        try:
            readable = timed_out = False
            while True:
                with self._lock:
                    if (readable or self._unparsed) and not channel.closed and not self._read(connection):
                        return
                    if self._polled_call and self._polled_call.is_done():
                        self._wake_caller(wakeup)
                    if timed_out:
                        self._lone_calls = 0  # A heartbeat's reply has no caller to read it.
                    due = channel.tick()
                    if channel.closed:
                        return
                    self._write(connection)
                    self._polling = (self._events(), due)
                    poller.register(connection, self._polling[0])
                    self._changed.notify_all()
                ready = dict(poller.poll(None if due is None else max(0, due - monotonic()) * 1000))
                readable = bool(ready.get(connection.fileno(), 0) & ~select.POLLOUT)
                timed_out = not ready
                if wakeup.fileno() in ready:
                    wakeup.recv(4096)
        finally:
            with self._lock:
                self._socket, self._lone_calls = None, 0
                self._unparsed.clear()
                self._wake_caller(wakeup)

    def _events(self) -> int:
        """Return the socket events that the thread should wait for."""
        writing = select.POLLOUT if self._output else 0
        if self._lone_calls >= _LONE_CALLS and self.channel.expects_only(self._polled_call):
            return select.POLLRDHUP | writing
        return (select.POLLIN if self.channel.wants_input() else 0) | writing

    def _read(self, connection: socket.socket) -> bool:
        """Read once, and return False at the end of the stream.

        A chunk is larger than a TLS record, so no decrypted bytes stay behind where poll cannot see them.
        """
        try:
            data = self._unparsed.pop() if self._unparsed else connection.recv(_CHUNK_BYTES)
        except self._would_block:
            return True
        self.channel.received(data)
        return bool(data)

    def _write(self, connection: socket.socket) -> None:
        try:
            while self._output or self.channel.has_output():
                rest = memoryview(self._output)[sum(self._written) :] if self._output else b""
                rest = rest or self.channel.take_output()
                self._output, self._written = rest, []
                if not rest:
                    return
                chunk = rest if len(rest) <= _CHUNK_BYTES else memoryview(rest)[:_CHUNK_BYTES]
                # One call sends and notes the count, so that Ctrl-C cannot come between the two.
                self._written.extend(map(connection.send, (chunk,)))
                if self._written[0] == len(rest):
                    self._output = b""
        except self._would_block:
            pass
        except OSError:
            # The thread still reads to the end of the stream, because the daemon may have said why it closed.
            self._output = b""
        except BaseException:
            # A TLS socket's `send` is Python code, so the count may be lost.
            if has_tls(self.channel.endpoint):
                _hang_up(connection)
            raise

    def _close_wakeup(self) -> None:
        wakeup, self._wakeup = self._wakeup, None
        for end in wakeup or ():
            end.close()

    def reset_after_fork(self) -> None:
        """Drop the parent's socket, which would otherwise hide the parent's death from the daemon."""
        if self._socket:
            self._socket.close()
        self._close_wakeup()
        self._reset()
        self.channel.reset_after_fork()


def _hang_up(connection: socket.socket) -> None:
    """Shut the socket down, so that the thread reads the end of the stream."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()


def open_descriptors() -> set[int]:
    """Return the descriptors of all clients' sockets, which a fork gives up by itself."""
    sockets = [each for driver in _drivers for each in (driver._socket, *(driver._wakeup or ())) if each]
    return {each.fileno() for each in sockets}


def _after_fork() -> None:
    for driver in _drivers:
        driver.reset_after_fork()


after_fork(_after_fork)
