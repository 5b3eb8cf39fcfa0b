"""Tests the commits that reach LevelDB by way of the journal."""

import errno
import os
import subprocess
import sys
from contextlib import closing, nullcontext
from itertools import count
from pathlib import Path
from random import Random
from threading import Barrier, Event
from threading import enumerate as enumerate_threads
from types import SimpleNamespace

import plyvel
import pytest

from ppmq.storage.interface import StoreFailed, StoreUnusable
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.database import Database
from ppmq.storage.leveldb.journaled_store import JournaledStore
from ppmq.storage.leveldb.read_only import open_read_only
from ppmq.storage.leveldb.store import LevelStore
from tests.rig import file_contents

ROOT = Path(__file__).parents[2]
LARGE = journal.HALF_BYTES  # A commit of this size goes straight to LevelDB.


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


def test_a_journal_that_was_grown_and_not_synced_is_synced_before_its_size_is_vouched_for(
    tmp_path, monkeypatch
):
    (tmp_path / journal.NAME).write_bytes(bytes(journal.SIZE_BYTES))  # A start that was killed has left this.
    synced = []
    with closing(journal.Journal(tmp_path)) as reopened:
        for call in ("fsync", "fdatasync"):
            monkeypatch.setattr(
                os, call, lambda fd: synced.append(Path(f"/proc/self/fd/{fd}").readlink().name)
            )
        reopened.reset(journal.Generation(b"12345678", 0))
    assert synced == ["journal", "journal-end"]


def test_small_and_large_commits_keep_their_order_over_switches_and_restarts(tmp_path):
    random, model = Random(1), {}
    for _ in range(6):
        with opened(tmp_path) as store:
            assert everything(store) == model
            for _ in range(random.randrange(300)):
                sizes = random.choices([None, 0, 50, 60_000, LARGE], [30, 5, 30, 30, 0.2], k=3)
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
    before = file_contents(tmp_path)
    with pytest.raises(StoreUnusable, match=r"is damaged: .*journal"):
        opened(tmp_path)
    assert file_contents(tmp_path) == before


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


@pytest.mark.parametrize("size_bytes", [5, 5000])
def test_a_commit_syncs_while_the_caller_works_once_and_is_visible_to_that_work(
    tmp_path, monkeypatch, size_bytes
):
    both, seen = Barrier(2, timeout=20), []

    def work():
        both.wait()
        seen.append(store.get(b"a"))

    with opened(tmp_path) as store:
        store.write({b"a": b"first"})
        monkeypatch.setattr(journal.os, "fdatasync", lambda fd: both.wait())
        store.write({b"a": b"x" * size_bytes}, work)
    assert seen == [b"x" * size_bytes]
    assert b"x" * size_bytes in (tmp_path / "ppmq-store/journal").read_bytes()


@pytest.mark.parametrize("fault", [None, MemoryError])
def test_a_write_does_not_end_before_its_sync_even_if_the_work_beside_it_fails(tmp_path, monkeypatch, fault):
    returned, waited = Event(), []

    def work():
        if fault:
            raise fault

    with opened(tmp_path) as store:
        store.write({b"a": b"first"})
        monkeypatch.setattr(journal.os, "fdatasync", lambda fd: waited.append(not returned.wait(0.2)))
        with pytest.raises(fault) if fault else nullcontext():
            store.write({b"a": b"second"}, work)
        returned.set()
    assert waited == [True]


def test_a_closed_store_leaves_no_thread(tmp_path):
    before = set(enumerate_threads())
    with opened(tmp_path) as store:
        for value in (b"first", b"second"):
            store.write({b"a": value}, lambda: None)
    assert set(enumerate_threads()) <= before


def test_a_sync_that_fails_in_its_thread_sends_the_commit_to_leveldb(tmp_path):
    def fail(fd):
        raise OSError(errno.EIO, "gone")

    with opened(tmp_path) as store, pytest.MonkeyPatch.context() as patch:
        store.write({b"a": b"first"})
        patch.setattr(journal.os, "fdatasync", fail)
        store.write({b"a": b"x" * 5000}, lambda: None)
        assert store._level.get(b"a") == b"x" * 5000


def test_damage_to_what_leveldb_has_already_costs_nothing(tmp_path):
    with opened(tmp_path) as store:
        for key, size in [(b"a", 1), (b"b", 50), (b"c", LARGE), (b"d", 1)]:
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
        for key, size in [(b"a", 1), (b"b", LARGE), (b"c", 1)]:
            store.write({key: key * size})
    os.truncate(max(tmp_path.rglob("*.log")), 20_000)
    (tmp_path / "ppmq-store/last-write").unlink()
    with opened(tmp_path) as store:
        assert list(everything(store)) == [b"a"]


def fill_a_half(store, name):
    """Write until the journal has switched halves once, as it does early for large values."""
    batches = [{b"%b%d" % (name, number): name * (LARGE // 4)} for number in range(3)]
    for batch in batches:
        store.write(batch)
    return {key: value for batch in batches for key, value in batch.items()}


def test_a_half_that_could_not_be_freed_takes_no_entry(tmp_path, monkeypatch):
    def full(self, half):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(journal.Journal, "free_half", full)
    with opened(tmp_path) as store:
        written = fill_a_half(store, b"a") | fill_a_half(store, b"b") | fill_a_half(store, b"c")
    with opened(tmp_path) as store:
        assert everything(store) == written


@pytest.fixture
def without_checkpoint(tmp_path, monkeypatch):
    """Make a store as after a kill that came before the checkpoint of its first half."""
    with monkeypatch.context() as patch, opened(tmp_path) as store:
        patch.setattr(LevelStore, "begin_write", lambda *_: None)
        store.write({b"first": b"goes to LevelDB"})
        written = {b"first": b"goes to LevelDB"} | fill_a_half(store, b"a")
        assert everything(store) == written
    return written


def test_both_halves_are_replayed_if_a_checkpoint_had_not_ended(tmp_path, without_checkpoint):
    with opened(tmp_path) as store:
        assert everything(store) == without_checkpoint


def test_damage_to_the_older_half_is_named_and_never_skipped(tmp_path, without_checkpoint):
    path = tmp_path / "ppmq-store/journal"
    spoil(path, b"\xc4\x02a1")
    with pytest.raises(StoreUnusable, match="journal is corrupt"):
        opened(tmp_path)
    path.with_name("journal-end").unlink()
    with opened(tmp_path) as store:
        assert list(everything(store)) == [b"a0", b"first"]


def test_a_checkpoint_that_fails_in_the_background_fails_a_later_write_and_loses_nothing(tmp_path):
    def broken():
        raise plyvel.IOError(b"the disk is gone")

    with opened(tmp_path) as store:
        store.write({b"first": b""})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LevelStore, "_prepare", lambda *_: [(None, SimpleNamespace(write=broken))])
            written = {b"first": b""} | fill_a_half(store, b"a")
            with pytest.raises(StoreFailed, match="the disk is gone"):
                fill_a_half(store, b"b")
        store.reopen()
        assert everything(store).items() >= written.items()


def numbered_batch(number):
    chance = Random(number)
    size = chance.choice([20, 2000, 30_000, 90_000])
    values = (
        None if chance.random() < 0.3 else b"%08d" % number * chance.randint(1, size // 8) for _ in range(8)
    )
    return {b"k%03d" % chance.randrange(300): value for value in values} | {b"count": b"%d" % number}


def write_until_killed(folder):
    with opened(Path(folder)) as store:
        for number in count(int(store.get(b"count") or 0) + 1):
            store.write(numbered_batch(number))
            print(number, flush=True)


def test_no_kill_during_background_checkpoints_loses_or_revives_a_write(tmp_path):
    chance, model, applied = Random(1), {}, 0
    script = (
        f"from tests.storage.test_journal import write_until_killed; write_until_killed({str(tmp_path)!r})"
    )
    for _ in range(6):
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT) as writer:
            for _ in range(chance.randint(1, 150)):
                confirmed = int(writer.stdout.readline())
            writer.kill()
        with opened(tmp_path) as store:
            stored = dict(store.scan(b"a", b"z", 1000))
        assert int(stored[b"count"]) >= confirmed
        while applied < int(stored[b"count"]):
            applied += 1
            model |= numbered_batch(applied)
        assert stored == {key: value for key, value in model.items() if value is not None}


def test_writers_are_asked_to_pause_in_proportion_while_compactions_are_behind(tmp_path, monkeypatch):
    def pause_s(tables, size_bytes):
        monkeypatch.setattr(Database, "unmerged_tables", lambda _: tables)
        store.write({b"a": bytes(size_bytes)})
        return store.pause_s()

    with opened(tmp_path) as store:
        assert pause_s(7, LARGE) == 0
        assert pause_s(8, LARGE) == pytest.approx(1 / 16, rel=0.01)
        assert store.pause_s() == 0
        assert pause_s(8, 64 << 10) == pytest.approx(1 / 256, rel=0.01)
        assert pause_s(11, 64 << 10) == pytest.approx(1 / 32, rel=0.01)
        assert pause_s(20, LARGE) == 0.1
        assert pause_s(7, 64 << 10) == 0


def test_unmerged_tables_are_counted(tmp_path):
    with closing(LevelStore(tmp_path)) as level:
        counts = []
        for value in (b"first", b"second"):
            level.write({b"a": value})
            level.reopen()  # This turns LevelDB's log into a table.
            counts.append(level._folder.main.unmerged_tables())
    assert counts == [1, 2]
