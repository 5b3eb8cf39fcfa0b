"""Fills an empty store from a backup.

The format version is written last, so that a half-restored store cannot be opened.
"""

from msgspec import msgpack

from ppmq.backup.file import Advance, Backup, BackupError
from ppmq.engine.core import keys
from ppmq.engine.topics.epochs import RESTORING, renew_epochs
from ppmq.storage.chunks import END, chunks
from ppmq.storage.interface import Store

_BATCH_BYTES = 1 << 20


def restore(backup: Backup, store: Store, advance: Advance = lambda _: None) -> None:
    version = backup.get(keys.FORMAT)
    if version is None:
        raise BackupError("the backup is not of a whole store: it has no format version")
    if (number := msgpack.decode(version)) > keys.FORMAT_VERSION:
        raise BackupError(f"the backup is of a store with format {number}; run a newer ppmq")
    if store.get(RESTORING) is not None:  # An interrupted restore has left this.
        for page in chunks(store):
            store.write({key: None for key, _ in page if key != RESTORING})
    elif store.chunk(b"", END):
        raise BackupError("the store is not empty. Move it away, or name another DataPath or Store")
    elif cause := store.no_space_reason(backup.size_bytes):
        raise BackupError(f"there is no room for {backup.size_bytes:,} bytes: {cause}")
    batch, size_bytes = {RESTORING: b""}, 0
    for page in chunks(backup):
        batch.update(pair for pair in page if pair[0] != keys.FORMAT)
        size_bytes += sum(len(key) + len(value) for key, value in page)
        if size_bytes >= _BATCH_BYTES:
            store.write(batch)
            advance(size_bytes)
            batch, size_bytes = {}, 0
    store.write(batch)
    renew_epochs(store)
    store.write({keys.FORMAT: version, RESTORING: None})
