"""The snapshots that clients read for backups. Each holds space in the store, so they are few and brief."""

import secrets

from ppmq.engine.core.client import Client
from ppmq.engine.core.context import Context
from ppmq.engine.core.scheduler import Timer
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.limits import SECOND_NS
from ppmq.storage.interface import Pair, Snapshot, SnapshotLost

AT_ONCE = 2
IDLE_TIMEOUT_NS = 60 * SECOND_NS


class _Reading:
    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        self.snapshot: Snapshot | None = None
        self.token = ""  # It is good for one reply, so that a client cannot miss or repeat one unawares.


class Snapshots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: dict[Client, _Reading] = {}

    def check_limit(self, client: Client) -> None:
        if len(self._running.keys() - {client}) >= AT_ONCE:
            raise Refused(Code.CONFLICT, f"{AT_ONCE} backups are running, which is the limit")

    def reserve(self, client: Client) -> None:
        """Keep a place for the client's next snapshot, and end its earlier one."""
        self.end(client)
        self._running[client] = _Reading(Timer(self._context.monotonic, lambda: self.end(client)))

    def begin(self, client: Client) -> str:
        reading = self._running[client]
        reading.snapshot = self._context.writes.store.snapshot()
        return self._renew(reading)

    def read(self, client: Client, token: str) -> tuple[list[Pair], str | None]:
        """Return the next pairs and the token for those after them, if any, or raise SnapshotLost."""
        reading = self._running.get(client)
        if not (reading and reading.snapshot and reading.token == token):
            raise SnapshotLost("it lasts for one connection, and for a minute after each page")
        pairs = None
        try:
            pairs = reading.snapshot.read()
        finally:
            if pairs is None:
                self.end(client)
        return ([], None) if pairs is None else (pairs, self._renew(reading))

    def end(self, client: Client) -> None:
        if reading := self._running.pop(client, None):
            reading.timer.cancel()
            if reading.snapshot:
                reading.snapshot.close()

    def _renew(self, reading: _Reading) -> str:
        reading.timer.cancel()
        reading.timer.fire_by(self._context.monotonic.now_ns() + IDLE_TIMEOUT_NS)
        reading.token = secrets.token_hex(8)
        return reading.token
