"""What a remote back end does. `remote` builds a store of these few calls."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

from ppmq.config.store_url import StoreUrl


class Fence(NamedTuple):
    """One row beside the pairs, which every commit checks and changes."""

    holder: str = ""  # the term, a colon, and a token of the daemon that claimed it
    commits: int = 0
    size_bytes: int = 0  # of all keys and values

    @property
    def term(self) -> int:
        return int(self.holder.partition(":")[0] or 0)


class Database(Protocol):
    """No call is retried, reconnects by itself, or waits past the URL's timeout for an answer."""

    faults: ClassVar[tuple[type[Exception], ...]]  # what its calls raise; then only `close` may follow
    url: StoreUrl

    def connect(self) -> None: ...

    def lock(self) -> bool:
        """Try to be the store's only user, until the connection ends. Safety rests on the fence alone."""

    def prepare(self) -> list[str]:
        """Make what is missing of an empty store. Returns how the server's settings endanger commits."""

    def fence(self) -> Fence | None: ...

    def claim(self, earlier_holder: str, holder: str) -> bool:
        """Replace the fence's holder, if it is still that one."""

    def commit(self, fence: Fence, commits: int, batch: Mapping[bytes, bytes | None]) -> int | None:
        """Write the batch and the new count, atomically, if the fence still has that holder and count.

        Returns the new size, or None if it has not.
        """

    def index(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, int]]:
        """The first keys of a range, each with the size of its pair."""

    def values(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def free_bytes(self) -> int | None:
        """How much more the server will take, if it says."""

    def close(self) -> None: ...
