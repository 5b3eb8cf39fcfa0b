"""Reads a lookup table's file, and tells when it has changed."""

import csv
import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import types
from pyspark.sql.pandas.types import from_arrow_schema

from ppmq.config.pipelines import LookupTable
from ppmq.protocol.errors import Error, quoted
from ppmq.protocol.times import format_instant
from ppmq.spark.columns import arrow_schema
from ppmq.spark.failures import TableError
from ppmq.spark.parsing.values import Fraction, Malformed, Rules, converter, sent_type

if TYPE_CHECKING:
    from ppmq.spark.sinks.delta_reader import DeltaReader

_Rows = dict[int, dict[str, Any]]  # The keys are the numbers by which a message names a row.
_SIGNED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
}


@dataclass(frozen=True)
class Lookup:
    name: str
    source: LookupTable
    declared: Sequence[types.StructField] = ()
    rules: Rules = field(default_factory=Rules)

    def version(self) -> str:
        """Return a text that changes whenever the table does."""
        with self._errors():
            if self.source.delta:
                table = self._delta_reader()
                return f"{table.identity} {table.version}"
            path = Path(self.source.location)
            files = sorted(path.rglob("*.parquet")) if path.is_dir() else [path]
            return str([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)])

    def read(self, columns: types.StructType | None = None) -> pa.Table:
        """Return its rows in Spark's types, or in those of the columns that a running query has."""
        with self._errors():
            table = self._read_file()
            if columns is None:
                columns = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
                columns = types.StructType([_or_text(column) for column in columns]).toNullable()
            schema = arrow_schema(columns)
            names = {name.lower(): name for name in table.column_names}
            if self.source.json and not len(table):  # An empty file names no columns.
                return schema.empty_table()
            if len(names) < table.num_columns:
                raise Error("two of its columns have the same name")
            if lacking := [name for name in schema.names if name.lower() not in names]:
                raise Error(f"it no longer has the column {quoted(lacking[0])}")
            return pa.table([table[names[name.lower()]] for name in schema.names], schema.names).cast(schema)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except TableError as error:
            raise TableError(f"Tables.{self.name}: {error}") from None
        except (
            Error,
            OSError,
            ValueError,
            OverflowError,
            csv.Error,
            pa.ArrowException,
            PySparkException,
        ) as error:
            cause = (
                "it is not UTF-8 text"
                if isinstance(error, UnicodeError)
                else getattr(error, "strerror", None)
            )
            raise TableError(f"Tables.{self.name}: {self.source.location}: {cause or error}") from None

    def _read_file(self) -> pa.Table:
        if self.source.delta:
            return self._delta_reader().read_all()
        if self.source.parquet:
            import pyarrow.parquet

            table = pyarrow.parquet.read_table(self.source.parquet)
            return table.cast(pa.schema(map(_as_spark_reads, table.schema)), safe=False)
        text = Path(self.source.location).read_text("utf-8-sig")
        if self.source.json:
            rows = _json_rows(text, Fraction if self.declared else float)
            if self.declared:
                _check_keys(rows, [column.name for column in self.declared])
                return self._converted(rows)
            return pa.Table.from_struct_array(pa.array(list(rows.values()))) if rows else pa.table({})
        names, rows = _csv_rows(text, [column.name for column in self.declared])
        if self.declared:
            return self._converted(rows)
        return pa.Table.from_pylist(list(rows.values()), pa.schema(dict.fromkeys(names, pa.string())))

    def _delta_reader(self) -> "DeltaReader":
        from ppmq.spark.sinks.delta_reader import DeltaReader

        return DeltaReader(self.source.location)

    def _converted(self, rows: _Rows) -> pa.Table:
        """Convert by the rules for payloads, so that a value means the same on both sides of a join."""
        columns = types.StructType(list(self.declared))
        convert, converted = converter(columns, self.name, self.rules), []
        hour = format_instant(os.stat(self.source.location).st_mtime_ns).partition(":")[0]
        for number, row in rows.items():
            try:
                converted.append(convert(row, hour))
            except Malformed as error:
                raise Error(f"line {number}: {error}") from None
        sent = sent_type(columns)
        assert isinstance(sent, types.StructType)
        return pa.Table.from_pylist(converted, arrow_schema(sent))


def _csv_rows(text: str, declared: Sequence[str]) -> tuple[list[str], _Rows]:
    """Spaces around a cell are dropped, an empty cell is null, and an empty row is skipped."""
    reader = csv.reader(io.StringIO(text), skipinitialspace=True)
    numbered = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    lines = {number: cells for number, cells in numbered if any(cells)}
    if not lines:
        raise Error("it is empty; its first line must name the columns")
    spelling = {name.lower(): name for name in declared}
    header = [spelling.get(name.lower(), name) for name in lines.pop(min(lines))]
    names = list(filter(None, header))
    if len(names) == 1 and (";" in names[0] or "\t" in names[0]):
        raise Error("its columns must have commas between them")
    if len({name.lower() for name in names}) < len(names):
        raise Error("two of its columns have the same name")
    if lacking := [name for name in declared if name not in names]:
        raise Error(f"its first line names no column {quoted(lacking[0])}")
    for number, cells in lines.items():
        # A first column without a name is the index that pandas writes.
        if any(cell and not name for name, cell in zip_longest(header[1:], cells[1:])):
            raise Error(f"line {number} has more cells than the first line names")
        if any("\n" in cell for cell in cells) and text.count('"') % 2:
            raise Error(f"a quote is not closed by line {number}")
    return names, {
        number: {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
        for number, cells in lines.items()
    }


def _json_rows(text: str, fraction: type) -> _Rows:
    """The file has one array of objects, or an object on each line."""
    try:
        whole = json.loads(text, parse_float=fraction)
        rows = dict(enumerate(whole if isinstance(whole, list) else [whole], 1))
    except ValueError:
        if text.lstrip().startswith("["):
            raise
        rows = {}
        for number, line in enumerate(text.split("\n"), 1):
            try:
                if line.strip():
                    rows[number] = json.loads(line, parse_float=fraction)
            except ValueError:
                raise Error(f"line {number} is not JSON") from None
    if number := next((number for number, row in rows.items() if not isinstance(row, dict)), 0):
        raise Error(f"row {number} is not a JSON object")
    return rows


def _check_keys(rows: _Rows, declared: Sequence[str]) -> None:
    """A key that was misspelt or renamed must not pass for a column of nulls."""
    if number := next((number for number, row in rows.items() if row.keys().isdisjoint(declared)), 0):
        raise Error(f"row {number} has none of the Schema's columns")
    if rows and (lacking := [name for name in declared if not any(name in row for row in rows.values())]):
        raise Error(f"no row has the column {quoted(lacking[0])}; if that is right, give one a null for it")


def _or_text(column: types.StructField) -> types.StructField:
    """A column that has only nulls so far is most likely to get text."""
    return (
        types.StructField(column.name, types.StringType()) if column.dataType == types.NullType() else column
    )


def _as_spark_reads(column: pa.Field) -> pa.Field:
    """Spark has no dictionaries, unsigned integers or nanoseconds, which pandas and Polars write."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return column.with_type(
        pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else _SIGNED.get(kind, kind)
    )
