"""This is the supervisor's connection to the daemon."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ppmq.client.aio.driver import AsyncioDriver
from ppmq.client.core import commands
from ppmq.client.core.channel import Channel, Reply
from ppmq.client.endpoint import Endpoint
from ppmq.client.worker.job import Job

ANSWER_SECONDS = 5.0
# Each report of progress costs a commit, so of those within this time only the last is sent.
_PAUSE_SECONDS = 0.1


class DaemonConnection:
    def __init__(self, endpoint: Endpoint, subscriber: str) -> None:
        self.subscriber = subscriber
        self.channel = Channel(endpoint, ANSWER_SECONDS)
        self.driver = AsyncioDriver(self.channel)

    def request(self, command: str | None, /, **fields: Any) -> Coroutine[None, None, Reply]:
        return self.driver.run(commands.request(self.channel, command, subscriber=self.subscriber, **fields))

    def send(self, **frame: Any) -> None:
        """Send a frame that gets no reply.

        Without a connection it is dropped, as nothing is in flight then.
        """
        self.channel.send({"subscriber": self.subscriber, **frame})
        self.driver.pump()

    def close(self) -> None:
        self.channel.close()
        self.driver.pump()


class ProgressRelay:
    """This passes on the progress that one attempt reports."""

    def __init__(self, daemon: DaemonConnection, job: Job) -> None:
        self._daemon, self._job = daemon, job
        self._unsent: str | None = None
        self._pause: asyncio.TimerHandle | None = None

    def take(self, text: str) -> None:
        self._unsent = text
        if self._pause is None:
            self._send_and_pause()

    def close(self) -> None:
        """Send the last report, which must come before the ack."""
        if self._pause:
            self._pause.cancel()
            self._send()

    def _send_and_pause(self) -> None:
        self._pause = None
        if self._unsent is not None:
            self._pause = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._send_and_pause)
            self._send()

    def _send(self) -> None:
        if self._unsent is not None and self._job._call_id and self._daemon.channel.ready:
            job, text, self._unsent = self._job, self._unsent, None
            self._daemon.send(command="PROGRESS", topic=job.topic, call=job._call_id, payload=text)
