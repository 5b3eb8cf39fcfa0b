"""A pipeline's settings with all that Spark resolves in them. The checkpoint keeps those of its last run."""

from pathlib import Path
from typing import Any

import msgspec
from pyspark.sql import SparkSession, types
from pyspark.sql.pandas.types import from_arrow_schema

from ppmq.config.pipelines import PipelineSettings
from ppmq.protocol.errors import Error, quoted
from ppmq.spark.checkpoint import Checkpoint, replace_durably
from ppmq.spark.failures import attributed_to
from ppmq.spark.lookups.tables import Lookup
from ppmq.spark.parsing.payloads import RowFormat
from ppmq.spark.parsing.schema import check_formats, check_pattern, parse_schema
from ppmq.spark.parsing.times import find_zone
from ppmq.spark.parsing.values import Rules
from ppmq.spark.pipelines.mentions import may_use

_Columns = dict[str, Any]  # This is the JSON of a StructType, which can be read without a running Spark.


class Definition(msgspec.Struct, frozen=True):
    settings: PipelineSettings
    zone: str
    fields: _Columns
    tables: dict[str, _Columns]

    def row_format(self) -> RowFormat:
        settings, fields = self.settings, types.StructType.fromJson(self.fields).fields
        names = [field.name.lower() for field in fields]
        timed = settings.watermark.column.lower() if settings.watermark else None
        return RowFormat(
            fields,
            settings.pattern,
            _rules(settings, self.zone, ""),
            event_time=names.index(timed) if timed in names else None,
            uses_value=not fields or ("value" not in names and may_use(settings, "value")),
        )

    def table_columns(self, name: str) -> types.StructType:
        return types.StructType.fromJson(self.tables[name])

    def lookup(self, name: str) -> Lookup:
        return _lookup(self.settings, self.zone, name)

    def store(self, checkpoint: Checkpoint) -> None:
        replace_durably(_path(checkpoint), msgspec.json.encode(self))


def define(spark: SparkSession, settings: PipelineSettings) -> Definition:
    """Resolve the settings, and read the columns of the lookup tables. Raises Error."""
    assert spark._jvm is not None
    with attributed_to("TimeZone"):
        known = spark._jvm.org.apache.spark.sql.catalyst.util.DateTimeUtils.getZoneId(settings.time_zone)
    zone = known.normalized().getId()
    try:
        find_zone(zone)
    except ValueError:
        raise Error(f"TimeZone: Python does not know {quoted(zone)}") from None
    fields = parse_schema(settings.schema)
    if settings.pattern is not None:
        check_pattern(settings.pattern, fields)
    lookups = [_lookup(settings, zone, name) for name in settings.tables]
    declared = (types.StructField(each.name, types.StructType(list(each.declared))) for each in lookups)
    check_formats(settings.formats, [*fields, *declared])
    tables = {
        each.name: from_arrow_schema(each.read().schema, prefer_timestamp_ntz=True).jsonValue()
        for each in lookups
    }
    if empty := next((name for name, columns in tables.items() if not columns["fields"]), None):
        raise Error(f"Tables.{empty}: it has no rows to take its columns from; give it a Schema")
    return Definition(settings, zone, types.StructType(fields).jsonValue(), tables)


def stored_definition(checkpoint: Checkpoint) -> Definition | None:
    """Return None for a new checkpoint, and for one from before definitions were kept."""
    try:
        return msgspec.json.decode(_path(checkpoint).read_bytes(), type=Definition)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise Error(f"{_path(checkpoint)} is damaged ({error}); delete it to go on unchecked") from None


def _path(checkpoint: Checkpoint) -> Path:
    return checkpoint.folder / "definition.json"


def _lookup(settings: PipelineSettings, zone: str, name: str) -> Lookup:
    table = settings.tables[name]
    try:
        return Lookup(name, table, parse_schema(table.schema), _rules(settings, zone, f"{name.lower()}."))
    except Error as error:
        raise Error(f"Tables.{name}.{error}") from None


def _rules(settings: PipelineSettings, zone: str, prefix: str) -> Rules:
    formats = {path.lower(): format for path, format in settings.formats.items()}
    return Rules(
        {path: formats[path] for path in formats if path.startswith(prefix)}, frozenset(settings.nulls), zone
    )
