"""This driver runs a channel with a socket and a thread, which acks and reconnects in the background."""

import contextlib
import functools
import os
import select
import socket
import threading
import weakref
from time import monotonic
from typing import TypeVar

from ppmq.client.core.channel import Channel, Steps
from ppmq.client.endpoint import Endpoint, has_tls, keep_alive
from ppmq.protocol.errors import Error

T = TypeVar("T")

_CHUNK_BYTES = 256 << 10
_LONGEST_WAIT_SECONDS = 1e9


class ThreadDriver:
    """The driver's `lock` guards the channel and every use of the socket, which never blocks."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._would_block: tuple[type[OSError], ...] = (BlockingIOError,)
        if any(map(has_tls, channel.endpoints)):
            import ssl

            self._would_block += (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        self._reset()
        _drivers.add(self)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        self._socket: socket.socket | None = None
        # This socket pair wakes the thread, and exists while the thread runs.
        self._wakeup: tuple[socket.socket, socket.socket] | None = None
        self._output = memoryview(b"")
        self._written: list[int] = []  # These add up to the bytes of `_output` that are sent.
        # The thread is waiting for these socket events, and until this time.
        self._polling: tuple[int, float | None] = (0, None)

    def run(self, steps: Steps[T]) -> T:
        with self.lock:
            try:
                while True:
                    wait = next(steps)
                    self.pump()
                    seconds = None if wait.seconds is None else min(wait.seconds, _LONGEST_WAIT_SECONDS)
                    self._changed.wait_for(wait.until, seconds)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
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
                threading.Thread(
                    target=self._serve, args=(self._wakeup[0],), name="ppmq", daemon=True
                ).start()
        elif self._socket:
            self._write(self._socket)
            events, wakes_at = self._polling
            if self._events() & ~events or (due is not None and (wakes_at is None or due < wakes_at)):
                self._wake_thread()

    def abandon(self) -> None:
        """Have the channel closed soon. This takes no lock, because a finalizer may call it at any point."""
        self.channel.abandoned = True
        self._wake_thread()

    def _wake_thread(self) -> None:
        if wakeup := self._wakeup:
            with contextlib.suppress(OSError):
                wakeup[1].send(b"!")

    def _serve(self, wakeup: socket.socket) -> None:
        channel = self.channel
        while True:
            cause: Exception | None = None
            try:
                with _dial(channel.endpoint, channel.dial_seconds) as connection:
                    self._run_connection(connection, wakeup)
            except (OSError, Error) as error:
                cause = error
            with self.lock:
                channel.lost(cause)
                self._changed.notify_all()
                until = monotonic() + channel.next_backoff()
                while channel.wants_connection() and monotonic() < until:
                    self._changed.wait(until - monotonic())
                    channel.tick()
                if not channel.wants_connection():
                    self._close_wakeup()
                    return

    def _run_connection(self, connection: socket.socket, wakeup: socket.socket) -> None:
        channel, poller = self.channel, select.poll()
        poller.register(wakeup, select.POLLIN)
        with self.lock:
            self._socket, self._output, self._written = connection, memoryview(b""), []
            channel.hang_up = functools.partial(_hang_up, connection)
            channel.opened()
        try:
            readable = False
            while True:
                with self.lock:
                    if readable and not channel.closed and not self._read(connection):
                        return
                    due = channel.tick()
                    if channel.closed:
                        return
                    self._write(connection)
                    self._polling = (self._events(), due)
                    poller.register(connection, self._polling[0])
                    self._changed.notify_all()
                ready = dict(poller.poll(None if due is None else max(0, due - monotonic()) * 1000))
                readable = bool(ready.get(connection.fileno(), 0) & ~select.POLLOUT)
                if wakeup.fileno() in ready:
                    wakeup.recv(4096)
        finally:
            with self.lock:
                self._socket = None

    def _events(self) -> int:
        return (select.POLLIN if self.channel.wants_input() else 0) | (select.POLLOUT if self._output else 0)

    def _read(self, connection: socket.socket) -> bool:
        """Read once, and return False at the end of the stream.

        A chunk is larger than a TLS record, so no decrypted bytes stay behind where poll cannot see them.
        """
        try:
            data = connection.recv(_CHUNK_BYTES)
        except self._would_block:
            return True
        self.channel.received(data)
        return bool(data)

    def _write(self, connection: socket.socket) -> None:
        try:
            while True:
                rest = self._output[sum(self._written) :] or memoryview(self.channel.take_output())
                self._output, self._written = rest, []
                if not rest:
                    return
                # One call sends and notes the count, so that Ctrl-C cannot come between the two.
                self._written.extend(map(connection.send, [rest[:_CHUNK_BYTES]]))
        except self._would_block:
            pass
        except OSError:
            # The thread still reads to the end of the stream, because the daemon may have said why it closed.
            self._output = memoryview(b"")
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


def _dial(endpoint: Endpoint, seconds: float) -> socket.socket:
    remote, context = endpoint.host_and_port(), endpoint.tls_context()
    connection = socket.create_connection(remote, seconds) if remote else socket.socket(socket.AF_UNIX)
    try:
        if remote:
            keep_alive(connection)
            if context:
                connection = context.wrap_socket(connection, server_hostname=remote[0])
        else:
            connection.settimeout(seconds)
            connection.connect(endpoint.address)
        connection.setblocking(False)
    except OSError:
        connection.close()
        raise
    return connection


_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()


def _after_fork() -> None:
    for driver in _drivers:
        driver.reset_after_fork()


os.register_at_fork(after_in_child=_after_fork)
