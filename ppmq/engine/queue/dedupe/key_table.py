"""A hash table in memory from a message's key to its position and priority, for one range of positions.

Each position has a node of 16 bytes, where a dict would take about 160 for a key. The key itself is not kept:
two hashes of it, 80 bits in all, stand for it. In a full table a new key is mistaken for another less than
once in 10**18 times.

The nodes of a slot form a chain from the newest to the oldest, and a key has at most one node in it. So the
oldest positions leave without any change to the chains, which just end sooner. A bitmap says which positions
still have their entry, so an ack needs no hashing either.
"""

import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby, repeat
from operator import add
from struct import pack

from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, mask_of, members, single
from ppmq.protocol.frames import Message

Place = tuple[int, int]  # This is a position and a priority.
Repeat = tuple[int, Message, Place]  # This is a message's offset, the message, and the place of its key.

HAS_WIDE_HASHES = sys.hash_info.width >= 64  # Narrower ones could not tell all keys apart.

_FIRST_SLOTS, _MOST_SLOTS = 64, 1 << 18  # Growing any further would take too long for one turn.
_MOST_NODES = 1 << 31  # A node's number must fit in four bytes.
_NONE = -1  # A chain ends at any negative index.
_TOGETHER_FROM = 4  # From this many keys on, hashing them together is quicker.
_LOW_HALF_WORD = 0 if sys.byteorder == "little" else 3


class KeyTable:
    def __init__(self) -> None:
        self.positions = range(0)
        self._reset()

    def _reset(self) -> None:
        self.count = 0
        self._live: dict[int, int] = {}  # By page, these positions have an entry.
        # The columns are indexed from the range's start. A head is its node's index plus this, so that the
        # heads need no change when the range moves, and 0 is none. A link is the distance to the next node.
        self._head_shift = 1
        self._last_linked = 0  # No later position is in a chain.
        self._hashes, self._links = array("q"), array("I")
        self._checks, self._priorities = array("H"), array("H")
        self._columns = self._hashes, self._links, self._checks, self._priorities
        self._heads = array("I", bytes(4 * _FIRST_SLOTS))

    def can_reach(self, position: int) -> bool:
        """Say whether `positions` may be extended this far. If not, they must first become empty."""
        return not self.positions or position - self.positions.start + self._head_shift < _MOST_NODES

    def cover(self, positions: range) -> None:
        """Move the range forward, past positions that have no entries. An empty range drops all entries."""
        if not positions or positions.start >= self.positions.stop:
            self._reset()
        elif passed := positions.start - self.positions.start:
            self._head_shift += passed
            for column in self._columns:
                del column[:passed]
        self.positions = positions
        if added := len(positions) - len(self._links):
            for column in self._columns:
                column.frombytes(bytes(added * column.itemsize))
            if len(self._heads) < min(len(positions) * 2 // 3, _MOST_SLOTS):
                self._grow()

    def get(self, key: str) -> Place | None:
        return self._place(self._find(hash(key), _check_of(key)))

    def add_all(self, offsets: Sequence[int], messages: Sequence[Message]) -> list[Repeat]:
        """Add each key that is new, and return the other messages. The offsets rise, within one page."""
        if len(offsets) < _TOGETHER_FROM or offsets[0] <= self._last_linked:
            return self._add_each(offsets, messages)
        start, page = self.positions.start, offsets[0] >> PAGE_BITS
        if isinstance(offsets, range):
            indexes: Sequence[int] = range(offsets.start - start, offsets.stop - start)
            added = (1 << len(offsets)) - 1 << offsets.start % PAGE
        else:
            indexes, added = [offset - start for offset in offsets], mask_of(offsets)
        digests, live = self._store_nodes(indexes, messages), self._live
        live[page] = live.get(page, 0) | added  # The repeats are taken out again below.
        heads, links, hashes, checks = self._heads, self._links, self._hashes, self._checks
        mask, shift, priorities, repeats = len(heads) - 1, self._head_shift, self._priorities, []
        for index, digest, message in zip(indexes, digests, messages, strict=True):
            other = head = heads[slot := digest & mask] - shift
            while other >= 0 and (hashes[other] != digest or checks[other] != checks[index]):
                other -= links[other]
            if other >= 0:
                if live.get((position := start + other) >> PAGE_BITS, 0) & BITS[position % PAGE]:
                    repeats.append((start + index, message, (position, priorities[other])))
                    continue
                self._unlink(other)
                head = heads[slot] - shift
            links[index], heads[slot] = index - head, index + shift
        self._last_linked = offsets[-1]
        self.count += len(offsets)
        self.remove_at(page, mask_of([offset for offset, _, _ in repeats]))
        return repeats

    def refill(self, places: dict[str, Place]) -> None:
        """Add keys that have no node, at positions after all that have one. This is quicker than `update`."""
        start, positions = self.positions.start, [position for position, _ in places.values()]
        hashes, checks, priorities = self._hashes, self._checks, self._priorities
        for key, (position, priority) in places.items():
            index = position - start
            hashes[index], checks[index], priorities[index] = hash(key), _check_of(key), priority
        positions.sort()
        self._link([position - start for position in positions])
        for page, inside in groupby(positions, PAGE.__rfloordiv__):
            self._live[page] = self.live_at(page) | mask_of(inside)
        self._last_linked = max([self._last_linked, *positions[-1:]])
        self.count += len(places)

    def update(self, places: dict[str, Place]) -> list[str]:
        """Give these keys an entry, in place of any that they have. Return the keys that had none."""
        absent = []
        for key, (position, priority) in places.items():
            old = self._find(digest := hash(key), check := _check_of(key))
            if not self._remove_entry(old):
                absent.append(key)
            self._add(digest, check, old, position, priority)
        return absent

    def remove(self, keys: Iterable[str]) -> list[str]:
        """Remove these keys, and return those that were not there."""
        if not self.count:
            return list(keys)
        return [key for key in keys if not self._remove_entry(self._find(hash(key), _check_of(key)))]

    def live_at(self, page: int) -> int:
        """Return the positions of this page that have an entry."""
        return self._live.get(page, 0)

    def remove_at(self, page: int, mask: int) -> int:
        """Remove the entries of these positions, and return the mask of those that had one."""
        live = self._live.get(page, 0)
        if removed := live & mask:
            self.count -= removed.bit_count()
            if removed == live:
                del self._live[page]
            else:
                self._live[page] = live ^ removed
        return removed

    def _find(self, digest: int, check: int) -> int:
        """Return the index of the key's node, whether that still has an entry or not."""
        index = self._heads[digest & len(self._heads) - 1] - self._head_shift
        while index >= 0 and (self._hashes[index] != digest or self._checks[index] != check):
            index -= self._links[index]
        return index

    def _place(self, index: int) -> Place | None:
        position = self.positions.start + index
        if index >= 0 and self._live.get(position >> PAGE_BITS, 0) & BITS[position % PAGE]:
            return position, self._priorities[index]
        return None

    def _remove_entry(self, index: int) -> bool:
        return index >= 0 and bool(self.remove_at(*single(self.positions.start + index)))

    def _store_nodes(self, indexes: Sequence[int], messages: Sequence[Message]) -> list[int]:
        """Fill in the nodes of these messages, but for their links. Return their first hashes."""
        keys, layout = [message.key for message in messages], f"{len(messages)}q"
        digests = list(map(hash, keys))
        checks = array("H", pack(layout, *map(hash, map(add, keys, repeat("\0")))))[_LOW_HALF_WORD::4]
        priorities = array("H", pack(f"{len(messages)}H", *[message.priority for message in messages]))
        if isinstance(indexes, range):
            span = slice(indexes.start, indexes.stop)
            self._hashes[span] = array("q", pack(layout, *digests))
            self._checks[span], self._priorities[span] = checks, priorities
        else:
            for index, *node in zip(indexes, digests, checks, priorities, strict=True):
                self._hashes[index], self._checks[index], self._priorities[index] = node
        return digests

    def _add_each(self, offsets: Sequence[int], messages: Sequence[Message]) -> list[Repeat]:
        repeats = []
        for offset, message in zip(offsets, messages, strict=True):
            digest, check = hash(message.key), _check_of(message.key or "")
            if place := self._place(old := self._find(digest, check)):
                repeats.append((offset, message, place))
            else:
                self._add(digest, check, old, offset, message.priority)
        return repeats

    def _add(self, digest: int, check: int, old: int, position: int, priority: int) -> None:
        """Give a key an entry. `old` is the index of the node that it has without one, if any."""
        if old >= 0:
            self._unlink(old)
        index, page = position - self.positions.start, position >> PAGE_BITS
        self._hashes[index], self._checks[index], self._priorities[index] = digest, check, priority
        self._links[index] = index - self._redirect(digest, index, index)
        self._live[page] = self._live.get(page, 0) | BITS[position % PAGE]
        if position > self._last_linked:
            self._last_linked = position
        self.count += 1

    def _unlink(self, index: int) -> None:
        self._redirect(self._hashes[index], index, index - self._links[index])

    def _redirect(self, digest: int, index: int, target: int) -> int:
        """Make the link that reaches or passes `index` lead to `target`, and return where it led."""
        slot, newer = digest & len(self._heads) - 1, _NONE
        reached = self._heads[slot] - self._head_shift
        while reached > index:
            newer, reached = reached, reached - self._links[reached]
        if newer == _NONE:
            self._heads[slot] = target + self._head_shift
        else:
            self._links[newer] = newer - target
        return reached

    def _grow(self) -> None:
        """Make more slots, and link only the nodes that still have an entry."""
        slots = 8 * len(self._heads)
        while slots < min(len(self.positions), _MOST_SLOTS):
            slots *= 8
        self._heads = array("I", bytes(4 * slots))
        for page in sorted(self._live):
            self._link(members(self._live[page], (page << PAGE_BITS) - self.positions.start))

    def _link(self, indexes: Iterable[int]) -> None:
        """Put these nodes at the heads of their chains. They must be in order, and the newest."""
        heads, links, hashes, shift = self._heads, self._links, self._hashes, self._head_shift
        mask = len(heads) - 1
        for index in indexes:
            slot = hashes[index] & mask
            links[index], heads[slot] = index + shift - heads[slot], index + shift


def _check_of(key: str) -> int:
    return hash(key + "\0") & 0xFFFF
