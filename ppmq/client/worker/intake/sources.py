"""A worker's jobs come from a source. The usual source is a subscription."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import islice
from typing import Protocol

from msgspec import Struct, json

from ppmq.client.core.channel import Call, Reply, Steps, Wait
from ppmq.client.core.commands import unique_name
from ppmq.client.core.inbox import MessageRef
from ppmq.client.messages import Fields, StoredMessage
from ppmq.client.worker.daemon_connection import DaemonConnection
from ppmq.client.worker.job import Job
from ppmq.protocol.errors import Error
from ppmq.protocol.limits import MOST_RUNNING

_FIRST_CONNECTION_SECONDS = 30.0


class Delivery(Struct):
    topic: str = ""
    subscriber: str = ""
    epoch: str = ""
    messages: list[Fields] = []
    cancelled: list[int] = []  # These are the offsets of calls that should stop.

    def jobs(self) -> list[Job]:
        return [Job._of(StoredMessage(self.topic, m), self.subscriber, self.epoch) for m in self.messages]


decode_delivery = json.Decoder(Delivery).decode


class JobSink(Protocol):
    def take(self, job: Job, connection: object) -> None:
        """Take a job, which is in flight for as long as `connection` lasts."""

    def connected(self) -> None:
        """A connection is ready, and the source has yet to send its first frame."""

    def cancel(self, topic: str, epoch: str, offset: int) -> None: ...

    def out_of_flight(self) -> Iterable[MessageRef]:
        """Name the jobs that are running, or have ended, without being in flight here."""

    def regain(self, ref: MessageRef, connection: object) -> None:
        """A job that `out_of_flight` named is in flight here again."""

    def lose(self, connection: object) -> None: ...

    def fail(self, error: Error) -> None: ...

    def wake(self) -> None:
        """Look at the source's state again, because the daemon has connected or disconnected."""


class JobSource(ABC):
    """A source passes jobs to a sink. It is also the listener of the daemon connection's channel."""

    def __init__(self, daemon: DaemonConnection, topics: tuple[str, ...], sink: JobSink) -> None:
        self._daemon = daemon
        self._topics = topics
        self._sink = sink
        self._pid = os.getpid()
        self.is_connected = False
        # This is set if the daemon can requeue single jobs at no attempt's cost.
        self.takes_jobs_back = False
        self._opening: list[Call] = []
        self._error: Error | None = None

    @abstractmethod
    def _opening_frames(self) -> list[Reply]:
        """Return the first frames of each connection."""

    @abstractmethod
    def set_window(self, count: int) -> None:
        """Ask for at most this many messages of a topic at a time, if the daemon can be told."""

    @abstractmethod
    async def requeue_unacked(self) -> None:
        """Confirm the acks so far, and have all other messages requeued without counting an attempt."""

    @abstractmethod
    def pushed(self, line: bytes) -> None: ...

    @abstractmethod
    def _disconnected(self) -> None: ...

    async def open(self) -> None:
        await self._daemon.driver.run(self._first_connection())

    def opened(self) -> None:
        self._sink.connected()
        self._opening = [
            self._daemon.channel.submit(frame, repeatable=True, on_done=self._on_opened)
            for frame in self._opening_frames()
        ]

    def lost(self, error: Error | None) -> None:
        if os.getpid() != self._pid:
            # Each forked child gets this call, and must not end the connections that it shares with its
            # parent.
            return
        if self._opening:
            for call in self._opening:
                self._daemon.channel.withdraw(call)
            self._opening, self.is_connected = [], False
            self._disconnected()
            self._sink.wake()
        if error and not self._daemon.channel.closed:
            self._fail(error)

    def is_full(self) -> bool:
        return False

    def release(self) -> None:
        self._daemon.close()

    def _first_connection(self) -> Steps[None]:
        self._daemon.channel.listener = self
        yield Wait(lambda: self.is_connected or self._error, _FIRST_CONNECTION_SECONDS)
        if not self.is_connected:
            raise self._error or self._daemon.channel.timeout_error()

    def _on_opened(self, call: Call) -> None:
        if call.error:
            self._fail(call.error)
        else:
            self.is_connected = True
            self.takes_jobs_back = "kept" in (call.reply or {})
            for kept in (call.reply or {}).get("kept", ()):
                for offset in kept["offsets"]:
                    self._sink.regain((kept["topic"], kept["epoch"], offset), self)
            self._sink.wake()

    def _fail(self, error: Error) -> None:
        self._error = error
        self._sink.fail(error)


class SubscriptionSource(JobSource):
    def __init__(
        self, daemon: DaemonConnection, topics: tuple[str, ...], sink: JobSink, concurrency: int | None
    ) -> None:
        """Give `concurrency` if jobs begin in the order of their delivery."""
        super().__init__(daemon, topics, sink)
        self._window, self._concurrency = 0, concurrency
        self._name = unique_name()

    def set_window(self, count: int) -> None:
        if count != self._window:
            self._window = count
            for frame in self._subscriptions():
                self._daemon.send(**frame)

    async def requeue_unacked(self) -> None:
        await self._daemon.request("UNSUBSCRIBE", topic=self._topics[0] if len(self._topics) == 1 else None)

    def pushed(self, line: bytes) -> None:
        delivery = decode_delivery(line)
        for offset in delivery.cancelled:
            self._sink.cancel(delivery.topic, delivery.epoch, offset)
        for job in delivery.jobs():
            self._sink.take(job, self)

    def _opening_frames(self) -> list[Reply]:
        offsets: dict[tuple[str, str], list[int]] = {}
        for topic, epoch, offset in islice(self._sink.out_of_flight(), MOST_RUNNING // 2):
            offsets.setdefault((topic, epoch), []).append(offset)
        running = [
            {"topic": topic, "epoch": epoch, "offsets": own} for (topic, epoch), own in offsets.items()
        ]
        return [frame | {"running": running} for frame in self._subscriptions()]

    def _subscriptions(self) -> list[Reply]:
        topics: list[Reply] = [{"topic": topic} for topic in self._topics] or [{}]
        shared = {} if len(self._topics) == 1 else {"share_window": True}
        window = {"max_in_flight": self._window, "epochs": True, "keep": self._name}
        window |= {"concurrency": self._concurrency} if self._concurrency else {}
        frame = {"command": "SUBSCRIBE", "subscriber": self._daemon.subscriber, **shared, **window}
        return [frame | topic for topic in topics]

    def _disconnected(self) -> None:
        self._sink.lose(self)
