"""One running pipeline: its query, its rejects, and its cursor."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql.streaming.listener import (
    QueryProgressEvent,
    QueryStartedEvent,
    QueryTerminatedEvent,
    StreamingQueryListener,
    StreamingQueryProgress,
)

from ppmq.config.pipelines import PipelineSettings
from ppmq.config.settings import MINUTE_NS, Settings
from ppmq.protocol.errors import Error
from ppmq.protocol.limits import SECOND_NS
from ppmq.spark import publisher
from ppmq.spark.checkpoint import Checkpoint, local_location
from ppmq.spark.connector.format import fixed_sink
from ppmq.spark.connector.reader import ReadSpec, StreamOffset
from ppmq.spark.link import Link
from ppmq.spark.packaging import install, is_local
from ppmq.spark.pipelines.plan import MALFORMED, WRITTEN, Plan
from ppmq.spark.pipelines.progress import Stats
from ppmq.spark.sinks.parquet import ParquetSink

# Bounds a batch for a topic, all of which the daemon holds until it is committed.
_MESSAGES_A_SECOND = 200_000

Report = StreamingQueryProgress | None  # None: the query has ended


class _Listener(StreamingQueryListener):
    def __init__(self, report: Callable[[Report], None]) -> None:
        self._report = report

    def onQueryStarted(self, event: QueryStartedEvent) -> None:
        pass

    def onQueryProgress(self, event: QueryProgressEvent) -> None:
        self._report(event.progress)

    def onQueryTerminated(self, event: QueryTerminatedEvent) -> None:
        self._report(None)


class Pipeline:
    def __init__(
        self,
        spark: SparkSession,
        settings: Settings,
        pipeline: PipelineSettings,
        link: Link,
        checkpoint: Checkpoint,
        *,
        skip_lost: bool,
    ) -> None:
        self.name = pipeline.name
        self.stats = Stats(pipeline.name, "rejected" if pipeline.rejects_topic else "dropped")
        self._settings = settings
        self._pipeline = pipeline
        self._link = link
        self._checkpoint = checkpoint
        self._plan = Plan(spark, pipeline)
        self._parquet: ParquetSink | None = None
        self._every_ns = pipeline.every_ns or (SECOND_NS if pipeline.to.topic else 10 * MINUTE_NS)
        self._done = self._cursor()  # the epoch and offset up to which all is done
        context = spark.sparkContext
        self._spec = ReadSpec(
            link,
            pipeline.source,
            epoch=self._done[0],
            start=self._done[1] + 1,
            batch_messages=self._batch_messages(),
            min_partitions=None if is_local(context.master) else context.defaultParallelism,
            fail_on_loss=not skip_lost,
        )
        install(self._plan.spark, fixed_sink(link))

    def start(self, report: Callable[[Report], None], *, once: bool) -> None:
        """`report` is called on another thread, after each batch and at the end."""
        checkpoint, spark, to = self._checkpoint, self._plan.spark, self._pipeline.to
        checkpoint.discard_torn_entries()
        self._refuse_old_checkpoint()
        if (batch := checkpoint.last_batch("commits")) is not None:
            self._advance_cursor(json.loads(checkpoint.source_ends(batch)[0]), may_have_malformed=True)
        output = self._plan.output(self._spec)
        writer = output.writeStream.outputMode(self._plan.output_mode)
        writer = writer.option("checkpointLocation", local_location(checkpoint.folder))
        if to.parquet is not None:
            self._parquet = ParquetSink(Path(to.parquet), self._plan.partition_columns(output), checkpoint)
            self._parquet.recover()
            writer = writer.foreachBatch(self._parquet.write)
        elif to.topic is not None:
            writer = writer.foreachBatch(publisher(to.topic, str(checkpoint.folder)))
        if once:
            writer = writer.trigger(availableNow=True)
        else:
            writer = writer.trigger(processingTime=f"{max(1, self._every_ns // 1_000_000)} milliseconds")
        spark.streams.addListener(_Listener(report))
        self.query = writer.start()

    def account(self, progress: StreamingQueryProgress) -> None:
        """Finish a batch that Spark has committed: publish its rejects, and let go of its messages."""
        source = progress.sources[0]
        if "addBatch" not in progress.durationMs:  # a report of idleness
            return
        malformed = _count(progress, MALFORMED)
        stats = self.stats
        stats.written = (
            self._parquet.published_rows
            if self._parquet
            else stats.written + (_count(progress, WRITTEN) or 0)
        )
        stats.late += sum(operator.numRowsDroppedByWatermark for operator in progress.stateOperators)
        end = json.loads(source.endOffset)
        if (end["epoch"], end["offset"]) == self._done:  # only the watermark moved
            return
        follows = (end["epoch"], end["after"]) == self._done
        stats.read += progress.numInputRows
        stats.malformed += malformed or 0
        stats.gaps += not follows
        stats.lag = max(0, self._link.extent(self._pipeline.source).offset - end["offset"])
        self._advance_cursor(end, may_have_malformed=malformed != 0 or not follows)

    def _cursor(self) -> tuple[str, int]:
        return self._link.cursor(self._pipeline.source, self.name)

    def _refuse_old_checkpoint(self) -> None:
        """It would write rows again. If the log no longer has those, the reader reports them as lost."""
        if (batch := self._checkpoint.last_batch("offsets")) is None:
            return
        end = json.loads(self._checkpoint.source_ends(batch)[0])
        epoch, held = self._done
        first = self._link.extent(self._pipeline.source).first
        if end["epoch"] == epoch and first - 1 <= end["offset"] < held:
            raise Error(
                f"the checkpoint {self._checkpoint.folder} was set back: it ends at offset {end['offset']}, "
                f"but all up to {held} is done. Put the newer one back, or delete it to go on from there"
            )

    def _batch_messages(self) -> int | None:
        """A batch that can never fit into its topic's queues would stop the pipeline for good."""
        targets = (self._pipeline.to.topic, self._pipeline.rejects_topic)
        bounds = [topic.max_queued for topic in self._settings.topics if topic.name in targets]
        if self._pipeline.to.topic:
            bounds.append(_MESSAGES_A_SECOND * max(1, self._every_ns // SECOND_NS))
        return min(filter(None, bounds), default=None)

    def _advance_cursor(self, end: StreamOffset, *, may_have_malformed: bool) -> None:
        """Safe to repeat: the cursor moves last, and holds the malformed rows until they are published."""
        epoch, held = self._cursor()
        if epoch == end["epoch"] and held < end["offset"]:
            if may_have_malformed and self._pipeline.rejects_topic:
                self._publish_rejects(epoch, held, end["offset"])
            self._checkpoint.sync()
            self._link.advance(self._pipeline.source, self.name, epoch, end["offset"])
        self._done = (end["epoch"], end["offset"])

    def _publish_rejects(self, epoch: str, after: int, last: int) -> None:
        """Reads the range a second time. The producer's sequence is the last offset that is done."""
        producer = f"spark-{self._checkpoint.query_id()}-rejects-{epoch}"
        after = max(after, self._link.ask("PRODUCER", producer=producer)["sequence"])
        while after < last:  # after a kill the range may be many batches, more than the topic takes at once
            upto = min(last, after + (self._spec.batch_messages or last))
            spec = replace(self._spec, epoch=epoch, start=after + 1, end=upto + 1)
            rejects = self._plan.rejects(spec, self._settings.limits.key_bytes)
            options = {"topic": self._pipeline.rejects_topic, "producer": producer, "sequence": upto}
            rejects.write.format("ppmq").options(**options).mode("append").save()
            after = upto


def _count(progress: StreamingQueryProgress, metric: str) -> int | None:
    """None if Spark found that it need not run the part of the query that observes it."""
    observed = progress.observedMetrics.get(metric)
    return observed["count"] if observed else None
