"""Keeps small commits in a file of fixed size, which is cheaper to sync than a file that grows.

When the file is full, writing wraps around to its start. An entry is a checksum, a generation's tag, a length
and a batch.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from struct import Struct
from zlib import crc32

import msgspec

from ppmq.storage.interface import DuringSync
from ppmq.storage.leveldb.file_check import Damage, sync

NAME = "journal"
SIZE_BYTES = 256 << 10

# This file says where the confirmed entries of the last generation start and end. If it is out of date, the
# next check is only less strict.
_END_NAME = "journal-end"
_END = Struct(">II")
_CHECKSUM = Struct(">I")
_HEAD = Struct(">8sI")
_BEFORE_BATCH = _CHECKSUM.size + _HEAD.size


class Generation(msgspec.Struct, array_like=True, frozen=True):
    """A generation is the run of entries between two checkpoints."""

    tag: bytes
    start: int


def check(folder: Path) -> None:
    """Raise Damage if a confirmed entry cannot be read. One that a power cut tore was never confirmed."""
    try:
        noted = (folder / _END_NAME).read_bytes() or bytes(_END.size)
    except FileNotFoundError:
        return
    if len(noted) != _END.size:
        raise Damage(f"{_END_NAME} is corrupt")
    try:
        data = (folder / NAME).read_bytes()
    except FileNotFoundError:
        raise Damage(f"its file `{NAME}` is missing") from None
    if len(data) != SIZE_BYTES:
        raise Damage(f"{NAME} has {len(data)} bytes instead of {SIZE_BYTES}")
    start, end = _END.unpack(noted)
    whole_to = start + sum(_BEFORE_BATCH + len(batch) for _, batch in _entries(data, start))
    if whole_to < end:
        raise Damage(f"{NAME} is corrupt from byte {whole_to}")


class Journal:
    """Appends to the journal's file, and raises OSError on failure. It counts as full until `wrap_around`."""

    def __init__(self, folder: Path) -> None:
        self.position = SIZE_BYTES
        with ExitStack() as opened:
            self._fd = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, self._fd)
            if (size_bytes := os.fstat(self._fd).st_size) < SIZE_BYTES:
                # The zeros are really written, since filling blocks that were only allocated would change the
                # file's metadata.
                _write(self._fd, bytes(SIZE_BYTES - size_bytes), size_bytes)
                os.fsync(self._fd)
                sync(folder)
            self._end_fd = os.open(folder / _END_NAME, os.O_WRONLY | os.O_CREAT, 0o600)
            opened.callback(os.close, self._end_fd)
            self.close = opened.pop_all().close

    def batches(self, generation: Generation) -> Iterator[bytes]:
        for tag, batch in _entries(os.pread(self._fd, SIZE_BYTES, 0), generation.start):
            if tag != generation.tag:
                return
            yield batch

    def has_room(self, batch: bytes) -> bool:
        return self.position + _BEFORE_BATCH + len(batch) <= SIZE_BYTES

    def mark_full(self) -> None:
        self.position = SIZE_BYTES

    def wrap_around(self) -> None:
        """Start again at the beginning, once no entry is needed any more.

        If this raises, the journal counts as full.
        """
        self.mark_full()
        _write(self._end_fd, _END.pack(0, 0), 0)
        os.fdatasync(self._end_fd)
        self.position = 0

    def append(self, generation: Generation, batch: bytes, during_sync: DuringSync | None) -> None:
        """Add an entry, which is safe from a power cut on return.

        If this raises, the journal counts as full.
        """
        body = _HEAD.pack(generation.tag, len(batch)) + batch
        entry = _CHECKSUM.pack(crc32(body)) + body
        start, self.position = self.position, SIZE_BYTES
        _write(self._fd, entry, start)
        if during_sync:
            # This makes Linux start to write the entry to disk. It does not wait, and keeps the data cached.
            os.posix_fadvise(self._fd, start, len(entry), os.POSIX_FADV_DONTNEED)
            during_sync()
        os.fdatasync(self._fd)
        _write(self._end_fd, _END.pack(generation.start, start + len(entry)), 0)
        self.position = start + len(entry)


def _write(fd: int, data: bytes, position: int) -> None:
    if os.pwrite(fd, data, position) < len(data):
        raise OSError("a write was cut short")


def _entries(data: bytes, start: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield each entry's tag and batch, up to the first entry that is not whole."""
    while start + _BEFORE_BATCH <= len(data):
        tag, length = _HEAD.unpack_from(data, start + _CHECKSUM.size)
        stop = start + _BEFORE_BATCH + length
        if (crc32(data[start + _CHECKSUM.size : stop]),) != _CHECKSUM.unpack_from(data, start):
            return
        yield tag, data[start + _BEFORE_BATCH : stop]
        start = stop
