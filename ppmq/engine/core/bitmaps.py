"""Sets of offsets as integers, a page at a time, so that the work for a batch is a few integer operations."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import compress

PAGE_BITS = 10
PAGE = 1 << PAGE_BITS

BITS = [1 << bit for bit in range(PAGE)]  # Looking one up is quicker than making it.

_DIGITS = bytes.maketrans(b"01", b"\0\1")


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def lowest_bits(mask: int, count: int) -> int:
    """Return the mask with no more than its lowest `count` bits set."""
    return mask if mask.bit_count() <= count else mask & (2 << members(mask, 0)[count - 1]) - 1


def single(offset: int) -> tuple[int, int]:
    """Return the page and mask of one offset."""
    return offset >> PAGE_BITS, BITS[offset % PAGE]


def mask_of(offsets: Iterable[int]) -> int:
    """Return the mask of distinct offsets that share a page."""
    return sum([BITS[offset % PAGE] for offset in offsets])


def masks_by_value(values: bytes, first: int) -> dict[int, int]:
    """Return for each value the mask of the offsets that have it. They run on from `first`, in one page."""
    backwards = values[::-1]
    return {value: int(backwards.translate(_only(value)), 2) << first % PAGE for value in set(values)}


@cache
def _only(value: int) -> bytes:
    """Return the table that translates this byte to the digit 1, and every other to 0."""
    return b"0" * value + b"1" + b"0" * (255 - value)


def spans(first: int, count: int) -> Iterator[tuple[int, int]]:
    """Yield the pages and masks of a run of offsets."""
    while count:
        page, bit = divmod(first, PAGE)
        taken = min(count, PAGE - bit)
        yield page, ((1 << taken) - 1) << bit
        first += taken
        count -= taken


def paged(first: int, mask: int) -> Iterator[tuple[int, int]]:
    """Yield the pages and masks of a long mask, whose bit 0 is the offset `first`."""
    page, bit = divmod(first, PAGE)
    mask <<= bit
    while mask:
        if part := mask & (1 << PAGE) - 1:
            yield page, part
        page, mask = page + 1, mask >> PAGE


def members(mask: int, base: int) -> Sequence[int]:
    """Return `base` plus the number of each set bit, in order."""
    if not mask:
        return ()
    low = lowest(mask)
    mask >>= low
    span = range(base + low, base + low + mask.bit_length())
    if not mask & (mask + 1):
        return span
    if 12 * mask.bit_count() < len(span):  # So few are quicker to take one by one.
        found = []
        while mask:
            found.append(span[top := mask.bit_length() - 1])
            mask ^= 1 << top
        return found[::-1]
    return list(compress(span, f"{mask:b}"[::-1].encode().translate(_DIGITS)))


def to_bytes(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8)
