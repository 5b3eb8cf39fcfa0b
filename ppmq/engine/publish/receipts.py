"""Receipts, by which a client that resends a frame has it stored once.

A receipt is one key without a timer. A sweep now and then deletes those that have expired, and builds a Bloom
filter of the rest, so that a new receipt seldom needs a read.
"""

from collections.abc import Sequence
from mmap import MAP_PRIVATE, mmap

from msgspec import Struct, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.context import SLICE, Context, SlicedWork
from ppmq.engine.core.scheduler import Timer
from ppmq.engine.core.ttl_store import GRACE_NS
from ppmq.engine.topics.topic import Topic

_SLOT_MASK = (1 << 19) - 1
_MARKS = [1 << top % 8 | 1 << top // 8 % 8 for top in range(256)]  # The hash's top byte picks two bits.
_SWEEP_KEYS = 2 * SLICE
# Sweeps are this far apart for each receipt, so they take a small share of time.
_PAUSE_NS_A_RECEIPT = 20_000
_NEVER_NS = 1 << 63

Runs = Sequence[tuple[int, int]]  # Each run of offsets is its first one and its count.


class StoredReceipt(Struct, array_like=True, gc=False):
    expires_ns: int
    runs: Runs  # These are the offsets that its frame got.


_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(StoredReceipt).decode


def receipt_key(topic: Topic, user: str, receipt: str) -> bytes:
    return topic.receipt_prefix + f"{user}\0{receipt}".encode()


class Receipts:
    def __init__(self, context: Context) -> None:
        self._context, self._writes, self._now_ns = context, context.writes, context.wall.now_ns
        # Clients that waited out a long stop must still find their receipts.
        self._kept_until_ns = self._now_ns() + GRACE_NS
        self._timer = Timer(context.wall, self._start_sweep)
        self._next_expiry_ns = _NEVER_NS
        self._next_sweep_ns = 0  # No sweep begins before this time.
        self._filter = _new_filter()
        self._next_filter: mmap | None = None  # The running sweep builds this one.
        self._filter_has_all = True
        if self._writes.scan(keys.RECEIPTS, keys.end(keys.RECEIPTS), 1):
            self._filter_has_all = False
            self._start_sweep()

    def offsets(self, key: bytes) -> Sequence[int] | None:
        """Return the offsets that the frame with this receipt got, if it was stored."""
        if not (stored := self.find_or_expect(key)):
            return None
        return [offset for first, count in _decode(stored).runs for offset in range(first, first + count)]

    def find_or_expect(self, key: bytes) -> bytes | None:
        """Return what is stored for a receipt. If it is new, add it to the filter, ready for `remember`."""
        number = hash(key)
        bits, marks = self._filter[slot := number & _SLOT_MASK], _MARKS[number >> 56]
        self._filter[slot] = bits | marks
        if bits & marks != marks and self._filter_has_all:
            return None
        return self._writes.ahead.get(key) or self._writes.get(key)

    def remember(self, key: bytes, runs: Runs, ttl_ns: int) -> None:
        """Store a receipt. `offsets` or `find_or_expect` must have been called for it in this turn."""
        expires_ns = self._now_ns() + (ttl_ns if ttl_ns > GRACE_NS else GRACE_NS)
        self._writes.ahead[key] = _encode((expires_ns, runs))
        if self._next_filter is not None:
            _mark(self._next_filter, key)
        if expires_ns < self._next_expiry_ns:
            self._expect_expiry(expires_ns)

    def _expect_expiry(self, expires_ns: int) -> None:
        self._next_expiry_ns = expires_ns
        if self._next_filter is None:
            self._timer.fire_by(max(expires_ns, self._next_sweep_ns))

    def _start_sweep(self) -> None:
        self._next_filter, self._next_expiry_ns = _new_filter(), _NEVER_NS
        self._context.background.append(self._sweep(self._next_filter))

    def _sweep(self, kept: mmap) -> SlicedWork:
        start, stop, count = keys.RECEIPTS, keys.end(keys.RECEIPTS), 0
        while True:
            pairs, now_ns, expired = self._writes.scan(start, stop, _SWEEP_KEYS), self._now_ns(), []
            for key, stored in pairs:
                if (expires_ns := max(_decode(stored).expires_ns, self._kept_until_ns)) <= now_ns:
                    expired.append(key)
                else:
                    _mark(kept, key)
                    self._next_expiry_ns = min(self._next_expiry_ns, expires_ns)
            if expired:
                self._writes.update(dict.fromkeys(expired))
            count += len(pairs) - len(expired)
            if len(pairs) < _SWEEP_KEYS:
                break
            start = pairs[-1][0] + b"\0"
            yield
        self._filter, self._next_filter, self._filter_has_all = kept, None, True
        self._next_sweep_ns = now_ns + max(GRACE_NS, count * _PAUSE_NS_A_RECEIPT)
        if self._next_expiry_ns < _NEVER_NS:
            self._expect_expiry(self._next_expiry_ns)


def _mark(bloom_filter: mmap, key: bytes) -> None:
    bloom_filter[hash(key) & _SLOT_MASK] |= _MARKS[hash(key) >> 56]


def _new_filter() -> mmap:
    """Make a Bloom filter in which a key sets two bits of one byte. It takes memory only as it is written."""
    return mmap(-1, _SLOT_MASK + 1, MAP_PRIVATE)
