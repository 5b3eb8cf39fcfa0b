"""Brings a store to the current format before an engine loads it. Only this file knows format 1.

Format 2 adds keys and trailing fields, and keeps receipts in a range of their own, without timers. So the
migration moves the receipts, and its time does not depend on the number of messages.
"""

import logging

from msgspec import msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import TimerState
from ppmq.storage.chunks import END, chunks
from ppmq.storage.interface import SALVAGE, Store, StoreUnusable

_MIGRATING = b"!migrating"  # The store has this key from a migration's first write to its last.
OLD_RECEIPTS = keys.TTL_VALUES + b"r"
_LOGGED_EVERY = 100_000
_SPARE_BYTES = 2 << 20  # The journal grows by up to this much.

_log = logging.getLogger("ppmq")


def prepare_store(store: Store) -> None:
    """Give a new store its first keys, migrate an older one, or raise StoreUnusable and change nothing."""
    stored = store.get(keys.FORMAT)
    first_keys = dict.fromkeys(map(keys.end, keys.SCANNED), b"") | {
        keys.FORMAT: msgpack.encode(keys.FORMAT_VERSION)
    }
    if stored is None:
        if store.scan(b"", END, 1):
            raise StoreUnusable(f"the store is damaged: it has data, but no format version. {SALVAGE}")
        store.write(first_keys)
    elif (version := msgpack.decode(stored)) > keys.FORMAT_VERSION:
        raise StoreUnusable(
            f"the store has format {version}, and this ppmq reads up to {keys.FORMAT_VERSION}; upgrade ppmq"
        )
    elif version < keys.FORMAT_VERSION:
        _check_room(store)
        _log.info("migrating the store from format %d to %d", version, keys.FORMAT_VERSION)
        store.write(first_keys | {_MIGRATING: b""})  # From here on an older program refuses the store.
    if store.get(_MIGRATING) is not None:
        _move_receipts(store)
        store.write({_MIGRATING: None})
        _log.info("the store has format %d now", keys.FORMAT_VERSION)


def _check_room(store: Store) -> None:
    """Only the real room counts, because a store at its MaxDiskBytes must still open, to be drained."""
    old = chunks(store, OLD_RECEIPTS, keys.end(OLD_RECEIPTS))
    needed_bytes = _SPARE_BYTES + 4 * sum(len(key) + len(value) for chunk in old for key, value in chunk)
    if (free_bytes := store.usage().free_bytes) is not None and free_bytes < needed_bytes:
        raise StoreUnusable(
            f"migrating the store to format {keys.FORMAT_VERSION} needs {needed_bytes:,} bytes of room, and "
            f"there are {free_bytes:,}. It was left as it is. Make room, or run the earlier ppmq"
        )


def _move_receipts(store: Store) -> None:
    """Each chunk moves in one write, so a kill leaves every receipt in one of its two places."""
    moved = 0
    for chunk in chunks(store, OLD_RECEIPTS, keys.end(OLD_RECEIPTS)):
        timers = msgpack.decode(store.get(keys.TTL_STATE) or b"", type=TimerState)
        timers.count -= len(chunk)
        batch: dict[bytes, bytes | None] = {keys.TTL_STATE: msgpack.encode(timers)}
        for key, value in chunk:
            expires_ns, _ = msgpack.decode(value)
            batch[key] = batch[keys.TTL_TIMERS + keys.u64(expires_ns) + key] = None
            batch[keys.RECEIPTS + key.removeprefix(OLD_RECEIPTS)] = value
        store.write(batch)
        if (moved + len(chunk)) // _LOGGED_EVERY > moved // _LOGGED_EVERY:
            _log.info("migrating the store: %d receipts are moved", moved + len(chunk))
        moved += len(chunk)
