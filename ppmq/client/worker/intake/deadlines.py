"""This keeps the ack timers of one topic's messages from running out while the worker holds them."""

import asyncio
from collections.abc import Callable, Iterable
from time import monotonic

from ppmq.client.aio.waiting import wait_for_event
from ppmq.client.core.channel import Reply
from ppmq.client.errors import Unavailable
from ppmq.client.worker.daemon_connection import DaemonConnection
from ppmq.protocol.errors import Code, Error, Refused

_FIRST_SECONDS = 0.05  # A handler that is quicker than this costs no EXTEND.
# Even without an ack timer it extends this often, so that the daemon does not call a long job hung.
_LONGEST_SECONDS = 5.0
_GONE = (Code.UNKNOWN_TOPIC, Code.UNKNOWN_SUBSCRIBER)


class Deadlines:
    def __init__(
        self, daemon: DaemonConnection, topic: str, epoch: str, on_gone: Callable[[int], None]
    ) -> None:
        """`on_gone` is called with each offset that is no longer in flight here, as after its expiry."""
        self._daemon = daemon
        self._queue = {"topic": topic, "epoch": epoch}
        self._on_gone = on_gone
        # Each offset has the time of its arrival, which also tells one delivery from the next.
        self._offsets: dict[int, float] = {}
        self._arrived = asyncio.Event()
        self.task = asyncio.create_task(self._keep())

    def add(self, offset: int) -> None:
        self._offsets[offset] = monotonic()
        self._arrived.set()

    def discard(self, offset: int) -> None:
        self._offsets.pop(offset, None)

    def is_empty(self) -> bool:
        return not self._offsets

    async def _keep(self) -> None:
        """Extend the timers regularly, and soon after each arrival, as AckRetry may have changed."""
        pause_seconds = _LONGEST_SECONDS
        while True:
            await wait_for_event(self._arrived, pause_seconds if self._offsets else None)
            arrived_by = monotonic()
            if self._arrived.is_set():
                self._arrived.clear()
                await asyncio.sleep(min(_FIRST_SECONDS, pause_seconds))
            if asked := {
                offset: at for offset, at in self._offsets.items() if at <= arrived_by + _FIRST_SECONDS / 2
            }:
                try:
                    pause_seconds = min(
                        await self._extend_all(asked) / 3 or _LONGEST_SECONDS, _LONGEST_SECONDS
                    )
                except Error:
                    pause_seconds = _FIRST_SECONDS

    async def _extend_all(self, asked: dict[int, float]) -> float:
        """Extend these timers, and return the seconds that the messages now have, or 0 for no limit."""
        reply = await self._extend(asked)
        if reply["count"] < len(asked):
            singles = await asyncio.gather(*(self._extend([offset]) for offset in asked))
            for offset, single in zip(asked, singles, strict=True):
                if not single["count"] and self._offsets.get(offset) == asked[offset]:
                    self._on_gone(offset)
        return float(reply["timeout"])

    async def _extend(self, offsets: Iterable[int]) -> Reply:
        if not self._daemon.channel.ready:
            raise Unavailable("there is no connection")
        try:
            return await self._daemon.request("EXTEND", keys=list(offsets), **self._queue)
        except Refused as refusal:
            if refusal.code not in _GONE:
                raise
            return {"count": 0, "timeout": 0}
