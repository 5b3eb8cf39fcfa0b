import os
import random
import resource
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from ppmq.engine.core import keys
from ppmq.storage.interface import StoreFailed, StoreUnusable
from ppmq.storage.leveldb import folder
from ppmq.storage.leveldb import store as leveldb
from ppmq.storage.leveldb.store import LevelStore

MIB = 1 << 20

WRITER = """
import sys
from pathlib import Path
from ppmq.storage.leveldb.store import LevelStore

store = LevelStore(Path(sys.argv[1]))
number = int(store.get(b"count") or 0)
for number in range(number + 1, number + 10_000):
    store.write({b"count": b"%d" % number, b"k%d" % number: bytes(200_000), b"k%d" % (number - 20): None})
    print(number, flush=True)
    store.reclaim(200_000, idle=True)
"""


@pytest.fixture
def store(tmp_path):
    with closing(LevelStore(tmp_path)) as store:
        yield store


def record_key(owner, number):
    return keys.owned(owner) + keys.RECORDS + keys.u64(number)


def fill(store, prefix, mebibytes, as_records=False):
    """Returns the batch that deletes it all again."""
    numbers = range(mebibytes * 16)
    names = [record_key(prefix[0], n) if as_records else b"%s%06d" % (prefix, n) for n in numbers]
    for first in range(0, len(names), 8):
        store.write(dict.fromkeys(names[first : first + 8], bytes(MIB // 16)))
    return dict.fromkeys(names)


def disk_bytes(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def tables(path):
    return {file.name for file in path.rglob("*.ldb")}


def test_the_folders_format_is_the_engines():
    assert folder.FORMAT_VERSION == keys.FORMAT_VERSION


def test_the_store_is_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        LevelStore(tmp_path / "new/data").close()
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "new/data/ppmq-store").stat().st_mode) == 0o700


def test_a_folder_in_use_is_refused_until_it_is_closed(store, tmp_path):
    store.write({b"k": b"v"})
    store.reopen()
    with pytest.raises(StoreUnusable, match="in use by another ppmq daemon"):
        LevelStore(tmp_path)
    store.close()
    with closing(LevelStore(tmp_path)) as second:
        assert second.get(b"k") == b"v"


def test_a_data_path_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreUnusable, match=r"cannot open the store in .*file"):
        LevelStore(tmp_path / "file")


def test_a_creation_that_was_interrupted_starts_again(tmp_path):
    (tmp_path / "ppmq-store.new/leveldb").mkdir(parents=True)
    LevelStore(tmp_path).close()
    assert os.listdir(tmp_path) == ["ppmq-store"]


def test_only_others_files_draw_a_warning(tmp_path, caplog):
    for name in ("lost+found", ".snapshots", "ppmq-checkpoints"):
        (tmp_path / name).mkdir()
    LevelStore(tmp_path).close()
    assert not caplog.text
    (tmp_path / "000001.log").write_text("theirs")
    LevelStore(tmp_path).close()
    assert "'000001.log'" in caplog.text


def test_a_batch_that_cannot_be_built_writes_nothing(store):
    with pytest.raises(TypeError):
        store.write({b"a": b"1", b"b": "text"})
    assert store.get(b"a") is None


def test_writes_after_a_failed_one_last(store):
    store.write({b"before": b"1"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(StoreFailed, match="File too large"):
            store.write({b"failed": bytes(2 * MIB)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    store.reopen()
    store.write({b"later": b"2"})
    store.reopen()
    assert store.scan(b"a", b"z", 10) == [(b"before", b"1"), (b"later", b"2")]


def test_no_kill_loses_a_write_or_looks_like_damage(tmp_path):
    chance = random.Random(1)
    for _ in range(8):
        with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) as writer:
            for _ in range(chance.randint(1, 60)):
                confirmed = int(writer.stdout.readline())
            writer.kill()
        with closing(LevelStore(tmp_path)) as store:
            count = int(store.get(b"count"))
            assert count >= confirmed
            held = {key for key, _ in store.scan(b"k", b"l", 100)}
            assert held == {b"k%d" % number for number in range(max(1, count - 19), count + 1)}


@pytest.mark.parametrize("as_records", [False, True])
@pytest.mark.parametrize("mebibytes", [1, 3, 40])
def test_space_comes_back_when_idle(store, tmp_path, reclaim, mebibytes, as_records):
    store.write(fill(store, b"a", mebibytes, as_records))
    reclaim(store, mebibytes * MIB)
    assert disk_bytes(tmp_path) < 100_000
    assert store.usage().bytes == pytest.approx(disk_bytes(tmp_path), abs=100)


def test_the_space_of_deleted_keys_comes_back_unreported(store, reclaim):
    names = [b"%06d" % number + bytes(1000) for number in range(40_000)]
    for value in (b"", None):
        store.write(dict.fromkeys(names, value))
    reclaim(store, 0)
    assert store.usage().bytes < 100_000


def test_a_small_gain_waits_for_an_idle_moment(store):
    store.write(fill(store, b"a", 1))
    assert store.reclaim(MIB, idle=False)
    assert store.usage().bytes > MIB


def test_a_store_that_is_never_idle_gives_space_back_too(store, reclaim, monkeypatch):
    store.write(fill(store, b"a", 4))
    monkeypatch.setattr(leveldb, "monotonic", lambda: time.monotonic() + 31)
    reclaim(store, 4 * MIB, idle=False)
    assert store.usage().bytes < 100_000


@pytest.mark.parametrize("as_records", [False, True])
def test_a_backlog_is_not_rewritten_for_a_small_gain(store, tmp_path, reclaim, as_records):
    fill(store, b"a", 48, as_records)
    store.write(fill(store, b"b", 24, as_records))
    reclaim(store, 24 * MIB)
    assert store.usage().bytes < 49 * MIB
    backlog = tables(tmp_path)
    for _ in range(3):
        store.write(fill(store, b"b", 1, as_records))
        assert not store.reclaim(MIB, idle=True)
    assert backlog <= tables(tmp_path)


def test_more_tables_stay_mapped_only_once_many_absent_keys_are_sought(store, tmp_path):
    def mapped_after_reading_all():
        assert all(map(store.get, names))
        return Path("/proc/self/maps").read_text().count(f"{tmp_path}/ppmq-store/leveldb/")

    names = fill(store, b"a", 190)
    store.reclaim(0, idle=False)
    assert mapped_after_reading_all() <= 74
    assert not any(store.get(b"a0%d?" % number) for number in range(1000))
    store.reclaim(0, idle=False)
    assert mapped_after_reading_all() > 74


def test_overwriting_one_key_does_not_grow_the_store(store, tmp_path, reclaim):
    for _ in range(100):
        for _ in range(10):
            store.write({b"attempts": bytes(60_000)})
        reclaim(store, 0)
    assert disk_bytes(tmp_path) < MIB


def test_leveldbs_own_accounts_do_not_grow_for_ever(tmp_path, reclaim):
    with closing(LevelStore(tmp_path, max_bytes=100_000)) as store:
        for _ in range(150):
            assert store.no_space_reason(50_000) is None
            store.write({b"k": bytes(50_000)})
            store.write({b"k": None})
            reclaim(store, 50_000)
        assert disk_bytes(tmp_path) < 20_000


def test_closing_waits_for_a_running_compaction(store, tmp_path):
    kept = fill(store, b"a", 16)
    store.write(fill(store, b"b", 16))
    assert store.reclaim(16 * MIB, idle=True)
    store.close()
    with closing(LevelStore(tmp_path)) as reopened:
        assert [key for key, _ in reopened.scan(b"a", b"c", 1000)] == list(kept)


def test_min_free_bytes_refuses_messages(tmp_path):
    with closing(LevelStore(tmp_path, min_free_bytes=1 << 60)) as store:
        assert "MinFreeBytes" in store.no_space_reason(1)
        assert store.usage().full


def test_space_is_reclaimed_only_after_a_snapshot_and_then_in_full(store, tmp_path, reclaim):
    deletion = fill(store, b"m", 12)
    snapshot = store.snapshot()
    store.write(deletion)
    store.write(fill(store, b"m", 12))  # This makes LevelDB compact of its own accord.
    assert store.reclaim(24 * MIB, idle=True)
    assert disk_bytes(tmp_path) > 11 * MIB
    assert sum(map(len, iter(snapshot.read, None))) == len(deletion)
    snapshot.close()
    reclaim(store, 0)
    assert disk_bytes(tmp_path) < MIB
