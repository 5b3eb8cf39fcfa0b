"""Opens one LevelDB, and notes beside its folder where its confirmed writes end."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from resource import RLIM_INFINITY, RLIMIT_AS, getrlimit
from struct import Struct
from typing import Any

import plyvel

from ppmq.protocol.limits import MIB
from ppmq.storage.interface import Pair
from ppmq.storage.leveldb.file_check import Damage, Leftovers, file_numbers, inspect, log_name, sync

FIRST_KEY, LAST_KEY = b"\0", b"\xff" * 9

FAULTS = (plyvel.Error, OSError, Damage)

_BUFFER_BYTES = 2 * MIB
_OPTIONS = {
    "paranoid_checks": True,
    "bloom_filter_bits": 10,
    "write_buffer_size": _BUFFER_BYTES,
    "lru_cache_size": MIB,
    "compression": None,  # Without compression, a byte of a message is a byte of MaxDiskBytes.
}
# LevelDB maps each table that it keeps open, and mapped pages count as resident memory. So it usually gets
# the least number that it takes. Beyond 1,000 tables in a process, each would take a descriptor instead.
_FEW_OPEN_FILES, _MANY_OPEN_FILES = 74, 800
_FEW_TABLES_BYTES = 100 * MIB  # The tables of a database of this size can all stay open.
_POSITION = Struct(">QQ")  # A position is a log's number and its length.


class Database:
    """Its methods raise OSError and plyvel's errors, and those that check raise Damage."""

    def __init__(self, path: Path, last_write_path: Path) -> None:
        self.path, self._last_write_path = path, last_write_path
        self.db: Any = None  # This is plyvel's handle, once the database has been opened.
        self.keeps_many_tables = False  # A change to this takes effect at the next opening.
        self.log_bytes = 0
        self._log_number = 0
        self._log_path = self._last_log_path = ""
        self._position_fd: int | None = None

    def was_created(self) -> bool:
        return os.path.lexists(self.path) or os.path.lexists(self._last_write_path)

    def last_write(self) -> tuple[int, int]:
        """Return the number and the length of the log in which the synced writes were last seen to end."""
        position = bytes(_POSITION.size)
        with suppress(FileNotFoundError):
            position = self._last_write_path.read_bytes() or position
        if len(position) != _POSITION.size:
            raise Damage(f"{self._last_write_path.name} is corrupt")
        return _POSITION.unpack(position)

    def inspect(self, checked_bytes: int | None) -> Leftovers:
        last_write = self.last_write()
        try:
            return inspect(self.path, *last_write, checked_bytes)
        except Damage as damage:
            raise Damage(f"{self.path.name}/{damage}") from None

    def open(self) -> None:
        open_files = _MANY_OPEN_FILES if self.keeps_many_tables else _FEW_OPEN_FILES
        self.db = plyvel.DB(os.fsencode(self.path), max_open_files=open_files, **_OPTIONS)
        (self.path / "LOG.old").unlink(missing_ok=True)
        if self._position_fd is None:
            self._position_fd = os.open(self._last_write_path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._log_path = ""
        self.note_written()

    def note_written(self) -> bool:
        """Record where the synced writes end, and return whether LevelDB has begun a new log.

        The record needs no sync: one that is out of date only makes the next check less strict.
        """
        assert self._position_fd is not None
        length = _length(self._log_path)
        switched = length <= self.log_bytes
        if switched:
            sync(self.path)  # LevelDB syncs a new log, but not its name.
            self._log_number = file_numbers(self.path, ".log")[-1]
            self._last_log_path, self._log_path = self._log_path, f"{self.path}/{log_name(self._log_number)}"
            length = _length(self._log_path)
        self.log_bytes = length
        os.pwrite(self._position_fd, _POSITION.pack(self._log_number, length), 0)
        return switched

    def would_wait(self) -> bool:
        """Say whether a write may have to wait, because one buffer is full and the last is no table yet."""
        return self.log_bytes > _BUFFER_BYTES * 7 // 8 and os.path.exists(self._last_log_path)

    def unmerged_tables(self) -> int:
        """Count the tables on level 0, which no compaction has merged with the others yet."""
        return int(self.db.get_property(b"leveldb.num-files-at-level0"))

    def tables_bytes(self) -> int:
        """Measure the tables. Those that a compaction is still writing are left out."""
        size_bytes: int = self.db.approximate_size(FIRST_KEY, LAST_KEY)
        return size_bytes

    def could_keep_more_tables(self) -> bool:
        """Say whether it has more than a few, and the address space to map them."""
        is_roomy = sys.maxsize > 1 << 32 and getrlimit(RLIMIT_AS)[0] == RLIM_INFINITY
        return is_roomy and self.tables_bytes() > _FEW_TABLES_BYTES

    def measure(self) -> tuple[int, int]:
        """Return the size of LevelDB's logs, and of its manifest and LOG, which grow until a reopen."""
        names = [name for name in os.listdir(self.path) if not name.endswith(".ldb")]
        lengths = {name: _length(f"{self.path}/{name}") for name in names}
        logs_bytes = sum(length for name, length in lengths.items() if name.endswith(".log"))
        return logs_bytes, sum(lengths.values()) - logs_bytes

    def close(self) -> None:
        if self.db:
            self.db.close()
        if self._position_fd is not None:
            os.close(self._position_fd)
            self._position_fd = None


def create_empty(path: Path) -> None:
    """Make an empty LevelDB in place of whatever is there, and sync all of it but its name."""
    if path.exists():
        shutil.rmtree(path)
    plyvel.DB(os.fsencode(path), create_if_missing=True).close()
    for each in [*path.iterdir(), path]:
        sync(each)


def pairs_of(cursor: Any, start: bytes, stop: bytes) -> Iterator[Pair]:
    """Read a range with a raw iterator. The plain one would end silently at damage."""
    cursor.seek(start)
    while cursor.valid() and (key := cursor.key()) < stop:
        yield key, cursor.value()
        cursor.next()


def cause_of(fault: Exception) -> str:
    return os.fsdecode(fault.args[0]) if isinstance(fault, plyvel.Error) else str(fault)


def _length(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:  # LevelDB deletes files in the background.
        return 0
