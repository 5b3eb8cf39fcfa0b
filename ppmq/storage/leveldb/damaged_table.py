"""Reads the blocks of a LevelDB table that are sound, with its index or without."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ppmq.storage.leveldb.file_check import FOOTER_BYTES, block_at, checksum_of, varint

_RESTART_ENTRIES = 16
_TRAILER_BYTES = 5  # A block is followed by its type and its checksum.
_FIRST_RESTART = bytes(4)  # No entry begins with these bytes.
_NO_SEQUENCE = (1 << 56) - 1  # Only the keys of an index have this number.
# A block ends with the positions of its restarts, of which the first is 0, then their count, and type 0.
_BLOCK_END = re.compile(
    b"(?=(\\0{4}(?:%b)\\0{4}))" % b"|".join(b".{%d}\\x%02x" % (4 * n - 4, n) for n in range(1, 64)), re.DOTALL
)


class Entry(NamedTuple):
    key: bytes
    sequence: int
    value: range | None  # This says where the value is in the table. A deletion has none.


class Block(NamedTuple):
    entries: list[Entry]
    is_sound: bool  # If not, its entries are those that could be made out.


def blocks(table: bytes) -> Iterator[Block]:
    """Yield the table's blocks of data. If its index is damaged, an empty block that is not sound is last."""
    try:
        starts = _indexed_starts(table)
    except (ValueError, IndexError):
        yield from _search(table)
        yield Block([], False)
        return
    for start in starts:
        yield _block_from(table, start)[0]


def _indexed_starts(table: bytes) -> list[int]:
    footer = table[-FOOTER_BYTES:]
    index, _, _ = block_at(table, footer, varint(footer, varint(footer, 0)[1])[1])
    starts = [varint(index, value.start)[0] for _, value in _raw_entries(index, 0)]
    if not starts or starts[0]:
        raise ValueError("this is some other block")
    return starts


def _search(table: bytes) -> Iterator[Block]:
    """Walk from block to block. After one that is not sound, try each place that looks like a block's end."""
    start, last_key = 0, b""
    while True:
        block, end = _block_from(table, start)
        if block.is_sound:
            key, sequence, _ = block.entries[0]
            if key < last_key or sequence == _NO_SEQUENCE or table.startswith(b"filter.", start + 3):
                return  # The data has ended, and this is one of the indexes.
            start, last_key = end, block.entries[-1].key
        elif found := _BLOCK_END.search(table, start):
            ends = (each.end(1) + 4 for each in _BLOCK_END.finditer(table, found.start()))
            start = next((end for end in ends if _block_from(table, end)[0].is_sound), len(table))
        else:
            return
        yield block


def _block_from(table: bytes, start: int) -> tuple[Block, int]:
    """Return the block that begins there, and where the next one does."""
    entries, end = [], start
    for key, value in _raw_entries(table, start):
        mark, end = int.from_bytes(key[-8:], "little"), value.stop
        entries.append(Entry(key[:-8], mark >> 8, value if mark & 1 else None))
    end += 4 * -(-len(entries) // _RESTART_ENTRIES) + 4 + _TRAILER_BYTES
    is_sound = (
        bool(entries) and checksum_of(table[start : end - 4]).to_bytes(4, "little") == table[end - 4 : end]
    )
    return Block(entries, is_sound), end


def _raw_entries(data: bytes, at: int) -> Iterator[tuple[bytes, range]]:
    """Yield each key with the place of its value, up to the restarts or to something that is no entry."""
    key = b""
    with suppress(IndexError):
        while not data.startswith(_FIRST_RESTART, at):
            shared, at = varint(data, at)
            added, at = varint(data, at)
            length, at = varint(data, at)
            if shared > len(key) or shared + added < 8 or at + added + length > len(data):
                return
            key, at = key[:shared] + data[at : at + added], at + added + length
            yield key, range(at - length, at)
