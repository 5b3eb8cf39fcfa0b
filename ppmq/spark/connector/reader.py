"""Reads a topic's log by ranges of offsets, which any executor can fetch, and fetch again."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxRows,
    SupportsTriggerAvailableNow,
)

from ppmq.protocol.errors import Code, Error, Refused, quoted
from ppmq.spark.checkpoint import sync_location
from ppmq.spark.columns import Stored, to_source_batch
from ppmq.spark.link import Extent, Link

_FEWEST_TASK_MESSAGES = 10_000  # Below this, starting a task costs more than it saves.
_MOST_TASK_MESSAGES = 1_000_000

# A stream's offset in its checkpoint: the batch is the messages of `epoch` past `after`, up to `offset`.
# It names its own start because Spark does not keep the initial offset, but asks anew to replay batch 0.
StreamOffset = dict[str, Any]


@dataclass(frozen=True)
class ReadSpec:
    """What to read, and how to make rows of it."""

    link: Link
    topic: str
    to_batch: Callable[[str, list[Stored]], pa.RecordBatch] = to_source_batch
    cursor: str | None = None
    start: int | Literal["earliest", "latest"] | None = None  # the first offset. None: from the cursor
    end: int | None = None  # of a batch read: the first offset that is left out
    epoch: str | None = None  # the one that `start` belongs to, if that is known
    batch_messages: int | None = None
    min_partitions: int | None = None
    fail_on_loss: bool = True
    checkpoint_location: str | None = None


@dataclass
class Span(InputPartition):
    epoch: str
    after: int
    last: int


class _LogReader:
    def __init__(self, spec: ReadSpec) -> None:
        self._spec = spec
        self._link = spec.link

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        if not isinstance(partition, Span):  # Spark makes one up for a read without partitions.
            return
        after = partition.after
        with self._link:
            while after < partition.last:
                try:
                    page = self._link.read(self._spec.topic, partition.epoch, after, partition.last - after)
                except Refused as refusal:
                    if refusal.code != Code.POSITION_LOST:
                        raise
                    epoch, resumed = self._resume(partition.epoch, after, self._extent())
                    if epoch != partition.epoch:
                        return
                    if resumed <= after:
                        raise
                    after = resumed
                else:
                    if page.last == after:
                        raise self._set_back(after, partition.last)
                    if page.messages:
                        yield self._spec.to_batch(self._spec.topic, page.messages)
                    after = page.last

    def _extent(self) -> Extent:
        return self._link.extent(self._spec.topic)

    def _origin(self) -> tuple[str, int]:
        """Return the epoch, and the offset after which a new reader starts."""
        spec = self._spec
        if spec.cursor:
            held = self._link.cursor(spec.topic, spec.cursor)
            if spec.start is None:
                return held
        extent = self._extent()
        if isinstance(spec.start, int):
            return spec.epoch or extent.epoch, spec.start - 1
        return extent.epoch, extent.offset if spec.start == "latest" else extent.first - 1

    def _resume(self, epoch: str, after: int, extent: Extent) -> tuple[str, int]:
        """Return where to go on from: the same place, or past a loss if that is allowed."""
        if epoch != extent.epoch:
            loss = f"its log was replaced (epoch {epoch} is now {extent.epoch})"
        elif after < extent.first - 1:
            loss = f"offsets {after + 1} to {extent.first - 1} are gone"
        elif after > extent.offset:
            raise self._set_back(extent.offset, after)
        else:
            return epoch, after
        loss = f"topic {quoted(self._spec.topic)} lost messages before they were read: {loss}"
        if self._spec.fail_on_loss:
            raise Refused(
                Code.POSITION_LOST,
                f"{loss}. To go on without them, use --skip-lost, or in PySpark failOnDataLoss=false",
            )
        print(f"ppmq: {loss}", file=sys.stderr)
        return extent.epoch, extent.first - 1

    def _set_back(self, top: int, wanted: int) -> Error:
        return Error(
            f"topic {quoted(self._spec.topic)} ends at offset {top}, before {wanted}: "
            "the starting offset is too high, or the daemon's data is older than the checkpoint"
        )

    def _split(self, epoch: str, after: int, last: int) -> list[InputPartition]:
        count = last - after
        if count <= 0:
            return []
        tasks = self._spec.min_partitions or min(count // _FEWEST_TASK_MESSAGES, os.cpu_count() or 1)
        tasks = min(count, max(tasks, -(-count // _MOST_TASK_MESSAGES)))
        bounds = (after + count * task // tasks for task in range(tasks + 1))
        return [Span(epoch, low, high) for low, high in pairwise(bounds)]


class BatchReader(_LogReader, DataSourceReader):
    def partitions(self) -> list[InputPartition]:
        with self._link:
            origin = self._origin()
            extent = self._extent()
        epoch, after = self._resume(*origin, extent)
        end = self._spec.end
        return self._split(epoch, after, extent.offset if end is None else min(end - 1, extent.offset))


class StreamReader(_LogReader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, spec: ReadSpec) -> None:
        super().__init__(spec)
        self._available: Extent | None = None
        self._reported: StreamOffset | None = None
        self._released: StreamOffset | None = None

    def initialOffset(self) -> StreamOffset:
        epoch, after = self._origin()
        self._released = _stream_offset(epoch, after, after)  # No checkpoint has it yet.
        return self._released

    def getDefaultReadLimit(self) -> ReadLimit:
        most = self._spec.batch_messages
        return ReadMaxRows(most) if most else ReadAllAvailable()

    def prepareForTriggerAvailableNow(self) -> None:
        self._available = self._extent()

    def latestOffset(self, start: StreamOffset, limit: ReadLimit) -> StreamOffset:
        extent = self._extent()
        epoch, after = self._resume(start["epoch"], start["offset"], extent)
        if epoch == start["epoch"]:
            self._release(start)
        self._reported = _stream_offset(epoch, extent.offset, extent.offset)
        last = extent.offset
        if self._available and self._available.epoch == epoch:
            last = max(after, self._available.offset)
        if isinstance(limit, ReadMaxRows):
            last = min(last, after + limit.max_rows)
        return (
            start
            if (epoch, last) == (start["epoch"], start["offset"])
            else _stream_offset(epoch, after, last)
        )

    def reportLatestOffset(self) -> StreamOffset | None:
        return self._reported

    def partitions(self, start: StreamOffset, end: StreamOffset) -> list[InputPartition]:
        return [] if start == end else self._split(end["epoch"], end["after"], end["offset"])

    def stop(self) -> None:
        self._link.close()

    def _release(self, done: StreamOffset) -> None:
        """Spark asks what follows a batch once it has committed it, also after the last one.

        Its `commit` call would come only when more messages do.
        """
        spec = self._spec
        if spec.cursor and done != self._released:
            sync_location(spec.checkpoint_location)
            self._link.cursor(spec.topic, spec.cursor)  # It may have been deleted since.
            self._link.advance(spec.topic, spec.cursor, done["epoch"], done["offset"])
            self._released = done


def _stream_offset(epoch: str, after: int, offset: int) -> StreamOffset:
    return {"epoch": epoch, "after": after, "offset": offset}
