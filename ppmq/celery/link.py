"""A link runs the client's channel on a socket, with no thread: whoever waits for the daemon reads.

So Celery's event loop can watch the socket itself, and a worker forks with no thread of ours running.
"""

import select
import socket
import threading
import weakref
from collections.abc import Callable, Iterable
from time import monotonic, sleep

from ppmq.client.core.channel import Call, Channel, Reply
from ppmq.client.core.forks import after_fork, notice_fork
from ppmq.client.endpoint import Endpoint
from ppmq.client.errors import Closed, Unavailable
from ppmq.client.sockets import dial, would_block_errors
from ppmq.protocol.errors import Error

TIMEOUT_SECONDS = 30.0
_CHUNK_BYTES = 64 << 10  # This is more than a TLS record, so no decrypted bytes stay where poll misses them.
_LONGEST_POLL_SECONDS = 3600.0


class Link:
    """Threads take turns to wait, and any may `send` meanwhile.

    A link dials again when it needs to, and then resends its calls, unless `may_redial` says no. A subclass
    takes what the daemon pushes by overriding the methods of the channel's `Listener`.
    """

    socket: "socket.socket | None" = None

    def __init__(
        self, endpoint: Endpoint, timeout: float = TIMEOUT_SECONDS, dial_seconds: float | None = None
    ) -> None:
        self._channel = Channel(endpoint, timeout)
        # Without a reference cycle, a link that is dropped closes at once.
        self._channel.listener = weakref.proxy(self)
        self._timeout = timeout
        self._dial_seconds = min(dial_seconds or self._channel.dial_seconds, self._channel.dial_seconds)
        self._would_block = would_block_errors(self._channel.endpoints)
        self.was_connected = False
        self._reset()
        _links.add(self)

    def __del__(self) -> None:
        if self.socket:
            self.socket.close()

    def _reset(self) -> None:
        self._turn = threading.RLock()  # A thread holds this for as long as it waits.
        self.lock = threading.RLock()  # This guards the channel and the socket, which never blocks.
        self._output = memoryview(b"")
        self._loss = "the connection belongs to another process" if self.was_connected else ""

    def call(self, frame: Reply, patient: bool = False) -> Reply:
        return self.call_all((frame,), patient)[0]

    def call_all(
        self, frames: Iterable[Reply], patient: bool = False, timeout: float | None = None
    ) -> list[Reply]:
        """Return the frames' replies, or raise the first error."""
        return [reply_of(call) for call in self.attempt_all(frames, patient, timeout)]

    def attempt_all(self, frames: Iterable[Reply], patient: bool, timeout: float | None = None) -> list[Call]:
        """Send frames that are safe to repeat, and wait until each has its reply or its error.

        Only a `patient` caller waits for a daemon that is down to come back.
        """
        notice_fork()
        channel, calls = self._channel, []
        channel.timeout = timeout = timeout or self._timeout
        deadline, dials = monotonic() + timeout, 0
        with self._turn:
            try:
                with self.lock:
                    calls = [channel.submit(frame, repeatable=True) for frame in frames]
                unanswered = calls[::-1]
                while unanswered:
                    if unanswered[-1].is_done():
                        unanswered.pop()
                        continue
                    left = deadline - monotonic()
                    if left <= 0 or (not self.socket and not patient and dials >= len(channel.endpoints)):
                        self._drop(TimeoutError("it does not answer"))
                        raise channel.timeout_error(any(call.uncertain for call in calls))
                    if self.socket:
                        self._exchange(left)
                        continue
                    if dials >= len(channel.endpoints):
                        sleep(min(channel.next_backoff(), left))
                    dials += 1
                    self._dial()
            finally:
                with self.lock:
                    for call in calls:
                        channel.withdraw(call)
        return calls

    def send(self, frame: Reply) -> None:
        """Send a frame that gets no reply."""
        with self.lock:
            self.check_connected()
            self._channel.send(frame)
            self._write()
            while self._output and self.socket:
                if not _poll(self.socket, select.POLLOUT, self._timeout):
                    self._drop(TimeoutError("it does not read"))
                self._write()
            self.check_connected()

    def wait(self, until: Callable[[], object], seconds: float | None) -> None:
        """Read until the condition holds, the time is up or the connection is lost, but at least once."""
        notice_fork()
        deadline = monotonic() + (_LONGEST_POLL_SECONDS if seconds is None else seconds)
        with self._turn:
            while self.socket and not until():
                self._exchange(deadline - monotonic())
                if seconds is None:
                    deadline = monotonic() + _LONGEST_POLL_SECONDS
                elif monotonic() >= deadline:
                    return

    def may_redial(self) -> bool:
        return True

    def check_connected(self) -> None:
        notice_fork()
        if not self.socket:
            raise Unavailable(f"lost the daemon at {self._channel.endpoint.address}: {self._loss}")

    def close(self) -> None:
        notice_fork()
        with self.lock:
            self._drop(Closed("the connection is closed"))
            self._channel.close()

    def reset_after_fork(self) -> None:
        """Drop the parent's socket, which would otherwise hide the parent's death from the daemon."""
        if self.socket:
            self.socket.close()
        self.socket = None
        self._reset()
        self._channel.reset_after_fork()

    # These are the methods of a Listener.

    def opened(self) -> None:
        pass

    def pushed(self, line: bytes) -> None:
        pass

    def lost(self, error: Error | None) -> None:
        pass

    def is_full(self) -> bool:
        return False

    def release(self) -> None:
        pass

    def _dial(self) -> None:
        if self.was_connected and not self.may_redial():
            self.check_connected()
        try:
            connection = dial(self._channel.endpoint, self._dial_seconds)
        except (OSError, Error) as error:
            with self.lock:
                self._channel.lost(error)
            return
        with self.lock:
            self.socket, self.was_connected = connection, True
            self._channel.hang_up = lambda: self._drop(TimeoutError("it does not answer"))
            self._channel.opened()

    def _exchange(self, seconds: float) -> None:
        """Write what there is, wait at most this long for the socket, and read once."""
        with self.lock:
            due = self._channel.tick()
            self._write()
            connection, events = self.socket, select.POLLIN | (select.POLLOUT if self._output else 0)
        if due is not None:
            seconds = min(seconds, due - monotonic())
        if connection and (seconds <= 0 or _poll(connection, events, seconds) & ~select.POLLOUT):
            with self.lock:
                self._read()

    def _read(self) -> None:
        try:
            if self.socket and (data := self.socket.recv(_CHUNK_BYTES)):
                self._channel.received(data)
            else:
                self._drop(None)
        except self._would_block:
            pass
        except (OSError, Error) as error:
            self._drop(error)
        except BaseException:
            # A signal's handler has raised, as at a task's time limit, and may have cut a frame in two.
            self._drop(InterruptedError("it was interrupted"))
            raise

    def _write(self) -> None:
        try:
            while self.socket and (self._output or self._channel.has_output()):
                self._output = self._output or memoryview(self._channel.take_output())
                self._output = self._output[self.socket.send(self._output[:_CHUNK_BYTES]) :]
        except self._would_block:
            pass
        except OSError as error:
            self._read()  # The daemon may have said why it closed.
            self._drop(error)
        except BaseException:
            self._drop(InterruptedError("it was interrupted"))
            raise

    def _drop(self, cause: Exception | None) -> None:
        with self.lock:
            if connection := self.socket:
                self._loss = str(cause or "it closed the connection")
                self._channel.lost(cause)  # A listener may still need the socket, to stop watching it.
                self.socket, self._output = None, memoryview(b"")
                connection.close()


def reply_of(call: Call) -> Reply:
    if call.error:
        raise call.error
    return call.reply or {}


def _poll(connection: socket.socket, events: int, seconds: float) -> int:
    """Return the socket's events that come within this time. Another thread may have closed it."""
    if (descriptor := connection.fileno()) < 0:
        return select.POLLNVAL
    poller = select.poll()
    poller.register(descriptor, events)
    return sum(came for _, came in poller.poll(min(seconds, _LONGEST_POLL_SECONDS) * 1000))


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _after_fork() -> None:
    for link in list(_links):
        link.reset_after_fork()


after_fork(_after_fork)
