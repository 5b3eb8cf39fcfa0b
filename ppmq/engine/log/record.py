"""A record: consecutive messages of one topic, stored as JSON that a delivery can carry undecoded."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from io import BytesIO
from itertools import chain

from msgspec import Struct, json, msgpack, structs

from ppmq.protocol.frames import NEVER, Message
from ppmq.protocol.times import format_instant

RECORD_BYTES = 32 << 10  # A larger message has a record to itself.
_CACHE_BYTES = 2 << 20
_OBJECT_BYTES = 220  # Python spends about this much on each cached message beyond its stored text.
_TOGETHER_FROM = 6  # From this many messages on, expanding them together is quicker than a line at a time.
_BEFORE_OFFSET = b',"Expires":"%b","Offset":' % NEVER.encode()
_SHORT_LINE = b"{%%b%b%%d}" % _BEFORE_OFFSET
_PAYLOAD = b'"Payload":'
_LAST_DIGITS = [b"%03d" % number for number in range(1000)]

# This says where a record's keys are. A list has them all, and the lines are in the full form. A string is
# what each key has before its offset, and None means that each line has its own; both mean the short form.
RecordKeys = list[str] | str | None


class Record(Struct, array_like=True, dict=True):
    """In the short form, a line lacks its braces, Expires, Offset, and any Key that the daemon makes."""

    first: int
    count: int
    published_ns: int
    deduped: bool  # The queues have these keys in their dedupe indexes.
    keys: RecordKeys
    stored: bytes  # Each message has a line, which is empty once the message is gone.
    payloads_only: bool  # The lines are in the short form, and lack even the name of their one field.

    @property
    def offsets(self) -> range:
        return range(self.first, self.first + self.count)

    def full_lines(self) -> bytes:
        """Return its lines if they are in the full form, and otherwise nothing."""
        return self.stored if isinstance(self.keys, list) else b""

    def absorb(self, later: "Record") -> bool:
        """Take the messages that follow, if they are stored alike and fit. Nothing may have been read yet."""
        alike = self.deduped == later.deduped and self.payloads_only == later.payloads_only
        if not alike or type(self.keys) is not type(later.keys):
            return False
        if len(self.stored) + len(later.stored) > RECORD_BYTES:
            return False
        self.count += later.count
        self.stored += later.stored
        if isinstance(self.keys, list) and later.keys:
            self.keys += later.keys
        return True

    def without(self, offsets: Iterable[int]) -> "Record":
        """Return a copy in which these messages are gone."""
        rows, keys = self._rows.copy(), copy(self.keys)
        for offset in offsets:
            rows[offset - self.first] = b"\n"
            if isinstance(keys, list):
                keys[offset - self.first] = ""
        return structs.replace(self, keys=keys, stored=b"".join(rows))

    def present(self) -> list[int]:
        """Return the offsets of the messages that are not gone. The methods below take only those."""
        return [offset for offset, row in enumerate(self._rows, self.first) if row != b"\n"]

    def key(self, offset: int) -> str:
        if (keys := self.keys) is None:
            return self.header(offset).key
        return keys[offset - self.first] if isinstance(keys, list) else f"{keys}{offset}"

    def line(self, offset: int) -> bytes:
        """Return the message as it is delivered."""
        # A large message has a record to itself, and is not copied just to cut off its newline.
        whole = memoryview(self.stored) if self.count == 1 else self._rows[offset - self.first]
        row: bytes = whole[:-1]  # type: ignore[assignment]  # %b takes a memoryview too.
        if isinstance(keys := self.keys, list):
            return bytes(row)
        if keys is None:
            return _SHORT_LINE % (row, offset)
        field = _PAYLOAD if self.payloads_only else b""
        return b'{"Key":"%b%d",%b%b%b%d}' % (keys.encode(), offset, field, row, _BEFORE_OFFSET, offset)

    def rows(self, offsets: Sequence[int]) -> list[bytes]:
        """Return the stored lines of these offsets, each with its newline, even if they are gone."""
        first, rows = self.first, self._rows
        if isinstance(offsets, range):
            return rows[offsets.start - first : offsets.stop - first]
        return [rows[offset - first] for offset in offsets]

    def lines(self, offsets: Sequence[int]) -> list[bytes]:
        if self.keys is not None:
            return list(map(self.line, offsets))
        rows, first = self._rows, self.first
        return [_SHORT_LINE % (rows[offset - first][:-1], offset) for offset in offsets]

    def header(self, offset: int) -> "MessageHeader":
        return _decode_header(self.line(offset))

    def order_key(self, offset: int) -> str | None:
        return self.header(offset).order_key if b'"OrderKey":' in self.line(offset) else None

    def keys_of(self, offsets: Sequence[int]) -> list[str]:
        if (keys := self.keys) is None:
            rows = self.stored_of(offsets)[:-1].replace(b"\n", b"},{")
            return keys_in(b"{%b}" % rows)
        if isinstance(keys, list):
            return [keys[offset - self.first] for offset in offsets]
        if len(offsets) == 1:
            return [f"{keys}{offsets[0]}"]
        head, tails = _numerals(offsets)
        head = keys.encode() + head
        return (head + (b"," + head).join(tails)).decode().split(",")

    def stored_of(self, offsets: Sequence[int]) -> bytes:
        return self.stored if len(offsets) == self.count else b"".join(self.rows(offsets))

    def json_items(self, offsets: Sequence[int]) -> bytes:
        """Return these messages as they are delivered, with commas between them."""
        if len(offsets) < _TOGETHER_FROM:
            return b",".join(map(self.line, offsets))
        if isinstance(self.keys, list):
            return self.stored_of(offsets)[:-1].replace(b"\n", b",")
        return self._expanded(offsets, b"}")

    def all_with_time(self) -> bytes:
        """Return what `with_time` makes of all its lines."""
        if isinstance(self.keys, list):
            return with_time(self.stored, self.published_ns)
        return self._expanded(self.offsets, with_time(b"}\n", self.published_ns)[:-1]) + b","

    @cached_property
    def _rows(self) -> list[bytes]:
        """These are the stored lines, each with its newline. `readlines` is quicker than `split`."""
        return BytesIO(self.stored).readlines()

    def _expanded(self, offsets: Sequence[int], ending: bytes) -> bytes:
        """Turn lines of the short form into full ones, by joining all their pieces in one step."""
        (head, tails), rows = _numerals(offsets), self.rows(offsets)
        if isinstance(self.keys, str):
            opening = b'{"Key":"%b%b' % (self.keys.encode(), head)
            before_row = b'",' + _PAYLOAD if self.payloads_only else b'",'
            pieces = [b"%b,%b" % (ending, opening), b"", before_row, b"", b""] * len(rows)
            pieces[3::5] = rows
            pieces[1::5] = pieces[4::5] = tails
        else:
            opening, pieces = b"{", [ending + b",{", b"", b""] * len(rows)
            pieces[1::3], pieces[2::3] = rows, tails
        pieces[0] = opening
        pieces.append(ending)
        return b"".join(pieces).replace(b"\n", _BEFORE_OFFSET + head)


class MessageHeader(Struct, rename="pascal", gc=False):
    """The fields by which a message is found, permitted and grouped."""

    key: str
    given_key: str | None = None
    route_key: str = ""
    order_key: str | None = None


class _Keyed(Struct, rename="pascal", gc=False):
    key: str


_decode_header = json.Decoder(MessageHeader).decode
_decode_keyed = json.Decoder(list[_Keyed]).decode
decode_record = msgpack.Decoder(Record).decode
decode_messages = json.Decoder(list[Message]).decode
encode_lines = json.Encoder().encode_lines


def by_record(records: Iterable[Record], offsets: Sequence[int]) -> Iterator[tuple[Record, Sequence[int]]]:
    """Yield each record that has some of these offsets, with those. Both must be in order."""
    stop = 0
    for record in records:
        start = bisect_left(offsets, record.first, stop)
        if start < (stop := bisect_left(offsets, record.first + record.count, start)):
            yield record, offsets[start:stop]


def items_with(records: list[Record], positions: Sequence[int], others: dict[int, bytes]) -> bytes:
    """Return what `json_items` would for these positions, of which `others` has some as lines by index."""
    if any(record.keys is not None for record in records):
        offsets = [position for index, position in enumerate(positions) if index not in others]
        own = chain.from_iterable(record.lines(inside) for record, inside in by_record(records, offsets))
        return b",".join([others.get(index) or next(own) for index in range(len(positions))])
    pieces = [b"},{", b"", b""] * len(positions)
    for record, inside in by_record(records, positions):
        start = bisect_left(positions, inside[0])
        pieces[3 * start + 1 : 3 * (start + len(inside)) : 3] = record.rows(inside)
    pieces[0], pieces[2::3] = b"{", json.encode(list(positions))[1:-1].split(b",")
    for index, line in others.items():
        pieces[3 * index + 1 : 3 * index + 3] = line[1:-1], b""
    pieces.append(b"}")
    return b"".join(pieces).replace(b"\n", _BEFORE_OFFSET)


def keys_in(items: bytes) -> list[str]:
    """Return the keys of messages that are JSON with commas between them."""
    return [message.key for message in _decode_keyed(b"[%b]" % items)]


def _numerals(offsets: Sequence[int]) -> tuple[bytes, list[bytes]]:
    """Return the decimal digits with which all these offsets begin, and the rest of each."""
    thousands, rest = divmod(offsets[0], 1000)
    if thousands and isinstance(offsets, range) and rest + len(offsets) <= 1000:
        return b"%d" % thousands, _LAST_DIGITS[rest : rest + len(offsets)]
    return b"", json.encode(list(offsets))[1:-1].split(b",")


def with_fields(line: bytes, **fields: object) -> bytes:
    """Add fields to a stored message, without decoding it."""
    return b",".join((memoryview(line)[:-1], json.encode(fields)[1:]))


def with_time(lines: bytes, published_ns: int) -> bytes:
    """Turn full lines into items of a JSON array, each with its Time and with a comma after it."""
    return lines.replace(b"}\n", b',"Time":"%b"},' % format_instant(published_ns).encode())


class RecordCache:
    """It keeps the records that were read last, by their key in the store. All logs share one."""

    def __init__(self) -> None:
        self._records: OrderedDict[bytes, tuple[Record, int]] = OrderedDict()
        self._size_bytes = 0

    def get(self, key: bytes) -> Record | None:
        if entry := self._records.get(key):
            self._records.move_to_end(key)
            return entry[0]
        return None

    def add(self, key: bytes, record: Record) -> None:
        size_bytes = 2 * len(record.stored) + _OBJECT_BYTES * (record.count + 4)
        if size_bytes <= _CACHE_BYTES:
            self._records[key] = (record, size_bytes)
            self._size_bytes += size_bytes
            while self._size_bytes > _CACHE_BYTES:
                self._size_bytes -= self._records.popitem(last=False)[1][1]

    def forget(self, key: bytes) -> None:
        if entry := self._records.pop(key, None):
            self._size_bytes -= entry[1]
