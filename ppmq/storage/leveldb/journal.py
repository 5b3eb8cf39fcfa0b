"""A file of fixed size for small commits. Syncing bytes in place is cheaper than syncing a file that grows.

It is filled from its start, lap after lap. An entry is a checksum, a generation's tag, a length and a batch.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from struct import Struct
from zlib import crc32

import msgspec

from ppmq.storage.interface import Chore
from ppmq.storage.leveldb.file_check import Damage, sync

NAME = "journal"
SIZE_BYTES = 256 << 10

# Where the confirmed entries of the last generation start and end. An outdated one only asks less of a check.
_END_NAME = "journal-end"
_END = Struct(">II")
_CHECKSUM = Struct(">I")
_HEAD = Struct(">8sI")
_BEFORE_BATCH = _CHECKSUM.size + _HEAD.size


class Generation(msgspec.Struct, array_like=True, frozen=True):
    """The entries between two checkpoints."""

    tag: bytes
    start: int


def check(folder: Path) -> None:
    """An entry that a power cut tore was never confirmed. Any other that cannot be read is damage."""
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
    """Its calls raise OSError. It takes entries only after `wrap_around`."""

    def __init__(self, folder: Path) -> None:
        self.position = SIZE_BYTES
        with ExitStack() as opened:
            self._fd = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, self._fd)
            if (size_bytes := os.fstat(self._fd).st_size) < SIZE_BYTES:
                # Really written: filling blocks that were only reserved would change the file's metadata.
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
        """Only once no entry in it is needed. If it raises, the last lap has still ended."""
        self.mark_full()
        _write(self._end_fd, _END.pack(0, 0), 0)
        os.fdatasync(self._end_fd)
        self.position = 0

    def append(self, generation: Generation, batch: bytes, during_sync: Chore | None) -> None:
        """Safe from a power cut on return. If it raises, the lap has ended."""
        body = _HEAD.pack(generation.tag, len(batch)) + batch
        entry = _CHECKSUM.pack(crc32(body)) + body
        start, self.position = self.position, SIZE_BYTES
        _write(self._fd, entry, start)
        if during_sync:
            # Linux starts to write the dirty pages out, does not wait, and keeps them cached.
            os.posix_fadvise(self._fd, start, len(entry), os.POSIX_FADV_DONTNEED)
            during_sync()
        os.fdatasync(self._fd)
        _write(self._end_fd, _END.pack(generation.start, start + len(entry)), 0)
        self.position = start + len(entry)


def _write(fd: int, data: bytes, position: int) -> None:
    if os.pwrite(fd, data, position) < len(data):
        raise OSError("a write was cut short")


def _entries(data: bytes, start: int) -> Iterator[tuple[bytes, bytes]]:
    """Tags and batches, up to the first that is not whole."""
    while start + _BEFORE_BATCH <= len(data):
        tag, length = _HEAD.unpack_from(data, start + _CHECKSUM.size)
        stop = start + _BEFORE_BATCH + length
        if (crc32(data[start + _CHECKSUM.size : stop]),) != _CHECKSUM.unpack_from(data, start):
            return
        yield tag, data[start + _BEFORE_BATCH : stop]
        start = stop
