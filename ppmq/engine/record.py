"""A record: consecutive messages of one topic, stored as JSON that a delivery can carry undecoded."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from io import BytesIO
from operator import itemgetter
from typing import TypeVar

from msgspec import Struct, json, msgpack, structs

from ppmq.protocol.frames import NEVER, Message
from ppmq.protocol.times import format_instant

T = TypeVar("T")

RECORD_BYTES = 32 << 10  # but a larger message has a record to itself
_CACHE_BYTES = 2 << 20
_OBJECT_BYTES = 220  # what Python spends on each cached message beyond its stored text
_TEMPLATE_FROM = 6  # messages
_BEFORE_OFFSET = b',"Expires":"%b","Offset":' % NEVER.encode()
_PAYLOAD = b'"Payload":'
_LAST_DIGITS = [b"%03d" % number for number in range(1000)]

_inside_braces = itemgetter(slice(1, -2))

# The keys; or, of a bare record, what each has before its offset, or None if each line has its own.
Naming = list[str] | str | None


class Record(Struct, array_like=True, dict=True):
    """A bare one leaves out what needs no storing: braces, a Key that the daemon makes, Expires, Offset."""

    first: int
    count: int
    published_ns: int
    deduped: bool  # whether queues have these keys in their dedupe index
    naming: Naming
    stored: bytes  # a line for each message, which is empty once the message is gone
    payloads_only: bool  # of a bare one: its lines lack even the name of their one field

    @property
    def offsets(self) -> range:
        return range(self.first, self.first + self.count)

    def absorb(self, later: "Record") -> bool:
        """Take the messages that follow, if they are stored alike and fit. Only before any is read."""
        alike = self.deduped == later.deduped and self.payloads_only == later.payloads_only
        if not alike or type(self.naming) is not type(later.naming):
            return False
        if len(self.stored) + len(later.stored) > RECORD_BYTES:
            return False
        self.count += later.count
        self.stored += later.stored
        if isinstance(self.naming, list) and later.naming:
            self.naming += later.naming
        return True

    def without(self, offsets: Iterable[int]) -> "Record":
        """A copy in which these messages are gone."""
        rows, naming = self._rows.copy(), copy(self.naming)
        for offset in offsets:
            rows[offset - self.first] = b"\n"
            if isinstance(naming, list):
                naming[offset - self.first] = ""
        return structs.replace(self, naming=naming, stored=b"".join(rows))

    def present(self) -> list[int]:
        """The offsets of the messages that are not gone."""
        return [offset for offset, row in enumerate(self._rows, self.first) if row != b"\n"]

    def key(self, offset: int) -> str:
        if (naming := self.naming) is None:
            return self.label(offset).key
        return naming[offset - self.first] if isinstance(naming, list) else f"{naming}{offset}"

    def line(self, offset: int) -> bytes:
        """As it is delivered. Like the methods below, only for messages that are not gone."""
        row, naming = (self.stored if self.count == 1 else self._rows[offset - self.first])[:-1], self.naming
        if isinstance(naming, list):
            return row
        if naming is None:
            return b"{%b%b%d}" % (row, _BEFORE_OFFSET, offset)
        field = _PAYLOAD if self.payloads_only else b""
        return b'{"Key":"%b%d",%b%b%b%d}' % (naming.encode(), offset, field, row, _BEFORE_OFFSET, offset)

    def label(self, offset: int) -> "Label":
        return _decode_label(self.line(offset))

    def keys_of(self, offsets: Sequence[int]) -> list[str]:
        if (naming := self.naming) is None:
            rows = self.stored_of(offsets)[:-1].replace(b"\n", b"},{")
            return [label.key for label in _decode_labels(b"[{%b}]" % rows)]
        if isinstance(naming, list):
            return self._chosen(naming, offsets)
        if len(offsets) == 1:
            return [f"{naming}{offsets[0]}"]
        head, tails = _numerals(offsets)
        head = naming.encode() + head
        return (head + (b"," + head).join(tails)).decode().split(",")

    def stored_of(self, offsets: Sequence[int]) -> bytes:
        return self.stored if len(offsets) == self.count else b"".join(self._chosen(self._rows, offsets))

    def joined(self, offsets: Sequence[int]) -> bytes:
        """These messages' lines, with commas between them."""
        if len(offsets) < _TEMPLATE_FROM:
            return b",".join(map(self.line, offsets))
        if isinstance(self.naming, list):
            return self.stored_of(offsets)[:-1].replace(b"\n", b",")
        return self._stamped(offsets, b"}")

    def timed_body(self) -> bytes:
        """What `timed` makes of all its lines."""
        if isinstance(self.naming, list):
            return timed(self.stored, self.published_ns)
        return self._stamped(self.offsets, timed(b"}\n", self.published_ns)[:-1]) + b","

    @cached_property
    def _rows(self) -> list[bytes]:
        """The stored lines, each with its newline. `split` takes three times as long."""
        return BytesIO(self.stored).readlines()

    def _chosen(self, column: list[T], offsets: Sequence[int]) -> list[T]:
        first = self.first
        if isinstance(offsets, range):
            return column[offsets.start - first : offsets.stop - first]
        return [column[offset - first] for offset in offsets]

    def _stamped(self, offsets: Sequence[int], ending: bytes) -> bytes:
        """Of a bare one. Its lines become one template, which takes a fraction of the time of `line`."""
        head, tails = _numerals(offsets)
        opening, closing, blanks = b"{", b"%b%b%%b%b" % (_BEFORE_OFFSET, head, ending), tails
        if isinstance(self.naming, str):
            prefix, field = self.naming.encode().replace(b"%", b"%%"), _PAYLOAD if self.payloads_only else b""
            opening, blanks = b'{"Key":"%b%b%%b",%b' % (prefix, head, field), tails * 2
            blanks[::2] = blanks[1::2] = tails
        rows = self.stored_of(offsets)[:-1].replace(b"%", b"%%").replace(b"\n", b"%b,%b" % (closing, opening))
        return b"".join((opening, rows, closing)) % tuple(blanks)


class Label(Struct, rename="pascal", gc=False):
    """What a message is found and permitted by."""

    key: str
    given_key: str | None = None
    route_key: str = ""


_decode_label = json.Decoder(Label).decode
_decode_labels = json.Decoder(list[Label]).decode
decode_record = msgpack.Decoder(Record).decode
decode_messages = json.Decoder(list[Message]).decode
encode_lines = json.Encoder().encode_lines


def bare_lines(messages: list[Message]) -> bytes:
    """The fields of each, without its braces."""
    return b"\n".join([*map(_inside_braces, BytesIO(encode_lines(messages))), b""])


def _numerals(offsets: Sequence[int]) -> tuple[bytes, list[bytes]]:
    """In decimal: digits with which all begin, and the rest of each."""
    thousands, rest = divmod(offsets[0], 1000)
    if thousands and isinstance(offsets, range) and rest + len(offsets) <= 1000:
        return b"%d" % thousands, _LAST_DIGITS[rest : rest + len(offsets)]
    return b"", json.encode(list(offsets))[1:-1].split(b",")


def amended(line: bytes, **fields: object) -> bytes:
    """A stored message with more fields, without decoding it."""
    return b"%b,%b" % (line[:-1], json.encode(fields)[1:])


def timed(body: bytes, published_ns: int) -> bytes:
    """Stored lines as items of a JSON array, each with its Time and a comma after it."""
    return body.replace(b"}\n", b',"Time":"%b"},' % format_instant(published_ns).encode())


class RecordCache:
    """The records that were read last, by their key in the store."""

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
