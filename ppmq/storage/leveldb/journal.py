"""Keeps commits in a file of fixed size, which is cheaper to sync than a file that grows.

The file has two halves. One takes new entries while those of the other are written to LevelDB. An entry is a
checksum, a generation's tag, a length and a batch.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from hashlib import blake2b
from pathlib import Path
from struct import Struct
from struct import error as struct_error
from zlib import crc32

import msgspec

from ppmq.storage.interface import DuringSync
from ppmq.storage.leveldb.file_check import Damage, sync
from ppmq.storage.leveldb.sync_thread import SyncThread

NAME = "journal"
HALF_BYTES = 1 << 20
SIZE_BYTES = 2 * HALF_BYTES
_FORMAT_1_BYTES = 256 << 10  # A journal of format 1 is the start of the first half, until `reset` grows it.

# For each half, this file says where the confirmed entries of its last generation start and end. If it is
# out of date, the next check is only less strict.
_END_NAME = "journal-end"
_END = Struct(">II")
_CHECKSUM = Struct(">I")
_HEAD = Struct(">8sI")
_BEFORE_BATCH = _CHECKSUM.size + _HEAD.size
# A batch follows a length below HALF_BYTES, and is a MessagePack map whose first key is a binary.
_BATCH_START = re.compile(rb"(?<=\0[\0-\x0f]..)(?=(?:[\x81-\x8f]|\xde..|\xdf....)[\xc4-\xc6])", re.DOTALL)


class Generation(msgspec.Struct, array_like=True, frozen=True):
    """A generation is the run of entries between two checkpoints."""

    tag: bytes
    start: int

    @property
    def half(self) -> int:
        return int(self.start >= HALF_BYTES)

    def successor(self, end: int) -> "Generation":
        """Return the generation that follows in the other half. Its tag proves where this one ended."""
        tag = blake2b(self.tag + end.to_bytes(4), digest_size=8).digest()
        return Generation(tag, (1 - self.half) * HALF_BYTES)


def check(folder: Path) -> None:
    """Raise Damage if a confirmed entry cannot be read. One that a power cut tore was never confirmed."""
    try:
        noted = (folder / _END_NAME).read_bytes()
    except FileNotFoundError:
        return
    if len(noted) not in (0, _END.size, 2 * _END.size):
        raise Damage(f"{_END_NAME} is corrupt")
    try:
        data = (folder / NAME).read_bytes()
    except FileNotFoundError:
        raise Damage(f"its file `{NAME}` is missing") from None
    if len(data) < (least_bytes := (0, _FORMAT_1_BYTES, SIZE_BYTES)[len(noted) // _END.size]):
        raise Damage(f"{NAME} has {len(data)} bytes instead of {least_bytes}")
    for start, end in _END.iter_unpack(noted):
        whole_to = start + sum(_BEFORE_BATCH + len(batch) for _, batch in _entries(data, start))
        if whole_to < end:
            raise Damage(f"{NAME} is corrupt from byte {whole_to}")


def batches(data: bytes, generation: Generation) -> Iterator[bytes]:
    """Yield the batches of a generation in a journal's bytes, and those of its successor."""
    for _ in range(2):
        end = generation.start
        for tag, batch in _entries(data, end):
            if tag != generation.tag:
                break
            yield batch
            end += _BEFORE_BATCH + len(batch)
        generation = generation.successor(end)


def confirmed_ends(folder: Path) -> dict[int, int]:
    """Return where the confirmed entries of each half end, by where they start, as far as that is noted."""
    with suppress(OSError, struct_error):
        return {start: end for start, end in _END.iter_unpack((folder / _END_NAME).read_bytes()) if end}
    return {}


def generation_at(data: bytes, start: int) -> Generation:
    return Generation(data[start + _CHECKSUM.size :][:8], start)


def sound_batches(data: bytes) -> Iterator[bytes]:
    """Yield the batches of any generation that have not been overwritten yet.

    They are searched for, since a shorter generation ends in the middle of an entry of the one before it.
    """
    for found in _BATCH_START.finditer(data, _BEFORE_BATCH):
        if entry := next(_entries(data, found.start() - _BEFORE_BATCH), None):
            yield entry[1]


def remains(data: bytes, generation: Generation, ends: dict[int, int]) -> Iterator[tuple[bytes, bool]]:
    """Yield what `batches` would if nothing were damaged, and say of each batch whether it is sound."""
    for _ in range(2):
        at, stop = generation.start, (generation.half + 1) * HALF_BYTES
        if not any(generation.tag):
            return  # Nothing was ever written there.
        while (found := data.find(generation.tag, at + _CHECKSUM.size, stop)) >= 0:
            start = found - _CHECKSUM.size
            if start > at:
                yield data[at + _BEFORE_BATCH : start], False
            if entry := next(_entries(data, start), None):
                yield entry[1], True
                at = start + _BEFORE_BATCH + len(entry[1])
            elif (following := data.find(generation.tag, found + 1, stop)) >= 0:
                at = following - _CHECKSUM.size
                yield data[start + _BEFORE_BATCH : at], False
            else:
                at = start
                break
        # An entry after the noted end may have been torn by a power cut, and then was never confirmed.
        is_ours = at > generation.start or found >= 0 or not any(_entries(data, at))
        if is_ours and (end := ends.get(generation.start, 0)) > at:
            yield data[at + _BEFORE_BATCH : end], False
            at = end
        generation = generation.successor(at)


class Journal:
    """Appends to the journal's file, and raises OSError on failure. It takes no entry until `reset`."""

    def __init__(self, folder: Path) -> None:
        self.generation: Generation | None = None
        self.position = 0
        with ExitStack() as opened:
            self._fd = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, self._fd)
            sync(folder)  # The journal's name must last before the file that vouches for it does.
            self._end_fd = os.open(folder / _END_NAME, os.O_WRONLY | os.O_CREAT, 0o600)
            opened.callback(os.close, self._end_fd)
            self._sync_thread = SyncThread(self._fd)
            opened.callback(self._sync_thread.close)
            self.close = opened.pop_all().close

    def read(self) -> bytes:
        return os.pread(self._fd, SIZE_BYTES, 0)

    def has_room(self, size_bytes: int) -> bool:
        """Say whether the current half has room for a batch. It never fills to its very last byte."""
        return self.position % HALF_BYTES + _BEFORE_BATCH + size_bytes < HALF_BYTES

    def begin(self, generation: Generation) -> None:
        self.generation, self.position = generation, generation.start

    def reset(self, generation: Generation) -> None:
        """Give the file its size, and begin a generation in it. None of its entries may be needed."""
        if (size_bytes := os.fstat(self._fd).st_size) < SIZE_BYTES:
            # The zeros are really written, since filling blocks that were only allocated would change the
            # file's metadata.
            _write(self._fd, bytes(SIZE_BYTES - size_bytes), size_bytes)
        # An earlier try may have grown the file and not synced it. The next write vouches for its size.
        os.fsync(self._fd)
        _write(self._end_fd, bytes(2 * _END.size), 0)
        os.fdatasync(self._end_fd)
        self.begin(generation)

    def free_half(self, half: int) -> None:
        """Let the other half be overwritten, once LevelDB has its entries. Any thread may call this."""
        _write(self._end_fd, bytes(_END.size), half * _END.size)
        os.fdatasync(self._end_fd)

    def append(self, batch: bytes, during_sync: DuringSync | None) -> None:
        """Add an entry, which is safe from a power cut on return. After a failure, `reset` must follow."""
        generation, self.generation, start = self.generation, None, self.position
        assert generation
        head = _HEAD.pack(generation.tag, len(batch))
        head = _CHECKSUM.pack(crc32(batch, crc32(head))) + head
        size_bytes = _BEFORE_BATCH + len(batch)
        if os.pwritev(self._fd, (head, batch), start) < size_bytes:
            raise OSError("a write was cut short")
        if during_sync:
            self._sync_thread.sync(during_sync)
        else:
            os.fdatasync(self._fd)
        _write(self._end_fd, _END.pack(generation.start, start + size_bytes), start // HALF_BYTES * _END.size)
        self.generation, self.position = generation, start + size_bytes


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
