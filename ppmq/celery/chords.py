"""The parts of a chord that have returned. Each is a value under its task's id, so a repeat counts once."""

from msgspec import convert

from ppmq.celery.results import Results
from ppmq.celery.routes import level
from ppmq.celery.values import value
from ppmq.client.core.channel import Reply
from ppmq.client.messages import Fields, payload_of

# A part must outlast the slowest of the others. All are cleared when the chord ends.
_LEAST_TTL_SECONDS = 30 * 86_400


class Chord:
    def __init__(self, results: Results, name: str, ttl_seconds: float | None) -> None:
        self._results = results
        self._sizes, self._parts, self._added = (
            f"chords/{name}/{each}" for each in ("sizes", "parts", "added")
        )
        self._ttl_seconds = ttl_seconds and max(ttl_seconds, _LEAST_TTL_SECONDS)
        self._stored: list[Fields] = []
        self.run = ""  # Once the chord is complete, this tells this run of it from another with the same ids.

    def set_size(self, size: int) -> None:
        """Celery calls this before it sends the header's last task, and again for each group within it.

        Those groups give their own sizes under the chord's id, so the largest counts.
        """
        self._results.write([value(f"{self._sizes}/{size}", str(size), self._ttl_seconds)])

    def add(self, task_id: str) -> None:
        self._results.write([value(f"{self._added}/{level(task_id)}", "1", self._ttl_seconds)])

    def complete(self, task_id: str, outcome: str | bytes) -> list[str | bytes] | None:
        """Store a part's outcome. If no part is missing then, return the outcomes of all."""
        part = value(f"{self._parts}/{level(task_id)}", outcome, self._ttl_seconds)
        returned, added, listed = self._results.call_all(
            [
                {"messages": [part], **_count(self._parts)},
                _count(self._added),
                {"command": "RETAINED", "route": f"{self._sizes}/+"},
            ]
        )
        sizes = convert(listed["messages"], list[Fields])
        size = max(sizes, key=lambda each: int(each.payload), default=None)
        if size is None or returned["count"] != int(size.payload) + added["count"]:
            return None
        parts = self._results.read_below(self._parts)
        if len(parts) < returned["count"]:
            return None  # A second delivery of one of its tasks has ended the chord, and is clearing it.
        self._stored, self.run = [*sizes, *parts], f"{self._sizes}/{size.offset}"
        return [payload_of(each) for each in parts]

    def clear(self) -> None:
        """The sizes go first, so that no repeat of a part finds the rest complete."""
        stored = (*self._stored, *self._results.read_below(self._added))
        self._results.write([value(each.route_key or "", "") for each in stored])


def _count(parent: str) -> Reply:
    return {"command": "RETAINED", "route": f"{parent}/+", "limit": 0}
