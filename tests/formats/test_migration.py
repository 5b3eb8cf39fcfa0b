"""A store of format 1 is migrated whole, on every kind of store, wherever a kill comes."""

import shutil
from contextlib import closing
from itertools import count

import pytest
from msgspec import msgpack, structs

from ppmq.backup.verifying import verify
from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import TimerState
from ppmq.engine.migration import prepare_store
from ppmq.storage import chunks
from ppmq.storage.interface import StoreUnusable
from ppmq.storage.leveldb.journaled_store import JournaledStore
from ppmq.storage.leveldb.read_only import open_read_only
from ppmq.storage.leveldb.store import LevelStore
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.formats.sample import FOLDER
from tests.servers import STORES, new_store

RECEIPTS = 2 * chunks.CHUNK_PAIRS + 1


class Killed(BaseException):
    pass


class Dying:
    """A store whose program is killed at one of its writes, before or after that lands."""

    def __init__(self, store, writes, lands):
        self._store, self._writes, self._lands = store, writes, lands

    def __getattr__(self, name):
        return getattr(self._store, name)

    def write(self, batch):
        if self._writes or self._lands:
            self._store.write(batch)
        if not self._writes:
            raise Killed
        self._writes -= 1


@pytest.fixture(scope="module")
def format_1():
    """The released sample's pairs, with receipts for its topic `t` as format 1 keeps them."""
    with open_read_only(FOLDER / "1/data") as reader:
        pairs = dict(chunks.walk(reader))
    topic_id, expires_ns = msgpack.decode(pairs[b"Ct"])[0], 4 * 10**18
    for number in range(RECEIPTS):
        key = b"Mr" + keys.u64(topic_id) + b"\0receipt %d" % number
        pairs[key] = msgpack.encode([expires_ns, [[number + 1, 1]]])
        pairs[b"N" + keys.u64(expires_ns) + key] = b""
    timers = msgpack.decode(pairs[b"L"], type=TimerState)
    pairs[b"L"] = msgpack.encode(TimerState(timers.count + RECEIPTS, min(timers.first, keys.u64(expires_ns))))
    return pairs


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("kind", STORES)
def test_a_kill_at_any_write_loses_nothing(kind, lands, format_1, tmp_path):
    with new_store(kind, tmp_path) as store:
        for writes in count():
            store.write(dict.fromkeys(dict(chunks.walk(store))) | format_1)
            try:
                prepare_store(Dying(store, writes, lands))
                break
            except Killed:
                store.reopen()
            assert verify(store).findings == []
            prepare_store(store)
            migrated = dict(chunks.walk(store))
            assert (
                sum(key.startswith(keys.RECEIPTS) and bool(value) for key, value in migrated.items())
                == RECEIPTS
            )
            assert all(migrated[key] == format_1[key] for key in format_1 if key[:1] not in b"ALMN")
            assert verify(store).findings == []
        assert writes == 5
        resent = EngineHarness(one_queue(), store, HandClock()).publish("x", receipt="receipt 700")
        assert (resent["offsets"], resent["duplicates"]) == ([701], [0])


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(FOLDER / "1/data", tmp_path / "data")


def test_with_too_little_room_the_store_stays_one_of_format_1(data, monkeypatch):
    with closing(JournaledStore(LevelStore(data))) as store:
        before, usage = dict(chunks.walk(store)), structs.replace(store.usage(), free_bytes=100_000)
        monkeypatch.setattr(store, "usage", lambda: usage)
        with pytest.raises(StoreUnusable, match=r"needs .* bytes of room, and there are 100,000"):
            prepare_store(store)
        assert dict(chunks.walk(store)) == before
    folder = data / "ppmq-store"
    assert ((folder / "format").read_text(), (folder / "journal").stat().st_size) == ("1\n", 256 << 10)


def test_a_store_at_its_max_disk_bytes_is_migrated_and_then_refused_by_an_older_program(data):
    with closing(JournaledStore(LevelStore(data, max_bytes=1))) as store:
        prepare_store(store)
        assert msgpack.decode(store.get(keys.FORMAT)) == 2
    assert (data / "ppmq-store/format").read_text() == "2\n"
