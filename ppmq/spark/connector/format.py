"""Our formats: `ppmq` for programs, and ones with their settings built in for our own commands."""

import uuid

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, DataSourceStreamReader
from pyspark.sql.types import StructType

from ppmq.protocol.errors import Error
from ppmq.spark.columns import SOURCE_SCHEMA, check_sink_schema
from ppmq.spark.connector.options import Options
from ppmq.spark.connector.reader import BatchReader, ReadSpec, StreamReader
from ppmq.spark.connector.writer import QUERY_ID, BatchWriter, StreamWriter, batch_sequence
from ppmq.spark.packaging import install


class TopicFormat(DataSource):
    """Spark makes it on the driver, so that is where the environment and the password file are read."""

    def __init__(self, options: dict[str, str]) -> None:
        super().__init__(options)
        self._options = Options(options)
        self._options.topic()
        self._daemon = self._options.daemon()

    @classmethod
    def name(cls) -> str:
        return "ppmq"

    def schema(self) -> StructType:
        return SOURCE_SCHEMA

    def reader(self, schema: StructType) -> BatchReader:
        return BatchReader(self._spec(schema))

    def streamReader(self, schema: StructType) -> StreamReader:
        spec = self._spec(schema)
        if spec.end is not None or spec.end_ns is not None:
            raise Error("a stream has no end, so endingOffsets and endingTimestamp are only for spark.read")
        return StreamReader(spec)

    def writer(self, schema: StructType, overwrite: bool) -> BatchWriter:
        if overwrite:
            raise Error('a topic cannot be overwritten; use .mode("append")')
        check_sink_schema(schema)
        options = self._options
        return BatchWriter(
            self._daemon, options.topic(), options.text("checkpointLocation"), options.producer_sequence()
        )

    def streamWriter(self, schema: StructType, overwrite: bool) -> StreamWriter:
        """In the output mode `complete`, which Spark calls overwriting, each batch publishes every row."""
        check_sink_schema(schema)
        return StreamWriter(self._daemon, self._options.topic(), self._options.text("checkpointLocation"))

    def _spec(self, schema: StructType) -> ReadSpec:
        if schema != SOURCE_SCHEMA:
            raise Error("a topic's columns are fixed; leave .schema() out, and parse `value` with from_json")
        return self._options.read_spec(self._daemon)


def publish_batch(
    topic: str, checkpoint_location: str, options: dict[str, str], rows: DataFrame, batch: int
) -> None:
    """Publish a batch from `foreachBatch`, which is the only way to a Python sink in the mode `update`."""
    query = rows.sparkSession.sparkContext.getLocalProperty(QUERY_ID)
    if query is None:
        raise Error("a publisher is only for the foreachBatch of a stream")
    sequence = batch_sequence(query, batch, checkpoint_location)
    writer = rows.write.format(TopicFormat.name()).options(**options, **vars(sequence))
    writer.options(topic=topic, checkpointLocation=checkpoint_location).mode("append").save()


def load_fixed(
    spark: SparkSession, columns: StructType, reader: DataSourceReader | DataSourceStreamReader
) -> DataFrame:
    """Return the rows of a reader that has its settings built in."""
    # Spark looks a format up again for each batch, so no other may take its name.
    format_name = f"ppmq_{uuid.uuid4().hex}"

    class Fixed(DataSource):
        @classmethod
        def name(cls) -> str:
            return format_name

        def schema(self) -> StructType:
            return columns

        def reader(self, schema: StructType) -> DataSourceReader:
            assert isinstance(reader, DataSourceReader)
            return reader

        def streamReader(self, schema: StructType) -> DataSourceStreamReader:
            assert isinstance(reader, DataSourceStreamReader)
            return reader

    install(spark, Fixed)
    source = spark.read if isinstance(reader, DataSourceReader) else spark.readStream
    return source.format(format_name).load()
