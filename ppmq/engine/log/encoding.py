"""Turns a batch into the records that a log stores, in the shortest form that serves its readers."""

from collections.abc import Iterator

from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS
from ppmq.engine.log.batch import EXPIRES, KEY, RETAIN, Batch
from ppmq.engine.log.record import RECORD_BYTES, Record, encode_lines
from ppmq.protocol.fast_frame import writable
from ppmq.protocol.frames import NEVER


def whole_record(batch: Batch, epoch: str, first: int, now_ns: int, dedupe: bool, full_form: bool) -> Record:
    """Return one record with all the messages, under the offsets from `first` on. It may need `split`.

    It has the full form if the caller asks for that, and for any batch with Expires or Retain.
    """
    count, fields = len(batch.messages), batch.fields
    # Making a list is quicker here than a generator.
    needs_keys = dedupe and not all([message.key for message in batch.messages])  # noqa: C419
    if full_form or needs_keys or fields & (EXPIRES | RETAIN) or batch.options.publisher:
        keys, lines = _full_form(batch, epoch, first, dedupe)
        return Record(first, count, now_ns, dedupe, keys, lines, False)
    # The short form lacks the braces of each line.
    lines = batch.encoded[1:-2].replace(b"}\n{", b"\n") + b"\n" if fields else batch.encoded
    if fields & KEY and not dedupe:
        lines = (b"\n" + lines).replace(b'\n"Key":', b'\n"GivenKey":')[1:]
    return Record(first, count, now_ns, dedupe, None if dedupe else f"{epoch}-", lines, not fields)


def split(whole: Record) -> list[Record]:
    """Cut a record into those that are small enough to store, and each lie within one page."""
    first, keys = whole.first, whole.keys
    if len(whole.stored) <= RECORD_BYTES and first >> PAGE_BITS == first + whole.count - 1 >> PAGE_BITS:
        return [whole]
    return [
        Record(
            first + start,
            stop - start,
            whole.published_ns,
            whole.deduped,
            keys[start:stop] if isinstance(keys, list) else keys,
            piece,
            whole.payloads_only,
        )
        for start, stop, piece in _pieces(first, whole.stored)
    ]


def _full_form(batch: Batch, epoch: str, first: int, dedupe: bool) -> tuple[list[str], bytes]:
    """Fill in what the daemon adds to each message, and return their keys and lines."""
    keys, batch.messages = [], writable(batch.messages)
    for offset, message in enumerate(batch.messages, first):
        message.offset = offset
        if not (dedupe and message.key):
            message.given_key = message.key
            message.key = f"{epoch}-{offset}"
        message.expires = message.expires or NEVER
        keys.append(message.key)
    lines = encode_lines(batch.messages)
    if publisher := batch.options.publisher:
        lines = lines.replace(b"}\n", b',"Publisher":' + publisher + b"}\n")
    return keys, lines


def _pieces(first: int, lines: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield each record's range of indexes, and its bytes."""
    index = start = 0
    while start < len(lines):
        stop = lines.rfind(b"\n", start, start + RECORD_BYTES) + 1 or lines.index(b"\n", start) + 1
        piece = lines[start:stop]
        count = len(piece) - len(piece.replace(b"\n", b""))  # This is quicker than `count`.
        room = PAGE - (first + index) % PAGE
        if count > room:
            count, piece = room, piece[: -len(piece.split(b"\n", room)[-1])]
        yield index, index + count, piece
        index += count
        start += len(piece)
