"""Defines the few calls that a database back end offers. `RemoteStore` builds a store from them."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

from ppmq.config.store_url import StoreUrl


class Fence(NamedTuple):
    """The fence is one row beside the pairs.

    Every commit checks and changes it, so only one daemon can write.
    """

    holder: str = ""  # This is the term, a colon, and a token of the daemon that claimed the fence.
    commits: int = 0
    size_bytes: int = 0  # This is the size of all keys and values.

    @property
    def term(self) -> int:
        return int(self.holder.partition(":")[0] or 0)


class Capacity(NamedTuple):
    free_bytes: int | None = None  # The server will take this much more, if it says.
    refusal: str | None = None  # While this is set, the server must be given no new message.


class Database(Protocol):
    """No call is retried, reconnects by itself, or waits past the URL's timeout for an answer."""

    # The calls raise these. After one of them, only `close` may be called.
    faults: ClassVar[tuple[type[Exception], ...]]
    url: StoreUrl

    def connect(self) -> None: ...

    def lock(self) -> bool:
        """Try to be the store's only user, until the connection ends. Safety rests on the fence alone."""

    def break_lock(self) -> bool:
        """Wait for a sign of life from the lock's holder, and take the lock if there is none.

        A server that soon ends a dead connection by itself needs no such help, and this returns False.
        """

    def prepare(self) -> None:
        """Create what is missing of the store."""

    def weaknesses(self) -> list[str]:
        """Return how the server's settings endanger commits."""

    def fence(self) -> Fence | None: ...

    def claim(self, earlier_holder: str, holder: str) -> bool:
        """Replace the fence's holder if that is still `earlier_holder`, and return whether it was."""

    def commit(self, fence: Fence, commits: int, batch: Mapping[bytes, bytes | None]) -> int | None:
        """Write the batch and the new count, atomically, if the fence still has that holder and count.

        Return the new size of the store, or None if the fence has moved.
        """

    def index(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, int]]:
        """Return the first keys of a range, each with the size of its pair."""

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def capacity(self) -> Capacity: ...

    def close(self) -> None: ...
