"""Fits keys of any length into a SQL table, whose index takes under 3 KB of each.

A row's id is its key, or if that is long, the key's head and a digest. Such a row also has the whole key. So
ids sort as keys do, except among long keys with one head.
"""

from collections.abc import Callable
from hashlib import sha256

HEAD_BYTES = 2000
ID_BYTES = HEAD_BYTES + 32
_AFTER_DIGESTS = b"\xff" * 33
_ROWS_A_CALL = 500

Row = tuple[bytes, bytes | None, int]  # A row has an id, the whole key if that is long, and a size.


def row_id(key: bytes) -> bytes:
    return key if len(key) <= HEAD_BYTES else key[:HEAD_BYTES] + sha256(key).digest()


def whole(key: bytes) -> bytes | None:
    return key if len(key) > HEAD_BYTES else None


def index(
    select: Callable[[bytes, bytes, int], list[Row]], start: bytes, stop: bytes, limit: int
) -> list[tuple[bytes, int]]:
    """Return the first keys with start <= key < stop, with their sizes.

    `select` must give the first rows from one id up to another, among those whose keys are in that range.
    """
    rows = select(start[:HEAD_BYTES], stop[:HEAD_BYTES] + _AFTER_DIGESTS if whole(stop) else stop, limit)
    found = sorted((key or short, size) for short, key, size in rows)
    if rows and len(rows) == limit and rows[-1][1]:  # A later row with this head may have an earlier key.
        end = rows[-1][0][:HEAD_BYTES] + _AFTER_DIGESTS
        while rows := select(rows[-1][0] + b"\0", end, _ROWS_A_CALL):
            found = sorted(found + [(key or short, size) for short, key, size in rows])[:limit]
    return found
