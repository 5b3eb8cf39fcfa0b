"""The clients that wait for calls to end. A wait holds only the call's key, and never its result."""

from collections.abc import Callable, Iterable

from ppmq.engine.core import effort
from ppmq.engine.core.access import Access
from ppmq.engine.core.client import Client
from ppmq.engine.core.context import Context
from ppmq.engine.core.scheduler import Timer

_Place = tuple[str, int]  # These are the epoch and the offset of a call's message.
_Wait = tuple[Client, bytes]


class Waiters:
    """A wait is parked at its message until that changes. It is then due, once the change is on disk."""

    def __init__(self, context: Context, notice: Callable[[bytes, Access], _Place | bytes]) -> None:
        """`notice` returns the frame for a call that has ended, and for any other its place."""
        self._context, self._notice = context, notice
        self._places: dict[_Wait, _Place | None] = {}  # This has every wait, with a place if it is parked.
        self._parked: dict[str, dict[int, dict[_Wait, None]]] = {}
        self._changed: dict[_Wait, None] = {}  # These wait for a commit.
        self._due: dict[Client, dict[bytes, None]] = {}
        self._ready: dict[Client, None] = {}  # These have waits that are due, and may have room.
        self._timer = Timer(context.monotonic, self._commit_changes)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, client: Client, key: bytes, place: _Place) -> None:
        self.remove(client, key)
        client.awaited_calls[key] = None
        self._park((client, key), place)

    def remove(self, client: Client, key: bytes) -> None:
        client.awaited_calls.pop(key, None)
        self._unpark((client, key))
        self._places.pop((client, key), None)
        self._changed.pop((client, key), None)
        self._due.get(client, {}).pop(key, None)

    def connect(self, client: Client) -> None:
        for key in client.awaited_calls:
            self._change((client, key))

    def disconnect(self, client: Client) -> None:
        for key in list(client.awaited_calls):
            self.remove(client, key)
        self._due.pop(client, None)
        self._ready.pop(client, None)

    def wake(self, client: Client) -> None:
        if client in self._due:
            self._ready[client] = None
            self._context.dispatchers[self] = None

    def look_again(self, epoch: str, offsets: Iterable[int] | None) -> None:
        """The calls at these offsets of a log, or at any, may have ended."""
        if parked := self._parked.get(epoch):
            for offset in list(parked) if offsets is None else offsets:
                for wait in list(parked.get(offset, ())):
                    self._change(wait)

    def dispatch(self) -> None:
        for client in list(self._ready):
            due = self._due.get(client, {})
            while due and client.sink.has_room():
                if self._context.is_spent():
                    self._ready[client] = self._ready.pop(client)  # The others go first in the next turn.
                    self._context.dispatchers[self] = None
                    return
                self._tell(client, due.popitem()[0])
            del self._ready[client]
            if not due:
                self._due.pop(client, None)

    def _tell(self, client: Client, key: bytes) -> None:
        if key in self._context.writes.pending:  # It has changed again, lazily, since it became due.
            self._change((client, key))
            return
        notice = self._notice(key, client.access)
        self._context.effort += effort.DELIVERY
        if isinstance(notice, bytes):
            self.remove(client, key)
            client.sink.send(notice)
        else:
            self._park((client, key), notice)

    def _park(self, wait: _Wait, place: _Place) -> None:
        self._places[wait] = place
        self._parked.setdefault(place[0], {}).setdefault(place[1], {})[wait] = None

    def _unpark(self, wait: _Wait) -> None:
        if place := self._places.get(wait):
            parked = self._parked[place[0]]
            del parked[place[1]][wait]
            if not parked[place[1]]:
                del parked[place[1]]
            if not parked:
                del self._parked[place[0]]

    def _change(self, wait: _Wait) -> None:
        self._unpark(wait)
        self._places[wait] = self._changed[wait] = None
        self._timer.fire_by(self._context.monotonic.now_ns())

    def _commit_changes(self) -> None:
        """Have this turn sync, so that waiters can be told. Without them, an ack's sync is put off."""
        self._context.writes.sync_all()
        for client, key in self._changed:
            self._due.setdefault(client, {})[key] = None
            self.wake(client)
        self._changed.clear()
