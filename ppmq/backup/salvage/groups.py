"""Chains the saved messages of a queue's groups anew, so that a lost head or link stops no group."""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise

from msgspec import msgpack

from ppmq.backup.salvage.rebuild import Rebuild
from ppmq.engine.core import keys
from ppmq.engine.queue.groups import PAIR, Link
from ppmq.engine.queue.reference import DELAYED, Reference, fresh_lane


class GroupRebuild:
    """A group follows its stored links from its head. Messages that they miss follow in publish order."""

    def __init__(self, rebuild: Rebuild, prefix: bytes) -> None:
        self._rebuild, self._prefix = rebuild, prefix
        # These are prefixes of keys in the scratch file.
        self._members, self._chained = b"members" + prefix, b"chained" + prefix

    def add(self, reference: Reference, group: bytes) -> None:
        self._rebuild.scratch.add(
            [(self._name(group) + keys.u64(reference.position), msgpack.encode(reference))]
        )

    def finish(self) -> Iterator[Reference]:
        """Write the chains, and yield each message as the head or follower that it now is."""
        names = (key[:-8] for key, _ in self._rebuild.scratch.items(self._members, keys.end(self._members)))
        for name, _ in groupby(names):
            group, previous = name[len(self._members) + 1 :], 0
            for reference, following in pairwise(chain(self._in_order(name), [None])):
                assert reference
                link = Link(previous, following.position if following else 0, group)
                self._rebuild.put_raw(self._prefix + keys.LINKS + keys.u64(reference.position), link.encode())
                if not following:
                    self._rebuild.put_raw(
                        self._prefix + keys.TAILS + group, PAIR.pack(reference.position, previous)
                    )
                if previous:
                    reference.behind, reference.lane, reference.attempts = True, DELAYED, 0
                elif reference.behind:
                    reference.behind = False
                    reference.lane = DELAYED if reference.due_ns else fresh_lane(reference.priority)
                previous = reference.position
                yield reference

    def _name(self, group: bytes) -> bytes:
        return self._members + bytes([len(group)]) + group

    def _in_order(self, name: bytes) -> Iterator[Reference]:
        scratch = self._rebuild.scratch

        def by_position() -> Iterator[Reference]:
            return (
                msgpack.decode(stored, type=Reference) for _, stored in scratch.items(name, keys.end(name))
            )

        def is_new(position: int) -> bool:
            return scratch.get(self._chained + keys.u64(position)) is None

        position = next((each.position for each in by_position() if not each.behind), 0)
        while position and is_new(position):
            scratch.add([(self._chained + keys.u64(position), b"")])
            if stored := scratch.get(name + keys.u64(position)):
                yield msgpack.decode(stored, type=Reference)
            link = self._rebuild.found.get(self._prefix + keys.LINKS + keys.u64(position)) or b""
            position = Link.decode(link).next if len(link) > PAIR.size else 0
        yield from (each for each in by_position() if is_new(each.position))
