"""A sender thread dials one subscriber's socket, with backoff, and writes finished frames to it."""

import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

_FIRST_BACKOFF_S = 0.05
_LAST_BACKOFF_S = 5.0
_STACK_BYTES = 128 << 10  # There may be many of these threads, and their calls are shallow.


class PushConnection:
    """Holds the output of one connection to the subscriber.

    The loop appends frames, and the thread takes them.
    """

    def __init__(self) -> None:
        self.frames: deque[bytes] = deque()
        self.written_bytes = 0
        self.begun_frames = 0  # The subscriber may have seen some or all of this many frames.
        self.dropped = False  # The loop sets this to make the thread close the connection.


class SenderEvent(Struct, frozen=True):
    """The thread reports to the loop with this. Without a connection, it means that a dial failed."""

    connection: PushConnection | None
    error: str | None = None  # With a connection, this says why that has ended.
    moved: bool = False  # This is set if it has ended because another program listens at the path now.


class SenderThread:
    """The thread touches no state but its own, so `notify` must be safe to call from it."""

    def __init__(self, path: str, notify: Callable[[SenderEvent], None]) -> None:
        """Start the thread, or raise OSError or RuntimeError if the process is at one of its limits."""
        self._path = path
        self._notify = notify
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wanted = self._redial_wanted = self._stopped = False
        self._thread = threading.Thread(target=self._run, name="sender", daemon=True)
        usual_bytes = threading.stack_size(_STACK_BYTES)
        try:
            self._thread.start()
        except RuntimeError:
            os.close(self._wakeup)
            raise
        finally:
            threading.stack_size(usual_bytes)

    def dial(self) -> None:
        """Go on dialling until there is a connection."""
        self._wanted = True
        self.wake()

    def redial(self) -> None:
        """Cut the backoff short, or check that the connection still leads to the program that listens."""
        self._redial_wanted = True
        self.wake()

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def stop(self) -> None:
        self._stopped = True
        self.wake()
        self._thread.join()
        os.close(self._wakeup)

    def _run(self) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while not self._stopped:
            if not self._wanted:
                self._wait(None, 0, None)
                continue
            self._redial_wanted = False
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
                    listener = self._listener()
                    sock.connect(self._path)
                    self._wanted, backoff_s, connection = False, _FIRST_BACKOFF_S, PushConnection()
                    self._notify(SenderEvent(connection))
                    end = self._pump(sock, connection, listener)
                self._notify(end)
            except OSError as error:
                self._notify(SenderEvent(None, error.strerror or str(error)))
                self._wait(None, 0, backoff_s)
                backoff_s = min(2 * backoff_s, _LAST_BACKOFF_S)

    def _pump(self, sock: socket.socket, connection: PushConnection, listener: object) -> SenderEvent:
        unsent, readable = memoryview(b""), select.POLLIN
        try:
            while not (self._stopped or connection.dropped):
                if self._redial_wanted:
                    self._redial_wanted = False
                    if self._listener() != listener:
                        return SenderEvent(connection, "another program listens there now", moved=True)
                with suppress(BlockingIOError):
                    while unsent or connection.frames:
                        frame = unsent or memoryview(connection.frames[0])
                        sent_bytes = sock.send(frame, socket.MSG_NOSIGNAL)
                        if not unsent:
                            connection.frames.popleft()
                            connection.begun_frames += 1
                        unsent = frame[sent_bytes:]
                        connection.written_bytes += sent_bytes
                        if not unsent:
                            frame = unsent = memoryview(b"")  # Even an empty slice keeps the whole frame.
                            self._notify(SenderEvent(connection))
                events = self._wait(
                    sock, readable | (select.POLLOUT if unsent or connection.frames else 0), None
                )
                if events & (select.POLLHUP | select.POLLERR):
                    break
                if events & select.POLLIN and not sock.recv(1 << 16):
                    readable = 0  # The subscriber has only closed its writing half, and may still read.
        except OSError as error:
            return SenderEvent(connection, error.strerror or str(error))
        return SenderEvent(connection, "the connection closed")

    def _listener(self) -> object:
        with suppress(OSError, ValueError):
            found = os.stat(self._path)
            return found.st_dev, found.st_ino, found.st_mtime_ns
        return None

    def _wait(self, sock: socket.socket | None, events: int, timeout_s: float | None) -> int:
        poll = select.poll()
        poll.register(self._wakeup, select.POLLIN)
        if sock:
            poll.register(sock, events)
        ready = dict(poll.poll(None if timeout_s is None else timeout_s * 1000))
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        return ready.get(sock.fileno(), 0) if sock else 0
