"""The daemon dials a socket-activated worker to push jobs. The worker acks on a connection of its own."""

import asyncio
import contextlib
import os
import select
import socket

from msgspec import DecodeError

from ppmq.client.core.channel import Reply
from ppmq.client.errors import Unavailable
from ppmq.client.worker.daemon_connection import DaemonConnection
from ppmq.client.worker.intake.sources import Delivery, JobSink, JobSource, decode_delivery
from ppmq.client.worker.logs import log
from ppmq.protocol.errors import Error, Refused, quoted

_FIRST_FD = 3
_LINE_BYTES = 256 << 20  # This is more than any frame that a daemon sends.


def activated_listener() -> socket.socket | None:
    """Return the socket that systemd passed, as in sd_listen_fds(3). Only the first call gets it."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    _, count, _ = (os.environ.pop(f"LISTEN_{name}", None) for name in ("PID", "FDS", "FDNAMES"))
    with contextlib.suppress(OSError):
        listener = socket.socket(fileno=_FIRST_FD)
        listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if (
            count == "1"
            and listens
            and (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        ):
            listener.set_inheritable(False)
            listener.setblocking(False)
            return listener
        listener.close()
    raise Error("a worker's socket unit needs one ListenStream= with a path, and Accept=no")


class ActivationSource(JobSource):
    def __init__(
        self, daemon: DaemonConnection, topics: tuple[str, ...], sink: JobSink, listener: socket.socket
    ) -> None:
        super().__init__(daemon, topics, sink)
        self._listener = listener
        self._connections: dict[socket.socket, asyncio.Task[None]] = {}

    async def open(self) -> None:
        await super().open()
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def set_window(self, count: int) -> None:
        """Do nothing, as the subscriber's BatchSize and MaxInFlight decide how much the daemon pushes."""

    async def requeue_unacked(self) -> None:
        """Have the daemon requeue what it has pushed, without counting an attempt.

        Just closing the connection would cost an attempt for every message written to it, read or not. So the
        daemon's writes are first made to fail, and CONNECT then takes back what it has written. Its next dial
        waits in systemd's socket for the worker's next run.
        """
        asyncio.get_running_loop().remove_reader(self._listener)
        # These copies stay open after the reading tasks have ended.
        connections = [connection.dup() for connection in self._connections]
        try:
            for connection in connections:
                connection.shutdown(socket.SHUT_RD)
            for task in self._connections.values():
                task.cancel()
            await self._daemon.request("CONNECT")
        finally:
            for connection in connections:
                connection.shutdown(socket.SHUT_RDWR)
                connection.close()

    def pushed(self, line: bytes) -> None:
        """Do nothing. The worker's own connection has not subscribed, so no jobs come on it."""

    def _opening_frames(self) -> list[Reply]:
        return [{}]

    def _disconnected(self) -> None:
        """End the push connections.

        Acks may be lost, and only this makes the daemon send those jobs again.
        """
        for connection in self._connections:
            connection.shutdown(socket.SHUT_RDWR)
            self._sink.lose(connection)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._sink.fail(Error(f"cannot accept the daemon's connection: {error.strerror}"))
        else:
            self._connections[connection] = asyncio.create_task(self._read(connection))

    async def _read(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection.dup(), limit=_LINE_BYTES)
        try:
            while (line := await reader.readline()).endswith(b"\n"):
                await self._deliver(decode_delivery(line), connection)
            connection.shutdown(socket.SHUT_RDWR)
        except (DecodeError, ValueError, OSError, Unavailable) as error:
            log.warning("dropped a connection to the worker's socket: %s", type(error).__name__)
            # Closing is not enough, because the child processes have the socket open too.
            connection.shutdown(socket.SHUT_RDWR)
        finally:
            del self._connections[connection]
            writer.close()
            connection.close()
            self._sink.lose(connection)

    async def _deliver(self, delivery: Delivery, connection: socket.socket) -> None:
        try:
            self._check(delivery)
            # A pushed frame has no epoch, so ask for it. The answer is that of the daemon that pushed the
            # frame if the push connection is still open afterwards.
            delivery.epoch = (await self._daemon.request("READ", topic=delivery.topic, limit=0))["epoch"]
        except Unavailable:
            raise
        except Error as error:
            if not (isinstance(error, Refused) and error.code == "unknown_topic"):
                self._sink.fail(error)
            return
        hung_up = select.poll()
        hung_up.register(connection, select.POLLHUP)
        if not hung_up.poll(0):
            for job in delivery.jobs():
                self._sink.take(job, connection)

    def _check(self, delivery: Delivery) -> None:
        if delivery.subscriber != self._daemon.subscriber:
            raise Error(
                f"the worker is subscriber {quoted(self._daemon.subscriber)}, "
                f"but listens on the Socket of {quoted(delivery.subscriber)}"
            )
        if self._topics and delivery.topic not in self._topics:
            raise Error(
                f"the worker is for topic {', '.join(map(quoted, self._topics))}, but its subscriber also "
                f"gets {quoted(delivery.topic)}; give that another subscriber, or the worker the topic None"
            )
