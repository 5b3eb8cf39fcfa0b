"""What a pipeline's checkpoint says of each batch. It is all that a replay needs to give the same rows."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ppmq.spark.checkpoint import Checkpoint


class Range(Struct, frozen=True):
    """A batch has the messages of `epoch` past `after`, up to `offset`."""

    epoch: str
    after: int
    offset: int

    @property
    def end(self) -> tuple[str, int]:
        return self.epoch, self.offset


class BatchOffset(Struct, omit_defaults=True):
    topics: dict[str, Range]
    tick_us: int | None = None  # The batch has a row of this event time, to move the watermark.
    tables: dict[str, str] = {}  # The values name the snapshots of the lookup tables.


def decode_offset(stored: str | dict[str, Any], sources: Sequence[str]) -> BatchOffset:
    """An older checkpoint has the range of its one topic alone."""
    fields = msgspec.json.decode(stored) if isinstance(stored, str) else stored
    return msgspec.convert(fields if "topics" in fields else {"topics": {sources[0]: fields}}, BatchOffset)


def stored_offset(checkpoint: Checkpoint, batch: int, sources: Sequence[str]) -> BatchOffset:
    return decode_offset(checkpoint.source_ends(batch)[0], sources)
