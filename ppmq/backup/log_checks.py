"""A topic's invariants: its records, who holds them, its cursors, history and retained messages."""

from collections import Counter
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import compress, groupby, zip_longest

from msgspec import DecodeError, Struct, json, msgpack

from ppmq.backup.audit import Audit, Unreadable, decoded, named
from ppmq.backup.queue_checks import Hold, holds_key
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE, PAGE_BITS, lowest, members
from ppmq.engine.core.durable_timers import TimerState
from ppmq.engine.log.cursors import Cursor
from ppmq.engine.log.log import LogState
from ppmq.engine.log.page_index import PageIndex
from ppmq.engine.log.record import Record
from ppmq.engine.topics.retained import RetainedEntry, RetainedState
from ppmq.protocol.errors import quoted

_RECORD, _PAGE, _HOLD = range(3)
_Row = tuple[int, int, bytes, bytes]  # A row has a page's number, one of those kinds, and a pair.


class _Stored(Struct, rename="pascal"):
    key: str
    offset: int


_TOO_LONG = "runs past its page or log"

_decode_lines = json.Decoder(_Stored).decode_lines


def _has_its_messages(record: Record) -> bool:
    offsets = record.present()
    messages = _decode_lines(b"\n".join(map(record.line, offsets)).decode())
    if isinstance(record.keys, list):
        offsets = list(compress(record.offsets, record.keys))
    return [(message.offset, message.key) for message in messages] == [(o, record.key(o)) for o in offsets]


class LogCheck:
    """Walks the records, the log's pages and the queues' holds side by side, a page at a time."""

    def __init__(
        self, audit: Audit, topic_id: int, agrees: Callable[[Record], bool] = _has_its_messages
    ) -> None:
        self._agrees = agrees
        self._audit, self._topic_id, self._prefix = audit, topic_id, keys.owned(topic_id)
        self.state = audit.load(self._prefix + keys.STATE, LogState, "its state")
        self.messages = 0
        self._size_bytes = self._whole = 0
        self._floor = self._check_floors()

    def run(self, has_queues: bool = False) -> None:
        """Only the log of a topic that `has_queues` may have records that were written ahead."""
        audit, state, holds = self._audit, self.state, holds_key(self._topic_id)
        records = self._records(has_queues and not state.fan_out)
        pages = ((keys.number(k), _PAGE, k, v) for k, v in audit.items(self._prefix + keys.PAGES))
        held = (
            (keys.number(k[len(holds) :][:8]), _HOLD, k, v)
            for k, v in audit.scratch.items(holds, keys.end(holds))
        )
        for number, rows in groupby(merge(records, pages, held), key=lambda row: row[0]):
            self._check_page(number, rows)
        audit.count("bytes of messages", state.size_bytes, self._size_bytes)
        audit.count(
            f"messages from offset {state.contiguous_from} on",
            state.last_offset + 1 - state.contiguous_from,
            self._whole,
        )

    def _records(self, may_be_ahead: bool) -> Iterator[_Row]:
        """Yield the log's records. Those that were written ahead of its state are only checked here."""
        next_ahead = self.state.last_offset + 1 if may_be_ahead else None
        for key, stored in self._audit.items(self._prefix + keys.RECORDS):
            if (first := keys.number(key)) != next_ahead:
                yield first >> PAGE_BITS, _RECORD, key, stored
            elif record := self._sound_record(first, stored):
                self.messages += record.count
                next_ahead = first + record.count

    def _check_floors(self) -> int:
        audit, state = self._audit, self.state
        cursors = audit.load(self._prefix + keys.CURSORS, dict[str, Cursor], "its list of cursors", {})
        floors = {f"cursor {quoted(name)}": cursor.offset + 1 for name, cursor in cursors.items()}
        floors["its history"] = state.history_from or state.last_offset + 1
        if state.fan_out:
            floors["what its queues have yet to get"] = state.fan_out[0]
        for holder, floor in floors.items():
            audit.check(
                state.contiguous_from <= floor <= state.last_offset + 1,
                f"{holder} holds from offset {floor}, "
                f"but the log is whole from {state.contiguous_from} to {state.last_offset}",
            )
        return min(floors.values())

    def _check_page(self, number: int, rows: Iterator[_Row]) -> None:
        audit, base = self._audit, number << PAGE_BITS
        found, stored, present = PageIndex(None), PageIndex(None), 0
        indexed: dict[int, str] = {}  # By offset, these are the keys that queues have in their dedupe index.
        for _, kind, key, value in rows:
            if kind == _RECORD:
                first = keys.number(key)
                audit.check(not present >> (first - base), f"record {first} overlaps the one before it")
                found.starts |= 1 << (first - base)
                present |= self._check_record(first, value, indexed) << (first - base)
            elif kind == _PAGE:
                decoded(value, tuple[bytes, ...], f"the page from offset {base}")
                stored = PageIndex(value) if msgpack.decode(value) else stored
            else:
                hold = msgpack.decode(value, type=Hold)
                found.hold(mask := int.from_bytes(hold.mask))
                if indexed:
                    audit.scratch.add(
                        (
                            keys.owned(hold.queue_id) + keys.DEDUPE + indexed[offset].encode(),
                            keys.u64(hold.position or offset) + keys.u16(hold.priority),
                        )
                        for offset in members(mask, base)
                        if offset in indexed and (hold.position or offset) not in range(*hold.buffered)
                    )
        miscounted = 0
        for counted, held in zip_longest(stored.holders, found.holders, fillvalue=0):
            miscounted |= counted ^ held
        for mask, fault in (
            (stored.starts & ~found.starts, "record {} is missing"),
            (found.starts & ~stored.starts, "record {} is not in its page"),
            (found.held() & ~present, "a queue holds message {}, which is gone"),
            (miscounted, "message {} is not held by as many queues as its page says"),
            (self._unheld(number, found), "nothing holds record {}, so it would stay for ever"),
        ):
            more = f" (and {mask.bit_count() - 1} more nearby)" if mask & (mask - 1) else ""
            audit.check(not mask, fault.format(base + lowest(mask)) + more)
        audit.check(
            not present or number >= self.state.first_page, f"the page from offset {base} is before its first"
        )
        self.messages += present.bit_count()
        self._whole += (present >> max(0, self.state.contiguous_from - base)).bit_count()

    def _check_record(self, first: int, stored: bytes, indexed: dict[int, str]) -> int:
        """Check a record, and return the mask of its messages that are not gone."""
        if not (record := self._sound_record(first, stored)):
            return 0
        self._size_bytes += len(record.stored)
        self._audit.check(record.offsets[-1] <= self.state.last_offset, f"record {first} {_TOO_LONG}")
        if record.deduped:
            indexed.update((offset, record.key(offset)) for offset in record.present())
        return sum(1 << (offset - record.first) for offset in record.present())

    def _sound_record(self, first: int, stored: bytes) -> Record | None:
        """Check what can be checked of a record by itself, and return it unless that finds a fault."""
        audit, what = self._audit, f"record {first}"
        try:
            record = decoded(stored, Record, what)
            if not 0 < record.count <= PAGE:
                raise Unreadable(what)
            listed = len(record.keys) if isinstance(record.keys, list) else record.count
            agrees = record.stored.count(b"\n") == listed == record.count and self._agrees(record)
        except (Unreadable, DecodeError, UnicodeDecodeError):
            audit.check(False, f"{what} cannot be decoded")
            return None
        audit.check(fits := first % PAGE + record.count <= PAGE, f"{what} {_TOO_LONG}")
        audit.check(
            agrees := agrees and record.first == first, f"{what} does not have the messages that it lists"
        )
        return record if fits and agrees else None

    def _unheld(self, number: int, page: PageIndex) -> int:
        """Return the starts of records that should have been deleted."""
        first, last = self.state.gc_pages or (0, -1)
        if first <= number <= last:
            return 0
        held, floor = page.held(), self._floor - (number << PAGE_BITS)
        if self._floor <= self.state.last_offset and floor < PAGE:
            held |= -1 << max(0, floor)
        return sum(1 << start for start in members(page.starts, 0) if not held & page.extent(start))


def check_retained(audit: Audit, topic_id: int, name: bytes, epoch: str) -> Counter[str]:
    """Check a topic's retained messages, and return how many each user has published by MQTT."""
    prefix, count, long_ones, owners = keys.owned(topic_id), 0, 0, Counter[str]()
    state = audit.load(
        prefix + keys.RETAINED_STATE,
        RetainedState,
        "its count of retained messages",
        RetainedState(TimerState()),
    )
    for route_key, stored in audit.items(prefix + keys.RETAINED):
        what = f"the retained message of {named(route_key)}"
        entry = decoded(stored, RetainedEntry, what)
        line = entry.line or audit.reader.get(prefix + keys.RETAINED_LINES + route_key) or b""
        audit.check(len(line) == entry.size_bytes, f"{what} has {len(line)} of its {entry.size_bytes} bytes")
        count, long_ones = count + 1, long_ones + (entry.line is None)
        if entry.owner is not None:
            owners[entry.owner] += 1
        if entry.expires_ns:
            audit.expect(prefix + keys.TIMERS + keys.u64(entry.expires_ns) + route_key)
    audit.count("retained messages", state.count, count)
    audit.count(
        "long retained messages", long_ones, sum(1 for _ in audit.items(prefix + keys.RETAINED_LINES))
    )
    audit.timers(prefix + keys.TIMERS, state.timers, lambda key: f"the retained message of {named(key)}")
    audit.check(Counter(state.owners) == owners, "it miscounts whose its retained messages are")
    if count:
        audit.expect(keys.RETAINING + name, msgpack.encode((topic_id, epoch)))
    return owners
