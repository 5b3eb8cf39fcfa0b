"""Bounds the time that one pass of the event loop spends on the input of network connections.

Handshakes, decrypting and WebSocket's framing all happen as a socket is read, before the engine's turn.
"""

import asyncio
from typing import Protocol

from ppmq.daemon.fair_share import FairShare
from ppmq.daemon.listening_clock import ListeningClock


class Reader(Protocol):
    def backlog_bytes(self) -> int: ...

    def pass_on_postponed(self) -> int:
        """Hand the input that has waited to the layer above, and return its size."""


class ReadQueue:
    def __init__(self, clock: ListeningClock) -> None:
        self._clock = clock
        self._share: FairShare[Reader] = FairShare(clock)
        self._waiting: dict[Reader, None] = {}
        self._in_pass = False

    def has_time(self) -> bool:
        """Return whether input may be handled now. If not, it must be postponed."""
        if not self._in_pass:
            self._in_pass = True
            self._share.begin(self._clock.real_ns())
            asyncio.get_running_loop().call_soon(self._end_pass)
            return True
        return not self._waiting and self._share.spend(0)

    def postpone(self, reader: Reader) -> None:
        self._waiting[reader] = None

    def _end_pass(self) -> None:
        if self._waiting:
            self._clock.stop_listening()
            waiting, self._waiting = self._waiting, {}
            _, rest = self._share.serve(waiting, lambda reader: reader.pass_on_postponed())
            self._waiting = rest | self._waiting
            self._clock.resume_listening()
        self._in_pass = bool(self._waiting)
        if self._in_pass:
            asyncio.get_running_loop().call_soon(self._end_pass)
