"""Turns a pipeline's definition into DataFrames. Nothing here runs a query or reaches the daemon."""

import re
import tempfile
from collections.abc import Mapping, Sequence

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as F

from ppmq.protocol.errors import Error, quoted
from ppmq.spark.columns import SOURCE_SCHEMA
from ppmq.spark.failures import attributed_to
from ppmq.spark.launch import new_spark_session
from ppmq.spark.parsing.payloads import REASON, Parser, field_column, typed_fields
from ppmq.spark.pipelines.definition import Definition
from ppmq.spark.pipelines.mentions import may_use
from ppmq.spark.pipelines.source import TICK
from ppmq.spark.sinks.layout import Layout

INPUT = "ppmq_input"  # This observed metric counts a batch's rows that are malformed or ticks.
_NOT_IN_DELTA = re.compile(
    r'[tT]ype":"(variant|void|interval|time\(|timestamp_\w+\(|geo)|^"(variant|void|interval|time\(|geo)'
)


class Plan:
    """Has a Spark session of its own, for the pipeline's time zone and its views."""

    def __init__(self, spark: SparkSession, definition: Definition) -> None:
        self.spark = new_spark_session(spark)
        self.spark.conf.set("spark.sql.session.timeZone", definition.settings.time_zone)
        self._definition = definition
        self._settings = definition.settings
        self.output_mode = "update" if self._settings.emits_updates else "append"
        self._format = definition.row_format()
        shadowed = {field.name.lower() for field in self._format.fields}
        self._unshadowed = [name for name in SOURCE_SCHEMA.names if name not in shadowed]
        self.parser = Parser(
            self._format, [name for name in self._unshadowed if may_use(self._settings, name)]
        )

    @property
    def tick_column(self) -> str | None:
        """Return the parser's column that holds a tick's time, if the pipeline has ticks."""
        watermark, index = self._settings.watermark, self._format.event_time
        if watermark is None or watermark.idle_ns is None:
            return None
        return watermark.column.lower() if index is None else field_column(index)

    def dry_rows(self) -> DataFrame:
        """Return the SQL's rows over stand-ins. Raises Error for all that can be found without running it."""
        parsed = Parser(self._format, self._unshadowed).schema
        names = [*self._unshadowed, *(field.name for field in self._format.fields), "(reason)"]
        tables = {}
        for name in self._settings.tables:
            columns = self._definition.table_columns(name)
            tables[name] = self._stand_in(
                columns, [f"{name}.{each}" for each in columns.names], is_stream=False
            )
        rows = self.rows(self._stand_in(parsed, names, is_stream=True), tables)
        if not rows.isStreaming:
            raise Error("Sql: it must select FROM messages")
        jvm = self.spark._jvm
        assert jvm is not None
        with attributed_to("Sql"):  # Spark would find these faults only as the query starts.
            mode = jvm.org.apache.spark.sql.catalyst.streaming.InternalOutputModes.apply(self.output_mode)
            checker = jvm.org.apache.spark.sql.catalyst.analysis.UnsupportedOperationChecker
            checker.checkForStreaming(rows._jdf.queryExecution().analyzed(), mode)
        self.shaped(rows)
        return rows

    def rows(self, parsed: DataFrame, tables: Mapping[str, DataFrame]) -> DataFrame:
        """Return what the SQL makes of the parser's rows."""
        for name, table in tables.items():
            table.createOrReplaceTempView(name)
        self._messages(parsed).createOrReplaceTempView("messages")
        sql = self._settings.sql.strip().rstrip(";")
        with attributed_to("Sql"):
            # spark.sql would carry out a statement such as INSERT at once, even for `check`.
            self.spark._jsparkSession.sessionState().sqlParser().parseQuery(sql)
            rows = self.spark.sql(sql)
        names = [name.lower() for name in rows.columns]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise Error(f"Sql: two columns are named {quoted(twice)}; rename one with AS")
        return rows

    def shaped(self, rows: DataFrame) -> DataFrame:
        """Return the rows for the table, or the messages for the topic."""
        return self._for_topic(rows) if self._settings.to.topic else self._for_table(rows)

    def layout(self, columns: types.StructType) -> Layout:
        names = [
            _find(columns, "To.PartitionBy", name, (types.AtomicType,))
            for name in self._settings.to.partition_by
        ]
        if hidden := next((name for name in names if name.startswith(("_", "."))), None):
            raise Error(
                f"To.PartitionBy: readers pass over folders that start like {quoted(hidden)}; rename it"
            )
        binary = (name for name in names if columns[name].dataType == types.BinaryType())
        if self._settings.to.delta and (name := next(binary, None)):
            raise Error(
                f"To.PartitionBy: column {quoted(name)} is binary, which deltalake would read back altered; "
                "use its hex()"
            )
        layout = Layout(columns, names)
        if self._settings.to.keep_ns and layout.day_column is None:
            raise Error("To.Keep: PartitionBy needs a DATE column, such as `to_date(timestamp) AS day`")
        return layout

    def _stand_in(self, columns: types.StructType, names: Sequence[str], *, is_stream: bool) -> DataFrame:
        """Return a relation that is never read. Its plan shows `names`, and the optimizer cannot fold it."""
        named = types.StructType(
            [types.StructField(*each) for each in zip(names, (c.dataType for c in columns), strict=True)]
        )
        reader = self.spark.readStream if is_stream else self.spark.read
        with tempfile.TemporaryDirectory() as empty, attributed_to("Schema"):
            return reader.schema(named).parquet(f"file:{empty}").toDF(*columns.names)

    def _messages(self, parsed: DataFrame) -> DataFrame:
        reason, watermark = F.col(REASON), self._settings.watermark
        columns = typed_fields(self._format)
        columns += [F.col(name) for name in self._unshadowed if name in parsed.columns]
        if self._settings.rejects is None and watermark is None and parsed.isStreaming:
            return parsed.select(*columns)  # The source stops at a malformed row, so there is none to count.
        counts = [F.count(reason).alias("left_out")]
        if self.tick_column:
            counts.append(F.count_if(reason == TICK).alias("ticks"))
        # The optimizer moves none of the SQL's filters below an observation, so all such rows are counted.
        observed = parsed.observe(INPUT, *counts)
        if watermark is None:
            return observed.where(reason.isNull()).select(*columns)
        if watermark.idle_ns is None:
            return self._watermarked(observed.where(reason.isNull()).select(*columns))
        is_tick = "ppmq is tick"
        timed = observed.where(reason.isNull() | (reason == TICK)).select(
            *columns, reason.isNotNull().alias(is_tick)
        )
        # This observation only keeps the filters, and so the ticks, above the watermark.
        timed = self._watermarked(timed).observe("ppmq_timed", F.count(F.lit(1)))
        return timed.where(~F.col(is_tick)).drop(is_tick)

    def _watermarked(self, messages: DataFrame) -> DataFrame:
        watermark = self._settings.watermark
        assert watermark is not None
        column = _find(messages.schema, "Watermark.Column", watermark.column, (types.TimestampType,))
        with attributed_to("Watermark"):
            return messages.withWatermark(escaped(column), f"{watermark.delay_ns // 1000} microseconds")

    def _for_topic(self, rows: DataFrame) -> DataFrame:
        to = self._settings.to
        atomic, integral = (types.AtomicType,), (types.IntegralType,)
        columns: list[Column] = [as_json().alias("value")]
        for key, name, kinds, field, kind in (
            ("To.Key", to.key, atomic, "key", "string"),
            ("To.RouteKey", to.route_key, atomic, "route_key", "string"),
            ("To.Priority", to.priority, integral, "priority", "bigint"),
            ("To.Expires", to.expires, (types.TimestampType, types.DateType), "expires", "timestamp"),
        ):
            if name is not None:
                columns.append(F.col(escaped(_find(rows.schema, key, name, kinds))).cast(kind).alias(field))
        if to.retain:
            columns.append(F.lit(True).alias("retain"))
        with attributed_to("Sql"):
            return rows.select(*columns)

    def _for_table(self, rows: DataFrame) -> DataFrame:
        if len(set(self.layout(rows.schema).partition_by)) == len(rows.columns):
            raise Error("To.PartitionBy: it names every column, which leaves none for the files")
        jvm, is_delta = self.spark._jvm, self._settings.to.delta is not None
        assert jvm is not None
        parquet = jvm.org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat()
        for column in rows._jdf.schema().fields():
            kind = column.dataType()
            if not parquet.supportDataType(kind) or (is_delta and _NOT_IN_DELTA.search(kind.json())):
                raise Error(
                    f"Sql: column {quoted(column.name())} is {kind.simpleString()}, "
                    f"which {'Delta' if is_delta else 'Parquet'} cannot hold; cast it"
                )
        return rows


def _find(columns: types.StructType, key: str, name: str, kinds: Sequence[type[types.DataType]]) -> str:
    """Return the column that a setting names, in any letter case."""
    for column in columns:
        if column.name.lower() == name.lower():
            if not isinstance(column.dataType, tuple(kinds)):
                need = _TYPE_NAMES[kinds[0]]
                raise Error(f"{key}: column {quoted(name)} is {column.dataType.simpleString()}, not {need}")
            return column.name
    raise Error(f"{key}: there is no column {quoted(name)}, only {', '.join(columns.names)}")


_TYPE_NAMES: dict[type[types.DataType], str] = {
    types.AtomicType: "a single value",
    types.IntegralType: "an integer",
    types.TimestampType: "a timestamp",
}


def as_json() -> Column:
    return F.to_json(F.struct("*"), {"ignoreNullFields": "false"})


def escaped(name: str) -> str:
    return f"`{name.replace('`', '``')}`"
