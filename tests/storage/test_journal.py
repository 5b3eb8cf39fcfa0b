"""Tests small commits, which reach LevelDB by way of the journal."""

import errno
import os
from contextlib import closing
from random import Random

import pytest

from ppmq.storage.interface import StoreUnusable
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.journaled_store import JournaledStore
from ppmq.storage.leveldb.read_only import open_read_only
from ppmq.storage.leveldb.store import LevelStore


def opened(folder):
    return closing(JournaledStore(LevelStore(folder)))


def everything(store):
    return dict(store.scan(b"", b"\xff", 10**6))


@pytest.fixture
def path(tmp_path):
    """Make a store in which only the journal has `b` and `c`."""
    with opened(tmp_path) as store:
        for key in (b"a", b"b", b"c"):
            store.write({key: b"value of " + key})
    return tmp_path / "ppmq-store/journal"


def spoil(path, text):
    path.write_bytes(path.read_bytes().replace(text, b"?" * len(text)))


def test_small_and_large_commits_keep_their_order_over_laps_and_restarts(tmp_path):
    random, model = Random(1), {}
    for _ in range(6):
        with opened(tmp_path) as store:
            assert everything(store) == model
            for _ in range(random.randrange(300)):
                sizes = random.choices([None, 0, 50, 9000, 40_000], [30, 5, 30, 30, 1], k=3)
                batch = {b"%d" % random.randrange(40): size and random.randbytes(size) for size in sizes}
                batch = {key: b"" if value == 0 else value for key, value in batch.items()}
                store.write(batch)
                model = {key: value for key, value in (model | batch).items() if value is not None}
                start, limit = b"%d" % random.randrange(40), random.randrange(5)
                assert (
                    store.scan(start, b"7", limit)
                    == sorted(p for p in model.items() if start <= p[0] < b"7")[:limit]
                )
                assert store.get(start) == model.get(start)


def test_a_small_commit_is_in_the_journal_alone_and_a_reader_sees_it(path, tmp_path):
    assert [
        file.name for file in tmp_path.rglob("*") if file.is_file() and b"value of c" in file.read_bytes()
    ] == ["journal"]
    with open_read_only(tmp_path) as reader:
        assert [key for key, _ in reader.chunk(b"", b"\xff")] == [b"a", b"b", b"c"]


def test_a_last_entry_that_was_torn_before_its_confirm_is_dropped(path, tmp_path):
    spoil(path, b"value of c")
    path.with_name("journal-end").write_bytes((path.read_bytes().index(b"value of b") + 10).to_bytes(8))
    with opened(tmp_path) as store:
        store.write({b"d": b""})
        store.write({b"e": b""})
    with opened(tmp_path) as store:
        assert list(everything(store)) == [b"a", b"b", b"d", b"e"]


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: spoil(path, b"value of b"),
        lambda path: spoil(path, b"value of c"),
        os.unlink,
        lambda path: os.truncate(path, 9999),
    ],
    ids=["in the middle", "at the end", "missing", "cut short"],
)
def test_a_damaged_journal_is_named_and_the_store_left_as_it_is(path, tmp_path, harm):
    harm(path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises(StoreUnusable, match=r"is damaged: .*journal"):
        opened(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_an_entry_that_could_not_be_synced_goes_to_leveldb_and_is_not_replayed_over_newer_ones(
    path, tmp_path
):
    def full(fd):
        raise OSError(errno.ENOSPC, "full")

    with opened(tmp_path) as store:
        store.write({b"a": b"first"})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(journal.os, "fdatasync", full)
            store.write({b"a": b"unsynced", b"b": None})
            store.write({b"a": b"last"})
    with opened(tmp_path) as store:
        assert everything(store) == {b"a": b"last", b"c": b"value of c"}


def test_the_wait_for_a_sync_is_lent_once_and_before_the_sync(path, tmp_path, monkeypatch):
    steps = []
    with opened(tmp_path) as store:
        store.write({b"a": b"first"})
        monkeypatch.setattr(journal.os, "fdatasync", lambda fd: steps.append("sync"))
        store.write({b"d": b"value of d"}, lambda: steps.append(store.get(b"a")))
    assert (steps, b"value of d" in path.read_bytes()) == ([b"first", "sync"], True)


def test_damage_to_what_leveldb_has_already_costs_nothing(tmp_path):
    with opened(tmp_path) as store:
        for key, size in [(b"a", 1), (b"b", 50), (b"c", 50_000), (b"d", 1)]:
            store.write({key: key * size})
    spoil(tmp_path / "ppmq-store/journal", b"b" * 50)
    with opened(tmp_path) as store:
        assert list(everything(store)) == [b"a", b"b", b"c", b"d"]


def test_without_its_end_a_journal_that_is_lost_is_given_up(path, tmp_path):
    path.unlink()
    path.with_name("journal-end").unlink()
    with opened(tmp_path) as store:
        assert list(everything(store)) == [b"a"]


def test_entries_are_not_replayed_past_a_large_commit_that_was_given_up(tmp_path):
    with opened(tmp_path) as store:
        for key, size in [(b"a", 1), (b"b", 50_000), (b"c", 1)]:
            store.write({key: key * size})
    os.truncate(max(tmp_path.rglob("*.log")), 20_000)
    (tmp_path / "ppmq-store/last-write").unlink()
    with opened(tmp_path) as store:
        assert list(everything(store)) == [b"a"]


def test_a_lap_that_could_not_begin_takes_no_entry(tmp_path):
    def full(fd):
        raise OSError(errno.ENOSPC, "full")

    with opened(tmp_path) as store:
        for _ in range(1 + journal.SIZE_BYTES // 30_000):
            store.write({b"large": bytes(30_000)})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(journal.os, "fdatasync", full)
            store.write({b"large": bytes(30_000)})
        store.write({b"small": b"confirmed"})
    with opened(tmp_path) as store:
        assert store.get(b"small") == b"confirmed"
