"""Reads any number of pairs, of any size, in bounded memory."""

from collections.abc import Iterable, Iterator

from ppmq.storage.interface import Pair, Reader

CHUNK_PAIRS = 500
CHUNK_BYTES = 256 << 10
END = b"\xff" * 8  # This sorts after every key.


def first_chunk(pairs: Iterable[Pair]) -> list[Pair]:
    chunk, size_bytes = [], 0
    for pair in pairs:
        chunk.append(pair)
        size_bytes += len(pair[0]) + len(pair[1])
        if size_bytes >= CHUNK_BYTES or len(chunk) == CHUNK_PAIRS:
            break
    return chunk


def chunks(reader: Reader, start: bytes = b"", stop: bytes = END) -> Iterator[list[Pair]]:
    while chunk := reader.chunk(start, stop):
        yield chunk
        start = chunk[-1][0] + b"\0"


def walk(reader: Reader, start: bytes = b"", stop: bytes = END) -> Iterator[Pair]:
    for chunk in chunks(reader, start, stop):
        yield from chunk
