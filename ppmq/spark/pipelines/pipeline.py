"""One run of one pipeline: its query, and what follows each batch."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as F
from pyspark.sql.streaming.listener import (
    QueryProgressEvent,
    QueryStartedEvent,
    QueryTerminatedEvent,
    StreamingQueryListener,
    StreamingQueryProgress,
)
from pyspark.sql.streaming.query import StreamingQuery

from ppmq.config.settings import MINUTE_NS, Settings
from ppmq.protocol.errors import Error
from ppmq.protocol.limits import SECOND_NS
from ppmq.spark.checkpoint import Checkpoint, local_location
from ppmq.spark.connector.format import load_fixed
from ppmq.spark.connector.log import LogReader
from ppmq.spark.failures import SPARK_ERRORS
from ppmq.spark.lookups.snapshots import SnapshotReader, Snapshots
from ppmq.spark.packaging import is_local
from ppmq.spark.pipelines import idle
from ppmq.spark.pipelines.batch_limit import BatchLimit
from ppmq.spark.pipelines.cursors import Cursors
from ppmq.spark.pipelines.definition import Definition, stored_definition
from ppmq.spark.pipelines.destination import open_sink
from ppmq.spark.pipelines.mentions import may_use
from ppmq.spark.pipelines.offsets import BatchOffset, Range, decode_offset, stored_offset
from ppmq.spark.pipelines.plan import INPUT, Plan
from ppmq.spark.pipelines.progress import Stats
from ppmq.spark.pipelines.source import PipelineSource
from ppmq.spark.sinks.sink import Sink

# This bounds a batch for a topic, which the daemon holds whole until its commit.
_MESSAGES_A_SECOND = 200_000
_BROADCAST_BYTES = 32 << 20  # A lookup table up to this size is sent whole to every task.
_LOOK_EVERY_S = 0.5  # A JVM that has died reports nothing.
_STARTING = threading.Lock()  # PySpark starts its callback server, and ships files, without a lock.

Report = StreamingQueryProgress | None  # None says that the query has ended.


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
        definition: Definition,
        log: LogReader,
        checkpoint: Checkpoint,
        stats: Stats,
    ) -> None:
        self._settings = settings
        self._definition = definition
        self._pipeline = pipeline = definition.settings
        self._log = log
        self._checkpoint = checkpoint
        self._stats = stats
        self._plan = Plan(spark, definition)
        self._cursors = Cursors(log, definition, checkpoint, settings)
        usual_ns = SECOND_NS if pipeline.to.topic else MINUTE_NS if pipeline.to.delta else 10 * MINUTE_NS
        self._every_ns = pipeline.every_ns or usual_ns
        self._done: dict[str, Range] = {}  # All is done up to the end of these.

    def run(self, stop: threading.Event, on_progress: Callable[[], None], *, once: bool) -> bool:
        """Return True once it has caught up, or False once it is told to stop."""
        self._recover()
        reports: SimpleQueue[Report] = SimpleQueue()
        listener, streams = _Listener(reports.put), self._plan.spark.streams
        with _STARTING:
            streams.addListener(listener)
        query = None
        try:
            with _STARTING:
                query, sink = self._start(once=once)
            if not self._stats.lag:
                on_progress()
            while not stop.is_set():
                sink.maintain()
                try:
                    report = reports.get(timeout=_LOOK_EVERY_S)
                except Empty:
                    query.exception()
                    continue
                if report is None:
                    query.awaitTermination()  # This raises what ended it.
                    return True
                self.account(report)
                on_progress()
            return False
        finally:
            with suppress(*SPARK_ERRORS, OSError):  # The JVM may be what failed.
                if query:
                    query.stop()
                streams.removeListener(listener)

    def account(self, progress: StreamingQueryProgress) -> None:
        """Count a batch that Spark has committed, publish its rejects, and let go of its messages."""
        if "addBatch" not in progress.durationMs:  # Spark also reports that it is idle.
            return
        stats, operators = self._stats, progress.stateOperators
        # There is no observation if Spark found that it need not run that part of the query.
        observed = progress.observedMetrics.get(INPUT)
        left_out = observed["left_out"] if observed else 0
        ticks = observed["ticks"] if observed and self._plan.tick_column else 0
        end = decode_offset(progress.sources[0].endOffset, self._pipeline.sources)
        # Spark counts a row once for each time that the SQL names `messages`.
        read = min(
            progress.numInputRows - ticks, sum(each.offset - each.after for each in end.topics.values())
        )
        if self._plan.tick_column:
            has_state = any(operator.numRowsTotal for operator in operators)
            idle.note_batch(
                self._checkpoint, progress.batchId, has_rows=read > left_out - ticks, has_state=has_state
            )
        stats.late += sum(operator.numRowsDroppedByWatermark for operator in operators)
        stats.last_batch_ns = time.time_ns()
        moved = {topic: new for topic, new in end.topics.items() if new.end != self._done[topic].end}
        if moved:
            gaps = sum((new.epoch, new.after) != self._done[topic].end for topic, new in moved.items())
            stats.read += read
            stats.malformed += left_out - ticks
            stats.gaps += gaps
            self._cursors.advance(end, may_have_malformed=not observed or left_out > ticks or gaps > 0)
            self._done |= moved
            self._measure_lag()

    def _recover(self) -> None:
        """Finish the last run's work by that run's settings, and only then store these."""
        checkpoint, daemon = self._checkpoint, self._log.daemon
        old = stored_definition(checkpoint) or self._definition
        if (batch := checkpoint.last_batch("commits")) is None:
            shutil.rmtree(checkpoint.folder / "state", ignore_errors=True)  # It may be of other SQL.
        else:
            cursors = Cursors(self._log, old, checkpoint, self._settings)
            cursors.advance(stored_offset(checkpoint, batch, self._pipeline.sources))
        for topic in self._pipeline.sources:
            epoch, held = daemon.cursor(topic, self._pipeline.name)
            self._done[topic] = Range(epoch, held, held)
        self._refuse_old_checkpoint()
        self._definition.store(checkpoint)
        self._measure_lag()
        if self._plan.tick_column:
            idle.note_start(checkpoint)

    def _start(self, *, once: bool) -> tuple[StreamingQuery, Sink]:
        plan, checkpoint = self._plan, self._checkpoint
        readers = {name: self._snapshot_reader(name) for name in self._pipeline.tables}
        tables = {}
        for name, reader in readers.items():
            is_small = reader.take_first() <= _BROADCAST_BYTES
            table = load_fixed(plan.spark, reader.columns, reader)
            tables[name] = F.broadcast(table) if is_small else table
        source = self._source(Snapshots(checkpoint, list(readers.values())))
        rows = plan.rows(load_fixed(plan.spark, plan.parser.schema, source), tables)
        # Spark's thread writes while this one moves the cursors, so the sink has a connection of its own.
        sink = open_sink(self._definition, self._log.daemon.another(), checkpoint, plan.layout(rows.schema))
        self._stats.written += sink.recover()

        def write(rows: DataFrame, batch: int) -> None:
            self._stats.written += sink.write(rows, batch)

        writer = plan.shaped(rows).writeStream.outputMode(plan.output_mode).foreachBatch(write)
        writer = writer.option("checkpointLocation", local_location(checkpoint.folder))
        if once:
            return writer.trigger(availableNow=True).start(), sink
        return writer.trigger(
            processingTime=f"{max(1, self._every_ns // 1_000_000)} milliseconds"
        ).start(), sink

    def _snapshot_reader(self, name: str) -> SnapshotReader:
        """A column that the SQL does not use may come and go in the file."""
        columns = self._definition.table_columns(name).fields
        used = [column for column in columns if may_use(self._pipeline, column.name)] or columns
        return SnapshotReader(self._checkpoint, self._definition.lookup(name), types.StructType(used))

    def _source(self, snapshots: Snapshots) -> PipelineSource:
        pipeline, context, tick_column = self._pipeline, self._plan.spark.sparkContext, self._plan.tick_column
        most = _MESSAGES_A_SECOND * max(1, self._every_ns // SECOND_NS)
        watermark = pipeline.watermark if tick_column else None
        return PipelineSource(
            self._log,
            BatchOffset(dict(self._done)),
            self._plan.parser,
            stops_at_malformed=pipeline.rejects is None,
            limit=BatchLimit.of(self._settings, pipeline.to.topic, most) if pipeline.to.topic else None,
            min_partitions=None if is_local(context.master) else context.defaultParallelism,
            snapshots=snapshots,
            idle_clock=idle.IdleClock(self._checkpoint, watermark) if watermark else None,
            time_column=tick_column,
        )

    def _measure_lag(self) -> None:
        ends = ((self._log.daemon.extent(topic).offset, done.offset) for topic, done in self._done.items())
        self._stats.lag = sum(max(0, top - done) for top, done in ends)

    def _refuse_old_checkpoint(self) -> None:
        """It would write rows again. If the log no longer has those, the reader reports them as lost."""
        if (batch := self._checkpoint.last_batch("offsets")) is None:
            return
        for topic, end in stored_offset(self._checkpoint, batch, self._pipeline.sources).topics.items():
            done, first = self._done[topic], self._log.daemon.extent(topic).first
            if end.epoch == done.epoch and first - 1 <= end.offset < done.offset:
                raise Error(
                    f"the checkpoint {self._checkpoint.folder} was set back: it ends at offset {end.offset}, "
                    f"but all up to {done.offset} is done. Put the newer one back, "
                    "or use `ppmq pipeline reset`"
                )
