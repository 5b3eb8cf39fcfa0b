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


class Database(Protocol):
    """No call is retried, reconnects by itself, or waits past the URL's timeout for an answer."""

    # The calls raise these. After one of them, only `close` may be called.
    faults: ClassVar[tuple[type[Exception], ...]]
    url: StoreUrl

    def connect(self) -> None: ...

    def lock(self) -> bool:
        """Try to be the store's only user, until the connection ends. Safety rests on the fence alone."""

    def prepare(self) -> list[str]:
        """Create what is missing of an empty store. Return how the server's settings endanger commits."""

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

    def free_bytes(self) -> int | None:
        """Return how much more the server will take, or None if it does not say."""

    def close(self) -> None: ...
