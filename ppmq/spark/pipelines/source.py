"""A pipeline's stream: the parsed messages of its topics, in batches that its destinations can take."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadLimit, SupportsTriggerAvailableNow

from ppmq.protocol.errors import Error, quoted
from ppmq.protocol.times import parse_instant_ns
from ppmq.spark.connector.log import LogReader, Span, split
from ppmq.spark.daemon import DaemonClient, Extent
from ppmq.spark.lookups.snapshots import Snapshots
from ppmq.spark.parsing.payloads import NO_EVENT_TIME, REASON, Parser
from ppmq.spark.pipelines.batch_limit import BatchLimit
from ppmq.spark.pipelines.idle import IdleClock
from ppmq.spark.pipelines.offsets import BatchOffset, Range, decode_offset

TICK = "tick"  # A tick has this in place of a malformed row's reason.
_OUTAGE_S = 3.0  # A daemon that takes this long to answer may have been away from its publishers too.


@dataclass
class _Tick(InputPartition):
    time_us: int


@dataclass
class PipelineSource(DataSourceStreamReader, SupportsTriggerAvailableNow):
    log: LogReader
    origin: BatchOffset
    parser: Parser
    stops_at_malformed: bool
    limit: BatchLimit | None
    min_partitions: int | None
    snapshots: Snapshots
    idle_clock: IdleClock | None
    time_column: str | None

    def __post_init__(self) -> None:
        self._available: dict[str, Extent] | None = None
        self._is_starting = True

    def initialOffset(self) -> dict[str, Any]:
        return _encoded(self.origin)

    def prepareForTriggerAvailableNow(self) -> None:
        self._available = self._extents()

    def latestOffset(self, start: dict[str, Any], limit: ReadLimit) -> dict[str, Any]:
        done = self._decoded(start)
        asked_s = time.monotonic()
        extents = self._extents()
        if (
            self.idle_clock
            and not self._available
            and (self._is_starting or time.monotonic() - asked_s > _OUTAGE_S)
        ):
            self.idle_clock.wait_anew()
        self._is_starting = False
        ranges = self._bounded({topic: self._unread(topic, done, extents[topic]) for topic in extents})
        has_moved = any(new.end != done.topics[topic].end for topic, new in ranges.items())
        tick_us = None
        if self.idle_clock and all(ranges[topic].offset == extents[topic].offset for topic in extents):
            tick_us = self.idle_clock.tick_us(has_messages=has_moved)
        if tick_us and self._available:  # One tick catches up with the clock, and more would never end.
            self.idle_clock = None
        if not has_moved and not tick_us:
            return start
        return _encoded(BatchOffset(ranges, tick_us, self.snapshots.refresh(keep=done.tables)))

    def partitions(self, start: dict[str, Any], end: dict[str, Any]) -> list[InputPartition]:
        if start == end:
            return []
        batch = self._decoded(end)
        spans = (Span(topic, each.epoch, each.after, each.offset) for topic, each in batch.topics.items())
        partitions = [partition for span in spans for partition in split(span, self.min_partitions)]
        return [*partitions, _Tick(batch.tick_us)] if batch.tick_us and self.time_column else partitions

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        if isinstance(partition, _Tick):
            row = {self.time_column: partition.time_us, REASON: TICK}
            yield pa.RecordBatch.from_pylist([row], self.parser.arrow_schema)
        elif isinstance(partition, Span):
            with self.log.daemon:
                yield from self._parsed(partition)

    def stop(self) -> None:
        self.log.daemon.close()

    def _parsed(self, span: Span) -> Iterator[pa.RecordBatch]:
        for page in self.log.pages(span):
            fields, reasons = self.parser.parse(page)
            if self.stops_at_malformed and (
                rows := [row for row in reasons if reasons[row] != NO_EVENT_TIME]
            ):
                where = f" of {quoted(span.topic)}" if len(self.origin.topics) > 1 else ""
                raise Error(
                    f"the message at offset {page[min(rows)].offset}{where} does not fit: "
                    f"{reasons[min(rows)]}. Correct the Schema, or set Rejects to a topic or to `drop`"
                )
            yield self.parser.batch(span.topic, page, fields, reasons)

    def _decoded(self, offset: dict[str, Any]) -> BatchOffset:
        return decode_offset(offset, list(self.origin.topics))

    def _extents(self) -> dict[str, Extent]:
        return {topic: self.log.daemon.extent(topic) for topic in self.origin.topics}

    def _unread(self, topic: str, done: BatchOffset, extent: Extent) -> Range:
        epoch, after = self.log.resume(topic, *done.topics[topic].end, extent)
        if self._available and self._available[topic].epoch == epoch:
            return Range(epoch, after, max(after, self._available[topic].offset))
        return Range(epoch, after, extent.offset)

    def _bounded(self, unread: dict[str, Range]) -> dict[str, Range]:
        waiting = sum(each.offset - each.after for each in unread.values())
        most = self.limit.now(self.log.daemon) if waiting and self.limit else None
        return unread if most is None or waiting <= most else cut_in_step(self.log.daemon, unread, most)


def cut_in_step(daemon: DaemonClient, unread: dict[str, Range], most: int) -> dict[str, Range]:
    """Take at most so many messages, ending all topics at one time of publishing.

    A topic that ran ahead of another would move the watermark past the other's rows.
    """
    share = most // sum(each.offset > each.after for each in unread.values())
    ends = shares = {topic: min(each.offset, each.after + max(1, share)) for topic, each in unread.items()}
    if len(unread) > 1:
        # A topic's first message past its share bounds what the others may take.
        left_out = (
            daemon.first_readable(topic, each.epoch, each.after + share, each.offset)
            for topic, each in unread.items()
        )
        if times := [parse_instant_ns(message.time) for message in left_out if message]:
            ends = {
                topic: daemon.offset_at(
                    topic, Extent(each.epoch, each.after + 1, shares[topic]), min(times) + 1
                )
                - 1
                for topic, each in unread.items()
            }
        if all(ends[topic] == each.after for topic, each in unread.items()):  # The clock was set back.
            ends = shares
    ranges = {}
    for topic, each in unread.items():
        ranges[topic] = Range(each.epoch, each.after, min(ends[topic], each.after + most))
        most -= ranges[topic].offset - each.after
    return ranges


def _encoded(offset: BatchOffset) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(offset)
    return fields
