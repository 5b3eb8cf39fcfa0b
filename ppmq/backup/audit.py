"""The checks of one store share an `Audit`. What grows with the store is kept on disk, in `scratch`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from heapq import merge
from itertools import groupby
from typing import TypeVar

from msgspec import DecodeError, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import TimerState
from ppmq.protocol.errors import quoted
from ppmq.storage.chunks import chunks
from ppmq.storage.interface import Pair, Reader
from ppmq.storage.scratch import Scratch

_T = TypeVar("_T")

MOST_FINDINGS = 100
_FINDINGS_A_PLACE = 5
_OWNERS = b"\0owner"  # In the scratch file, this and an id mark the id as owned.


class Unreadable(Exception):
    """What is left of this topic, queue or transaction cannot be checked."""


class Audit:
    def __init__(self, reader: Reader, scratch: Scratch, advance: Callable[[int], None]) -> None:
        self.reader = reader
        # This has the pairs that the store should have, and the checks' own under keys that start with \0.
        self.scratch = scratch
        self.findings: list[str] = []
        self.fault_count = 0  # This also counts the faults that are not listed.
        self.last_id = 0
        self._advance = advance
        self._place, self._faults_here = "the store", 0

    @contextmanager
    def within(self, place: str) -> Iterator[None]:
        outer, self._place, self._faults_here = (self._place, self._faults_here), place, 0
        try:
            yield
        except Unreadable as error:
            self.check(False, str(error))
        finally:
            self._place, self._faults_here = outer

    def check(self, holds: object, fault: str) -> bool:
        if not holds:
            self.fault_count += 1
            self._faults_here += 1
            if self._faults_here <= _FINDINGS_A_PLACE and len(self.findings) < MOST_FINDINGS:
                self.findings.append(f"{self._place}: {fault}")
        return bool(holds)

    def count(self, what: str, counted: int, found: int) -> None:
        self.check(counted == found, f"it counts {counted} {what}, but has {found}")

    def own(self, owner_id: int) -> None:
        self.check(owner_id <= self.last_id, f"id {owner_id} is past the last one, and would be given again")
        self.check(not self.is_owned(owner_id), f"id {owner_id} was given twice")
        self.expect(_OWNERS + keys.u64(owner_id))

    def is_owned(self, owner_id: int) -> bool:
        return self.scratch.get(_OWNERS + keys.u64(owner_id)) is not None

    def load(self, key: bytes, kind: type[_T], what: str, default: _T | None = None) -> _T:
        stored = self.reader.get(key)
        if stored is not None:
            return decoded(stored, kind, what)
        if default is None:
            raise Unreadable(f"{what} is missing")
        return default

    def items(self, prefix: bytes) -> Iterator[Pair]:
        """Yield every pair with this prefix, which is cut from the keys."""
        for page in chunks(self.reader, prefix, keys.end(prefix)):
            self._advance(sum(len(key) + len(value) for key, value in page))
            yield from ((key[len(prefix) :], value) for key, value in page)

    def expect(self, key: bytes, value: bytes = b"") -> None:
        self.scratch.add([(key, value)])

    def compare(self, prefix: bytes, what: str, name: Callable[[bytes], str]) -> int:
        """Compare a range of keys with what the checks expected there, and return how many pairs it has."""
        wanted = (
            (key[len(prefix) :], 0, value) for key, value in self.scratch.items(prefix, keys.end(prefix))
        )
        stored, count = ((key, 1, value) for key, value in self.items(prefix)), 0
        for key, group in groupby(merge(wanted, stored), key=lambda row: row[0]):
            sides = {side: value for _, side, value in group}
            count += 1 in sides
            if sides.get(0) != sides.get(1):
                fault = "is missing" if 1 not in sides else "is wrong" if 0 in sides else "belongs to nothing"
                self.check(False, f"{what} {name(key)} {fault}")
        return count

    def timers(self, prefix: bytes, state: TimerState, name: Callable[[bytes], str]) -> None:
        self.count("timers", state.count, self.compare(prefix, "the timer of", lambda key: name(key[8:])))
        passed = state.count and self.reader.chunk(prefix, prefix + state.first)
        self.check(not passed, "a timer lies before the first that it knows of, and would never fire")


def decoded(stored: bytes, kind: type[_T], what: str) -> _T:
    try:
        return msgpack.decode(stored, type=kind)
    except (DecodeError, UnicodeDecodeError):
        raise Unreadable(f"{what} cannot be decoded") from None


def named(name: bytes) -> str:
    return quoted(name.decode(errors="replace"))
