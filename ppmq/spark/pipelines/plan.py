"""Turns a pipeline's settings into DataFrames. Nothing here runs a query or reaches the daemon."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession, types
from pyspark.sql import functions as F
from pyspark.sql.streaming.readwriter import DataStreamReader

from ppmq.config.pipelines import PipelineSettings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.columns import SOURCE_SCHEMA
from ppmq.spark.connector.format import fixed_source
from ppmq.spark.connector.reader import ReadSpec
from ppmq.spark.failures import MALFORMED_END, MALFORMED_START, attributed_to
from ppmq.spark.packaging import install
from ppmq.spark.parsing.payloads import Splitter
from ppmq.spark.parsing.schema import REASON, convert, parse_schema, typed_column

MALFORMED = "ppmq_malformed"  # This observed metric counts a batch's malformed rows.
WRITTEN = "ppmq_written"  # This one counts the messages that it publishes.
_PARTITIONS = "spark.sql.shuffle.partitions"
_REASON_TAGS_BYTES = 1024  # room for the two tags that a reject gains


class Plan:
    """Has a session of its own, for the pipeline's time zone and its view `messages`."""

    def __init__(self, spark: SparkSession, pipeline: PipelineSettings) -> None:
        self.spark = spark.newSession()
        self._pipeline = pipeline
        with attributed_to("TimeZone"):
            self.spark.conf.set("spark.sql.session.timeZone", pipeline.time_zone)
        if not spark.sparkContext.getConf().contains(_PARTITIONS):  # each of the default 200 has state files
            self.spark.conf.set(_PARTITIONS, spark.sparkContext.defaultParallelism)
        self._fields = parse_schema(pipeline)
        shadowed = {field.name.lower() for field in self._fields}
        self._unshadowed = [name for name in SOURCE_SCHEMA.names if name not in shadowed]
        updates = (pipeline.emit or ("updates" if pipeline.to.topic else "final")) == "updates"
        self.output_mode = "update" if updates else "append"

    def check(self) -> types.StructType:
        """The columns of the SQL's rows. Raises Error for all that can be found without running it."""
        nothing = self.spark.readStream.format("rate").load()
        split = Splitter(SOURCE_SCHEMA.names, self._fields, self._pipeline.pattern).schema
        nulls = nothing.select(*(F.lit(None).cast(column.dataType).alias(column.name) for column in split))
        rows = self._rows(nulls, self._unshadowed)
        self._shaped(rows)
        return rows.schema

    def output(self, spec: ReadSpec) -> DataFrame:
        """The stream of rows for the Parquet folder, or of messages for the topic."""
        shown = [name for name in self._unshadowed if self._may_use(name)]
        split = self._load(spec, list(dict.fromkeys([*shown, "offset"])), self.spark.readStream)
        return self._shaped(self._rows(split, shown))

    def rejects(self, spec: ReadSpec, tags_limit_bytes: int) -> DataFrame:
        """Return the malformed rows in a range of the log, as messages."""
        split = self._load(spec, ["key", "value", "offset", "route_key", "tags"], self.spark.read)
        converted = convert(split, self._fields)
        origin = F.concat(F.lit(f"{spec.topic}:"), "offset")
        added = F.create_map(F.lit("reason"), F.left(REASON, F.lit(128)), F.lit("origin"), origin)
        kept = F.map_filter("tags", lambda name, _: ~name.isin("reason", "origin"))
        has_room = F.octet_length(F.to_json("tags")) <= tags_limit_bytes - _REASON_TAGS_BYTES
        tags = F.when(has_room, F.map_concat(kept, added)).otherwise(added)
        return converted.where(F.col(REASON).isNotNull()).select(
            "key", "value", "route_key", tags.alias("tags")
        )

    def _may_use(self, column: str) -> bool:
        """Spark cannot prune a Python source, so we do, by the words of the SQL. A doubt keeps the column."""
        watermark = self._pipeline.watermark
        text = f"{self._pipeline.sql} {watermark.column if watermark else ''}".lower()
        text = re.sub(r"count\s*\(\s*\*\s*\)", "", text)
        return re.search(rf"\*|\|>|\b(table|natural|{column})\b|^\W*from\b", text) is not None

    def _load(
        self, spec: ReadSpec, columns: list[str], reader: DataFrameReader | DataStreamReader
    ) -> DataFrame:
        splitter = Splitter(columns, self._fields, self._pipeline.pattern)
        # Spark looks a format up again for each batch, so that of rejects must not replace the stream's.
        name = "ppmq_messages" if isinstance(reader, DataStreamReader) else "ppmq_rejects"
        source = fixed_source(name, replace(spec, to_batch=splitter), splitter.schema)
        install(self.spark, source)
        return reader.format(name).load()

    def _rows(self, split: DataFrame, shown: list[str]) -> DataFrame:
        with attributed_to("Schema"):
            converted = convert(split, self._fields)
        typed = (F.col(typed_column(index)).alias(field.name) for index, field in enumerate(self._fields))
        return self._query(self._watermarked(self._fitting(converted).select(*typed, *shown)))

    def _shaped(self, rows: DataFrame) -> DataFrame:
        return self._for_topic(rows) if self._pipeline.to.topic else self._for_parquet(rows)

    def _fitting(self, converted: DataFrame) -> DataFrame:
        fits = F.col(REASON).isNull()
        if self._pipeline.rejects is None:
            stop = F.concat(F.lit(MALFORMED_START), "offset", F.lit(": "), REASON, F.lit(MALFORMED_END))
            converted = converted.where(F.when(fits, True).otherwise(F.raise_error(stop)))
        # The optimizer moves none of the SQL's filters below an observation, so none can hide a bad row.
        return converted.observe(MALFORMED, F.count(REASON).alias("count")).where(fits)

    def _watermarked(self, messages: DataFrame) -> DataFrame:
        if (watermark := self._pipeline.watermark) is None:
            return messages
        column = _find(messages, "Watermark.Column", watermark.column, (types.TimestampType,))
        with attributed_to("Watermark"):
            return messages.withWatermark(_escaped(column), f"{watermark.delay_ns // 1000} microseconds")

    def _query(self, messages: DataFrame) -> DataFrame:
        messages.createOrReplaceTempView("messages")
        sql = self._pipeline.sql.strip().rstrip(";")
        jvm = self.spark._jvm
        assert jvm is not None
        with attributed_to("Sql"):
            # session.sql would carry out a statement such as INSERT at once, even for `check`.
            self.spark._jsparkSession.sessionState().sqlParser().parseQuery(sql)
            rows = self.spark.sql(sql)
        if not rows.isStreaming:
            raise Error("Sql: it must select FROM messages")
        names = [name.lower() for name in rows.columns]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise Error(f"Sql: two columns are named {quoted(twice)}; rename one with AS")
        with attributed_to("Sql"):  # what Spark would find only as the query starts
            mode = jvm.org.apache.spark.sql.catalyst.streaming.InternalOutputModes.apply(self.output_mode)
            checker = jvm.org.apache.spark.sql.catalyst.analysis.UnsupportedOperationChecker
            checker.checkForStreaming(rows._jdf.queryExecution().analyzed(), mode)
        return rows

    def _for_topic(self, rows: DataFrame) -> DataFrame:
        to = self._pipeline.to
        atomic, integral = (types.AtomicType,), (types.IntegralType,)
        columns: list[Column] = [F.to_json(F.struct("*"), {"ignoreNullFields": "false"}).alias("value")]
        for key, name, kinds, field, kind in (
            ("To.Key", to.key, atomic, "key", "string"),
            ("To.RouteKey", to.route_key, atomic, "route_key", "string"),
            ("To.Priority", to.priority, integral, "priority", "bigint"),
            ("To.Expires", to.expires, (types.TimestampType, types.DateType), "expires", "timestamp"),
        ):
            if name is not None:
                columns.append(F.col(_escaped(_find(rows, key, name, kinds))).cast(kind).alias(field))
        if to.retain:
            columns.append(F.lit(True).alias("retain"))
        with attributed_to("Sql"):
            return rows.select(*columns).observe(WRITTEN, F.count("value").alias("count"))

    def _for_parquet(self, rows: DataFrame) -> DataFrame:
        if len(set(self.partition_columns(rows))) == len(rows.columns):
            raise Error("To.PartitionBy: it names every column, which leaves none for the files")
        jvm = self.spark._jvm
        assert jvm is not None
        parquet = jvm.org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat()
        for column in rows._jdf.schema().fields():
            if not parquet.supportDataType(column.dataType()):
                kind = column.dataType().simpleString()
                raise Error(
                    f"Sql: column {quoted(column.name())} is {kind}, which Parquet cannot hold; cast it"
                )
        return rows

    def partition_columns(self, rows: DataFrame) -> list[str]:
        names = [
            _find(rows, "To.PartitionBy", name, (types.AtomicType,))
            for name in self._pipeline.to.partition_by
        ]
        if hidden := next((name for name in names if name.startswith(("_", "."))), None):
            raise Error(
                f"To.PartitionBy: readers pass over folders that start like {quoted(hidden)}; rename it"
            )
        return names


def _find(rows: DataFrame, key: str, name: str, kinds: Sequence[type[types.DataType]]) -> str:
    """The column that a setting names, in any letter case."""
    for column in rows.schema:
        if column.name.lower() == name.lower():
            if not isinstance(column.dataType, tuple(kinds)):
                need = _TYPE_NAMES[kinds[0]]
                raise Error(f"{key}: column {quoted(name)} is {column.dataType.simpleString()}, not {need}")
            return column.name
    raise Error(f"{key}: there is no column {quoted(name)}, only {', '.join(rows.columns)}")


_TYPE_NAMES: dict[type[types.DataType], str] = {
    types.AtomicType: "a single value",
    types.IntegralType: "an integer",
    types.TimestampType: "a timestamp",
}


def _escaped(name: str) -> str:
    return f"`{name.replace('`', '``')}`"
