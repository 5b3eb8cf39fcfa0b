"""Reads the writes of a LevelDB log that are sound.

One batch may fill many blocks, each with a checksum of its own. So of a damaged batch, the writes that lie
wholly in sound blocks are kept.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ppmq.storage.leveldb.file_check import BLOCK_BYTES, FIRST, FULL, HEADER, LAST, checksum_of, varint

_BATCH_HEAD_BYTES = 12  # A batch begins with its first sequence number and its count of writes.
_DELETE, _PUT = 0, 1
_WRITE_START = re.compile(rb"[\0\1](?=[^\0])")


class Write(NamedTuple):
    key: bytes
    sequence: int | None  # This is unknown if the head of its batch is damaged.
    value: bytes | None
    is_sound: bool


class Fragment(NamedTuple):
    kind: int | None  # One that fails its checksum has no kind.
    data: bytes
    end: int


def fragments(log: bytes) -> Iterator[Fragment]:
    at = 0
    while at + HEADER.size <= len(log):
        block_end = min(at - at % BLOCK_BYTES + BLOCK_BYTES, len(log))
        if at + HEADER.size > block_end:
            at = block_end
            continue
        end = _sound_end(log, at, block_end)
        kind = log[at + HEADER.size - 1] if end else None
        # The length may be what is damaged, so the next fragment is sought byte by byte.
        later = (
            start for start in range(at + 1, block_end - HEADER.size) if _sound_end(log, start, block_end)
        )
        end = end or next(later, block_end)
        yield Fragment(kind, log[at + HEADER.size : end], end)
        at = end


def writes(log: list[Fragment]) -> Iterator[Write]:
    batch: list[Fragment] = []
    for fragment in log:
        if fragment.kind in (FULL, FIRST) or (batch and batch[-1].kind in (FULL, LAST)):
            yield from _of_batch(batch)
            batch = []
        batch.append(fragment)
    yield from _of_batch(batch)


def _sound_end(log: bytes, at: int, block_end: int) -> int:
    """Return where the fragment that begins there ends, or 0 if there is no sound one."""
    checksum, length, kind = HEADER.unpack_from(log, at)
    end = at + HEADER.size + length
    is_sound = (
        FULL <= kind <= LAST and end <= block_end and checksum_of(log[end - length - 1 : end]) == checksum
    )
    return end if is_sound else 0


def _of_batch(batch: list[Fragment]) -> Iterator[Write]:
    sequence = None
    for is_sound, group in groupby(batch, lambda fragment: fragment.kind is not None):
        run = list(group)
        data = b"".join(fragment.data for fragment in run)
        if is_sound and run[0].kind in (FULL, FIRST):
            sequence = int.from_bytes(data[:8], "little")
            for index, (key, value) in enumerate(_chain(data, _BATCH_HEAD_BYTES)):
                yield Write(key, sequence + index, value, True)
        elif is_sound:
            start = _first_write(data, must_end=run[-1].kind == LAST)
            yield from (Write(key, sequence, value, True) for key, value in _chain(data, start))
    if any(fragment.kind is None for fragment in batch):
        data = b"".join(fragment.data for fragment in batch)
        yield from (Write(key, None, value, False) for key, value in _chain(data, _BATCH_HEAD_BYTES))


def _first_write(data: bytes, must_end: bool) -> int:
    """Find where the writes resume in the middle of a batch. The longest chain of them starts there."""
    lengths = {len(data): 0}
    for start in reversed([found.start() for found in _WRITE_START.finditer(data)]):
        key, _, end = _write_at(data, start)
        if key and end in lengths:
            lengths[start] = lengths[end] + 1
        elif end > len(data) and not must_end:
            lengths[start] = 0
    return max(lengths, key=lengths.__getitem__)


def _chain(data: bytes, at: int) -> Iterator[tuple[bytes, bytes | None]]:
    while at < len(data) and data[at] in (_DELETE, _PUT):
        key, value, at = _write_at(data, at)
        if at <= len(data):
            yield data[key.start : key.stop], None if value is None else data[value.start : value.stop]


def _write_at(data: bytes, at: int) -> tuple[range, range | None, int]:
    """Return where a write's key and value are, and where it ends. That may be beyond the data."""
    try:
        length, start = varint(data, at + 1)
        key = range(start, start + length)
        if data[at] == _DELETE:
            return key, None, key.stop
        length, start = varint(data, key.stop)
    except IndexError:
        return range(0), None, len(data) + 1
    return key, range(start, start + length), start + length
