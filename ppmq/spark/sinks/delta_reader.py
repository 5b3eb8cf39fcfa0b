"""Reads a Delta table into Spark, which has no reader of its own for one without further jars."""

from collections.abc import Iterator

import pyarrow as pa
from deltalake import DeltaTable
from pyspark.sql.datasource import DataSourceReader, InputPartition

from ppmq.spark.columns import arrow_schema
from ppmq.spark.failures import TableError
from ppmq.spark.sinks.delta import delta_errors, open_table, table_layout


class DeltaReader(DataSourceReader):
    """Reads the version that is the latest when it is made. Raises TableError."""

    def __init__(self, location: str) -> None:
        self._location = location
        with delta_errors(location):
            table = self._open(None)
            self.columns = table_layout(table).columns.toNullable()
        self.identity, self.version = table.metadata().id, table.version()

    def read(self, partition: InputPartition | None = None) -> Iterator[pa.RecordBatch]:
        schema = arrow_schema(self.columns)
        with delta_errors(self._location):
            for batch in self._open(self.version).scan():
                yield pa.record_batch(batch).select(schema.names).cast(schema)

    def read_all(self) -> pa.Table:
        return pa.Table.from_batches(self.read(), arrow_schema(self.columns))

    def _open(self, version: int | None) -> DeltaTable:
        if (table := open_table(self._location, version)) is None:
            raise TableError(f"there is no Delta table at {self._location}")
        return table
