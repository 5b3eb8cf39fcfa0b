"""Reads a topic's log by ranges of offsets, which any executor can fetch, and fetch again."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pyspark.sql.datasource import InputPartition

from ppmq.protocol.errors import Code, Error, Refused, quoted
from ppmq.spark.columns import Stored
from ppmq.spark.daemon import DaemonClient, Extent
from ppmq.spark.failures import warn

_FEWEST_TASK_MESSAGES = 10_000  # Below this, starting a task costs more than it saves.
_MOST_TASK_MESSAGES = 1_000_000


@dataclass
class Span(InputPartition):
    """The messages of a topic past the offset `after`, up to `last`."""

    topic: str
    epoch: str
    after: int
    last: int


@dataclass(frozen=True)
class LogReader:
    daemon: DaemonClient
    fail_on_loss: bool = True

    def pages(self, span: Span) -> Iterator[Sequence[Stored]]:
        after = span.after
        while after < span.last:
            try:
                page = self.daemon.read(span.topic, span.epoch, after, span.last - after)
            except Refused as refusal:
                if refusal.code != Code.POSITION_LOST:
                    raise
                epoch, resumed = self.resume(span.topic, span.epoch, after, self.daemon.extent(span.topic))
                if epoch != span.epoch:
                    return
                if resumed <= after:
                    raise
                after = resumed
            else:
                if page.last == after:
                    raise _set_back(span.topic, after, span.last)
                if messages := page.readable():
                    yield messages
                after = page.last

    def resume(self, topic: str, epoch: str, after: int, extent: Extent) -> tuple[str, int]:
        """Return where to go on from: the same place, or past a loss if that is allowed."""
        if epoch != extent.epoch:
            loss = f"its log was replaced (epoch {epoch} is now {extent.epoch})"
        elif after < extent.first - 1:
            loss = f"offsets {after + 1} to {extent.first - 1} are gone"
        elif after > extent.offset:
            raise _set_back(topic, extent.offset, after)
        else:
            return epoch, after
        loss = f"topic {quoted(topic)} lost messages before they were read: {loss}"
        if self.fail_on_loss:
            raise Refused(
                Code.POSITION_LOST,
                f"{loss}. To go on without them, use --skip-lost, or in PySpark failOnDataLoss=false",
            )
        warn(loss)
        return extent.epoch, extent.first - 1


def split(span: Span, min_partitions: int | None) -> list[InputPartition]:
    """Share a span among tasks."""
    count = span.last - span.after
    if count <= 0:
        return []
    tasks = min_partitions or min(count // _FEWEST_TASK_MESSAGES, os.cpu_count() or 1)
    tasks = min(count, max(tasks, -(-count // _MOST_TASK_MESSAGES)))
    bounds = (span.after + count * task // tasks for task in range(tasks + 1))
    return [Span(span.topic, span.epoch, low, high) for low, high in pairwise(bounds)]


def _set_back(topic: str, top: int, wanted: int) -> Error:
    return Error(
        f"topic {quoted(topic)} ends at offset {top}, before {wanted}: "
        "the starting offset is too high, or the daemon's data is older than the checkpoint"
    )
