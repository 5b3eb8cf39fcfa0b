"""Tests the real daemon on disks that are full, damaged, shared or losing power."""

import errno
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest

from ppmq.storage.interface import StoreFailed
from ppmq.storage.leveldb.journal import SIZE_BYTES
from ppmq.storage.leveldb.store import LevelStore
from tests.rig import PPMQ, eventually, file_contents, payloads

MIB = 1 << 20
PAYLOAD_BYTES = 20_000


def need(program, package):
    if not shutil.which(program):
        pytest.skip(f"needs {program}, from the package {package}")


@pytest.fixture
def mount(tmp_path):
    """Mounts a file system on a new folder. Name this fixture before `serve`, so that it ends after it."""
    need("mount", "mount")
    with ExitStack() as mounts:

        def mount_one(name, *arguments):
            (tmp_path / name).mkdir()
            result = subprocess.run(["mount", *arguments, tmp_path / name], capture_output=True, text=True)
            if result.returncode:
                pytest.skip(f"needs the right to mount, which root has: {result.stderr.strip()}")
            mounts.callback(subprocess.run, ["umount", "--lazy", tmp_path / name], check=True)
            return tmp_path / name

        yield mount_one


@pytest.fixture
def image(tmp_path):
    need("mkfs.ext4", "e2fsprogs")
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", tmp_path / "image", "40M"], check=True)
    return tmp_path / "image"


@pytest.fixture(params=["tmpfs", "ext4"])
def disk(request, mount):
    if request.param == "tmpfs":
        return mount("disk", "-t", "tmpfs", "-o", "size=32m", "tmpfs")
    return mount("disk", "-o", "loop", request.getfixturevalue("image"))


def numbered(first, count):
    return [str(number).ljust(PAYLOAD_BYTES, ".") for number in range(first, first + count)]


def publish_all(peer, count):
    sent = numbered(0, count)
    for first in range(0, count, 5):
        assert peer.publish(*sent[first : first + 5])["ok"]
    return sent


def publish_until_refused(peer):
    """Return the payloads that were confirmed, and the error."""
    confirmed = []
    while (reply := peer.publish(*(batch := numbered(len(confirmed), 5))))["ok"]:
        confirmed += batch
        assert len(confirmed) * PAYLOAD_BYTES < 64 * MIB, "nothing was refused"
    return confirmed, reply["error"]


def fill_to_the_last_byte(path):
    with path.open("ab", buffering=0) as filler:
        for size in (MIB, 4096, 1):
            try:
                while True:
                    filler.write(bytes(size))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


def disk_bytes(folder):
    """Measure the store without its journal, whose fixed size MaxDiskBytes does not count."""
    return int(subprocess.run(["du", "-sB1", folder], capture_output=True).stdout.split()[0]) - SIZE_BYTES


def test_a_full_disk_refuses_publishes_and_a_drain_makes_room(disk, serve):
    daemon = serve(DataPath=str(disk / "data"))
    publisher, subscriber = daemon.connect(), daemon.connect()
    confirmed, error = publish_until_refused(publisher)
    assert error["code"] == "disk_full"
    assert "MinFreeBytes" in error["message"]
    assert len(confirmed) * PAYLOAD_BYTES > 4 * MIB

    assert payloads(subscriber.subscribe().drain()) == confirmed
    eventually(lambda: publisher.publish(*numbered(0, 100))["ok"])
    assert payloads(subscriber.drain()) == numbered(0, 100)


def test_subscribers_drain_when_another_program_takes_the_last_byte(disk, serve):
    daemon = serve(DataPath=str(disk / "data"))
    publisher, subscriber = daemon.connect(), daemon.connect().subscribe(max_in_flight=0)
    for _ in range(2):  # The second round shows that the room for acks is set aside again.
        subscriber.subscribe(max_in_flight=0)
        confirmed = publish_all(publisher, 250)
        fill_to_the_last_byte(disk / "filler")
        eventually(lambda: daemon.ask(command="STATS")["disk"]["full"])
        assert publisher.publish("refused")["error"]["code"] == "disk_full"

        assert payloads(subscriber.subscribe(max_in_flight=50).drain()) == confirmed
        eventually(lambda: disk_bytes(disk / "data") < MIB)
        (disk / "filler").unlink()
    assert publisher.publish("resumed")["ok"]
    assert payloads(daemon.restart().connect().subscribe().drain()) == ["resumed"]


def test_the_first_publish_after_a_failed_write_sets_the_room_for_acks_aside_again(disk):
    with closing(LevelStore(disk / "data")) as store:
        store.write({b"kept": bytes(MIB)})
        with suppress(StoreFailed):
            for _ in range(20):  # Another program takes every byte that the reserve gives up.
                fill_to_the_last_byte(disk / "filler")
                store.write({b"kept": bytes(MIB // 4)})
            pytest.fail("no write failed")
        (disk / "filler").unlink()
        store.reopen()
        assert store.no_space_reason(MIB) is None

        fill_to_the_last_byte(disk / "filler")
        store.write({b"kept": None, b"acks": bytes(MIB // 4)})
        assert store.get(b"kept") is None


def test_a_write_into_the_room_for_acks_does_not_make_the_reserve_grow_back(disk):
    with closing(LevelStore(disk / "data", min_free_bytes=0)) as store:
        store.write({b"kept": bytes(MIB)})
        assert store.no_space_reason(0) is None
        fill_to_the_last_byte(disk / "filler")
        store.reopen()
        free_bytes = shutil.disk_usage(disk).free
        assert store.no_space_reason(-MIB // 2) is None
        assert shutil.disk_usage(disk).free == free_bytes


def test_a_daemon_starts_on_a_disk_that_was_filled_while_it_was_stopped(disk, serve):
    daemon = serve(DataPath=str(disk / "data"))
    confirmed = publish_all(daemon.connect(), 250)
    assert daemon.stop(signal.SIGTERM) == 0
    fill_to_the_last_byte(disk / "filler")
    assert payloads(daemon.start().connect().subscribe().drain()) == confirmed


def test_a_publisher_without_confirms_waits_for_room_and_loses_nothing(disk, serve):
    daemon = serve(DataPath=str(disk / "data"))
    fill_to_the_last_byte(disk / "filler")
    eventually(lambda: daemon.ask(command="STATS")["disk"]["full"])
    daemon.connect().send(topic="t", messages=[{"Payload": "patient"}])
    subscriber = daemon.connect().subscribe()
    assert subscriber.is_quiet()
    (disk / "filler").unlink()
    assert payloads(subscriber.take()) == ["patient"]


def test_max_disk_bytes_bounds_the_store_and_space_comes_back_when_idle(serve):
    daemon = serve(MaxDiskBytes="6MiB")
    data = daemon.folder / "data"
    confirmed, error = publish_until_refused(daemon.connect())
    assert error["code"] == "disk_full"
    assert "MaxDiskBytes" in error["message"]
    assert len(confirmed) * PAYLOAD_BYTES > 5 * MIB
    eventually(lambda: disk_bytes(data) < 6.1 * MIB)

    assert payloads(daemon.connect().subscribe().drain()) == confirmed
    eventually(lambda: disk_bytes(data) < MIB / 4)
    assert daemon.connect().publish(*confirmed[:200])["ok"]


def test_space_that_was_freed_just_before_a_kill_comes_back(serve):
    daemon = serve()
    publish_all(daemon.connect(), 1000)
    daemon.connect().subscribe().drain()
    daemon.restart()
    eventually(lambda: disk_bytes(daemon.folder / "data") < MIB)


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.ldb", "*.log"])
def test_a_damaged_store_is_named_and_left_as_it_is(serve, pattern):
    daemon = serve()
    publish_all(daemon.connect(), 5)
    publish_all(daemon.restart().connect(), 5)
    daemon.stop()
    data = daemon.folder / "data"
    harmed = max(data.rglob(pattern))
    os.truncate(harmed, harmed.stat().st_size // 2)
    before = file_contents(data)

    result = daemon.run("serve")
    assert result.returncode == 1
    assert f"{data}/ppmq-store is damaged" in result.stderr.decode()
    assert harmed.name in result.stderr.decode()
    assert b"Traceback" not in result.stderr
    assert file_contents(data) == before


def test_the_files_of_ppMQ_are_left_untouched_with_a_warning(serve, tmp_path):
    (tmp_path / "queues").mkdir()
    for name in ("CURRENT", "000001.log", "queues/s.dat"):
        (tmp_path / name).write_text(name)
    before = file_contents(tmp_path)
    daemon = serve(DataPath=str(tmp_path))
    assert daemon.connect().publish("new")["ok"]
    daemon.stop(signal.SIGTERM)
    assert re.search(r"'queues'.*left untouched and are not read", daemon.log())
    shutil.rmtree(tmp_path / "ppmq-store")
    assert file_contents(tmp_path) == before


@pytest.mark.parametrize("own", ["ServerSocket", "DataPath"])
def test_a_second_daemon_is_refused_the_folder_or_socket_of_a_live_one(serve, own):
    daemon = serve()
    daemon.settings[own] += "-second"
    daemon.write_config()
    result = daemon.run("serve")
    assert result.returncode == 1
    assert b"is in use by" in result.stderr
    assert daemon.connect().publish("still served")["ok"]


def test_what_was_confirmed_survives_a_power_cut(mount, image, serve):
    """A copy of the image, taken without a sync, has only what reached the disk."""
    disk = mount("disk", "-o", "loop,commit=300", image)
    daemon = serve(DataPath=str(disk / "new/data"))
    publisher, subscriber = daemon.connect(), daemon.connect().subscribe()
    confirmed = publish_all(publisher, 150)
    subscriber.ack(acked := subscriber.take())
    (disk / "unsynced").write_text("lost")
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.process.pid, os.WUNTRACED)
    after_cut = mount("after-cut", "-o", "loop", shutil.copy(image, image.with_name("copy")))
    assert "lost" not in [path.read_text() for path in after_cut.glob("unsynced")]

    survivor = serve(DataPath=str(after_cut / "new/data"))
    assert payloads(survivor.connect().subscribe().drain()) == confirmed[len(acked) :]


@pytest.mark.parametrize("padding", [0, SIZE_BYTES // 2], ids=["journal", "LevelDB"])
def test_the_sync_comes_before_the_confirm_and_the_delivery(serve, tmp_path, padding):
    need("strace", "strace")
    daemon = serve()
    daemon.stop()
    calls = "trace=write,pwrite64,pwritev,pwritev2,writev,sendto,sendmsg,fsync,fdatasync"
    daemon.start(["strace", "-D", "-f", "-y", "-s2000", "-e", calls, "-o", tmp_path / "trace", *PPMQ])
    subscriber = daemon.connect().subscribe()
    daemon.ask(command="DECLARE", topic="other")  # The first commit after a start always goes to LevelDB.
    assert daemon.connect().publish("the-payload" + "." * padding)["ok"]
    subscriber.take()
    daemon.stop(signal.SIGTERM)
    eventually(lambda: re.search(rf"{daemon.process.pid} +\+\+\+ exited", (tmp_path / "trace").read_text()))

    trace = (tmp_path / "trace").read_text()
    stored = re.search(r"write(?:64|v2?)?\(\d+<(\S+(?:\.log|/journal))>.*the-payload", trace)
    assert stored[1].endswith("journal") == (not padding)
    # Another thread may make the sync, and strace splits its line if any other call comes meanwhile.
    resumed = r" <unfinished \.\.\.>\n(?:.*\n)*?\1 +<\.\.\. \w+ resumed>"
    sync = rf"(?m)^(\d+) +\w+sync\(\d+<{re.escape(stored[1])}>(?:{resumed})?\) += 0"
    synced = re.compile(sync).search(trace, stored.end())
    for shown in ("offsets", "the-payload"):
        assert re.search(rf"<(socket|UNIX).*{shown}", trace).start() > synced.end()
