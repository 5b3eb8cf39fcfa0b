"""What a pipeline reports of itself with REPORT."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

REPORT_EVERY_S = 5  # A running pipeline reports at least this often.
COUNTS = ("read", "written", "malformed", "late", "failures")

State = Literal["starting", "running", "stopped", "failed"]
_Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]


class Health(Struct, frozen=True):
    """The counts are those of its present process."""

    state: State
    topics: Annotated[tuple[Annotated[str, Meta(max_length=1024)], ...], Meta(max_length=256)] = ()
    place: Annotated[str, Meta(max_length=64)] = ""  # This tells its host and checkpoint from any other.
    last_batch_ns: _Int64 = 0
    error: Annotated[str, Meta(max_length=1000)] | None = None  # It may quote a payload of any of `topics`.
    error_ns: _Int64 = 0
    read: _Int64 = 0
    written: _Int64 = 0
    malformed: _Int64 = 0
    late: _Int64 = 0
    failures: _Int64 = 0


def pipelines_in(topics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each pipeline's health from the `topics` of STATS, with the `lag` of all its cursors there."""
    pipelines: dict[str, dict[str, Any]] = {}
    for topic in topics.values():
        for name, cursor in topic["cursors"].items():
            if "health" in cursor:
                pipelines.setdefault(name, cursor["health"] | {"lag": 0})["lag"] += cursor["lag"]
    return pipelines
