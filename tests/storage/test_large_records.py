"""Large records lie in a database of their own, and the store still behaves as one map of atomic batches."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import closing

import plyvel
import pytest

from ppmq.engine.core import keys
from ppmq.storage.chunks import END, walk
from ppmq.storage.interface import StoreFailed, StoreUnusable, is_record_key
from ppmq.storage.leveldb import large_records
from ppmq.storage.leveldb.database import Database
from ppmq.storage.leveldb.read_only import open_read_only
from ppmq.storage.leveldb.recovery import recover
from ppmq.storage.leveldb.store import LevelStore
from tests.storage.test_damage import contents, empty, flip_middle, halve, remove
from tests.storage.test_leveldb import MIB, disk_bytes, fill, record_key, tables

LARGE = b"x" * 5000

WRITER = """
import sys
from pathlib import Path
from ppmq.storage.leveldb.store import LevelStore
from tests.storage.test_leveldb import record_key

store = LevelStore(Path(sys.argv[1]))
number = int(store.get(b"count") or 20)
for number in range(number + 1, number + 10_000):
    value = b"%08d" % number * 25_000
    store.write(
        {b"count": b"%d" % number, record_key(1, number): value, record_key(1, number - 20): None,
         record_key(2, 0): value}
    )
    print(number, flush=True)
    store.reclaim(400_000, idle=True)
"""


def copies(data):
    """Return the keys of the records that a closed store has apart, even if nothing points to them."""
    with closing(plyvel.DB(str(data / "ppmq-store/records"))) as db:
        return sorted(key[8:] for key, _ in db)


def read_all(snapshot):
    with closing(snapshot):
        return dict(pair for pairs in iter(snapshot.read, None) for pair in pairs)


def test_the_store_knows_a_records_key_by_the_engines_layout():
    assert is_record_key(record_key(7, 9))
    kinds = (keys.PAGES, keys.METADATA, keys.BODIES, keys.DEDUPE, keys.LINKS)
    assert not any(is_record_key(keys.owned(7) + kind + keys.u64(9)) for kind in kinds)


@pytest.mark.parametrize("seed", range(4))
def test_every_way_of_reading_agrees_with_a_dict(tmp_path, monkeypatch, seed):
    chance, model, earlier = random.Random(seed), {}, None
    monkeypatch.setattr(Database, "would_wait", lambda _: chance.random() < seed / 4)
    names = [record_key(owner, number) for owner in (1, 2) for number in range(6)] + [b"0", b"other"]
    with closing(LevelStore(tmp_path)) as store:
        for step in range(120):
            sizes = {key: chance.choice([None, 0, 7, 8, 9, 3000]) for key in chance.sample(names, 4)}
            batch = {key: size if size is None else chance.randbytes(size) for key, size in sizes.items()}
            store.write(batch)
            model = {key: value for key, value in (model | batch).items() if value is not None}
            assert list(map(store.get, names)) == store.get_many(names) == list(map(model.get, names))
            assert store.scan(b"", END, 100) == list(walk(store)) == sorted(model.items())
            if step % 10 == 0:
                earlier = store.snapshot(), model
            elif step % 10 == 7:
                assert read_all(earlier[0]) == earlier[1]
                store.reopen()
    with open_read_only(tmp_path) as reader:
        assert dict(walk(reader)) == model
    with recover(tmp_path, lambda _: None) as found:
        assert (dict(found.items(b"", END)), found.damage) == (model, [])


def test_small_records_need_no_second_database(tmp_path):
    with closing(LevelStore(tmp_path)) as store:
        store.write({record_key(1, 1): b"small", b"not a record": LARGE})
    assert not (tmp_path / "ppmq-store/records").exists()


def test_a_write_goes_round_a_database_whose_buffers_are_full(tmp_path, monkeypatch):
    with closing(LevelStore(tmp_path)) as store:
        store.write({record_key(1, 1): LARGE})
        with monkeypatch.context() as patch:
            patch.setattr(Database, "would_wait", lambda _: True)
            store.write({record_key(1, 1): None, record_key(1, 2): LARGE})
            store.write({record_key(1, 3): LARGE})
        store.write({record_key(1, 4): LARGE})
        assert dict(walk(store)) == {record_key(1, number): LARGE for number in (2, 3, 4)}
    assert copies(tmp_path) == [record_key(1, 4)]


def test_a_write_waits_for_buffers_that_are_full_only_briefly(tmp_path, monkeypatch):
    answers = iter([True, True, False] * 2)
    monkeypatch.setattr(large_records, "_PATIENCE_S", 60)
    with closing(LevelStore(tmp_path)) as store:
        store.write({record_key(1, 1): LARGE})
        monkeypatch.setattr(Database, "would_wait", lambda _: next(answers))
        for number in (2, 3):
            store.write({record_key(1, number): LARGE})
    assert copies(tmp_path) == [record_key(1, number) for number in (1, 2, 3)]


def test_space_comes_back_although_the_deletions_went_round_the_database(tmp_path, monkeypatch, reclaim):
    with closing(LevelStore(tmp_path)) as store:
        deletions = fill(store, b"a", 3, as_records=True)
        monkeypatch.setattr(Database, "would_wait", lambda _: True)
        store.write(deletions)
        reclaim(store, 3 * MIB)
        assert disk_bytes(tmp_path) < 100_000


def test_a_store_of_format_1_gets_no_pointer_before_its_format_is_raised(tmp_path):
    LevelStore(tmp_path).close()
    (tmp_path / "ppmq-store/format").write_text("1\n")
    with closing(LevelStore(tmp_path)) as store:
        store.write({record_key(1, 1): LARGE})
        store.mark_format()
        store.write({record_key(1, 2): LARGE})
        assert [value for _, value in walk(store)] == [LARGE, LARGE]
    assert copies(tmp_path) == [record_key(1, 2)]


def test_a_write_that_stops_between_the_databases_leaves_no_trace(tmp_path, monkeypatch):
    def fail(database):
        raise OSError("the disk is gone")

    before = {record_key(1, 1): LARGE, record_key(1, 2): LARGE}
    with closing(LevelStore(tmp_path)) as store:
        store.write(before)
        monkeypatch.setattr(Database, "note_written", fail)
        with pytest.raises(StoreFailed):
            store.write({record_key(1, 1): None, record_key(1, 2): LARGE * 2, record_key(1, 3): LARGE})
        monkeypatch.undo()
    with recover(tmp_path, lambda _: None) as found:
        assert dict(found.items(b"", END)) == before
    assert len(copies(tmp_path)) == 4
    with closing(LevelStore(tmp_path)) as store:
        assert dict(walk(store)) == before
        store.write({record_key(1, 2): b"y" * 5000})  # This reuses a number of the unfinished write.
        store.write({})
        assert dict(walk(store)) == before | {record_key(1, 2): b"y" * 5000}
    assert copies(tmp_path) == list(before)


def test_no_kill_splits_a_write_or_leaves_garbage_for_good(tmp_path):
    chance = random.Random(1)
    for _ in range(6):
        with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) as writer:
            for _ in range(chance.randint(1, 40)):
                confirmed = int(writer.stdout.readline())
            writer.kill()
        with closing(LevelStore(tmp_path)) as store:
            count = int(store.get(b"count"))
            held = {record_key(1, n): b"%08d" % n for n in range(max(21, count - 19), count + 1)}
            held[record_key(2, 0)] = b"%08d" % count
            assert count >= confirmed
            assert {key: value[-8:] for key, value in walk(store, b"0", b"1")} == held
            store.write({})
        assert copies(tmp_path) == list(held)


def test_a_backlog_of_two_topics_is_written_to_tables_once(tmp_path):
    with closing(LevelStore(tmp_path)) as store:
        for number in range(160):
            store.write(
                {b"state": b"%d" % number} | {record_key(n, number): bytes(MIB // 16) for n in (1, 2)}
            )
            if number == 60:
                early = sorted(tables(tmp_path / "ppmq-store/records"))
    assert len(early) >= 2
    assert set(early) <= tables(tmp_path / "ppmq-store/records")


def test_bursts_that_are_each_deleted_again_leave_nothing(tmp_path, reclaim):
    with closing(LevelStore(tmp_path)) as store:
        store.write({record_key(1, 1): LARGE})
        for mebibytes in (1, 1, 2, 1, 5, 1):
            store.write(fill(store, b"b", mebibytes, as_records=True))
            reclaim(store, mebibytes * MIB)
            assert disk_bytes(tmp_path) < 100_000
        assert store.get(record_key(1, 1)) == LARGE


@pytest.fixture
def data(tmp_path):
    with closing(LevelStore(tmp_path)) as store:
        for number in range(3):
            store.write({record_key(1, number): LARGE})
            if not number:
                store.reopen()
    return tmp_path


@pytest.mark.parametrize("harm", [remove, empty, halve, flip_middle])
@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.log", "*.ldb"])
def test_a_harmed_file_is_named_with_its_folder_and_nothing_is_changed(data, pattern, harm):
    [path] = data.rglob(f"records/{pattern}")
    harm(path)
    before = contents(data)
    with pytest.raises(StoreUnusable, match=f"is damaged: records/.*{path.name}"):
        LevelStore(data)
    assert contents(data) == before


@pytest.mark.parametrize("with_its_note", [False, True])
def test_a_lost_folder_is_damage_and_is_not_made_anew(data, with_its_note):
    shutil.rmtree(data / "ppmq-store/records")
    if with_its_note:
        os.unlink(data / "ppmq-store/last-record-write")
    with pytest.raises(StoreUnusable, match=r"is damaged: .*records.* is missing"):
        LevelStore(data)
    assert not (data / "ppmq-store/records").exists()
    with recover(data, lambda _: None) as found:
        assert list(found.items(b"", END)) == []
        assert "records" in str(found.damage)


def test_a_salvage_finds_the_records_without_the_main_database(data):
    shutil.rmtree(data / "ppmq-store/leveldb")
    with recover(data, lambda _: None) as found:
        assert dict(found.items(b"", END)) == {record_key(1, number): LARGE for number in range(3)}
