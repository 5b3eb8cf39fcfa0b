"""Gives new epochs to a store whose logs were replaced, by a restore or by a server that lost writes.

Only a log's state and the list of retaining topics name an epoch. A Key that the daemon made keeps the old
one, and so differs from every later Key. Receipts, cursors and producers stay, as they match these logs.
"""

import secrets

from msgspec import msgpack

from ppmq.engine.core import keys
from ppmq.engine.log.log import LogState
from ppmq.engine.topics.registry import TopicEntry
from ppmq.storage.chunks import chunks
from ppmq.storage.interface import LOST_WRITES, Reader, Store, StoreUnusable

RESTORING = b"!restoring"  # The store has this key from a restore's first write to its last.


def renew_epochs_if_needed(store: Store) -> None:
    """This runs before an engine is loaded. If it is cut short, the next call starts over."""
    if store.get(LOST_WRITES) is not None:
        renew_epochs(store)
        store.write({LOST_WRITES: None})


def refuse_half_restored(reader: Reader) -> None:
    if reader.get(RESTORING) is not None:
        raise StoreUnusable("the store holds only part of a backup; run `ppmq restore` again")


def renew_epochs(store: Store) -> None:
    for page in chunks(store, keys.TOPICS, keys.end(keys.TOPICS)):
        ids = {key[len(keys.TOPICS) :]: msgpack.decode(entry, type=TopicEntry).id for key, entry in page}
        store.prefetch(keys.owned(topic_id) + keys.STATE for topic_id in ids.values())
        store.prefetch(keys.RETAINING + name for name in ids)
        batch = {}
        for name, topic_id in ids.items():
            if stored := store.get(keys.owned(topic_id) + keys.STATE):
                state = msgpack.decode(stored, type=LogState)
                state.epoch = secrets.token_hex(6)
                batch[keys.owned(topic_id) + keys.STATE] = msgpack.encode(state)
                if store.get(keys.RETAINING + name):
                    batch[keys.RETAINING + name] = msgpack.encode((topic_id, state.epoch))
        store.write(batch)
