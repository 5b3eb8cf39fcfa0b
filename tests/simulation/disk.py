"""Files with a page cache, on a disk whose writes and syncs fail, and which loses power."""

import errno
import os
import re
from types import SimpleNamespace

_SECTOR_BYTES = 256  # A power cut leaves each sector either old or new.
_TOKEN = re.compile(rb"<(\d+)>")


class Killed(BaseException):
    """The process ends in the middle of a call. No handler of the daemon's catches this."""


class Disk:
    """It also stands for the path of the store's folder."""

    def __init__(self, random, clock, events):
        self.random, self.events, self._clock = random, events, clock
        self.failure_rate = self.kill_rate = 0.0  # These are for each call that writes or syncs.
        self.is_full = False
        self._has_just_failed = False
        self.tokens = set()  # The messages with these tokens have been synced.
        self.background = lambda: None  # This lets the checkpoint's thread run, if the seed wants that.
        self._files = {}

    def __truediv__(self, name):
        return self._files.get(name) or self._files.setdefault(name, File(self))

    def draw_fault(self, weight=1):
        """Return the exception that the present call must raise, if any. Failures tend to come in a row."""
        chance = self.random.random() / weight
        if chance < self.kill_rate:
            return Killed()
        fails_again = self._has_just_failed and self.failure_rate and self.random.random() < 0.4
        if fails_again or chance < self.kill_rate + self.failure_rate:
            self._has_just_failed = True
            return OSError(errno.EIO, os.strerror(errno.EIO))
        self._has_just_failed = False
        return None

    def take_time(self):
        if self.failure_rate and self.random.random() < 0.02:
            self.events["slow syncs"] += 1
            self._clock.tick(0.25)

    def note_synced(self, data):
        self.tokens.update(map(int, _TOKEN.findall(data)))

    def sync_folder(self):
        for file in self._files.values():
            file.has_lasting_name = file.exists

    def drop_caches(self):
        for file in self._files.values():
            file.drop_cache()

    def cut_power(self):
        for file in self._files.values():
            file.cut_power()


class File:
    """It stands for its own path and descriptor too."""

    def __init__(self, disk):
        self._disk, self._random = disk, disk.random
        self.exists = self.has_lasting_name = False
        self._cached, self._stored = bytearray(), bytearray()
        self._dirty = set()  # Each of these is where a sector begins that the next sync will write.
        self._forgotten = set()  # A failed sync has marked these as clean, though they were not written.

    def open(self, *_):
        self.exists = True
        return self

    def read_bytes(self):
        if not self.exists:
            raise FileNotFoundError
        return bytes(self._cached)

    def write(self, data, position):
        self._disk.background()
        if fault := self._disk.draw_fault(0.25):
            self._disk.events["failed writes"] += isinstance(fault, OSError)
            # The kernel copies a page whole, so a write that is smaller than a sector is never cut short.
            data = data[: self._random.randrange(len(data)) // _SECTOR_BYTES * _SECTOR_BYTES]
        self._cached[position : position + len(data)] = data
        self._dirty.update(range(position - position % _SECTOR_BYTES, position + len(data), _SECTOR_BYTES))
        if isinstance(fault, Killed) or (fault and not data):
            raise fault
        return len(data)

    def sync(self):
        self._disk.background()
        self._disk.take_time()
        if isinstance(fault := self._disk.draw_fault(), OSError):
            self._disk.events["failed syncs"] += 1
            self._store(self._some(self._dirty))
            lost = self._some(self._dirty)  # The others may still land at any time.
            self._dirty -= lost
            self._forgotten |= lost
        if fault:
            raise fault
        self._disk.note_synced(self._store(self._dirty))

    def drop_cache(self):
        for start in sorted(self._some(self._forgotten - self._dirty)):
            self._cached[start : start + _SECTOR_BYTES] = self._stored[start : start + _SECTOR_BYTES]
            self._forgotten.remove(start)

    def cut_power(self):
        if landing := self._some(self._dirty):
            self._store(landing)
        if not self.has_lasting_name and self._random.random() < 0.5:
            self.exists, self._stored = False, bytearray()
        self._cached, self._dirty, self._forgotten = self._stored.copy(), set(), set()

    def _some(self, sectors):
        share = self._random.choice([0, 0.5, 1])
        return {start for start in sorted(sectors) if self._random.random() < share}

    def _store(self, sectors):
        """Write these sectors and the file's size to the disk, and return their bytes."""
        stored, written = self._stored, []
        stored += bytes(len(self._cached) - len(stored))
        for start in sorted(sectors):
            written.append(sector := self._cached[start : start + _SECTOR_BYTES])
            stored[start : start + _SECTOR_BYTES] = sector
        self._forgotten -= sectors
        self._dirty = self._dirty - sectors
        return b"".join(written)


# The journal is given this in place of the module `os`.
FILE_CALLS = SimpleNamespace(
    **{name: getattr(os, name) for name in ("O_RDWR", "O_WRONLY", "O_CREAT")},
    open=File.open,
    close=lambda file: None,
    fstat=lambda file: SimpleNamespace(st_size=len(file.read_bytes())),
    pread=lambda file, size, position: file.read_bytes()[position : position + size],
    pwrite=File.write,
    pwritev=lambda file, parts, position: file.write(b"".join(parts), position),
    fsync=File.sync,
    fdatasync=File.sync,
)


class InlineSyncThread:
    """The sync ends either before or after the work that is done beside it."""

    def __init__(self, random, file):
        self._random, self._file = random, file

    def sync(self, during_sync):
        if self._random.random() < 0.5:
            during_sync()
            FILE_CALLS.fdatasync(self._file)
            return
        try:
            FILE_CALLS.fdatasync(self._file)
        except OSError:
            during_sync()
            raise
        during_sync()

    def close(self):
        pass
