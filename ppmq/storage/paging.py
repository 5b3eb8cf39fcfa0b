"""Reads any number of pairs, of any size, in bounded memory."""

from collections.abc import Iterable, Iterator

from ppmq.storage.interface import Pair, Reader

PAGE_PAIRS = 500
PAGE_BYTES = 256 << 10
END = b"\xff" * 8  # This sorts after every key.


def first_page(pairs: Iterable[Pair]) -> list[Pair]:
    page, size_bytes = [], 0
    for pair in pairs:
        page.append(pair)
        size_bytes += len(pair[0]) + len(pair[1])
        if size_bytes >= PAGE_BYTES or len(page) == PAGE_PAIRS:
            break
    return page


def pages(reader: Reader, start: bytes = b"", stop: bytes = END) -> Iterator[list[Pair]]:
    while page := reader.page(start, stop):
        yield page
        start = page[-1][0] + b"\0"


def walk(reader: Reader, start: bytes = b"", stop: bytes = END) -> Iterator[Pair]:
    for page in pages(reader, start, stop):
        yield from page
