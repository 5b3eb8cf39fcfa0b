"""Opens the sink that a pipeline's `To` names."""

from pathlib import Path

from pyspark.sql import types

from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.parsing.times import find_zone
from ppmq.spark.pipelines.definition import Definition, stored_definition
from ppmq.spark.sinks.layout import Layout
from ppmq.spark.sinks.parquet import ParquetSink
from ppmq.spark.sinks.sink import Sink
from ppmq.spark.sinks.topic import TopicSink


def open_sink(
    definition: Definition, daemon: DaemonClient, checkpoint: Checkpoint, layout: Layout | None = None
) -> Sink:
    """Without a layout, the sink serves only to recover, and to tell which batches are decided."""
    layout = layout or Layout(types.StructType())
    to = definition.settings.to
    if to.topic is not None:
        return TopicSink(daemon, to.topic, checkpoint)
    if to.parquet is not None:
        return ParquetSink(Path(to.parquet), layout.partition_by, checkpoint)
    from ppmq.spark.sinks.delta import DeltaSink

    assert to.delta is not None
    return DeltaSink(to.delta, layout, checkpoint, to.keep_ns, find_zone(definition.zone))


def recover_table(daemon: DaemonClient, checkpoint: Checkpoint) -> int:
    """Mend what a kill or a power cut left of the last run's table. Return how many rows that added."""
    old = stored_definition(checkpoint)
    return open_sink(old, daemon, checkpoint).recover() if old else 0
