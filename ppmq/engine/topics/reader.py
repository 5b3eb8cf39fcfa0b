"""Reads a topic's log as it was published, a bounded range at a time."""

from msgspec import Raw

from ppmq.engine.core.access import Access, address
from ppmq.engine.log.record import RECORD_BYTES, Record, with_time
from ppmq.engine.topics.topic import Topic
from ppmq.protocol.addresses import matches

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
    pieces: list[bytes] = []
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
        if len(wanted) == record.count and offsets.step > 0:
            items = record.all_with_time()
        else:
            items = with_time(b"".join(record.line(offset) + b"\n" for offset in wanted), record.published_ns)
        pieces.append(items)
        left, size_bytes = left - len(wanted), size_bytes + max(len(items), len(record.stored))
        covered += len(passed) if left else passed.index(wanted[-1]) + 1
    pieces = [piece for piece in pieces if piece] or [b","]
    pieces[-1] = pieces[-1][:-1]  # The last comma goes before the join, which saves a copy of the whole.
    return Raw(b"".join([b"[", *pieces, b"]"])), covered


def _visible(record: Record, offsets: range, topic: str, access: Access, route: str) -> list[int]:
    routes = {offset: record.header(offset).route_key for offset in offsets}
    seen = {
        key for key in set(routes.values()) if matches(route, key) and access.may_read(address(topic, key))
    }
    return [offset for offset, key in routes.items() if key in seen]
