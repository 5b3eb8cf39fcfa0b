"""Defines what the engine needs of a store: ordered keys, and atomic batches that are durable."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ppmq.protocol.errors import Error

Pair = tuple[bytes, bytes]
DuringSync = Callable[[], None]

RECORD_KEY_BYTES = 18

# A store sets this key when it finds that confirmed writes are gone. The engine then renews its epochs.
LOST_WRITES = b"!lost"
SALVAGE = "Run `ppmq salvage FILE` to save all that is sound"  # Every message about damage says this.


def is_record_key(key: bytes) -> bool:
    """Say whether this is the key of a log's record, whose value may be large and is seldom rewritten.

    A store may keep such values apart from the rest. The engine's keys.py has the layout.
    """
    return len(key) == RECORD_KEY_BYTES and key[:10:9] == b"0a"


class StoreUnusable(Error):
    """The store is damaged, too new or in use. It was left as it is, and trying again will not help."""


class StoreTaken(StoreUnusable):
    """Another daemon has opened the store since we did. Nothing more of ours can land in it."""


class StoreFailed(Error):
    """A call failed, and a write may or may not have landed. Call nothing but `reopen` or `close` next."""


class SnapshotLost(Error):
    """The snapshot cannot be read to its end. The store itself can still be used."""


class Usage(Struct, frozen=True):
    bytes: int
    max_bytes: int | None
    free_bytes: int | None
    full: bool


class Reader(Protocol):
    def get(self, key: bytes) -> bytes | None: ...

    def chunk(self, start: bytes, stop: bytes) -> list[Pair]:
        """Return the first pairs with start <= key < stop, up to a bounded count and size.

        The list is empty only if there are none.
        """


class Snapshot(Protocol):
    """Shows all pairs as they were when it was taken.

    It lasts until it is closed, or the store is reopened.
    """

    def read(self) -> list[Pair] | None:
        """Return the next few pairs in order, perhaps none, or None at the end.

        This raises SnapshotLost, or whatever the store raises.
        """

    def close(self) -> None: ...


class Store(Reader, Protocol):
    """One thread at a time makes the calls. Any but `close` may raise StoreFailed or StoreUnusable."""

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Return what `get` would for each key. It is quicker for keys that exist and lie close together."""

    def prefetch(self, keys: Iterable[bytes]) -> None:
        """Announce that `get` will soon be asked for these keys.

        A store with quick reads does not even iterate them.
        """

    def snapshot(self) -> Snapshot: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[Pair]:
        """Return the first `limit` pairs with start <= key < stop, in order.

        Fewer means that there are no more.
        """

    def write(self, batch: Mapping[bytes, bytes | None], during_sync: DuringSync | None = None) -> None:
        """Set these keys, and delete those given None. It is atomic, and safe from a power cut on return.

        A store that would only wait for the disk may call `during_sync`, once. That may read from the store,
        and sees the batch. It does no other I/O.
        """

    def pause_s(self) -> float:
        """Return how long to wait before more is written, because the store's own upkeep has fallen behind.

        This is cheap, and each pause is returned once. Without them, a later write would stall for long.
        """

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        """Return why that many more bytes of messages must be refused, or None if they fit.

        This is cheap. Acks find room even when messages do not.
        """

    def usage(self) -> Usage: ...

    def set_limits(self, max_bytes: int | None, min_free_bytes: int | None) -> None:
        """Apply an edited MaxDiskBytes and MinFreeBytes. This never raises, even after a failure."""

    def reclaim(self, freed_bytes: int, idle: bool) -> bool:
        """Note that values of that size were deleted, and give space back in the background if it pays.

        Return whether to call again soon, because work is running or waits for an idle moment.
        """

    def reopen(self) -> None:
        """Start afresh from what is durable. If this raises StoreFailed, it may be tried again."""

    def close(self) -> None: ...
