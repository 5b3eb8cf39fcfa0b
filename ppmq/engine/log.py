"""A topic's log. Each message is stored once, and its bytes go when no queue, cursor or history holds it."""

import secrets
from collections.abc import Iterator
from operator import attrgetter

from msgspec import Struct, msgpack

from ppmq.engine import keys
from ppmq.engine.agenda import Alarm
from ppmq.engine.bitmaps import PAGE, PAGE_BITS, lowest, members, spans
from ppmq.engine.page import Page
from ppmq.engine.record import RECORD_BYTES, Naming, Record, bare_lines, decode_record, encode_lines
from ppmq.engine.runtime import Job, Runtime
from ppmq.protocol.frames import NEVER, Message
from ppmq.protocol.limits import SECOND_NS
from ppmq.storage.interface import StoreUnusable

_CACHED_PAGES = 8
_UNSETTLED_PAGES = 2
_SPARSE_RECORDS = 64  # noted for thinning at once
_THIN_FROM_BYTES = 1 << 10

_key_of = attrgetter("key")


class LogState(Struct, array_like=True):
    epoch: str
    top: int = 0
    size_bytes: int = 0
    whole_from: int = 1  # no message from here on is gone
    first_page: int = 0  # no record lies before this page
    unswept: tuple[int, int] | None = None  # the first and last page below the floor still to be swept
    active_ns: int = 0  # when it was made, or last published to with a history
    history_from: int = 0  # 0: the history is empty
    history_ttl_ns: int = 0
    meta_ttl_ns: int = 0


class Log:
    def __init__(self, runtime: Runtime, topic_id: int) -> None:
        self._runtime = runtime
        self._changes = runtime.changes
        prefix = keys.owned(topic_id)
        self._state_key, self._pages_key = prefix + keys.STATE, prefix + keys.PAGES
        self._records_key = prefix + keys.RECORDS
        if stored := self._changes.get(self._state_key):
            self.state = msgpack.decode(stored, type=LogState)
        else:
            self.state = LogState(epoch=secrets.token_hex(6), active_ns=runtime.wall.now_ns())
            self._changes.dirty[self] = None
        self._saved_to = self.state.top + 1  # no page from this offset on is stored
        self._floors: dict[object, int] = {}  # by holder: it holds every offset from there on
        self.floor: int | None = None  # the lowest of them
        self._pages: dict[int, Page] = {}
        self._changed: dict[int, int] = {}  # by page: messages that may have lost their last holder
        self._open: Record | None = None  # collects this commit's messages
        self._sparse: dict[int, None] = {}  # first offsets of records that are mostly let go
        self._thinning = Alarm(runtime.steady, self._thin_all)
        self._closed = False
        if self.state.unswept:
            runtime.jobs.append(self._sweep_below_floor())

    def append(self, messages: list[Message], dedupe: bool, publisher: bytes | None) -> bytes:
        """Give each message its Offset, Key and Expires, and store it. Whoever wants it must `hold` it.

        Returns the messages as stored, one a line.
        """
        state = self.state
        first, epoch = state.top + 1, state.epoch
        for offset, message in enumerate(messages, first):
            message.offset = offset
            if dedupe and message.key:
                message.given_key = None
            else:
                message.given_key = message.key or None
                message.key = f"{epoch}-{offset}"
            if not message.expires:
                message.expires = NEVER
        names: list[str] = [message.key for message in messages]  # type: ignore[misc]
        body = encode_lines(messages)
        if publisher:
            body = body.replace(b"}\n", b',"Publisher":' + publisher + b"}\n")
        self.append_lines(names, body, dedupe)
        return body

    def append_bare(self, messages: list[Message], dedupe: bool, plain: bool) -> None:
        """Like `append`, in less time and space. The messages may get only their Offset."""
        if dedupe and not all(map(_key_of, messages)):
            self.append(messages, dedupe, None)
            return
        payloads = [message.payload for message in messages if not message.key] if plain else ()
        payloads_only = len(payloads) == len(messages)
        body = encode_lines(payloads) if payloads_only else bare_lines(messages)
        if not (dedupe or payloads_only) and any(map(_key_of, messages)):
            body = (b"\n" + body).replace(b'\n"Key":', b'\n"GivenKey":')[1:]
        for offset, message in enumerate(messages, self.state.top + 1):
            message.offset = offset
        self._append(len(messages), None if dedupe else f"{self.state.epoch}-", body, dedupe, payloads_only)

    def append_lines(self, names: list[str], body: bytes, dedupe: bool) -> None:
        """Store a line for each key, under the next offsets."""
        self._append(len(names), names, body, dedupe, False)

    def _append(self, count: int, naming: Naming, body: bytes, dedupe: bool, payloads_only: bool) -> None:
        state = self.state
        first = state.top + 1
        state.top += count
        state.size_bytes += len(body)
        self._changes.added_bytes += len(body)
        self._changes.dirty[self] = None
        now_ns = self._runtime.wall.now_ns()
        if len(body) <= RECORD_BYTES and first >> PAGE_BITS == state.top >> PAGE_BITS:
            self._collect(Record(first, count, now_ns, dedupe, naming, body, payloads_only))
        else:
            for start, stop, piece in _cut(first, body):
                names = naming[start:stop] if isinstance(naming, list) else naming
                self._collect(
                    Record(first + start, stop - start, now_ns, dedupe, names, piece, payloads_only)
                )

    def hold(self, page: int, mask: int) -> None:
        """Only for messages that were appended since the last commit."""
        self._page(page).hold(mask)

    def release(self, page: int, mask: int) -> None:
        self._page(page).release(mask)
        self._changed[page] = self._changed.get(page, 0) | mask
        self._changes.dirty[self] = None

    def record(self, offset: int) -> Record:
        """The record with this message, which must still be held."""
        if self._open:
            self._seal()
        page, bit = divmod(offset, PAGE)
        return self._load(page * PAGE + self._page(page).start_of(bit))

    def is_queued(self, offset: int) -> bool:
        """Whether any queue holds this message."""
        page, bit = divmod(offset, PAGE)
        return 0 < offset <= self.state.top and bool(self._page(page).held() >> bit & 1)

    def oldest_record(self) -> Record | None:
        self.settle()
        if starts := self._page(self.state.first_page).starts:
            return self._load(self.state.first_page * PAGE + lowest(starts))
        start = self._pages_key + keys.u64(self.state.first_page)
        for key, _ in self._changes.scan(start, keys.end(self._pages_key), 1):
            page = self.state.first_page = keys.number(key[-8:])
            return self._load(page * PAGE + lowest(self._page(page).starts))
        return None

    def published_ns(self, offset: int) -> int:
        return self.record(offset).published_ns

    def whole_from(self) -> int:
        self.settle()
        return self.state.whole_from

    def touch(self) -> None:
        """Whoever changes `state` directly calls this."""
        self._changes.dirty[self] = None

    def keep_active(self) -> None:
        self.state.active_ns = self._runtime.wall.now_ns()
        self.touch()

    def move_floor(self, holder: object, floor: int | None) -> None:
        """The holder now holds from this offset on, or nothing."""
        if floor is None:
            self._floors.pop(holder, None)
        else:
            self._floors[holder] = floor
        old, self.floor = self.floor, min(self._floors.values(), default=None)
        stop = self.state.top + 1 if self.floor is None else self.floor
        if old is None or stop <= old:
            return
        if stop - old <= PAGE:
            for page, mask in spans(old, stop - old):
                self._changed[page] = self._changed.get(page, 0) | mask
            self.touch()
            return
        first, last = old >> PAGE_BITS, stop >> PAGE_BITS
        if unswept := self.state.unswept:
            first, last = min(first, unswept[0]), max(last, unswept[1])
        else:
            self._runtime.jobs.append(self._sweep_below_floor())
        self.state.unswept = (first, last)
        self._changes.dirty[self] = None

    def sweep(self, page: int, mask: int) -> None:
        """Have the next save free the records of these messages, if nobody holds them."""
        self._changed[page] = self._changed.get(page, 0) | mask
        self._changes.dirty[self] = None

    def close(self) -> None:
        """The topic is deleted or unloaded: write nothing more."""
        self._closed = True
        self._thinning.cancel()
        self._changes.dirty.pop(self, None)

    def settle(self) -> None:
        """Free now what the next commit would, so that `state` is up to date."""
        if self._changed or self._open:
            self.save()

    def keep_up(self) -> None:
        """Settle a long run of acks while its records are still cached. Only between two publishes."""
        if len(self._changed) > _UNSETTLED_PAGES:
            self.save()

    def save(self) -> None:
        if self._open:
            self._seal()
        writes = self._changes.writes
        for number, mask in self._changed.items():
            page = self._page(number)
            self._free(number, page, mask)
            writes[self._pages_key + keys.u64(number)] = page.encode()
        self._changed.clear()
        self._saved_to = self.state.top + 1
        while len(self._sparse) > _SPARSE_RECORDS:
            self._thin(next(iter(self._sparse)))
        if len(self._pages) > _CACHED_PAGES:
            self._pages.clear()
        writes[self._state_key] = msgpack.encode(self.state)

    def _page(self, number: int) -> Page:
        page = self._pages.get(number)
        if page is None:
            if len(self._pages) > _CACHED_PAGES and not (self._changed or self._open):
                self._pages.clear()
            is_new = number << PAGE_BITS >= self._saved_to
            stored = None if is_new else self._changes.get(self._pages_key + keys.u64(number))
            page = self._pages[number] = Page(stored)
        return page

    def _load(self, first: int) -> Record:
        key = self._records_key + keys.u64(max(first, 0))
        record = self._runtime.records.get(key)
        if record is None:
            stored = self._changes.get(key)
            if stored is None:
                raise StoreUnusable(f"the store is damaged: epoch {self.state.epoch} lacks record {first}")
            record = decode_record(stored)
            self._runtime.records.add(key, record)
        return record

    def _collect(self, record: Record) -> None:
        if self._open:
            if record.first % PAGE and self._open.absorb(record):
                return
            self._seal()
        self._open = record

    def _seal(self) -> None:
        record, self._open = self._open, None
        assert record
        number, bit = divmod(record.first, PAGE)
        self._changed[number] = self._changed.get(number, 0) | (((1 << record.count) - 1) << bit)
        self._page(number).starts |= 1 << bit
        key = self._records_key + keys.u64(record.first)
        self._changes.writes[key] = msgpack.encode(record)
        self._runtime.records.add(key, record)

    def _held(self, number: int, page: Page) -> int:
        held = page.held()
        if self.floor is not None:
            start = max(self.floor - number * PAGE, 0)
            stop = min(self.state.top + 1 - number * PAGE, PAGE)
            if start < stop:
                held |= (1 << stop) - (1 << start)
        return held

    def _free(self, number: int, page: Page, mask: int) -> None:
        """Delete those records that have a message in the mask, and no holder."""
        held, base = self._held(number, page), number * PAGE
        mask &= ~held
        while mask:
            start = page.start_of(lowest(mask))
            extent = page.extent(start)
            mask &= ~extent
            if not held & extent:
                page.starts ^= 1 << start
                record = self._load(base + start)
                self._sparse.pop(record.first, None)
                self._replace(record, None, gone_to=record.first + record.count)
            elif (
                4 * (held & extent).bit_count() <= min(extent.bit_length(), self.state.top + 1 - base) - start
            ):
                # Wait before rewriting it: a subscriber that acks in order is about to let go of the rest.
                self._sparse[base + start] = None
                self._thinning.ring_by(self._runtime.steady.now_ns() + SECOND_NS)

    def _thin_all(self) -> None:
        self.settle()
        for first in list(self._sparse):
            self._thin(first)
        self._changes.dirty[self] = None

    def _thin(self, first: int) -> None:
        """Rewrite a record without the messages that nobody holds, so that one does not pin the rest."""
        del self._sparse[first]
        record = self._load(first)
        if len(record.stored) < _THIN_FROM_BYTES:
            return
        number, start = divmod(first, PAGE)
        everything = (1 << record.count) - 1
        gone = members(everything & ~(self._held(number, self._page(number)) >> start), first)
        thin = record.without(gone)
        if 3 * len(thin.stored) <= 2 * len(record.stored):
            self._replace(record, thin, gone_to=gone[-1] + 1)

    def _replace(self, old: Record, new: Record | None, gone_to: int) -> None:
        key = self._records_key + keys.u64(old.first)
        self._runtime.records.forget(key)
        self._changes.writes[key] = msgpack.encode(new) if new else None
        self._changes.freed_bytes += len(old.stored)
        self.state.size_bytes -= len(old.stored) - (len(new.stored) if new else 0)
        self.state.whole_from = max(self.state.whole_from, gone_to)

    def _sweep_below_floor(self) -> Job:
        while not self._closed and (unswept := self.state.unswept):
            first, last = unswept
            starts = self._page(first).starts
            self.sweep(first, starts and (1 << PAGE) - (starts & -starts))  # all from the first record on
            self.state.unswept = (first + 1, last) if first < last else None
            if first >= last:
                return
            if not first % 4:
                yield


def _cut(first: int, body: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Part a batch's lines into records, each within one page: their range of indexes, and their bytes."""
    index = position = 0
    while position < len(body):
        stop = body.rfind(b"\n", position, position + RECORD_BYTES) + 1 or body.index(b"\n", position) + 1
        piece = body[position:stop]
        count = len(piece) - len(piece.replace(b"\n", b""))  # a quarter of the time that `count` takes
        room = PAGE - (first + index) % PAGE
        if count > room:
            count, piece = room, piece[: -len(piece.split(b"\n", room)[-1])]
        yield index, index + count, piece
        index += count
        position += len(piece)
