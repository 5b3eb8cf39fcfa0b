"""Enforces the disk's limits, and reserves space for acks in case another program fills the disk."""

import os
from contextlib import suppress
from tempfile import TemporaryFile
from time import monotonic

from ppmq.storage.leveldb.folder import Folder

MIB = 1 << 20
DEFAULT_MIN_FREE_BYTES = 128 * MIB
MAX_RESERVE_BYTES = 64 * MIB  # This is twice what one of LevelDB's compactions writes.
_TRUSTED_S = 0.01  # A measurement of the free space is trusted for this long.


class DiskSpace:
    """Tracks the disk's space. The reserve is a file without a name, as large as a compaction may need."""

    def __init__(self, folder: Folder, max_bytes: int | None, min_free_bytes: int | None) -> None:
        self.store_bytes = 0
        self._folder = folder
        disk = os.fstatvfs(folder.fd)
        self._default_min_free_bytes = min(DEFAULT_MIN_FREE_BYTES, disk.f_blocks * disk.f_frsize // 4)
        self._refused_bytes = 0
        # Until `_trusted_until_s`, the store may grow to this size without a new measurement.
        self._ceiling_bytes = 0
        self._trusted_until_s = 0.0
        self.set_limits(max_bytes, min_free_bytes)
        (folder.path / "reserve").unlink(missing_ok=True)
        self._reserve = TemporaryFile(dir=folder.path, buffering=0)  # noqa: SIM115
        self._reserve_bytes = 0

    def set_limits(self, max_bytes: int | None, min_free_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self._min_free_bytes = self._default_min_free_bytes if min_free_bytes is None else min_free_bytes
        self._trusted_until_s = 0.0

    def free_bytes(self) -> int:
        disk = os.fstatvfs(self._folder.fd)
        return disk.f_bavail * disk.f_frsize

    def full(self) -> bool:
        """Return whether the last publish that was refused would be refused again."""
        return self.no_space_reason(self._refused_bytes) is not None

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        needed_bytes = self.store_bytes + wanted_bytes
        if needed_bytes <= self._ceiling_bytes and monotonic() < self._trusted_until_s:
            return None
        self._refused_bytes = min(wanted_bytes, self.store_bytes)  # An empty store is not full.
        self._ceiling_bytes = 0
        if self.max_bytes is not None and needed_bytes > self.max_bytes:
            return f"the store holds {self.store_bytes:,} bytes, and MaxDiskBytes is {self.max_bytes:,}"
        left_bytes = self.free_bytes() + self._reserve_bytes
        working_bytes = _working_bytes(needed_bytes)
        kept_bytes = working_bytes + max(self._min_free_bytes, working_bytes)
        spare_bytes = left_bytes - kept_bytes - wanted_bytes
        if spare_bytes < 0:
            return (
                f"the disk has {left_bytes:,} bytes left, and {kept_bytes:,} are kept "
                f"for MinFreeBytes ({self._min_free_bytes:,}), acks and compaction"
            )
        self._refused_bytes = 0
        # Only a quarter of the spare bytes may be used, since `kept_bytes` grows with the store.
        self._ceiling_bytes = needed_bytes + min(MIB, spare_bytes // 4)
        if self.max_bytes is not None:
            self._ceiling_bytes = min(self._ceiling_bytes, self.max_bytes)
        if wanted_bytes >= 0:
            # A negative request asks to use the space kept for acks, and must not make the reserve grow into
            # it.
            self._resize_reserve(_working_bytes(self._ceiling_bytes))
        self._trusted_until_s = monotonic() + _TRUSTED_S
        return None

    def free_for_write(self, wanted_bytes: int) -> None:
        """Shrink the reserve only by what this write needs: whoever filled the disk may take the rest."""
        lacking_bytes = wanted_bytes - self.free_bytes()
        if lacking_bytes > 0:
            self._resize_reserve(max(0, self._reserve_bytes - lacking_bytes))

    def free_for_compaction(self) -> None:
        """Make room for a compaction, out of the reserve if need be."""
        self._trusted_until_s = 0.0
        self.free_for_write(_working_bytes(self.store_bytes))

    def close(self) -> None:
        """Leave a named file in the reserve's place, so that the store can be opened on a full disk."""
        self._reserve.close()
        with suppress(OSError), open(self._folder.path / "reserve", "wb") as reserve:
            os.posix_fallocate(reserve.fileno(), 0, min(_working_bytes(self.store_bytes), self.free_bytes()))

    def _resize_reserve(self, size: int) -> None:
        fd = self._reserve.fileno()
        size -= size % (MIB // 8)
        if size < self._reserve_bytes:
            os.ftruncate(fd, size)
        elif size > self._reserve_bytes:
            try:
                os.posix_fallocate(fd, self._reserve_bytes, size - self._reserve_bytes)
            except OSError:  # Another program took the space first.
                os.ftruncate(fd, self._reserve_bytes)
                return
        self._reserve_bytes = size


def _working_bytes(store_bytes: int) -> int:
    """Return the space that a compaction needs.

    It may rewrite all of a small store, while acks add to that.
    """
    return min(store_bytes * 5 // 4 + MIB // 2, MAX_RESERVE_BYTES)
