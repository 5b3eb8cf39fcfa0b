"""A transaction prepares publishes and then commits them. The daemon checks back on undecided ones."""

import os
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Raw, Struct, json

from ppmq.client.core.channel import Channel, Reply, Steps, log
from ppmq.client.core.commands import request, unique_name
from ppmq.client.core.server_streams import QueuedServerStream
from ppmq.client.errors import Closed
from ppmq.client.messages import Outgoing, Versioned
from ppmq.client.times import Duration, duration_text
from ppmq.protocol.errors import Code, Error, Refused

C = TypeVar("C")


def group_of(check: Callable[..., object]) -> str:
    """Return a name for the function that stays the same in the program's next run."""
    check = getattr(check, "func", check)  # This unwraps a functools.partial.
    named = check if hasattr(check, "__qualname__") else type(check)
    if named.__qualname__.endswith("<lambda>"):
        raise Refused(Code.INVALID, "a lambda has no name to make a group of; pass group=")
    module = (
        os.path.abspath(sys.argv[0]) if named.__module__ in ("__main__", "__mp_main__") else named.__module__
    )
    return f"{module}:{named.__qualname__}"[-200:]


class Prepared:
    """This is one transaction. While its block runs its id is in `running`, and checks of it are ignored."""

    def __init__(
        self, channel: Channel, running: set[str], group: str | None, timeout: Duration | None
    ) -> None:
        self.id = unique_name()
        self._channel = channel
        self._running = running
        self._settings = {"group": group, "timeout": duration_text(timeout)}
        self._tried = 0
        self._confirmed: list[str] = []

    def begin(self) -> None:
        if self._tried:
            raise Closed("a transaction serves one `with` block")
        self._running.add(self.id)

    def publish(self, topic: str, message: Outgoing) -> Steps[None]:
        if self.id not in self._running:
            raise Closed("a transaction takes messages only inside its `with` block")
        self._tried += 1
        part, messages = str(self._tried), [Raw(message._encoded)]
        yield from request(
            self._channel,
            "PREPARE2" if type(message._encoded) is Versioned else "PREPARE",
            transaction=self.id,
            part=part,
            topic=topic,
            messages=messages,
            **self._settings,
        )
        self._confirmed.append(part)

    def end(self, went_well: bool) -> Steps[None]:
        try:
            if went_well and self._confirmed:
                # A publish that raised must not appear, even if the daemon did get it.
                parts = self._confirmed if len(self._confirmed) < self._tried else None
                yield from request(self._channel, "COMMIT", transaction=self.id, parts=parts)
            elif self._tried:
                yield from decide(self._channel, self.id, False)
        finally:
            self._running.discard(self.id)


def decide(channel: Channel, transaction: str, verdict: object) -> Steps[None]:
    """Commit or roll back as the verdict says. A failure is only logged, as the daemon will ask again."""
    if verdict is None:
        return
    if verdict not in (True, False):
        kind = type(verdict).__name__
        log.error("the check of transaction %r returned a %s, not True, False or None", transaction, kind)
        return
    try:
        yield from request(channel, "COMMIT" if verdict else "ROLLBACK", transaction=transaction)
    except Error as error:
        log.warning("transaction %r is left undecided: %s", transaction, error)


class _CheckFrame(Struct):
    check: str | None = None


class TransactionChecks(QueuedServerStream[str], Generic[C]):
    """This stream yields the ids of a group's transactions that timed out, for `check` to decide."""

    def __init__(self, channel: Channel, group: str, running: set[str], check: C) -> None:
        super().__init__(channel)
        self.check = check
        self._group = group
        self._running = running

    def opening(self) -> Reply:
        return {"command": "JOIN", "group": self._group}

    def buffer(self, line: bytes) -> None:
        transaction = json.decode(line, type=_CheckFrame).check
        if transaction is not None and transaction not in self._running:
            self._items.append(transaction)
