"""What the parts of a salvage share: the pairs that were found, those that are kept, and the report."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.durable_timers import TimerState
from ppmq.storage.chunks import END
from ppmq.storage.interface import Pair
from ppmq.storage.recovered import RecoveredPairs
from ppmq.storage.scratch import Scratch

_T = TypeVar("_T")

_MOST_NOTES = 100
_AS_FOUND, _NEW = b"f", b"n"  # In the scratch file, each kept value begins with one of these.


class Report(Struct):
    topics: int = 0
    messages: int = 0  # This many were saved.
    lost: Counter[str] = {}  # type: ignore[assignment]
    requeued: Counter[str] = {}  # type: ignore[assignment]
    damage: list[str] = []
    notes: list[str] = []


class Rebuild:
    def __init__(self, found: RecoveredPairs) -> None:
        self.found = found
        self.report = Report(lost=Counter(), requeued=Counter(), damage=found.damage)
        self.scratch = Scratch()  # The parts keep here whatever grows with the store.
        self._kept = Scratch()
        self.last_id = self.load(keys.LAST_ID, int) or 0

    def close(self) -> None:
        self.scratch.close()
        self._kept.close()

    def note(self, text: str) -> None:
        if len(self.report.notes) < _MOST_NOTES:
            self.report.notes.append(text)

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    # These methods read what was found.

    def load(self, key: bytes, kind: type[_T]) -> _T | None:
        return decoded(self.found.get(key), kind)

    def items(self, prefix: bytes) -> Iterator[Pair]:
        """Yield every pair with this prefix, which is cut from the keys."""
        return ((key[len(prefix) :], value) for key, value in self.found.items(prefix, keys.end(prefix)))

    def values(self, prefix: bytes, kind: type[_T]) -> Iterator[tuple[bytes, _T]]:
        """Yield those of the items that can be decoded."""
        pairs = ((name, decoded(stored, kind)) for name, stored in self.items(prefix))
        return ((name, value) for name, value in pairs if value is not None)

    def unverified(self, prefix: bytes, kind: type[_T]) -> Iterator[tuple[bytes, _T]]:
        """Yield what damaged bytes seem to say of the keys of which nothing sound is known."""
        for key, stored in self.found.unverified.items(prefix, keys.end(prefix)):
            if self.found.version(key) is None and (value := decoded(stored, kind)) is not None:
                yield key[len(prefix) :], value

    # These methods make the backup. A key keeps the first value that it is given.

    def keep(self, key: bytes) -> None:
        """Keep a pair as it was found, if it was."""
        self._kept.add([(key, _AS_FOUND)])

    def put(self, key: bytes, value: Any) -> None:
        self.put_raw(key, msgpack.encode(value))

    def put_raw(self, key: bytes, value: bytes = b"") -> None:
        self._kept.add([(key, _NEW + value)])

    def has(self, key: bytes) -> bool:
        return self._kept.get(key) is not None

    def add_timer(self, prefix: bytes, timers: TimerState, at_ns: int, name: bytes) -> None:
        entry = keys.u64(at_ns) + name
        self.put_raw(prefix + entry)
        timers.first = min(timers.first, entry) if timers.count else entry
        timers.count += 1

    def pairs(self) -> Iterator[Pair]:
        for key, marked in self._kept.items(b"", END):
            if (value := self.found.get(key) if marked == _AS_FOUND else marked[1:]) is not None:
                yield key, value


def decoded(stored: bytes | None, kind: type[_T]) -> _T | None:
    try:
        return None if stored is None else msgpack.decode(stored, type=kind)
    except (DecodeError, UnicodeDecodeError):
        return None
