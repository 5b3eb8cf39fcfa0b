"""Reads a topic's log as it was published, a bounded range at a time."""

from msgspec import Raw

from ppmq.engine.core.access import Access, address
from ppmq.engine.log.record import RECORD_BYTES, Record, with_fields, with_time
from ppmq.engine.topics.topic import Topic
from ppmq.protocol.addresses import matches
from ppmq.protocol.times import format_instant

READ_BYTES = 1 << 20
READ_RECORDS = 1000
_ADDED_BYTES = 120  # A message gains about this much as it is read: its Key, Expires, Offset and Time.


def read_range(
    topic: Topic,
    access: Access,
    offsets: range,
    route: str = "#",
    limit_bytes: int = READ_BYTES,
    limit: int | None = None,
) -> tuple[Raw, int]:
    """Return the first of these messages as a JSON array, and how many of the offsets that covers.

    The offsets may run up or down. Messages that the reader may not see, or that the route does not match,
    are covered but left out, and do not count towards `limit`.
    """
    pieces: list[bytes | memoryview] = []
    items: bytes | memoryview
    covered, size_bytes, left = 0, 0, len(offsets) if limit is None else limit
    filtered = route != "#" or not access.reads_all(topic.name)
    while left and covered < len(offsets) and size_bytes < limit_bytes and len(pieces) < READ_RECORDS:
        record = topic.log.record(start := offsets[covered])
        inside = record.first + record.count - start if offsets.step > 0 else start - record.first + 1
        passed = offsets[covered : covered + inside]
        if limit_bytes < RECORD_BYTES:  # So short a page may end within a record.
            message_bytes = len(record.stored) // record.count + _ADDED_BYTES
            left = min(left, (limit_bytes - size_bytes) // message_bytes or int(not pieces))
            if not left:
                break
        wanted = (_visible(record, passed, topic.name, access, route) if filtered else passed)[:left]
        if record.count == 1 and wanted:  # This makes the fewest copies of a large message.
            items = with_fields(record.line(start), Time=format_instant(record.published_ns))
        elif len(wanted) == record.count and offsets.step > 0:
            items = memoryview(record.all_with_time())[:-1]
        else:
            lines = b"".join(record.line(offset) + b"\n" for offset in wanted)
            items = memoryview(with_time(lines, record.published_ns))[:-1]
        pieces.append(items)
        left, size_bytes = left - len(wanted), size_bytes + max(len(items), len(record.stored))
        covered += len(passed) if left else passed.index(wanted[-1]) + 1
        del record  # A large one need not be in memory beside both of its copies.
    separated = [part for piece in pieces if piece for part in (b",", piece)]
    return Raw(b"".join([b"[", *separated[1:], b"]"])), covered


def _visible(record: Record, offsets: range, topic: str, access: Access, route: str) -> list[int]:
    routes = {offset: record.header(offset).route_key for offset in offsets}
    seen = {
        key for key in set(routes.values()) if matches(route, key) and access.may_read(address(topic, key))
    }
    return [offset for offset, key in routes.items() if key in seen]
