"""What every part of the engine needs: a way to write, the two clocks, and a place in later turns."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec import msgpack

from ppmq.engine.core import effort, keys
from ppmq.engine.core.page_caches import PageCaches
from ppmq.engine.core.scheduler import Clock, Scheduler
from ppmq.engine.core.write_batch import WriteBatch
from ppmq.storage.interface import Store

SLICE = 250  # One slice of long work handles about this many messages or keys.

# Long work is a generator that yields after each slice, so that other clients get their turns.
SlicedWork = Iterator[None]


class Dispatcher(Protocol):
    def dispatch(self) -> None:
        """Send what there is to send. It is called after the commit, so everything stored is durable."""


class Context:
    def __init__(self, store: Store, clock: Clock) -> None:
        self.writes = WriteBatch(store)
        self.wall = Scheduler(clock.time_ns)
        self.monotonic = Scheduler(clock.monotonic_ns)
        self.background: deque[SlicedWork] = deque()  # These take turns, one slice at a time.
        self.dispatchers: dict[Dispatcher, None] = {}  # These may have something to send after the commit.
        # Each of these sends a delivery whose building has written something that must be durable first.
        self.unsent: list[Callable[[], None]] = []
        self.page_caches = PageCaches()
        self.effort = 0  # This turn has spent this much, in the units of effort.py.
        self.effort_limit = effort.TURN

    def is_spent(self) -> bool:
        """Say whether work that can wait should be left to a later turn."""
        return self.effort >= self.effort_limit

    def new_id(self) -> int:
        """Return an id that no topic, queue or transaction has ever had."""
        last = self.writes.get(keys.LAST_ID)
        new: int = msgpack.decode(last) + 1 if last else 1
        self.writes.put(keys.LAST_ID, msgpack.encode(new))
        self.writes.must_be_whole = True
        return new
