"""Stands for a subscriber with a Socket on the event loop, between the engine and the sender thread."""

from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.listening_clock import ClientDeadline
from ppmq.daemon.logs import log
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.daemon.push.sender_thread import PushConnection, SenderEvent, SenderThread
from ppmq.engine.core.client import Client, SubscribeOptions
from ppmq.engine.engine import Engine
from ppmq.protocol.errors import quoted
from ppmq.protocol.limits import KIB

_HAND_OFF_BYTES = 256 * KIB
# After a connection breaks, acks that are on their way to our own socket get this long to arrive.
_GRACE_S = 0.25
_RESTART_S = 1.0


class PushSubscriber:
    def __init__(self, name: str, path: str, engine_loop: EngineLoop, budget: BufferBudget) -> None:
        self.name = name
        self.error: str | None = None
        self._path, self._engine_loop, self._budget = path, engine_loop, budget
        self._sender: SenderThread | None = None
        self._dialling = self._stopped = False
        self._connection: PushConnection | None = None
        self._client: Client | None = None  # This is set while the engine knows of the connection.
        self._handed_bytes = 0
        self._end: SenderEvent | None = None
        self._grace: ClientDeadline | None = None
        self._prefetch = False  # It held earlier messages when it was handed what is still unwritten.
        engine_loop.sources[self] = None

    def is_connected(self) -> bool:
        return self._connection is not None and self._end is None

    def dial(self) -> None:
        if not (self._connection or self._dialling):
            self._dialling = True
            self._dial()

    def redial(self) -> None:
        if self._sender:
            self._sender.redial()
        if self._grace:
            self._end_grace()

    def stop(self) -> None:
        self._stopped = True
        if self._sender:
            self._sender.stop()
        self._budget.forget(self)
        self._end = SenderEvent(self._connection, moved=True)
        self._end_grace()

    # The engine calls these.

    def has_room(self) -> bool:
        if not self.is_connected() or self._unwritten_bytes() >= _HAND_OFF_BYTES:
            return False
        self._prefetch = self.holds_messages()
        return self._budget.may_write(self, self._prefetch)

    keeps_up = has_room

    def is_clear(self) -> bool:
        return self.is_connected() and not self._unwritten_bytes() and not self._budget.is_tight()

    def send(self, frame: bytes) -> None:
        assert self._connection
        assert self._sender
        self._connection.frames.append(frame)
        self._handed_bytes += len(frame)
        self._budget.hold_output(self, self._unwritten_bytes(), self._prefetch)
        self._sender.wake()

    # The engine loop calls these.

    def client(self) -> None:
        """Return nothing, since the subscriber is dialled anew after a failure."""

    def work(self, engine: Engine | None) -> int:
        if self._end and self._grace is None:
            if engine and self._client and self._connection:
                reason = None if self._end.moved else "the subscriber's connection closed"
                engine.disconnect(self._client, reason, self._connection.begun_frames)
            self._connection = self._client = self._end = None
            if self._stopped:
                self._engine_loop.sources.pop(self, None)
            elif engine:
                engine.wake_subscriber(self.name)
        elif engine and self._client:
            engine.wake(self._client)
        elif engine and self._connection and not (self._end or self._connection.dropped):
            self._client = Client(self, pushed=True)
            self._client.subscriptions[self.name, None] = SubscribeOptions()
            engine.connect(self._client)
        elif self._connection:
            self._drop()
        return 0

    def backlog_bytes(self) -> int:
        return 0

    def poll_socket(self) -> bool:
        return False

    def after_commit(self) -> None:
        """Do nothing, since a push subscriber is sent no replies."""

    def recover(self) -> None:
        self._client = None
        self._drop()

    # The budget calls these.

    def wake(self) -> None:
        self._engine_loop.activate(self)

    def progress(self) -> object:
        return self._connection and self._connection.written_bytes

    def holds_messages(self) -> bool:
        engine = self._engine_loop.engine
        return bool(self._client and engine and engine.state.workers.held_by(self._client))

    def evict(self) -> None:
        log.warning(
            "subscriber %s does not read, while others wait for its share of BufferedBytes", quoted(self.name)
        )
        self._drop()

    def _dial(self) -> None:
        """A thread that cannot be started is this subscriber's trouble alone, and is tried again."""
        if self._stopped:
            return
        try:
            self._sender = self._sender or SenderThread(self._path, self._notify_from_thread)
        except (OSError, RuntimeError) as error:
            self._on_event(SenderEvent(None, f"the daemon is at a limit of its process: {error}"))
            self._engine_loop.loop.call_later(_RESTART_S, self._dial)
        else:
            self._sender.dial()

    def _drop(self) -> None:
        if self._connection and self._sender and not self._stopped:
            self._connection.dropped = True
            self._sender.wake()

    def _unwritten_bytes(self) -> int:
        return (
            self._handed_bytes - self._connection.written_bytes if self._connection and not self._end else 0
        )

    def _notify_from_thread(self, event: SenderEvent) -> None:
        self._engine_loop.loop.call_soon_threadsafe(self._on_event, event)

    def _on_event(self, event: SenderEvent) -> None:
        if self._stopped:
            return
        if event.connection is None:
            if event.error != self.error:
                log.warning(
                    "cannot reach subscriber %s at %s: %s",
                    quoted(self.name),
                    quoted(self._path),
                    event.error,
                )
            self.error = event.error
            return
        if event.error:
            self._end = event
            if (self.holds_messages() and not event.moved) or self._client is None:
                self._grace = ClientDeadline(self._engine_loop.clock, _GRACE_S, self._end_grace)
        elif event.connection is not self._connection:
            if self.error:
                log.info("subscriber %s is reachable again", quoted(self.name))
            self._connection, self._handed_bytes, self._dialling, self.error = (
                event.connection,
                0,
                False,
                None,
            )
        self._budget.hold_output(self, self._unwritten_bytes(), self._prefetch)
        self.wake()

    def _end_grace(self) -> None:
        if self._grace:
            self._grace.cancel()
        self._grace = None
        self.wake()
