"""Messages that are published, but wait for a later turn to enter the sessions' queues.

They are stored with the commit that publishes them, and deleted with the one that routes them. The runs of a
step that has reached only some of its sessions are stored apart, and come before all others.
"""

from msgspec import msgpack

from ppmq.engine.core import keys
from ppmq.engine.core.write_batch import WriteBatch
from ppmq.engine.mqtt_sessions.routing_step import Run
from ppmq.engine.mqtt_sessions.session_log import SessionLog

_RUN_BYTES = 256 << 10  # A longer run is stored in parts, so that a turn need not read it all.
_PREFETCHED_RUNS = 32
_HASHES = 1 << 16

_decode_run = msgpack.Decoder(Run).decode


class Unrouted:
    def __init__(self, writes: WriteBatch, log: SessionLog) -> None:
        self._writes, self._log, self._state = writes, log, log.state
        # These are hashes of the waiting runs' topic names and publishers. If runs were waiting at the
        # daemon's start, theirs are unknown, and this is None until all are routed.
        self._hashes: set[int] | None = None if self else set()

    def __len__(self) -> int:
        """Count the runs that wait, and a step that is half done as one more."""
        return self._state.unrouted_to - self._state.unrouted_from + bool(self._state.routed_to)

    def precedes(self, name: str, source: str) -> bool:
        """Say whether a waiting message may have this topic name, or this client id or topic as source."""
        hashes = self._hashes
        return hashes is None or hash(name) % _HASHES in hashes or hash(source) % _HASHES in hashes

    def is_from(self, client_id: str) -> bool:
        """Say whether this client may have published a waiting message since the start."""
        return self._hashes is not None and hash(client_id) % _HASHES in self._hashes

    def append(self, run: Run) -> None:
        stored, count = msgpack.encode(run), len(run.messages)
        if len(stored) > _RUN_BYTES and count > 1:
            step = max(1, count * _RUN_BYTES // len(stored) // 2)
            for start in range(0, count, step):
                self.append(run.part(start, start + step))
            return
        self._writes.put(_key(self._state.unrouted_to), stored)
        self._writes.added_bytes += len(stored)
        self._state.unrouted_to += 1
        self._writes.mark_dirty(self._log)
        self._note(run)

    def begin_step(self, runs: list[Run], routed_to: str) -> None:
        """Store a step that has reached the sessions up to this client id."""
        stored = msgpack.encode(runs)
        self._writes.put(keys.UNROUTED, stored)
        self._writes.added_bytes += len(stored)
        self.advance_step(routed_to)
        for run in runs:
            self._note(run)

    def step(self) -> tuple[list[Run], str]:
        """Return the step that is half done, and the last client id that it has reached."""
        return msgpack.decode(self._writes.get(keys.UNROUTED) or b"", type=list[Run]), self._state.routed_to

    def has_step(self) -> bool:
        return bool(self._state.routed_to)

    def advance_step(self, routed_to: str) -> None:
        """An empty client id says that the step is done."""
        self._state.routed_to = routed_to
        self._writes.mark_dirty(self._log)
        if not routed_to:
            self._writes.delete(keys.UNROUTED)

    def forget_if_empty(self) -> None:
        if self._hashes != set() and not self:
            self._hashes = set()

    def prefetch(self) -> None:
        first = self._state.unrouted_from
        self._writes.prefetch(map(_key, range(first, first + min(_PREFETCHED_RUNS, len(self)))))

    def first(self) -> tuple[Run, int]:
        """Return the oldest run, and its size in bytes."""
        stored = self._writes.get(_key(self._state.unrouted_from)) or b""
        return _decode_run(stored), len(stored)

    def replace_first(self, rest: Run | None) -> None:
        """Keep only what is left of the oldest run."""
        self._writes.put(_key(self._state.unrouted_from), msgpack.encode(rest) if rest else None)
        if rest is None:
            self._state.unrouted_from += 1
            self._writes.mark_dirty(self._log)

    def _note(self, run: Run) -> None:
        if self._hashes is not None:
            self._hashes |= {hash(run.messages[0].name) % _HASHES, hash(run.publisher or run.topic) % _HASHES}


def _key(number: int) -> bytes:
    return keys.UNROUTED + keys.u64(number)
