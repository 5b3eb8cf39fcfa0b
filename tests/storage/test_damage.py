"""A store that has lost something is refused by name, and stays as it is."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from ppmq.storage.interface import StoreUnusable
from ppmq.storage.leveldb.folder import Folder
from ppmq.storage.leveldb.store import LevelStore

PAIRS = [(b"%04d" % number, b"%04d" % number * 1250) for number in range(600)]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Make a closed store with a table, a manifest that has been appended to, and a log of many blocks."""
    data = tmp_path_factory.mktemp("sound")
    with closing(LevelStore(data)) as store:
        for first in range(0, len(PAIRS), 3):
            store.write(dict(PAIRS[first : first + 3]))
        while len(list(data.rglob("*.log"))) > 1:
            os.sched_yield()
    (data / "ppmq-store/reserve").write_bytes(b"")
    return data


@pytest.fixture
def data(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "data")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def remove(path):
    path.unlink()


def empty(path):
    os.truncate(path, 0)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def cut_last_byte(path):
    os.truncate(path, path.stat().st_size - 1)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


def flip_first(path):
    flip(path, 0)


def flip_middle(path):
    flip(path, path.stat().st_size // 2)


def flip_last(path):
    flip(path, -1)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    "harm", [remove, empty, halve, cut_last_byte, flip_first, flip_middle, flip_last, zero]
)
@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.log", "*.ldb"])
def test_a_harmed_file_is_named_and_nothing_is_changed(data, pattern, harm):
    [path] = data.rglob(pattern)
    harm(path)
    before = contents(data)
    with pytest.raises(StoreUnusable, match="is damaged") as refusal:
        LevelStore(data)
    assert path.name in str(refusal.value)
    assert str(data / "ppmq-store") in str(refusal.value)
    assert contents(data) == before


@pytest.mark.parametrize("folder", ["ppmq-store", "ppmq-store/leveldb"])
def test_an_emptied_folder_is_not_taken_for_a_new_store(data, folder):
    shutil.rmtree(data / folder)
    (data / folder).mkdir()
    with pytest.raises(StoreUnusable, match="is missing"):
        LevelStore(data)
    assert not os.listdir(data / folder)


@pytest.mark.parametrize(("text", "cause"), [("99\n", "has format 99"), ("", "`format` is corrupt")])
def test_an_unknown_format_is_refused_untouched(data, text, cause):
    (data / "ppmq-store/format").write_text(text)
    before = contents(data)
    with pytest.raises(StoreUnusable, match=cause):
        LevelStore(data)
    assert contents(data) == before


@pytest.mark.parametrize("pattern", ["MANIFEST-*", "*.log"])
@pytest.mark.parametrize("tail", [b"\1\2\3", bytes(50_000), b"\1\2\3\4\x09\0\1half", b"\1\2\3\4\4\0\1junk"])
def test_a_write_that_a_power_cut_tore_is_no_damage(data, pattern, tail):
    [path] = data.rglob(pattern)
    path.write_bytes(path.read_bytes() + tail)
    with closing(LevelStore(data)) as store:
        assert store.scan(b"0", b"9", 1000) == PAIRS


def test_a_flaw_before_the_last_write_is_damage_even_without_the_record_of_it(data):
    (data / "ppmq-store/last-write").unlink()
    flip_middle(*data.rglob("*.log"))
    with pytest.raises(StoreUnusable, match=r"\.log is corrupt"):
        LevelStore(data)


def test_removing_last_write_accepts_the_loss_of_a_logs_end(data):
    cut_last_byte(*data.rglob("*.log"))
    (data / "ppmq-store/last-write").unlink()
    with closing(LevelStore(data)) as store:
        assert store.scan(b"0", b"9", 1000) == PAIRS[:-3]


def test_a_table_too_old_to_be_checked_at_the_start_is_checked_when_read(data, monkeypatch):
    monkeypatch.setattr("ppmq.storage.leveldb.folder.CHECKED_BYTES", 0)
    flip_first(*data.rglob("*.ldb"))
    with closing(LevelStore(data)) as store:
        with pytest.raises(StoreUnusable, match=r"\d\.ldb is corrupt.*ppmq salvage"):
            store.get(PAIRS[0][0])
        with pytest.raises(StoreUnusable, match="is damaged"):
            store.scan(b"0", b"9", 1000)


@pytest.fixture
def nfs(monkeypatch):
    """Make the lock on a folder hold against nobody, as it does between the hosts of an NFS mount."""
    lock = Folder._lock
    monkeypatch.setattr(Folder, "_lock", lambda self, fd, *rest: fd == self.fd or lock(self, fd, *rest))


def with_a_write_under_way(data):
    """Leave what a running daemon has at times, and a start would clear away."""
    with max(data.rglob("*.log")).open("ab") as log:
        log.write(b"\1\2\3")
    (data / "ppmq-store/leveldb/999999.ldb").write_bytes(b"half a table")
    return contents(data)


@pytest.mark.parametrize("is_new", [False, True])
def test_a_second_daemon_touches_nothing_where_a_folders_lock_does_not_hold(data, tmp_path, nfs, is_new):
    data = tmp_path / "new" if is_new else data
    with closing(LevelStore(data)):
        before = with_a_write_under_way(data)
        with pytest.raises(StoreUnusable, match="in use by another"):
            LevelStore(data)
        assert contents(data) == before


def test_nor_does_it_where_the_first_holds_only_leveldbs_own_lock(data):
    program = "import plyvel, sys; db = plyvel.DB(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", program, data / "ppmq-store/leveldb"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        before = with_a_write_under_way(data)
        with pytest.raises(StoreUnusable, match="in use by another"):
            LevelStore(data)
        assert contents(data) == before


def test_a_store_that_another_host_is_creating_is_left_alone(tmp_path, nfs):
    (tmp_path / "ppmq-store.new/leveldb").mkdir(parents=True)
    with (tmp_path / "ppmq-store.new/format").open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        before = contents(tmp_path)
        with pytest.raises(StoreUnusable, match="in use by another"):
            LevelStore(tmp_path)
        assert contents(tmp_path) == before
    LevelStore(tmp_path).close()
