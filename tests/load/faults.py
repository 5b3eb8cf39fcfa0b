"""Brings real faults on one daemon with LevelDB, while the load runs."""

import random
import signal
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice

from ppmq.storage.leveldb.file_check import file_numbers
from tests.forked import ForkedDaemon
from tests.load import Load, single_config
from tests.rig import eventually

SYNCED = ("journal", "log", "table", "manifest", "folder", "journal-end")
_PADDING = 2000  # This makes LevelDB write a table every few hundred messages.
_NEXT_FILES = 60


@contextmanager
def loaded_daemon(disk=None):
    """Yield a daemon and its running load. In the end the load is checked, and the store is verified."""
    data_path = {"DataPath": str(disk.folder / "data")} if disk else {}
    with closing(ForkedDaemon(**single_config(), **data_path)) as daemon:
        with Load([daemon.start()], padding=_PADDING).running() as load:
            yield daemon, load
        assert daemon.stop(signal.SIGTERM) == 0
        verified = daemon.run("verify")
        assert verified.returncode == 0, verified
        assert "Traceback" not in daemon.log(), daemon.log()


def kills(daemon, load, count):
    for _ in range(count):
        _work_for_a_while(load)
        daemon.stop()
        if random.random() < 0.1:  # This kill comes while the store is being opened.
            daemon.launch()
            time.sleep(random.uniform(0, 0.1))
            daemon.stop()
        daemon.start()


def power_cuts(daemon, load, count, disk):
    for _ in range(count):
        _work_for_a_while(load)
        disk.cut_power(daemon)
        daemon.start()


def full_disks(daemon, load, count, disk):
    """Deliveries and acks go on while the reserve lasts. Every other round may use it up."""
    refusals = load.target.refusals
    for at_once in islice(cycle([True, False]), count):
        _work_for_a_while(load)
        with disk.full(at_once):
            goal = refusals.total() + 50
            load.wait_until(lambda goal=goal: refusals.total() > goal, "nothing is refused")
            if at_once:
                load.await_arrivals()
    load.goes_on()


def failing_syncs(daemon, load, count, disk):
    """Fail a sync of each kind of file in turn, and then lose the pages that were not written.

    The rounds differ in whether the daemon goes on with a sound disk before that, and in how it ends.
    """
    for number, kind in enumerate(islice(cycle(SYNCED), count)):
        _work_for_a_while(load)
        lap = number // len(SYNCED)
        with _failing_sync(daemon, load, disk, kind):
            time.sleep(random.uniform(0.05, 0.3))
            assert daemon.process.poll() is None, daemon.log()
            if lap % 2:
                daemon.stop()
        if lap % 2:
            disk.remount()
        else:
            load.goes_on(5)
            disk.cut_power(daemon)
        daemon.start()


def _work_for_a_while(load):
    load.goes_on()
    time.sleep(min(random.expovariate(1 / 0.15), 1))


@contextmanager
def _failing_sync(daemon, load, disk, kind):
    """Enter once a sync of that kind of file has failed.

    strace holds the sync back until the disk is failing. That of a folder writes no data, so strace fails it.
    """
    trace = daemon.folder / "trace"
    trace.write_text("")
    fault = "error=EIO" if kind == "folder" else "delay_enter=100ms"
    paths = [word for path in _paths(disk.folder / "data/ppmq-store", kind) for word in ("-P", path)]
    calls = ["-e", "trace=fsync,fdatasync", "-e", f"inject=fsync,fdatasync:{fault}", "-e", "signal=none"]
    tracer = subprocess.Popen(["strace", "-fqq", "-o", trace, *calls, *paths, "-p", str(daemon.process.pid)])
    with ExitStack() as failing:
        try:
            load.wait_until(lambda: "sync(" in trace.read_text(), f"no {kind} is synced")
            if kind != "folder":
                failing.enter_context(disk.failing())
            eventually(lambda: "EIO" in trace.read_text())
        finally:
            tracer.terminate()
            tracer.wait()
        yield


def _paths(store, kind):
    """Return the files of a kind, with those that LevelDB will make next."""
    if kind.startswith("journal"):
        return [store / kind]
    return [path for folder in store.glob("*/") for path in _leveldb_paths(folder, kind)]


def _leveldb_paths(leveldb, kind):
    last = file_numbers(leveldb, ".log")[-1]
    numbers = range(last, last + _NEXT_FILES)
    return {
        "log": [leveldb / f"{number:06}.log" for number in numbers],
        "table": [leveldb / f"{number:06}.ldb" for number in numbers],
        "manifest": [*leveldb.glob("MANIFEST-*"), *(leveldb / f"MANIFEST-{n:06}" for n in numbers)],
        "folder": [leveldb],
    }[kind]
