import pytest
from msgspec import msgpack

from ppmq.backup import file
from ppmq.backup.file import BackupError
from ppmq.backup.restoring import restore
from ppmq.backup.verifying import verify
from ppmq.engine.core import keys
from ppmq.storage.chunks import walk
from ppmq.storage.interface import StoreUnusable
from ppmq.storage.memory import MemoryStore
from tests.backup.sample import fill, save, start
from tests.servers import STORES, new_store


@pytest.fixture
def old():
    return fill(start())


@pytest.fixture
def backup(old, tmp_path):
    with file.read(save(old, tmp_path / "copy")) as opened:
        yield opened


@pytest.fixture
def new(backup):
    restore(backup, store := MemoryStore())
    return start(store)


@pytest.mark.parametrize("kind", STORES)
def test_all_moves_into_and_out_of_each_store(kind, old, backup, tmp_path):
    with new_store(kind, tmp_path / "data") as store:
        restore(backup, store)
        assert verify(store).findings == []
        with file.read(save(start(store), tmp_path / "again")) as again:
            restore(again, last := MemoryStore())
    new = start(last)
    assert new.counts() == old.counts()
    assert new.connect().subscribe().drain() == old.connect().subscribe().drain()
    new.admin.ok(command="COMMIT", transaction="tx")
    assert new.counts("plain", "reader") == {"ready": 3}


def test_an_old_epoch_is_left_only_in_the_keys_of_messages(old, new):
    for topic in ("t", "plain"):
        epoch = old.topic(topic)["epoch"]
        assert not any(
            epoch.encode() in value.replace(f"{epoch}-".encode(), b"") for value in new.stored().values()
        )
        since = {"offset": 1, "epoch": epoch}
        assert new.admin.ask(command="READ", topic=topic, since=since)["code"] == "position_lost"


def test_a_key_that_the_daemon_made_still_finds_its_message_and_is_not_made_again(old, new):
    queue, key = {"topic": "plain", "subscriber": "reader"}, f"{old.topic('plain')['epoch']}-2"
    assert new.admin.ok(command="PEEK", keys=[key], **queue)["messages"][0]["Payload"] == "two"
    for bench in (old, new):
        bench.publish("three", topic="plain")
    was, now = (bench.admin.ok(command="PEEK", keys=[3], **queue)["messages"][0] for bench in (old, new))
    assert was["Key"] != now["Key"]


def test_what_prevents_repeats_and_the_cursors_are_kept(old, new):
    assert len(new.publish(*["resent"] * 1100, receipt="r1")["duplicates"]) == 1100
    assert new.publish({"Payload": "resent", "IdempotencyKey": "once"})["duplicates"] == [0]
    assert new.admin.ok(command="PRODUCER", producer="app")["sequence"] == 4
    assert new.topic()["cursors"] == old.topic()["cursors"]


def test_a_store_that_is_not_empty_or_too_small_is_refused_untouched(backup):
    used, small = start(), MemoryStore(max_bytes=1000)
    before = used.stored()
    with pytest.raises(BackupError, match="not empty"):
        restore(backup, used.store)
    with pytest.raises(BackupError, match="MaxDiskBytes is 1,000"):
        restore(backup, small)
    assert (used.stored(), list(walk(small))) == (before, [])


def test_the_backup_of_a_newer_store_is_refused(old, tmp_path):
    old.store.write({keys.FORMAT: msgpack.encode(keys.FORMAT_VERSION + 1)})
    with file.read(save(old, tmp_path / "newer")) as backup, pytest.raises(BackupError, match="newer ppmq"):
        restore(backup, MemoryStore())


class Interrupted(MemoryStore):
    writes_left = 0

    def write(self, batch):
        if not self.writes_left:
            raise KeyboardInterrupt
        self.writes_left -= 1
        super().write(batch)


@pytest.mark.parametrize("writes", [1, 2])
def test_an_interrupted_restore_does_not_open_and_can_be_repeated(old, backup, writes):
    store = Interrupted()
    store.writes_left = writes
    with pytest.raises(KeyboardInterrupt):
        restore(backup, store)
    for opening in (verify, start):
        with pytest.raises(StoreUnusable):
            opening(store)
    store.writes_left = 100
    store.write({b"of another backup": b""})
    restore(backup, store)
    assert dict(walk(store)).keys() == old.stored().keys()
