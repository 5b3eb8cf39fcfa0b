"""A topic as a pipeline's destination.

Its tasks run through mapInArrow. The format's writer would keep three more kinds of Python worker alive.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, types
from pyspark.sql.udf import UserDefinedFunction
from pyspark.util import PythonEvalType

from ppmq.spark.checkpoint import Checkpoint
from ppmq.spark.columns import to_messages
from ppmq.spark.connector.writer import Prepared, ProducerSequence, TopicWriter, query_producer
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.sinks.sink import Sink

_TASK_RESULT = types.StructType().add("parts", types.ArrayType(types.StringType())).add("messages", "long")


class TopicSink(Sink):
    def __init__(self, daemon: DaemonClient, topic: str, checkpoint: Checkpoint) -> None:
        self._daemon = daemon
        self._topic = topic
        self._checkpoint = checkpoint

    def write(self, rows: DataFrame, batch: int) -> int:
        writer, producer = TopicWriter(self._daemon, self._topic), self._producer()
        is_replay = self.is_decided(batch)
        try:
            tasks = _map_in_arrow(rows, partial(_prepare, writer, producer), _TASK_RESULT).collect()
            self._checkpoint.sync()  # Otherwise a power cut could give this batch's number to other rows.
            prepared = [Prepared(writer.attempt, task.parts) for task in tasks]
            sequence = ProducerSequence(producer, batch + 1, self._checkpoint.digest(batch))
            writer.commit_parts(writer.attempt, prepared, sequence)
        except Exception:
            writer.roll_back(writer.attempt)
            raise
        return 0 if is_replay else sum(task.messages for task in tasks)

    def is_decided(self, batch: int) -> bool:
        return bool(self._daemon.ask("PRODUCER", producer=self._producer())["sequence"] > batch)

    def _producer(self) -> str:
        return query_producer(self._checkpoint.query_id())


def _map_in_arrow(rows: DataFrame, function: Callable[..., Any], columns: types.StructType) -> DataFrame:
    """DataFrame.mapInArrow does just this, but first demands pandas, which it does not use."""
    call = UserDefinedFunction(function, columns, evalType=PythonEvalType.SQL_MAP_ARROW_ITER_UDF)(
        *rows.columns
    )
    return DataFrame(rows._jdf.mapInArrow(call._jc, False, None), rows.sparkSession)


def _prepare(
    writer: TopicWriter, producer: str, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    sizes: list[int] = []

    def counted() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            sizes.append(len(batch))
            yield batch

    parts = writer.prepare(to_messages(counted()), writer.attempt, producer).parts
    yield pa.record_batch({"parts": pa.array([parts], pa.list_(pa.string())), "messages": [sum(sizes)]})
