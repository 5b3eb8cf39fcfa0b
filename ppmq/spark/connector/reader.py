"""The format's readers of one topic, as a table and as a stream."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxRows,
    SupportsTriggerAvailableNow,
)

from ppmq.protocol.errors import Error, quoted
from ppmq.spark.checkpoint import local_checkpoint, sync_location
from ppmq.spark.columns import Stored, to_source_batch
from ppmq.spark.connector.log import LogReader, Span, split
from ppmq.spark.daemon import DaemonClient, Extent

# A stream's offset in its checkpoint says that the batch is the messages of `epoch` past `after`, up to
# `offset`. It names its own start because Spark does not keep the initial offset, but asks anew for a replay.
StreamOffset = dict[str, Any]
_STREAM_OFFSET = re.compile(r'\{"epoch":[^{}]*\}')


@dataclass(frozen=True)
class ReadSpec:
    """What to read, and how to make rows of it."""

    daemon: DaemonClient
    topic: str
    to_batch: Callable[[str, Sequence[Stored]], pa.RecordBatch] = to_source_batch
    cursor: str | None = None
    start: int | Literal["earliest", "latest"] | None = None  # Without one, it starts at the cursor.
    end: int | None = None  # A batch read leaves out this offset and all after it.
    start_ns: int | None = None  # A time of publishing takes precedence over an offset, as in Kafka.
    end_ns: int | None = None
    needs_message_at_start: bool = False
    batch_messages: int | None = None
    min_partitions: int | None = None
    fail_on_loss: bool = True
    checkpoint_location: str | None = None


class _TopicReader:
    def __init__(self, spec: ReadSpec) -> None:
        self._spec = spec
        self._daemon = spec.daemon
        self._log = LogReader(spec.daemon, spec.fail_on_loss)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        if isinstance(partition, Span):  # Spark makes one up for a read without partitions.
            with self._daemon:
                for page in self._log.pages(partition):
                    yield self._spec.to_batch(partition.topic, page)

    def _extent(self) -> Extent:
        return self._daemon.extent(self._spec.topic)

    def _origin(self) -> tuple[str, int]:
        """Return the epoch, and the offset after which a new reader starts."""
        spec = self._spec
        if spec.cursor:
            held = self._daemon.cursor(spec.topic, spec.cursor)
            if spec.start is None and spec.start_ns is None:
                return held
        extent = self._extent()
        if spec.start_ns is not None:
            first = self._daemon.offset_at(spec.topic, extent, spec.start_ns)
            if first > extent.offset and spec.needs_message_at_start:
                raise Error(f"topic {quoted(spec.topic)} has no message from startingTimestamp on")
            return extent.epoch, first - 1
        if isinstance(spec.start, int):
            return extent.epoch, spec.start - 1
        return extent.epoch, extent.offset if spec.start == "latest" else extent.first - 1


class BatchReader(_TopicReader, DataSourceReader):
    def partitions(self) -> list[InputPartition]:
        spec = self._spec
        with self._daemon:
            origin = self._origin()
            extent = self._extent()
            end = spec.end if spec.end_ns is None else self._daemon.offset_at(spec.topic, extent, spec.end_ns)
        epoch, after = self._log.resume(spec.topic, *origin, extent)
        last = extent.offset if end is None else min(end - 1, extent.offset)
        return split(Span(spec.topic, epoch, after, last), spec.min_partitions)


class StreamReader(_TopicReader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, spec: ReadSpec) -> None:
        super().__init__(spec)
        self._available: Extent | None = None
        self._reported: StreamOffset | None = None
        self._released: StreamOffset | None = None
        self._initial: StreamOffset | None = None
        self._committed: StreamOffset | None = None
        self._planned_from: StreamOffset | None = None  # The last batch of this run started here.

    def initialOffset(self) -> StreamOffset:
        epoch, after = self._origin()
        self._initial = _stream_offset(epoch, after, after)
        return self._initial

    def getDefaultReadLimit(self) -> ReadLimit:
        most = self._spec.batch_messages
        return ReadMaxRows(most) if most else ReadAllAvailable()

    def prepareForTriggerAvailableNow(self) -> None:
        self._available = self._extent()

    def latestOffset(self, start: StreamOffset, limit: ReadLimit) -> StreamOffset:
        extent = self._extent()
        epoch, after = self._log.resume(self._spec.topic, start["epoch"], start["offset"], extent)
        # Spark calls `commit` for a batch only when the next one starts, so never for the last.
        if self._spec.cursor and start not in (self._initial, self._released):
            self._release(self._checkpointed(start), extent)
        self._reported = _stream_offset(epoch, extent.offset, extent.offset)
        last = extent.offset
        if self._available and self._available.epoch == epoch:
            last = max(after, self._available.offset)
        if isinstance(limit, ReadMaxRows):
            last = min(last, after + limit.max_rows)
        if (epoch, last) == (start["epoch"], start["offset"]):
            return start
        self._planned_from = start
        return _stream_offset(epoch, after, last)

    def reportLatestOffset(self) -> StreamOffset | None:
        return self._reported

    def partitions(self, start: StreamOffset, end: StreamOffset) -> list[InputPartition]:
        span = Span(self._spec.topic, end["epoch"], end["after"], end["offset"])
        return [] if start == end else split(span, self._spec.min_partitions)

    def commit(self, end: StreamOffset) -> None:
        self._committed = end
        if self._spec.cursor and end != self._released:
            self._release(end, self._extent())

    def stop(self) -> None:
        self._daemon.close()

    def _checkpointed(self, processed: StreamOffset) -> StreamOffset | None:
        """Return how far the checkpoint is known to reach, which asynchronous progress tracking delays."""
        if self._available:  # Spark refuses asynchronous tracking with this trigger.
            return processed
        if (checkpoint := local_checkpoint(self._spec.checkpoint_location)) is None:
            # Spark checkpoints a query's first batch, and commits a batch as it checkpoints a later one.
            return processed if self._planned_from in (None, self._initial, self._committed) else None
        if (batch := checkpoint.last_batch("commits")) is None:
            return None
        with suppress(FileNotFoundError):
            ends = map(json.loads, _STREAM_OFFSET.findall("".join(checkpoint.source_ends(batch))))
            if ours := [end for end in ends if end["epoch"] == processed["epoch"]]:
                return min(processed, *ours, key=lambda end: end["offset"])
        return None

    def _release(self, done: StreamOffset | None, extent: Extent) -> None:
        spec = self._spec
        if spec.cursor and done and done != self._released and done["epoch"] == extent.epoch:
            sync_location(spec.checkpoint_location)
            self._daemon.cursor(spec.topic, spec.cursor)  # It may have been deleted since.
            self._daemon.advance(spec.topic, spec.cursor, done["epoch"], done["offset"])
            self._released = done


def _stream_offset(epoch: str, after: int, offset: int) -> StreamOffset:
    return {"epoch": epoch, "after": after, "offset": offset}
