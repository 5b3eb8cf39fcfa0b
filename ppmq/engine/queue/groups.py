"""A queue's groups: the messages that share an OrderKey go one at a time, in the order in which they joined.

A group is a chain of links on disk, from its head to its tail. Only the head can be ready. Its followers lie
in the delayed lane, and an ack reads one link to find the next, so memory holds nothing for a group.
"""

from collections import defaultdict
from collections.abc import Generator, Sequence
from hashlib import blake2b
from struct import Struct as Packing

from msgspec import Struct

from ppmq.engine.core import effort, keys
from ppmq.engine.core.bitmaps import BITS, PAGE, PAGE_BITS, members, single
from ppmq.engine.core.context import SLICE, Context
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.engine.queue.reference import DELAYED, GROUPED, SUPERSEDED, Reference, fresh_lane
from ppmq.protocol.frames import Message

PAIR = Packing(
    ">QQ"
)  # A link begins with its two neighbours, and a tail entry is a position and the previous.

_LITERAL_BYTES = 32  # A longer order key is stored as its digest, which is longer than this too.
_KEPT_HINTS = 10_000


def group_id(order_key: str | None) -> bytes:
    """Return what the store calls the group with this order key, or nothing for a message without one."""
    literal = (order_key or "").encode()
    return (
        literal if len(literal) <= _LITERAL_BYTES else blake2b(literal, digest_size=20).hexdigest().encode()
    )


class Link(Struct, gc=False):
    """A message's place in its group. The numbers are positions, and 0 is none."""

    previous: int  # A head's is out of date, because it is not rewritten when the one before it ends.
    next: int
    group: bytes

    @classmethod
    def decode(cls, stored: bytes) -> "Link":
        previous, following = PAIR.unpack_from(stored)
        return cls(previous, following, stored[PAIR.size :])

    def encode(self) -> bytes:
        return PAIR.pack(self.previous, self.next) + self.group


class Groups:
    def __init__(self, context: Context, queue_id: int, store: QueueStore) -> None:
        self._context, self._writes, self._store = context, context.writes, store
        self._links, self._tails = keys.owned(queue_id) + keys.LINKS, keys.owned(queue_id) + keys.TAILS
        # By key, these heads were replaced in flight. Each holds its group until it is settled.
        self.superseded: dict[str, int] = {}
        self.promotions = 0  # This many times, followers have become heads.
        store.on_exit = self._leave

    # These methods only read.

    def exist(self) -> bool:
        return self._store.count(GROUPED) > 0

    def mask(self, page: int) -> int:
        """Return the positions of this page that are in a group."""
        lane = self._store.lanes.get(GROUPED)
        return lane.page(page) if lane else 0

    def group_at(self, position: int) -> bytes:
        page, bit = single(position)
        return self._link(position).group if self.mask(page) & bit else b""

    def groups_of(self, page: int, mask: int) -> dict[int, bytes]:
        """Return, by position, the group of each of these messages that is in one."""
        positions = members(mask & self.mask(page), page << PAGE_BITS)
        self._writes.prefetch(self._links + keys.u64(position) for position in positions)
        return {position: self._link(position).group for position in positions}

    def find_head(self, position: int) -> Generator[None, None, tuple[int, int]]:
        """Return the position of a follower's head, and how many messages are before the follower.

        It walks the chain in slices, and gives the position 0 if the follower has ceased to be one.
        """
        at, steps = position, 0
        while self._is_follower(at):
            at, steps = self._link(at).previous, steps + 1
            if not steps % (4 * SLICE):
                yield
                if self._store.closed or not self._is_follower(position):
                    return 0, 0
                if not self._is_follower(at):
                    at, steps = (at, steps) if self._is_linked(at) else (position, 0)
        return at if steps else 0, steps

    # Messages join their groups by these methods, before they enter a lane.

    def join(self, reference: Reference, group: bytes) -> None:
        """Put a message at the back of a group, and make the reference a follower's if it is one."""
        if self._append([reference.position], [group]):
            reference.behind, reference.lane = True, DELAYED

    def join_all(self, offsets: Sequence[int], messages: Sequence[Message]) -> int:
        """Put new messages of one page at the back of their groups. Return the mask of the followers."""
        positions = [offset for offset, message in zip(offsets, messages, strict=True) if message.order_key]
        groups = [group_id(message.order_key) for message in messages if message.order_key]
        return self._append(positions, groups) if groups else 0

    def seek(self, group: bytes, position: int, hints: dict[bytes, int]) -> bool:
        """Look for the place of an older message in a group, and say whether one slice has found it.

        `hints` keeps for each group where the search has got to, which `insert` and the next call use.
        """
        at = hints.pop(group, 0)
        if not self._is_linked(at):
            if not (tail := self._writes.get(self._tails + group)):
                return True
            at = PAIR.unpack(tail)[0]
        if len(hints) >= _KEPT_HINTS:
            hints.clear()
        for _ in range(SLICE):
            hints[group], link = at, self._link(at)
            self._context.effort += effort.KEYED_MESSAGE
            if at > position and self._is_follower(at):
                at = link.previous
            elif 0 < link.next < position:
                at = link.next
            else:
                return True
        return False

    def insert(self, reference: Reference, group: bytes, hints: dict[bytes, int]) -> None:
        """Put a message where `seek` has just found its place. It passes no head that was ever sent."""
        store, position = self._store, reference.position
        if not (at := hints.get(group)):
            self.join(reference, group)
            return
        link, found, (page, bit) = self._link(at), store.at(at), single(at)
        if found and at > position and not found.attempts and store.lanes[found.lane].waiting(page) & bit:
            store.move(found, behind=True, lane=DELAYED, throttled=False)
            self._connect(0, position, at, group)
        else:
            reference.behind, reference.lane = True, DELAYED
            self._connect(at, position, link.next, group)
        hints[group] = position

    # A head that a newer version replaces in flight keeps its link, though it has left the queue.

    def supersede(self, position: int, key: str) -> None:
        self._store.move_plain(GROUPED, SUPERSEDED, *single(position))
        self.superseded[key] = position

    def settled(self, message_keys: list[str]) -> None:
        """The messages with these keys have left flight."""
        for key in message_keys:
            if position := self.superseded.pop(key, 0):
                self._end_superseded(position)

    def end_unkept(self) -> None:
        """A restart has settled the superseded heads, but for those that their consumers may reclaim."""
        lane, kept, start = self._store.lanes.get(SUPERSEDED), set(self.superseded.values()), 0
        while lane and (found := lane.next_from(start)):
            page, mask = found
            for position in members(mask, page << PAGE_BITS):
                if position not in kept:
                    self._end_superseded(position)
            start = (page + 1) << PAGE_BITS

    def _end_superseded(self, position: int) -> None:
        self._store.lanes[SUPERSEDED].remove(*single(position))
        self._store.mark_dirty()
        self._advance([position])

    def _link(self, position: int) -> Link:
        return Link.decode(self._writes.get(self._links + keys.u64(position)) or b"")

    def _is_linked(self, position: int) -> bool:
        page, bit = single(position)
        return bool(self.mask(page) & bit) or position in self.superseded.values()

    def _is_follower(self, position: int) -> bool:
        reference = self._store.at(position, 0)
        return bool(reference and reference.behind)

    def _append(self, positions: list[int], groups: list[bytes]) -> int:
        """Link positions of one page behind their groups' tails. Return the mask of those that follow one."""
        links, get, pack, u64 = self._links, self._writes.get, PAIR.pack, keys.u64
        tail_keys = [self._tails + group for group in groups]
        self._writes.prefetch(tail_keys)
        written: dict[bytes, bytes] = {}
        joined = followers = 0
        for position, group, tail_key in zip(positions, groups, tail_keys, strict=True):
            tail = 0
            if stored := written.get(tail_key) or get(tail_key):
                tail, previous = PAIR.unpack(stored)
                written[links + u64(tail)] = pack(previous, position) + group
                followers |= BITS[position % PAGE]
            written[links + u64(position)] = pack(tail, 0) + group
            written[tail_key] = pack(position, tail)
            joined |= BITS[position % PAGE]
        self._writes.update(written)
        self._store.lane(GROUPED).add(positions[0] >> PAGE_BITS, joined)
        return followers

    def _connect(self, previous: int, position: int, following: int, group: bytes) -> None:
        self._point(previous, position, following, position)
        self._put(position, Link(previous, following, group))
        self._store.lane(GROUPED).add(*single(position))

    def _point(self, first: int, its_next: int, second: int, its_previous: int) -> None:
        """Give two links new neighbours. Either may be 0, for none."""
        if first:
            link = self._link(first)
            self._put(first, Link(link.previous, its_next, link.group))
        if second:
            link = self._link(second)
            self._put(second, Link(its_previous, link.next, link.group))

    def _put(self, position: int, link: Link) -> None:
        self._writes.put(self._links + keys.u64(position), link.encode())
        if not link.next:
            self._writes.put(self._tails + link.group, PAIR.pack(position, link.previous))

    def _leave(self, page: int, mask: int, behind: bool) -> None:
        """These messages have ended or are dead. They are all followers, or else none is."""
        if not (mask := mask & self.mask(page)):
            return
        self._store.lanes[GROUPED].remove(page, mask)
        positions = members(mask, page << PAGE_BITS)
        if not behind:
            self._advance(positions)
            return
        self._context.effort += effort.GROUPED_MESSAGE * len(positions)
        self._writes.prefetch(self._links + keys.u64(position) for position in positions)
        for position in positions:
            link = self._link(position)
            self._point(link.previous, link.next, link.next, link.previous)
            self._writes.delete(self._links + keys.u64(position))

    def _advance(self, heads: Sequence[int]) -> None:
        """Unlink these heads, and let the next message of each group take over."""
        prefix, unpack, u64 = self._links, PAIR.unpack_from, keys.u64
        ended = [prefix + u64(position) for position in heads]
        masks: dict[int, int] = defaultdict(int)  # By page, these are the new heads.
        links: list[bytes] = self._writes.get_many(ended)  # type: ignore[assignment]
        for link in links:
            if following := unpack(link)[1]:
                masks[following >> PAGE_BITS] |= BITS[following % PAGE]
            else:
                ended.append(self._tails + link[PAIR.size :])
        self._writes.update(dict.fromkeys(ended))
        self._context.effort += effort.KEYED_MESSAGE * (len(heads) + len(masks))
        for page, mask in masks.items():
            self._promote(page, mask)
        if masks:
            self.promotions += 1
            self._store.owner.wake()

    def _promote(self, page: int, mask: int) -> None:
        """Each new head waits for its lane's next round, so that groups take turns."""
        store, last = self._store, self._store.log.state.last_offset
        if stored := mask & store.with_metadata.page(page):
            self._context.effort += effort.TIMED_MESSAGE * stored.bit_count()
            for reference in list(store.metadata_of(members(stored, page << PAGE_BITS))):
                lane = DELAYED if reference.due_ns else fresh_lane(reference.priority)
                if lane != DELAYED:
                    store.lane(lane).defer(*single(reference.position), last)
                store.move(reference, behind=False, lane=lane)
        if plain := mask ^ stored:
            store.lane(fresh_lane(0)).defer(page, plain, last)
            store.move_plain(DELAYED, fresh_lane(0), page, plain)
