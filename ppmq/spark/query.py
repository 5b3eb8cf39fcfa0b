"""`ppmq sql`: a query over what topics still hold, and over pipelines' tables."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ppmq.client.endpoint import Endpoint
from ppmq.config.errors import did_you_mean
from ppmq.config.pipelines import Destination
from ppmq.config.settings import Settings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.checkpoint import local_location
from ppmq.spark.columns import SOURCE_SCHEMA
from ppmq.spark.connector.format import load_fixed
from ppmq.spark.connector.reader import BatchReader, ReadSpec
from ppmq.spark.daemon import DaemonClient
from ppmq.spark.failures import SPARK_ERRORS, explain
from ppmq.spark.launch import PIPELINES_DATABASE, new_spark_session, temporary_spark
from ppmq.spark.parsing.inference import infer
from ppmq.spark.parsing.payloads import Parser, typed_fields
from ppmq.spark.pipelines.plan import as_json, escaped
from ppmq.spark.samples import topic_samples
from ppmq.spark.sinks.parquet import parquet_layout

_NAME_PART = re.compile(r"`((?:[^`]|``)*)`")


class Answer:
    """A query's rows, which are computed as they are asked for."""

    def __init__(self, rows: DataFrame) -> None:
        self._rows = rows
        self.names = rows.columns
        self.is_numeric = [bool(re.match(r"\w*int$|double|float|decimal", kind)) for _, kind in rows.dtypes]

    def as_json(self) -> Iterator[str]:
        return (text for (text,) in self._rows.select(as_json()).toLocalIterator())

    def as_text(self, most: int) -> list[tuple[str | None, ...]]:
        numbered = self._rows.toDF(*(f"c{index}" for index in range(len(self.names))))
        return [
            tuple(row)
            for row in numbered.select(*(F.col(name).cast("string") for name in numbered.columns)).take(most)
        ]


@contextmanager
def answering(sql: str, settings: Settings, endpoint: Endpoint) -> Iterator[Answer]:
    """Raises Error, also for what fails while the rows are read."""
    with temporary_spark() as shared, DaemonClient(endpoint).impatient() as daemon:
        try:
            yield Answer(
                _Catalog(new_spark_session(shared), settings, daemon).resolve(sql.strip().rstrip(";"))
            )
        except SPARK_ERRORS as error:
            raise Error(explain(error)) from None


class _Catalog:
    """Makes a view of each table that a query names, as Spark finds it to be missing."""

    def __init__(self, spark: SparkSession, settings: Settings, daemon: DaemonClient) -> None:
        self._spark = spark
        self._daemon = daemon
        self._topics = {topic.name for topic in settings.topics}
        self._tables = {each.name: each.to for each in settings.pipelines if each.to.table}
        spark.conf.set("spark.sql.session.timeZone", "UTC")

    def resolve(self, sql: str) -> DataFrame:
        if not re.match(r"desc(ribe)?\b", sql, re.IGNORECASE):  # Any other statement could change something.
            self._spark._jsparkSession.sessionState().sqlParser().parseQuery(sql)
        added = set()
        while True:
            try:
                return self._spark.sql(sql)
            except AnalysisException as error:
                name = (error.getMessageParameters() or {}).get("relationName")
                if error.getCondition() != "TABLE_OR_VIEW_NOT_FOUND" or name is None or name in added:
                    raise
            added.add(name)
            self._add([part.replace("``", "`") for part in _NAME_PART.findall(name)])

    def _add(self, parts: list[str]) -> None:
        *database, name = parts
        if database == [PIPELINES_DATABASE] and name in self._tables:
            self._table(self._tables[name]).createOrReplaceGlobalTempView(escaped(name))
        elif database:
            raise Error(f"there is no table {'.'.join(parts)}; write a topic with a dot in backticks")
        elif name in self._tables and name not in self._topics:
            self._table(self._tables[name]).createTempView(escaped(name))
        elif self._daemon.has_topic(name):
            self._topic(name).createTempView(escaped(name))
        else:
            hint = did_you_mean(name, {*self._topics, *self._tables})
            raise Error(f"there is no topic {quoted(name)}, nor a pipeline of that name with a table{hint}")

    def _topic(self, name: str) -> DataFrame:
        """The types are inferred from every message, so that none of its values fails to convert."""
        extent = self._daemon.extent(name)
        format = infer(topic_samples(self._daemon, name, extent, None)).row_format()
        shadowed = {field.name.lower() for field in format.fields}
        columns = [column for column in SOURCE_SCHEMA.names if column not in shadowed]
        parser = Parser(format, columns)
        spec = ReadSpec(
            self._daemon, name, parser, start="earliest", end=extent.offset + 1, fail_on_loss=False
        )
        return load_fixed(self._spark, parser.schema, BatchReader(spec)).select(
            *typed_fields(format), *columns
        )

    def _table(self, to: Destination) -> DataFrame:
        if to.delta:
            from ppmq.spark.sinks.delta_reader import DeltaReader

            reader = DeltaReader(to.delta)
            return load_fixed(self._spark, reader.columns, reader)
        folder = Path(to.parquet or "")
        if parquet_layout(folder) is None:
            raise Error(f"the pipeline has written no rows to {folder} yet")
        return self._spark.read.parquet(re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", local_location(folder)))
